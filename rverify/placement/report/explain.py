"""Why a waiting job waits, and when it should start."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice
from math import inf

from rverify.base.text import plural
from rverify.base.units import format_duration
from rverify.placement.allocate.reasons import why_never, why_not_now
from rverify.placement.model.request import Reason
from rverify.placement.schedule.queue import Demand, Job
from rverify.placement.schedule.scheduler import Scheduler

_WITHHELD = {
    "held": "an operator holds it. Let it go with: rverify release {id}",
    "semi-automatic": "scheduling is semi-automatic. Approve it with: rverify release {id}",
    "manual": "scheduling is manual, so only pinned jobs start. Place it with: rverify pin {id} HOST",
}
_MOST_FORECAST_JOBS = 2000


class Explainer:
    """Reasons at one moment. Jobs that ask for the same thing share the work."""

    def __init__(self, scheduler: Scheduler, now: float, *, relative_times: bool = True) -> None:
        """A message that is stored must not say `in 5m`, so without `relative_times` it gives the time of day."""
        self._scheduler, self._now, self._relative_times = scheduler, now, relative_times
        self._known: dict[Demand, Reason | None] = {}

    def reason(self, job: Job) -> Reason:
        scheduler, wants = self._scheduler, f"wants {job.request.describe()}"
        code = scheduler.withheld(job)
        if code:
            return Reason(code, f"{wants}; {_WITHHELD[code].format(id=job.id)}")
        if scheduler.controls.paused:
            return Reason("paused", f"{wants}; the queue is paused. Resume it with: rverify resume")
        demand = scheduler.demand(job)
        if demand not in self._known:
            self._known[demand] = why_not_now(scheduler.pool, demand.request, demand.within)
        reason, first = self._known[demand], scheduler.reservation()
        when = self._when(first.time) if first and first.time < inf else ""
        if reason is None:
            if first is None or first.job is job:
                return Reason("queued", f"{wants}; there is room, and {plural(len(scheduler.queue), 'job')} to serve.")
            ahead = f"job {first.job.id} ({first.job.name}), which is ahead and wants {first.job.request.describe()}"
            return Reason("reserved", f"{wants}; what is free is kept for {ahead}{when and f', to start {when}'}.")
        home = None if demand.pinned else scheduler.homes.get(job.affinity or "")
        if home and why_never(scheduler.pool, *demand[:2]) and not why_never(scheduler.pool, job.request):
            return Reason("affinity", f"{reason.message} It must follow {job.affinity} to {home} or its group.")
        if first and first.demand == demand and first.after and when:
            return Reason(reason.code, f"{reason.message} First free {when} (job {first.after.id}).")
        return reason

    def _when(self, moment: float) -> str:
        if self._relative_times:
            return f"in {format_duration(max(moment - self._now, 0))}"
        return time.strftime("at %H:%M" if moment - self._now < 86400 else "on %b %d", time.localtime(moment))


def run_ahead(scheduler: Scheduler, now: float, on_start: Callable[[Job], bool]) -> None:
    """Let time pass until nothing more can start, or until `on_start` returns false."""
    while all(map(on_start, scheduler.schedule(now))) and scheduler.waiting:
        first = next(scheduler.ending(), None)
        if first is None or first.end is None:
            return
        now = max(now, first.end)
        finish_due(scheduler, now)


def finish_due(scheduler: Scheduler, now: float) -> list[Job]:
    due = []
    while (job := next(scheduler.ending(), None)) and job.end is not None and job.end <= now:
        scheduler.finish(job.id, now)
        due.append(job)
    return due


def forecast(scheduler: Scheduler, now: float, job_ids: Collection[str]) -> dict[str, float]:
    """When these jobs should start if every job uses its time limit. Those behind a job without one are left out."""
    wanted, starts = set(job_ids), dict[str, float]()
    queued = list(islice(scheduler.queue.in_order(), _MOST_FORECAST_JOBS))
    wanted &= {job.id for job in queued}
    if not wanted or all(job.end is None for job in scheduler.running.values()):
        return starts
    copy = Scheduler(scheduler.nodes, scheduler.configured_policy, scheduler.controls, properties=scheduler.properties)
    copy.down, copy.homes = scheduler.down, dict(scheduler.homes)
    copy.apply_drains()
    for job in scheduler.running.values():
        copy.adopt(replace(job))
    for job in queued:
        copy.requeue(replace(job))

    def note(job: Job) -> bool:
        if job.id in wanted and job.start is not None:
            starts[job.id] = job.start
        return len(starts) < len(wanted)

    run_ahead(copy, now, note)
    return starts
