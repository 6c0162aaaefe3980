"""Hold what a backend saw against what each allocation was given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rverify.base.text import named_ids, plural
from rverify.binding.masks import read_masks
from rverify.harness.observed import Observed, OnNode
from rverify.harness.scenario import Scenario
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding
from rverify.topology.model import Topology
from rverify.verify.findings import ERROR
from rverify.verify.layers import Layer, Process, check_layers


class Failure(NamedTuple):
    code: str
    path: str
    message: str


class Verdict(NamedTuple):
    """One allocation. `held` is in whole-node numbering, for each of its nodes."""

    path: str
    name: str | None
    held: list[Holding]
    failures: list[Failure]
    children: list[Verdict]

    def walk(self) -> Iterator[Verdict]:
        yield self
        for child in self.children:
            yield from child.walk()

    def to_dict(self) -> dict[str, Any]:
        nodes = [{"cores": str(cores), "gpus": str(gpus)} for cores, gpus in self.held]
        codes = [failure.code for failure in self.failures]
        return {
            "path": self.path,
            "name": self.name,
            "nodes": nodes,
            "failures": codes,
            "allocations": [c.to_dict() for c in self.children],
        }


class _Parent(NamedTuple):
    """One node of the enclosing allocation."""

    layer: Layer | None
    view: Topology
    limit: int
    host: str


def judge(scenario: Scenario, observed: Sequence[Observed], node: Topology, path: str = "") -> list[Verdict]:
    top = [_Parent(None, node, scenario.max_sessions, f"node{rank}") for rank in range(scenario.nodes)]
    return _judge(observed, top, node, path)


def _judge(siblings: Sequence[Observed], parents: Sequence[_Parent], node: Topology, above: str) -> list[Verdict]:
    verdicts, taken = [], _Taken()
    for at, observed in enumerate(siblings):
        path, held, inner = f"{above}/{at}", [], []
        faults = list(_unmet(observed))
        for part in observed.nodes:
            parent = parents[part.rank]
            layer = Layer(f"allocation {path}", part.rank, parent.host, part.held, parent.view, part.seen)
            report = check_layers(
                node, [parent.layer._replace(seen=None), layer] if parent.layer else [layer], Process(part.env)
            )
            own = (finding for finding in report.findings if finding.message.startswith(f"{layer.label},"))
            # Elsewhere an extra GPU is a warning; here the child must see exactly its own.
            faults += [
                (f.code, f.message.partition(", ")[2]) for f in own if f.severity == ERROR or f.code == "gpu-extra"
            ]
            faults += taken.add(part, parent.limit)
            held.append(Holding(report.allocation[0].cores, report.allocation[0].gpus))
            faults += _far_tasks(part, part.seen or parent.view, node)
            inner.append(_Parent(layer, part.seen or parent.view, part.sessions or parent.limit, parent.host))
        failures = [Failure(code, path, message) for code, message in dict.fromkeys(faults)]
        verdicts.append(
            Verdict(path, observed.wanted.name, held, failures, _judge(observed.children, inner, node, path))
        )
    return verdicts


def _unmet(observed: Observed) -> Iterator[tuple[str, str]]:
    wanted = observed.wanted
    if observed.error is not None:
        yield "not-started", f"it did not start: {observed.error}"
    elif len(observed.nodes) != wanted.nodes or any(len(part.held.gpus) < wanted.gpus for part in observed.nodes):
        got = ", ".join(named_ids("GPU", part.held.gpus) for part in observed.nodes)
        yield (
            "short-allocation",
            f"it asked for {plural(wanted.gpus, 'GPU')} on {plural(wanted.nodes, 'node')}, and got {got}.",
        )


def _far_tasks(part: OnNode, view: Topology, node: Topology) -> Iterator[tuple[str, str]]:
    """Locality is taken from the whole node, so a view that has it wrong fails too."""
    for number, task in enumerate(part.tasks):
        cores, gpus = node.cores_of(view.pus_of(task.cores)), read_masks(node, task.env).gpus
        if len(gpus) != 1 or not node.gpu(gpus.first).cores & cores:
            yield (
                "task-gpu-remote",
                f"task {number} of {len(part.tasks)} in it runs on {named_ids('core', cores)} and sees "
                f"{named_ids('GPU', gpus)}; it could have had one GPU next to those cores.",
            )


class _Taken:
    """What earlier siblings hold."""

    def __init__(self) -> None:
        self._cores: dict[int, IdSet] = {}
        self._sessions: Counter[tuple[int, int]] = Counter()

    def add(self, part: OnNode, limit: int) -> Iterator[tuple[str, str]]:
        before = self._cores.get(part.rank, IdSet())
        self._cores[part.rank] = before | part.held.cores
        if before & part.held.cores:
            yield "core-given-twice", f"a sibling holds {named_ids('core', before & part.held.cores)} too."
        self._sessions.update({(part.rank, gpu): part.sessions or limit for gpu in part.held.gpus})
        over = IdSet(gpu for gpu in part.held.gpus if self._sessions[part.rank, gpu] > limit)
        if over:
            most = max(self._sessions[part.rank, gpu] for gpu in over)
            yield (
                "gpu-given-twice",
                f"with its siblings it holds {most} sessions of {named_ids('GPU', over)}; the limit is {limit}.",
            )
