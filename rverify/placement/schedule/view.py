"""What an engine can be asked. No question changes what it will decide."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.allocate import reasons
from rverify.placement.allocate.states import State
from rverify.placement.model.controls import Controls, PolicyData
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Reason, Request
from rverify.placement.model.roster import Roster
from rverify.placement.schedule.cluster import Cluster
from rverify.placement.schedule.decisions import RemainingWork, Target
from rverify.placement.schedule.dispatcher import Dispatcher
from rverify.placement.schedule.queue import Demand
from rverify.placement.schedule.snapshot import Snapshot
from rverify.placement.schedule.steering import remaining_work, target_of


class Reserved(NamedTuple):
    """What is kept for a blocked job. `time` is infinite if it waits for a job without a time limit."""

    job: Job
    demand: Demand
    time: float
    after: Job | None  # the job whose end makes room


class EngineView:
    def __init__(self, snapshot: Snapshot) -> None:
        self._load(snapshot)

    def _load(self, snapshot: Snapshot) -> None:
        self._cluster = Cluster(snapshot)
        self._dispatcher = Dispatcher(self._cluster, snapshot)
        self._last_sequence = max([snapshot.last_sequence, *(job.sequence for job in snapshot.jobs)])

    def snapshot(self) -> Snapshot:
        cluster, dispatcher = self._cluster, self._dispatcher
        return Snapshot(
            tuple(cluster.roster.nodes.values()),
            cluster.configured_policy,
            cluster.controls,
            (*self.running.values(), *self.waiting.values()),
            cluster.pool.properties,
            cluster.down,
            dict(cluster.conditions),
            dict(self.last_host_of_key),
            dispatcher.running.endless,
            self._last_sequence,
            dispatcher.queue.latest_submission,
            dispatcher.reserved_for,
            learned=cluster.pool.learned(),
        )

    @property
    def roster(self) -> Roster:
        return self._cluster.roster

    @property
    def policy(self) -> Policy:
        """With the live settings applied."""
        return self._cluster.policy

    @property
    def configured_policy(self) -> Policy:
        return self._cluster.configured_policy

    @property
    def live_settings(self) -> PolicyData:
        return self._cluster.overlay

    @property
    def controls(self) -> Controls:
        return self._cluster.controls

    @property
    def waiting(self) -> Mapping[str, Job]:
        return MappingProxyType(self._dispatcher.waiting)

    @property
    def running(self) -> Mapping[str, Job]:
        return MappingProxyType(self._dispatcher.running.by_id)

    @property
    def last_host_of_key(self) -> Mapping[str, str]:
        return MappingProxyType(self._dispatcher.affinity.last_host_of_key)

    @property
    def queue_length(self) -> int:
        """The waiting jobs, without those that wait for an operator."""
        return len(self._dispatcher.queue)

    def state_of(self, rank: int) -> State:
        return self._cluster.pool.state(rank)

    def drain_reasons(self, rank: int) -> Mapping[int, str]:
        return self._cluster.drain_reasons(rank)

    def conditions_of(self, rank: int) -> Mapping[int, GpuCondition]:
        return self._cluster.conditions.get(rank, {})

    def waiting_job(self, job_id: str) -> Job:
        if job_id in self.running:
            raise InputError(f"job {job_id} is already running; only a waiting job can be held, released or pinned")
        if job_id not in self.waiting:
            raise InputError(f"there is no job {quoted(job_id)} in the queue; see: rverify status")
        return self.waiting[job_id]

    def in_order(self) -> Iterator[Job]:
        """The queue, in the order in which it would be served."""
        return self._dispatcher.queue.in_order()

    def next_to_end(self) -> Job | None:
        job = self._dispatcher.running.after()
        return job if job and job.end is not None else None

    def reservations(self) -> list[Reserved]:
        return [Reserved(job, each.demand, each.time, each.after) for job, each in self._dispatcher.reservations()]

    def withheld(self, job: Job) -> str | None:
        """The reason code, if the job waits for an operator and not for resources."""
        return self._dispatcher.withheld(job)

    def demand(self, job: Job) -> Demand:
        return self._dispatcher.demand(job)

    def why_never(self, request: Request, within: int = ANY) -> Reason | None:
        return reasons.why_never(self._cluster.pool, request.under(self.policy), within)

    def why_not_now(self, demand: Demand) -> Reason | None:
        return reasons.why_not_now(self._cluster.pool, demand.request, demand.within)

    def node_classes(self, demand: Demand) -> list[reasons.NodeClass]:
        return reasons.node_classes(self._cluster.pool, demand.request, demand.within)

    def target(self, hosts: str | None, gpus: str | None = None) -> Target:
        """Raises InputError if there is no such node or GPU."""
        return target_of(self._cluster, hosts, gpus)

    def remaining_work(self, target: Target, now: float) -> RemainingWork:
        return remaining_work(self._cluster, self.running.values(), target, now)
