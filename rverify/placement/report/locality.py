"""Whether a job's GPUs are next to its cores."""

from __future__ import annotations

from rverify.placement.model.request import Grant
from rverify.placement.schedule.view import EngineView


def locality_of(engine: EngineView, grant: Grant) -> dict[int, bool]:
    """By GPU id: whether one of the grant's cores is beside it. Nothing for a job that is not bound to cores."""
    kind = engine.state_of(grant.rank).kind
    known = (gpu for gpu in grant.gpus if gpu in kind.index_of and grant.core_mask)
    return {gpu: bool(kind.gpus[kind.index_of[gpu]].near & grant.core_mask) for gpu in known}
