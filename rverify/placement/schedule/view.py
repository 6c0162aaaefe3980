"""Read-only queries on an engine. None of them changes what the engine will decide."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from math import inf
from types import MappingProxyType
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.allocate import reasons
from rverify.placement.allocate.bitsets import NodeMask
from rverify.placement.allocate.node.states import NodeState
from rverify.placement.model.controls import Controls, PolicyData
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Reason, Request
from rverify.placement.model.users import User, format_gpus
from rverify.placement.schedule import admin_commands
from rverify.placement.schedule.cluster import Cluster
from rverify.placement.schedule.decisions import RemainingWork, Target
from rverify.placement.schedule.demand import Demand
from rverify.placement.schedule.dispatcher import Dispatcher
from rverify.placement.schedule.snapshot import Snapshot


class ReservationInfo(NamedTuple):
    """A blocked job's reservation, as reports see it."""

    job: Job
    demand: Demand
    time: float  # when the job can start; infinite if it waits for a job without a time limit
    freed_by: Job  # the running job whose end makes room
    nodes: NodeMask  # the nodes among which the room is kept


class ExpectedEnd(NamedTuple):
    """A job that a reservation waits for, and when its resources should be free."""

    job: Job
    time: float  # its time limit or, if that is sooner, when the reserved job may preempt it; infinite if neither


class LimitStatus(NamedTuple):
    """The position of a waiting job under its user's limit. Amounts are in parts of a GPU: see `WHOLE_GPU`."""

    demand: Demand | None  # restricted to the places that keep the user within the limit; None if there are none
    held: int
    limit: float
    kept_for: Job | None  # a pinned, expedited or overdue job of the same user, which this one may not overtake


