"""Say whether an allocation is sound.

report = check(load_resource_set("R.json"), load_topology("node.xml"))
for finding in report.findings: ...
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Union

from rverify.base.errors import InputError
from rverify.base.text import named_ids, shortened
from rverify.rspec.idset import IdSet
from rverify.rspec.rankmap import RankMap, merge_alike
from rverify.rspec.resource_set import Holding, ResourceSet
from rverify.topology.model import Topology
from rverify.verify import node as checks
from rverify.verify.chain import against_parents, lineages, resolve
from rverify.verify.findings import Allocation, Fault, Finding, Report

Topologies = Union[Topology, Mapping[str, Topology], None]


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
    """Verify `r`, and each of its parents.

    topology: the whole node, standing for every rank, or one for each host name.
    seen: what the nested instance sees.
    parents: the enclosing allocations, outermost first.
    rank: check this rank only.
    relative_gpus: GPU ids count within the parent, as cores do.
    env: an environment whose masks must select the allocated GPUs; with `per_task`, some of them.
    accessible: the GPUs that a device cgroup lets the job open, within which its masks count.
    recorded: the node as it was when `r` was made, to name a card that has gone since. `seen` can serve too.
    """
    chain = [level.with_shared_gpus() for level in (*parents, r)]
    scopes = _scopes(chain, rank)
    findings: list[Finding] = []
    recorded = recorded or (seen if seen and _has_the_nodes_ids(seen, topology) else None)
    for depth in range(1, len(chain)):
        outer = _Level(chain[:depth], scopes[depth - 1], topology, relative_gpus, recorded, needs_every_host=False)
        findings += _findings(outer.faults, chain[depth - 1], f"parent {depth}, ")

    level = _Level(chain, scopes[-1], topology, relative_gpus, recorded, needs_every_host=True)
    viewed = _ranks_of_view(chain[-1], seen) if rank is None else scopes[-1]
    results = []
    for ranks, levels, node in level.resolved:
        held = levels[-1]
        results.append((ranks, (held, node.pus_of(held.cores) if node else None)))
        if node:
            level.faults += [(ranks, fault) for fault in checks.advice(held, node)]
        faults = list(checks.against_view(held, seen, node)) if seen else []
        known = node or seen
        if env is not None and known:
            within = levels[-2:][0].gpus if relative_gpus and accessible is None else accessible
            faults += checks.against_environment(held.gpus, known, env, within, per_task)
        level.faults += [(ranks & viewed, fault) for fault in faults]
    allocation = tuple(
        Allocation(ranks, r.hosts_of(ranks), held.cores, pus, held.gpus) for ranks, (held, pus) in merge_alike(results)
    )
    return Report(allocation).with_findings(*findings, *_findings(level.faults, r, ""))


class _Level:
    """The innermost R of a chain, resolved against its parents and the hardware."""

    def __init__(
        self,
        chain: Sequence[ResourceSet],
        scope: IdSet,
        topology: Topologies,
        relative: bool,
        recorded: Topology | None,
        needs_every_host: bool,
    ) -> None:
        self.faults = list(against_parents(chain, scope))
        self.resolved: list[tuple[IdSet, list[Holding], Topology | None]] = []
        nodes, kinds = _nodes(chain[-1], scope, topology, needs_every_host)
        for ranks, lineage in merge_alike(lineages(chain, scope)):
            for part, kind in kinds.split(ranks):
                node = None if kind is None else nodes[kind]
                levels, faults = resolve(lineage, node, relative)
                if node and len(chain) == 1:
                    faults += checks.against_hardware(levels[0], node, recorded if _is_of(recorded, node) else None)
                self.faults += [(part, fault) for fault in faults]
                if len(lineage) == len(chain):
                    self.resolved.append((part, levels, node))


def _has_the_nodes_ids(seen: Topology, node: Topologies) -> bool:
    """Stock Flux renumbers what it keeps, so its view is a record only if it has more GPUs than the node has now."""
    return seen.stamped or (isinstance(node, Topology) and len(seen.gpus) > len(node.gpus))


def _is_of(recorded: Topology | None, node: Topology) -> bool:
    return recorded is not None and (recorded.host == node.host or None in (recorded.host, node.host))


def _nodes(r: ResourceSet, scope: IdSet, topology: Topologies, required: bool) -> tuple[list[Topology], RankMap[int]]:
    """The kinds of node, and which ranks are of each."""
    if topology is None:
        return [], RankMap([])
    if isinstance(topology, Topology):
        return [topology], RankMap([(scope, 0)])
    kinds: dict[object, tuple[Topology, list[int]]] = {}
    for rank, host in zip(scope, r.hosts_of(scope)):
        name = host if host in topology else host.partition(".")[0]
        if name in topology:
            node = topology[name]
            kinds.setdefault((node.node_type, *((gpu.uuid, gpu.state) for gpu in node.gpus)), (node, []))[1].append(
                rank
            )
        elif required:
            raise InputError(f"there is no {host}.xml for rank {rank}", getattr(topology, "path", None))
    nodes = [node for node, _ in kinds.values()]
    return nodes, RankMap((IdSet(ranks), kind) for kind, (_, ranks) in enumerate(kinds.values()))


def _scopes(chain: Sequence[ResourceSet], rank: int | None) -> list[IdSet]:
    """The ranks to check at each level."""
    if rank is None:
        return [level.ranks for level in chain]
    chain[-1].holding(rank)
    scopes = [IdSet([rank])]
    for parent in reversed(chain[:-1]):
        scopes.insert(0, parent.ranks.select(scopes[0]))
    return scopes


def _ranks_of_view(r: ResourceSet, seen: Topology | None) -> IdSet:
    """One view can stand for all ranks only if they hold the same; otherwise it is its own host's."""
    own = r.ranks.select(r.hosts.positions(seen.host)) if seen and seen.host and len(r.groups) > 1 else None
    return own or r.ranks


def _findings(faults: list[tuple[IdSet, Fault]], r: ResourceSet, prefix: str) -> Iterator[Finding]:
    for ranks, fault in merge_alike(faults):
        where = f"{prefix}{shortened(named_ids('rank', ranks))} ({shortened(str(r.hosts_of(ranks)))})"
        yield Finding(fault.code, fault.severity, ranks, fault.ids, f"{where}: {fault.detail}")
