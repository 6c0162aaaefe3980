"""Describe a Slurm cluster in the records of `status` and `why`, which Flux and `rverify run` use too."""

from __future__ import annotations

from collections.abc import Iterator

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.model.request import Request
from rverify.placement.report import records
from rverify.plugins.slurm.conf.hostnames import expand
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.jobs.cluster import ClusterState
from rverify.plugins.slurm.jobs.nodes import SlurmNode
from rverify.plugins.slurm.jobs.records import JobRecord, stands_for_array_task
from rverify.plugins.slurm.jobs.to_r import Site, Translator, by_host
from rverify.plugins.slurm.watch.usage import NodeUsage, usage_of
from rverify.plugins.slurm.watch.waiting import Explainer, is_held
from rverify.rspec.hostlist import Hostlist
from rverify.verify.check import Topologies


class SlurmReporter:
    """Reports on one snapshot of a cluster. `conf` and `topology` add GPU ids, models and locality where given."""

    def __init__(self, state: ClusterState, conf: SlurmConf | None, topology: Topologies, now: float) -> None:
        self._conf = conf
        self._now = now
        self._nodes = usage_of(state, Translator(Site.of_nodes(state.nodes, conf, by_host(topology))))
        self._explainer = Explainer(self._nodes, conf)
        self._running = state.running
        pending = (job for job in state.jobs if job.state == "PENDING")
        self._pending = sorted(pending, key=lambda job: (-job.submission.priority, int(job.id)))

    def nodes(self, hosts: str | None) -> list[NodeUsage]:
        """Return the nodes in a hostlist, or all of them for None. An unknown host is an `InputError`."""
        names = list(self._nodes) if hosts is None else expand(hosts)
        if unknown := Hostlist(host for host in names if host not in self._nodes):
            raise InputError(f"Slurm has no node {quoted(str(unknown))}; see: sinfo")
        return [self._nodes[host] for host in dict.fromkeys(names)]

    def status(self, hosts: str | None = None, max_jobs: int | None = None) -> records.Status:
        """Describe these nodes, the jobs that run on them, and the first `max_jobs` pending jobs."""
        nodes = self.nodes(hosts)
        labels = {label for usage in nodes for label in usage.held}
        running = [job for job in self._running if job.label in labels]
        picks_least_loaded = self._conf and self._conf.has("selecttypeparameters", "ll_shared_gres")
        queue = records.QueueStatus(
            mode="load" if picks_least_loaded else "priority",
            order="priority",
            scheduling="automatic",
            paused=False,
            running=len(self._running),
            pending=len(self._pending),
        )
        return records.Status(
            version=1,
            time=self._now,
            queue=queue,
            settings={},
            nodes=[_node_status(usage) for usage in nodes],
            gpus=[gpu for usage in nodes for gpu in _gpu_statuses(usage)],
            jobs=[self._job_status(job) for job in (*running, *self._pending[:max_jobs])],
        )

    def why(self, job_id: str) -> records.Why:
        """Describe a job and, if it is pending, its place in the queue and what rules out each node."""
        job = self._find(job_id)
        if job.state != "PENDING":
            return records.Why(self._job_status(job), self._now, position=None, classes=[])
        position = None if is_held(job) else self._pending.index(job) + 1
        classes = self._explainer.node_classes(job.submission.request)
        return records.Why(self._job_status(job), self._now, position, classes)

    def _find(self, job_id: str) -> JobRecord:
        """Look up a running or pending job. A heterogeneous job's first component stands for it."""
        for job in (*self._running, *self._pending):
            if job_id in (job.label, job.id) or job.label == f"{job_id}+0":
                return job
        # An array's pending tasks are one record, with a label such as 123_4-9, which stands for each of them.
        for job in self._pending:
            if stands_for_array_task(job.label, job_id):
                return job
        raise InputError(f"there is no job {quoted(job_id)} in Slurm's queue; see: sacct -j")

    def _job_status(self, job: JobRecord) -> records.JobStatus:
        submission = job.submission
        request = submission.request
        is_pending = job.state == "PENDING"
        nodes = [] if is_pending else [self._nodes[host] for host in job.hosts]
        # A pending job could land on any node.
        cpus_per_core = max((usage.node.cpus_per_core for usage in nodes or self._nodes.values()), default=1)
        cores = request.cores(cpus_per_core)
        wants = Request.of(nodes=request.nodes, cores=cores, gpus=request.min_gpus, sessions=request.shares).describe()
        if request.gpu_type:
            wants += f", of the type {request.gpu_type}"
        return records.JobStatus(
            id=job.label,
            name=submission.name,
            state=_job_state(job),
            type=None,
            priority=submission.priority,
            user=submission.uid,
            wants=wants,
            request=records.RequestStatus(
                count=request.nodes,
                cores=cores,
                gpus=request.min_gpus,
                sessions=request.shares,
                gpu_memory=0,
                resource=None,
            ),
            affinity=None,
            pin=records.PinStatus(request.hosts, gpus=None) if request.hosts and is_pending else None,
            submitted=submission.time,
            start=None if is_pending else job.start,
            end=job.end if job.end and not is_pending else None,
            estimated_start=job.start if job.start and is_pending else None,
            nodes=[_grant_status(usage, job.label) for usage in nodes],
            local=_is_local(nodes, job.label),
            reason=self._explainer.reason(job) if is_pending else None,
            user_name=submission.user,
        )