class EngineView:
    """An engine's state and the queries on it, without the means to change it. `Engine` adds `apply`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._load(snapshot)

    def _load(self, snapshot: Snapshot) -> None:
        """Build all state anew from a snapshot."""
        self._cluster = Cluster(snapshot)
        self._dispatcher = Dispatcher(self._cluster, snapshot)
        self._last_sequence = max([snapshot.last_sequence, *(job.sequence for job in snapshot.jobs)])

    def snapshot(self) -> Snapshot:
        """Return the whole state. Later commands do not change the result."""
        cluster = self._cluster
        return Snapshot(
            nodes=tuple(cluster.node_table.nodes.values()),
            policy=cluster.configured_policy,
            controls=cluster.controls,
            jobs=(*self.running.values(), *self.waiting.values()),
            properties=cluster.pool.properties,
            down=cluster.down,
            conditions=dict(cluster.conditions),
            last_host_of_key=dict(self.last_host_of_key),
            endless=self._dispatcher.allocations.by_end.endless,
            last_sequence=self._last_sequence,
            latest_submission=self._dispatcher.queue.order.latest_submission,
            learned=cluster.pool.learned(),
            claims=tuple(self.claims.values()),
            idle=dict(self.idle_jobs),
        )

    # The cluster and its policy

    @property
    def node_table(self) -> NodeTable:
        """The nodes, by rank and by host."""
        return self._cluster.node_table

    @property
    def policy(self) -> Policy:
        """The policy in force: the configured one with the live settings applied."""
        return self._cluster.policy

    @property
    def configured_policy(self) -> Policy:
        """The policy as it was loaded, without the live settings."""
        return self._cluster.configured_policy

    @property
    def live_settings(self) -> PolicyData:
        """The settings made with `rverify set`, written as a policy."""
        return self._cluster.live_settings

    @property
    def controls(self) -> Controls:
        """The drains, holds, pins, live settings and pause that operators have set."""
        return self._cluster.controls

    def state_of(self, rank: int) -> NodeState:
        """Return what running jobs use on a node. Claims are left out."""
        return self._dispatcher.allocations.state_without_claims(rank)

    def drain_reasons(self, rank: int) -> Mapping[int, str]:
        """Return the operator's reason for each drained GPU of a node, by GPU id."""
        return self._cluster.drain_reasons(rank)

    def conditions_of(self, rank: int) -> Mapping[int, GpuCondition]:
        """Return the last reported health and memory use of a node's GPUs, by GPU id."""
        return self._cluster.conditions.get(rank, {})

    def target(self, hosts: str | None, gpus: str | None = None) -> Target:
        """Look up a hostlist and an idset of GPUs. Raise InputError if there is no such node or GPU."""
        return admin_commands.resolve_target(self._cluster, hosts, gpus)

    def remaining_work(self, target: Target, now: float) -> RemainingWork:
        """Return the jobs that run on a target's nodes or GPUs, and how long they may take."""
        return admin_commands.remaining_work(self._cluster, self.running.values(), target, now)

    # Jobs

    @property
    def waiting(self) -> Mapping[str, Job]:
        """The jobs that have not started, by id, including those that wait for an operator or have a claim."""
        return MappingProxyType(self._dispatcher.waiting)

    @property
    def running(self) -> Mapping[str, Job]:
        """The jobs that hold resources, by id, including preempted ones that have not finished yet."""
        return MappingProxyType(self._dispatcher.allocations.running)

    @property
    def claims(self) -> Mapping[str, Job]:
        """The jobs that have preempted others, by id, each as it will run once its victims have ended."""
        return MappingProxyType(self._dispatcher.allocations.claims)

    @property
    def idle_jobs(self) -> Mapping[str, float]:
        """The running jobs that may be preempted for being idle, by id, each with its idle seconds."""
        return MappingProxyType(self._dispatcher.preemptible.idle)

    @property
    def last_host_of_key(self) -> Mapping[str, str]:
        """The host on which each affinity key last ran."""
        return MappingProxyType(self._dispatcher.affinity.last_host_of_key)

    @property
    def queue_length(self) -> int:
        """The number of waiting jobs, without those that wait for an operator."""
        return len(self._dispatcher.queue) + len(list(self._waiting_with_claims()))

    def waiting_job(self, job_id: str) -> Job:
        """Return a waiting job. Raise InputError, worded for an operator, if it is running or unknown."""
        if job_id in self.running:
            raise InputError(f"job {job_id} is already running; only a waiting job can be held, released or pinned")
        if job_id not in self.waiting:
            raise InputError(f"there is no job {quoted(job_id)} in the queue; see: rverify status")
        return self.waiting[job_id]

    def in_order(self) -> Iterator[Job]:
        """Yield the waiting jobs in the order in which they would start, without those that wait for an operator."""
        return chain(self._waiting_with_claims(), self._dispatcher.queue.in_order())

    def next_to_end(self) -> Job | None:
        """Return the running job whose time limit is reached first, or None if no job has one."""
        return self._dispatcher.allocations.next_to_end()

    def next_preemptible(self) -> float | None:
        """Return when a running job next becomes preemptible or loses its protection against preemption.

        The driver must send `Schedule` then. Return None if there is no such time, if no job waits, or if the queue is
        paused.
        """
        if not self._dispatcher.queue or self.controls.paused:
            return None
        return self._dispatcher.preemptible.next_change

    def remaining_victims(self, job: Job) -> list[Job]:
        """Return the preempted jobs that must end before a waiting job starts."""
        if job.id not in self.claims:
            return []
        return self._dispatcher.allocations.remaining_victims(self.claims[job.id])

    def reservations(self) -> list[ReservationInfo]:
        """Return the reservations of blocked jobs, in the order of the queue."""
        found = []
        for domain in self._dispatcher.search.domains_with_reservations():
            reservation = domain.active_reservation
            if domain.leader and reservation and reservation.freed_by:
                job = domain.leader.first
                found.append(
                    ReservationInfo(job, reservation.demand, reservation.time, reservation.freed_by, reservation.nodes)
                )
        return found

    def expected_ends(self, reserved: ReservationInfo) -> Iterator[ExpectedEnd]:
        """Yield the jobs that must end before a job of `reservations` starts, the last to end first."""
        job_class = self._dispatcher.queue.class_of(reserved.job)
        reservation = self._dispatcher.search.domains.reservation_of(job_class) if job_class else None
        if reservation is None:
            return
        for job in reservation.awaited_jobs():
            time, _ = reservation.ends.key(job)
            yield ExpectedEnd(job, time)

    def held_by(self, user: User) -> int:
        """Return what a user's running jobs and claims hold, in parts of a GPU.

        The result is always 0 unless the policy has user limits or the order is fair.
        """
        return self._dispatcher.held_by_user.get(user.key, 0)

    def limit_status(self, job: Job) -> LimitStatus | None:
        """Return where a waiting job stands against its user's limit, or None if no limit applies to it."""
        queue = self._dispatcher.queue
        limits = queue.limits
        job_class = queue.class_of(job)
        if job_class is None:
            return None
        users_classes = limits.limited_classes(job_class.user)
        if not users_classes & job_class.bit:
            return None
        kept_for = None
        if limits.held_back() & job_class.bit:
            urgent_class = limits.first_urgent_held_back(users_classes)
            kept_for = urgent_class.first if urgent_class else None
        tier = limits.costs.widest_within(job_class.demand, limits.headroom(job.owner))
        return LimitStatus(tier.demand if tier else None, self.held_by(job.owner), limits.limit(job.owner), kept_for)

    def resolved(self, request: Request) -> Request:
        """Return a request as the policy reads it: with its GPU resources, and with a share if it names none."""
        return self._cluster.resolved(request)

    def demand(self, job: Job) -> Demand:
        """Return a waiting job's request, restricted by its pin, its required affinity and its user's limit."""
        return self._dispatcher.demand(job)

    def nodes_with_room(self, demand: Demand) -> NodeMask:
        """Return the nodes in service that could hold one node or slot of a demand now, ignoring reservations."""
        pool = self._cluster.pool
        allowed = pool.available & pool.allowed(demand.request) & demand.within
        return pool.index.fitting(demand.request.need, allowed)

    # Why a job does not start

    def withheld(self, job: Job) -> str | None:
        """Return the reason code if a job waits for an operator, or None if it only waits for resources."""
        return self._dispatcher.withheld(job)

    def why_denied(self, job: Job) -> Reason | None:
        """Return why a job could never run, because of its request or of its user, or None if it could."""
        return self.why_never(job.request) or self.why_not_permitted(job.request, job.owner)

    def why_never(self, request: Request, within: NodeMask = ANY) -> Reason | None:
        """Return why a request would not fit on these nodes even if they were empty, or None if it would."""
        return reasons.why_never(self._cluster.pool, self.resolved(request), within)

    def why_not_permitted(self, request: Request, user: User) -> Reason | None:
        """Return why the policy forbids a user this request, or None if it does not.

        Either the job type is closed to the user, or the request alone is over the user's limit.
        """
        job_type = request.need.type
        if job_type and not self.policy.job_type(job_type).is_open_to(user):
            return Reason("job-type", f"the job type {quoted(job_type)} is not open to {user}")
        limits = self._dispatcher.queue.limits
        limit = limits.limit(user)
        if limit == inf:
            return None
        request = self.resolved(request)
        cost = limits.costs.min_cost(Demand(request, ANY))
        if cost <= limit:
            return None
        comparison = f"that is {format_gpus(cost)}, and {user} may hold {format_gpus(limit)}"
        return Reason("user-limit", f"wants {request.describe()}; {comparison}.")

    def why_not_now(self, demand: Demand) -> Reason | None:
        """Return why a demand does not fit at the moment, or None if it does. Reservations are ignored."""
        return reasons.why_not_now(self._cluster.pool, demand.request, demand.within)

    def node_classes(self, demand: Demand) -> list[reasons.NodeClass]:
        """Return all nodes, grouped by what keeps a demand off them."""
        return reasons.node_classes(self._cluster.pool, demand.request, demand.within)

    def _waiting_with_claims(self) -> Iterator[Job]:
        """Yield the waiting jobs that have a claim. They are in no job class, and start before all others."""
        waiting = self._dispatcher.waiting
        return (waiting[job_id] for job_id in self._dispatcher.allocations.claims if job_id in waiting)
