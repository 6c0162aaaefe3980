"""Give the tasks of a step the GPUs next to the CPUs that Slurm has bound them to. The TaskProlog imports this.

Every task runs its own TaskProlog, and they cannot talk to each other. They still agree, because each works out the
answer for all of them from facts that are the same for all: slurmstepd puts the CPUs of every task on the node in each
task's environment. No decision here may rest on anything else, or two tasks could meet on one GPU.

This runs before every task of a parallel step, so it imports only what the TaskProlog has loaded already.
"""

from __future__ import annotations

import json
import re

from rverify.plugins.slurm.hooks.task_order import arrange

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from rverify.plugins.slurm.hooks.table_format import Gpu, NodeRules
    from rverify.plugins.slurm.hooks.task_order import CpuMask

_KEEP_VARIABLE = "RVERIFY_KEEP_GPU_ORDER"  # a user sets it to keep the GPUs as Slurm has dealt them


def bound_step(env: Mapping[str, str]) -> BoundStep | None:
    """Return the step of the task with this environment. Return None unless it has whole GPUs and bound tasks."""
    has_whole_gpus = "SLURM_GPUS_ON_NODE" in env and "SLURM_SHARDS_ON_NODE" not in env
    if not has_whole_gpus or env.get(_KEEP_VARIABLE, "") not in ("", "0"):
        return None
    try:
        task_cpus = _cpus_of_tasks(env)
        return BoundStep(env, task_cpus) if len(set(task_cpus)) > 1 else None
    except (KeyError, ValueError):
        return None


