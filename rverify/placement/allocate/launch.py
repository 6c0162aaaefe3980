"""From a grant to the environment of the job's processes."""

from __future__ import annotations

from collections.abc import Container, Iterator

from rverify.binding.environment import Environment, Share, job_environment
from rverify.placement.allocate.nodes import Slot
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.request import Grant, Request
from rverify.topology.model import Gpu


def granted_slots(pool: Pool, grant: Grant) -> Iterator[Slot]:
    kind = pool.state(grant.rank).kind
    return (kind.slots[kind.index_of[gpu]] for gpu in grant.gpus)


def selector_of(pool: Pool, gpu: Gpu) -> str | None:
    """The variable that the policy declares for a device."""
    declared = pool.policy.gpu_resources.values()
    return next((each.variable for each in declared if each.variable and each.match.matches(gpu)), None)


def grant_environment(pool: Pool, request: Request, grant: Grant, accessible: Container[int] | None) -> Environment:
    need, slots = grant.need, list(granted_slots(pool, grant))
    shares = {
        slot.gpu.id: Share(need.sessions, slot.device_limit, need.gpu_memory or None, pool.policy.mps_threads)
        for slot in slots
    }
    selectors = {slot.gpu.id: name for slot in slots if (name := selector_of(pool, slot.gpu))}
    nics = () if (request.max_hca or pool.policy.max_hca_per_gpu) == "inf" else grant.nics
    topology = pool.nodes[grant.rank].topology
    return job_environment(
        topology, grant.gpus, nics, accessible=accessible, shares=shares if need.sessions else None, selectors=selectors
    )
