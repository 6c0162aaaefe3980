"""Keep some blocks and inodes of the state directory's disk, so that a job can be preempted even once it is full.

They are kept as the files spare.N beside ledger.json, from the time when the first preemptible job starts.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from rverify.base.atomic import create_file, discard_file

_FILE_COUNT = 16
_FILE_BYTES = 16 << 10


def is_lack_of_room(error: OSError) -> bool:
    """Return whether an error says that the disk has no more blocks or inodes, or the user no more quota."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def has_spare_room(folder: Path) -> bool:
    """Return whether any room is kept in this folder."""
    return os.path.lexists(_path(folder, 0))


def keep_spare_room(folder: Path) -> None:
    """Make the files that are missing, as far as they fit."""
    if os.path.lexists(_path(folder, _FILE_COUNT - 1)):
        return
    with contextlib.suppress(OSError):
        for number in range(_FILE_COUNT):
            with contextlib.suppress(FileExistsError):
                # Random bytes, since a file system that compresses would keep no room for zeros.
                create_file(_path(folder, number), os.urandom(_FILE_BYTES), 0o644)


@contextlib.contextmanager
def using_spare_room(folder: Path) -> Iterator[None]:
    """Free the room for the block, and take back what is left of it afterwards."""
    for number in range(_FILE_COUNT):
        discard_file(_path(folder, number))
    try:
        yield
    finally:
        keep_spare_room(folder)


def _path(folder: Path, number: int) -> str:
    return f"{folder}/spare.{number}"
