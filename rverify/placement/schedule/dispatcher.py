"""Which waiting jobs start: the first in the queue that fit, and behind a blocked one, those that do not delay it."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from rverify.placement.model.controls import JobControl
from rverify.placement.model.job import Job
from rverify.placement.model.request import Grant
from rverify.placement.schedule.affinity import Affinity
from rverify.placement.schedule.cluster import Cluster
from rverify.placement.schedule.queue import Demand, Lane, Pass, Queue
from rverify.placement.schedule.reservation import Reservation
from rverify.placement.schedule.running import RunningJobs
from rverify.placement.schedule.snapshot import Snapshot

_UNCONTROLLED = JobControl()


class Dispatcher:
    def __init__(self, cluster: Cluster, snapshot: Snapshot) -> None:
        self._cluster, self._pool = cluster, cluster.pool
        self.waiting: dict[str, Job] = {}
        self.running = RunningJobs(snapshot.endless)
        self.queue = Queue(cluster.policy, snapshot.latest_submission)
        self.affinity = Affinity(self._pool, snapshot.last_host_of_key)
        self.reserved_for = tuple(snapshot.reserved_for)
        self._reservation: Reservation | None = None
        for job in snapshot.jobs:
            if job.start is None:
                self.enqueue(job)
            else:
                self._occupy(job)
                if snapshot.learned is None:
                    self._pool.learn(job.request, job.grants)

    def enqueue(self, job: Job) -> None:
        """Add a waiting job, or put it where its new priority or controls say: in a lane, or aside."""
        if job.id in self.waiting:
            self.queue.discard(self.waiting[job.id])
        self.waiting[job.id] = job
        self.affinity.note_waiting(job)
        if not self.withheld(job):
            self.queue.add(job, self.demand(job))

    def dequeue(self, job: Job) -> None:
        del self.waiting[job.id]
        self.queue.discard(job)
        self.affinity.note_not_waiting(job)

    def run(self, job: Job) -> bool:
        """Book a job that has its grants. Returns whether waiting jobs have changed lanes to follow it."""
        self._occupy(job)
        self._pool.learn(job.request, job.grants)
        followers = self.affinity.note_running(job)
        for follower in followers:
            self.enqueue(self.waiting[follower])
        return bool(followers)

    def replace_running(self, old: Job, new: Job | None) -> None:
        """`new` is the same job with another end or fewer grants, or None once it has ended."""
        if self._reservation:
            self._reservation.note_end(old)
        self._pool.free(old.grants)
        self.running.replace(old, new)
        if new:
            self._take(new)

    def forget_reservation(self) -> None:
        """What the nodes offer has changed."""
        self._reservation = None

    def reservations(self) -> list[tuple[Job, Reservation]]:
        """Those of the jobs that the last pass found blocked, as things stand now."""
        jobs = (self.waiting[job_id] for job_id in self.reserved_for if job_id in self.waiting)
        found = ((job, self._reserve(self.demand(job))) for job in jobs if not self.withheld(job))
        return [(job, reservation) for job, reservation in found if reservation]

    def withheld(self, job: Job) -> str | None:
        """The reason code, if the job waits for an operator and not for resources."""
        control = self._cluster.controls.jobs.get(job.id, _UNCONTROLLED)
        if control.held:
            return "held"
        scheduling = self._cluster.policy.scheduling
        approved = control.pin or (scheduling == "semi-automatic" and control.released)
        return None if scheduling == "automatic" or approved else scheduling

    def demand(self, job: Job) -> Demand:
        pin = self._cluster.controls.jobs.get(job.id, _UNCONTROLLED).pin
        return (
            self._cluster.pinned_demand(job.request, pin)
            if pin
            else Demand(job.request, self.affinity.required_nodes(job))
        )

    def schedule(self, now: float, most: float) -> list[Job]:
        started: list[Job] = []
        blocked: set[Lane] = set()
        walk, first = Pass(self.queue), None
        self.reserved_for = ()
        while len(started) < most and len(blocked) <= self._cluster.policy.backfill_depth:
            job, lane = walk.pop() or (None, None)
            if job is None or lane is None:
                break
            grants = self._pool.choose(lane.demand.request, self._places(job, lane.demand))
            if grants and first:
                grants = self._backfill(job, lane, grants, first, now, walk)
            elif not grants and first is None and (first := self._reserve(lane.demand)):
                self.reserved_for = (job.id,)
            if not grants:
                blocked.add(lane)
                continue
            self.dequeue(job)
            job = job._replace(
                grants=tuple(grants), start=now, end=None if job.duration is None else now + job.duration
            )
            started.append(job)
            if self.run(job):
                walk, first = Pass(self.queue), None
            else:
                walk.put_back(lane)
        if not self.reserved_for and len(started) < most:
            self._reservation = None
        return started

    def _reserve(self, demand: Demand) -> Reservation | None:
        """None if no job's end can make room, as when what it needs is drained: then nothing can delay it."""
        held = self._reservation
        if held is None or held.demand != demand:
            held = Reservation(self._pool, self.running, demand)
        held.settle()
        if not held.is_possible:
            return None
        self._reservation = held
        return held

    def _backfill(
        self, job: Job, lane: Lane, grants: list[Grant], first: Reservation, now: float, walk: Pass
    ) -> list[Grant] | None:
        window = first.time - now if first.time < inf else -1
        if job.duration is not None and job.duration <= window:
            return grants
        if lane.demand not in first.refused:
            beside = self._pool.choose(lane.demand.request, self._places(job, lane.demand), first.veto())
            if beside:
                return beside
            first.refused.add(lane.demand)
        shorter = lane.first_within(window)
        if shorter:
            walk.put_back(lane, shorter)
        return None

    def _places(self, job: Job, demand: Demand) -> Sequence[int]:
        return (*(place & demand.within for place in self.affinity.preferred_nodes(job)), demand.within)

    def _occupy(self, job: Job) -> None:
        self._take(job)
        self.running.add(job)

    def _take(self, job: Job) -> None:
        if self._reservation:
            self._reservation.note_start(job)
        self._pool.take(job.grants)
