"""The decisions that `Engine.apply` returns. Drivers act on them, and `rverify events` shows them."""

from __future__ import annotations

from typing import NamedTuple, Union

from rverify.placement.model.controls import Pin, PolicyData
from rverify.placement.model.identity import Card, CardsByHost
from rverify.placement.model.job import Job
from rverify.placement.model.node import Node
from rverify.placement.model.request import Reason
from rverify.placement.model.users import User


class Queued(NamedTuple):
    """A job was accepted, and waits in the queue."""

    job: Job


class Denied(NamedTuple):
    """A job can never run, and is not in the queue."""

    job: Job
    reason: Reason


class Started(NamedTuple):
    """A job was given the resources in `job.grants`. The driver must launch it."""

    job: Job
    nodes: tuple[Node, ...]  # one for each grant


class Preempted(NamedTuple):
    """The driver must end `job`, which holds its resources until `Finish`. They are then kept for the job `by`."""

    job: Job
    by: Job
    idle_seconds: float | None = None  # if it is preempted for being idle, and not for its priority


class Ending(NamedTuple):
    """How a job ended. The engine cannot know that, so a driver that does adds it. The names are keys of an event."""

    state: str | None = None
    exit_status: int | None = None


class Finished(NamedTuple):
    """A running job has ended, and its resources are free."""

    job: Job
    ending: Ending = Ending()


class Cancelled(NamedTuple):
    """A waiting job was taken out of the queue."""

    job: Job
    ending: Ending = Ending()


class RemainingWork(NamedTuple):
    """The jobs that still run on some nodes or GPUs, and how long they may take."""

    jobs: tuple[str, ...]
    seconds: float | None  # until the last of their time limits; None if one of them has no limit


class Target(NamedTuple):
    """The nodes or GPUs that an operator named in a command."""

    hosts: str  # a hostlist
    gpus: str | None  # an idset; None for whole nodes
    cards: CardsByHost  # the identities of those GPUs, which stay valid after a renumbering


class Drained(NamedTuple):
    """An operator drained some nodes or GPUs. `work` is what still runs on them."""

    target: Target
    reason: str
    work: RemainingWork


class Undrained(NamedTuple):
    """An operator returned some nodes or GPUs to service."""

    target: Target


class HealthChanged(NamedTuple):
    """A GPU was taken out of service as unhealthy or, if `problem` is None, has recovered."""

    host: str
    card: Card
    problem: str | None


class Paused(NamedTuple):
    """The queue was paused or, if `paused` is false, resumed."""

    paused: bool


class SettingsChanged(NamedTuple):
    """The live settings were changed. `settings` holds all that are in force, written as a policy."""

    settings: PolicyData


class PolicyChanged(NamedTuple):
    """The configured policy was replaced by a different one."""


class Held(NamedTuple):
    """An operator put a hold on a waiting job."""

    job: str
    owner: User


class Released(NamedTuple):
    """An operator lifted a job's hold or pin, or approved the job."""

    job: str
    owner: User


class Pinned(NamedTuple):
    """An operator pinned a job to some hosts or GPUs."""

    job: str
    owner: User
    pin: Pin


Decision = Union[
    Queued,
    Denied,
    Started,
    Preempted,
    Finished,
    Cancelled,
    Drained,
    Undrained,
    HealthChanged,
    Paused,
    SettingsChanged,
    PolicyChanged,
    Held,
    Released,
    Pinned,
]
