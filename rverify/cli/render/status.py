"""Write `status` and `why` as text. A small cluster is listed GPU by GPU, and a large one in groups of like nodes."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from math import ceil

from rverify.base.text import named_ids, plural, printable, shortened
from rverify.base.units import format_duration, format_size
from rverify.cli.render.jobs import end_verb
from rverify.cli.render.live_use import measured_text
from rverify.cli.render.phrases import (
    Notice,
    gpu_findings,
    idle_findings,
    place,
    run_time,
    starts_in,
    state_and_reason,
    status_findings,
    time_used,
    time_waited,
    used_of,
)
from rverify.cli.render.terminal import finding_line, table, verdict
from rverify.placement.report.overview import NodeGroup, Overview
from rverify.placement.report.records import (
    STATES_WITH_RESOURCES,
    FinishedJob,
    GpuStatus,
    JobStatus,
    Why,
)
from rverify.rspec.idset import IdSet

# A job with one of these reasons has no place in the queue, and no operator's command would let it start.
_REASONS_NOT_FOR_OPERATORS = ("stopped", "narrowed", "dependency", "policy-unreadable")
_BAR_WIDTH = 10


def status_text(overview: Overview) -> str:
    """Return the text of `rverify status`: totals and warnings, then tables of nodes, GPUs and jobs."""
    status = overview.status
    blocks = [_totals(overview), *map(_notice_line, status_findings(status))]

    header = ["HOSTS", "NODES", "STATE", "GROUP", "WEIGHT", "CORES", "GPUS", "SESSIONS", "RESOURCES"]
    node_table = table(header, map(_node_group_row, overview.groups))
    blocks.append(node_table + _omitted_note(overview.more_groups, "groups of nodes"))

    if status.gpus:
        blocks.append(_gpu_table(status.gpus))
    gpu_notices = [_notice_line(notice) for gpu in status.gpus for notice in gpu_findings(gpu)]
    gpu_notices += map(_notice_line, idle_findings(status))
    if gpu_notices:
        blocks.append("\n".join(gpu_notices))

    running = [job for job in status.jobs if job.state == "running"]
    if running:
        header = ["RUNNING", "NAME", "USER", "TYPE", "TIME", "WHERE"]
        running_table = _job_table(header, running, [_running_row(job, status.time) for job in running])
        blocks.append(running_table + _omitted_note(overview.more_running, "jobs"))

    in_housekeeping = [job for job in status.jobs if job.state == "housekeeping"]
    if in_housekeeping:
        rows = [(job.id, job.name, _time_in_housekeeping(job, status.time), place(job)) for job in in_housekeeping]
        blocks.append(table(["HOUSEKEEPING", "NAME", "TIME", "WHERE"], rows))

    waiting = [job for job in status.jobs if job.state not in STATES_WITH_RESOURCES]
    if waiting:
        header = ["QUEUE", "NAME", "USER", "TYPE", "PRIORITY", "WANTS", "WAITED", "STARTS", "REASON"]
        waiting_table = _job_table(header, waiting, [_waiting_row(job, status.time) for job in waiting])
        blocks.append(waiting_table + _omitted_note(status.queue.pending - len(waiting), "jobs"))

    if status.lists:
        header = ["LIST", "NAME", "USER", "STATE", "DONE", "FAILED", "LEFT"]
        blocks.append(table(header, map(_list_row, status.lists)))

    if status.finished:
        header = ["FINISHED", "NAME", "USER", "STATE", "EXIT", "TIME", "COMMAND"]
        blocks.append(table(header, map(_finished_row, status.finished)))
    return "\n\n".join(blocks)


def finished_text(job: FinishedJob) -> str:
    """Return the text of `rverify why` for a job of `run` that has left the queue."""
    if job.state == "running":
        outcome = "is a list of commands that is still being run"
    elif job.state == "pending":
        outcome = "is a list of commands, none of which has started yet"
    else:
        when = "before it started" if job.start is None else f"after {run_time(job)}"
        if job.gpus:
            when += f" on {named_ids('GPU', IdSet(job.gpus))}"
        if job.hosts:
            when += f" of {job.hosts}" if job.gpus else f" on {job.hosts}"
        status = f"with exit status {job.exit_status}"
        if job.exit_status is None:
            status = "and its exit status is not known"
        outcome = f"{end_verb(job.state)} {when}, {status}"
    lines = [f"job {job.id} ({job.name}) {outcome}.", f"command: {job.command}"]
    if job.note:
        lines.append(f"cause: {job.note}")
    if job.lines:
        lines.append(f"lines: {job.lines.succeeded:,} done, {job.lines.failed:,} failed, {job.lines.remaining:,} left")
    if job.directory:
        lines.append(f"directory: {job.directory}")
    if job.end is not None:
        label = "last seen" if job.exit_status is None else "ended"
        lines.append(f"{label}: {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(job.end))}")
    return "\n".join(map(printable, lines))


def why_text(why: Why) -> str:
    """Return the text of `rverify why` for a job that is running or waiting."""
    job = why.job
    lines = [printable(f"job {job.id} ({job.name}) wants {job.wants}")]
    if job.command:
        lines.append(f"command: {printable(job.command)}")
        lines.append(f"process: {job.pid or 'gone'}")
    if job.state == "housekeeping":
        held = f"{printable(place(job))} for {_time_in_housekeeping(job, why.time)}"
        lines.append(f"It has ended. Flux's housekeeping has held {held}; see: flux housekeeping list")
        return "\n".join(lines)
    if job.reason is None:
        lines.append(f"It has run for {format_duration(why.time - (job.start or 0))} on {printable(place(job))}.")
        if job.end is not None and job.end < why.time:
            lines.append(f"It has overrun its time by {format_duration(why.time - job.end)}.")
        lines += _preemption_lines(job)
        lines += _use_lines(job)
        return "\n".join(lines)

    lines += [finding_line("pending", job.reason.code, job.reason.message), ""]
    if why.classes:
        rows = [(f"{nodes.count:,}", nodes.hosts, nodes.code, nodes.message) for nodes in why.classes]
        lines += [table(("NODES", "HOSTS", "VERDICT", "FOR EXAMPLE"), rows), ""]
    if why.position is not None:
        lines.append(f"It is number {why.position:,} in the queue. {_start_estimate(why)}")
    elif job.reason.code not in _REASONS_NOT_FOR_OPERATORS:
        lines.append("It starts when an operator lets it.")
    return "\n".join(lines)


def _totals(overview: Overview) -> str:
    """Return the first two lines of `status`: the counts, and the queue's settings."""
    queue = overview.status.queue
    sizes = f"{plural(overview.nodes, 'node')}, {plural(overview.gpus, 'GPU')}, {used_of(overview.sessions)} sessions"
    settings = [f"mode {queue.mode}", f"order {queue.order}", f"scheduling {queue.scheduling}"]
    if overview.status.settings:
        settings.append("live settings apply")
    if queue.paused:
        settings.append("PAUSED")
    if queue.scheduler:
        settings = [f"scheduler {queue.scheduler}", "for the waiting jobs see: flux jobs"]
    return f"{sizes}; {queue.running:,} running, {queue.pending:,} pending\n{', '.join(settings)}"


