"""The running jobs, in the order in which they should end."""

from __future__ import annotations

from bisect import bisect_left, insort
from math import inf

from rverify.placement.model.job import Job

EndKey = tuple[float, int]
BEFORE_ALL: EndKey = (-inf, 0)


def end_key(job: Job) -> EndKey:
    """Jobs without a known end are taken to end last, oldest first."""
    return (inf if job.end is None else job.end, job.sequence)


class RunningJobs:
    def __init__(self, endless: bool) -> None:
        self.endless = endless
        self.by_id: dict[str, Job] = {}
        self._by_end: list[tuple[float, int, Job]] = []

    def add(self, job: Job) -> None:
        self.by_id[job.id] = job
        insort(self._by_end, (*end_key(job), job))

    def replace(self, old: Job, new: Job | None) -> None:
        del self._by_end[bisect_left(self._by_end, end_key(old))]
        if new:
            self.add(new)
        else:
            del self.by_id[old.id]

    def after(self, key: EndKey = BEFORE_ALL) -> Job | None:
        """The next job to end, if any will."""
        at = bisect_left(self._by_end, (key[0], key[1] + 1))
        job = self._by_end[at][2] if at < len(self._by_end) else None
        return None if job and job.end is None and self.endless else job

    def last_until(self, key: EndKey) -> Job | None:
        at = bisect_left(self._by_end, (key[0], key[1] + 1))
        return self._by_end[at - 1][2] if at else None
