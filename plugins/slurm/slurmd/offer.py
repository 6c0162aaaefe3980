"""Translate a policy into Slurm's terms for one node: the GPUs to offer, their types, order and shards, and a weight.

`gres-conf` writes these out, and lint compares a site's files with them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rverify.base.keys import last_wins
from rverify.placement.model.gpu_requests import matches_model, model_of
from rverify.placement.model.policy import GpuSettings, NodeRule, NodeSettings, Policy, settings_of_gpu
from rverify.plugins.slurm.slurmd.divided_cards import group_by_device_file, without_repeated_files
from rverify.plugins.slurm.slurmd.line_order import LineOrder
from rverify.rspec.idset import IdSet
from rverify.topology.mig import card_in
from rverify.topology.model import Gpu, Topology

_MAX_TYPE_LENGTH = 60
_PREFERENCE_ONLY = LineOrder()


class OfferedGpu(NamedTuple):
    """One GPU that gres.conf should list, with what the policy says of it."""

    ids: IdSet  # several for a card whose tiles share its device file
    gpu: Gpu  # the first of them
    type: str  # empty for none
    settings: GpuSettings

    @property
    def max_sessions(self) -> int:
        """Return how many jobs the policy lets share this GPU, 1 by default and in exclusive-process mode."""
        if self.gpu.exclusive_process:
            return 1
        return self.settings.max_sessions or 1

    @property
    def priority(self) -> int:
        """Return the policy's priority for this GPU, 0 by default. A higher one is preferred."""
        return self.settings.priority or 0

    @property
    def is_named_by_policy(self) -> bool:
        """Return whether `type` comes from a `type_name` in the policy."""
        return self.settings.type_name is not None


class NicRules(NamedTuple):
    """A policy's settings for the NICs of one node. Each is None if the policy does not give it."""

    nics: tuple[str, ...] | None = None
    max_hca_per_gpu: str | int | None = None


class NodeOffer:
    """The GPUs of one host that a policy lets Slurm hand out.

    `gpus` are sorted as `order` allows, except that those of one type are adjacent, because Slurm keeps them together.
    `site_types` replace the default types, by GPU id. Only a `type_name` in the policy overrides them.
    """

    def __init__(
        self,
        topology: Topology,
        policy: Policy,
        host: str,
        site_types: Mapping[int, str] | None = None,
        order: LineOrder = _PREFERENCE_ONLY,
    ) -> None:
        self.topology = without_repeated_files(topology)
        self.policy = policy
        self.host = host
        self.order = order
        rules = [rule for rule in policy.nodes if rule.applies_to(host)]
        self.settings = last_wins(NodeSettings, [rule.settings for rule in rules])
        self.resources = list(dict.fromkeys(name for rule in rules for name in rule.resources))
        gpus = _enabled_gpus(self.topology, rules, site_types or {})
        self.gpus = _in_slurm_order(_with_profiles_in_types(gpus), order)
        self.unused = self.topology.gpu_ids - IdSet.union(offered.ids for offered in gpus)

    @property
    def has_preference(self) -> bool:
        """Return whether the policy prefers some of these GPUs to others."""
        return len({offered.priority for offered in self.gpus}) > 1

    @property
    def follows_priorities(self) -> bool:
        """Return whether no GPU comes after one of lower priority."""
        priorities = [offered.priority for offered in self.gpus]
        return priorities == sorted(priorities, reverse=True)

    @property
    def is_strictly_ordered(self) -> bool:
        """Return whether Slurm is to take the GPUs in the order of the lines, whatever their sockets and links."""
        is_in_the_lines = self.order.by_priority or self.follows_priorities
        return self.policy.mode == "priority" and self.has_preference and is_in_the_lines

    @property
    def has_shards(self) -> bool:
        """Return whether any GPU of the node gets shards."""
        return any(map(self.shards, self.gpus))

    def shards(self, offered: OfferedGpu) -> int:
        """Return a GPU's number of shards. It is 0 on a node where the policy shares no GPU.

        A Name=shard line cannot name a MIG instance. So instances get shards only if every GPU of the node has the
        same limit, because a single count for the whole node is then enough.
        """
        limits_are_equal = len({other.max_sessions for other in self.gpus}) == 1
        eligible = [other for other in self.gpus if limits_are_equal or not other.gpu.is_mig]
        is_any_shared = any(other.max_sessions > 1 for other in eligible)
        return offered.max_sessions if is_any_shared and offered in eligible else 0

    @property
    def weight(self) -> int | None:
        """Return the node's Weight=, or None if the policy gives it none.

        A policy prefers the highest weight, and Slurm the lowest, from 1. So 9, 0 and -1 become 1, 10 and 11. In mode
        priority the GPUs count first: a node comes after all nodes that have a GPU of higher priority than its own.
        """
        weights = [0, *(rule.settings.weight or 0 for rule in self.policy.nodes)]
        steps_down = self._higher_priorities() if self.policy.mode == "priority" else 0
        if not any(weights) and not steps_down:
            return None
        step = max(weights) - min(weights) + 1
        return 1 + steps_down * step + max(weights) - (self.settings.weight or 0)

    def _higher_priorities(self) -> int:
        """Count the policy's GPU priorities that are higher than any on this node. A node without GPUs has none."""
        if not self.gpus:
            return 0
        priorities = {0, *(gpu_rule.settings.priority or 0 for rule in self.policy.nodes for gpu_rule in rule.gpus)}
        best = max(offered.priority for offered in self.gpus)
        return sum(priority > best for priority in priorities)


