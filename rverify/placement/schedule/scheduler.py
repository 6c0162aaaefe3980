"""The one queue and allocator behind `place`, `run` and Flux. It is pure: callers pass the time in.

scheduler = Scheduler(nodes, policy)
scheduler.submit(Job("1", Request.of(gpus=1)), now=0)
for job in scheduler.schedule(now=0): ...
scheduler.finish("1", now=60)
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from math import inf
from typing import Any

from rverify.placement.allocate.nodes import Node
from rverify.placement.allocate.pool import Pool
from rverify.placement.allocate.reasons import why_never
from rverify.placement.model.controls import Controls
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Grant, Reason, Request
from rverify.placement.schedule.queue import Demand, Job, Lane, Pass, Queue
from rverify.placement.schedule.reservation import Reservation
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet

Event = dict[str, Any]
_MOST_HOMES = 100_000


class Scheduler:
    """`endless`: a job without a duration never ends, as in a simulation. Otherwise its end is merely unknown."""

    def __init__(
        self,
        nodes: Iterable[Node],
        policy: Policy,
        controls: Controls | None = None,
        *,
        properties: Mapping[str, IdSet] | None = None,
        endless: bool = False,
        on_event: Callable[[Event], None] | None = None,
    ) -> None:
        self.nodes = list(nodes)
        self.configured_policy = policy
        self.controls = controls or Controls()
        self.properties = properties
        self.down = 0  # a mask of the ranks that the resource manager cannot use
        self.waiting: dict[str, Job] = {}
        self.running: dict[str, Job] = {}
        self.homes: dict[str, str] = {}  # the host that last ran each affinity key
        self._endless = endless
        self._on_event = on_event
        self._by_end: list[tuple[float, int, Job]] = []
        self._waiting_by_key: dict[str, set[Job]] = {}
        self._sequence = 0
        self._reservation: Reservation | None = None
        self.rebuild()

    def rebuild(self) -> None:
        """Start from the nodes, the policy and the controls again. Running jobs keep all that they hold."""
        self.policy = self.configured_policy.overlaid(self.controls.settings)
        self.pool = Pool(self.nodes, self.policy, self.properties)
        self.queue = Queue(self.policy)
        self._groups: dict[str | None, int] = {}
        for kind in self.pool.index.kinds:
            self._groups[kind.group] = self._groups.get(kind.group, 0) | kind.members
        for job in self.running.values():
            self.pool.take(job.grants)
        self.apply_drains()
        for job in self.waiting.values():
            self.refile(job)

    def apply_drains(self, changed: Iterable[str] = ()) -> None:
        """Bring the pool in line with `down` and the controls. `changed` names hosts whose GPU drains were lifted."""
        pool, drained = self.pool, self.controls.drained_gpus
        pool.open = pool.everyone & ~self.down & ~pool.ranks_of(Hostlist(self.controls.drained_nodes)).mask
        for host in {*drained, *changed}:
            for rank in pool.ranks_of(Hostlist([host])):
                pool.set_drained_gpus(rank, map(int, drained.get(host, ())))
        self._reservation = None

    def submit(self, job: Job, now: float) -> Reason | None:
        """Queue a job, or say why it can never run."""
        job.request = self.normalized(job.request)
        reason = why_never(self.pool, job.request)
        if reason:
            self.emit("deny", now, job=job.id, name=job.name, reason=reason._asdict())
            return reason
        self.requeue(job)
        if self._on_event:
            self.emit("submit", now, job=job.id, name=job.name, wants=job.request.describe())
        return None

    def requeue(self, job: Job) -> None:
        """Take over a job that was accepted earlier."""
        self._number(job)
        self.waiting[job.id] = job
        if job.affinity:
            self._waiting_by_key.setdefault(job.affinity, set()).add(job)
        self.refile(job)

    def adopt(self, job: Job) -> None:
        """Take over a job that is already running."""
        self._number(job)
        self._run(job)

    def normalized(self, request: Request) -> Request:
        """With the memory resource of a declared GPU name turned into that name and GPU memory."""
        need = request.need
        for name, declared in self.policy.gpu_resources.items() if need.resources else ():
            amounts = dict(need.resources)
            if declared.memory_resource in amounts:
                memory = amounts.pop(declared.memory_resource)
                need = need._replace(gpus=need.gpus or 1, gpu_memory=memory, resource=need.resource or name)
                need = need._replace(resources=tuple(amounts.items()))
        return request if need is request.need else request._replace(need=need)

    def schedule(self, now: float, most: float = inf) -> list[Job]:
        """Start every job that may start now, up to `most` of them."""
        started: list[Job] = []
        blocked: set[Lane] = set()
        walk, first = Pass(self.queue), None
        while not self.controls.paused and len(started) < most and len(blocked) <= self.policy.backfill_depth:
            job, lane = walk.pop() or (None, None)
            if job is None or lane is None:
                break
            grants = self.pool.choose(lane.demand.request, self._places(job, lane.demand))
            if grants and first:
                grants = self._backfill(job, lane, grants, first, now, walk)
            elif grants:
                self._reservation = None
            elif first is None:
                first = self._reserve(job, lane.demand)
            if not grants:
                blocked.add(lane)
                continue
            followers = self._start(job, grants, now)
            started.append(job)
            walk.put_back(lane)
            if followers:  # they changed lanes
                walk, first = Pass(self.queue), None
        return started

    def finish(self, job_id: str, now: float, ranks: IdSet | None = None) -> None:
        """Free what a running job holds, or only its part on some ranks."""
        job = self.running[job_id]
        self.pool.free(grant for grant in job.grants if ranks is None or grant.rank in ranks)
        self._reservation = None
        if ranks is not None:
            job.grants = [grant for grant in job.grants if grant.rank not in ranks]
            return
        del self.running[job_id], self._by_end[bisect_left(self._by_end, _end_key(job))]
        self.emit("finish", now, job=job_id, name=job.name)

    def cancel(self, job_id: str, now: float) -> None:
        """Take a waiting job out of the queue."""
        job = self.waiting[job_id]
        self._stop_waiting(job)
        self.emit("cancel", now, job=job_id, name=job.name)

    def set_end(self, job_id: str, end: float | None) -> None:
        job = self.running[job_id]
        del self._by_end[bisect_left(self._by_end, _end_key(job))]
        job.end = end
        insort(self._by_end, (*_end_key(job), job))
        self._reservation = None

    def set_priority(self, job_id: str, priority: int) -> None:
        job = self.waiting[job_id]
        self.queue.discard(job)
        job.priority = priority
        self.refile(job)

    def refile(self, job: Job) -> None:
        """Put a waiting job where its controls say: in a lane, or aside."""
        self.queue.discard(job)
        if not self.withheld(job):
            self.queue.add(job, self.demand(job))

    def withheld(self, job: Job) -> str | None:
        """The reason code, if the job waits for an operator and not for resources."""
        control = self.controls.jobs.get(job.id, {})
        if control.get("held"):
            return "held"
        scheduling = self.policy.scheduling
        approved = "pin" in control or (scheduling == "semi-automatic" and control.get("released"))
        return None if scheduling == "automatic" or approved else scheduling

    def demand(self, job: Job) -> Demand:
        pin = self.controls.jobs.get(job.id, {}).get("pin")
        if pin:
            return self.pinned_demand(job.request, pin)
        if job.affinity in self.homes and self._is_bound(job):
            return Demand(job.request, self._home(job)[-1])
        return Demand(job.request, ANY)

    def pinned_demand(self, request: Request, pin: Mapping[str, Any]) -> Demand:
        if pin.get("gpus"):
            need = request.need._replace(gpu_mask=request.need.gpu_mask & IdSet.parse(pin["gpus"]).mask)
            request = request._replace(need=need)
        return Demand(request, self.pool.ranks_of(Hostlist.parse(pin["hosts"])).mask, pinned=True)

    def ending(self) -> Iterator[Job]:
        """Running jobs, the one that ends first first."""
        jobs = (entry[2] for entry in self._by_end)
        return takewhile(lambda job: job.end is not None, jobs) if self._endless else jobs

    def reservation(self) -> Reservation | None:
        """That of the first blocked job, as the last pass left it."""
        held = self._reservation
        return held if held and self.waiting.get(held.job.id) is held.job else None

    def emit(self, event: str, now: float, **details: Any) -> None:
        if self._on_event:
            self._on_event({"version": 1, "time": now, "event": event, **details})

    def _reserve(self, job: Job, demand: Demand) -> Reservation | None:
        """None if no job's end can make room, as when what it needs is drained: then nothing can delay it."""
        held = self._reservation
        if held is None or held.job is not job or held.demand != demand:
            held = Reservation(self.pool, job, demand, self.ending())
        if not held.is_possible:
            return None
        self._reservation = held
        return held

    def _backfill(
        self, job: Job, lane: Lane, grants: list[Grant], first: Reservation, now: float, walk: Pass
    ) -> list[Grant] | None:
        window = first.time - now if first.time < inf else -1
        if job.duration is not None and job.duration <= window:
            first.lend(grants)
            return grants
        if lane.demand not in first.refused:
            beside = self.pool.choose(lane.demand.request, self._places(job, lane.demand), first.veto())
            if beside:
                first.keep(beside)
                return beside
            first.refused.add(lane.demand)
        shorter = lane.first_within(window)
        if shorter:
            walk.put_back(lane, shorter)
        return None

    def _places(self, job: Job, demand: Demand) -> tuple[int, ...]:
        if job.affinity not in self.homes:
            return (demand.within,)
        return (*(place & demand.within for place in self._home(job)), demand.within)

    def _home(self, job: Job) -> tuple[int, int]:
        """The node that last ran the job's key, and that node's group."""
        ranks = self.pool.ranks_of(Hostlist([self.homes[job.affinity or ""]]))
        group = self.pool.state(ranks.first).kind.group if ranks else None
        return ranks.mask, ranks.mask if group is None else self._groups[group]

    def _is_bound(self, job: Job) -> bool:
        rule = self.policy.job_type(job.request.need.type).affinity or self.policy.affinity
        return job.affinity_required or rule == "require"

    def _start(self, job: Job, grants: list[Grant], now: float) -> list[Job]:
        """Returns the waiting jobs that must now follow it to another node."""
        self._stop_waiting(job)
        moved = job.affinity and self.homes.get(job.affinity) != grants[0].host
        job.grants, job.start = grants, now
        job.end = None if job.duration is None else now + job.duration
        self._run(job)
        if self._on_event:
            self.emit("start", now, job=job.id, name=job.name, nodes=[grant.to_dict() for grant in grants])
        followers = list(filter(self._is_bound, self._waiting_by_key.get(job.affinity or "", ()))) if moved else []
        for follower in followers:
            self.refile(follower)
        return followers

    def _run(self, job: Job) -> None:
        self.pool.take(job.grants)
        self.running[job.id] = job
        insort(self._by_end, (*_end_key(job), job))
        if job.affinity and job.grants:
            self.homes.pop(job.affinity, None)
            self.homes[job.affinity] = job.grants[0].host
            if len(self.homes) > _MOST_HOMES:
                del self.homes[next(iter(self.homes))]

    def _stop_waiting(self, job: Job) -> None:
        del self.waiting[job.id]
        self.queue.discard(job)
        if job.affinity:
            self._waiting_by_key[job.affinity].discard(job)
            if not self._waiting_by_key[job.affinity]:
                del self._waiting_by_key[job.affinity]

    def _number(self, job: Job) -> None:
        job.sequence = job.sequence or self._sequence + 1
        self._sequence = max(self._sequence, job.sequence)


def _end_key(job: Job) -> tuple[float, int]:
    return (inf, job.sequence) if job.end is None else (job.end, job.sequence)
