"""Jobs in the order in which they should end."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from math import inf

from rverify.placement.model.job import Job

EndKey = tuple[float, int]
BEFORE_ALL: EndKey = (-inf, 0)


def end_key(job: Job) -> EndKey:
    """Jobs without a known end are taken to end last, oldest first."""
    return (inf if job.end is None else job.end, job.sequence)


def nodes_held(job: Job) -> int:
    nodes = 0
    for grant in job.grants:
        nodes |= 1 << grant.rank
    return nodes


class Ends:
    """If `endless`, a job without a known end never ends."""

    def __init__(self, endless: bool, jobs: Iterable[Job] = ()) -> None:
        self.endless = endless
        self._by_end = sorted([(*end_key(job), job) for job in jobs])

    def __iter__(self) -> Iterator[Job]:
        return (entry[2] for entry in self._by_end)

    def add(self, job: Job) -> None:
        insort(self._by_end, (*end_key(job), job))

    def remove(self, job: Job) -> None:
        del self._by_end[bisect_left(self._by_end, end_key(job))]

    def after(self, key: EndKey = BEFORE_ALL) -> Job | None:
        """The next job to end, if any will."""
        at = bisect_left(self._by_end, (key[0], key[1] + 1))
        job = self._by_end[at][2] if at < len(self._by_end) else None
        return None if job and job.end is None and self.endless else job

    def last_until(self, key: EndKey) -> Job | None:
        at = bisect_left(self._by_end, (key[0], key[1] + 1))
        return self._by_end[at - 1][2] if at else None
