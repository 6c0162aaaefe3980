"""Tell a process that it is in a job which `enforce.devices` confines, and to which GPUs.

The job's `run` leaves a record in the job's private /dev. Unlike a variable, that survives `env -i`, and does not
follow `sbatch` or `ssh` to a place where it is untrue.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rverify.topology.model import Gpu

# Both are relative to /dev.
OWN_FOLDER = ".rverify"
RECORD_FILE = f"{OWN_FOLDER}/job.json"

# Together, these tell one job or step of a resource manager from another.
MANAGER_VARIABLES = ("FLUX_URI", "FLUX_JOB_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")


class AllowedGpu(NamedTuple):
    """A GPU that the job can open."""

    card: str  # as in `Gpu.identity`
    partition: int | None
    uuid: str | None


class Confinement(NamedTuple):
    """The record of a confined job. As JSON it is a list of its fields, so add one only at the end, with a default."""

    job_id: str
    gpus: tuple[AllowedGpu, ...]
    manager_variables: Mapping[str, str]  # those of its `run`, whose environment the job may not read

    @classmethod
    def of(cls, job_id: str, gpus: Iterable[Gpu], env: Mapping[str, str]) -> Confinement:
        """Return the record of a job that can open these GPUs, and whose `run` has this environment."""
        allowed = tuple(AllowedGpu(*gpu.identity, gpu.uuid) for gpu in gpus)
        return cls(job_id, allowed, {name: env[name] for name in MANAGER_VARIABLES if name in env})

    def to_json(self) -> str:
        """Return the content of the record's file."""
        return json.dumps(self)

    def allows(self, gpu: Gpu) -> bool:
        """Return whether the job can open this GPU. Its topology may have a card whole that the job's has divided."""
        if gpu.is_mig and gpu.uuid:  # NVML numbers only the instances that it can open
            return any(allowed.uuid == gpu.uuid for allowed in self.gpus)
        card, partition = gpu.identity
        partitions = {allowed.partition for allowed in self.gpus if allowed.card == card}
        return bool(partitions) and (partition is None or None in partitions or partition in partitions)


def own_confinement() -> Confinement | None:
    """Return the record of the innermost confined job that this process is in, or None outside one."""
    try:
        with open(f"/dev/{RECORD_FILE}", "rb") as file:
            job_id, gpus, manager_variables, *_ = json.load(file)
    except OSError:
        return None
    return Confinement(job_id, tuple(AllowedGpu(*fields) for fields in gpus), manager_variables)
