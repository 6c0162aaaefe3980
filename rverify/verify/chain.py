"""Follow a nested allocation up through its parents, into whole-node numbering.

Each R counts ranks and cores within the one before it. Ranks that hold the same at every level are followed together.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rverify.base.text import named_ids, plural
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, ResourceSet
from rverify.topology.model import Topology
from rverify.verify.findings import ERROR, Fault

Lineage = tuple[Holding, ...]
"""What one rank holds at each level, outermost first. It is shorter than the chain if a parent lacks the rank."""


def lineages(chain: Sequence[ResourceSet], ranks: IdSet) -> Iterator[tuple[IdSet, Lineage]]:
    """Split some ranks of the innermost R by their lineage."""
    *parents, inner = chain
    for part, held in inner.holdings.split(ranks):
        if held is None:
            continue
        housed = part & IdSet(range(len(parents[-1].ranks))) if parents else IdSet()
        if part - housed:
            yield part - housed, (held,)
        if housed:
            outer = parents[-1].ranks
            for outer_part, lineage in lineages(parents, outer.select(housed)):
                yield outer.positions(outer_part), (*lineage, held)


def resolve(lineage: Lineage, node: Topology | None, relative_gpus: bool) -> tuple[list[Holding], list[Fault]]:
    """Each level in whole-node numbering, and how the last one oversteps its parent."""
    levels, faults = [lineage[0]], list[Fault]()
    for held in lineage[1:]:
        parent = levels[-1]
        counted = IdSet(range(len(parent.cores)))
        order = node.nested_order(list(parent.cores)) if node else list(parent.cores)
        offered = IdSet(range(len(parent.gpus))) if relative_gpus else parent.gpus
        gpus = parent.gpus.select(held.gpus) if relative_gpus else held.gpus
        levels.append(Holding(IdSet(order[core] for core in held.cores & counted), gpus))
        faults = list(_overstep(held, counted, offered, relative_gpus))
    return levels, faults


def against_parents(chain: Sequence[ResourceSet], ranks: IdSet) -> Iterator[tuple[IdSet, Fault]]:
    """How these ranks of the innermost R overstep its parent in hosts, and its ancestors in time."""
    *parents, inner = chain
    if not parents:
        return
    parent = parents[-1]
    housed = ranks & IdSet(range(len(parent.ranks)))
    if ranks - housed:
        detail = f"the parent has only {plural(len(parent.ranks), 'rank')} ({parent.hosts})."
        yield ranks - housed, Fault("host-not-in-parent", ERROR, ranks - housed, detail)
    mine, theirs = inner.hosts_of(housed), parent.hosts.select(housed)
    if mine != theirs:
        astray = housed.select(mine.differences(theirs))
        detail = f"the parent has {parent.hosts.select(astray)} there. A nested R counts ranks within its parent."
        yield astray, Fault("host-not-in-parent", ERROR, astray, detail)
    end = next((r.expiration for r in reversed(parents) if r.expiration), 0)
    start = next((r.starttime for r in reversed(parents) if r.starttime), 0)
    if end and inner.expiration > end:
        yield ranks, Fault("outlives-parent", ERROR, IdSet(), f"ends {inner.expiration - end:g} s after its parent.")
    elif 0 < inner.starttime < start:
        yield (
            ranks,
            Fault("outlives-parent", ERROR, IdSet(), f"starts {start - inner.starttime:g} s before its parent."),
        )


def _overstep(held: Holding, cores: IdSet, gpus: IdSet, relative_gpus: bool) -> Iterator[Fault]:
    if held.cores - cores:
        has = f"{plural(len(cores), 'core')}, which a nested R counts from 0"
        detail = f"holds {named_ids('core', held.cores - cores)}, but its parent has {has}."
        yield Fault("core-not-in-parent", ERROR, held.cores - cores, detail)
    if held.gpus - gpus:
        detail = f"holds {named_ids('GPU', held.gpus - gpus)}, but its parent has {named_ids('GPU', gpus)}."
        if not relative_gpus and held.gpus.last < len(gpus):
            detail += "\nIf its GPUs count within the parent, as under device cgroups, pass --relative-gpus."
        yield Fault("gpu-not-in-parent", ERROR, held.gpus - gpus, detail)
