"""The device file of each GPU of the live node, and which of them this process may open."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rverify.rspec.idset import IdSet

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology


def device_files(topology: Topology, root: Path = Path("/")) -> dict[int, Path]:
    """Device files by GPU id, from the driver's own records. GPUs that the driver does not list are left out."""
    found = {gpu.id: _device_file(gpu, root) for gpu in topology.gpus}
    return {gpu: path for gpu, path in found.items() if path is not None}


def accessible_gpus(files: Mapping[int, Path]) -> IdSet | None:
    """The GPUs whose file opens, or None if none is denied: the numbering is then node-wide."""
    allowed = IdSet(gpu for gpu, path in files.items() if not is_denied(path))
    return allowed if len(allowed) < len(files) else None


def is_denied(path: Path) -> bool:
    """Whether a device cgroup, the file's mode or a container keeps this process from the device."""
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY))
    except (PermissionError, FileNotFoundError):
        return True
    except OSError:
        pass  # access is checked first, so any other error comes from the driver
    return False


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
