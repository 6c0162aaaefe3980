"""Work out what one job may open, and confine the process that is about to become its command."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from rverify.local.confine import gpu_files
from rverify.local.confine.namespaces import MS_NODEV, ConfinementError, mount, own_mount_namespace
from rverify.local.confine.private_dev import cover_dev, return_to_outer_dev
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.confinement import Confinement

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology


class Plan(NamedTuple):
    """The confinement of one job."""

    files: frozenset[str] | None  # the GPUs' files that stay, relative to /dev. None for all, as on a Jetson
    accessible: IdSet  # the GPUs that those open: the job's own, and the other tiles of an Intel card
    record: Confinement

    def enter(self) -> None:
        """Confine this process, which must be a fork with one thread. Raise ConfinementError if that fails."""
        with own_mount_namespace():
            for folder in gpu_files.dev_folders():
                cover_dev(folder, self.files, self.record.to_json(), can_return=not self.accessible)


def plan_confinement(
    job_id: str, gpu_ids: Iterable[int], topology: Topology, env: Mapping[str, str], *, is_this_machine: bool
) -> Plan:
    """Return the plan for a job with these GPUs. Raise ConfinementError if `why_files_are_unknown` names one."""
    gpus = [topology.gpu(gpu_id) for gpu_id in gpu_ids]
    if causes := why_files_are_unknown(gpus, is_this_machine=is_this_machine):
        raise ConfinementError(causes[min(causes)])
    files: set[str] = set()
    for gpu in gpus:
        files |= gpu_files.compute_files(gpu)
        files |= gpu_files.graphics_files(gpu)
    cards = {gpu.pci for gpu in gpus}
    neighbours = [gpu for gpu in topology.gpus if gpu.pci in cards and gpu not in gpus]
    accessible = [*gpus, *(gpu for gpu in neighbours if _opens_with(gpu, files))]
    if any(gpu.vendor == "nvidia" for gpu in gpus):
        gpu_files.make_nvidia_uvm_files()
    kept = None if any(map(gpu_files.is_on_chip, gpus)) else frozenset(files)
    return Plan(kept, IdSet(gpu.id for gpu in accessible), Confinement.of(job_id, accessible, env))


def why_files_are_unknown(gpus: Iterable[Gpu], *, is_this_machine: bool) -> dict[int, str]:
    """Return the cause and the cure for each of these GPUs whose device files are not known, by its id.

    is_this_machine: a driver has confirmed the topology. Without that, the files that it records must be there.
    """
    cure = "Load its driver, and use this machine's own topology"
    causes = {}
    for gpu in gpus:
        files = gpu_files.compute_files(gpu)
        if is_this_machine and (files or gpu_files.is_on_chip(gpu)):
            continue
        if not files:
            causes[gpu.id] = f"no driver names the device files of {gpu.describe()}. {cure}"
        elif missing := [path for path in sorted(files) if not gpu_files.exists(path)]:
            causes[gpu.id] = f"this machine has no /dev/{missing[0]} for {gpu.describe()}. {cure}"
    return causes


def why_no_namespaces() -> str | None:
    """Return why this process could not make a private /dev, and the cure, or None if it could. A fork tries it."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            with own_mount_namespace():
                mount("tmpfs", "/dev", MS_NODEV, "tmpfs")
        except ConfinementError as error:
            os.write(writer, os.fsencode(str(error)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        cause = os.fsdecode(pipe.read())
    with contextlib.suppress(ChildProcessError):  # the caller ignores SIGCHLD
        os.waitpid(pid, 0)
    return cause or None


def leave_confinement() -> None:
    """Give this process, which is in a job without GPUs, the /dev that the job's own `run` has."""
    if len(os.listdir("/proc/self/task")) > 1:
        cure = "Take the first lease before any thread starts, or start the work with `rverify run`"
        raise ConfinementError(f"a process with several threads cannot enter the namespace that has them. {cure}")
    with own_mount_namespace():
        for folder in gpu_files.dev_folders():
            return_to_outer_dev(folder)


def _opens_with(gpu: Gpu, files: set[str]) -> bool:
    needed = gpu_files.compute_files(gpu)
    return bool(needed) and needed <= files
