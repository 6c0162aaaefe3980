"""Say which GPUs a job that has a node whole did not get, and why."""

from __future__ import annotations

from rverify.base.units import format_size
from rverify.placement.allocate.bitsets import bits
from rverify.placement.allocate.node.constraints import Obstacle, usable_gpus
from rverify.placement.allocate.whole_nodes import gpus_out_of_service
from rverify.placement.model.request import Grant
from rverify.placement.schedule.view import EngineView
from rverify.rspec.scheduling import MissingGpu


def missing_gpus(engine: EngineView, grant: Grant) -> tuple[MissingGpu, ...]:
    """Return the GPUs that a grant of a whole node would have if they were in service. Any other grant misses none."""
    if not grant.need.exclusive:
        return ()
    state = engine.state_of(grant.rank)
    usable = usable_gpus(state, grant.need)
    if isinstance(usable, Obstacle):  # it asks for a kind of GPU that the node does not have
        return ()
    missing = list(state.node_type.missing_from_offer)
    for index in bits(gpus_out_of_service(state)):
        gpu_id = state.node_type.gpus[index].gpu.id
        if index in usable and gpu_id not in grant.gpus:
            missing.append(MissingGpu(gpu_id, _reason(engine, grant.rank, gpu_id)))
    return tuple(sorted(missing))


def _reason(engine: EngineView, rank: int, gpu_id: int) -> str:
    drain_reason = engine.drain_reasons(rank).get(gpu_id)
    if drain_reason is not None:
        return f"drained: {drain_reason}" if drain_reason else "drained"
    condition = engine.conditions_of(rank)[gpu_id]
    if condition.problem:
        return condition.problem
    if condition.is_locked_by_outsider:
        return "gpu-foreign-use: it is in exclusive-process mode, and in use by a process of no job"
    outsiders = "processes that have not booked it" if condition.stray_use else "processes of no job"
    return f"gpu-foreign-use: {outsiders} hold {format_size(condition.outsiders_memory)}"
