"""Send a signal to all the processes of a job as if at one instant.

Signalled one by one, a script can see its child die and start its next step before its own signal arrives. So all are
stopped first, then signalled, then continued. None of them runs again before the signal is pending for all.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence

from rverify.local.system.processes import Process

_SECONDS_TO_STOP = 2


def signal_together(find: Callable[[], Sequence[Process]], number: int) -> bool:
    """Signal the processes that `find` lists, parents first, and return whether any could be signalled.

    One that was stopped before is continued too.
    """
    stopped: list[Process] = []
    deadline = time.monotonic() + _SECONDS_TO_STOP
    try:
        # A process can fork until it has stopped, so search again until no new one turns up.
        while found := _without(find(), stopped):
            stopped += found
            _stop(found, deadline)
            if time.monotonic() > deadline:
                break
        signalled = [process for process in stopped if process.signal(number)]
    finally:
        # Children go first. The kernel sends SIGHUP to a stopped process group whose parent exits.
        for process in reversed(stopped):
            process.signal(signal.SIGCONT)
    return bool(signalled)


def _without(found: Sequence[Process], known: Sequence[Process]) -> list[Process]:
    excluded = set(known)
    return [process for process in found if process not in excluded]


def _stop(found: Sequence[Process], deadline: float) -> None:
    """Send SIGSTOP to these processes, and wait until each has left its CPU."""
    signalled = [process for process in found if process.signal(signal.SIGSTOP)]
    for process in signalled:
        while process.is_runnable and time.monotonic() < deadline:
            time.sleep(0.001)
