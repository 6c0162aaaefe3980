"""The records that `status` and `why` return. Each field name is a key of their JSON, and must not change.

Times are seconds since the epoch, and memory is in bytes.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from rverify.placement.allocate.reasons import NodeClass
from rverify.placement.model.controls import PolicyData
from rverify.placement.model.node import Measured, Overuse, StrayUse
from rverify.placement.model.request import Reason, Request
from rverify.placement.report.awaited import AwaitedJob
from rverify.placement.report.job_rows import JobRow, LineCounts
from rverify.placement.report.use_findings import IDLE, UseFinding

STATES_WITH_RESOURCES = ("running", "housekeeping")  # of `JobStatus.state`; a job in any other state waits


class QueueStatus(NamedTuple):
    """The queue's settings, and the numbers of its jobs."""

    mode: str
    order: str
    scheduling: str
    paused: bool
    running: int
    pending: int  # including the held ones
    scheduler: Optional[str] = None  # Flux's module, or "none", if it is not ours. The settings then do not apply


class Amounts(NamedTuple):
    """The part of a resource that is in use, and its total."""

    used: int
    total: int


class NodeStatus(NamedTuple):
    """One node, and what is in use on it."""

    rank: int
    host: str
    state: str  # up, draining, drained or down
    reason: Optional[str]  # why it is drained
    weight: int
    group: Optional[str]
    cores: int
    free_cores: int
    max_sessions: int  # the policy's limit for the node, or else the sum over its GPUs
    resources: Mapping[str, Amounts]  # the counted resources, by name
    jobs: Sequence[str]


class GpuStatus(NamedTuple):
    """One GPU: what jobs have booked of it, and what its driver has measured."""

    rank: int
    host: str
    id: int
    model: Optional[str]
    sessions: int  # in use; all of them if it is held whole
    max_sessions: int
    whole: bool  # one job holds all of it
    priority: int
    memory: Optional[int]
    memory_used: int  # what jobs have booked
    state: str  # up, draining or drained
    reason: Optional[str]  # why it is not up
    jobs: Sequence[str]
    pci: Optional[str] = None
    partition: Optional[int] = None
    uuid: Optional[str] = None
    measured: Optional[Measured] = None
    foreign_memory: int = 0  # held by processes that belong to no job
    foreign_pids: Sequence[int] = ()
    overuse: Sequence[Overuse] = ()  # the jobs that use more memory than they booked
    stray_use: Sequence[StrayUse] = ()  # the jobs that use it without holding it


class RequestStatus(NamedTuple):
    """A job's request: `count` nodes or slots, each of which has the amounts in the other fields."""

    count: int  # type: ignore[assignment]
    cores: int
    gpus: int
    sessions: int  # on each GPU; 0 for whole GPUs
    gpu_memory: int  # on each GPU
    resource: Optional[str]  # a GPU resource name, such as nvidia.com/gpu

    @classmethod
    def of(cls, request: Request) -> "RequestStatus":
        """Return the record of a request."""
        need = request.need
        return cls(request.min_count, need.cores, need.gpus, need.sessions, need.gpu_memory, need.resource)


class PinStatus(NamedTuple):
    """The hostlist, and perhaps the idset of GPUs, to which a job is pinned."""

    hosts: str
    gpus: Optional[str]


class GrantStatus(NamedTuple):
    """The resources that a running job holds on one node."""

    rank: int
    host: str
    cores: str  # an idset
    gpus: Sequence[int]
    nics: Sequence[str]


class JobStatus(NamedTuple):
    """One running or waiting job."""

    id: str
    name: str
    state: str  # running, pending or held; or housekeeping, where Flux still cleans up the nodes of an ended job
    type: Optional[str]
    priority: int
    user: Optional[int]  # the uid
    wants: str  # the request, in words
    request: RequestStatus
    affinity: Optional[str]
    pin: Optional[PinStatus]
    submitted: float
    start: Optional[float]
    end: Optional[float]  # when its time limit is reached; in housekeeping, when it ended
    estimated_start: Optional[float]
    nodes: Sequence[GrantStatus]
    local: Optional[bool]  # each of its GPUs is local to one of its cores; None unless it holds both
    reason: Optional[Reason]  # why it waits
    effective_priority: Optional[int] = None  # its own priority plus that of its type
    user_name: Optional[str] = None
    preemptible_after: Optional[float] = None
    command: Optional[str] = None  # known only for jobs of `rverify run`
    pid: Optional[int] = None  # likewise
    preempted_for: Optional[str] = None  # the job for which it has been told to end; empty if that is private
    preempted: Sequence[str] = ()  # the jobs that were told to end for it
    idle_seconds: Optional[float] = None  # for how long all its GPUs have been idle; None if that is not known
    peak_gpu_memory: Optional[int] = None  # the most that its processes have held on one of its GPUs
    findings: Sequence[UseFinding] = ()

    @property
    def idle_warning(self) -> Optional[UseFinding]:
        """Return the job's warning `gpu-idle`, or None if it has none."""
        return next((finding for finding in self.findings if finding.code == IDLE), None)


class FinishedJob(NamedTuple):
    """A job of `rverify run` that has left the queue."""

    id: str
    name: str
    state: str  # as in `job_rows`; pending or running only for a list of commands
    command: str
    user: int
    user_name: str
    submitted: float
    exit_status: Optional[int] = None
    start: Optional[float] = None
    end: Optional[float] = None  # of an interrupted job, when it was last known to be alive
    gpus: Sequence[int] = ()
    directory: Optional[str] = None
    lines: Optional[LineCounts] = None  # of a list
    hosts: Optional[str] = None  # a hostlist, under Flux
    note: Optional[str] = None  # what ended it, or what a list waits for

    @classmethod
    def of(cls, row: JobRow) -> "FinishedJob":
        """Return the record of a job that is not in the queue. A list of commands is such a job even while it runs."""
        return cls(**{name: value for name, value in row._asdict().items() if name in cls._fields})


class Status(NamedTuple):
    """The answer to `rverify status`."""

    version: int  # of this format
    time: float
    queue: QueueStatus
    settings: PolicyData  # the live settings
    nodes: Sequence[NodeStatus]
    gpus: Sequence[GpuStatus]
    jobs: Sequence[JobStatus]  # the running ones, and then the waiting ones in the order of the queue
    policy_error: Optional[str] = None  # why the policy file in its current form was refused
    finished: Sequence[FinishedJob] = ()  # the latest first
    warnings: Sequence[str] = ()
    policy_unreadable: bool = False  # no policy has been read at all, so no GPU job starts; `policy_error` says why
    lists: Sequence[FinishedJob] = ()  # the lists of commands that are being run


class Why(NamedTuple):
    """The answer to `rverify why`. In JSON, the keys of `job` are at the top level, beside the others."""

    job: JobStatus
    time: float
    position: Optional[int]  # in the queue, from 1; None if it runs, or waits for an operator
    classes: Sequence[NodeClass]  # the nodes, grouped by what keeps the job off them
    waits_for: Sequence[AwaitedJob] = ()  # by the job's reservation, or by the one that is in its way
