"""Find the cores that each of Slurm's GPUs is next to, from the topology or else from gres.conf alone."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rverify.base.limits import MAX_DEVICE_ID
from rverify.plugins.slurm.slurmd.cpu_layout import core_ids_to_indexes, counted_cores
from rverify.plugins.slurm.slurmd.devices import Device
from rverify.plugins.slurm.slurmd.identity import MISSING, NEAR_COMMENT
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet

_NEAR_COMMENT_PATTERN = re.compile(rf"{NEAR_COMMENT} ([0-9,-]+)")


def local_cores(config: NodeConfig) -> list[IdSet]:
    """Return Slurm's indexes of the cores next to each GPU, in Slurm's order of the GPUs. Unknown ones are empty."""
    topology = config.topology
    if topology is None or not topology.has_io or not topology.cores:
        return [_cores_on_line(device) for device in config.gpus]
    counted = counted_cores(config, topology)
    return [
        IdSet() if match.basis == MISSING else core_ids_to_indexes(topology.gpu(match.ids.first).cores, counted)
        for match in config.matches
    ]


def is_in_core_order(cores_of_gpus: Sequence[IdSet]) -> bool:
    """Return whether GPUs are known to come in the order of their cores, and are not all next to the same ones."""
    if not all(cores_of_gpus):
        return False
    first_cores = [cores.first for cores in cores_of_gpus]
    return first_cores == sorted(first_cores) and len(set(first_cores)) > 1


def _cores_on_line(device: Device) -> IdSet:
    """Return the cores of a `near cores 16-23` comment, or else the line's Cores=."""
    found = _NEAR_COMMENT_PATTERN.search(device.line.comment)
    try:
        return IdSet.coerce(found[1], MAX_DEVICE_ID) if found else device.cores or IdSet()
    except ValueError:
        return IdSet()
