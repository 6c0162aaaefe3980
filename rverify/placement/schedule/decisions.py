"""All that the engine can answer. Drivers act on these, and `rverify events` shows them."""

from __future__ import annotations

from typing import NamedTuple, Union

from rverify.placement.model.controls import Pin, PolicyData
from rverify.placement.model.identity import Card, CardsByHost
from rverify.placement.model.job import Job
from rverify.placement.model.node import Node
from rverify.placement.model.request import Reason
from rverify.placement.model.users import User


class Queued(NamedTuple):
    job: Job


class Denied(NamedTuple):
    job: Job
    reason: Reason


class Started(NamedTuple):
    job: Job
    nodes: tuple[Node, ...]  # one for each grant


class Preempted(NamedTuple):
    """The driver must end `job`, which holds its resources until `Finish`. They are kept for `by`."""

    job: Job
    by: Job


class Finished(NamedTuple):
    job: Job


class Cancelled(NamedTuple):
    job: Job


class RemainingWork(NamedTuple):
    """The jobs still running on some nodes or GPUs, and the seconds until their time limits end the last."""

    jobs: tuple[str, ...]
    seconds: float | None  # None if one has no limit


class Target(NamedTuple):
    """What an operator named: a hostlist, perhaps an idset of GPUs, and the cards that those are."""

    hosts: str
    gpus: str | None
    cards: CardsByHost


class Drained(NamedTuple):
    target: Target
    reason: str
    work: RemainingWork


class Undrained(NamedTuple):
    target: Target


class HealthChanged(NamedTuple):
    """A GPU was taken out as unsound; or, without a `problem`, it has returned."""

    host: str
    card: Card
    problem: str | None


class Paused(NamedTuple):
    paused: bool


class SettingsChanged(NamedTuple):
    settings: PolicyData


class PolicyChanged(NamedTuple):
    pass


class Held(NamedTuple):
    job: str
    owner: User


class Released(NamedTuple):
    job: str
    owner: User


class Pinned(NamedTuple):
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
