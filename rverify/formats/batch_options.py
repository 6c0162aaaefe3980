"""Define the options of `run` that say when a job may start, how long it may run, and whether it is run again."""

import signal
from collections.abc import Sequence
from typing import NamedTuple, Optional

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.base.units import parse_duration

DEFAULT_GRACE = 10
EXIT_CANCELLED = 128 + signal.SIGTERM
EXIT_TIMED_OUT = 124  # as from timeout(1)
EXIT_NOT_KNOWN = 125  # of a job whose exit status is not on record


class BatchOptions(NamedTuple):
    """The batch options of one job, or of each line of a list. Times are in seconds.

    `rverify.base.records` converts it to JSON and back, so the field names are stored keys.
    """

    after: Sequence[str] = ()  # the jobs that must succeed first
    retries: int = 0  # how often it is run again after a failure
    requeue: bool = False  # it is run again after a preemption
    time_limit: Optional[float] = None  # for each run of its command
    grace: Optional[float] = None  # between SIGTERM and SIGKILL; None for the default

    @property
    def grace_seconds(self) -> float:
        """Return the time between SIGTERM and SIGKILL."""
        return DEFAULT_GRACE if self.grace is None else self.grace

    def runs_again_after(self, state: str, retries_used: int) -> bool:
        """Return whether a job is queued again after a run that has ended in this state."""
        if state == "preempted":
            return self.requeue
        return state in ("failed", "timed-out") and retries_used < self.retries


def parse_job_ids(value: object) -> tuple[str, ...]:
    """Read one job id, a list of them, or several with commas or spaces between them."""
    if isinstance(value, (list, tuple)):
        return tuple(job_id for item in value for job_id in parse_job_ids(item))
    job_ids = str(value).replace(",", " ").split()
    if not job_ids:  # as from "$(rverify run --detach ...)" when that has failed
        raise InputError(f"expected a job id such as 12, not {quoted(value)}")
    return tuple(job_ids)


def parse_time_limit(value: object) -> float:
    """Read a time limit in seconds. Slurm and Flux take 0 for no limit, so 0 is refused and not obeyed."""
    seconds = parse_duration(value)
    if not seconds:
        raise InputError("a time limit must be above 0. For no limit, leave the option out")
    return seconds


def exit_status_of(state: str, command_status: int) -> int:
    """Return a job's exit status. That is 124 at a time limit, and 143 if a command that was told to end exited 0."""
    if state == "timed-out":
        return EXIT_TIMED_OUT
    if state not in ("done", "failed") and command_status == 0:
        return EXIT_CANCELLED
    return command_status