def _notice_line(notice: Notice) -> str:
    if notice.code is None:
        return f"{verdict(notice.severity)}  {printable(notice.message)}"
    return finding_line(notice.severity, notice.code, notice.message)


def _node_group_row(group: NodeGroup) -> tuple[object, ...]:
    resources = [
        f"{name} {format_size(amounts.used)}/{format_size(amounts.total)}" for name, amounts in group.resources.items()
    ]
    return (
        group.hosts,
        f"{group.nodes:,}",
        state_and_reason(group.state, group.reason),
        group.group,
        group.weight,
        used_of(group.cores),
        f"{group.gpus:,}",
        used_of(group.sessions),
        ", ".join(resources),
    )


def _gpu_table(gpus: Sequence[GpuStatus]) -> str:
    """Return the table of GPUs, which has the column MEASURED only if a driver measured one of them."""
    header = ["HOST", "GPU", "MODEL", "SESSIONS", "", "MEMORY", "PRIORITY", "STATE", "JOBS"]
    rows = [_gpu_row(gpu) for gpu in gpus]
    if any(gpu.measured for gpu in gpus):
        position = header.index("MEMORY") + 1
        header.insert(position, "MEASURED")
        for row, gpu in zip(rows, gpus):
            row.insert(position, measured_text(gpu))
    return table(header, rows)


