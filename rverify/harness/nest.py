"""Run scenarios on a backend, judge them, and shrink the first failure.

result = nest("node.xml", random_trees=100, depth=3, seed=1)
assert not result.failures
"""

from __future__ import annotations

import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import FilePath, source_name
from rverify.base.text import quoted, suggestion
from rverify.harness.faults import FAULTS, inject
from rverify.harness.judge import Failure, Verdict, judge
from rverify.harness.model_backend import ModelBackend
from rverify.harness.observed import Backend
from rverify.harness.scenario import Scenario, random_scenario, smaller_scenarios
from rverify.topology.live import live_source, live_xml
from rverify.topology.reader import read_xml

BACKENDS = ("model", "flux", "slurm")


class NestResult(NamedTuple):
    """`trees` has the top-level verdicts of each scenario. `smallest` replays the first failure."""

    trees: list[list[Verdict]]
    smallest: Scenario | None = None

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for tree in self.trees for top in tree for verdict in top.walk()]

    @property
    def failures(self) -> list[Failure]:
        return [failure for verdict in self.verdicts for failure in verdict.failures]

    def to_dict(self) -> dict[str, Any]:
        verdicts = self.verdicts
        return {
            "allocations": len(verdicts),
            "failures": [failure._asdict() for failure in self.failures],
            "with_gpus": sum(any(held.gpus for held in verdict.held) for verdict in verdicts),
            "lost_a_gpu": sum(
                any(failure.code == "gpu-missing" for failure in verdict.failures) for verdict in verdicts
            ),
            "trees": [[top.to_dict() for top in tree] for tree in self.trees],
            "smallest": self.smallest.to_dict() if self.smallest else None,
        }


def nest(
    topology: FilePath | None,
    scenario: Scenario | None = None,
    *,
    backend: str = "model",
    random_trees: int = 0,
    depth: int = 3,
    seed: int = 0,
    nodes: int = 1,
    stock: bool = False,
    fault: str | None = None,
    shrink: bool = True,
    slurm_inner: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> NestResult:
    """Run one scenario, or `random_trees` seeded ones, on an hwloc XML file (None: this machine)."""
    for name, choices in ((backend, BACKENDS), (fault, (None, *FAULTS))):
        if name not in choices:
            raise InputError(f"{quoted(name)} is not known{suggestion(name, filter(None, choices))}")
    if (scenario is None) == (random_trees < 1):
        raise InputError("give a scenario or a number of random trees, and not both")
    xml, source = (live_xml(), live_source()) if topology is None else (read_xml(topology), source_name(topology))
    with tempfile.TemporaryDirectory(prefix="rverify-nest-") as folder:
        model, path = ModelBackend(xml, source, stock), Path(folder, "node.xml")
        path.write_text(xml, encoding="utf-8")
        runner = _Runner(
            model if backend == "model" else _live_backend(backend, path, stock, slurm_inner), model, fault
        )
        whole_only = backend == "slurm" or (backend == "flux" and stock)
        scenarios = [scenario] if scenario else runner.random(random_trees, depth, seed, nodes, 1 if whole_only else 4)
        trees, failed = [], None
        for number, each in enumerate(scenarios):
            trees.append(runner.run(each, "" if scenario else f"tree{number}"))
            failures = NestResult(trees[-1:]).failures
            failed = failed or ((each, failures[0].code) if failures else None)
            if progress:
                progress(number + 1, random_trees or 1)
        if fault and not runner.has_injected:
            raise InputError(f"the fault {fault} needs {FAULTS[fault][1]}, and there is none")
        return NestResult(trees, runner.shrunk(*failed) if failed and shrink else None)


def _live_backend(name: str, path: Path, stock: bool, slurm_inner: str) -> Backend:
    from rverify.harness.flux_backend import FluxBackend
    from rverify.harness.slurm_backend import SlurmBackend

    if name == "slurm" and stock:
        raise InputError("--stock is about Flux's restriction; use it with the model or flux backend")
    return FluxBackend(path, stock) if name == "flux" else SlurmBackend(path, slurm_inner)


class _Runner:
    def __init__(self, backend: Backend, model: ModelBackend, fault: str | None) -> None:
        self._backend, self._model, self._fault = backend, model, fault
        self.has_injected = False

    def random(self, count: int, depth: int, seed: int, nodes: int, most_sessions: int) -> Iterator[Scenario]:
        for number in range(count):
            rng = random.Random(f"{seed}/{number}")
            scenario = random_scenario(self._model.node, depth, rng, nodes, most_sessions)
            # A real scheduler chooses the ids, and its choice of shared GPUs can leave no room for a sibling.
            while self._backend is not self._model and not self._fits(scenario := scenario.without_ids()):
                scenario = random_scenario(self._model.node, depth, rng, nodes, most_sessions)
            yield scenario

    def run(self, scenario: Scenario, path: str = "") -> list[Verdict]:
        if self._backend is not self._model:
            scenario = scenario.without_ids()
            self._model.run(scenario)  # a real manager would wait for ever on what cannot fit
        observed = self._backend.run(scenario)
        if self._fault and inject(self._fault, observed, self._backend.node):
            self.has_injected = True
        return judge(scenario, observed, self._backend.node, path)

    def shrunk(self, scenario: Scenario, code: str) -> Scenario:
        """Take steps that keep the same failure, until none does or the backend's time is up."""
        deadline, tried = time.monotonic() + self._backend.shrink_seconds, {scenario}
        while True:
            for smaller in smaller_scenarios(scenario):
                if time.monotonic() > deadline:
                    return scenario
                if smaller not in tried and self._fails_with(smaller, code):
                    scenario = smaller
                    break
                tried.add(smaller)
            else:
                return scenario

    def _fits(self, scenario: Scenario) -> bool:
        try:
            self._model.run(scenario)
        except InputError:
            return False
        return True

    def _fails_with(self, scenario: Scenario, code: str) -> bool:
        try:
            return any(failure.code == code for failure in NestResult([self.run(scenario)]).failures)
        except InputError:
            return False  # its children no longer fit in it
