"""The vendors' variables, and how their runtimes number GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Container

    from rverify.topology.model import Gpu, Topology

CUDA_MASK = "CUDA_VISIBLE_DEVICES"
CUDA_ORDER = "CUDA_DEVICE_ORDER"
ROCR_MASK = "ROCR_VISIBLE_DEVICES"
HIP_MASK = "HIP_VISIBLE_DEVICES"
OPENCL_MASK = "GPU_DEVICE_ORDINAL"
ZE_MASK = "ZE_AFFINITY_MASK"
ZE_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
ZE_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"

STACKED_ON_ROCR = (HIP_MASK, CUDA_MASK, OPENCL_MASK)
"""On AMD GPUs these count within what ROCR_VISIBLE_DEVICES left."""

MASK_VARIABLES = (CUDA_MASK, ROCR_MASK, HIP_MASK, OPENCL_MASK, ZE_MASK)

NO_DEVICE = "-1"
# Level Zero takes an empty mask for "all" and skips an index that does not exist.
NO_ZE_DEVICE = "9999"


def numbering(topology: Topology, vendor: str, accessible: Container[int] | None = None) -> dict[int, Gpu]:
    """The vendor's GPUs by the index that its runtime takes.

    Under a device cgroup only the `accessible` GPUs open, and the runtime counts those from 0.
    """
    gpus = sorted((gpu for gpu in topology.gpus if gpu.vendor == vendor), key=lambda gpu: gpu.index)
    if accessible is None:
        return {gpu.index: gpu for gpu in gpus}
    # A vendor's ids are consecutive, so this also counts the GPUs that a restricted topology no longer has.
    return {
        sum(other in accessible for other in range(gpu.id - gpu.index, gpu.id)): gpu
        for gpu in gpus
        if gpu.id in accessible
    }


def counts_intel_tiles(topology: Topology) -> bool:
    """Whether the topology's Intel GPUs are tiles (Level Zero's FLAT) and not whole cards (COMPOSITE)."""
    return any(gpu.vendor == "intel" and gpu.partition is not None for gpu in topology.gpus)
