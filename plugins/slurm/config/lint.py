"""Find what is wrong with a Slurm configuration's GPUs, once for each kind of node."""

from __future__ import annotations

from collections.abc import Mapping

from rverify.base.text import shortened
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.config.conf import SlurmConf
from rverify.plugins.slurm.config.hardware import against_hardware, against_policy
from rverify.plugins.slurm.config.traps import NodeConfig, find_traps
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.verify.findings import WARNING, Fault, Finding, Report


def lint(
    conf: SlurmConf,
    topology: Topology | Mapping[str, Topology] | None = None,
    policy: Policy | None = None,
    version: tuple[int, int] | None = None,
) -> Report:
    """One topology stands for every node that has GPUs. A finding's ranks are positions among slurm.conf's nodes."""
    known: dict[object, list[Fault]] = {}
    found: dict[Fault, list[int]] = {}
    hosts = list(conf.nodes)
    for rank, host in enumerate(hosts):
        node = _topology_of(conf, host, topology)
        rules = tuple(rule.applies_to(host) for rule in policy.nodes) if policy else ()
        key = (id(conf.nodes[host]), conf.gres_key(host), id(node), rules)
        if key not in known:
            config = NodeConfig(conf, host, node, version)
            known[key] = [*find_traps(config), *(against_hardware(config, node) if node else ())]
            known[key] += against_policy(config, policy) if policy else ()
            if node is None and isinstance(topology, Mapping) and config.gpus:
                known[key].append(Fault("no-topology", WARNING, IdSet(), "the directory has no XML for it."))
        for fault in known[key]:
            found.setdefault(fault, []).append(rank)
    findings = [
        Finding(code, severity, IdSet(ranks), ids, f"{shortened(str(Hostlist(hosts[rank] for rank in ranks)))}: {text}")
        for (code, severity, ids, text), ranks in found.items()
    ]
    if not hosts:
        findings.append(Finding("no-nodes", WARNING, IdSet(), IdSet(), f"{conf.path} has no NodeName lines to check."))
    return Report().with_findings(*findings)


def _topology_of(conf: SlurmConf, host: str, topology: Topology | Mapping[str, Topology] | None) -> Topology | None:
    if isinstance(topology, Mapping):
        return topology.get(host)
    return topology if any(name == "gpu" for name, _, _ in conf.nodes[host].gres) else None
