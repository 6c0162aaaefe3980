"""Say how a running job's use of the GPUs differs from what it booked.

`status`, `why`, `doctor` and the job's own output all show these sentences.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Optional

from rverify.base.text import named_ids
from rverify.base.units import format_duration, format_size
from rverify.placement.model.job import Job
from rverify.placement.model.job_use import OVERUSE_SECONDS, GpuMemory, JobUse, idle_seconds
from rverify.placement.model.policy import Enforcement
from rverify.placement.model.request import Grant
from rverify.rspec.idset import IdSet

STRAY_USE = "gpu-stray-use"
OVERUSE = "gpu-overuse"
IDLE = "gpu-idle"

_SECONDS_IDLE_BEFORE_WARNING = 600  # unless `enforce.idle` is shorter


class UseFinding(NamedTuple):
    """A warning about one job. The field names are keys of the JSON."""

    code: str
    host: Optional[str]  # None for an idle job on several nodes
    gpus: str  # an idset; empty likewise
    message: str  # it starts with "job ID"


class FindingsTold:
    """The findings that one job has been told of. It hears of each once, and of being idle once for each spell."""

    def __init__(self) -> None:
        self._told: set[UseFinding] = set()  # without their messages, whose figures change

    def news(self, findings: Iterable[UseFinding]) -> list[str]:
        """Take a job's present findings, and return a line for each that is new."""
        present = {finding._replace(message=""): finding for finding in findings}
        lines = [f"{finding.code}: {finding.message}" for key, finding in present.items() if key not in self._told]
        self._told = {key for key in self._told if key.code != IDLE} | present.keys()
        return lines


def use_findings(job: Job, use: JobUse, enforce: Enforcement) -> Iterator[UseFinding]:
    """Yield a finding for each GPU that a job uses without holding it or beyond its booking, and one if it is idle."""
    for grant in job.grants:
        if grant.rank not in use:
            continue
        for memory in use[grant.rank].stray:
            yield UseFinding(STRAY_USE, grant.host, str(memory.gpu), _stray_message(job, grant, memory))
        for memory in use[grant.rank].held:
            if memory.is_over:
                yield UseFinding(OVERUSE, grant.host, str(memory.gpu), _overuse_message(job, grant, memory, enforce))
    seconds = idle_seconds(job, use) or 0
    if seconds >= min(enforce.idle or _SECONDS_IDLE_BEFORE_WARNING, _SECONDS_IDLE_BEFORE_WARNING):
        yield _idle_finding(job, seconds, enforce)


def why_over_memory(job: Job, use: JobUse, enforce: Enforcement) -> Optional[str]:
    """Return why `enforce.gpu_memory` ends a job now, or None if it does not."""
    if not enforce.gpu_memory:
        return None
    for grant in job.grants:
        node_use = use.get(grant.rank)
        if node_use and node_use.stays_over_booking:
            memory = max(node_use.held, key=lambda memory: memory.used - memory.booked if memory.is_over else 0)
            found = f"it {_uses(job, grant, memory)}, and booked {format_size(memory.booked)}"
            duration = f"It has been over its booking for {format_duration(node_use.overuse_seconds)}"
            return f"{found}. {duration} (enforce.gpu_memory). Book more GPU memory with --gpu-memory"
    return None


def why_idle_job_is_preempted(seconds: float) -> str:
    """Return why `enforce.idle` ends a job."""
    return f"its GPUs have been idle for {format_duration(seconds)} (enforce.idle)"


def _stray_message(job: Job, grant: Grant, memory: GpuMemory) -> str:
    held = named_ids("GPU", IdSet(grant.gpus)) if grant.gpus else "no GPU"
    advice = "Check that it does not set a mask of its own, such as CUDA_VISIBLE_DEVICES."
    return f"job {job.id} {_uses(job, grant, memory)}, which it does not hold. It holds {held}. {advice}"


def _overuse_message(job: Job, grant: Grant, memory: GpuMemory, enforce: Enforcement) -> str:
    message = f"job {job.id} {_uses(job, grant, memory)}, and booked {format_size(memory.booked)}."
    if enforce.gpu_memory:
        return f"{message} It is ended if that lasts for {format_duration(OVERUSE_SECONDS)}."
    return message


def _idle_finding(job: Job, seconds: float, enforce: Enforcement) -> UseFinding:
    consequence = ""
    if enforce.idle:
        consequence = f" After {format_duration(enforce.idle)} it is preempted, if another job waits."
    if len(job.grants) > 1:
        message = f"job {job.id} has left its GPUs idle for {format_duration(seconds)}.{consequence}"
        return UseFinding(IDLE, None, "", message)
    (grant,) = job.grants
    gpus = IdSet(grant.gpus)
    message = f"job {job.id} has left {named_ids('GPU', gpus)} idle for {format_duration(seconds)}.{consequence}"
    return UseFinding(IDLE, grant.host, str(gpus), message)


def _uses(job: Job, grant: Grant, memory: GpuMemory) -> str:
    """Return words such as `uses 12G of GPU 0`. The host is named only for a job on several."""
    amount = f"{format_size(memory.used)} of " if memory.used else ""
    host = f" on {grant.host}" if len(job.grants) > 1 else ""
    return f"uses {amount}GPU {memory.gpu}{host}"
