"""Find the process that holds a flock(2) lock, without holding that process up.

Only /proc/locks names it. But while that file is being read, the kernel lets nobody on the machine take or drop any
file lock. If hundreds of waiters read it at once, the holder queues behind them all, for as long as a minute. So the
waiters for one lock take turns, and a waiter that finds another one reading goes without an answer.
"""

from __future__ import annotations

import os
from pathlib import Path

from rverify.local.system.pid_namespace import pid_of_listed
from rverify.local.system.range_locks import READ, UNLOCKED, is_locked, set_lock

# The waiter whose turn it is has a range lock on this byte. `liveness.folder_locks` uses only lower ones.
_TURN_BYTE = (1 << 63) - 2


def find_holder(descriptor: int) -> int | None:
    """Return the pid that has this file locked. Return None if it cannot be seen, or another waiter is looking."""
    if is_locked(descriptor, READ, _TURN_BYTE):
        return None
    set_lock(descriptor, READ, _TURN_BYTE)
    try:
        # A folder takes only read locks, which do not exclude each other. So check that nobody came at the same time.
        if is_locked(descriptor, READ, _TURN_BYTE):
            return None
        return _listed_holder(descriptor)
    finally:
        set_lock(descriptor, UNLOCKED, _TURN_BYTE)


def _listed_holder(descriptor: int) -> int | None:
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
