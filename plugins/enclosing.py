"""The part of a node that this process may use, inside whatever allocation it runs in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from rverify.binding.devices import accessible_gpus, device_files
from rverify.binding.masks import read_masks
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

# Set by the Flux plugin, whose brokers know what a device cgroup around them lets through.
ACCESSIBLE_VARIABLE = "RVERIFY_ACCESSIBLE_GPUS"


class UsablePart(NamedTuple):
    """`accessible` is what a device cgroup lets through, within which the runtimes count; None if there is none."""

    cores: IdSet
    gpus: IdSet
    accessible: IdSet | None


def usable_part(node: Topology, env: Mapping[str, str]) -> UsablePart:
    """The cores that this process is bound to, and the GPUs that its masks, its cgroup and Slurm leave it."""
    cores = node.cores_of(IdSet(os.sched_getaffinity(0)))
    if ACCESSIBLE_VARIABLE in env:
        accessible: IdSet | None = IdSet.coerce(env[ACCESSIBLE_VARIABLE])
    elif "SLURM_JOB_ID" in env:
        from rverify.plugins.slurm.jobs.step import step_gpus

        return UsablePart(cores, *step_gpus(node, env))
    else:
        accessible = accessible_gpus(device_files(node))
    return UsablePart(cores, read_masks(node, env, accessible).gpus, accessible)
