"""Answer `rverify status` and `rverify why` from a snapshot of the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.allocate.bitsets import bit_count
from rverify.placement.model.controls import JobControl
from rverify.placement.model.job import Job
from rverify.placement.model.job_use import JobUse, idle_seconds
from rverify.placement.model.node import GpuCondition, rounded_up
from rverify.placement.model.policy import parse_hosts
from rverify.placement.model.request import Grant, Reason
from rverify.placement.report import records
from rverify.placement.report.explain import Explainer
from rverify.placement.report.forecast import forecast
from rverify.placement.report.locality import is_local
from rverify.placement.report.use_findings import use_findings
from rverify.placement.schedule.snapshot import Snapshot
from rverify.placement.schedule.view import EngineView

_JOBS_WITH_AN_ESTIMATE = 20  # only this many waiting jobs, from the front, get an estimated start


class JobNote(NamedTuple):
    """Facts about one job that only the engine's driver knows."""

    command: str | None = None
    pid: int | None = None
    reason: Reason | None = None  # why the driver itself keeps the job waiting


class DriverNotes(NamedTuple):
    """Facts for the status that only the engine's driver knows."""

    drained: Mapping[int, str] = {}  # the ranks that the resource manager has drained, with the reason
    policy_error: str | None = None
    jobs: Mapping[str, JobNote] = {}  # by job id
    finished: Sequence[records.FinishedJob] = ()
    warnings: Sequence[str] = ()
    housekeeping: Mapping[str, float] = {}  # the ended jobs whose nodes Flux still cleans up, with their end times
    lists: Sequence[records.FinishedJob] = ()
    uses: Mapping[str, JobUse] = {}  # what the GPU drivers' readings show of each running job, by id


class _Holder(NamedTuple):
    """A running job, and its grant on one node."""

    job: Job
    grant: Grant


