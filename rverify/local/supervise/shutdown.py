"""Tell the signal that a shutdown sends to every process from one that is meant for a job.

A job that a shutdown ends was *interrupted*, as by a crash, and `rerun --interrupted` queues it again.
"""

from __future__ import annotations

import os
import signal

from rverify.local.system.processes import read_proc_file

# The programs that signal all processes at a shutdown, by their names in /proc, which have at most 15 characters.
_SENDERS = (b"systemd", b"systemd-shutdow", b"init", b"killall5")
_NO_LOGIN_FILE = "/run/nologin"  # systemd makes it before it ends the users' sessions


def is_shutdown(received: signal.struct_siginfo, *, detached: bool) -> bool:
    """Return whether a signal to a `run` says that the machine, the container or the session is going down.

    Every SIGTERM and SIGHUP to a detached `run` counts: it has no terminal to hang up, and `cancel` sends it neither.
    """
    if received.si_signo not in (signal.SIGTERM, signal.SIGHUP):
        return False
    if detached or os.path.exists(_NO_LOGIN_FILE):
        return True
    return read_proc_file(received.si_pid, "comm").strip() in _SENDERS
