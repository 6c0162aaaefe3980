"""A child that is forked while another thread imports a module, or holds a lock, waits for that thread for ever."""

from __future__ import annotations

import contextlib
import os
from _thread import RLock  # `threading` is slow to import

no_forks = RLock()
"""No other thread forks while one holds it."""

# A thread that is about to fork already has the lock of `logging`, which the holder may turn out to need.
_SECONDS_TO_WAIT = 10


def fork() -> int:
    """For code that may hold `no_forks`: a thread that is about to fork has other locks that this fork needs."""
    try:
        no_forks.release()
    except RuntimeError:
        return os.fork()
    try:
        return os.fork()
    finally:
        no_forks.acquire()


def _after_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # the wait timed out
        no_forks.release()


os.register_at_fork(
    before=lambda: no_forks.acquire(timeout=_SECONDS_TO_WAIT),
    after_in_parent=_after_in_parent,
    after_in_child=no_forks._at_fork_reinit,  # type: ignore[attr-defined]
)
