"""Crash all the processes that a test has started. The test marks them by setting MARK to its own folder."""

import contextlib
import os
import signal
from pathlib import Path

from support import wait_until

MARK = "RVERIFY_TEST_CRASH"


def marked(folder):
    pids = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{MARK}={folder}".encode() in path.read_bytes().split(b"\0"):
                pids.append(int(path.parent.name))
    return pids


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def crash(folder, number=signal.SIGKILL):
    """Signal at one moment all the processes that the test has started, and wait until they are gone."""
    stopped = set()
    while new := set(marked(folder)) - stopped:
        send(new, signal.SIGSTOP)
        stopped |= new
    send(stopped, number)
    send(stopped, signal.SIGCONT)
    wait_until(lambda: not marked(folder))
