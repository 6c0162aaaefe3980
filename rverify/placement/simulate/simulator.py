"""Play a job list through the scheduler in simulated time.

result = place(load_jobs("jobs.yaml"), topology, policy, nodes=4)
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from rverify.base.text import plural
from rverify.placement.allocate.pool import nodes_of
from rverify.placement.allocate.reasons import unmatched_rules, why_never
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Grant, Reason
from rverify.placement.report.explain import Explainer, finish_due
from rverify.placement.schedule.queue import Job
from rverify.placement.schedule.scheduler import Scheduler
from rverify.placement.simulate.summary import summarize
from rverify.topology.model import Topology

_BATCH = 1000  # jobs between reports of progress


class JobEntry(NamedTuple):
    """Copies of a job, which wait for every job named in `after` to end."""

    job: Job
    copies: int = 1
    after: tuple[str, ...] = ()


class Outcome(NamedTuple):
    """`state` is placed, pending (does not fit now) or denied (can never fit)."""

    name: str
    state: str
    start: float | None
    nodes: Sequence[Grant]
    reason: Reason | None

    def to_dict(self) -> dict[str, Any]:
        nodes = [grant.to_dict() for grant in self.nodes]
        return {**self._asdict(), "nodes": nodes, "reason": self.reason._asdict() if self.reason else None}


class Placement(NamedTuple):
    """Jobs are in submission order. `warnings` name the policy's rules that match nothing."""

    jobs: list[Outcome]
    summary: dict[str, Any]
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return all(job.state == "placed" for job in self.jobs)

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "jobs": [job.to_dict() for job in self.jobs]}


def place(
    jobs: Iterable[JobEntry],
    topology: Topology | Mapping[str, Topology],
    policy: Policy | None = None,
    *,
    nodes: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Placement:
    """Place jobs on one node, on `nodes` like nodes, or on one node for each host name."""
    scheduler = Scheduler(nodes_of(topology, nodes), policy or Policy(), endless=True)
    run = _Run(scheduler, jobs)
    run.play(progress or (lambda done, total: None))
    explainer = Explainer(scheduler, run.now)
    outcomes = [run.outcome(job, explainer) for job in run.jobs]
    summary = {"placed": 0, "pending": 0, "denied": 0, **Counter(job.state for job in outcomes)}
    return Placement(
        outcomes, {**summary, **summarize(scheduler.pool, run.jobs)}, list(unmatched_rules(scheduler.pool))
    )


class _Run:
    def __init__(self, scheduler: Scheduler, entries: Iterable[JobEntry]) -> None:
        self.scheduler = scheduler
        self.now: float = 0
        self.jobs: list[Job] = []
        self._denied: dict[Job, Reason] = {}
        self._awaited: dict[Job, set[str]] = {}
        self._dependents: dict[str, list[Job]] = {}
        self._arrivals: list[tuple[float, int, Job]] = []
        for template, count, after in entries:
            request = scheduler.normalized(template.request)
            reason = why_never(scheduler.pool, request)
            for number in range(len(self.jobs) + 1, len(self.jobs) + count + 1):
                job = replace(template, id=str(number), sequence=number, request=request)
                self.jobs.append(job)
                if reason:
                    self._denied[job] = reason
                elif after:
                    self._awaited[job] = set(after)
                    for name in after:
                        self._dependents.setdefault(name, []).append(job)
                else:
                    heapq.heappush(self._arrivals, (job.submitted, number, job))
        self._unfinished = Counter(job.name for job in self.jobs)
        self._deny_dependents()

    def play(self, progress: Callable[[int, int], None]) -> None:
        scheduler, done = self.scheduler, len(self._denied)
        while True:
            while self._arrivals and self._arrivals[0][0] <= self.now:
                scheduler.requeue(heapq.heappop(self._arrivals)[2])
            started = len(scheduler.schedule(self.now, _BATCH))
            done += started
            progress(done, len(self.jobs))
            if started == _BATCH:
                continue
            first = next(scheduler.ending(), None)
            following = min(inf if first is None or first.end is None else first.end, self._next_arrival())
            if following == inf:
                return
            self.now = following
            for job in finish_due(scheduler, self.now):
                self._release_dependents(job.name)

    def outcome(self, job: Job, explainer: Explainer) -> Outcome:
        if job.start is not None:
            return Outcome(job.name, "placed", job.start, job.grants, None)
        if job in self._denied:
            return Outcome(job.name, "denied", None, (), self._denied[job])
        if job not in self._awaited:
            return Outcome(job.name, "pending", None, (), explainer.reason(job))
        name = min(self._awaited[job])
        text = f"waits for {plural(self._unfinished[name], 'job')} named {name}, which did not end."
        return Outcome(job.name, "pending", None, (), Reason("dependency", text))

    def _next_arrival(self) -> float:
        return self._arrivals[0][0] if self._arrivals else inf

    def _release_dependents(self, name: str) -> None:
        self._unfinished[name] -= 1
        for job in self._dependents.pop(name, ()) if not self._unfinished[name] else ():
            self._awaited[job].discard(name)
            if not self._awaited[job] and job not in self._denied:
                del self._awaited[job]
                heapq.heappush(self._arrivals, (job.submitted, job.sequence, job))

    def _deny_dependents(self) -> None:
        doomed = list(self._denied)
        while doomed:
            cause = doomed.pop()
            for job in self._dependents.pop(cause.name, ()):
                if job not in self._denied:
                    self._denied[job] = Reason(
                        "dependency", f"waits for job {cause.id} ({cause.name}), which is denied."
                    )
                    doomed.append(job)
