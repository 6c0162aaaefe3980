"""Faults to put into what a backend saw, which show that the harness can fail, and under which code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from rverify.binding.environment import job_environment
from rverify.harness.observed import Observed, OnNode, families
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology


class _Site(NamedTuple):
    """An allocation on one node, its parent there, and its earlier siblings there."""

    part: OnNode
    parent: OnNode | None
    earlier: list[OnNode]
    node: Topology


def _drop_a_gpu(site: _Site) -> bool:
    seen = site.part.seen
    if seen is None or not seen.gpus:
        return False
    site.part.seen = replace(seen, gpus=seen.gpus[1:])
    return True


def _swap_two_gpus(site: _Site) -> bool:
    seen = site.part.seen
    if seen is None or len(seen.gpus) < 2:
        return False
    one, other, *rest = seen.gpus
    site.part.seen = replace(seen, gpus=(replace(other, id=one.id), replace(one, id=other.id), *rest))
    return True


def _keep_the_parents_mask(site: _Site) -> bool:
    outer = site.parent.held.gpus if site.parent else site.node.gpu_ids
    if outer == site.part.held.gpus:
        return False
    site.part.env = job_environment(site.node, outer).set
    return True


def _reach_beyond_the_parent(site: _Site) -> bool:
    outside = site.node.gpu_ids - site.parent.held.gpus if site.parent else IdSet()
    return bool(outside) and _give(site, outside.first)


def _take_a_siblings_gpu(site: _Site) -> bool:
    theirs = IdSet.union(sibling.held.gpus for sibling in site.earlier if not sibling.sessions)
    return bool(theirs) and _give(site, theirs.first)


def _swap_the_tasks_gpus(site: _Site) -> bool:
    tasks = site.part.tasks
    site.part.tasks = [task._replace(env=other.env) for task, other in zip(tasks, reversed(tasks))]
    return bool(tasks)


def _give(site: _Site, gpu: int) -> bool:
    """Consistently, so that nothing but the holding itself is wrong."""
    part, gpus = site.part, site.part.held.gpus | IdSet([gpu])
    part.held, part.env = part.held._replace(gpus=gpus), job_environment(site.node, gpus).set
    if part.seen:
        part.seen = replace(
            part.seen, gpus=tuple(sorted([*part.seen.gpus, site.node.gpu(gpu)], key=lambda each: each.id))
        )
    return True


FAULTS: dict[str, tuple[Callable[[_Site], bool], str]] = {
    "gpu-dropped": (_drop_a_gpu, "an allocation with a GPU"),
    "gpus-swapped": (_swap_two_gpus, "an allocation with two GPUs"),
    "stale-mask": (_keep_the_parents_mask, "an allocation with fewer GPUs than its parent"),
    "beyond-parent": (_reach_beyond_the_parent, "a nested allocation whose parent lacks one of the node's GPUs"),
    "gpu-twice": (_take_a_siblings_gpu, "two siblings on one node, the first with a whole GPU"),
    "tasks-swapped": (_swap_the_tasks_gpus, "an allocation with GPUs next to different cores of its own"),
}


def inject(fault: str, observed: list[Observed], node: Topology) -> bool:
    """Put the fault in at the first place that can take it. Returns whether there was one."""
    return any(map(FAULTS[fault][0], _sites(observed, node)))


def _sites(observed: list[Observed], node: Topology) -> Iterator[_Site]:
    for parent, siblings in families(observed):
        parts = [part for sibling in siblings for part in sibling.nodes]
        for at, part in enumerate(parts):
            earlier = [other for other in parts[:at] if other.rank == part.rank]
            yield _Site(part, parent.nodes[part.rank] if parent else None, earlier, node)
