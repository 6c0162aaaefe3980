"""Run all of lint's checks on a Slurm configuration, and gather their faults in one report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rverify.base.text import shortened
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.lint.configless import configless_faults
from rverify.plugins.slurm.lint.hardware import hardware_faults
from rverify.plugins.slurm.lint.links import link_faults
from rverify.plugins.slurm.lint.locality import locality_faults
from rverify.plugins.slurm.lint.overrides import override_faults
from rverify.plugins.slurm.lint.policy_match import policy_faults
from rverify.plugins.slurm.lint.select_parameters import parameter_faults
from rverify.plugins.slurm.lint.syntax import file_faults
from rverify.plugins.slurm.lint.traps import trap_faults
from rverify.plugins.slurm.slurmd.acceptance import acceptance_faults
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.verify.check import Topologies
from rverify.verify.findings import WARNING, Fault, Finding, Report


def lint(
    conf: SlurmConf,
    topology: Topologies = None,
    policy: Policy | None = None,
    version: tuple[int, int] | None = None,
    installed: Release | None = None,
) -> Report:
    """Check a configuration, also against hardware and a policy if they are given.

    `topology` is one for each host, or a single one that stands for every node with GPUs. `version` is the release to
    check against. Without it, SelectTypeParameters, Links= and locality are checked against the `installed` release.
    The ranks of a finding are positions among the nodes of slurm.conf.
    """
    release = Release(*version) if version else None
    expects_topology = isinstance(topology, Mapping)
    # Hosts with the same lines, hardware and policy rules have the same faults, so each node type is checked once.
    faults_by_node_type: dict[object, list[Fault]] = {}
    host_faults: list[tuple[int, Fault]] = []
    for rank, host in enumerate(conf.nodes):
        host_topology = _topology_of(conf, host, topology)
        matching_rules = tuple(rule.applies_to(host) for rule in policy.nodes) if policy else ()
        node_type = (id(conf.nodes[host]), conf.gres_line_indexes(host), id(host_topology), matching_rules)
        if node_type not in faults_by_node_type:
            config = NodeConfig(conf, host, host_topology, release)
            faults = _node_faults(config, policy, expects_topology, installed)
            faults_by_node_type[node_type] = list(dict.fromkeys(faults))
        host_faults += ((rank, fault) for fault in faults_by_node_type[node_type])

    cluster_faults = [*file_faults(conf, release), *parameter_faults(conf, release, installed), *override_faults(conf)]
    cluster_faults += configless_faults(conf, release or installed)
    if not conf.nodes:
        cluster_faults.append(Fault("no-nodes", WARNING, IdSet(), f"{conf.path} has no NodeName lines to check."))
    findings = [*cluster_findings(cluster_faults, len(conf.nodes)), *host_findings(host_faults, list(conf.nodes))]
    return Report().with_findings(*findings)


def cluster_findings(faults: Iterable[Fault], node_count: int) -> Iterator[Finding]:
    """Turn faults of the whole cluster into findings that cover all of its ranks."""
    return (Finding(fault.code, fault.severity, IdSet(range(node_count)), fault.ids, fault.detail) for fault in faults)


def host_findings(faults: Iterable[tuple[int, Fault]], hosts: Sequence[str]) -> Iterator[Finding]:
    """Turn pairs of a rank and a fault into findings, with one for all the hosts that have the same fault."""
    ranks_by_fault: dict[Fault, list[int]] = {}
    for rank, fault in faults:
        ranks_by_fault.setdefault(fault, []).append(rank)
    for fault, ranks in ranks_by_fault.items():
        hostlist = shortened(str(Hostlist(hosts[rank] for rank in ranks)))
        yield Finding(fault.code, fault.severity, IdSet(ranks), fault.ids, f"{hostlist}: {fault.detail}")


def _topology_of(conf: SlurmConf, host: str, topology: Topologies) -> Topology | None:
    """Return a host's topology. A single one applies to each host that declares GPUs, or to the only host."""
    if isinstance(topology, Mapping):
        return topology.get(host)
    applies = conf.nodes[host].total("gpu") or len(conf.nodes) == 1
    return topology if applies else None


def _node_faults(
    config: NodeConfig, policy: Policy | None, expects_topology: bool, installed: Release | None
) -> Iterator[Fault]:
    release = config.release or installed
    yield from acceptance_faults(config)
    yield from trap_faults(config)
    yield from link_faults(config, release)
    yield from locality_faults(config, release)
    if config.topology:
        yield from hardware_faults(config, config.topology)
    elif expects_topology and config.gpus:
        text = "the --topology directory has no XML for this node, so its hardware is not checked."
        yield Fault("no-topology", WARNING, IdSet(), text)
    if policy:
        yield from policy_faults(config, policy, release)
