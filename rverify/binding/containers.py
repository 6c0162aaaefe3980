"""The variables by which NVIDIA's and AMD's container toolkits choose the GPUs to put into a container."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from rverify.binding import runtimes

if TYPE_CHECKING:
    from rverify.topology.model import Topology

_VARIABLES = {"nvidia": "NVIDIA_VISIBLE_DEVICES", "amd": "AMD_VISIBLE_DEVICES"}


def container_variables(topology: Topology, gpus: Collection[int], is_confined: bool) -> dict[str, str]:
    """Indexes are the whole node's. Under a device cgroup, Docker counts otherwise than Podman does, so UUIDs serve."""
    fixed, variables = runtimes.fixed_entries(topology), {}
    for vendor, name in _VARIABLES.items():
        own = [gpu for gpu in runtimes.numbering(topology, vendor).values() if gpu.id in gpus]
        by_uuid = vendor == "nvidia" and all(gpu.id in fixed or (is_confined and gpu.uuid) for gpu in own)
        if vendor in topology.vendors:
            variables[name] = ",".join(str(gpu.uuid if by_uuid else gpu.index) for gpu in own) or "none"
    return variables
