"""Attribute the memory that is in use on a GPU to the jobs that hold the GPU, and the rest to foreign processes.

A process is "foreign" if it belongs to none of those jobs.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from rverify.topology.drivers import processes
from rverify.topology.drivers.report import GpuUsage

IDLE_MEMORY = 128 << 20  # bytes; an idle card, or an idle MPS server, holds less than this


class GpuProcess(NamedTuple):
    """A process on a GPU, with what /proc adds to the driver's facts."""

    pid: int
    memory: Optional[int] = None  # bytes
    name: Optional[str] = None  # None if /proc does not show it, as from inside a container
    jobs: tuple[str, ...] = ()  # the ids of the jobs that it runs in


class MemoryAttribution(NamedTuple):
    """The memory in use on one GPU, divided between its jobs and foreign processes."""

    foreign_memory: int = 0  # bytes that no job accounts for
    foreign: tuple[GpuProcess, ...] = ()
    by_job: Mapping[str, int] = {}  # bytes, for each job that the use can be traced to


def gpu_processes(usage: GpuUsage, jobs_of: Callable[[int], Iterable[str]]) -> tuple[GpuProcess, ...]:
    """Return the processes on a GPU, each with its name and with the jobs that `jobs_of` gives for its pid."""
    return tuple(GpuProcess(pid, memory, processes.name(pid), tuple(jobs_of(pid))) for pid, memory in usage.processes)


def total_memory(on_gpu: Iterable[GpuProcess]) -> int:
    """Return the bytes that these processes hold. One whose memory is not known counts with none."""
    return sum(process.memory or 0 for process in on_gpu)


def attribute_memory(used: Optional[int], on_gpu: Sequence[GpuProcess], booked: Mapping[str, int]) -> MemoryAttribution:
    """Divide the `used` bytes of a GPU between its jobs and foreign processes.

    booked: the bytes that each job on the GPU has booked, by job id; 0 for a job that gave no size.

    Memory that cannot be traced to a process may be a job's, so it is foreign only beyond what the jobs could hold.
    For example, with 7G in use and no visible process, 3G is foreign if the one job booked 4G, and none is if it gave
    no size.
    """
    by_job = Counter[str]()
    foreign = []
    for process in on_gpu:
        job = next((job for job in process.jobs if job in booked), None)
        if job is not None:
            by_job[job] += process.memory or 0
        elif process.name or not booked:  # a process without a name is not in our /proc, and may be a job's
            foreign.append(process)
    traced = {job: memory for job, memory in by_job.items() if memory > 0}

    foreign_memory = total_memory(foreign)
    untraced = max((used or 0) - foreign_memory - sum(traced.values()), 0)
    untraced_bookings = [memory for job, memory in booked.items() if job not in traced]
    if 0 not in untraced_bookings:  # a job that gave no size could hold all of it
        foreign_memory += max(untraced - sum(untraced_bookings), 0)

    if foreign_memory >= IDLE_MEMORY:
        return MemoryAttribution(foreign_memory, tuple(foreign), traced)
    # Less than IDLE_MEMORY is ignored. The foreign processes are then reported only if one's memory is unknown.
    is_unmeasured = any(process.memory is None for process in foreign)
    return MemoryAttribution(0, tuple(foreign) if is_unmeasured else (), traced)
