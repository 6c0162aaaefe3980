"""The jobs that have run, in the one form that Flux's records, Slurm's and a state directory's are all read into."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional


class MeanUse(NamedTuple):
    """What the driver said of a whole GPU while a job held it, averaged over the `seconds` for which it said so."""

    seconds: float
    utilization: Optional[float] = None  # percent
    memory: Optional[float] = None  # bytes


class HeldGpu(NamedTuple):
    """What the records do not say is None. Slurm's give only the model, and `amount` is then all that the job held."""

    amount: float  # 1 for a whole GPU
    host: Optional[str] = None
    id: Optional[int] = None
    pci: Optional[str] = None
    partition: Optional[int] = None
    uuid: Optional[str] = None
    model: Optional[str] = None
    local: Optional[bool] = None  # the job had a core next to it
    measured: Optional[MeanUse] = None


class PastJob(NamedTuple):
    """Times are seconds since the epoch. A job that still runs has no `end`."""

    id: str
    user: Optional[str]
    type: Optional[str]
    submitted: Optional[float]
    start: float
    end: Optional[float]
    gpus: Sequence[HeldGpu] = ()
    preempted: bool = False
    asked: Mapping[str, Any] = {}  # as the keys of a job list, if the reader was asked for requests


class Window(NamedTuple):
    since: Optional[float] = None
    until: Optional[float] = None

    def holds(self, start: float, end: Optional[float]) -> bool:
        began_in_time = self.until is None or start < self.until
        return began_in_time and (self.since is None or end is None or end >= self.since)


class History(NamedTuple):
    """The jobs that ran at some time in a window. `notes` say what is missing from them, and why."""

    jobs: Sequence[PastJob]
    time: float
    notes: Sequence[str] = ()
