"""Follow each job's use of the GPUs from one driver reading to the next: its peak, and how long it has been idle.

A `GpuCondition` is one reading of one GPU. A `NodeUse` is what all readings so far say of one job on one node, and
`after_reading` brings it up to date. For a job that has booked 4G:

    time   memory   busy    peak   over since   idle since
    0      3G       yes     3G
    5      12G      yes     12G    5
    10     12G      no      12G    5            10
    15     no answer        12G                               neither time runs on without a reading
    20     12G      no      12G    20           20

The records are stored as JSON under `run`, so their field names must not change.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition
from rverify.placement.model.policy import Enforcement
from rverify.placement.model.request import Grant

# A job "stays over its booking" once it is over in this many readings in a row, which span at least this long.
OVERUSE_READINGS = 3
OVERUSE_SECONDS = 10

_UNMEASURED = GpuCondition()


class GpuMemory(NamedTuple):
    """The memory that a job's own processes hold on one GPU, in bytes."""

    gpu: int
    used: int  # at the last reading
    peak: int = 0
    booked: int = 0  # 0 if the job named no size, or does not hold this GPU

    @property
    def is_over(self) -> bool:
        """Return whether the job uses more than it has booked."""
        return 0 < self.booked < self.used


class NodeUse(NamedTuple):
    """What the readings so far show of one job on one node."""

    read_at: float  # the time of the last reading
    held: Sequence[GpuMemory] = ()  # on each GPU that the job holds
    stray: Sequence[GpuMemory] = ()  # on each GPU that it uses without holding it
    idle_seconds: Optional[float] = None  # for how long all its GPUs here have been idle; None if that is not known
    is_idle: bool = False  # at the last reading
    overuse_seconds: float = 0  # for how long it has been over its booking
    overuse_readings: int = 0

    @property
    def peaks(self) -> dict[int, int]:
        """Return the most memory that was traced to the job on each of its GPUs. A GPU with none is left out."""
        return {memory.gpu: memory.peak for memory in self.held if memory.peak}

    @property
    def stays_over_booking(self) -> bool:
        """Return whether the job has been over its booking for long enough that it is no passing spike."""
        return self.overuse_readings >= OVERUSE_READINGS and self.overuse_seconds >= OVERUSE_SECONDS

    def without_streaks(self) -> "NodeUse":
        """Return this record with only its peaks, for when the readings have stopped and nothing else is known."""
        return NodeUse(self.read_at, tuple(memory._replace(used=0) for memory in self.held))


JobUse = Mapping[int, NodeUse]
"""One job's use of each of its nodes that has been read, by rank."""


def after_reading(
    before: Optional[NodeUse], job_id: str, grant: Grant, conditions: Mapping[int, GpuCondition], now: float
) -> NodeUse:
    """Return a job's use of a node once a new reading is taken into account. `conditions` are by GPU id."""
    before = before or NodeUse(now)
    elapsed = max(now - before.read_at, 0)
    peaks = before.peaks
    held = []
    for share in grant.shares:
        used = conditions.get(share.id, _UNMEASURED).traced_memory.get(job_id, 0)
        held.append(GpuMemory(share.id, used, max(used, peaks.get(share.id, 0)), share.memory or 0))
    stray = [
        GpuMemory(gpu_id, use.used)
        for gpu_id, condition in conditions.items()
        for use in condition.stray_use
        if use.job == job_id
    ]
    after = NodeUse(now, tuple(held), tuple(stray))

    if any(memory.is_over for memory in held):
        seconds = before.overuse_seconds + elapsed if before.overuse_readings else 0
        after = after._replace(overuse_seconds=seconds, overuse_readings=before.overuse_readings + 1)

    busy_flags = [conditions.get(gpu_id, _UNMEASURED).is_busy for gpu_id in grant.gpus]
    if any(busy_flags):
        return after._replace(idle_seconds=0)
    if not busy_flags or None in busy_flags:
        return after
    # A job that takes or frees memory is at work, as when it loads a model, though no kernel may be running.
    has_stayed_idle = before.is_idle and _used(before) == _used(after)
    return after._replace(is_idle=True, idle_seconds=(before.idle_seconds or 0) + elapsed if has_stayed_idle else 0)


def idle_seconds(job: Job, use: JobUse) -> Optional[float]:
    """Return for how long all of a job's GPUs have been idle, or None if that is not known or it has none."""
    times = [use[grant.rank].idle_seconds if grant.rank in use else None for grant in job.grants if grant.shares]
    known = [seconds for seconds in times if seconds is not None]
    if not known or (len(known) < len(times) and min(known) > 0):  # one busy node settles it
        return None
    return min(known)


def is_idle_too_long(job: Job, use: JobUse, enforce: Enforcement) -> bool:
    """Return whether `enforce.idle` lets a waiting job preempt this one."""
    return enforce.idle is not None and (idle_seconds(job, use) or 0) >= enforce.idle


def _used(use: NodeUse) -> list[int]:
    return [memory.used for memory in use.held]
