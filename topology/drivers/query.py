"""Query every vendor's driver, each in a child process, so that one that hangs or crashes costs only a bounded wait.

The children are forked together and work at the same time. Each writes one message to a pipe and exits: its report as
JSON, or `null` if the node lacks that driver, and then a NUL byte. A child that misses the deadline is killed, and a
report of that failure stands in for its own.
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
from rverify.topology.drivers.error_record import ErrorRecord
from rverify.topology.drivers.report import DriverReport
from rverify.topology.drivers.states import NO_ANSWER

VENDORS = ("nvidia", "amd", "intel")  # each names a module of this package
TIMEOUT_VARIABLE = "RVERIFY_DRIVER_TIMEOUT"
_PYTHON_VARIABLE = "RVERIFY_PYTHON"  # under Flux, the interpreter that has our dependencies

# In seconds.
DEFAULT_TIMEOUT = 10.0
_MAX_TIMEOUT = 3600
_EXIT_WAIT = 0.05  # for the exit of a child that has sent its message, or has been cancelled
_FAILURE_WAIT = 1.0  # for the exit status of a child that sent no message

_NO_DRIVER = b"null"
_END_OF_MESSAGE = b"\0"

_unreaped_children: list[_Child] = []
_prefetched: list[Query] = []


def query_drivers(record: ErrorRecord | None = None, timeout: float = DEFAULT_TIMEOUT) -> tuple[DriverReport, ...]:
    """Return a report for each driver that is present, including those that failed.

    The cards' earlier errors count too. A caller that watches the node passes a `record` that keeps the new ones.
    `timeout` is the seconds to wait for the drivers, unless RVERIFY_DRIVER_TIMEOUT sets them.
    """
    query = _prefetched.pop() if _prefetched else Query(timeout)
    return query.reports(record)


def prefetch_reports() -> None:
    """Start the next query now, so that the drivers work while a command does its imports."""
    _prefetched.append(Query())


def cancel_prefetch() -> None:
    """Kill the children that `prefetch_reports` started, for a command that turns out not to need them."""
    while _prefetched:
        _prefetched.pop().cancel()


class Query:
    """One query of all drivers. The children start when it is made."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = configured_timeout(timeout)
        self._deadline = time.monotonic() + self._timeout
        _unreaped_children[:] = [child for child in _unreaped_children if child.wait(0) is None]
        # A child that is stuck in the kernel survives SIGKILL. Skip its vendor, or a periodic caller would pile up
        # such children.
        self._stuck_vendors = {child.vendor for child in _unreaped_children if child.was_killed}
        self._children = [_Child(vendor, self._timeout) for vendor in VENDORS if vendor not in self._stuck_vendors]

    @property
    def is_finished(self) -> bool:
        """Return whether `reports` would return without waiting for a driver."""
        return time.monotonic() >= self._deadline or all(child.has_answered for child in self._children)

    def reports(self, record: ErrorRecord | None = None) -> tuple[DriverReport, ...]:
        """Wait for the children, and return their reports, as `query_drivers` does. Call it only once."""
        reports = [report for report in map(self._collect, self._children) if report]
        for vendor in self._stuck_vendors:
            reports.append(DriverReport(vendor, failure="still hangs in an earlier query"))
        return (record or ErrorRecord()).apply(tuple(reports))

    def cancel(self) -> None:
        """Kill and reap the children."""
        for child in self._children:
            if child.wait(0) is None:  # else its pid may be another process's by now
                child.kill()
            child.read(deadline=0)  # closes the pipe
            if child.wait(_EXIT_WAIT) is None:
                _unreaped_children.append(child)

    def _collect(self, child: _Child) -> DriverReport | None:
        """Return a child's report, a report of how it failed, or None if the node lacks its driver."""
        message = child.read(self._deadline)
        if message is None:
            child.kill()
        status = child.wait(_EXIT_WAIT if message else _FAILURE_WAIT)
        if status is None:
            _unreaped_children.append(child)
        ended_by_own_alarm = not message and status == -signal.SIGALRM
        if message is None or ended_by_own_alarm:
            return DriverReport(child.vendor, failure=f"{NO_ANSWER} in {self._timeout:g} s ({TIMEOUT_VARIABLE})")
        if message == _NO_DRIVER:
            return None
        try:
            return DriverReport.from_json(message)
        except ValueError:
            cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
            return DriverReport(child.vendor, failure=f"crashed when it was asked ({cause})")