def nic_rules(policy: Policy, host: str) -> NicRules:
    """Return a policy's `nics` and `max_hca_per_gpu` for one host."""
    nics = None
    for rule in policy.nodes:
        if rule.applies_to(host) and rule.settings.nics is not None:
            nics = tuple(rule.settings.nics)
    max_hca_per_gpu = policy.max_hca_per_gpu if "max_hca_per_gpu" in policy.data else None
    return NicRules(nics, max_hca_per_gpu)


def default_type(gpu: Gpu) -> str:
    """Return the Type= of a GPU that has none yet: its MIG profile, or its model as in `nvidia_a100_sxm4_40gb`."""
    if gpu.is_mig and gpu.profile:
        return gpu.profile
    # Drop trademark signs, and the truncated word that some releases of rocm_smi give, as in `deon Instinct MI50`.
    model = re.sub(r"^[a-z]+ (?=[A-Z])|\((R|TM|tm)\)", "", gpu.model or "")
    name = re.sub(r"[^a-z0-9]+", "_", model.lower()).strip("_")
    name = name[:_MAX_TYPE_LENGTH].rstrip("_") or gpu.vendor
    return name if name[0].isalpha() else f"{gpu.vendor}_{name}"


def _enabled_gpus(topology: Topology, rules: Sequence[NodeRule], site_types: Mapping[int, str]) -> list[OfferedGpu]:
    """Return the GPUs that a host's rules enable. A card with tiles takes the settings of its first enabled tile."""
    gpu_rules = [gpu_rule for rule in rules for gpu_rule in rule.gpus]
    offered = []
    for tiles in group_by_device_file(topology.gpus):
        card = tiles[0]
        for tile in tiles:
            settings = settings_of_gpu(tile, gpu_rules)
            is_enabled = not card.display_only if settings.enabled is None else settings.enabled
            if is_enabled:
                type_ = settings.type_name or site_types.get(card.id, default_type(card))
                offered.append(OfferedGpu(IdSet(gpu.id for gpu in tiles), card, type_, settings))
                break
    return offered


def _with_profiles_in_types(gpus: Sequence[OfferedGpu]) -> list[OfferedGpu]:
    """Append the MIG profile to a `type_name` that covers several profiles, or is the card's name: `a100_1g.5gb`.

    A rule for a model also matches its MIG instances. A job must still be able to ask for one size, and one that asks
    for the card must not get an instance.
    """
    result = []
    for offered in gpus:
        if offered.gpu.is_mig and offered.is_named_by_policy:
            profiles = {other.gpu.profile for other in gpus if other.type == offered.type}
            names_the_card = matches_model(card_in(model_of(offered.gpu)) or "", offered.type)
            if len(profiles) > 1 or names_the_card:
                offered = offered._replace(type=f"{offered.type}_{offered.gpu.profile}")
        result.append(offered)
    return result


def _in_slurm_order(gpus: Sequence[OfferedGpu], order: LineOrder) -> list[OfferedGpu]:
    """Sort GPUs by priority, then by their first core, then by id. Gather those of each type behind its first."""
    ordered = sorted(gpus, key=lambda offered: offered.gpu.id)
    if order.by_cores and all(offered.gpu.cores for offered in gpus):
        ordered.sort(key=lambda offered: offered.gpu.cores.first)
    if order.by_priority:
        ordered.sort(key=lambda offered: -offered.priority)
    types = list(dict.fromkeys(offered.type for offered in ordered))
    return sorted(ordered, key=lambda offered: types.index(offered.type))
