"""The commands that a driver can pass to `Engine.apply`. A field `job` of type `str` is a job id."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple, Optional, Union

from rverify.placement.model.controls import Controls, PolicyData
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Node
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Request
from rverify.rspec.idset import IdSet


class Submit(NamedTuple):
    """Queue a job, or deny it if it can never run."""

    job: Job


class Adopt(NamedTuple):
    """Take over a job that was accepted earlier, without checking it again.

    A job that has a `start` is running, and keeps its grants. A job without one joins the queue.
    """

    job: Job


class AdoptClaim(NamedTuple):
    """Restore a claim that was made before a restart: the place kept for `job` while its victims end.

    The claim is ignored if a job that was not preempted holds any of its cores or GPUs. Otherwise it is kept until its
    job has been submitted again and starts, or until `Forget`.
    """

    job: Job


class Schedule(NamedTuple):
    """Run a scheduling pass: start every job that may start now, and preempt for jobs that can start only that way.

    The pass stops after `max_decisions`, unless a waiting job could still displace one that it has just started.
    """

    max_decisions: float = inf


class Finish(NamedTuple):
    """Free what a running job holds. With `ranks`, free only its part on those ranks, and let it run on."""

    job: str
    ranks: Optional[IdSet] = None


class Cancel(NamedTuple):
    """Take a waiting job out of the queue. With `may_return`, keep its hold or pin for when it is submitted again."""

    job: str
    may_return: bool = False


class Forget(NamedTuple):
    """Drop the holds, pins and claims that were kept for jobs that will not return."""

    jobs: Sequence[str]


class DenyImpossible(NamedTuple):
    """Deny the waiting jobs that can never run, for example because nodes have left."""


class SetEnd(NamedTuple):
    """Change the time at which a running job is expected to end. None means that it has no time limit."""

    job: str
    end: Optional[float]


class SetPriority(NamedTuple):
    """Change the priority of a waiting job."""

    job: str
    priority: int


class SetNodes(NamedTuple):
    """Replace the list of nodes. Running jobs keep all that they hold, even if their GPUs are renumbered."""

    nodes: Sequence[Node]


class SetDown(NamedTuple):
    """Replace the set of ranks that the resource manager cannot use."""

    ranks: IdSet


class SetConditions(NamedTuple):
    """Replace all that is known of the health and memory use of one node's GPUs. The keys are GPU ids."""

    rank: int
    conditions: Mapping[int, GpuCondition]


class SetIdle(NamedTuple):
    """Replace the running jobs that any job which waits for GPUs may preempt, whatever their priorities.

    The driver names those whose GPUs have been idle for the policy's `enforce.idle`, each with its idle seconds.
    """

    jobs: Mapping[str, float]


class SetPolicy(NamedTuple):
    """Replace the configured policy. Live settings still override the new one."""

    policy: Policy


class SetControls(NamedTuple):
    """Restore earlier controls (drains, holds, pins and live settings), as when a change could not be stored."""

    controls: Controls


class Drain(NamedTuple):
    """Stop placing jobs on some nodes or GPUs, and let the running ones finish.

    `hosts` is a hostlist, and may be left out if there is only one node. `gpus` is an idset. Without it, whole nodes
    are drained.
    """

    hosts: Optional[str] = None
    gpus: Optional[str] = None
    reason: str = ""


class Undrain(NamedTuple):
    """Return drained GPUs to service. Without `gpus`, the nodes and all of their GPUs return."""

    hosts: Optional[str] = None
    gpus: Optional[str] = None


class Pause(NamedTuple):
    """Stop starting jobs, or resume if `paused` is false."""

    paused: bool = True


class Set(NamedTuple):
    """Override the policy with live settings, which the caller has validated. `reset` drops earlier ones first."""

    settings: PolicyData
    reset: bool = False


class Hold(NamedTuple):
    """Keep a waiting job from starting until it is released or pinned."""

    job: str


class Release(NamedTuple):
    """Lift a job's hold or, if it has none, its pin. In semi-automatic mode this also approves the job."""

    job: str


class PinJob(NamedTuple):
    """Restrict a waiting job to some hosts or GPUs, and move it to the front of the queue.

    The pin is refused if that place is full now, unless `wait` is set.
    """

    job: str
    hosts: Optional[str] = None
    gpus: Optional[str] = None
    wait: bool = False


class PinExpected(NamedTuple):
    """Pin a job that has yet to be submitted, and will ask for `request`."""

    pin: PinJob
    request: Request


OperatorCommand = Union[Drain, Undrain, Pause, Set, Hold, Release, PinJob, PinExpected]
Command = Union[
    Submit,
    Adopt,
    AdoptClaim,
    Schedule,
    Finish,
    Cancel,
    Forget,
    DenyImpossible,
    SetEnd,
    SetPriority,
    SetNodes,
    SetDown,
    SetConditions,
    SetIdle,
    SetPolicy,
    SetControls,
    OperatorCommand,
]
