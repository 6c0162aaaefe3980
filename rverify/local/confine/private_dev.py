"""Cover /dev with a read-only copy that lacks some GPUs' files. Call all of this within `own_mount_namespace`.

The copy is a tmpfs. A user cannot make device files, so each is a bind mount of the real one, and keeps its owner, mode
and ACL. A folder without a GPU's file, such as pts, shm or infiniband, is bound whole. It is read-only because NVIDIA's
libraries, under root, make the files that they miss.

The copy also has a folder of rverify's own, which cannot be listed:

    .rverify/job.json   says that the job is confined, and to what
    .rverify/outer      the /dev outside

`outer` serves two ends. /dev/ptmx is a link into it, since the kernel looks for `pts` beside the real ptmx, and finds
none beside a bind mount. And a `run` within a job without GPUs returns to it, to hand out the machine's GPUs. In every
other job, all GPUs' files in it are covered.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Container, Iterator
from typing import NamedTuple

from rverify.local.confine import namespaces
from rverify.local.confine.gpu_files import GPU_FOLDERS, is_gpu_file
from rverify.local.confine.namespaces import MS_NODEV, MS_NOSUID, bind, mount
from rverify.topology.drivers.confinement import OWN_FOLDER, RECORD_FILE

_OUTER = f"{OWN_FOLDER}/outer"
_EMPTY_FILE = f"{OWN_FOLDER}/empty-file"
_EMPTY_FOLDER = f"{OWN_FOLDER}/empty-folder"
_PTMX = "ptmx"
_MEMORY_DEVICES = 1  # the major number of /dev/null and /dev/zero, with which a site may have covered a GPU's file


class _Entry(NamedTuple):
    """A file, a link or a folder in /dev."""

    path: str  # relative to /dev
    is_folder: bool = False
    link_target: str | None = None
    device_number: int | None = None  # of a character device


def cover_dev(folder: str, kept: Container[str] | None, record: str, *, can_return: bool) -> None:
    """Cover `folder`, which is /dev, with a copy that has only the `kept` of the GPUs' files. None keeps them all.

    record: the content of job.json.
    can_return: `return_to_outer_dev` is to find the GPUs' files again.
    """
    outer = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    umask = os.umask(0)
    try:
        copy = _Copy(f"/proc/self/fd/{outer}", folder, kept)
        mount("tmpfs", folder, MS_NOSUID | MS_NODEV, "tmpfs", "mode=755")
        copy.make_own_folder(record)
        if not can_return:
            copy.cover_outer_gpus()
        copy.fill("")
        mount(None, folder, namespaces.MS_REMOUNT | namespaces.MS_RDONLY | MS_NOSUID | MS_NODEV)
    finally:
        os.umask(umask)
        os.close(outer)
    _reenter_working_directory(folder)


def return_to_outer_dev(folder: str) -> None:
    """Undo `cover_dev` for this process, if `folder` is a copy."""
    if os.path.isdir(f"{folder}/{_OUTER}"):
        bind(f"{folder}/{_OUTER}", folder)


class _Copy:
    """The copy at `target` of the /dev at `source`."""

    def __init__(self, source: str, target: str, kept: Container[str] | None) -> None:
        self._source = source
        self._target = target
        self._filesystem = os.stat(source).st_dev
        self._entries: dict[str, list[_Entry]] = {}  # by folder
        self._scan("")
        files = [entry for entry in self._all_entries() if not entry.is_folder and entry.link_target is None]
        self._gpu_files = _with_other_names([entry for entry in files if is_gpu_file(entry.path)], files)
        own_files = _with_other_names([entry for entry in files if kept is None or entry.path in kept], files)
        self._hidden = self._gpu_files - own_files

    def make_own_folder(self, record: str) -> None:
        """Make .rverify, with the record and the outer /dev."""
        target = self._target
        os.mkdir(f"{target}/{OWN_FOLDER}", 0o111)
        _create(f"{target}/{RECORD_FILE}", 0o444, record)
        os.mkdir(f"{target}/{_OUTER}", 0o755)
        # The copy is itself mounted on the outer /dev, and would otherwise come along.
        mount(None, target, namespaces.MS_UNBINDABLE)
        bind(self._source, f"{target}/{_OUTER}")
        mount(None, target, namespaces.MS_PRIVATE)

    def cover_outer_gpus(self) -> None:
        """Cover every GPU's files in the outer /dev. The job's own are among them, for the sake of jobs within it."""
        target = self._target
        _create(f"{target}/{_EMPTY_FILE}", 0)
        os.mkdir(f"{target}/{_EMPTY_FOLDER}", 0)
        for path in self._gpu_files:
            if path.partition("/")[0] not in GPU_FOLDERS:
                bind(f"{target}/{_EMPTY_FILE}", f"{target}/{_OUTER}/{path}")
        for folder in self._entries.keys() & GPU_FOLDERS:
            bind(f"{target}/{_EMPTY_FOLDER}", f"{target}/{_OUTER}/{folder}")

    def fill(self, folder: str) -> None:
        """Copy the entries of one folder. The top is ""."""
        for entry in self._entries[folder]:
            path = entry.path
            target = f"{self._target}/{path}"
            if path in self._hidden:
                continue
            if path == _PTMX:
                os.symlink(f"{_OUTER}/{_PTMX}", target)
            elif entry.link_target is not None:
                if not self._leads_to_hidden_file(folder, entry.link_target):
                    os.symlink(entry.link_target, target)
            elif not entry.is_folder:
                os.mknod(target, stat.S_IFREG)
                self._bind(path)
            else:
                os.mkdir(target, 0o755)
                if self._needs_filtering(path):
                    self.fill(path)
                else:
                    self._bind(path)

    def _scan(self, folder: str) -> None:
        """List a folder and those below it. Another file system, such as shm, is entered only if it is for GPUs."""
        entries = self._entries[folder] = []
        with os.scandir(f"{self._source}/{folder}") as listing:
            for found in listing:
                path = f"{folder}/{found.name}" if folder else found.name
                if path != OWN_FOLDER:
                    with contextlib.suppress(FileNotFoundError):  # it has just been unplugged
                        entries.append(self._describe(path, found))

    def _describe(self, path: str, found: os.DirEntry[str]) -> _Entry:
        if found.is_symlink():
            return _Entry(path, link_target=os.readlink(found.path))
        info = found.stat()
        if not stat.S_ISDIR(info.st_mode):
            return _Entry(path, device_number=info.st_rdev if stat.S_ISCHR(info.st_mode) else None)
        if is_gpu_file(path) or info.st_dev == self._filesystem:
            with contextlib.suppress(PermissionError):
                self._scan(path)
        return _Entry(path, is_folder=True)

    def _all_entries(self) -> Iterator[_Entry]:
        for entries in self._entries.values():
            yield from entries

    def _needs_filtering(self, folder: str) -> bool:
        """Return whether a folder has a hidden file, or could get one later. Links, as in /dev/char, just dangle."""
        return is_gpu_file(folder) or any(path.startswith(f"{folder}/") for path in self._hidden)

    def _leads_to_hidden_file(self, folder: str, link_target: str) -> bool:
        path = os.path.normpath(os.path.join("/dev", folder, link_target))
        return path.removeprefix("/dev/") in self._hidden

    def _bind(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has just been unplugged
            bind(f"{self._source}/{path}", f"{self._target}/{path}")


def _with_other_names(chosen: list[_Entry], files: list[_Entry]) -> set[str]:
    """Return the paths of the chosen files, and of those that are the same devices under names that are no GPU's."""
    numbers = {entry.device_number for entry in chosen if entry.device_number is not None}
    numbers = {number for number in numbers if os.major(number) != _MEMORY_DEVICES}
    others = (entry for entry in files if entry.device_number in numbers and not is_gpu_file(entry.path))
    return {entry.path for entry in (*chosen, *others)}


def _create(path: str, mode: int, text: str = "") -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.write(text.encode())


def _reenter_working_directory(folder: str) -> None:
    """Move a working directory within /dev into the copy. Relative paths would still lead to the outer one."""
    with contextlib.suppress(FileNotFoundError):  # it has been deleted
        directory = os.getcwd()
        if f"{directory}/".startswith(f"{folder}/"):
            os.chdir(directory)
