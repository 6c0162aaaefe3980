"""Find a configuration under which the tasks of a job get GPUs that are far from their cores.

Such a node works, so these are warnings. A node whose hardware allows no better gets none.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout, Sockets
from rverify.plugins.slurm.slurmd.dealing import BLOCK_ADVICE, BLOCK_BY_DEFAULT, DealtGpu, tasks_next_to_gpu
from rverify.plugins.slurm.slurmd.local_cores import local_cores
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.faults import WARNING, Fault

_INSTALL = "rverify slurm install"


def locality_faults(config: NodeConfig, release: Release | None) -> Iterator[Fault]:
    """Yield the faults that leave tasks far from their GPUs under this release of Slurm."""
    cores = local_cores(config)
    if not all(cores) or len(set(cores)) < 2:
        return
    conf = config.conf
    binds_tasks = conf.has("taskplugin", "affinity")
    node = _Node(config, cores, release)
    if conf.runs_our_task_prolog and not binds_tasks:
        text = "tasks are not bound to cores, so the TaskProlog cannot give each the GPU next to it."
        yield _far(config, f"{text} Add task/affinity to TaskPlugin, which binds every job's tasks.")
    elif conf.denies_other_gpus or not conf.runs_our_task_prolog:  # else the TaskProlog deals the GPUs again
        yield from _dealing_faults(config, node, binds_tasks)
    if binds_tasks and not conf.runs_our_task_prolog:
        yield from _local_rank_faults(config, node)


class _Node:
    """A node's GPUs, for counting the tasks that are next to theirs. An order is a list of Slurm's indexes."""

    def __init__(self, config: NodeConfig, cores: Sequence[IdSet], release: Release | None) -> None:
        self._local_cores = cores
        self._layout = _layout(config)
        self._preferred_by = [IdSet()] * len(cores)
        if releases.or_assumed(release) >= releases.NEAREST_GPU_FOR_EACH_TASK:
            # AutoDetect takes Cores= from the driver.
            self._preferred_by = list(cores) if config.autodetect else [gpu.cores or IdSet() for gpu in config.gpus]
        self.is_block = config.conf.has("selecttypeparameters", BLOCK_BY_DEFAULT)
        self.line_order = list(range(len(cores)))
        self.driver_order = sorted(self.line_order, key=config.ids.__getitem__)
        self.core_order = sorted(self.line_order, key=lambda index: cores[index].first)
        # Slurm keeps the lines of one type together.
        types = list(dict.fromkeys(config.gpus[index].type for index in self.core_order))
        self.best_line_order = sorted(self.core_order, key=lambda index: types.index(config.gpus[index].type))

    def near_when_dealt(self, order: Sequence[int], *, is_block: bool) -> int:
        """Count the tasks next to their GPU under --gpus-per-task, if the lines were in this order."""
        gpus = [DealtGpu(self._local_cores[index], self._preferred_by[index]) for index in order]
        return tasks_next_to_gpu(gpus, self._layout, is_block=is_block)

    def near_by_local_rank(self, order: Sequence[int], *, is_block: bool) -> int:
        """Count the tasks next to their GPU, if each takes the one at its local rank in this order."""
        gpus = [DealtGpu(self._local_cores[index], IdSet()) for index in order]
        return tasks_next_to_gpu(gpus, self._layout, is_block=is_block)


def _dealing_faults(config: NodeConfig, node: _Node, binds_tasks: bool) -> Iterator[Fault]:
    """Find a node on which another order of the lines, or block distribution, would serve --gpus-per-task better."""
    is_block = node.is_block or not binds_tasks  # a distribution means nothing to tasks that are not bound
    now = node.near_when_dealt(node.line_order, is_block=is_block)
    reordered = node.near_when_dealt(node.best_line_order, is_block=is_block)
    with_block = node.near_when_dealt(node.line_order, is_block=True)
    with_both = node.near_when_dealt(node.best_line_order, is_block=True)
    best = max(reordered, with_both)
    if now >= best:
        return
    text = f"with --gpus-per-task=1, {now} of {len(config.gpus)} tasks are next to their GPU, where {best} could be."
    if with_block < best:
        ids = ", ".join(str(config.ids[index]) for index in node.best_line_order)
        text += f" Slurm deals the GPUs in its own order, and that of their cores is {ids}. {_order_advice(config)}."
    if reordered < best:
        text += f" Tasks take the sockets in turn. {BLOCK_ADVICE}."
    if not binds_tasks:
        text += " Tasks also need task/affinity in TaskPlugin."
    yield _far(config, text)


def _order_advice(config: NodeConfig) -> str:
    if not config.conf.denies_other_gpus:
        return f"Run `{_INSTALL}`, or set ConstrainDevices=yes with task/cgroup and run `rverify slurm gres-conf`"
    if config.autodetect:
        return "AutoDetect keeps the driver's; `rverify slurm gres-conf --no-autodetect` lists them by their cores"
    return "`rverify slurm gres-conf` lists them so, unless the policy prefers another order"


def _local_rank_faults(config: NodeConfig, node: _Node) -> Iterator[Fault]:
    """Find a node on which tasks that see all GPUs are far from the one at their local rank."""
    if config.topology and "intel" in config.topology.vendors:
        return  # Level Zero ignores the order of a mask, so the TaskProlog cannot help
    now = node.near_by_local_rank(node.driver_order, is_block=node.is_block)
    best = node.near_by_local_rank(node.core_order, is_block=True)
    if now < best:
        text = f"where tasks see all GPUs and pick by local rank, {now} of {len(config.gpus)} are next to theirs."
        fix = f"Install the TaskProlog, which makes that {best}: {_INSTALL}"
        yield Fault("task-prolog-missing", WARNING, IdSet(config.ids), f"{text} {fix}")


def _layout(config: NodeConfig) -> CpuLayout:
    """Return the node's sockets and cores: those of the hardware, or without it those of the NodeName line."""
    hardware = Sockets(config.topology, config.socket_unit).layout() if config.topology else None
    return hardware or CpuLayout(config.node.sockets, config.node.cores_per_socket, config.node.threads)


def _far(config: NodeConfig, text: str) -> Fault:
    return Fault("tasks-far-from-gpus", WARNING, IdSet(config.ids), text)
