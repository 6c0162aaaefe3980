"""Define what `calibrate` is asked, what its processes report to it, and what it finds.

Times are in seconds. The field names of `Trial` are keys of `calibrate --json`, and the constants are values there.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
import json
from collections.abc import Sequence
from typing import NamedTuple, Optional, Union

from rverify.base.atomic import write_all
from rverify.base.records import from_json, to_json
from rverify.topology.model import Gpu

# The results of a trial. Each but the first can also be what bounds a limit.
SUCCEEDED = "succeeded"
FAILED = "failed"  # a copy did not exit 0
TOO_SLOW = "too-slow"  # a copy took longer than --within
HUNG = "hung"  # without --within, a copy took far longer than all would have taken in turn
NO_OVERLAP = "no-overlap"  # all succeeded, but they hardly ran at the same time
HOST_MEMORY = "host-memory"  # the host's memory ran low, or would have
# A bound that is no trial's result.
MAX_COPIES = "max-copies"

GPU_FAILURES = (FAILED, TOO_SLOW, HUNG)
"""The results which show that the GPU cannot take that many copies. After any other, its limit may be higher."""


class Settings(NamedTuple):
    """The options that the worker needs."""

    max_copies: int
    within: Optional[float] = None


class Trial(NamedTuple):
    """The result of starting some copies of the command at once."""

    copies: int
    result: str
    seconds: float  # that the slowest copy ran
    detail: Optional[str] = None  # what went wrong, such as `copy 4 exited 1`
    error_output: str = ""  # the end of that copy's standard error


class Queued(NamedTuple):
    """The report that a GPU's job is in the queue."""

    job_id: str


class Refused(NamedTuple):
    """The report that a GPU's job could not be queued, or could not go on."""

    message: str
    status: int  # as `run` would exit
    is_denied: bool = False  # the queue would never start it on this GPU


class Running(NamedTuple):
    """The report that a trial begins, or still runs."""

    copies: int
    still_running: int
    seconds: float  # 0 as it begins


class Finished(NamedTuple):
    """The worker's last report."""

    limit: Optional[int]  # None unless the command succeeded alone
    bound: str  # what kept the limit from being higher


Report = Union[Queued, Refused, Running, Trial, Finished]
_REPORT_TYPES: dict[str, type[Report]] = {kind.__name__: kind for kind in (Queued, Refused, Running, Trial, Finished)}


def send_report(pipe: int, report: Report) -> None:
    """Write a report to the pipe, as one line."""
    line = json.dumps([type(report).__name__, to_json(report)])
    write_all(pipe, f"{line}\n".encode())


def parse_report(line: bytes) -> Report:
    """Return the report that `send_report` wrote."""
    kind, fields = json.loads(line)
    return from_json(_REPORT_TYPES[kind], fields)


class Tried(NamedTuple):
    """A GPU on which the command was tried."""

    gpu: Gpu
    limit: Optional[int]
    bound: str
    trials: Sequence[Trial]

    @property
    def times_alone(self) -> list[float]:
        """Return the times of the single copies that succeeded, the shortest first."""
        return sorted(trial.seconds for trial in self.trials if trial.copies == 1 and trial.result == SUCCEEDED)

    @property
    def bounding_trial(self) -> Optional[Trial]:
        """Return the trial that kept the limit from being higher, or None if no trial did."""
        return next((trial for trial in reversed(self.trials) if trial.result == self.bound), None)


class Skipped(NamedTuple):
    """A GPU on which the command was not tried, or not to the end."""

    gpu: Gpu
    reason: str  # such as `it is drained`
    is_disabled: bool = False  # by the policy in force
    is_error: bool = False  # it makes `calibrate` exit 1 even if --gpus did not name the GPU


GpuResult = Union[Tried, Skipped]
