"""Check a live cluster: its configuration files, the controller's view of the nodes, and every running job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from rverify.base.text import named_ids, plural
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.submission.wiring import plugin_faults
from rverify.plugins.slurm.hooks.wiring import wiring_faults
from rverify.plugins.slurm.jobs.cluster import ClusterState
from rverify.plugins.slurm.jobs.nodes import SlurmNode
from rverify.plugins.slurm.jobs.records import NodeRecord
from rverify.plugins.slurm.jobs.to_r import NodeAllocation, Site, Translator, by_host
from rverify.plugins.slurm.lint.checks import cluster_findings, host_findings, lint
from rverify.plugins.slurm.lint.hardware import unusable_indexes
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding
from rverify.verify import node as checks
from rverify.verify.check import Topologies
from rverify.verify.findings import ERROR, WARNING, Fault, Report

_NO_IDS = IdSet()
_RESTART = "Restart slurmctld and slurmd with the same files"
_STATES_OF_ABSENT_NODES = ("CLOUD", "FUTURE")


def lint_with_hooks(
    conf: SlurmConf,
    topology: Topologies,
    policy: Policy | None,
    release: Release | None,
    installed: Release | None = None,
) -> Report:
    """Lint a site's files, as `lint` does, and also check that they run the installed hooks."""
    hooks = cluster_findings([*wiring_faults(conf, release), *plugin_faults(conf, policy)], len(conf.nodes))
    return lint(conf, topology, policy, release, installed).with_findings(*hooks)


def audit(state: ClusterState, conf: SlurmConf, topology: Topologies = None, policy: Policy | None = None) -> Report:
    """Lint the files, and compare the controller's nodes and running jobs with them.

    A finding's ranks are positions in the list of slurm.conf's nodes, followed by those that only the controller knows.
    """
    hosts = list(dict.fromkeys([*conf.nodes, *state.nodes]))
    rank_of = {host: rank for rank, host in enumerate(hosts)}
    faults: list[tuple[int, Fault]] = []

    def add(host: str, found: Iterator[Fault]) -> None:
        faults.extend((rank_of[host], fault) for fault in found)

    for host in hosts:
        add(host, _node_faults(state.nodes.get(host), conf, host))

    translator = Translator(Site.of_nodes(state.nodes, conf, by_host(topology)))
    allocations_by_host: dict[str, list[tuple[str, NodeAllocation]]] = {}
    for job in state.running:
        for details in job.nodes:
            for host in details.hosts:
                allocation = translator.allocation(job, details, host)
                allocations_by_host.setdefault(host, []).append((job.label, allocation))
                config = translator.config(host)
                # If one topology was given for all nodes, it does not describe those that have no GPU.
                if config and (config.gpus or isinstance(topology, Mapping)):
                    add(host, _job_faults(job.label, details, allocation, config))
    for host, allocations in allocations_by_host.items():
        add(host, _overbooked(allocations))

    unreadable = (Fault("job-unreadable", WARNING, _NO_IDS, f"{problem}.") for problem in state.unreadable)
    report = lint_with_hooks(conf, topology, policy, state.release)
    return report.with_findings(*host_findings(faults, hosts), *cluster_findings(unreadable, 0))


def _node_faults(node: SlurmNode | None, conf: SlurmConf, host: str) -> Iterator[Fault]:
    """Yield the faults of a node's state at the controller, and where it differs from slurm.conf."""
    configured = conf.nodes.get(host)
    if node is None:
        if configured and configured.gres:
            state = configured.line.values.get("state", "").upper()
            if state not in _STATES_OF_ABSENT_NODES:
                yield Fault("config-stale", WARNING, _NO_IDS, f"the controller does not know this node. {_RESTART}.")
        return
    if "INVALID_REG" in node.states:
        yield Fault("node-invalid", ERROR, _NO_IDS, f"Slurm refused what the node registered: {node.reason}")
        return
    if node.is_drained_by_us:
        yield Fault("node-drained", ERROR, _NO_IDS, f"drained by the hooks, with the reason: {node.reason}")
    elif node.is_unavailable and node.gres:
        ending = f": {node.reason}" if node.reason else "."
        yield Fault("node-closed", WARNING, _NO_IDS, f"takes no jobs, and is {'+'.join(sorted(node.states))}{ending}")
    if configured is None:
        return
    for name in ("gpu", "shard", "mps"):
        live = node.gres_count(name)
        written = configured.total(name)
        if name in conf.gres_types and live != written:
            text = f"the controller has {name}:{live}, and {configured.line.place} has {name}:{written}."
            yield Fault("config-stale", ERROR, _NO_IDS, f"{text} {_RESTART}.")


def _job_faults(label: str, details: NodeRecord, allocation: NodeAllocation, config: NodeConfig) -> Iterator[Fault]:
    """Yield a fault if a job holds a GPU that the node lacks, or one that is far from its cores."""
    node = config.topology
    if node is None:
        return
    held_indexes = details.gpus | IdSet(shard.gpu_index for shard in details.shards)
    unusable_held = held_indexes & unusable_indexes(config, node)
    unusable = config.ids_at(unusable_held)
    if unusable_held and node.has_io:
        text = f"job {label} holds {named_ids('GPU', unusable)}, which the node cannot give it. Requeue the job."
        yield Fault("gpu-missing", ERROR, unusable, text)
    for fault in checks.allocation_warnings(Holding(allocation.cores, allocation.gpus - unusable), node):
        if fault.code == "gpu-remote":
            yield fault._replace(detail=f"job {label}: {fault.detail}")


def _overbooked(allocations: list[tuple[str, NodeAllocation]]) -> Iterator[Fault]:
    """Yield a fault for each GPU of a node that is given out beyond its limit, given each job's label and allocation.

    This can come about when gres.conf changes under running jobs.
    """
    held_whole: set[int] = set()
    sessions = Counter[int]()
    limits: dict[int, int] = {}
    labels_by_gpu: dict[int, list[str]] = {}
    for label, allocation in allocations:
        held_whole.update(allocation.whole_gpus)
        for share in allocation.shares:
            sessions[share.id] += share.sessions or 0
            if share.max_sessions:
                limits[share.id] = share.max_sessions
        for gpu in allocation.gpus:
            labels_by_gpu.setdefault(gpu, []).append(label)

    for gpu, labels in labels_by_gpu.items():
        jobs = ", ".join(labels)
        if gpu in held_whole and len(labels) > 1:
            text = f"GPU {gpu} is held by the jobs {jobs}, and whole by one of them."
        elif gpu in limits and sessions[gpu] > limits[gpu]:
            text = f"GPU {gpu} has {plural(limits[gpu], 'shard')}, and the jobs {jobs} hold {sessions[gpu]}."
        else:
            continue
        yield Fault("gpu-given-twice", ERROR, IdSet([gpu]), text)
