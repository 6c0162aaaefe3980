"""Define the options of `run` that say when a job may start, how long it may run, and whether it is run again."""

from collections.abc import Sequence
from typing import NamedTuple, Optional


class BatchOptions(NamedTuple):
    """The batch options of one job, or of each line of a list. Times are in seconds.

    `rverify.base.records` converts it to JSON and back, so the field names are stored keys.
    """

    after: Sequence[str] = ()  # the jobs that must succeed first
    retries: int = 0  # how often it is run again after a failure
    requeue: bool = False  # it is run again after a preemption
    time_limit: Optional[float] = None  # for each run of its command
    grace: Optional[float] = None  # between SIGTERM and SIGKILL; None for the default
