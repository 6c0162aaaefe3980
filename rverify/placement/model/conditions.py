"""From what a driver measures on a GPU to what the engine is told of it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Measured, Overuse
from rverify.topology.drivers.usage import NOISE, Tenant, account

Bookings = Mapping[int, Mapping[str, int]]
"""By GPU id, the jobs that hold it, each with the bytes that it has booked, or 0."""


def bookings_by_rank(running: Iterable[Job], ranks: Container[int]) -> Mapping[int, Bookings]:
    booked: dict[int, dict[int, dict[str, int]]] = {}
    for job in running:
        for grant in job.grants:
            for share in grant.shares if grant.rank in ranks else ():
                booked.setdefault(grant.rank, {}).setdefault(share.id, {})[job.id] = share.memory or 0
    return booked


def condition_of(
    finding: str | None, measured: Measured, on_gpu: Sequence[Tenant], booked: Mapping[str, int]
) -> GpuCondition:
    held = account(measured.memory, on_gpu, booked)
    return GpuCondition(
        finding,
        -(-held.foreign_memory // NOISE) * NOISE,  # each change makes the scheduler plan again
        tuple(tenant.pid for tenant in held.foreign),
        None if measured == Measured() else measured,
        tuple(Overuse(job, booked[job], used) for job, used in held.by_job.items() if 0 < booked[job] < used),
    )
