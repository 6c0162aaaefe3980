"""Arrange a step's GPUs on a node so that each task has those next to its CPUs.

A task's GPUs have fixed *positions* in the arrangement. With k GPUs for each task, those of local rank r start at
r * k, as in the masks of Flux's shell plugin (mask_order.lua). For example, if tasks 0 and 2 are next to GPUs 0 and 1,
and tasks 1 and 3 next to GPUs 2 and 3, the arrangement is 0,2,1,3.

The TaskProlog runs this before every task of a parallel step, so it imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    CpuMask = int  # a set of CPUs, with bit N for the operating system's CPU N
    Rings = Sequence[CpuMask]  # ever wider sets of CPUs around one GPU; the first has its local CPUs


class Arrangement:
    """The GPUs in their new `order`, and each task's own in `gpus_of_tasks`. A GPU is its index in the old order."""

    def __init__(self, order: list[int], positions_of_tasks: Sequence[range]) -> None:
        self.order = order
        self.gpus_of_tasks = [[order[position] for position in positions] for positions in positions_of_tasks]


def arrange(
    gpus: Sequence[Rings], task_cpus: Sequence[CpuMask], gpus_per_task: int, may_reorder: bool = True
) -> Arrangement:
    """Return the GPUs in their best order, or without `may_reorder` in the one that they have.

    With more tasks than GPUs, some programs give neighbouring ranks one GPU, and others take the rank modulo the number
    of GPUs. No order serves both, so this serves the rule that brings the tasks nearer, which depends on `srun -m`.
    """
    ranks = range(len(task_cpus))
    if len(ranks) <= len(gpus):
        side_by_side = [range(rank * gpus_per_task, (rank + 1) * gpus_per_task) for rank in ranks]
        candidates = [side_by_side]
    else:
        by_neighbours = [_only(rank * len(gpus) // len(ranks)) for rank in ranks]
        by_modulo = [_only(rank % len(gpus)) for rank in ranks]
        candidates = [by_neighbours, by_modulo]

    arrangements = []
    for positions_of_tasks in candidates:
        order = _nearest_order(gpus, task_cpus, positions_of_tasks) if may_reorder else list(range(len(gpus)))
        arrangements.append(Arrangement(order, positions_of_tasks))
    return min(arrangements, key=lambda arrangement: _total_distance(gpus, task_cpus, arrangement.gpus_of_tasks))


def _only(position: int) -> range:
    return range(position, position + 1)


def _nearest_order(gpus: Sequence[Rings], task_cpus: Sequence[CpuMask], positions: Sequence[range]) -> list[int]:
    """Return the order that puts near GPUs at each task's `positions`. GPUs that no task takes come last."""
    cpus_at: dict[int, CpuMask] = {}
    # Every task's first position comes before any second one, so that none takes two near GPUs while another has none.
    for turn in zip(*positions):
        for position, cpus in zip(turn, task_cpus):
            cpus_at[position] = cpus_at.get(position, 0) | cpus
    gpu_at = _Matching(gpus, cpus_at).gpu_by_position()

    order = []
    for own in dict.fromkeys(positions):
        # A task's nearest GPU comes first, for a program that uses only one of its own.
        by_distance = sorted((_distance(gpus[gpu_at[at]], cpus_at[at]), gpu_at[at]) for at in own)
        order += [gpu for _, gpu in by_distance]
    return order + [gpu for gpu in range(len(gpus)) if gpu not in order]


class _Matching:
    """Give each position a GPU of its own, and as many as possible a local one.

    This is a bipartite matching by augmenting paths, as in Flux's distribute.lua. Positions first take local GPUs, then
    those one ring further out, and so on. One that finds its GPUs taken may move another to a GPU that is as near.
    """

    def __init__(self, gpus: Sequence[Rings], cpus_at: Mapping[int, CpuMask]) -> None:
        self._distances = {position: [_distance(gpu, cpus) for gpu in gpus] for position, cpus in cpus_at.items()}
        self._preferences = {position: _preferences(gpus, position, cpus) for position, cpus in cpus_at.items()}
        self._position_of: dict[int, int] = {}  # by GPU

    def gpu_by_position(self) -> dict[int, int]:
        """Make the matching, and return it."""
        waiting = list(self._distances)
        limit = 0
        while waiting:
            waiting = [position for position in waiting if not self._place(position, limit, set())]
            limit += 1
        return {position: gpu for gpu, position in self._position_of.items()}

    def _place(self, position: int, limit: int, tried: set[int]) -> bool:
        """Give a position a GPU at a distance up to `limit`, and tell if that worked. `tried` are taken for good."""
        near = [gpu for gpu in self._preferences[position] if self._distances[position][gpu] <= limit]
        for gpu in near:
            if gpu not in self._position_of:
                self._position_of[gpu] = position
                return True
        for gpu in near:
            if gpu not in tried:
                tried.add(gpu)
                occupant = self._position_of[gpu]
                if self._place(occupant, self._distances[occupant][gpu], tried):
                    self._position_of[gpu] = position
                    return True
        return False


def _preferences(gpus: Sequence[Rings], position: int, cpus: CpuMask) -> list[int]:
    """Return the GPUs, first those that are local to most of these CPUs, and among equals the one in place already."""
    local_cpus = [bin(rings[0] & cpus).count("1") for rings in gpus]
    return sorted(range(len(gpus)), key=lambda gpu: (-local_cpus[gpu], gpu != position))


def _distance(rings: Rings, cpus: CpuMask) -> int:
    """Return the number of the first ring that has one of these CPUs: 0 for a local GPU."""
    return next((number for number, ring in enumerate(rings) if ring & cpus), len(rings))


def _total_distance(gpus: Sequence[Rings], task_cpus: Sequence[CpuMask], own_gpus: Sequence[Sequence[int]]) -> int:
    return sum(_distance(gpus[gpu], cpus) for cpus, own in zip(task_cpus, own_gpus) for gpu in own)