class _Child:
    """The process that queries one vendor's driver, as its parent sees it."""

    def __init__(self, vendor: str, timeout: float) -> None:
        self.vendor = vendor
        self.was_killed = False
        self._read_end, write_end = os.pipe()
        with warnings.catch_warnings():
            # Python warns that a fork in a threaded process may deadlock. The timeout covers that case too.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = fork()
        if self._pid == 0:
            _child_main(vendor, write_end, timeout)
        os.close(write_end)

    @property
    def has_answered(self) -> bool:
        """Return whether the child has begun its message, or has ended."""
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        return bool(poller.poll(0))

    def read(self, deadline: float) -> bytes | None:
        """Return the child's message, or None if it is not complete by this monotonic time. Closes the pipe."""
        message = b""
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        with open(self._read_end, "rb", buffering=0) as pipe:
            while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                chunk = pipe.read(1 << 16)
                message += chunk
                # Do not rely on end of file: another thread's forked child may hold the write end open.
                if not chunk or message.endswith(_END_OF_MESSAGE):
                    return message.removesuffix(_END_OF_MESSAGE)
        return None

    def kill(self) -> None:
        """Send SIGKILL, without waiting for the child to end."""
        self.was_killed = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def wait(self, timeout: float) -> int | None:
        """Return the exit status, negative for a signal, or None if the child is still there after `timeout`."""
        deadline = time.monotonic() + timeout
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


def configured_timeout(default: float = DEFAULT_TIMEOUT) -> float:
    """Return the seconds to wait for a vendor's library. Raise InputError if the variable that sets them is bad."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    with contextlib.suppress(ValueError):
        seconds = float(text or default)
        if 0 < seconds <= _MAX_TIMEOUT:
            return seconds
    raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds up to {_MAX_TIMEOUT}, not {text!r}")


def _child_main(vendor: str, pipe: int, timeout: float) -> NoReturn:
    """Detach the forked child from its parent's signals and files, and then query the driver."""
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGABRT, signal.SIGSEGV, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.alarm(int(timeout) + 1)  # so that it ends even if its parent is gone

        # A child that got stuck would hold the parent's locks and pipes for good, so it keeps only its own pipe.
        os.dup2(pipe, 1)
        for descriptor in (0, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > 2:
                os.closerange(descriptor, descriptor + 1)  # unlike `close`, it ignores one that is closed already
        _send_report(vendor)
    finally:
        os._exit(1)


def _send_report(vendor: str) -> NoReturn:
    """Query one vendor's driver in this process, write the message to standard output, and exit."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe = os.dup(1)
    os.dup2(2, 1)  # a library may print
    try:
        driver = import_module(f"rverify.topology.drivers.{vendor}")
        python = os.environ.get(_PYTHON_VARIABLE, sys.executable)
        if "flux" in sys.modules and python != sys.executable and driver.uses_library():
            # Flux's own Python has none of our dependencies, so start again in ours.
            os.dup2(pipe, 1)
            os.chdir("/")
            os.execv(python, [python, "-m", __name__, vendor])
        report: DriverReport | None = driver.query()
    except Exception as error:
        report = DriverReport(vendor, failure=f"could not be asked: {type(error).__name__}: {error}")
    message = report.to_json().encode() if report else _NO_DRIVER
    with open(pipe, "wb") as stream:
        stream.write(message + _END_OF_MESSAGE)
    os._exit(0)


if __name__ == "__main__":
    _send_report(sys.argv[1])
