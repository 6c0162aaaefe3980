"""A throw-away Slurm that binds tasks to the CPUs of a dump, to see which GPU and NIC each task gets.

slurmd takes the dump for its node, through HWLOC_XMLFILE, and binds tasks as it would there. This machine lacks those
CPUs, so a preloaded library records each binding in place of making it. That needs a C compiler.

A task takes the device with the number of its local rank, modulo the number that it sees, as MPI programs do.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rverify.binding import fabrics
from rverify.binding.masks import read_masks
from rverify.harness.slurm_cluster import SlurmCluster
from rverify.plugins.slurm.conf.gres_lines import VENDOR_FLAGS
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.topology.reader import load_topology

# It keeps the CPUs of each process in the file RECORDED_CPUS/PID, and gives them back when slurmstepd asks.
_RECORD_BINDING = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int open_record(int pid, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", RECORDED_CPUS, pid ? pid : getpid());
    return open(path, flags, 0644);
}

int sched_setaffinity(int pid, size_t size, const void *mask) {
    int file = open_record(pid, O_WRONLY | O_CREAT | O_TRUNC);
    return write(file, mask, size) < 0 || close(file) ? -1 : 0;
}

int sched_getaffinity(int pid, size_t size, void *mask) {
    int file = open_record(pid, O_RDONLY);
    memset(mask, file < 0 ? 0xff : 0, size);
    return file >= 0 && (read(file, mask, size) < 0 || close(file)) ? -1 : 0;
}
"""
# Each task saves its environment, and the GPUs whose files its cgroup lets it open, in a file of its own.
_TASK = """
out=$0/$SLURM_LOCALID
env > $out
for file in dev/nvidia*; do cat $file 2>&1 | grep -q permitted || echo OPENS=${file#dev/nvidia}; done >> $out
"""
# What `gres-conf` advises, so that Slurm before 23.11 binds neighbouring tasks to one socket.
BLOCK_DISTRIBUTION = {"SelectTypeParameters": "CR_Core,CR_CORE_DEFAULT_DIST_BLOCK"}


class Task(NamedTuple):
    """What one task of a step found."""

    env: dict[str, str]
    cores: IdSet  # those that slurmstepd bound it to
    openable: IdSet  # the GPUs that its cgroup allows
    visible: Sequence[int]  # the GPUs that its runtime would offer, in that order

    @property
    def gpu(self) -> int:
        """The GPU that it picks by its local rank."""
        return self.visible[int(self.env["SLURM_LOCALID"]) % len(self.visible)]


class BindingCluster:
    """A running cluster of one node, whose slurmd binds tasks to the CPUs of a dump. `binding_cluster` makes it."""

    def __init__(self, cluster: SlurmCluster, node: Topology, records: Path) -> None:
        self.cluster = cluster
        self.node = node
        self._records = records

    def task_options(self, tasks: int) -> list[str]:
        """Return srun's options for this many tasks, of which each has as many cores as the node has for one GPU."""
        cores = len(self.node.cores) // len(self.node.gpus)
        return [f"-n{tasks}", f"-c{cores * len(self.node.cores[0].pus)}"]

    def run_step(self, *options: str, env: Mapping[str, str] | None = None) -> list[Task]:
        """Run `srun` with these options, and return its tasks by local rank."""
        with tempfile.TemporaryDirectory(dir=self.cluster.folder) as folder:
            self.cluster.run("srun", *options, "sh", "-c", _TASK, folder, env=env)
            files = sorted(Path(folder).iterdir(), key=lambda file: int(file.name))
            return [self._task(file.read_text().splitlines()) for file in files]

    def near_gpu(self, tasks: Sequence[Task]) -> int:
        """Count the tasks whose GPU is next to one of their cores. Tasks that take the same GPU count once."""
        return len({task.gpu for task in tasks if self.node.gpu(task.gpu).cores & task.cores})

    def near_nic(self, tasks: Sequence[Task]) -> int:
        """Count the tasks whose environment names NICs, and only those of the GPUs that are next to their cores."""
        count = 0
        for task in tasks:
            near_names = {name for gpu in self.node.gpus if gpu.cores & task.cores for name in gpu.nics}
            near = {fabrics.nic_entry(self.node.nic(name)) for name in near_names}
            values = (task.env.get(rule.variable, "").removeprefix(rule.prefix) for rule in fabrics.RULES)
            named = {entry for value in values if value for entry in value.split(",")}
            if named and named <= near:
                count += 1
        return count

    def _task(self, lines: Sequence[str]) -> Task:
        env = dict(line.split("=", 1) for line in lines if "=" in line)
        openable = IdSet(int(line.removeprefix("OPENS=")) for line in lines if line.startswith("OPENS="))
        record = self._records / env["SLURM_TASK_PID"]
        mask = int.from_bytes(record.read_bytes(), "little") if record.exists() else 0
        cores = self.node.cores_of(IdSet(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1))
        accessible = None if openable == self.node.gpu_ids else openable
        return Task(env, cores, openable, read_masks(self.node, env, accessible).in_runtime_order)


@contextmanager
def binding_cluster(dump: Path, *, constrain_devices: bool, **options: Any) -> Iterator[BindingCluster]:
    """Start a `SlurmCluster` of one node that has task/affinity. `options` are that class's."""
    plugins = "task/cgroup,task/affinity" if constrain_devices else "task/affinity"
    settings = {"TaskPlugin": plugins, **options.pop("settings", {})}
    cluster = SlurmCluster(dump, nodes=1, constrain_devices=constrain_devices, settings=settings, **options)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        library = Path(folder, "record_binding.so")
        compile_ = ["cc", "-shared", "-fPIC", f'-DRECORDED_CPUS="{folder}"', "-xc", "-o", str(library), "-"]
        subprocess.run(compile_, input=_RECORD_BINDING.encode(), check=True)
        with _exported(HWLOC_XMLFILE=str(dump), LD_PRELOAD=str(library)):  # the daemons inherit them
            stack.enter_context(cluster)
        del cluster.env["LD_PRELOAD"]
        yield BindingCluster(cluster, load_topology(dump), Path(folder))


@contextmanager
def _exported(**variables: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def without_rverify(node: Topology) -> dict[str, Any]:
    """Return the options for a cluster as a careful admin sets it up: the GPUs in the driver's order, with Cores=."""
    lines = []
    for gpu in node.gpus:
        socket = IdSet(core.id for core in node.cores if core.package == gpu.package)
        flag = VENDOR_FLAGS[gpu.vendor]
        lines.append(f"Name=gpu File={{dev}}/nvidia{gpu.id} Cores={socket or node.core_ids} Flags={flag}\n")
    return {"gres": "".join(lines), "node": {"Gres": f"gpu:{len(node.gpus)}"}}
