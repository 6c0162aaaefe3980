"""Cut a status down to what a screen or a metrics scrape needs, so that a large cluster gives no large reply.

These records are sent between processes as JSON, so their field names must not change.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from rverify.placement.report.records import STATES_WITH_RESOURCES, Amounts, GpuStatus, NodeStatus, Status
from rverify.rspec.hostlist import Hostlist

MAX_ROWS = 20  # of each table, unless the user asks for all
_MAX_GPUS_TO_LIST_ALL = 32


class NodeGroup(NamedTuple):
    """Nodes of the same size and in the same state. The amounts are sums over them."""

    hosts: str
    nodes: int
    state: str  # idle, in use, full, draining, drained or down
    reason: Optional[str]
    group: Optional[str]
    weight: int
    cores: Amounts
    gpus: int
    sessions: Amounts
    resources: Mapping[str, Amounts]


class Overview(NamedTuple):
    """The part of a status that is shown on a screen."""

    status: Status  # with no nodes, and only the GPUs and jobs to list
    groups: Sequence[NodeGroup]
    more_groups: int  # the number that were left out
    nodes: int  # this and the next two are totals for the cluster
    gpus: int
    sessions: Amounts
    more_running: int  # the number of running jobs that were left out


class JobCount(NamedTuple):
    """The number of jobs of one type in one state."""

    state: str
    type: str  # empty for jobs without a type
    jobs: int


class StatusMetrics(NamedTuple):
    """The part of a status that is exported as metrics, with counts in place of the jobs."""

    status: Status  # without jobs
    jobs: Sequence[JobCount]
    waiting_by_reason: Mapping[str, int]  # by reason code
    far_jobs: int  # running jobs that have a GPU with none of their cores local to it
    longest_wait: float  # in seconds, among the jobs that still wait
    idle_jobs: Mapping[str, float] = {}  # the idle seconds of each job that has the warning gpu-idle, by id


def overview_of(status: Status, max_rows: Optional[int] = MAX_ROWS) -> Overview:
    """Return the part of a status to show on a screen, with up to `max_rows` in each table, or all for None.

    Every GPU of a small cluster is listed. Of a large one, only the GPUs that need attention are.
    """
    gpus = status.gpus
    if max_rows is not None and len(gpus) > _MAX_GPUS_TO_LIST_ALL:
        gpus = _gpus_needing_attention(status)[:max_rows]
    groups = _group_nodes(status.nodes, status.gpus)
    shown_groups = groups[:max_rows]
    running = [job for job in status.jobs if job.state in STATES_WITH_RESOURCES]
    if max_rows is not None and len(running) > max_rows:
        running.sort(key=lambda job: not job.findings)  # so that those with a warning are not the ones left out
    shown_running = running[:max_rows]
    waiting = [job for job in status.jobs if job.state not in STATES_WITH_RESOURCES]
    return Overview(
        status=status._replace(nodes=(), gpus=gpus, jobs=[*shown_running, *waiting]),
        groups=shown_groups,
        more_groups=len(groups) - len(shown_groups),
        nodes=len(status.nodes),
        gpus=len(status.gpus),
        sessions=Amounts(sum(gpu.sessions for gpu in status.gpus), sum(gpu.max_sessions for gpu in status.gpus)),
        more_running=len(running) - len(shown_running),
    )


def metrics_of(status: Status) -> StatusMetrics:
    """Return the part of a status to export as metrics."""
    counts = Counter({("running", ""): 0, ("pending", ""): 0})  # these two series exist even with no job
    counts.update((job.state, job.type or "") for job in status.jobs)
    return StatusMetrics(
        status=status._replace(jobs=()),
        jobs=[JobCount(state, job_type, count) for (state, job_type), count in counts.items()],
        waiting_by_reason=Counter(job.reason.code for job in status.jobs if job.reason),
        far_jobs=sum(job.local is False for job in status.jobs),
        longest_wait=max((status.time - job.submitted for job in status.jobs if job.reason), default=0),
        idle_jobs={job.id: job.idle_seconds or 0 for job in status.jobs if job.idle_warning},
    )


def _gpus_needing_attention(status: Status) -> list[GpuStatus]:
    """Return the GPUs that are out of service or hold unbooked memory, apart from those on nodes that are not up."""
    up_ranks = {node.rank for node in status.nodes if node.state == "up"}
    on_up_nodes = (gpu for gpu in status.gpus if gpu.rank in up_ranks)
    return [gpu for gpu in on_up_nodes if gpu.state != "up" or gpu.foreign_memory or gpu.overuse or gpu.stray_use]


def _group_nodes(nodes: Sequence[NodeStatus], gpus: Sequence[GpuStatus]) -> list[NodeGroup]:
    """Merge the nodes that would give the same row, in the order of the first of each group."""
    gpu_count_by_rank = Counter(gpu.rank for gpu in gpus)
    sessions_by_rank = Counter[int]()
    for gpu in gpus:
        sessions_by_rank[gpu.rank] += gpu.sessions

    members_by_key: dict[object, list[NodeStatus]] = {}
    for node in nodes:
        state = _detailed_state(node, sessions_by_rank[node.rank])
        key = (state, node.reason, node.group, node.weight, node.cores, gpu_count_by_rank[node.rank])
        members_by_key.setdefault(key, []).append(node)

    groups = []
    for members in members_by_key.values():
        first = members[0]
        used_cores = sum(node.cores - node.free_cores for node in members)
        used_sessions = sum(sessions_by_rank[node.rank] for node in members)
        group = NodeGroup(
            hosts=str(Hostlist(node.host for node in members)),
            nodes=len(members),
            state=_detailed_state(first, sessions_by_rank[first.rank]),
            reason=first.reason,
            group=first.group,
            weight=first.weight,
            cores=Amounts(used_cores, first.cores * len(members)),
            gpus=gpu_count_by_rank[first.rank] * len(members),
            sessions=Amounts(used_sessions, sum(node.max_sessions for node in members)),
            resources=_sum_resources(members),
        )
        groups.append(group)
    return groups


def _detailed_state(node: NodeStatus, used_sessions: int) -> str:
    """Return a node's state, with `up` split into `full`, `in use` and `idle`."""
    if node.state != "up":
        return node.state
    if not node.free_cores or 0 < node.max_sessions <= used_sessions:
        return "full"
    # `jobs` alone would not do, since it may leave out those of other users.
    if node.jobs or used_sessions or node.free_cores < node.cores:
        return "in use"
    return "idle"


def _sum_resources(nodes: Sequence[NodeStatus]) -> dict[str, Amounts]:
    sums: dict[str, Amounts] = {}
    for node in nodes:
        for name, amounts in node.resources.items():
            so_far = sums.get(name, Amounts(0, 0))
            sums[name] = Amounts(so_far.used + amounts.used, so_far.total + amounts.total)
    return sums
