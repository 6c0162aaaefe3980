"""Decide which NICs the TaskProlog exports on a node, from the flags of `slurm install` and the policy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.binding.nics import MaxHca, parse_max_hca
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.generate.site.records import NODES_FILE, read_records
from rverify.plugins.slurm.hooks.log import log
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.slurmd.offer import NicRules, nic_rules


class NicChoice(NamedTuple):
    """The limits on the NICs that are exported for a GPU."""

    max_hca: MaxHca
    allowed: Sequence[str] | None = None  # the policy's `nics`


def nic_choice(settings: HookSettings, config: NodeConfig) -> NicChoice:
    """Decide which NICs the TaskProlog exports: by --max-hca-per-gpu of `install`, else the policy, else closest."""
    rules = _rules_of_install(settings, config.host) or _rules_of_gres_conf(config)
    max_hca = settings.max_hca_per_gpu or rules.max_hca_per_gpu or "closest"
    return NicChoice(parse_max_hca(max_hca), rules.nics)


def _rules_of_install(settings: HookSettings, host: str) -> NicRules | None:
    """Return the NIC rules of `slurm install --policy`: from that file if this node has it, else from the copy."""
    if settings.policy and (settings.policy_copy is None or os.path.exists(settings.policy)):
        from rverify.formats.policy_file import load_policy

        try:
            return nic_rules(load_policy(settings.policy), host)
        except InputError as error:
            log(f"{host}: rverify goes on without the policy's file, and drains nothing for that: {error}")
    if settings.policy_copy is None:
        return None
    return nic_rules(Policy.from_dict(settings.policy_copy), host)


def _rules_of_gres_conf(config: NodeConfig) -> NicRules:
    """Return the NIC rules of the policy that `slurm gres-conf` was given, which it records in its file of nodes."""
    path = next((path for path in config.conf.included if os.path.basename(path) == NODES_FILE), None)
    record = read_records(path).get(config.host) if path else None
    return NicRules(record.nics, record.max_hca_per_gpu) if record else NicRules()
