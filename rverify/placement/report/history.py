"""Records of the jobs that have run. The histories of Flux, Slurm and `rverify run` are all read into this one form.

The field names are stored keys.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional


class MeanUse(NamedTuple):
    """The GPU driver's readings of a whole GPU, averaged over the time for which a job held it and it was measured.

    Slurm's readings are of the job's own processes, and its utilization is of the part of the GPU that the job held.
    """

    seconds: float  # the length of that time
    utilization: Optional[float] = None  # percent
    memory: Optional[float] = None  # bytes


class HeldGpu(NamedTuple):
    """A GPU, or a share of one, that a job held. A field is None where the manager's records do not say.

    Slurm's records give only the model. One `HeldGpu` then stands for all that the job held, and `amount` may exceed 1.
    """

    amount: float  # 1 for a whole GPU
    host: Optional[str] = None
    id: Optional[int] = None
    pci: Optional[str] = None
    partition: Optional[int] = None
    uuid: Optional[str] = None
    model: Optional[str] = None
    local: Optional[bool] = None  # whether the job had a core local to it
    measured: Optional[MeanUse] = None
    booked_memory: Optional[int] = None  # bytes; None if the job named no size
    peak_memory: Optional[int] = None  # the most bytes that a reading has traced to the job's own processes


class PastJob(NamedTuple):
    """A job that has started. Times are seconds since the epoch, and `end` is None while it still runs."""

    id: str
    user: Optional[str]
    type: Optional[str]
    submitted: Optional[float]
    start: float
    end: Optional[float]
    gpus: Sequence[HeldGpu] = ()
    preempted: bool = False
    asked: Mapping[str, Any] = {}  # its request, in the keys of a job list; filled only if the caller wants requests
    account: Optional[str] = None  # Slurm's


class Window(NamedTuple):
    """A span of time, in seconds since the epoch. None leaves that side open."""

    since: Optional[float] = None
    until: Optional[float] = None

    def overlaps(self, start: float, end: Optional[float]) -> bool:
        """Return whether any part of a job's run is in the window. `end` is None for a job that still runs."""
        starts_before_until = self.until is None or start < self.until
        ends_after_since = self.since is None or end is None or end >= self.since
        return starts_before_until and ends_after_since


class History(NamedTuple):
    """The jobs that ran at some time in a window."""

    jobs: Sequence[PastJob]
    time: float  # when it was read; running jobs are counted up to then
    notes: Sequence[str] = ()  # sentences that say what is missing from the jobs, and why
