"""When a blocked job can start, and what other jobs may take without delaying it."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf

from rverify.placement.allocate.fit import Fit, best_fit
from rverify.placement.allocate.pool import Pool, Veto, room_for
from rverify.placement.allocate.states import State
from rverify.placement.model.job import Job
from rverify.placement.model.request import Grant, Need
from rverify.placement.schedule.queue import Demand
from rverify.placement.schedule.running import BEFORE_ALL, RunningJobs, end_key

_AFTER_ANY_SEQUENCE = 1 << 64


class Reservation:
    """The pool as it will be once enough running jobs have ended for `demand` to fit.

    The *horizon* is the last job that has ended by then. It moves as jobs come and go, so the cost of a change does not
    grow with the cluster, and after `settle` all is as if it had been worked out afresh.

    If it takes the end of a job that has no time limit, `time` is infinite. The reservation then holds particular
    resources, so a stream of later jobs cannot starve the job.
    """

    def __init__(self, pool: Pool, running: RunningJobs, demand: Demand) -> None:
        self.demand = demand
        self.time = inf
        self.after: Job | None = None  # the job whose end makes room
        self.refused: set[Demand] = set()
        self._pool, self._running = pool, running
        self._nodes = pool.open & pool.allowed(demand.request) & demand.within
        self._future: dict[int, State] = {}
        self._horizon = BEFORE_ALL
        self._is_settled = False
        self._kept: dict[str, Job] = {}  # taken to run on, although they end before the horizon
        self._spare = pool.capacity(demand.request, self._nodes) - demand.request.least
        self._fits_when_empty = pool.capacity_when_empty(demand.request, self._nodes) >= demand.request.least

    @property
    def is_possible(self) -> bool:
        return self._spare >= 0

    def settle(self) -> None:
        """Move the horizon to the first end at which there is room."""
        self.refused.clear()
        if self._is_settled:
            return
        while self._kept:
            self._apply(self._kept.popitem()[1].grants, -1)
        while self._spare >= 0 and (last := self._running.last_until(self._horizon)):
            self._apply(last.grants, 1)
            self._horizon = (end_key(last)[0], last.sequence - 1)
        self.time, self.after = inf, None
        while self._fits_when_empty and (following := self._running.after(self._horizon)):
            end = end_key(following)[0]
            if self._spare >= 0 and (end > self.time or end == inf or self.after is None):
                break
            if self._spare < 0:
                self.time, self.after = end, following
            self._apply(following.grants, -1)
            self._horizon = end_key(following)
        if self.time < inf:
            self._horizon = (self.time, _AFTER_ANY_SEQUENCE)
        self._is_settled = True

    def note_start(self, job: Job) -> None:
        """Call before the pool takes the job's grants."""
        self._note_change(job)
        if job.end is not None and job.end <= self.time < inf:
            for grant in job.grants:
                if self._nodes >> grant.rank & 1:
                    self._future.setdefault(grant.rank, self._pool.state(grant.rank))
            return
        if end_key(job) <= self._horizon:
            self._kept[job.id] = job
        self._apply(job.grants, 1)

    def note_end(self, job: Job) -> None:
        """Call before the pool frees the job's grants."""
        self._note_change(job)
        if self._kept.pop(job.id, None) or end_key(job) > self._horizon:
            self._apply(job.grants, -1)

    def veto(self) -> Veto:
        """Judges the nodes of one job that would still run at the reserved time."""
        spare, request = self._spare, self.demand.request

        def judge(rank: int, need: Need, fit: Fit) -> Fit | None:
            nonlocal spare
            if not self._nodes >> rank & 1:
                return fit
            now = self._pool.state(rank)
            future = self._future.get(rank, now)
            room = room_for(future, request)
            loss = room - room_for(future.changed(need, fit.cores, fit.shares, 1), request)
            if loss <= spare:
                spare -= loss
                return fit
            # Other devices of the same node may do.
            reserved_need = request.need.times(room)
            reserved = best_fit(future, reserved_need)
            assert reserved is not None
            return best_fit(now.overlap(future.changed(reserved_need, reserved.cores, reserved.shares, 1)), need)

        return judge

    def _note_change(self, job: Job) -> None:
        if not end_key(job)[0] < self.time < inf:
            self._is_settled = False

    def _apply(self, grants: Iterable[Grant], sign: int) -> None:
        for grant in grants:
            if self._nodes >> grant.rank & 1:
                before = self._future.get(grant.rank) or self._pool.state(grant.rank)
                after = self._future[grant.rank] = before.changed(grant.need, grant.core_mask, grant.shares, sign)
                self._spare += room_for(after, self.demand.request) - room_for(before, self.demand.request)
