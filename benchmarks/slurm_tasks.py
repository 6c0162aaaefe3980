"""Count the tasks that are next to their GPU and their NIC under real Slurm daemons, with and without rverify.

Every step is real, on a simulated node: see rverify/harness/slurm_binding.py. RVERIFY_SLURM_PREFIX chooses the release.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.measure import REAL, Row, print_table
from rverify import SlurmCluster, load_topology
from rverify.harness.slurm_binding import BLOCK_DISTRIBUTION, binding_cluster, without_rverify

_MACHINES = (
    "tioga-mi250x-v2",
    "lassen-v100-v2",
    "corona-mi50-rsmi-opencl-v2",
    "ipa20-h100-v2",
    "tuolumne-mi300a-spx-v2",
)
_SETUPS = ("Slurm alone", "rverify", "rverify, and its advice")
_SHAPES = {"The whole node": 1, "Half of the node": 2}  # what the node is divided by


class Count(NamedTuple):
    """The tasks of one step that are next to their GPU and to their NIC."""

    machine: str
    constrain_devices: bool
    setup: str
    shape: str
    per_task: bool  # it had --gpus-per-task=1; otherwise all of its tasks saw all of its GPUs
    tasks: int
    near_gpu: int
    near_nic: int


def run() -> None:
    """Print the tasks that are next to their GPU on each machine, and then their share for each kind of step."""
    dumps = [REAL / f"{machine}.xml" for machine in _MACHINES]
    if missing := SlurmCluster.missing(constrain_devices=True) or (not all(map(Path.exists, dumps)) and "no dumps"):
        print(f"not run: {missing}")
        return
    counts = [count for dump in dumps for constrained in (True, False) for count in _measure(dump, constrained)]
    print("The whole node. Each cell has the tasks with --gpus-per-task=1, and then those that pick by local rank.\n")
    print_table(("Machine", "Tasks", "ConstrainDevices", *_SETUPS), _machine_rows(counts))
    print("\nThe mean over the machines. Each cell has the share next to their GPU, and then next to their NIC.\n")
    print_table(("Job", "GPUs", "ConstrainDevices", *_SETUPS), _share_rows(counts))


def _measure(dump: Path, constrain_devices: bool) -> Iterator[Count]:
    """Run every kind of step on one machine, in a new cluster for each setup."""
    node = load_topology(dump)
    options_of_setups = [without_rverify(node), {"hooks": True}, {"hooks": True, "settings": BLOCK_DISTRIBUTION}]
    for setup, options in zip(_SETUPS, options_of_setups):
        with binding_cluster(dump, constrain_devices=constrain_devices, **options) as bound:
            for shape, divisor in _SHAPES.items():
                count = len(node.gpus) // divisor
                for per_task in (True, False):
                    gpus = "--gpus-per-task=1" if per_task else f"--gpus-per-node={count}"
                    tasks = bound.run_step(*bound.task_options(count), gpus)
                    near = (bound.near_gpu(tasks), bound.near_nic(tasks))
                    yield Count(dump.stem, constrain_devices, setup, shape, per_task, count, *near)


def _matching(counts: Sequence[Count], **values: object) -> list[Count]:
    return [count for count in counts if all(getattr(count, name) == value for name, value in values.items())]


def _machine_rows(counts: Sequence[Count]) -> Iterator[Row]:
    for machine, constrained in product(_MACHINES, (True, False)):
        steps = _matching(counts, machine=machine, constrain_devices=constrained, shape="The whole node")
        cells = [", ".join(str(step.near_gpu) for step in _matching(steps, setup=setup)) for setup in _SETUPS]
        yield (machine, steps[0].tasks, "yes" if constrained else "no", *cells)


def _share_rows(counts: Sequence[Count]) -> Iterator[Row]:
    for shape, per_task, constrained in product(_SHAPES, (True, False), (True, False)):
        cells = []
        for setup in _SETUPS:
            steps = _matching(counts, shape=shape, per_task=per_task, constrain_devices=constrained, setup=setup)
            near_gpu = mean(step.near_gpu / step.tasks for step in steps)
            near_nic = mean(step.near_nic / step.tasks for step in steps)
            cells.append(f"{near_gpu:.0%}, {near_nic:.0%}")
        yield (shape, "--gpus-per-task=1" if per_task else "by local rank", "yes" if constrained else "no", *cells)
