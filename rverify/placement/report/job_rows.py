"""Define the rows of `rverify jobs`, and choose among them. A state directory and Flux give the same rows."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted, split_names, suggestion

VERSION = 1  # of `rverify jobs --json`

ACTIVE_STATES = ("pending", "running")
ENDED_STATES = ("done", "failed", "cancelled", "preempted", "timed-out", "over-memory", "interrupted")
STATES = ACTIVE_STATES + ENDED_STATES

_MAX_JOBS_NAMED = 3


class LineCounts(NamedTuple):
    """How far a list of commands has come. The field names are keys of the JSON."""

    succeeded: int
    failed: int
    remaining: int  # those that run, wait, or never ran


class JobRow(NamedTuple):
    """One job in any state. The field names are keys of the JSON, and None stands for what is not known."""

    id: str
    name: str
    state: str  # one of STATES
    exit_status: int | None
    user: int
    user_name: str
    command: str
    directory: str | None  # its working directory
    submitted: float
    start: float | None = None
    end: float | None = None
    gpus: Sequence[int] = ()  # the ids of those that it holds or held
    hosts: str | None = None  # a hostlist, under Flux
    kind: str = "job"  # or `list`, or `lease`
    after: Sequence[str] = ()  # the jobs that must succeed first
    list_id: str | None = None  # the list of which it is a line
    lines: LineCounts | None = None  # of a list
    rerun_of: str | None = None


class JobFilter(NamedTuple):
    """The jobs that a command is about."""

    states: Sequence[str] = STATES
    name: str | None = None  # a shell pattern
    user: int | None = None

    @property
    def wants_ended(self) -> bool:
        """Return whether a job that has ended can match. If none can, those need not be read."""
        return any(state in ENDED_STATES for state in self.states)

    def matches(self, job: JobRow) -> bool:
        """Return whether a job is wanted. A name matches itself too, even if it has brackets."""
        if job.state not in self.states or self.user not in (None, job.user):
            return False
        return self.name is None or job.name == self.name or fnmatchcase(job.name, self.name)


def holds_nothing_until(job_ids: Sequence[str]) -> str:
    """Return the words for a job that waits for these to succeed.

    >>> holds_nothing_until(["3", "4", "5", "6", "7"])
    'it holds nothing until jobs 3, 4, 5 and 2 more have succeeded'
    """
    if len(job_ids) == 1:
        return f"it holds nothing until job {job_ids[0]} has succeeded"
    named = ", ".join(job_ids[:_MAX_JOBS_NAMED])
    if len(job_ids) > _MAX_JOBS_NAMED:
        named += f" and {len(job_ids) - _MAX_JOBS_NAMED:,} more"
    return f"it holds nothing until jobs {named} have succeeded"


def parse_states(text: str) -> tuple[str, ...]:
    """Read one state, or several with commas between them, in any case."""
    states = tuple(split_names(text.lower()))
    for state in states or (text,):
        if state not in STATES:
            raise InputError(f"no job can have the state {quoted(state)}{suggestion(state, STATES)}")
    return states
