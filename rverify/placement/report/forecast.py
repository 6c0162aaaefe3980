"""When waiting jobs should start, found by letting a copy of the engine run ahead."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice
from math import inf

from rverify.placement.model.job import Job
from rverify.placement.schedule.commands import Finish, Schedule
from rverify.placement.schedule.decisions import Started
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.view import EngineView

MOST_QUEUED = 2000  # jobs further back get no estimate
MOST_STEPS = 10_000  # starts and ends


def forecast(engine: EngineView, now: float, job_ids: Collection[str]) -> dict[str, float]:
    """Start times if every job uses its time limit. A job is left out if that is unknown, or too many steps away."""
    queued = list(islice(engine.in_order(), MOST_QUEUED))
    wanted = {job.id for job in queued}.intersection(job_ids)
    reserved = {each.job.id: max(each.time, now) for each in engine.reservations() if each.time < inf}
    if not wanted or engine.next_to_end() is None or engine.controls.paused:
        return {}
    starts: dict[str, float] = {}
    copy, steps = Engine(engine.snapshot()._replace(jobs=[*engine.running.values(), *queued])), 0
    while steps < MOST_STEPS:
        started = [each.job.id for each in copy.apply(Schedule(), now) if isinstance(each, Started)]
        starts.update(dict.fromkeys(wanted.intersection(started), now))
        following = copy.next_to_end()
        if len(starts) == len(wanted) or following is None:
            break
        now = max(now, following.end or now)
        steps += len(started) + len(finish_due(copy, now))
    return {**{job_id: reserved[job_id] for job_id in wanted.intersection(reserved)}, **starts}


def finish_due(engine: Engine, now: float) -> list[Job]:
    due = []
    while (job := engine.next_to_end()) and job.end is not None and job.end <= now:
        engine.apply(Finish(job.id), now)
        due.append(job)
    return due
