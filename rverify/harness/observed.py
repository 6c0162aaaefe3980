"""What a backend saw when it ran a scenario."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rverify.harness.probe import Task
from rverify.harness.scenario import Scenario, Wanted
from rverify.rspec.resource_set import Holding, ResourceSet
from rverify.rspec.scheduling import read_share
from rverify.topology.model import Topology


@dataclass
class OnNode:
    """An allocation on one node. `rank` and `held` count within its parent. Slurm restricts no topology."""

    rank: int
    held: Holding
    sessions: int | None
    env: Mapping[str, str]
    seen: Topology | None
    tasks: Sequence[Task] = ()  # of the probe, if one ran in it


@dataclass
class Observed:
    wanted: Wanted
    nodes: list[OnNode]
    children: list[Observed] = field(default_factory=list)
    error: str | None = None  # why it did not start


class Backend(Protocol):
    node: Topology
    shrink_seconds: float

    def run(self, scenario: Scenario) -> list[Observed]: ...


def on_nodes(r: ResourceSet, envs: Sequence[Mapping[str, str]], views: Sequence[Topology | None]) -> list[OnNode]:
    share, whole = read_share(r.scheduling, r.hosts), r.with_shared_gpus()
    sessions = [node.gpus[0].sessions if node.gpus else None for node in share.nodes] if share else [None] * len(envs)
    return [
        OnNode(rank, whole.holding(rank), n, env, seen) for rank, n, env, seen in zip(r.ranks, sessions, envs, views)
    ]


def families(
    siblings: list[Observed], parent: Observed | None = None
) -> Iterator[tuple[Observed | None, list[Observed]]]:
    """Each group of siblings, with their parent."""
    yield parent, siblings
    for observed in siblings:
        yield from families(observed.children, observed) if observed.children else ()
