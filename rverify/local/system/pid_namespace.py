"""Name this process's PID namespace, and translate between its pids and those that /proc shows.

The two differ after `unshare --pid` without `--mount-proc`: /proc is then still that of an outer namespace, and
/proc/1 is not the process that `kill 1` reaches. Everywhere else in this package, a pid is one that `kill` takes.
"""

from __future__ import annotations

import contextlib
import os
import re
from functools import cache
from typing import NamedTuple

_CHUNK_BYTES = 1 << 14
_NAMESPACED_PIDS = re.compile(rb"^NSpid:(.*)$", re.MULTILINE)
_PID_OF_DESCRIPTOR = re.compile(rb"^Pid:\s*([0-9]+)$", re.MULTILINE)


class _Position(NamedTuple):
    namespace: int | None  # its inode; None if /proc does not show this process
    depth: int  # how many namespaces below that of /proc


def read_file(path: str) -> bytes:
    """Return a file of /proc, or empty bytes if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # `open` would add three system calls, to learn a size that is 0
    except OSError:
        return b""
    try:
        chunks = []
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            chunks.append(chunk)
        return b"".join(chunks)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def own_namespace() -> int | None:
    """Return the number of this process's PID namespace, as `lsns` shows it, or None if that is unknown."""
    return _position().namespace


def listed_pid(pid: int) -> int | None:
    """Return the number under which /proc lists a process, or None if it is known to have none."""
    if not _position().depth:
        return pid
    try:
        descriptor = os.pidfd_open(pid)
    except (OSError, OverflowError, AttributeError):  # Python can be built without pidfd_open
        return None
    listed = _PID_OF_DESCRIPTOR.search(read_file(f"/proc/self/fdinfo/{descriptor}"))
    os.close(descriptor)
    return int(listed[1]) if listed else None


def pid_of_listed(listed: int) -> int | None:
    """Return the pid of the process that /proc lists under this number, or None if it has none in this namespace."""
    depth = _position().depth
    if not depth:
        return listed
    pids = _pids_by_depth(f"/proc/{listed}")
    # A process of a sibling namespace has a pid at this depth too, which here means another process.
    if len(pids) > depth and listed_pid(pids[depth]) == listed:
        return pids[depth]
    return None


def is_known_as(pid: int, inner_pid: int, namespace: int) -> bool:
    """Return whether the process with this pid lives in that namespace, and has `inner_pid` there."""
    folder = f"/proc/{listed_pid(pid)}"
    if _pids_by_depth(folder)[-1:] != [inner_pid]:
        return False
    return _namespace_of(folder) in (namespace, None)  # only its own user may see its namespace


@cache
def _position() -> _Position:
    pids = _pids_by_depth("/proc/self")
    return _Position(_namespace_of("/proc/self"), max(len(pids) - 1, 0))


os.register_at_fork(after_in_child=_position.cache_clear)  # after unshare(2), a child is in a new namespace


def _namespace_of(folder: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(f"{folder}/ns/pid").st_ino
    return None


def _pids_by_depth(folder: str) -> list[int]:
    """Return a process's pid in each namespace, from that of /proc down to its own."""
    found = _NAMESPACED_PIDS.search(read_file(f"{folder}/status"))
    return [int(pid) for pid in found[1].split()] if found else []
