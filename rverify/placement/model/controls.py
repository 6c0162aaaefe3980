"""What an operator has changed by hand. It outlives the engine, and names GPUs by their identity."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

from rverify.placement.model.identity import Card

PolicyData = Mapping[str, Any]
"""Keys and values as a policy file has them."""


class GpuDrain(NamedTuple):
    card: Card
    reason: str = ""


class Pin(NamedTuple):
    """Where a job must run: a hostlist, and perhaps an idset of GPUs."""

    hosts: str
    gpus: Optional[str] = None
    cards: Mapping[str, tuple[Card, ...]] = {}


class JobControl(NamedTuple):
    held: bool = False
    released: bool = False  # approved, which semi-automatic scheduling waits for
    pin: Optional[Pin] = None


class Setting(NamedTuple):
    """One live setting, written as a policy: a node rule, one key of a job type, or one other key."""

    values: PolicyData
    cards: Mapping[str, tuple[Card, ...]] = {}


class Controls(NamedTuple):
    """Never changed in place. Nodes are named by host, and jobs by id."""

    paused: bool = False
    drained_nodes: Mapping[str, str] = {}  # the reason for each
    drained_gpus: Mapping[str, tuple[GpuDrain, ...]] = {}
    jobs: Mapping[str, JobControl] = {}
    settings: tuple[Setting, ...] = ()  # later ones win
