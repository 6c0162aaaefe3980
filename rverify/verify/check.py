"""Verify a resource set (R) against its parents and its nodes' topologies.

For one R on nodes of one type:

    report = check(load_resource_set("R.json"), load_topology("node.xml"))
    for finding in report.findings: ...

Ranks that hold the same on the same type of node are checked once, together, so a large job costs little more than a
small one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Union

from rverify.base.errors import InputError
from rverify.base.text import named_ids, shortened
from rverify.rspec.idset import IdSet
from rverify.rspec.rankmap import RankMap, merge_alike
from rverify.rspec.resource_set import Holding, ResourceSet, group_ranks
from rverify.topology.model import Topology, cores_of_threads
from rverify.verify import node as checks
from rverify.verify.chain import against_parents, nested_holdings, resolve
from rverify.verify.findings import Allocation, Fault, Finding, Report

Topologies = Union[Topology, Mapping[str, Topology], None]
"""One topology that stands for every rank, one for each host name, or none."""

SLURM_CPUS_PROPERTY = "slurm-cpus="
"""With a number after it, a property of R: these ranks' cores are Slurm's CPUs, of which their nodes have that many."""

RankFaults = list[tuple[IdSet, Fault]]
"""Faults, each with the ranks that have it."""


class _RankGroup(NamedTuple):
    """Ranks that are on the same type of node, and hold the same at every level of nesting."""

    ranks: IdSet
    holdings: list[Holding]  # at each level, outermost first, in whole-node numbering
    node: Topology | None


def check(
    r: ResourceSet,
    topology: Topologies = None,
    *,
    seen: Topology | None = None,
    parents: Sequence[ResourceSet] = (),
    rank: int | None = None,
    relative_gpus: bool = False,
    env: Mapping[str, str] | None = None,
    accessible: IdSet | None = None,
    per_task: bool = False,
    recorded: Topology | None = None,
) -> Report:
    """Verify `r` and each of its parents, and return a report of what is allocated and what is wrong.

    topology: the whole node, standing for every rank, or one for each host name.
    seen: the "view", which is the topology that an instance nested in `r` sees.
    parents: the enclosing allocations, outermost first.
    rank: check this rank only.
    relative_gpus: GPU ids count within the parent, as cores do.
    env: an environment whose masks must select the allocated GPUs; with `per_task`, some of them.
    accessible: the GPUs that a device cgroup lets the job open, within which its masks count.
    recorded: the node as it was when `r` was made, to name a card that has gone since. It defaults to `seen`, if that
        has node-wide GPU ids.
    """
    chain = [level.with_shared_gpus() for level in (*parents, r)]
    chain[0] = _with_threads_as_cores(chain[0], topology)
    ranks_by_level = _ranks_to_check(chain, rank)
    if recorded is None and seen and _has_node_wide_ids(seen, topology):
        recorded = seen

    # Check each parent against its own parents and the hardware.
    findings: list[Finding] = []
    for depth, parent in enumerate(chain[:-1], 1):
        ranks = ranks_by_level[depth - 1]
        _, faults = _check_level(chain[:depth], ranks, topology, relative_gpus, recorded, needs_every_host=False)
        findings += _findings(faults, parent, prefix=f"parent {depth}, ")

    # Check `r` in the same way, and then against the view and the environment.
    ranks = ranks_by_level[-1]
    groups, faults = _check_level(chain, ranks, topology, relative_gpus, recorded, needs_every_host=True)
    ranks_of_view = _ranks_of_view(chain[-1], seen) if rank is None else ranks
    for group in groups:
        held = group.holdings[-1]
        if group.node:
            faults += [(group.ranks, fault) for fault in checks.allocation_warnings(held, group.node)]
        view_faults = list(checks.against_view(held, seen, group.node)) if seen else []
        known_topology = group.node or seen
        if env is not None and known_topology:
            can_open = _parent_gpus(group) if relative_gpus and accessible is None else accessible
            view_faults += checks.against_environment(held.gpus, known_topology, env, can_open, per_task)
        faults += [(group.ranks & ranks_of_view, fault) for fault in view_faults]
    findings += _findings(faults, r, prefix="")
    return Report(_allocations(r, groups)).with_findings(*findings)


def _with_threads_as_cores(r: ResourceSet, topology: Topologies) -> ResourceSet:
    """Turn Slurm's CPUs into cores on each rank that has SLURM_CPUS_PROPERTY and more CPUs than its node has cores."""
    for name, marked in r.properties.items():
        cpus = name.removeprefix(SLURM_CPUS_PROPERTY)
        if cpus == name or not cpus.isdecimal():
            continue
        nodes, node_positions = _distinct_nodes(r, marked & r.ranks, topology, needs_every_host=False)
        entries = []
        for group in r.groups:
            for ranks, position in node_positions.split(group.ranks):
                cores = () if position is None else nodes[position].cores
                held = cores_of_threads(group.cores, cores) if 0 < len(cores) < float(cpus) else group.cores
                entries.append((ranks, Holding(held, group.gpus)))
        r = replace(r, groups=group_ranks(entries))
    return r


