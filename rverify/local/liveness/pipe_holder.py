"""Hold a job's pipe and socket in place of a command that has closed them, as `sudo` and `ssh` do.

If its supervisor were killed, only its pids would show that such a job is alive, and not everyone can see those. So the
supervisor forks a process that does nothing but keep the descriptors open for as long as the job has a process.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection

from rverify.local.system.files import list_folder
from rverify.local.system.marks import marked_processes
from rverify.local.system.processes import Process

_SECONDS_BETWEEN_POLLS = 0.1


def has_let_go(processes: Collection[Process], pipe: int) -> bool:
    """Return whether some of a job's processes are alive, and none of them still has this descriptor."""
    if any(process.shares_descriptor(pipe) for process in processes):
        return False
    return any(process.is_alive for process in processes)


def start_holder(descriptors: Collection[int], mark: int, processes: Collection[Process]) -> Process | None:
    """Fork a process that holds these descriptors while any of `processes` is left, or any other that has `mark`."""
    try:
        pid = os.fork()
    except OSError:
        return None
    if pid:
        return Process.of(pid)
    try:
        os.setsid()
        os.chdir("/")
        for descriptor in set(map(int, list_folder("/proc/self/fd"))).difference(descriptors):
            with contextlib.suppress(OSError):
                os.close(descriptor)
        while processes:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            if not any(process.is_alive for process in processes):
                processes = marked_processes({mark})
    finally:
        os._exit(0)


def stop_holder(holder: Process) -> None:
    """End a process that `start_holder` forked, and return once its descriptors are closed."""
    while holder.signal(signal.SIGKILL):
        time.sleep(0.001)
