"""Turn a GPU driver's reading into the `GpuCondition` that is reported to the engine."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Measured, Overuse, StrayUse, rounded_up
from rverify.topology.drivers.usage import IDLE_MEMORY, GpuProcess, MemoryAttribution, attribute_memory, total_memory

Bookings = Mapping[int, Mapping[str, int]]
"""One node's bookings: for each GPU id, the jobs that hold the GPU, with the bytes that each has booked, or 0."""

_MPS_SERVER = "nvidia-cuda-mps"  # as the kernel shortens its name


def bookings_by_rank(running: Iterable[Job], ranks: Container[int]) -> Mapping[int, Bookings]:
    """Return what the running jobs have booked on each of these nodes. A node without GPU jobs is left out."""
    bookings: dict[int, dict[int, dict[str, int]]] = {}
    for job in running:
        for grant in job.grants:
            if grant.rank not in ranks:
                continue
            for share in grant.shares:
                on_node = bookings.setdefault(grant.rank, {})
                on_node.setdefault(share.id, {})[job.id] = share.memory or 0
    return bookings


def condition_of(
    finding: str | None,
    measured: Measured,
    on_gpu: Sequence[GpuProcess],
    booked: Mapping[str, int],
    on_node: Container[str] = (),
) -> GpuCondition:
    """Return a GPU's condition, by comparing the GPU driver's reading with what jobs have booked.

    `finding` says why the GPU is unhealthy, if it is. `on_gpu` are the processes that use it. `booked` has the bytes
    that each of its jobs has booked. `on_node` are the running jobs of the whole node, which may have strayed onto it.
    """
    # A stray job's memory is taken out first, so that it counts neither as a holder's nor as that of no job.
    strays = _stray_processes(on_gpu, booked, on_node)
    stray_pids = tuple(process.pid for processes in strays.values() for process in processes)
    stray_use = tuple(StrayUse(job, total_memory(processes)) for job, processes in strays.items())
    others = [process for process in on_gpu if process.pid not in stray_pids]
    in_use = max((measured.memory or 0) - sum(stray.used for stray in stray_use), 0)

    held = attribute_memory(in_use, others, booked)
    traced = _without_mps_servers(held.by_job, others)
    overuse = (Overuse(job, booked[job], used) for job, used in traced.items() if 0 < booked[job] < used)
    memory_by_job = {**_untraced_memory_by_job(in_use, held, booked), **held.by_job}
    return GpuCondition(
        problem=finding,
        foreign_memory=rounded_up(held.foreign_memory),
        foreign_pids=tuple(process.pid for process in held.foreign),
        measured=None if measured == Measured() else measured,
        overuse=tuple(overuse),
        memory_by_job={job: rounded_up(used) for job, used in memory_by_job.items() if used > booked[job]},
        stray_use=stray_use,
        stray_pids=stray_pids,
        traced_memory=traced,
    )


def is_busy(utilization: int | None, video_utilization: int | None) -> bool | None:
    """Return whether a GPU does any work, or None if its driver does not tell."""
    if utilization or video_utilization:
        return True
    return None if utilization is None else False


def _stray_processes(
    on_gpu: Sequence[GpuProcess], booked: Container[str], on_node: Container[str]
) -> dict[str, list[GpuProcess]]:
    """Return the processes of each job that uses the GPU without holding it.

    A job that has less than IDLE_MEMORY there is left out. A graphics library takes that much just to list the cards.
    """
    by_job: dict[str, list[GpuProcess]] = {}
    for process in on_gpu:
        jobs = [job for job in process.jobs if job in on_node]
        if jobs and not any(job in booked for job in process.jobs):
            by_job.setdefault(jobs[0], []).append(process)
    return {
        job: processes
        for job, processes in by_job.items()
        if total_memory(processes) >= IDLE_MEMORY or any(process.memory is None for process in processes)
    }


def _without_mps_servers(by_job: Mapping[str, int], on_gpu: Sequence[GpuProcess]) -> dict[str, int]:
    """Take the memory of an MPS server off the job that started it, since the server works for its neighbours too."""
    own_memory = dict(by_job)
    for process in on_gpu:
        job = next((job for job in process.jobs if job in by_job), None)
        if job and process.name == _MPS_SERVER:
            own_memory[job] -= process.memory or 0
    return own_memory


def _untraced_memory_by_job(in_use: int, held: MemoryAttribution, booked: Mapping[str, int]) -> dict[str, int]:
    """Divide the memory that nothing else explains among the jobs that booked none and have no visible process."""
    unexplained = in_use - held.foreign_memory
    for job, amount in booked.items():
        unexplained -= held.by_job.get(job, amount)
    if unexplained < IDLE_MEMORY:
        return {}
    untraced_jobs = [job for job, amount in booked.items() if not amount and job not in held.by_job]
    return {job: unexplained // len(untraced_jobs) for job in untraced_jobs}
