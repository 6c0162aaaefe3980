"""Say which files of /dev lead to a GPU, and which of them are one GPU's own. Paths here are relative to /dev.

A file is known for a GPU's by its name, and not from the topology. So a card that rverify gives to no job, or does not
know of, is hidden too. Files that all of a vendor's GPUs share, such as nvidiactl, nvidia-uvm and kfd, are no GPU's.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import TYPE_CHECKING

from rverify.binding.runtimes import RUNTIMES
from rverify.topology.drivers import kernel, nvidia_kernel

if TYPE_CHECKING:
    from rverify.topology.model import Gpu

GPU_FOLDERS = ("dri", "nvidia-caps", "nvgpu")  # every device in these is a GPU's
_GPU_FILE = re.compile(r"nvidia[0-9]+|nvhost-(.*-)?gpu|dxg")  # nvhost is a Jetson's, and dxg is WSL's
_DRM_NODE = "(card|renderD|controlD)[0-9]+"
_FILES_OF_A_MIG_INSTANCE = 3  # its card's, its GPU instance's and its compute instance's
_SECONDS_FOR_MODPROBE = 30


def dev_folders() -> list[str]:
    """Return /dev, and the folder that stands in for it under RVERIFY_SYSROOT if there is one."""
    folders = map(os.path.realpath, ("/dev", kernel.real_path("/dev")))
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]


def exists(path: str) -> bool:
    """Return whether this process's /dev has the file."""
    return any(os.path.exists(f"{folder}/{path}") for folder in dev_folders())


def is_gpu_file(path: str) -> bool:
    """Return whether a file, such as `nvidia0` or `dri/renderD128`, leads to some GPU."""
    return path.partition("/")[0] in GPU_FOLDERS or bool(_GPU_FILE.fullmatch(path))


def is_on_chip(gpu: Gpu) -> bool:
    """Return whether this is a Jetson's GPU. It has many files, and CUDA offers no other GPU beside it."""
    return gpu.vendor == "nvidia" and not gpu.pci and gpu.shares_host_memory


def compute_files(gpu: Gpu) -> frozenset[str]:
    """Return the files that a runtime must open to compute on the GPU. The set is empty if they are not known."""
    if gpu.vendor not in RUNTIMES:
        return frozenset()
    recorded = frozenset(path.removeprefix("/dev/") for path in gpu.device_files)
    if gpu.is_mig:
        return recorded if len(recorded) >= _FILES_OF_A_MIG_INSTANCE else frozenset()
    if from_kernel := _file_from_kernel(gpu):
        return frozenset([from_kernel])
    if not recorded and gpu.render_node and gpu.vendor != "nvidia":
        return frozenset([f"dri/{gpu.render_node}"])
    return recorded


def graphics_files(gpu: Gpu) -> frozenset[str]:
    """Return the GPU's DRM nodes, which Vulkan, EGL and video encoders open. A MIG instance has none of its own."""
    if gpu.is_mig or not gpu.pci:
        return frozenset()
    if not _is_amd_partition(gpu):
        return frozenset(f"dri/{name}" for name in kernel.list_dir(f"/sys/bus/pci/devices/{gpu.pci}/drm", _DRM_NODE))
    # Each partition is a DRM device of its own, with a `card` node beside its render node.
    names = []
    for render_node in map(os.path.basename, compute_files(gpu)):
        cards = kernel.list_dir(f"/sys/class/drm/{render_node}/device/drm", "card[0-9]+")
        if len(cards) == 1:
            names += cards
    return frozenset(f"dri/{name}" for name in names)


def make_nvidia_uvm_files() -> None:
    """Have nvidia-modprobe make /dev/nvidia-uvm, if no CUDA program has run since the boot.

    CUDA would do so itself. But that program is setuid, and so is of no use within the job.
    """
    if exists("nvidia-uvm") or not exists("nvidiactl"):
        return
    import subprocess  # slow to import, and needed once in a boot

    with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # CUDA's own error then names what is missing
        words = ["nvidia-modprobe", "-u", "-c", "0"]
        subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_FOR_MODPROBE)


def _file_from_kernel(gpu: Gpu) -> str | None:
    """Return the file that the kernel gives the card in this boot, unless the GPU is a partition with its own."""
    if not gpu.pci or _is_amd_partition(gpu):
        return None
    if gpu.vendor == "nvidia":
        minor = nvidia_kernel.card_minor(gpu.pci)
        return None if minor is None else f"nvidia{minor}"
    render_nodes = kernel.render_nodes(gpu.pci)
    return render_nodes[0].removeprefix("/dev/") if render_nodes else None


def _is_amd_partition(gpu: Gpu) -> bool:
    return gpu.vendor == "amd" and gpu.partition is not None
