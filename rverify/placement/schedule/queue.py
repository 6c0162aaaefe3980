"""Waiting jobs, kept so that a scheduling pass costs the same however many there are.

Jobs that ask for the same thing share a lane. If the first job of a lane does not fit, none of the others does, so a
pass looks at lanes and not at jobs.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from math import inf
from typing import Any, NamedTuple

from rverify.placement.model.job import EXPEDITED, Job
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Request

_SEARCHED_IN_ORDER = 64
_PINNED, _EXPEDITED, _OVERDUE, _ORDINARY = range(4)

Key = tuple[Any, ...]


class Demand(NamedTuple):
    """All that decides whether a job fits."""

    request: Request
    within: int  # the nodes that a pin or a required affinity leaves
    pinned: bool = False


class Lane:
    """Each list is sorted with its first job last, where removing it is cheap."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.by_priority: list[tuple[float, int, Job]] = []
        self.by_age: list[tuple[float, int, Job]] = []
        self.by_duration: list[tuple[float, int, Job]] = []

    def entries(self, job: Job) -> Iterator[tuple[list[tuple[float, int, Job]], tuple[float, int]]]:
        yield self.by_priority, (job.priority, -job.sequence)
        yield self.by_age, (-job.submitted, -job.sequence)
        yield self.by_duration, (-(inf if job.duration is None else job.duration), -job.sequence)

    def first_within(self, seconds: float) -> Job | None:
        """A job that lasts no longer than this: the first if one is near the front, else the shortest."""
        if -self.by_duration[-1][0] > seconds:
            return None
        front = (entry[2] for entry in reversed(self.by_priority[-_SEARCHED_IN_ORDER:]))
        return next(
            (job for job in front if job.duration is not None and job.duration <= seconds), self.by_duration[-1][2]
        )


class Queue:
    def __init__(self, policy: Policy, latest_submission: float = -inf) -> None:
        self._policy = policy
        self._lanes: dict[Demand, Lane] = {}
        self._lane_of: dict[str, Lane] = {}
        self._backlog: Counter[str | None] = Counter()
        self.latest_submission = latest_submission

    def __len__(self) -> int:
        return len(self._lane_of)

    def add(self, job: Job, demand: Demand) -> None:
        lane = self._lanes.get(demand) or self._lanes.setdefault(demand, Lane(demand))
        self._lane_of[job.id] = lane
        self._backlog[job.request.need.type] += 1
        self.latest_submission = max(self.latest_submission, job.submitted)
        for jobs, key in lane.entries(job):
            insort(jobs, (*key, job))

    def discard(self, job: Job) -> None:
        lane = self._lane_of.pop(job.id, None)
        if lane is None:
            return
        self._backlog[job.request.need.type] -= 1
        for jobs, key in lane.entries(job):
            del jobs[bisect_left(jobs, key)]
        if not lane.by_age:
            del self._lanes[lane.demand]

    def lanes(self) -> Iterable[Lane]:
        return self._lanes.values()

    def first(self, lane: Lane) -> Job:
        oldest, best = lane.by_age[-1][2], lane.by_priority[-1][2]
        return oldest if self._is_overdue(oldest) and best.priority < EXPEDITED else best

    def key(self, job: Job, lane: Lane) -> Key:
        """A job's place in the queue, before `type_rank` is put in as the second part."""
        if lane.demand.pinned or job.priority >= EXPEDITED:
            return (_PINNED if lane.demand.pinned else _EXPEDITED, -job.priority, job.sequence)
        if self._is_overdue(job):
            return (_OVERDUE, job.submitted, job.sequence)
        return (_ORDINARY, -job.priority - self._policy.job_type(job.request.need.type).priority, job.sequence)

    def ranked(self, key: Key, job_type: str | None, gone: int = 0) -> Key:
        """The whole key, once `gone` more jobs of that type have left."""
        order, rank = self._policy.order, 0
        if key[0] == _ORDINARY and order == "backlog":
            rank = gone - self._backlog[job_type]
        elif key[0] == _ORDINARY and order == "latest-stage":
            rank = -self._policy.job_type(job_type).stage
        return (key[0], rank, *key[1:])

    def in_order(self) -> Iterator[Job]:
        """The jobs in the order in which they would be served."""
        streams: dict[str | None, list[Iterator[tuple[Key, Job]]]] = {}
        for lane in self._lanes.values():
            streams.setdefault(lane.demand.request.need.type, []).append(self._lane_in_order(lane))
        merged = {job_type: heapq.merge(*lanes) for job_type, lanes in streams.items()}
        fronts = {job_type: next(stream) for job_type, stream in merged.items()}
        gone: Counter[str | None] = Counter()
        while fronts:
            job_type = min(fronts, key=lambda name: self.ranked(fronts[name][0], name, gone[name]))
            yield fronts.pop(job_type)[1]
            gone[job_type] += 1
            following = next(merged[job_type], None)
            if following:
                fronts[job_type] = following

    def _lane_in_order(self, lane: Lane) -> Iterator[tuple[Key, Job]]:
        def run(entries: list[tuple[float, int, Job]], overdue: bool) -> Iterator[tuple[Key, Job]]:
            for _, _, job in reversed(entries):
                if overdue and not self._is_overdue(job):
                    return
                key = self.key(job, lane)
                if (key[0] == _OVERDUE) == overdue:
                    yield key, job

        return heapq.merge(run(lane.by_age, True), run(lane.by_priority, False))

    def _is_overdue(self, job: Job) -> bool:
        """Nothing starves: jobs submitted more than `max_wait` after this one no longer go before it."""
        return self.latest_submission - job.submitted > self._policy.max_wait


class Pass:
    """One walk over the lanes, best job first. A lane that is not put back is passed over."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._heaps: dict[str | None, list[tuple[Key, Job, Lane]]] = {}
        for lane in queue.lanes():
            self.put_back(lane)

    def put_back(self, lane: Lane, job: Job | None = None) -> None:
        if lane.by_age:
            job = job or self._queue.first(lane)
            heap = self._heaps.setdefault(job.request.need.type, [])
            heapq.heappush(heap, (self._queue.key(job, lane), job, lane))

    def pop(self) -> tuple[Job, Lane] | None:
        heaps = self._heaps
        if not heaps:
            return None
        job_type = min(heaps, key=lambda name: self._queue.ranked(heaps[name][0][0], name))
        _, job, lane = heapq.heappop(heaps[job_type])
        if not heaps[job_type]:
            del heaps[job_type]
        return job, lane
