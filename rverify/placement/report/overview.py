"""A status boiled down to what a screen or a metrics scrape uses, so that its size does not follow the cluster's."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from rverify.placement.report.records import Amounts, GpuStatus, NodeStatus, Status
from rverify.rspec.hostlist import Hostlist

MOST_ROWS = 20
_MOST_GPUS_LISTED = 32


class NodeGroup(NamedTuple):
    """Like nodes in a like state. The figures are sums."""

    hosts: str
    nodes: int
    state: str  # as a node's, but `up` is told apart into idle, in use and full
    reason: Optional[str]
    group: Optional[str]
    weight: int
    cores: Amounts
    gpus: int
    sessions: Amounts
    resources: Mapping[str, Amounts]


class Overview(NamedTuple):
    """`status` holds only the GPUs and jobs to list, and no nodes."""

    status: Status
    groups: Sequence[NodeGroup]
    more_groups: int
    nodes: int
    gpus: int
    sessions: Amounts
    more_running: int


class JobCount(NamedTuple):
    state: str
    type: str
    jobs: int


class Figures(NamedTuple):
    """`status` holds no jobs."""

    status: Status
    jobs: Sequence[JobCount]
    waiting_by_reason: Mapping[str, int]
    far_jobs: int
    longest_wait: float


def overview_of(status: Status, most: Optional[int] = MOST_ROWS) -> Overview:
    """A small cluster is listed GPU by GPU. Of a large one, only the GPUs that need attention are."""
    gpus, groups = status.gpus, _groups(status.nodes, status.gpus)
    if most is not None and len(gpus) > _MOST_GPUS_LISTED:
        up = {node.rank for node in status.nodes if node.state == "up"}
        gpus = [gpu for gpu in gpus if gpu.rank in up and (gpu.state != "up" or gpu.foreign_memory or gpu.overuse)][
            :most
        ]
    running = [job for job in status.jobs if job.state == "running"]
    jobs = [*running[:most], *(job for job in status.jobs if job.state != "running")]
    return Overview(
        status._replace(nodes=(), gpus=gpus, jobs=jobs),
        groups[:most],
        len(groups) - len(groups[:most]),
        len(status.nodes),
        len(status.gpus),
        Amounts(sum(gpu.sessions for gpu in status.gpus), sum(gpu.max_sessions for gpu in status.gpus)),
        len(running) - len(running[:most]),
    )


def figures_of(status: Status) -> Figures:
    counts = Counter({("running", ""): 0, ("pending", ""): 0})
    counts.update((job.state, job.type or "") for job in status.jobs)
    return Figures(
        status._replace(jobs=()),
        [JobCount(state, type_, jobs) for (state, type_), jobs in counts.items()],
        Counter(job.reason.code for job in status.jobs if job.reason),
        sum(job.local is False for job in status.jobs),
        max((status.time - job.submitted for job in status.jobs if job.reason), default=0),
    )


def _groups(nodes: Sequence[NodeStatus], gpus: Sequence[GpuStatus]) -> list[NodeGroup]:
    sessions, devices = Counter[int](), Counter(gpu.rank for gpu in gpus)
    for gpu in gpus:
        sessions[gpu.rank] += gpu.sessions

    def state_of(node: NodeStatus) -> str:
        full = not node.free_cores or 0 < node.max_sessions <= sessions[node.rank]
        in_use = node.jobs or sessions[node.rank] or node.free_cores < node.cores
        return node.state if node.state != "up" else "full" if full else "in use" if in_use else "idle"

    def group(members: list[NodeStatus]) -> NodeGroup:
        first, resources = members[0], dict[str, Amounts]()
        for name, amounts in (pair for node in members for pair in node.resources.items()):
            before = resources.get(name, Amounts(0, 0))
            resources[name] = Amounts(before.used + amounts.used, before.total + amounts.total)
        return NodeGroup(
            str(Hostlist(node.host for node in members)),
            len(members),
            state_of(first),
            first.reason,
            first.group,
            first.weight,
            Amounts(sum(node.cores - node.free_cores for node in members), first.cores * len(members)),
            devices[first.rank] * len(members),
            Amounts(sum(sessions[node.rank] for node in members), sum(node.max_sessions for node in members)),
            resources,
        )

    alike: dict[object, list[NodeStatus]] = {}
    for node in nodes:
        key = (state_of(node), node.reason, node.group, node.weight, node.cores, devices[node.rank])
        alike.setdefault(key, []).append(node)
    return [group(members) for members in alike.values()]
