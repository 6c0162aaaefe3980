"""The device file of each GPU of the live node, and which of them this process may open."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from rverify.rspec.idset import IdSet
from rverify.topology.drivers import kernel
from rverify.topology.drivers.states import HIDDEN, LOST

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology


def device_files(topology: Topology, root: Path | None = None) -> dict[int, Path]:
    """By GPU id, the file that a device cgroup denies with it. GPUs that this kernel has no record of are left out."""
    root = root or Path(kernel.rooted("/"))
    files = {}
    for gpu in topology.gpus:
        if card_file := _device_file(gpu, root):
            has_its_own = gpu.partition is not None and gpu.device_files
            files[gpu.id] = root / gpu.device_files[-1].lstrip("/") if has_its_own else card_file
    return files


def reachable_gpus(topology: Topology) -> IdSet | None:
    """The GPUs that this process can reach, or None if it is kept from none: the numbering is then node-wide."""
    # A lost card's file can be gone, and a copy of /sys may have come without /dev.
    sound = [gpu for gpu in topology.gpus if gpu.state != LOST]
    files = device_files(topology) if kernel.exists("/dev") else {}
    denied = IdSet(gpu.id for gpu in sound if gpu.state == HIDDEN or (gpu.id in files and is_denied(files[gpu.id])))
    return topology.gpu_ids - denied if denied else None


def is_denied(path: Path) -> bool:
    """Whether a device cgroup, the file's mode or a container keeps this process from the device."""
    return not os.access(path, os.R_OK)  # `open` would wake the driver, and can hang in it


def _device_file(gpu: Gpu, root: Path) -> Path | None:
    if not gpu.pci:
        return None
    if gpu.vendor == "nvidia":
        # Minor numbers need not follow PCI order.
        try:
            record = (root / "proc/driver/nvidia/gpus" / gpu.pci / "information").read_text(errors="replace")
        except OSError:
            return None
        minor = re.search(r"^Device Minor:\s*(\d+)", record, re.MULTILINE)
        return root / f"dev/nvidia{minor[1]}" if minor else None
    render = min((root / "sys/bus/pci/devices" / gpu.pci / "drm").glob("renderD*"), default=None)
    return root / "dev/dri" / render.name if render else None
