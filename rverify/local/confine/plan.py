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
    """Return the plan for a job with these GPUs. Raise ConfinementError if the files of one are not known.

    is_this_machine: a driver has confirmed the topology. Without that, the files that it records must be there.
    """
    gpus = [topology.gpu(gpu_id) for gpu_id in gpu_ids]
    files: set[str] = set()
    for gpu in gpus:
        files |= require_files(gpu, is_this_machine=is_this_machine)
        files |= gpu_files.graphics_files(gpu)
    cards = {gpu.pci for gpu in gpus}
    neighbours = [gpu for gpu in topology.gpus if gpu.pci in cards and gpu not in gpus]
    accessible = [*gpus, *(gpu for gpu in neighbours if _opens_with(gpu, files))]
    if any(gpu.vendor == "nvidia" for gpu in gpus):
        gpu_files.make_nvidia_uvm_files()
    kept = None if any(map(gpu_files.is_on_chip, gpus)) else frozenset(files)
    return Plan(kept, IdSet(gpu.id for gpu in accessible), Confinement.of(job_id, accessible, env))


def require_files(gpu: Gpu, *, is_this_machine: bool) -> frozenset[str]:
    """Return the files by which a runtime computes on a GPU. Raise ConfinementError if they are not known."""
    files = gpu_files.compute_files(gpu)
    if is_this_machine and (files or gpu_files.is_on_chip(gpu)):
        return files
    missing = sorted(path for path in files if not gpu_files.exists(path))
    if files and not missing:
        return files
    cause = f"this machine has no /dev/{missing[0]} for" if missing else "no driver names the device files of"
    cure = "Load its driver, and use this machine's own topology; see: rverify doctor"
    raise ConfinementError(f"{cause} {gpu.describe()}. {cure}")


def require_namespaces() -> None:
    """Raise ConfinementError unless this process could make a private /dev. A fork tries, and this one is unchanged."""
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
        failure = pipe.read()
    with contextlib.suppress(ChildProcessError):  # the caller ignores SIGCHLD
        os.waitpid(pid, 0)
    if failure:
        raise ConfinementError(os.fsdecode(failure))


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