def _gpu_row(gpu: GpuStatus) -> list[object]:
    filled = min(ceil(_BAR_WIDTH * gpu.sessions / gpu.max_sessions), _BAR_WIDTH)
    memory = f"{format_size(gpu.memory_used)}/{format_size(gpu.memory)}" if gpu.memory else None
    return [
        gpu.host,
        gpu.id,
        gpu.model,
        "whole" if gpu.whole else f"{gpu.sessions}/{gpu.max_sessions}",
        "#" * filled + "." * (_BAR_WIDTH - filled),
        memory,
        gpu.priority,
        state_and_reason(gpu.state, gpu.reason),
        ",".join(gpu.jobs),
    ]


def _job_table(header: list[str], jobs: Sequence[JobStatus], rows: list[tuple[object, ...]]) -> str:
    """Return a table of jobs, with the columns PID and COMMAND if those are known, as they are for `rverify run`."""
    if not any(job.command for job in jobs):
        return table(header, rows)
    rows_with_commands = [(*row, job.pid, job.command) for row, job in zip(rows, jobs)]
    return table([*header, "PID", "COMMAND"], rows_with_commands)


def _running_row(job: JobStatus, now: float) -> tuple[object, ...]:
    return (job.id, job.name, job.user_name or job.user, job.type, time_used(job, now), place(job))


def _waiting_row(job: JobStatus, now: float) -> tuple[object, ...]:
    reason = job.reason.code if job.reason else ""
    if job.pin:
        reason += f" (pinned to {job.pin.hosts})"
    return (
        job.id,
        job.name,
        job.user_name or job.user,
        job.type,
        job.priority if job.effective_priority is None else job.effective_priority,
        job.wants,
        time_waited(job, now),
        starts_in(job, now),
        reason,
    )


def _list_row(job: FinishedJob) -> list[str]:
    counts = [f"{count:,}" for count in job.lines] if job.lines else ["-"] * 3
    return [job.id, job.name, job.user_name, job.state, *counts]


def _finished_row(job: FinishedJob) -> tuple[object, ...]:
    return (job.id, job.name, job.user_name, job.state, job.exit_status, run_time(job), job.command)


def _preemption_lines(job: JobStatus) -> Iterator[str]:
    if job.preempted:
        yield f"{plural(len(job.preempted), 'job')} made way for it: {shortened(', '.join(job.preempted), 200)}."
    if job.preempted_for is not None:
        # The id is empty if the other job is private.
        other_job = f"job {job.preempted_for}" if job.preempted_for else "another job"
        yield f"It has been preempted for {other_job}, and is ending."


def _use_lines(job: JobStatus) -> Iterator[str]:
    if job.peak_gpu_memory:
        yield f"Its peak of GPU memory so far is {format_size(job.peak_gpu_memory)}."
    if (job.idle_seconds or 0) >= 1 and not job.idle_warning:
        yield f"Its GPUs have been idle for {format_duration(job.idle_seconds or 0)}."
    for finding in job.findings:
        yield finding_line("warning", finding.code, finding.message)


def _time_in_housekeeping(job: JobStatus, now: float) -> str:
    return format_duration(max(now - (job.end or now), 0))


def _start_estimate(why: Why) -> str:
    job = why.job
    if any(awaited.state in ("overrun", "housekeeping") for awaited in why.waits_for):
        return "Its start cannot be estimated, since it waits for resources that are already due."
    if any(awaited.state == "running" and awaited.end is None for awaited in why.waits_for):
        return "Its start cannot be estimated, since it waits for a job without a time limit."
    if job.estimated_start is None:
        causes = "it is far back, or waits for an operator or for jobs without a time limit"
        return f"Its start cannot be estimated: {causes}."
    return f"It should start {starts_in(job, why.time)}, if every job uses its whole time limit."


def _omitted_note(count: int, noun: str) -> str:
    return f"\n... and {count:,} more {noun} (--all lists them)" if count > 0 else ""
