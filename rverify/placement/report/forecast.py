"""When waiting jobs should start, found by letting a copy of the engine run ahead."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice
from math import inf

from rverify.placement.model.job import Job
from rverify.placement.schedule.commands import Finish, Schedule
from rverify.placement.schedule.decisions import Decision, Preempted, Started
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.view import EngineView

MOST_QUEUED = 2000  # jobs further back get no estimate
MOST_STEPS = 10_000  # starts and ends


def forecast(engine: EngineView, now: float, job_ids: Collection[str]) -> dict[str, float]:
    """Start times if every job uses its time limit. A job is left out if that is unknown, or too many steps away."""
    queued = list(islice(engine.in_order(), MOST_QUEUED))
    wanted = {job.id for job in queued}.intersection(job_ids)
    reserved = {each.job.id: max(each.time, now) for each in engine.reservations() if each.time < inf}
    if not wanted or (next_event(engine) == inf and not engine.claims) or engine.controls.paused:
        return {}
    starts: dict[str, float] = {}
    copy, steps = Engine(engine.snapshot()._replace(jobs=[*engine.running.values(), *queued])), 0
    for job in engine.running.values():
        if job.preempted_for:
            copy.apply(Finish(job.id), now)
    while steps < MOST_STEPS:
        decisions = schedule_and_preempt(copy, now)
        started = (each.job.id for each in decisions if isinstance(each, Started))
        starts.update(dict.fromkeys(wanted.intersection(started), now))
        following = next_event(copy)
        if len(starts) == len(wanted) or following == inf:
            break
        now = max(now, following)
        steps += 1 + len(decisions) + len(finish_due(copy, now))
    return {**{job_id: reserved[job_id] for job_id in wanted.intersection(reserved)}, **starts}


def schedule_and_preempt(engine: Engine, now: float, most: float = inf) -> list[Decision]:
    """A pass in simulated time, in which a preempted job ends at once."""
    decisions: list[Decision] = []
    while True:
        made = engine.apply(Schedule(most - len(decisions)), now)
        decisions += made
        victims = [each.job for each in made if isinstance(each, Preempted)]
        for job in victims:
            engine.apply(Finish(job.id), now)
        if not victims or len(decisions) >= most:
            return decisions


def next_event(engine: EngineView) -> float:
    """The next time at which a job reaches its time limit, or may be preempted."""
    job, preemptible = engine.next_to_end(), engine.next_preemptible()
    return min(inf if job is None or job.end is None else job.end, inf if preemptible is None else preemptible)


def finish_due(engine: Engine, now: float) -> list[Job]:
    due = []
    while (job := engine.next_to_end()) and job.end is not None and job.end <= now:
        engine.apply(Finish(job.id), now)
        due.append(job)
    return due
