"""Ask every vendor's driver, each in a child process, so that one that hangs or crashes costs only a bounded wait.

inquiry = Inquiry()  # the children work while the caller does
answers = inquiry.answers()
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
import warnings
from importlib import import_module
from typing import NoReturn

from rverify.base.errors import InputError
from rverify.base.forks import fork
from rverify.topology.drivers.answer import Answer

VENDORS = ("nvidia", "amd", "intel")
TIMEOUT_VARIABLE = "RVERIFY_DRIVER_TIMEOUT"
_PYTHON_VARIABLE = "RVERIFY_PYTHON"
_SECONDS, _MOST_SECONDS, _SECONDS_TO_EXIT = 10.0, 3600, 0.05
_ABSENT, _END = b"null", b"\0"

_unreaped: list[_Child] = []
_ahead: list[Inquiry] = []


def ask_ahead() -> None:
    """Have the next `ask_drivers` take answers that the drivers start on now, while a command does its imports."""
    _ahead.append(Inquiry())


def ask_drivers() -> tuple[Answer, ...]:
    return (_ahead.pop() if _ahead else Inquiry()).answers()


def withdraw() -> None:
    """For a command that has asked ahead, and turns out to need no answer."""
    while _ahead:
        _ahead.pop().withdraw()


class Inquiry:
    def __init__(self) -> None:
        self._seconds = _timeout()
        self._deadline = time.monotonic() + self._seconds
        _unreaped[:] = [child for child in _unreaped if child.status(0) is None]
        # A process that is stuck in the kernel survives SIGKILL, and a periodic caller must not pile them up.
        self._stuck = {child.vendor for child in _unreaped if child.was_killed}
        self._children = [_Child(vendor, self._seconds) for vendor in VENDORS if vendor not in self._stuck]
        self._answers: tuple[Answer, ...] | None = None

    def answers(self) -> tuple[Answer, ...]:
        """One for each driver that is present."""
        if self._answers is None:
            stuck = [Answer(vendor, failure="still hangs from an earlier question") for vendor in self._stuck]
            self._answers = (*filter(None, map(self._answer_of, self._children)), *stuck)
        return self._answers

    def withdraw(self) -> None:
        for child in self._children:
            child.kill()
            child.read(0)
            child.status(_SECONDS_TO_EXIT)

    def _answer_of(self, child: _Child) -> Answer | None:
        output = child.read(self._deadline)
        if output is None:
            child.kill()
        status = child.status(_SECONDS_TO_EXIT if output else 1)
        if status is None:
            _unreaped.append(child)
        if output is None or (not output and status == -signal.SIGALRM):
            return Answer(child.vendor, failure=f"did not answer in {self._seconds:g} s ({TIMEOUT_VARIABLE})")
        if output == _ABSENT:
            return None
        try:
            return Answer.from_json(output)
        except ValueError:
            cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
            return Answer(child.vendor, failure=f"crashed when it was asked ({cause})")


class _Child:
    def __init__(self, vendor: str, seconds: float) -> None:
        self.vendor = vendor
        self.was_killed = False
        self._pipe, writer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads: the wait is bounded
            self._pid = fork()
        if self._pid == 0:
            _become_child(vendor, writer, seconds)
        os.close(writer)

    def read(self, deadline: float) -> bytes | None:
        """All that it writes, or None if that takes too long."""
        output, poller = b"", select.poll()
        poller.register(self._pipe, select.POLLIN)
        with open(self._pipe, "rb", buffering=0) as pipe:
            while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                output += (more := pipe.read(1 << 16))
                if not more or output.endswith(_END):  # another thread's fork may keep the pipe open
                    return output.removesuffix(_END)
        return None

    def kill(self) -> None:
        self.was_killed = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def status(self, patience: float) -> int | None:
        """Its exit status, or None if it is still there after this many seconds."""
        deadline = time.monotonic() + patience
        while True:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # the caller ignores SIGCHLD
                return 0
            if pid:
                return os.waitstatus_to_exitcode(status)
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.0005)


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _SECONDS)) <= _MOST_SECONDS:
            return seconds
    raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds up to {_MOST_SECONDS}, not {text!r}")


def _become_child(vendor: str, pipe: int, seconds: float) -> NoReturn:
    """It keeps none of the caller's files, because a stuck child would hold the caller's locks and pipes for good."""
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGABRT, signal.SIGSEGV, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.alarm(int(seconds) + 1)
        os.dup2(pipe, 1)
        for standard in (0, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), standard)
        for name in os.listdir("/proc/self/fd"):
            if int(name) > 2:
                os.closerange(int(name), int(name) + 1)
        _answer(vendor)
    finally:
        os._exit(1)


def _answer(vendor: str) -> NoReturn:
    """Write the answer to standard output."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe = os.dup(1)
    os.dup2(2, 1)  # a library may print
    try:
        driver = import_module(f"rverify.topology.drivers.{vendor}")
        python = os.environ.get(_PYTHON_VARIABLE, sys.executable)
        if "flux" in sys.modules and python != sys.executable and driver.needs_a_library():
            os.dup2(pipe, 1)
            os.chdir("/")
            os.execv(python, [python, "-m", __name__, vendor])  # Flux's own Python has none of our dependencies
        answer: Answer | None = driver.ask()
    except Exception as error:
        answer = Answer(vendor, failure=f"could not be asked: {type(error).__name__}: {error}")
    with open(pipe, "wb") as stream:
        stream.write((answer.to_json().encode() if answer else _ABSENT) + _END)
    os._exit(0)


if __name__ == "__main__":
    _answer(sys.argv[1])