def _job_state(job: JobRecord) -> str:
    if job.state != "PENDING":
        return "running"
    return "held" if is_held(job) else "pending"


def _is_local(nodes: list[NodeUsage], label: str) -> bool | None:
    """Tell whether each of a job's GPUs is next to one of its cores. Return None if that is known for no GPU."""
    verdicts = []
    for usage in nodes:
        held = usage.held[label]
        for managed in usage.gpus:
            if managed.gpu.cores and managed.gpu.id in held.gpus:
                verdicts.append(bool(managed.gpu.cores & held.cores))
    return all(verdicts) if verdicts else None


def _grant_status(usage: NodeUsage, label: str) -> records.GrantStatus:
    held = usage.held[label]
    return records.GrantStatus(usage.rank, usage.node.host, str(held.cores), list(held.gpus), nics=[])


def _unavailable_reason(node: SlurmNode) -> str | None:
    """Return why a node takes no jobs: Slurm's reason, or else its states."""
    if not node.is_unavailable:
        return None
    return node.reason or "+".join(sorted(node.states))


def _drain_state(node: SlurmNode, is_in_use: bool) -> str:
    if not node.is_unavailable:
        return "up"
    return "draining" if is_in_use else "drained"


def _node_status(usage: NodeUsage) -> records.NodeStatus:
    node = usage.node
    is_down = node.is_unavailable and "DRAIN" not in node.states
    return records.NodeStatus(
        rank=usage.rank,
        host=node.host,
        state="down" if is_down else _drain_state(node, bool(usage.held)),
        reason=_unavailable_reason(node),
        weight=node.weight,
        group=",".join(node.partitions) or None,
        cores=usage.cores,
        free_cores=usage.free_cores,
        max_sessions=sum(managed.max_sessions for managed in usage.gpus),
        resources={},
        jobs=list(usage.held),
    )


def _gpu_statuses(usage: NodeUsage) -> Iterator[records.GpuStatus]:
    for managed in sorted(usage.gpus, key=lambda managed: managed.gpu.id):
        gpu = managed.gpu
        jobs = [label for label, held in usage.held.items() if gpu.id in held.gpus]
        is_whole = gpu.id in usage.whole_gpus
        yield records.GpuStatus(
            rank=usage.rank,
            host=usage.node.host,
            id=gpu.id,
            model=gpu.model or managed.type,
            sessions=managed.max_sessions if is_whole else usage.sessions[gpu.id],
            max_sessions=managed.max_sessions,
            whole=is_whole,
            priority=0,
            memory=gpu.memory,
            memory_used=0,
            state=_drain_state(usage.node, bool(jobs)),
            reason=_unavailable_reason(usage.node),
            jobs=jobs,
            pci=gpu.pci,
            partition=gpu.partition,
            uuid=gpu.uuid,
        )