class Reporter:
    """Builds the records of `status` and `why` for one moment.

    If `viewer` is a uid, only that user's jobs are named or counted. What others hold still shows as in use.
    """

    def __init__(
        self, snapshot: Snapshot, now: float, viewer: int | None = None, notes: DriverNotes | None = None
    ) -> None:
        self._notes = notes or DriverNotes()
        housekeeping = self._notes.housekeeping
        if housekeeping:
            # What such a job holds does not wait for its time limit.
            jobs = [job._replace(end=housekeeping[job.id]) if job.id in housekeeping else job for job in snapshot.jobs]
            snapshot = snapshot._replace(jobs=jobs)
        self.engine = EngineView(snapshot)
        self.now = now
        self._down_ranks = snapshot.down
        self._viewer = viewer
        self._explainer = Explainer(self.engine, now, private=viewer is not None, housekeeping=housekeeping)

    def status(
        self, hosts: str | None = None, max_jobs: int | None = None, *, estimates: bool = True
    ) -> records.Status:
        """Return the nodes, GPUs and running jobs, and up to `max_jobs` waiting jobs in the order of the queue.

        The hostlist `hosts` restricts the nodes, GPUs and running jobs. `estimates=False` saves the time that it takes
        to forecast starts.
        """
        engine = self.engine
        ranks = engine.node_table.nodes if hosts is None else engine.node_table.require(parse_hosts(hosts))
        holders_by_rank = self._holders_by_rank(ranks)
        running = [job for job in engine.running.values() if self.is_visible(job)]
        running_on_hosts = [job for job in running if any(grant.rank in holders_by_rank for grant in job.grants)]
        waiting = list(islice(self._visible_waiting_jobs(), max_jobs))
        starts = {}
        if estimates:
            starts = forecast(engine, self.now, [job.id for job in waiting[:_JOBS_WITH_AN_ESTIMATE]])
        queue = records.QueueStatus(
            mode=engine.policy.mode,
            order=engine.policy.order,
            scheduling=engine.policy.scheduling,
            paused=engine.controls.paused,
            running=sum(job.id not in self._notes.housekeeping for job in running),
            pending=sum(map(self.is_visible, engine.waiting.values())),
        )
        return records.Status(
            version=1,
            time=self.now,
            queue=queue,
            settings=engine.live_settings,
            nodes=[self._node_status(rank, holders) for rank, holders in holders_by_rank.items()],
            gpus=[gpu for rank, holders in holders_by_rank.items() for gpu in self._gpu_statuses(rank, holders)],
            jobs=[self._job_status(job, starts.get(job.id)) for job in (*running_on_hosts, *waiting)],
            policy_error=self._notes.policy_error,
            finished=self._notes.finished,
            warnings=self._notes.warnings,
            lists=self._notes.lists,
        )

    def why(self, job_id: str) -> records.Why:
        """Return what a job wants, what keeps it off each group of nodes, and when it should start.

        Raise InputError if there is no such job, or if the viewer may not see it.
        """
        engine = self.engine
        job = self._find_job(job_id)
        if job is None or not self.is_visible(job):
            raise InputError(f"there is no job {quoted(job_id)} in the queue; see: rverify status")
        if job.start is not None:
            return records.Why(self._job_status(job, None), self.now, position=None, classes=[])
        position = self._position_in_queue(job_id)
        estimated_start = forecast(engine, self.now, [job_id]).get(job_id)
        job_status = self._job_status(job, estimated_start)
        classes = engine.node_classes(engine.demand(job))
        waits_for = [] if position is None else list(self._explainer.awaited_jobs(job))
        return records.Why(job_status, self.now, position, classes, waits_for)

    def is_visible(self, job: Job) -> bool:
        """Return whether the viewer may see a job."""
        return self._viewer is None or job.user == self._viewer

    # Nodes and GPUs

    def _holders_by_rank(self, ranks: Iterable[int]) -> dict[int, list[_Holder]]:
        """Return the running jobs of all users on each of these nodes."""
        holders: dict[int, list[_Holder]] = {rank: [] for rank in ranks}
        for job in self.engine.running.values():
            for grant in job.grants:
                if grant.rank in holders:
                    holders[grant.rank].append(_Holder(job, grant))
        return holders

    def _node_drain_reason(self, rank: int) -> str | None:
        """Return why a node was drained, with rverify or else with the resource manager, or None if it was not."""
        host = self.engine.node_table.nodes[rank].host
        return self.engine.controls.drained_nodes.get(host, self._notes.drained.get(rank))

    def _visible_job_ids(self, holders: Sequence[_Holder]) -> list[str]:
        return [holder.job.id for holder in holders if self.is_visible(holder.job)]

    def _node_status(self, rank: int, holders: Sequence[_Holder]) -> records.NodeStatus:
        state = self.engine.state_of(rank)
        node_type = state.node_type
        reason = self._node_drain_reason(rank)
        is_down = reason is None and rank in self._down_ranks
        resources = {
            name: records.Amounts(state.used("resource", name), total) for name, total in node_type.resources.items()
        }
        return records.NodeStatus(
            rank=rank,
            host=self.engine.node_table.nodes[rank].host,
            state="down" if is_down else _drain_state(reason, holders),
            reason=reason,
            weight=node_type.weight,
            group=node_type.group,
            cores=bit_count(node_type.cores),
            free_cores=bit_count(state.free_cores),
            max_sessions=node_type.max_sessions or sum(gpu.limit for gpu in node_type.gpus if gpu.enabled),
            resources=resources,
            jobs=self._visible_job_ids(holders),
        )

    def _gpu_statuses(self, rank: int, node_holders: Sequence[_Holder]) -> Iterator[records.GpuStatus]:
        """Yield the status of each GPU of a node. One that the policy disables is listed only while a job holds it."""
        node = self.engine.node_table.nodes[rank]
        state = self.engine.state_of(rank)
        drain_reasons = self.engine.drain_reasons(rank)
        conditions = self.engine.conditions_of(rank)
        node_reason = self._node_drain_reason(rank)
        if node_reason is None and rank in self._down_ranks:
            node_reason = "the node is down"

        for index, gpu in enumerate(state.node_type.gpus):
            card = node.card(gpu.gpu)
            holders = [holder for holder in node_holders if card.id in holder.grant.gpus]
            condition = conditions.get(card.id) or GpuCondition()
            if gpu.enabled:
                reason = drain_reasons.get(card.id, condition.problem or node_reason)
            elif holders:
                reason = "the policy no longer uses it"
            else:
                continue
            is_held_whole = bool(state.whole_gpus >> index & 1)
            job_ids = self._visible_job_ids(holders)
            stray_use = [stray for stray in condition.stray_use if self._may_name(stray.job)]
            private_strays_memory = sum(stray.used for stray in condition.stray_use if stray not in stray_use)
            yield records.GpuStatus(
                rank=rank,
                host=node.host,
                id=card.id,
                model=gpu.gpu.model,
                sessions=gpu.limit if is_held_whole else state.sessions[index],
                max_sessions=gpu.limit,
                whole=is_held_whole,
                priority=gpu.priority,
                memory=gpu.memory,
                memory_used=_booked_memory(holders, card.id),
                state=_drain_state(reason, holders),
                reason=reason,
                jobs=job_ids,
                pci=card.pci,
                partition=card.partition,
                uuid=card.uuid,
                measured=condition.measured,
                foreign_memory=condition.foreign_memory + rounded_up(private_strays_memory),
                foreign_pids=condition.foreign_pids if self._viewer is None else (),
                overuse=[overuse for overuse in condition.overuse if overuse.job in job_ids],
                stray_use=stray_use,
            )

    # Jobs

    def _find_job(self, job_id: str) -> Job | None:
        return self.engine.running.get(job_id) or self.engine.waiting.get(job_id)

    def _may_name(self, job_id: str) -> bool:
        """Return whether the viewer may see a job's id. The user of a job that has gone is unknown, so it is hidden."""
        job = self._find_job(job_id)
        return self.is_visible(job) if job else self._viewer is None

    def _visible_waiting_jobs(self) -> Iterator[Job]:
        """Yield the viewer's waiting jobs: those in the queue, in order, and then those that wait for an operator."""
        withheld = (job for job in self.engine.waiting.values() if self.engine.withheld(job))
        return filter(self.is_visible, chain(self.engine.in_order(), withheld))

    def _position_in_queue(self, job_id: str) -> int | None:
        """Return a job's place among those that the viewer may see, from 1, or None if it waits for an operator."""
        for position, job in enumerate(filter(self.is_visible, self.engine.in_order()), 1):
            if job.id == job_id:
                return position
        return None

    def _job_status(self, job: Job, estimated_start: float | None) -> records.JobStatus:
        need = job.request.need
        control = self.engine.controls.jobs.get(job.id, JobControl())
        note = self._notes.jobs.get(job.id, JobNote())
        if job.start is not None:
            state = "housekeeping" if job.id in self._notes.housekeeping else "running"
            reason = None
        else:
            # A driver may use a hold to keep a job back for a reason of its own. That is not shown as a hold.
            state = "held" if control.held and not note.reason else "pending"
            reason = note.reason or self._explainer.reason(job)
        preempted_for = job.preempted_for
        if preempted_for and not self._may_name(preempted_for):
            preempted_for = ""
        use = self._notes.uses.get(job.id, {}) if state == "running" else {}
        idle = idle_seconds(job, use)
        return records.JobStatus(
            id=job.id,
            name=job.name,
            state=state,
            type=need.type,
            priority=job.priority,
            user=job.user,
            wants=job.request.describe(),
            request=records.RequestStatus.of(job.request),
            affinity=job.affinity,
            pin=records.PinStatus(control.pin.hosts, control.pin.gpus) if control.pin else None,
            submitted=job.submitted,
            start=job.start,
            end=job.end,
            estimated_start=estimated_start,
            nodes=[_grant_status(grant) for grant in job.grants],
            local=self._job_is_local(job),
            reason=reason,
            effective_priority=job.priority_under(self.engine.policy),
            user_name=job.user_name,
            preemptible_after=job.preemptible_after,
            command=note.command,
            pid=note.pid,
            preempted_for=preempted_for,
            preempted=[job_id for job_id in job.victims if self._may_name(job_id)],
            idle_seconds=None if idle is None else round(idle, 3),
            peak_gpu_memory=max((peak for node_use in use.values() for peak in node_use.peaks.values()), default=None),
            findings=list(use_findings(job, use, self.engine.policy.enforce)),
        )

    def _job_is_local(self, job: Job) -> bool | None:
        """Return whether each of a job's GPUs is local to one of its cores, or None if no node has both."""
        nodes = self.engine.node_table.nodes
        grants = [grant for grant in job.grants if grant.rank in nodes and grant.core_mask and grant.shares]
        if not grants:
            return None
        return all(is_local(self.engine, grant) for grant in grants)


def _grant_status(grant: Grant) -> records.GrantStatus:
    return records.GrantStatus(grant.rank, grant.host, str(grant.cores), grant.gpus, grant.nics)


def _booked_memory(holders: Sequence[_Holder], gpu_id: int) -> int:
    total = 0
    for holder in holders:
        for share in holder.grant.shares:
            if share.id == gpu_id:
                total += share.memory or 0
    return total


def _drain_state(reason: str | None, holders: Sequence[_Holder]) -> str:
    """Return the state of a node or GPU, given why it is drained (None if it is not) and the jobs on it."""
    if reason is None:
        return "up"
    return "draining" if holders else "drained"
