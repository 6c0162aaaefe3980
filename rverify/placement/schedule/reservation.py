"""When the first blocked job can start, and what other jobs may take without delaying it."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf

from rverify.placement.allocate.fit import Fit, best_fit
from rverify.placement.allocate.nodes import State
from rverify.placement.allocate.pool import Pool, Veto, room_for
from rverify.placement.model.request import Grant, Need
from rverify.placement.schedule.queue import Demand, Job


class Reservation:
    """The pool as it will be once enough running jobs have ended for `job` to fit.

    Jobs without a known end are taken to end last, oldest first. `time` is then infinite, and the reservation holds
    particular resources, so a stream of later jobs cannot starve the job.
    """

    def __init__(self, pool: Pool, job: Job, demand: Demand, ending: Iterable[Job]) -> None:
        self.job = job
        self.demand = demand
        self.time = inf
        self.after: Job | None = None  # the job whose end makes room
        self.refused: set[Demand] = set()
        self._pool = pool
        self._nodes = pool.open & pool.allowed(demand.request) & demand.within
        self._future: dict[int, State] = {}
        self._spare = pool.capacity(demand.request, self._nodes) - demand.request.least
        if pool.capacity_when_empty(demand.request, self._nodes) < demand.request.least:
            return
        for running in ending:
            end = inf if running.end is None else running.end
            if self._spare >= 0 and (end > self.time or end == inf):
                break
            if self._spare < 0:
                self.time, self.after = end, running
            self._apply(running.grants, -1)

    @property
    def is_possible(self) -> bool:
        return self._spare >= 0

    def keep(self, grants: Iterable[Grant]) -> None:
        """Note a job that starts now and will still run at the reserved time."""
        self._apply(grants, 1)

    def lend(self, grants: Iterable[Grant]) -> None:
        """Note a job that starts now and will have ended by the reserved time. Call before the pool takes them."""
        for grant in grants:
            self._future.setdefault(grant.rank, self._pool.state(grant.rank))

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
            loss = room - room_for(future.changed(need, fit.cores, fit.gpus, 1), request)
            if loss <= spare:
                spare -= loss
                return fit
            # Other devices of the same node may do.
            reserved_need = request.need.times(room)
            reserved = best_fit(future, reserved_need)
            assert reserved is not None
            return best_fit(now.overlap(future.changed(reserved_need, reserved.cores, reserved.gpus, 1)), need)

        return judge

    def _apply(self, grants: Iterable[Grant], sign: int) -> None:
        for grant in grants:
            if self._nodes >> grant.rank & 1:
                before = self._future.get(grant.rank) or self._pool.state(grant.rank)
                after = self._future[grant.rank] = before.changed(grant.need, grant.core_mask, grant.gpus, sign)
                self._spare += room_for(after, self.demand.request) - room_for(before, self.demand.request)
