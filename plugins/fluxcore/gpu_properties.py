"""Name a job's shared GPUs in the properties of its R, which is how they reach the device mapper.

    "execution": {"R_lite": [...], "properties": {"+rverify-shared-gpu0": "3,5", "+rverify-shared-gpu2": "5"}}

A shared GPU cannot be in `R_lite` (rspec/scheduling.py). And Flux's job manager removes `scheduling` before job-exec
gets R, so the mapper sees neither that record nor the job's id. It does see the properties of its own rank.

sched-rverify writes these only under device cgroups. The + marks a property as local to the instance (RFC 20).
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rverify.base.limits import MAX_DEVICE_ID
from rverify.rspec.idset import IdSet

PREFIX = "+rverify-shared-gpu"  # the GPU's id in R follows


def properties_of(shared_gpus_by_rank: Mapping[int, Iterable[int]]) -> dict[str, IdSet]:
    """Return a property for each GPU id, with the ranks on which the job shares the GPU of that id."""
    ranks_by_gpu: dict[int, list[int]] = {}
    for rank, gpu_ids in shared_gpus_by_rank.items():
        for gpu_id in gpu_ids:
            ranks_by_gpu.setdefault(gpu_id, []).append(rank)
    return {f"{PREFIX}{gpu_id}": IdSet(ranks) for gpu_id, ranks in ranks_by_gpu.items()}


def gpus_of_rank(properties: Mapping[str, IdSet], rank: int) -> IdSet:
    """Return the shared GPUs that these properties give to a rank."""
    gpu_ids = []
    for name, ranks in properties.items():
        number = name.removeprefix(PREFIX)
        if name.startswith(PREFIX) and number.isdecimal() and int(number) <= MAX_DEVICE_ID and rank in ranks:
            gpu_ids.append(int(number))
    return IdSet(gpu_ids)


def without_gpu_properties(properties: Mapping[str, IdSet]) -> dict[str, IdSet]:
    """Return the properties that are not about shared GPUs."""
    return {name: ranks for name, ranks in properties.items() if not name.startswith(PREFIX)}
