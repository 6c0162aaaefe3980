"""Leave a flag that other processes can see, by locking one byte of an open file.

Such a lock needs no room on the disk, and is seen from every namespace and by every user who can open the file. The
kernel drops it when the last copy of its descriptor is closed. A lock also proves something of its holder: only a
descriptor that is open for reading can take a read lock, and only one that is open for writing a write lock.

These are the "open file description locks" of fcntl(2). They are separate from flock(2), which `lock` uses.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from typing import NamedTuple

READ = fcntl.F_RDLCK
WRITE = fcntl.F_WRLCK
UNLOCKED = fcntl.F_UNLCK

# Python has no names for these two if it was built against an old C library.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_STRUCT_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, pid, padding


class RangeLock(NamedTuple):
    """A lock on some bytes of a file. A length of 0 reaches to the largest offset."""

    kind: int  # READ or WRITE
    start: int
    length: int


def set_lock(descriptor: int, kind: int, offset: int) -> bool:
    """Lock or unlock one byte without waiting, and return whether that could be done."""
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _STRUCT_FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))
    except OSError:
        return False
    return True


def find_lock(descriptor: int, offset: int, length: int = 1) -> RangeLock | None:
    """Return any lock that another descriptor has on some of these bytes, or None."""
    with contextlib.suppress(OSError):
        answer = fcntl.fcntl(descriptor, _F_OFD_GETLK, _STRUCT_FLOCK.pack(WRITE, os.SEEK_SET, offset, length, 0))
        kind, _, start, found_length, _ = _STRUCT_FLOCK.unpack(answer)
        if kind != UNLOCKED:
            return RangeLock(kind, start, found_length)
    return None


def is_locked(descriptor: int, kind: int, offset: int) -> bool:
    """Return whether another descriptor has a lock of this kind on a byte."""
    lock = find_lock(descriptor, offset)
    return lock is not None and lock.kind == kind
