"""Put the fields of a status into words, the same for `status`, its live view and `why`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.text import named_ids
from rverify.base.units import format_duration
from rverify.cli.render.live_use import use_warnings
from rverify.placement.report.records import Amounts, FinishedJob, GpuStatus, JobStatus, Status
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.states import FAULT_CODES


class Notice(NamedTuple):
    """An error or a warning that a status shows."""

    severity: str
    code: str | None
    message: str


def status_findings(status: Status) -> Iterator[Notice]:
    """Yield the errors and warnings that concern the whole queue."""
    if status.policy_unreadable:
        message = f"no GPU job starts until the policy can be read: {status.policy_error}"
        yield Notice("error", "policy-unreadable", message)
    elif status.policy_error:
        yield Notice("error", "policy-refused", f"the policy as now written is not in force: {status.policy_error}")
    for warning in status.warnings:
        yield Notice("warning", None, warning)


def gpu_findings(gpu: GpuStatus) -> Iterator[Notice]:
    """Yield an error for a GPU that is out of service with a fault, and a warning for each use that was not booked."""
    fault_code, _, fault = (gpu.reason or "").partition(": ")
    if fault_code in FAULT_CODES.values():
        yield Notice("error", fault_code, f"{gpu.host}: {fault}")
    for warning in use_warnings(gpu):
        yield Notice("warning", warning.code, f"{gpu.host} GPU {gpu.id}: {warning.text}")


def idle_findings(status: Status) -> Iterator[Notice]:
    """Yield a warning for each job that leaves its GPUs idle. A job's other findings are among those of the GPUs."""
    for job in status.jobs:
        if warning := job.idle_warning:
            yield Notice("warning", warning.code, warning.message)


def time_used(job: JobStatus, now: float) -> str:
    """Return how long a job has run, with its time limit if it has one: `10m of 2h`."""
    start = job.start or 0
    text = format_duration(max(now - start, 0))
    if job.end is not None:
        text += f" of {format_duration(job.end - start)}"
    if job.preempted_for is not None:
        text += ", preempted"
    elif (job.idle_seconds or 0) >= 1:
        text += f", idle {format_duration(job.idle_seconds or 0)}"
    return text


def time_waited(job: JobStatus, now: float) -> str:
    """Return how long a job has been in the queue."""
    return format_duration(max(now - job.submitted, 0))


def run_time(job: FinishedJob) -> str | None:
    """Return how long an ended job ran, or None if it never started."""
    if job.start is None or job.end is None:
        return None
    return format_duration(max(job.end - job.start, 0))


def starts_in(job: JobStatus, now: float) -> str | None:
    """Return when a waiting job should start, as in `in 10m`, or None if that is not known."""
    if job.estimated_start is None:
        return None
    return f"in {format_duration(max(job.estimated_start - now, 0))}"


def place(job: JobStatus) -> str:
    """Return a running job's hosts, and for a job on one node also its GPUs and cores: `gpu3 GPU 1, cores 4-7`."""
    if len(job.nodes) != 1:
        return str(Hostlist(node.host for node in job.nodes))
    (node,) = job.nodes
    held = []
    if node.gpus:
        held.append(named_ids("GPU", IdSet(node.gpus)))
    if node.cores:
        held.append(named_ids("core", IdSet.parse(node.cores)))
    text = f"{node.host} {', '.join(held)}"
    return f"{text} (far apart)" if job.local is False else text


def used_of(amounts: Amounts) -> str:
    """Return the part in use and the total: `3/8`."""
    return f"{amounts.used:,}/{amounts.total:,}"


def state_and_reason(state: str, reason: str | None) -> str:
    """Return the state of a node or a GPU, with its reason if it has one."""
    return f"{state}: {reason}" if reason else state
