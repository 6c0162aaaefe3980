"""One GPU in slurmd's list, and what the names of its device files say about it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from rverify.base.text import natural_key
from rverify.plugins.slurm.conf.gres_lines import GresRecord
from rverify.plugins.slurm.conf.lines import Line
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu

_NVIDIA_CARD = re.compile(r"nvidia([0-9]{1,5})")
_MIG_CAPABILITY = re.compile(r"nvidia-cap[0-9]+")  # a MIG instance has two of these, beside its card's file
_RENDER_NODE = re.compile(r"renderD[0-9]+")  # AMD and Intel
# The driver's own files, which all GPUs share.
CONTROL_FILES = frozenset({"kfd", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"})


class Device(NamedTuple):
    """One GPU as slurmd has it, from a line of gres.conf or from AutoDetect."""

    line: Line
    type: str | None
    files: tuple[str, ...] = ()  # as gres.conf lists them; none for a GPU that only AutoDetect finds
    cores: IdSet | None = None
    links: tuple[int, ...] = ()  # the entries of Links=
    detected: Gpu | None = None  # for a GPU without files, the card that AutoDetect finds, if that is known

    @property
    def file_names(self) -> list[str]:
        """Return the names of the device files, without their folders."""
        return [os.path.basename(file) for file in self.files]

    @property
    def is_mig(self) -> bool:
        """Return whether the files are those of a MIG instance."""
        return any(map(_MIG_CAPABILITY.fullmatch, self.file_names))

    @property
    def card_minor(self) -> int | None:
        """Return the N of /dev/nvidiaN, or None if there is no such file."""
        for name in self.file_names:
            if found := _NVIDIA_CARD.fullmatch(name):
                return int(found[1])
        return None

    @property
    def has_render_node(self) -> bool:
        """Return whether a file is a /dev/dri/renderDN, as those of AMD and Intel are."""
        return any(map(_RENDER_NODE.fullmatch, self.file_names))

    @property
    def own_file(self) -> str:
        """Return the file that no other GPU of the node has, which the device cgroup allows or denies for this GPU.

        If the GPU has only control files, return them joined. If it has no files, return an empty string.
        """
        for pattern in (_MIG_CAPABILITY, _NVIDIA_CARD, _RENDER_NODE):
            matching = [file for file in self.files if pattern.fullmatch(os.path.basename(file))]
            if matching:
                return max(matching, key=natural_key)
        for file in self.files:
            if os.path.basename(file) not in CONTROL_FILES:
                return file
        return "".join(self.files)


def devices_of(record: GresRecord) -> list[Device]:
    """Return the GPUs of a line: one for MultipleFiles=, one for each file of File=, and else as many as its count."""
    file_groups: list[tuple[str, ...]]
    if record.is_one_device:
        file_groups = [record.files]
    elif record.files:
        file_groups = [(file,) for file in record.files]
    else:
        file_groups = [()] * record.amount
    return [Device(record.line, record.type, files, record.cores, record.links) for files in file_groups]
