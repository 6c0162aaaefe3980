"""Run a job's command with a grace period of its own: `python -I -S supervisor.py GRACE_SECONDS COMMAND...`.

Flux ends a job with SIGTERM, or SIGALRM at its time limit, and sends SIGKILL after the instance's `exec.kill-timeout`.
Under this program the command gets SIGTERM in both cases, and SIGKILL after GRACE_SECONDS.

Flux signals the task's process group, so there are three of those:

    the task         passes signals on to the supervisor. Flux kills it after one kill-timeout
    the supervisor   keeps the task's output open, and so the job alive, for up to five kill-timeouts
    the command

This file imports nothing of rverify, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

_INFINITY = float("inf")
_SIGNALS_THAT_END_A_JOB = {signal.SIGTERM, signal.SIGALRM}
_WATCHED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_SECONDS_BETWEEN_CHECKS = 0.2  # no signal tells that the task, or a child of the command, has ended
_EXIT_STATUS_MEMO = "rverify_exit_status"  # as in records.py


def main() -> int:
    """Run the command, and return its exit status as a shell would."""
    grace = float(sys.argv[1])
    task = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    if supervisor := os.fork():
        return _pass_signals_on(supervisor)
    os.setpgid(0, 0)
    status = _supervise(_start(sys.argv[2:]), grace, task)
    if os.getppid() != task:  # Flux would report how the task ended
        memo = ["flux", "job", "memo", os.environ["FLUX_JOB_ID"], f"{_EXIT_STATUS_MEMO}={status}"]
        with contextlib.suppress(OSError):
            os.execvp(memo[0], memo)
    return status


def _pass_signals_on(child: int) -> int:
    """Send each signal on to a child until it exits, and return its exit status."""
    while (status := _exit_status(child)) is None:
        number = signal.sigwait(_WATCHED)
        if number != signal.SIGCHLD:
            os.kill(child, number)
    return status


def _start(argv: list[str]) -> int:
    """Start the command in a process group of its own, and return its pid."""
    # Python may have set a locale in its own environment. This file has the one that it was given.
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0") if entry]
    environment = {name: value for name, _, value in entries}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawn(argv[0], argv, environment, setpgroup=0, setsigmask=(), setsigdef=ignored_by_python)


def _supervise(command: int, grace: float, task: int) -> int:
    """Pass signals on to the command's process group, and return the command's exit status.

    If the job is being ended, also wait for the rest of that group, and kill it once the grace period is over.
    """
    kill_at = _INFINITY
    status = None
    while True:
        if status is None:
            status = _exit_status(command)
        is_ending = kill_at < _INFINITY
        if status is not None and not (is_ending and _signal_group(command, 0)):
            return status

        was_killed_outright = os.getppid() != task and not is_ending
        if was_killed_outright or time.monotonic() >= kill_at:
            _signal_group(command, signal.SIGKILL)
            if status is not None:
                return status

        received = signal.sigtimedwait(_WATCHED, _SECONDS_BETWEEN_CHECKS)
        if received is None or received.si_signo == signal.SIGCHLD:
            continue
        if received.si_signo not in _SIGNALS_THAT_END_A_JOB:
            _signal_group(command, received.si_signo)
        elif not is_ending:  # at a time limit both signals come, and a second SIGTERM could cut a checkpoint short
            kill_at = time.monotonic() + grace
            _signal_group(command, signal.SIGTERM)


def _exit_status(child: int) -> int | None:
    """Return the exit status of a child, which is 128 + N after signal N, or None if it still runs."""
    pid, wait_status = os.waitpid(child, os.WNOHANG)
    if not pid:
        return None
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def _signal_group(group: int, number: int) -> bool:
    """Signal a process group, and return whether it has any process that we may signal."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
