"""Kinds of node. A kind is a topology with the policy applied, and is shared by all nodes that are alike in both."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from rverify.base.keys import last_wins
from rverify.binding.nics import NicChooser
from rverify.placement.model.node import Inherited, Node
from rverify.placement.model.policy import GpuSettings, NodeRule, NodeSettings, Policy
from rverify.placement.model.request import Need
from rverify.placement.model.roster import Roster
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare
from rverify.topology.model import Gpu


class GpuUnderPolicy(NamedTuple):
    gpu: Gpu
    enabled: bool
    limit: int
    device_limit: int  # the limit on the whole node, which is more than `limit` inside a shared allocation
    priority: int
    memory: int | None
    job_types: frozenset[str] | None
    names: frozenset[str]
    variable: str | None  # what the policy says selects it
    near: int  # a mask of the offered cores that are local to it
    rings: tuple[int, ...]
    caps_threads: bool

    def share_for(self, need: Need) -> GpuShare:
        limit = self.device_limit if need.sessions else None
        capped = bool(need.sessions) and self.caps_threads
        return GpuShare(self.gpu.id, need.sessions or None, limit, need.gpu_memory or None, (), self.variable, capped)


class Kind:
    """`members` is a mask of ranks. A GPU's *index* is its place in `gpus`."""

    def __init__(self, node: Node, rules: Sequence[NodeRule], policy: Policy, members: int = 0) -> None:
        topology, offer = node.topology, node.offer
        self.topology, self.policy, self.assumed, self.members = topology, policy, offer.assumed, members
        self.cores = (topology.core_ids if offer.cores is None else offer.cores).mask
        self._rules = rules
        self.settings = last_wins(NodeSettings, [rule.settings for rule in rules])
        self.weight, self.group = self.settings.weight or 0, self.settings.group
        self.max_sessions, self.job_types = self.settings.max_sessions, self.settings.job_types
        self.resources: Mapping[str, int] = {name: n for rule in rules for name, n in rule.resources.items()}
        if offer.inherited:
            given = dict(offer.inherited.resources)
            self.resources = {name: given.get(name, 0) for name in {*self.resources, *given}}
        offered = [gpu for gpu in topology.gpus if offer.gpus is None or gpu.id in offer.gpus]
        self.gpus = tuple(self._under_policy(gpu, offer.inherited or Inherited()) for gpu in offered)
        self.index_of = {each.gpu.id: index for index, each in enumerate(self.gpus)}

    @classmethod
    def of(cls, node: Node, policy: Policy) -> Kind:
        return cls(node, [rule for rule in policy.nodes if rule.applies_to(node.host)], policy)

    @cached_property
    def nics(self) -> NicChooser:
        return NicChooser(self.topology, self.settings.nics)

    @cached_property
    def distances(self) -> list[list[int]]:
        """How far apart each pair of GPUs is. One step of a higher digit outweighs any sum of lower ones."""
        gpus, base = [each.gpu for each in self.gpus], len(self.gpus) ** 2 + 1

        def distance(one: Gpu, other: Gpu) -> int:
            same_card = one.pci is not None and one.pci == other.pci
            apart = (
                one.vendor != other.vendor,
                not same_card and other.id not in one.peers,
                one.numa is None or one.numa != other.numa,
                one.package is None or one.package != other.package,
                not same_card,
            )
            return sum(int(flag) * base**power for power, flag in enumerate(reversed(apart)))

        return [[0 if one is other else distance(one, other) for other in gpus] for one in gpus]

    def gpu_settings(self, gpu: Gpu) -> GpuSettings:
        matching = [each.settings for rule in self._rules for each in rule.gpus if each.match.matches(gpu)]
        return last_wins(GpuSettings, matching)

    def _under_policy(self, gpu: Gpu, inherited: Inherited) -> GpuUnderPolicy:
        settings = self.gpu_settings(gpu)
        limit = device_limit = settings.max_sessions or 1
        memory = gpu.memory if settings.memory is None else settings.memory
        for share in inherited.gpus:
            if share.id == gpu.id and share.sessions:
                limit = min(settings.max_sessions or share.sessions, share.sessions)
                device_limit, memory = share.max_sessions or limit, share.memory or memory
        declared = {name: each for name, each in self.policy.gpu_resources.items() if each.match.matches(gpu)}
        return GpuUnderPolicy(
            gpu,
            settings.enabled is not False,
            limit,
            device_limit,
            settings.priority or 0,
            memory,
            settings.job_types,
            frozenset({gpu.resource, *declared}),
            next((each.variable for each in declared.values() if each.variable), None),
            gpu.cores.mask & self.cores,
            tuple(ring.mask for ring in gpu.core_rings),
            self.policy.mps_threads,
        )


def kinds_of(roster: Roster, policy: Policy) -> Iterator[Kind]:
    """Each rule finds its own hosts, so that a rule for every host does not cost rules times hosts."""
    rules_of: dict[int, list[int]] = {rank: [] for rank in roster.nodes}
    for at, rule in enumerate(policy.nodes):
        for rank in roster.nodes if rule.hosts is None else set(roster.ranks_named(rule.hosts)):
            rules_of[rank].append(at)
    types: dict[object, int] = {}
    type_of: dict[int, int] = {}
    alike: dict[object, list[Node]] = {}
    for node in roster.nodes.values():
        if id(node.topology) not in type_of:
            type_of[id(node.topology)] = types.setdefault(node.topology.node_type, len(types))
        alike.setdefault((type_of[id(node.topology)], node.offer, *rules_of[node.rank]), []).append(node)
    for nodes in alike.values():
        rules = [policy.nodes[at] for at in rules_of[nodes[0].rank]]
        yield Kind(nodes[0], rules, policy, IdSet(node.rank for node in nodes).mask)
