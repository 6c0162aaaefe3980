"""Move this process into the background, away from its caller's terminal, files and process group."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from typing import NoReturn

from rverify.base.errors import UnavailableError


class Background:
    """A move into the background, in two steps.

    Making one forks, and only the child returns, in a new session. The parent waits, so that errors still reach the
    caller, and exits as the child does. `release_caller` lets it exit 0 instead.
    """

    def __init__(self) -> None:
        reader, self._writer = os.pipe()
        if pid := os.fork():
            os.close(self._writer)
            _exit_once_released(pid, reader)
        os.close(reader)
        os.setsid()

    def release_caller(self, log: int) -> None:
        """Send all further output to this descriptor, and let the parent exit 0."""
        _close_inherited_files(log)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._writer, b"!")
        os.close(self._writer)


def daemonize() -> None:
    """Leave the session, the working directory and every inherited file. Call it in a fork."""
    os.setsid()
    os.chdir("/")
    _close_inherited_files(None)


def close_stdin() -> None:
    """Replace standard input with /dev/null."""
    _redirect(os.open(os.devnull, os.O_RDONLY), 0)


def close_stdout() -> None:
    """Replace standard output with /dev/null."""
    _redirect(os.open(os.devnull, os.O_WRONLY), 1)


def is_output_closed(descriptor: int = 1) -> bool:
    """Return whether standard output, or this descriptor, is a pipe whose reader has gone."""
    poller = select.poll()
    poller.register(descriptor, select.POLLERR)
    return any(events & select.POLLERR for _, events in poller.poll(0))


def _exit_once_released(child: int, reader: int) -> NoReturn:
    try:
        if os.read(reader, 1):
            os._exit(0)
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)  # it has left the terminal's session, so Ctrl-C did not reach it
        raise
    _, wait_status = os.waitpid(child, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    if status < 0:
        raise UnavailableError(f"the process that was to run the job was ended by signal {-status}")
    os._exit(status)


def _close_inherited_files(log: int | None) -> None:
    """Close what came from the caller, since whoever reads an inherited pipe would wait for this process."""
    close_stdin()
    for stream in (1, 2):
        _redirect(os.open(os.devnull, os.O_WRONLY) if log is None else os.dup(log), stream)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):  # those that Python opened are not inheritable
                os.close(descriptor)


def _redirect(descriptor: int, stream: int) -> None:
    os.dup2(descriptor, stream)
    os.set_inheritable(stream, True)
    if descriptor != stream:
        os.close(descriptor)
