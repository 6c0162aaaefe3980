"""Lock a state directory with flock(2). A wait that lasts too long fails, and names the holder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import UnavailableError
from rverify.base.text import shortened
from rverify.local.system.files import open_folder
from rverify.local.system.pid_namespace import pid_of_listed
from rverify.local.system.processes import arguments, is_stopped

_LONGEST_PAUSE_SECONDS = 1
_SECONDS_BETWEEN_HOLDER_CHECKS = 0.5
_TERMINAL_STOP_SIGNALS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class LockTimeouts(NamedTuple):
    """The seconds to wait for a lock."""

    stopped: float = 5  # for a holder that is stopped
    stuck: float = 30  # for one holder that leaves the folder unchanged
    total: float = inf  # in all; 0 means one try


class LockBusyError(UnavailableError):
    """Another process holds the lock. `is_stopped` says that it will not let go until it is continued."""

    status = 75  # EX_TEMPFAIL

    def __init__(self, folder: Path, pid: int | None) -> None:
        self.is_stopped = pid is not None and is_stopped(pid)
        holder = f"process {pid} ({shortened(' '.join(arguments(pid)))})" if pid else "another process"
        advice = f", and is stopped. Continue it with: kill -CONT {pid}" if self.is_stopped else " and does not let go"
        super().__init__(f"{folder}: {holder} holds the lock{advice}")


@contextlib.contextmanager
def lock_folder(folder: Path, timeouts: LockTimeouts) -> Iterator[int]:
    """Lock a folder for the block, and yield its descriptor.

    The folder itself is locked, since a lock file could be deleted under its holder.
    """
    with open_folder(folder) as descriptor, lock_descriptor(descriptor, folder, timeouts):
        yield descriptor


@contextlib.contextmanager
def lock_descriptor(descriptor: int, folder: Path, timeouts: LockTimeouts) -> Iterator[None]:
    """Lock an open file for the block, or raise LockBusyError. `folder` is where the lock's holders make changes."""
    _acquire(descriptor, folder, timeouts)
    # Ctrl-Z takes effect only once the lock is free again.
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINAL_STOP_SIGNALS)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a fork may have a copy of the descriptor
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def _acquire(descriptor: int, folder: Path, timeouts: LockTimeouts) -> None:
    began = last_check = last_progress = time.monotonic()
    last_seen = None
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not timeouts.total:
            raise LockBusyError(folder, _holder_of(descriptor))
        # The pauses grow, since many waiters that try often would take the CPU from the holder.
        time.sleep(min(0.002 + (time.monotonic() - began) / 4, _LONGEST_PAUSE_SECONDS))
        now = time.monotonic()
        if now - last_check < _SECONDS_BETWEEN_HOLDER_CHECKS:
            continue
        last_check = now
        holder = _holder_of(descriptor)
        # Another holder, or a change in the folder, shows that the lock is busy rather than stuck.
        seen = (holder, _modification_time(folder))
        if seen != last_seen:
            last_seen = seen
            last_progress = now
        limit = timeouts.stopped if holder and is_stopped(holder) else timeouts.stuck
        if now - last_progress >= limit or now - began >= timeouts.total:
            raise LockBusyError(folder, holder)


def _modification_time(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime_ns
    return 0


def _holder_of(descriptor: int) -> int | None:
    """Return the pid that has this file locked, if /proc/locks shows it."""
    info = os.fstat(descriptor)
    try:
        lines = Path("/proc/locks").read_text().splitlines()
    except OSError:
        return None
    holders = {}
    for line in lines:  # such as "1: FLOCK ADVISORY WRITE 4242 fd:01:131077 0 EOF"
        _, lock_type, _, _, pid, device_and_inode, *_ = line.split()
        if lock_type == "FLOCK" and device_and_inode.endswith(f":{info.st_ino}"):
            holders[device_and_inode] = int(pid)
    exact = f"{os.major(info.st_dev):02x}:{os.minor(info.st_dev):02x}:{info.st_ino}"
    # Stacked file systems give another device number here than `stat` does, so the inode alone may have to do.
    holder = holders.get(exact) or next(iter(holders.values()), None)
    return pid_of_listed(holder) if holder else None  # a holder in another PID namespace is listed as 0
