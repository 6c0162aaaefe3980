"""Predict how many of a job's tasks Slurm puts next to their GPU.

The job takes a whole node, with one task and an equal number of cores for each GPU. By default Slurm spreads the tasks
over the sockets in turn (cyclic), and it deals the GPUs in the order of the lines. With two GPUs on each socket:

    task               0  1  2  3
    its socket         0  1  0  1     0  0  1  1 under block distribution
    its GPU's socket   0  0  1  1

From 23.11 a task first takes a GPU whose Cores= has one of its cores.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout
from rverify.rspec.idset import IdSet

BLOCK_BY_DEFAULT = "CR_CORE_DEFAULT_DIST_BLOCK"  # in SelectTypeParameters
BLOCK_ADVICE = (
    f"Use srun -m block:block, or add {BLOCK_BY_DEFAULT} to SelectTypeParameters, which moves every job's tasks"
)


class DealtGpu(NamedTuple):
    """A GPU's place on the node, in Slurm's core indexes."""

    local_cores: IdSet
    preferred_by: IdSet  # a task with one of these cores takes it before an earlier line


def tasks_next_to_gpu(gpus: Sequence[DealtGpu], layout: CpuLayout, *, is_block: bool) -> int:
    """Return the number of tasks that have a core next to their GPU. `gpus` are in the order of the lines."""
    return _count(tuple(gpus), layout, is_block)


@lru_cache(maxsize=256)  # a cluster may have thousands of NodeName lines for a few kinds of node
def _count(gpus: tuple[DealtGpu, ...], layout: CpuLayout, is_block: bool) -> int:
    free = list(gpus)
    count = 0
    for cores in _cores_of_tasks(len(gpus), layout, is_block):
        gpu = next((gpu for gpu in free if gpu.preferred_by & cores), free[0])
        free.remove(gpu)
        if gpu.local_cores & cores:
            count += 1
    return count


def _cores_of_tasks(task_count: int, layout: CpuLayout, is_block: bool) -> list[IdSet]:
    """Return each task's cores. There are no tasks if the node has fewer cores than GPUs."""
    size = layout.cores // task_count
    if not size:
        return []
    first_cores_by_socket: dict[int, list[int]] = {}
    for first in range(0, size * task_count, size):
        first_cores_by_socket.setdefault(first // layout.cores_per_socket, []).append(first)
    places = [(turn, first) for firsts in first_cores_by_socket.values() for turn, first in enumerate(firsts)]
    if not is_block:
        places.sort()  # each socket's first task, then each socket's second, and so on
    return [IdSet.from_spans([(first, first + size - 1)]) for _, first in places]
