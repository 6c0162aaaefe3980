"""Choose the columns of the live view's tables: GPUs, nodes, lists, and running, waiting and ended jobs."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from rich.text import Text

from rverify.base.text import printable
from rverify.base.units import format_size
from rverify.cli.render import phrases
from rverify.cli.render.watch.columns import Column
from rverify.placement.report.overview import NodeGroup
from rverify.placement.report.records import FinishedJob, GpuStatus, JobStatus
from rverify.rspec.idset import IdSet

_NARROW_BAR = 5
_WIDE_BAR = 10
_SCREEN_WIDTH_FOR_WIDE_BARS = 110
_NOT_MEASURED = Text("-", "dim")  # unlike None, this keeps its column on the screen
_STYLE_OF_END = {"done": "green", "failed": "red"}  # any other end is yellow


def gpu_columns(gpus: Sequence[GpuStatus], screen_width: int, has_several_nodes: bool) -> list[Column]:
    """Return the table of GPUs: what jobs have booked of each, beside what its driver measures."""
    bar_width = _WIDE_BAR if screen_width >= _SCREEN_WIDTH_FOR_WIDE_BARS else _NARROW_BAR
    sessions = ["whole" if gpu.whole else f"{gpu.sessions}/{gpu.max_sessions}" for gpu in gpus]
    session_bars = [_bar(gpu.sessions / gpu.max_sessions, bar_width, "cyan") for gpu in gpus]
    utilizations = [gpu.measured.utilization if gpu.measured else None for gpu in gpus]
    percentages = [_NOT_MEASURED if percent is None else f"{percent}%" for percent in utilizations]
    busy_bars = [None if percent is None else _bar(percent / 100, bar_width, "green") for percent in utilizations]
    return [
        Column("HOST", [gpu.host if has_several_nodes else None for gpu in gpus]),
        Column("GPU", [gpu.id for gpu in gpus], align="right"),
        Column("MODEL", [_short_model(gpu) for gpu in gpus], min_width=10, drop_order=3),
        Column("SESSIONS", sessions, align="right", group="booked"),
        Column("", session_bars, drop_order=1, group="booked"),
        Column("MEMORY", [_booked_memory(gpu) for gpu in gpus], align="right", drop_order=4, group="booked"),
        Column("BUSY", percentages, align="right", group="measured"),
        Column("", busy_bars, drop_order=2, group="measured"),
        Column("MEMORY", [_measured_memory(gpu) for gpu in gpus], align="right", group="measured"),
        Column("JOBS", [_state_and_jobs(gpu) for gpu in gpus], min_width=10),
    ]


def node_columns(groups: Sequence[NodeGroup]) -> list[Column]:
    """Return the table of groups of like nodes."""
    return [
        Column("HOSTS", [group.hosts for group in groups], min_width=16),
        Column("NODES", [f"{group.nodes:,}" for group in groups], align="right"),
        Column("GPUS", [f"{group.gpus:,}" for group in groups], align="right", drop_order=2),
        Column("SESSIONS", [phrases.used_of(group.sessions) for group in groups], align="right"),
        Column("CORES", [phrases.used_of(group.cores) for group in groups], align="right", drop_order=1),
        Column("STATE", [phrases.state_and_reason(group.state, group.reason) for group in groups], min_width=8),
    ]


def running_columns(jobs: Sequence[JobStatus], now: float, has_several_nodes: bool) -> list[Column]:
    """Return the table of the jobs that hold resources."""
    if has_several_nodes:
        place = Column("WHERE", [phrases.place(job) for job in jobs], min_width=16)
    else:
        place = Column("GPUS", [IdSet(gpu for node in job.nodes for gpu in node.gpus) for job in jobs])
    times = ["housekeeping" if job.state == "housekeeping" else phrases.time_used(job, now) for job in jobs]
    return [
        *_identity_columns(jobs),
        place,
        Column("TIME", times, align="right"),
        Column("COMMAND", [job.command for job in jobs], min_width=16, drop_order=1),
    ]


def waiting_columns(jobs: Sequence[JobStatus], now: float) -> list[Column]:
    """Return the table of the waiting jobs, which are in the order of the queue."""
    return [
        *_identity_columns(jobs),
        Column("WANTS", [job.wants for job in jobs], min_width=14, drop_order=3),
        Column("WAITED", [phrases.time_waited(job, now) for job in jobs], align="right", drop_order=4),
        Column("STARTS", [phrases.starts_in(job, now) for job in jobs], drop_order=1),
        Column("REASON", [Text(printable(job.reason.code), "yellow") if job.reason else None for job in jobs]),
    ]


def list_columns(lists: Sequence[FinishedJob]) -> list[Column]:
    """Return the table of the lists of commands that are being run, with how far each has come."""
    counts = [each.lines for each in lists]
    return [
        *_identity_columns(lists),
        Column("DONE", [f"{lines.succeeded:,}" if lines else None for lines in counts], align="right", drop_order=3),
        Column("FAILED", [f"{lines.failed:,}" if lines else None for lines in counts], align="right"),
        Column("LEFT", [f"{lines.remaining:,}" if lines else None for lines in counts], align="right"),
    ]


def ended_columns(jobs: Sequence[FinishedJob]) -> list[Column]:
    """Return the table of the jobs that ended last."""
    return [
        *_identity_columns(jobs),
        Column("STATE", [Text(printable(job.state), _STYLE_OF_END.get(job.state, "yellow")) for job in jobs]),
        Column("EXIT", [job.exit_status for job in jobs], align="right"),
        Column("TIME", [phrases.run_time(job) for job in jobs], align="right", drop_order=3),
        Column("COMMAND", [job.command for job in jobs], min_width=16, drop_order=1),
    ]


def _identity_columns(jobs: Sequence[JobStatus] | Sequence[FinishedJob]) -> list[Column]:
    return [
        Column("JOB", [job.id for job in jobs]),
        Column("NAME", [job.name for job in jobs], min_width=10),
        Column("USER", [job.user_name or job.user for job in jobs], min_width=8, drop_order=2),
    ]


def _bar(fraction: float, width: int, colour: str) -> Text:
    """Return a bar that is filled to this fraction. It is empty only at 0, and full only at 1."""
    filled = width if fraction >= 1 else min(ceil(fraction * width), width - 1)
    return Text.assemble(("█" * filled, colour), ("░" * (width - filled), "dim"))


def _short_model(gpu: GpuStatus) -> str | None:
    """Return a GPU's model without the brand, so that a narrow column still tells models apart."""
    model = gpu.model or ""
    for brand in ("NVIDIA ", "GeForce ", "Tesla ", "AMD ", "Instinct ", "Intel(R) ", "Data Center GPU "):
        model = model.removeprefix(brand)
    return model or None


def _booked_memory(gpu: GpuStatus) -> str | None:
    if not gpu.memory:
        return None
    booked = gpu.memory if gpu.whole else gpu.memory_used
    return f"{format_size(booked)}/{format_size(gpu.memory)}"


def _measured_memory(gpu: GpuStatus) -> Text:
    """Return the memory in use, in yellow if some of it was not booked."""
    if gpu.measured is None or gpu.measured.memory is None:
        return _NOT_MEASURED
    is_unbooked = gpu.foreign_memory or gpu.overuse or gpu.stray_use
    return Text(format_size(gpu.measured.memory), "yellow" if is_unbooked else "")


def _state_and_jobs(gpu: GpuStatus) -> Text:
    """Return the jobs on a GPU. If it is out of service, its state comes before them, and the reason after."""
    jobs = printable(",".join(gpu.jobs))
    if gpu.state == "up":
        return Text(jobs) if jobs else Text("-", "dim")
    text = Text(gpu.state, "bold red")
    if jobs:
        text.append(f" {jobs}")
    if gpu.reason:
        text.append(f": {printable(gpu.reason)}")
    return text
