"""Set what is measured on a GPU against what its jobs have booked."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from rverify.topology.drivers import processes
from rverify.topology.drivers.answer import Use

NOISE = 128 << 20  # an idle card, or an idle MPS server, holds less than this


class Tenant(NamedTuple):
    """A process on a GPU. One that /proc does not show, as from inside a container, has no name."""

    pid: int
    memory: Optional[int] = None
    name: Optional[str] = None
    jobs: tuple[str, ...] = ()  # those that it runs in


class Account(NamedTuple):
    foreign_memory: int = 0  # bytes that no job accounts for
    foreign: tuple[Tenant, ...] = ()
    by_job: Mapping[str, int] = {}  # bytes, for each job that the use can be traced to


def tenants(use: Use, jobs_of: Callable[[int], Iterable[str]]) -> tuple[Tenant, ...]:
    return tuple(Tenant(pid, memory, processes.name(pid), tuple(jobs_of(pid))) for pid, memory in use.processes)


def account(used: Optional[int], on_gpu: Sequence[Tenant], booked: Mapping[str, int]) -> Account:
    """`booked` has every job that holds the GPU, with its bytes, or 0 if it named none.

    Memory that cannot be traced to a process may be a job's, so it is foreign only beyond what the jobs could hold.
    """
    by_job, foreign = Counter[str](), []
    for tenant in on_gpu:
        job = next((job for job in tenant.jobs if job in booked), None)
        if job is not None:
            by_job[job] += tenant.memory or 0
        elif tenant.name or not booked:
            foreign.append(tenant)
    theirs = sum(tenant.memory or 0 for tenant in foreign)
    untraced = max((used or 0) - theirs - sum(by_job.values()), 0)
    unseen = [memory for job, memory in booked.items() if not by_job[job]]
    if all(unseen):
        theirs += max(untraced - sum(unseen), 0)
    theirs = theirs if theirs >= NOISE else 0
    return Account(theirs, tuple(foreign) if theirs or _is_unmeasured(foreign) else (), +by_job)


def _is_unmeasured(foreign: Sequence[Tenant]) -> bool:
    return any(tenant.memory is None for tenant in foreign)