def _check_level(
    chain: Sequence[ResourceSet],
    ranks: IdSet,
    topology: Topologies,
    relative_gpus: bool,
    recorded: Topology | None,
    needs_every_host: bool,
) -> tuple[list[_RankGroup], RankFaults]:
    """Check some ranks of a chain's last R against its parent or, if it has none, against the hardware.

    Return the ranks that could be followed up to the outermost R, in groups, and the faults that were found. With
    `needs_every_host`, a host that has no topology raises InputError.
    """
    faults = list(against_parents(chain, ranks))
    groups = []
    nodes, node_positions = _distinct_nodes(chain[-1], ranks, topology, needs_every_host)
    for same_holdings, holdings in merge_alike(nested_holdings(chain, ranks)):
        for same_ranks, position in node_positions.split(same_holdings):
            node = None if position is None else nodes[position]
            resolved, group_faults = resolve(holdings, node, relative_gpus)
            if node and len(chain) == 1:
                record = recorded if recorded and _may_be_same_host(recorded, node) else None
                group_faults += checks.against_hardware(resolved[0], node, record)
            faults += [(same_ranks, fault) for fault in group_faults]
            if len(holdings) == len(chain):
                groups.append(_RankGroup(same_ranks, resolved, node))
    return groups, faults


def _parent_gpus(group: _RankGroup) -> IdSet:
    """Return the GPUs that the group's parent holds, or its own if it has no parent."""
    parent = group.holdings[-2] if len(group.holdings) > 1 else group.holdings[0]
    return parent.gpus


def _has_node_wide_ids(seen: Topology, node: Topologies) -> bool:
    """Return whether a view's GPU ids are the whole node's, so that it can serve as an earlier record of the node.

    Stock Flux renumbers what it keeps, so its view can serve only if it has more GPUs than the node has now.
    """
    return seen.stamped or (isinstance(node, Topology) and len(seen.gpus) > len(node.gpus))


def _may_be_same_host(one: Topology, other: Topology) -> bool:
    return one.host == other.host or one.host is None or other.host is None


def _distinct_nodes(
    r: ResourceSet, ranks: IdSet, topology: Topologies, needs_every_host: bool
) -> tuple[list[Topology], RankMap[int]]:
    """Return the distinct topologies of these ranks, and for each rank the position of its own in that list."""
    if topology is None:
        return [], RankMap([])
    if isinstance(topology, Topology):
        return [topology], RankMap([(ranks, 0)])
    nodes = []
    ranks_by_key: dict[object, list[int]] = {}
    for rank, host in zip(ranks, r.hosts_of(ranks)):
        name = host if host in topology else host.partition(".")[0]
        if name not in topology:
            if needs_every_host:
                raise InputError(f"there is no {host}.xml for rank {rank}", getattr(topology, "path", None))
            continue
        node = topology[name]
        # A finding can name a GPU's UUID and its state, so those must be the same too.
        key = (node.node_type, tuple((gpu.uuid, gpu.state) for gpu in node.gpus))
        same_ranks = ranks_by_key.setdefault(key, [])
        if not same_ranks:
            nodes.append(node)
        same_ranks.append(rank)
    return nodes, RankMap((IdSet(same_ranks), position) for position, same_ranks in enumerate(ranks_by_key.values()))


def _ranks_to_check(chain: Sequence[ResourceSet], rank: int | None) -> list[IdSet]:
    """Return the ranks to check at each level: all of them, or the one that `rank` of the innermost R is on."""
    if rank is None:
        return [level.ranks for level in chain]
    chain[-1].holding(rank)  # raises InputError if R has no such rank
    ranks_by_level = [IdSet([rank])]
    for parent in reversed(chain[:-1]):
        ranks_by_level.insert(0, parent.ranks.select(ranks_by_level[0]))
    return ranks_by_level


def _ranks_of_view(r: ResourceSet, seen: Topology | None) -> IdSet:
    """Return the ranks that the view is checked against.

    If the ranks of R differ in what they hold, and some are on the view's host, it is those. Otherwise it is all.
    """
    if seen and seen.host and len(r.groups) > 1:
        return r.ranks.select(r.hosts.positions(seen.host)) or r.ranks
    return r.ranks


def _allocations(r: ResourceSet, groups: Sequence[_RankGroup]) -> tuple[Allocation, ...]:
    """Return what the ranks hold, with one entry for all that have the same cores, CPUs and GPUs."""
    entries = []
    for group in groups:
        held = group.holdings[-1]
        pus = group.node.pus_of(held.cores) if group.node else None
        entries.append((group.ranks, (held, pus)))
    return tuple(
        Allocation(ranks, r.hosts_of(ranks), held.cores, pus, held.gpus) for ranks, (held, pus) in merge_alike(entries)
    )


def _findings(faults: RankFaults, r: ResourceSet, prefix: str) -> Iterator[Finding]:
    """Make one finding of each distinct fault, whose message starts with its ranks and their hosts."""
    for ranks, fault in merge_alike(faults):
        rank_names = shortened(named_ids("rank", ranks))
        host_names = shortened(str(r.hosts_of(ranks)))
        message = f"{prefix}{rank_names} ({host_names}): {fault.detail}"
        yield Finding(fault.code, fault.severity, ranks, fault.ids, message)
