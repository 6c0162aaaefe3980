"""Nest real Flux instances. Siblings run at the same time, and each instance is asked what it sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from rverify.base.errors import InputError
from rverify.binding import intel, nvidia, runtimes
from rverify.harness.flux_instance import FluxInstance
from rverify.harness.observed import Observed, on_nodes
from rverify.harness.scenario import Scenario, Wanted
from rverify.plugins.fluxcore.client.service import Bridge
from rverify.plugins.fluxcore.install.start import exists_here
from rverify.rspec.resource_set import ResourceSet
from rverify.topology.model import Topology
from rverify.topology.reader import load_topology, parse_topology

_VARIABLES = [*runtimes.MASK_VARIABLES, nvidia.ORDER, intel.HIERARCHY]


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
            return Descent(instance).run(scenario.allocations, instance.uri)


class Descent:
    """Runs allocations under an instance that is already up."""

    def __init__(self, instance: FluxInstance) -> None:
        self._instance = instance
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
        return Observed(wanted, nodes, self.run(wanted.allocations, job["uri"]))
