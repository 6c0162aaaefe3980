"""Nest under a real Slurm: the first level is jobs, and below it are steps, or Flux instances."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from rverify.base.errors import InputError
from rverify.harness.flux_backend import Descent
from rverify.harness.flux_instance import FluxInstance
from rverify.harness.observed import Observed, OnNode, on_nodes
from rverify.harness.scenario import Scenario, Wanted
from rverify.harness.slurm_cluster import SlurmCluster
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, ResourceSet
from rverify.topology.reader import load_topology
from rverify.verify.saved_env import load_environment

INNER = ("auto", "steps", "flux")


class SlurmBackend:
    """`inner`: with auto, steps are used where they will do, which is for two levels of whole GPUs."""

    shrink_seconds = 15.0

    def __init__(self, path: Path, inner: str = "auto") -> None:
        self.node, self._path, self._inner = load_topology(path), path, inner
        if len({gpu.vendor for gpu in self.node.gpus}) > 1 or not self.node.gpus:
            raise InputError("the Slurm backend needs GPUs of one vendor: Slurm numbers all vendors in one mask")

    def run(self, scenario: Scenario) -> list[Observed]:
        steps_do = all(depth == 1 or (depth == 2 and not wanted.sessions) for depth, wanted in scenario.walk())
        if self._inner == "steps" and not steps_do:
            raise InputError("Slurm steps cannot nest further or share a GPU; use --slurm-inner flux")
        if any(wanted.sessions and wanted.gpus > 1 for wanted in scenario.allocations):
            raise InputError("Slurm puts a job's shards on one GPU, so at the first level `sessions` needs `gpus: 1`")
        with contextlib.ExitStack() as running:
            cluster = running.enter_context(
                SlurmCluster(self._path, policy=scenario.policy, nodes=scenario.nodes, hooks=True)
            )
            use_steps = steps_do and self._inner != "flux"
            return [self._job(wanted, scenario, cluster, running, use_steps) for wanted in scenario.allocations]

    def _job(
        self, wanted: Wanted, scenario: Scenario, cluster: SlurmCluster, running: contextlib.ExitStack, use_steps: bool
    ) -> Observed:
        done = cluster.run("salloc", "--no-shell", "--immediate=20", *self._options(wanted), check=False)
        granted = re.search(r"Granted job allocation ([0-9]+)", done.stderr)
        if done.returncode or not granted:
            return Observed(wanted, [], error=done.stderr.strip()[-500:])
        to_r = ("env", "--chdir=/", sys.executable, "-m", "rverify", "slurm", "to-r", granted[1])
        r = ResourceSet.from_dict(json.loads(cluster.out(*to_r)))
        srun = ["srun", f"--jobid={granted[1]}"]
        if use_steps:
            envs = self._environments(cluster, [*srun, "--overlap", *self._options(wanted)], wanted, running)
            nodes = on_nodes(r, [envs[host] for host in r.hosts], [None] * wanted.nodes)
            children = [self._step(child, r, cluster, srun, running) for child in wanted.allocations]
        else:
            policy = scenario._replace(max_sessions=wanted.sessions or scenario.max_sessions).policy
            launcher = cluster.command(*srun, "--mpi=pmi2", "--unbuffered", *self._options(wanted))
            slurm_env = {name: cluster.env[name] for name in ("SLURM_CONF", "PATH")}
            instance = running.enter_context(FluxInstance(self._path, policy=policy, launcher=launcher, env=slurm_env))
            descent = Descent(instance)
            nodes, children = on_nodes(r, *descent.look(instance.uri)), descent.run(wanted.allocations, instance.uri)
        for node, host in zip(nodes, r.hosts):
            node.rank = cluster.hosts.index(host)
        return Observed(wanted, nodes, children)

    def _step(
        self, wanted: Wanted, job: ResourceSet, cluster: SlurmCluster, srun: list[str], running: contextlib.ExitStack
    ) -> Observed:
        envs = self._environments(cluster, [*srun, "--exact", *self._options(wanted)], wanted, running)
        # Slurm does not tell a step's cores.
        held = {host: Holding(IdSet(), IdSet.coerce(env.get("SLURM_STEP_GPUS", ""))) for host, env in envs.items()}
        return Observed(
            wanted, [OnNode(job.hosts.index(host), held[host], None, env, None) for host, env in envs.items()]
        )

    def _environments(
        self, cluster: SlurmCluster, srun: list[str], wanted: Wanted, running: contextlib.ExitStack
    ) -> dict[str, Mapping[str, str]]:
        """Start a step that lasts until the scenario ends, and return its environment on each node."""
        folder = cluster.folder / f"step{len(list(cluster.folder.glob('step*')))}"
        folder.mkdir()
        script = 'env -0 > "$SLURMD_NODENAME.tmp" && mv "$SLURMD_NODENAME.tmp" "$SLURMD_NODENAME.env" && exec cat'
        with open(cluster.folder / "log", "a") as log:
            command = cluster.command(*srun, "sh", "-c", script)
            running.enter_context(
                subprocess.Popen(command, env=cluster.env, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log)
            )
        cluster.wait_until(lambda: len(list(folder.glob("*.env"))) == wanted.nodes, "a step to start")
        return {path.stem: load_environment(path) for path in sorted(folder.glob("*.env"))}

    def _options(self, wanted: Wanted) -> list[str]:
        gres = f"shard:{wanted.sessions}" if wanted.sessions else f"gpu:{wanted.gpus}" if wanted.gpus else "none"
        cpus = wanted.cores * len(self.node.cores[0].pus)
        return [f"--nodes={wanted.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cpus}", f"--gres={gres}"]