class BoundStep:
    """A step's tasks on this node, as one of them sees them. `task_cpus` has the CPUs of each, by local rank."""

    def __init__(self, env: Mapping[str, str], task_cpus: list[CpuMask]) -> None:
        self._env = env
        self._task_cpus = task_cpus
        self._rank = int(env["SLURM_LOCALID"])
        self._gpu_count = int(env["SLURM_GPUS_ON_NODE"])  # the step's, also where a task sees fewer
        self._binding = _gpu_binding(env)

    def choose_gpus(self, rules: NodeRules, openable: Mapping[str, Gpu], jobs_file: str | None) -> dict[str, str]:
        """Return the variables that take the place of Slurm's for this task, or {} to keep Slurm's.

        With --gpus-per-task, they give the task the nearest of its step's GPUs.

        Args:
            rules: those of the node's table.
            openable: the GPUs that this task can open, by Slurm's number. The variables are in those numbers too.
            jobs_file: the Prolog's record of each job's GPUs, or None if a cgroup confines this task.
        """
        step_gpus = self._step_gpus(openable, jobs_file)
        if not _are_alike(step_gpus.values()):
            return {}
        masks = [vendor["mask"] for vendor in rules["vendors"]]
        if per_task := re.fullmatch("per_task:([1-9][0-9]*)", self._binding):
            # Unless Flags= names a vendor, Slurm sets the masks of them all.
            return self._deal_again(step_gpus, int(per_task[1]), [*masks, *rules["stale"]])
        has_mask = any(name in self._env for name in (*masks, *rules["stale"]))
        if self._binding == "none" and len(masks) == 1 and not has_mask:
            # Under --gpu-bind=none, Slurm 22.05 sets no mask, so there would be none to put in order.
            return {masks[0]: ",".join(step_gpus)}
        return {}

    def order_mask(
        self, rules: NodeRules, selected: list[Gpu], env: Mapping[str, str]
    ) -> tuple[dict[str, str], list[Gpu]]:
        """Order a mask that all tasks share, so that each finds the nearest GPUs by its local rank.

        `selected` are the GPUs that the masks in `env` select, in their order. Return the new mask, if there is one,
        and this task's own GPUs.
        """
        if self._binding != "none" or len(selected) != self._gpu_count or not selected:
            return {}, selected
        vendor = next(vendor for vendor in rules["vendors"] if vendor["vendor"] == selected[0]["vendor"])
        entries = env.get(vendor["mask"], "").split(",")
        if len(entries) != len(selected) or not all(gpu.get("kind") for gpu in selected):
            return {}, selected  # they are of several vendors, or must keep their places

        # A program may count on finding a certain model at a certain number.
        may_reorder = _are_alike(selected) and not vendor["ignores_mask_order"]
        gpus_per_task = max(len(selected) // len(self._task_cpus), 1)
        arrangement = arrange(_cpu_rings(selected), self._task_cpus, gpus_per_task, may_reorder)
        mask = ",".join(entries[gpu] for gpu in arrangement.order)
        return {vendor["mask"]: mask}, [selected[gpu] for gpu in arrangement.gpus_of_tasks[self._rank]]

    def _deal_again(self, step_gpus: Mapping[str, Gpu], gpus_per_task: int, masks: list[str]) -> dict[str, str]:
        """Return this task's nearest GPUs, as the value of each of `masks` that Slurm has set."""
        slurms_mask = self._env.get("SLURM_STEP_GPUS", "")  # Slurm narrows it to the task's own
        dealt = slurms_mask.split(",")
        is_as_expected = len(dealt) == gpus_per_task and set(dealt) <= set(step_gpus)
        if not is_as_expected or len(step_gpus) < gpus_per_task * len(self._task_cpus):
            return {}
        numbers = list(step_gpus)
        arrangement = arrange(_cpu_rings(step_gpus.values()), self._task_cpus, gpus_per_task)
        mask = ",".join(numbers[gpu] for gpu in arrangement.gpus_of_tasks[self._rank])
        return {name: mask for name in ("SLURM_STEP_GPUS", *masks) if self._env.get(name) == slurms_mask}

    def _step_gpus(self, openable: Mapping[str, Gpu], jobs_file: str | None) -> Mapping[str, Gpu]:
        """Return the step's GPUs if this task can open them all and can tell which they are, and else {}.

        Slurm gives only their number. They are known if that is the number of the task's cgroup, node or job.
        """
        gpus = openable
        if len(gpus) != self._gpu_count and jobs_file:
            try:
                with open(jobs_file, encoding="utf-8") as file:
                    jobs_by_gpu = json.load(file)["jobs_by_gpu"]  # see given_gpus.py
                job = self._env["SLURM_JOB_ID"]
                gpus = {number: gpu for number, gpu in openable.items() if job in jobs_by_gpu.get(number, ())}
            except (OSError, ValueError, KeyError):
                return {}
        return gpus if len(gpus) == self._gpu_count else {}


def _cpus_of_tasks(env: Mapping[str, str]) -> list[CpuMask]:
    """Return the CPUs of each of the step's tasks on this node, by local rank, or [] if Slurm does not list them."""
    bind_type = env["SLURM_CPU_BIND_TYPE"]
    entries = env["SLURM_CPU_BIND_LIST"].split(",")
    # slurmd turns its own choice, and --cpu-bind=cores and the like, into mask_cpu.
    if bind_type.endswith("mask_cpu:"):
        masks = [int(entry, 16) for entry in entries]
    elif bind_type.endswith("map_cpu:"):
        masks = [1 << int(entry, 16 if entry.startswith("0x") else 10) for entry in entries]
    else:
        return []
    task_count = len(env["SLURM_GTIDS"].split(","))
    return [masks[rank % len(masks)] for rank in range(task_count)]  # Slurm repeats a list that is too short


def _gpu_binding(env: Mapping[str, str]) -> str:
    """Return the step's --gpu-bind, or the one that its other options imply, such as `per_task:1`."""
    found = re.search(r"(?:^|[+;])(?:gres/)?gpu:([^+;]*)", env.get("SLURMD_TRES_BIND", ""))
    binding = found[1] if found else "none"
    is_one_task_per_gpu = "1" in (env.get("SLURM_NTASKS_PER_GPU"), env.get("SLURM_NTASKS_PER_TRES"))
    return "per_task:1" if binding == "single:1" and is_one_task_per_gpu else binding


def _are_alike(gpus: Iterable[Gpu]) -> bool:
    kinds = {gpu.get("kind") for gpu in gpus}
    return len(kinds) == 1 and None not in kinds


def _cpu_rings(gpus: Iterable[Gpu]) -> list[list[CpuMask]]:
    return [[int(mask, 16) for mask in gpu["cpu_rings"]] for gpu in gpus]
