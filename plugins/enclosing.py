"""Find the cores and GPUs of a node that this process may use, inside whatever allocation it runs in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from rverify.base.text import named_ids, shortened
from rverify.binding.devices import ACCESSIBLE_VARIABLE, reachable_gpus
from rverify.binding.masks import read_masks
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare
from rverify.topology.drivers.confinement import own_confinement
from rverify.topology.model import Topology

# One of these is set where Slurm or Flux gave out the GPUs. The mask then lists the ids that the manager booked.
_MANAGER_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE", "FLUX_JOB_ID")


class UsableResources(NamedTuple):
    """The cores and GPUs that a process may use."""

    cores: IdSet
    gpus: IdSet
    accessible: IdSet | None  # the GPUs that a device cgroup allows, which runtimes number from 0; None without one
    shares: tuple[GpuShare, ...] = ()  # the job's sessions on each GPU that it does not have whole


def explain_withheld_gpus(node: Topology, usable: UsableResources, env: Mapping[str, str]) -> str | None:
    """Return a sentence that says why this process has fewer GPUs than the node, or None if it has them all."""
    if usable.gpus == node.gpu_ids:
        return None
    selection = read_masks(node, env, usable.accessible)
    causes = [f"{name}={shortened(env[name])}" for name in selection.variables]
    details = "".join(f" {problem.detail}" for problem in selection.problems)
    if confinement := own_confinement():
        causes.insert(0, f"the confinement of job {confinement.job_id} (enforce.devices)")
    elif usable.accessible is not None:
        from rverify.binding.permissions import refusals  # seldom needed

        denied = node.gpu_ids - usable.accessible
        if refused := refusals(node):
            causes.insert(0, "a lack of permission")
        for refusal in refused:
            details += f" The {refusal.cause}. {refusal.advice}"
            denied -= refusal.gpus
        if denied or not refused:
            causes.insert(0, "a device cgroup or container")
    cause = " with ".join(causes) or "its Slurm job"
    return f"Of {named_ids('GPU', node.gpu_ids)}, {cause} leaves this process {named_ids('GPU', usable.gpus)}.{details}"


def usable_resources(node: Topology, env: Mapping[str, str]) -> UsableResources:
    """Return the cores that this process is bound to, and the GPUs that its masks, its cgroup and Slurm leave it.

    If a mask is ambiguous (it could select more than one set of cards), no GPU is usable, unless Slurm or Flux set it.
    """
    cores = node.cores_of(IdSet(os.sched_getaffinity(0)))
    shares: tuple[GpuShare, ...] = ()
    # In a confined job of `run`, Slurm's variables describe the allocation around it, and the masks are not Slurm's.
    if "SLURM_JOB_ID" in env and ACCESSIBLE_VARIABLE not in env and not own_confinement():
        from rverify.plugins.slurm.jobs.step import held_shards, step_gpus

        gpus, accessible = step_gpus(node, env)
        shares = held_shards(node, env, gpus)
        selection = read_masks(node, env, accessible)
    else:
        accessible = IdSet.coerce(env[ACCESSIBLE_VARIABLE]) if ACCESSIBLE_VARIABLE in env else reachable_gpus(node)
        selection = read_masks(node, env, accessible)
        gpus = selection.gpus
    if selection.is_ambiguous and not any(env.get(name) for name in _MANAGER_VARIABLES):
        return UsableResources(cores, IdSet(), accessible)
    return UsableResources(cores, gpus, accessible, shares)
