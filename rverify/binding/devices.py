"""Find the device file of each GPU of the live node, and which of them this process may open."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from rverify.rspec.idset import IdSet
from rverify.topology.drivers import kernel
from rverify.topology.drivers.confinement import own_confinement
from rverify.topology.drivers.states import HIDDEN, LOST

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology

# The GPUs that a device cgroup around a Flux instance allows. The Flux plugin sets this for the instance's jobs.
ACCESSIBLE_VARIABLE = "RVERIFY_ACCESSIBLE_GPUS"


def device_files(topology: Topology, root: Path | None = None) -> dict[int, Path]:
    """Return, by GPU id, the file by which a device cgroup allows or denies each GPU.

    GPUs that this kernel has no record of are left out. `root` stands in for `/`.
    """
    root = root or Path(kernel.real_path("/"))
    files = {}
    for gpu in topology.gpus:
        card_file = _card_file(gpu, root)
        if card_file is None:
            continue
        if gpu.partition is not None and gpu.device_files:  # the last of a partition's files is its own
            files[gpu.id] = root / gpu.device_files[-1].lstrip("/")
        else:
            files[gpu.id] = card_file
    return files


def reachable_gpus(topology: Topology) -> IdSet | None:
    """Return the GPUs that this process can open, or None if no GPU is denied to it and indexes are node-wide."""
    files = device_files(topology) if kernel.exists("/dev") else {}  # RVERIFY_SYSROOT may have /sys and no /dev
    confinement = own_confinement()
    denied = []
    for gpu in topology.gpus:
        if confinement and not confinement.allows(gpu):
            denied.append(gpu.id)
        elif gpu.state == LOST:  # its file can be gone, which is no sign of a cgroup
            continue
        elif gpu.state == HIDDEN or (gpu.id in files and is_denied(files[gpu.id])):
            denied.append(gpu.id)
    return topology.gpu_ids - IdSet(denied) if denied else None


def is_denied(path: Path) -> bool:
    """Return whether a device cgroup, the file's mode or a container keeps this process from the device."""
    return not os.access(path, os.R_OK)  # `open` would wake the driver, and can hang in it


def _card_file(gpu: Gpu, root: Path) -> Path | None:
    """Return the device file that the kernel gives the GPU's card: /dev/nvidiaN, or its first render node."""
    if not gpu.pci:  # as on a Jetson
        return root / gpu.device_files[0].lstrip("/") if gpu.device_files else None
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
