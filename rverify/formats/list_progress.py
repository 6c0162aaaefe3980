"""Count how far a list of commands has come, on one box or on Flux."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from rverify.base.text import plural, printable, shortened
from rverify.rspec.idset import IdSet

MAX_TEXT_OF_A_FAILURE = 200

_MAX_FAILURES_LISTED = 100


class FailedLine(NamedTuple):
    """A line of a list whose job did not succeed."""

    number: int
    job_id: str
    state: str  # such as failed, cancelled or timed-out
    exit_status: int
    text: str


@dataclass
class ListProgress:
    """The count of a list's lines that have been read, and of those that have ended."""

    total: int
    succeeded: int = 0
    failures: list[FailedLine] = field(default_factory=list)
    is_input_open: bool = False  # it is read from a pipe that has not ended, so `total` may grow

    @property
    def remaining(self) -> int:
        """Return how many lines run, wait, or never ran."""
        return self.total - self.succeeded - len(self.failures)


def progress_text(progress: ListProgress) -> str:
    """Return one line about a list that is running."""
    counts = f"{progress.succeeded:,} succeeded, {len(progress.failures):,} failed, {progress.remaining:,} remaining"
    return f"rverify: {counts}, and more may come" if progress.is_input_open else f"rverify: {counts}"


def summary_text(progress: ListProgress, rerun_command: str | None) -> str:
    """Return the lines about a list that is over: its counts, what failed, and the command that goes on with it."""
    headline = f"rverify: {progress.succeeded:,} of {plural(progress.total, 'job')} succeeded"
    if progress.failures:
        headline += f", {len(progress.failures):,} failed"
    if progress.remaining:
        headline += f", {progress.remaining:,} not run"
    if progress.is_input_open:
        headline += ", and the input had not ended"
    failures = sorted(progress.failures)
    lines = [headline, *map(_describe_failure, failures[:_MAX_FAILURES_LISTED])]
    if unlisted := failures[_MAX_FAILURES_LISTED:]:
        lines.append(f"  and lines {IdSet(failure.number for failure in unlisted)}")
    if rerun_command and progress.succeeded < progress.total:
        lines.append(f"rverify: to go on with the lines that did not succeed: {rerun_command}")
    return "\n".join(lines) + "\n"


def _describe_failure(failure: FailedLine) -> str:
    how = f"exit {failure.exit_status}"
    if failure.state != "failed":
        how += f", {failure.state}"
    text = printable(shortened(failure.text, MAX_TEXT_OF_A_FAILURE))
    return f"  line {failure.number} (job {failure.job_id}, {how}): {text}"
