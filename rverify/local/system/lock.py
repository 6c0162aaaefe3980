"""Lock a state directory with flock(2). A wait that lasts too long fails, and names the holder."""

from __future__ import annotations

import contextlib
import fcntl
import signal
import time
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import UnavailableError
from rverify.base.text import shortened
from rverify.local.system.files import open_folder
from rverify.local.system.lock_holder import find_holder
from rverify.local.system.processes import arguments, is_stopped

_LONGEST_PAUSE_SECONDS = 1
_SECONDS_BETWEEN_LOOKUPS = 0.5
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
        holder = f"process {pid} ({_command_on_one_line(pid)})" if pid else "another process"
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
    """Take the lock. To look up its holder slows that holder down, so this is done only once the folder is quiet."""
    if _try_lock(descriptor):
        return
    modified = _modification_time(folder)
    if not timeouts.total:
        is_quiet = abs(time.time() - modified) >= timeouts.stopped
        raise LockBusyError(folder, find_holder(descriptor) if is_quiet else None)

    began = last_progress = time.monotonic()
    last_lookup = -inf
    last_holder = None
    while True:
        # The pauses grow, since many waiters that try often would take the CPU from the holder.
        time.sleep(min(0.002 + (time.monotonic() - began) / 4, _LONGEST_PAUSE_SECONDS))
        if _try_lock(descriptor):
            return
        now = time.monotonic()

        # A change in the folder, or another holder, shows that the lock is busy rather than stuck.
        if (modified_now := _modification_time(folder)) != modified:
            modified = modified_now
            last_progress = now
            last_holder = None
        holder = None
        if now - last_progress >= timeouts.stopped and now - last_lookup >= _SECONDS_BETWEEN_LOOKUPS:
            last_lookup = now
            holder = find_holder(descriptor)
        if holder and last_holder and holder != last_holder:
            last_progress = now
        last_holder = holder or last_holder

        limit = timeouts.stopped if holder and is_stopped(holder) else timeouts.stuck
        if now - last_progress >= limit or now - began >= timeouts.total:
            raise LockBusyError(folder, last_holder)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _modification_time(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime
    return 0


def _command_on_one_line(pid: int) -> str:
    words = " ".join(arguments(pid)).split()
    return shortened(" ".join(words))
