"""Put Flux jobs together into the jobs and lists that the user submitted. This module needs no Flux."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rverify.base.accounts import name_of_uid
from rverify.formats.command_list import ListLine
from rverify.formats.list_progress import FailedLine, ListProgress
from rverify.placement.report.job_rows import ACTIVE_STATES, JobRow, LineCounts
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.flux_jobs import FluxJob, Outcome, format_id

_INTERRUPTED = Outcome("interrupted", None)


class Job(NamedTuple):
    """A job, a list or a line of one, as `rverify jobs` shows it."""

    row: JobRow  # without its GPUs, which take another lookup
    main: FluxJob  # its placeholder, or else its last run
    runs: Sequence[FluxJob] = ()  # oldest first. A list has none of its own
    active: Sequence[FluxJob] = ()  # its runs, and the follow-ups of those, that have not ended
    lines: Sequence[Job] = ()  # a list's lines that have a run
    unsent: Sequence[ListLine] = ()  # a list's lines that have no run

    @property
    def has_ended(self) -> bool:
        """Return whether it is over, with all of its runs."""
        return self.row.state not in ACTIVE_STATES

    @property
    def lacks_lines(self) -> bool:
        """Return whether it is a list that has not read its pipe to the end."""
        record = self.main.record
        return record is not None and record.is_input_open and records.SUBMITTED_MEMO not in self.main.memos

    @property
    def outcome(self) -> Outcome:
        """Return the state and the exit status of a job that has ended."""
        return Outcome(self.row.state, self.row.exit_status)


def plain_job(job: FluxJob) -> Job:
    """Return the job that is this one Flux job."""
    return Job(_row(job, [job], job.outcome), job, [job], [job] if job.is_active else [])


def job_of_placeholder(placeholder: FluxJob, members: Sequence[FluxJob], has_submitter: bool) -> Job:
    """Return the list or job that a placeholder stands for. `has_submitter` says that its `rverify run` still lives."""
    assert placeholder.record is not None
    if placeholder.record.is_list:
        return _list(placeholder, members, has_submitter)
    runs = _runs(members)
    active = _active(members)
    outcome = placeholder.outcome
    if runs and (outcome is None or runs[-1].is_active):
        outcome = _outcome_of_command(placeholder, members, has_submitter)
    elif outcome is None and not has_submitter:
        outcome = _INTERRUPTED
    elif outcome and runs and runs[-1].outcome and runs[-1].outcome.state == outcome.state:
        outcome = runs[-1].outcome  # a job that was cancelled has its command's exit status
    return Job(_row(placeholder, runs, outcome), placeholder, runs, active)


def progress_of(lines: Sequence[Job], unsent_count: int) -> ListProgress:
    """Count the lines of a list. One that was cancelled before it started has not failed, but was not run."""
    progress = ListProgress(len(lines) + unsent_count)
    for line in lines:
        count_line(progress, line)
    return progress


def count_line(progress: ListProgress, line: Job) -> None:
    """Add a line to those that succeeded or failed, if it has."""
    row = line.row
    if row.state == "done":
        progress.succeeded += 1
    elif line.has_ended and (row.start is not None or row.state == "failed"):
        assert line.main.record is not None
        assert line.main.record.line is not None
        status = line.outcome.status_to_exit_with
        progress.failures.append(FailedLine(line.main.record.line, row.id, row.state, status, row.command))


def outcome_of_list(progress: ListProgress, input_status: int) -> Outcome:
    """Return the outcome of a list that was not cancelled. `input_status` is 0, or the exit status for bad input."""
    if progress.succeeded == progress.total and not input_status:
        return Outcome("done", 0)
    lost_a_line = any(line.state == "interrupted" for line in progress.failures)
    return Outcome("interrupted" if lost_a_line else "failed", input_status or 1)


def line_of(runs: Sequence[FluxJob], outcome: Outcome | None, active: Sequence[FluxJob] = ()) -> Job:
    """Return the line that has had these runs. It goes by the id of the first."""
    return Job(_row(runs[0], runs, outcome), runs[-1], runs, active)


def _list(placeholder: FluxJob, members: Sequence[FluxJob], has_submitter: bool) -> Job:
    by_number: dict[int, list[FluxJob]] = defaultdict(list)
    stored: list[ListLine] = []
    for job in (placeholder, *members):
        assert job.record is not None
        if job.record.line is None:
            stored += records.lines_of(job.record)
        else:
            by_number[job.record.line].append(job)
    lines = [
        line_of(_runs(jobs), _outcome_of_command(placeholder, jobs, has_submitter), _active(jobs))
        for _, jobs in sorted(by_number.items())
        if _runs(jobs)
    ]
    unsent = [line for line in stored if line.number not in by_number]
    progress = progress_of(lines, len(unsent))

    if not all(line.has_ended for line in lines):
        outcome = None
    elif placeholder.outcome:
        outcome = placeholder.outcome
    elif records.SUBMITTED_MEMO in placeholder.memos:
        outcome = outcome_of_list(progress, placeholder.memos[records.SUBMITTED_MEMO])
    else:
        outcome = None if has_submitter else _INTERRUPTED

    starts = [line.row.start for line in lines if line.row.start is not None]
    ends = [line.row.end for line in lines if line.row.end is not None]
    row = _row(placeholder, [], outcome)._replace(
        kind="list",
        start=min(starts, default=None),
        lines=LineCounts(progress.succeeded, len(progress.failures), progress.remaining),
    )
    if outcome and ends:
        row = row._replace(end=max(ends))
    if not outcome and starts:
        row = row._replace(state="running")
    return Job(row, placeholder, (), [job for line in lines for job in line.active], lines, unsent)


def _outcome_of_command(placeholder: FluxJob, jobs: Sequence[FluxJob], has_submitter: bool) -> Outcome | None:
    """Return how a command has ended, from its runs and follow-ups, or None if it runs or is still to run again."""
    last = _runs(jobs)[-1]
    if not last.next_run() or placeholder.outcome:
        return last.outcome
    for job in jobs:
        if job.record and job.record.follows == last.id:
            if job.outcome is None:
                return None
            # The follow-up has ended, and has not submitted the run.
            return job.outcome if job.outcome.state == "cancelled" else _INTERRUPTED
    return None if has_submitter else _INTERRUPTED


def _runs(jobs: Sequence[FluxJob]) -> list[FluxJob]:
    runs = [job for job in jobs if job.role == records.RUN]
    return sorted(runs, key=lambda job: job.record.run if job.record else 0)


def _active(jobs: Sequence[FluxJob]) -> list[FluxJob]:
    return [job for job in jobs if job.is_active]


def _row(first: FluxJob, runs: Sequence[FluxJob], outcome: Outcome | None) -> JobRow:
    """Return the row of a job that goes by the id of `first`, and has had these runs."""
    record = first.record
    last = runs[-1].entry if runs else {}
    is_running = bool(runs and runs[-1].is_active and runs[-1].has_started)
    is_placeholder = record is not None and record.role == records.PLACEHOLDER
    row = JobRow(
        id=format_id(first.id),
        name=first.name,
        state="running" if is_running else "pending",
        exit_status=None,
        user=first.entry["userid"],
        user_name=name_of_uid(first.entry["userid"]),
        command=first.command,
        directory=record.template["system"]["cwd"] if record and is_placeholder else first.entry.get("cwd"),
        submitted=first.entry["t_submit"],
        after=record.settings.batch.after if record and record.settings else awaited_jobs(first),
        list_id=format_id(record.placeholder) if record and record.placeholder and record.line else None,
        rerun_of=record.rerun_of if record else None,
    )
    if is_running or outcome:
        row = row._replace(start=last.get("t_run"), hosts=last.get("nodelist"))
    if outcome:
        end = last.get("t_cleanup") or first.entry.get("t_cleanup")
        row = row._replace(state=outcome.state, exit_status=outcome.exit_status, end=end)
    return row


def awaited_jobs(job: FluxJob) -> list[str]:
    """Return the jobs that have yet to succeed before this one may start."""
    pairs = (dependency.partition("=") for dependency in job.entry.get("dependencies", ()))
    return [job_id for kind, _, job_id in pairs if kind == "after-success"]
