"""Why a waiting job waits."""

from __future__ import annotations

import time
from math import inf

from rverify.base.text import plural
from rverify.base.units import format_duration
from rverify.placement.model.job import Job
from rverify.placement.model.request import Reason
from rverify.placement.schedule.queue import Demand
from rverify.placement.schedule.view import EngineView, Reserved

_WITHHELD = {
    "held": "an operator holds it. Let it go with: rverify release {id}",
    "semi-automatic": "scheduling is semi-automatic. Approve it with: rverify release {id}",
    "manual": "scheduling is manual, so only pinned jobs start. Place it with: rverify pin {id} HOST",
}


class Explainer:
    """Reasons at one moment. Jobs that ask for the same thing share the work.

    A message that is stored must not say `in 5m`, so without `relative_times` it gives the time of day. A `private`
    message says nothing of other users' jobs.
    """

    def __init__(self, engine: EngineView, now: float, *, relative_times: bool = True, private: bool = False) -> None:
        self._engine, self._now, self._relative_times, self._private = engine, now, relative_times, private
        self._reservations = engine.reservations()
        self._known: dict[Demand, Reason | None] = {}

    def reason(self, job: Job) -> Reason:
        engine = self._engine
        if code := engine.withheld(job):
            return _wants(job, code, _WITHHELD[code].format(id=job.id))
        if engine.controls.paused:
            return _wants(job, "paused", "the queue is paused. Resume it with: rverify resume")
        demand = engine.demand(job)
        if demand not in self._known:
            self._known[demand] = engine.why_not_now(demand)
        reason = self._known[demand]
        if reason is None:
            return self._although_it_fits(job)
        host = None if demand.pinned else engine.last_host_of_key.get(job.affinity or "")
        if host and engine.why_never(demand.request, demand.within) and not engine.why_never(job.request):
            return Reason("affinity", f"{reason.message} It must follow {job.affinity} to {host} or its group.")
        reserved = next((each for each in self._reservations if each.demand == demand), None)
        if reserved and reserved.after and reserved.time < inf:
            after = f" (job {reserved.after.id})" if self._may_name(reserved.after, job) else ""
            return Reason(reason.code, f"{reason.message} First free {self._when(reserved)}{after}.")
        return reason

    def _although_it_fits(self, job: Job) -> Reason:
        first = self._reservations[0] if self._reservations else None
        if first is None or first.job.id == job.id:
            queue = "a queue" if self._private else plural(self._engine.queue_length, "job")
            return _wants(job, "queued", f"there is room, and {queue} to serve.")
        if not self._may_name(first.job, job):
            return _wants(job, "reserved", "what is free is kept for a job that is ahead.")
        ahead = f"job {first.job.id} ({first.job.name}), which is ahead and wants {first.job.request.describe()}"
        when = f", to start {self._when(first)}" if first.time < inf else ""
        return _wants(job, "reserved", f"what is free is kept for {ahead}{when}.")

    def _may_name(self, other: Job, job: Job) -> bool:
        return not self._private or other.user == job.user

    def _when(self, reserved: Reserved) -> str:
        ahead = reserved.time - self._now
        if self._relative_times:
            return f"in {format_duration(max(ahead, 0))}"
        return time.strftime("at %H:%M" if ahead < 86400 else "on %b %d", time.localtime(reserved.time))


def _wants(job: Job, code: str, text: str) -> Reason:
    return Reason(code, f"wants {job.request.describe()}; {text}")
