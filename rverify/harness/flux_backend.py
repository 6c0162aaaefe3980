"""Nest real Flux instances. Siblings run at the same time, and each instance is asked what it sees."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rverify.base.errors import InputError
from rverify.binding import intel, nvidia, runtimes
from rverify.harness.flux_instance import FluxInstance
from rverify.harness.observed import Observed, on_nodes
from rverify.harness.probe import Task, probe_for
from rverify.harness.scenario import Scenario, Wanted
from rverify.plugins.fluxcore.client.service import Bridge
from rverify.plugins.fluxcore.install.start import exists_here
from rverify.rspec.resource_set import ResourceSet
from rverify.topology.model import Topology
from rverify.topology.reader import load_topology, parse_topology

_VARIABLES = [*runtimes.MASK_VARIABLES, nvidia.ORDER, intel.HIERARCHY]
_TASKS_VARIABLE = re.compile(rf"^ *(\d+): ({'|'.join(_VARIABLES)})=(.*)$", re.MULTILINE)


class FluxBackend:
    shrink_seconds = 15.0

    def __init__(self, path: Path, stock: bool = False) -> None:
        self.node, self._path, self._stock = load_topology(path), path, stock
        if stock and not exists_here(self.node):
            cure = "use the model backend, or a topology such as `rverify synth two-cpu`"
            raise InputError(
                f"stock Flux restricts by real binding, and this machine lacks the topology's CPUs; {cure}"
            )

    def run(self, scenario: Scenario) -> list[Observed]:
        if self._stock and any(wanted.sessions for _, wanted in scenario.walk()):
            raise InputError("stock Flux cannot share a GPU; leave `sessions` out")
        brokers = scenario.nodes if scenario.nodes > 1 else None
        with FluxInstance(self._path, policy=scenario.policy, brokers=brokers, plugins=not self._stock) as instance:
            return Descent(instance, probes=not self._stock).run(scenario.allocations, instance.uri)


class Descent:
    """Runs allocations under an instance that is already up."""

    def __init__(self, instance: FluxInstance, probes: bool = True) -> None:
        self._instance, self._probes = instance, probes
        self._bridge = Bridge(env=instance.env)

    def run(self, siblings: Sequence[Wanted], uri: str) -> list[Observed]:
        return [self._one(wanted, uri) for wanted in siblings]

    def look(self, uri: str) -> tuple[list[Mapping[str, str]], list[Topology | None]]:
        """Each broker's environment and topology."""
        brokers = self._bridge.call("observe", uri, _VARIABLES)
        return [broker["env"] for broker in brokers], [parse_topology(broker["xml"], uri) for broker in brokers]

    def _one(self, wanted: Wanted, uri: str) -> Observed:
        options = [
            f"-N{wanted.nodes}",
            f"-n{wanted.nodes}",
            f"-c{wanted.cores}",
            *[f"-g{wanted.gpus}"] * bool(wanted.gpus),
        ]
        options += [f"--gpu-sessions={wanted.sessions}"] * bool(wanted.sessions)
        done = self._instance.run("flux", "alloc", "--bg", *options, env={"FLUX_URI": uri}, check=False)
        if done.returncode:
            return Observed(wanted, [], error=done.stderr.strip()[-500:])
        job = self._bridge.call("instance_of", uri, done.stdout.strip())
        nodes = on_nodes(ResourceSet.from_dict(job["R"]), *self.look(job["uri"]))
        if self._probes and nodes[0].seen:
            nodes[0].tasks = self._probe(nodes[0].seen, job["uri"])
        return Observed(wanted, nodes, self.run(wanted.allocations, job["uri"]))

    def _probe(self, view: Topology, uri: str) -> list[Task]:
        probe = probe_for(view)
        if probe is None:
            return []

        def flux(*words: str) -> str:
            return self._instance.run("flux", *words, env={"FLUX_URI": uri}).stdout

        shape = ["-N1", "--requires=rank:0", f"-n{probe.tasks}", f"-c{probe.cores}", "-g1", "-ogpu-affinity=per-task"]
        job = flux("submit", *shape, "env").strip()
        envs: list[dict[str, str]] = [{} for _ in range(probe.tasks)]
        for task, name, value in _TASKS_VARIABLE.findall(flux("job", "attach", "--label-io", job)):
            envs[int(task)][name] = value
        held = ResourceSet.from_dict(json.loads(flux("job", "info", job, "R"))).holding(0)
        return list(map(Task, probe.deal(held.cores), envs))
