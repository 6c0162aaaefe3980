"""Show which jobs a deleted state directory had, to a process that can see neither their sockets nor their pids.

That is the lot of a process in a container. What it still shares with the jobs is the file system. So each job's
supervisor keeps a read lock on one byte of the state directory, which outlives `rm -r DIRECTORY/*`, and on one byte of
the folder above it, which outlives `rm -r DIRECTORY`. The offset of that byte says all that there is to know:

    bits 62-44                                 bits 43-2           bit 1         bit 0
    a checksum of the directory's name, as     the job's number    1 once it     0, so that the kernel joins
    the locked folder has it: `state`, or `.`                      has started   no two locks into one
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from rverify.local.system.range_locks import READ, find_lock, set_lock

_STARTED = 2
_BYTES_PER_JOB = 4
_BYTES_PER_DIRECTORY = 1 << 44
_CHECKSUMS = (1 << 19) - 1


class _Area(NamedTuple):
    """The bytes of one folder that stand for the jobs of one state directory."""

    folder: str
    start: int


class FolderLocks:
    """One job's locks. Making one takes them, where the folders can be opened."""

    def __init__(self, state_directory: Path, job_number: int, has_started: bool) -> None:
        self._descriptors: list[int] = []
        offset = job_number * _BYTES_PER_JOB + (_STARTED if has_started else 0)
        if offset >= _BYTES_PER_DIRECTORY:
            return
        for area in _areas_of(state_directory):
            with contextlib.suppress(OSError):
                descriptor = os.open(area.folder, os.O_RDONLY | os.O_DIRECTORY)
                self._descriptors.append(descriptor)
                set_lock(descriptor, READ, area.start + offset)

    def close(self) -> None:
        """Drop the locks."""
        while self._descriptors:
            os.close(self._descriptors.pop())


def jobs_with_locks(state_directory: Path) -> dict[int, bool]:
    """Return, by job number, whether each job that has a lock has started."""
    jobs: dict[int, bool] = {}
    for area in _areas_of(state_directory):
        for offset in _locked_offsets(area):
            number, flags = divmod(offset, _BYTES_PER_JOB)
            jobs[number] = jobs.get(number, False) or flags == _STARTED
    return jobs


@lru_cache(maxsize=16)
def _areas_of(state_directory: Path) -> list[_Area]:
    real = os.path.realpath(state_directory)
    parent, name = os.path.split(real)
    return [_area(real, "."), _area(parent, name)]


def _area(folder: str, name: str) -> _Area:
    return _Area(folder, zlib.crc32(os.fsencode(name)) % _CHECKSUMS * _BYTES_PER_DIRECTORY)


def _locked_offsets(area: _Area) -> Iterator[int]:
    """Yield the bytes of an area that have a lock to themselves, counted from its start."""
    try:
        descriptor = os.open(area.folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return
    try:
        # The kernel names one lock in a range, and not always the first. So search on both sides of each.
        to_search = [range(area.start, area.start + _BYTES_PER_DIRECTORY)]
        while to_search:
            part = to_search.pop()
            lock = find_lock(descriptor, part.start, part.stop - part.start) if part else None
            if lock and lock.length == 1:
                yield lock.start - area.start
                to_search += [range(part.start, lock.start), range(lock.start + 1, part.stop)]
    finally:
        os.close(descriptor)
