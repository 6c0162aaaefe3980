"""Run one trial: start copies of the command at once, wait for them, judge them, and end all that they left running.

Once one copy has failed, the others still run to their end. A copy that is killed may leave a lock file or a licence
taken, and the next trial would then fail for that.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from rverify.base.errors import UnavailableError
from rverify.base.units import format_size
from rverify.local.calibrate import records
from rverify.local.calibrate.host_memory import available_memory
from rverify.local.calibrate.records import Running, Trial
from rverify.local.supervise.spawn import CommandError, exit_of, spawn
from rverify.local.system import processes
from rverify.local.system.processes import Process
from rverify.local.system.signalling import signal_together

COPY_VARIABLE = "RVERIFY_COPY"

# Copies ran at once if all were running for this long, and for this part of the shortest one's time.
_MIN_OVERLAP_SECONDS = 0.1
_MIN_OVERLAP_PART = 0.5
# These are parts of the memory that was available at the start.
_MEMORY_PART_FOR_COPIES = 0.75
_MEMORY_PART_IN_RESERVE = 0.1

_SECONDS_BETWEEN_POLLS = 0.005
_SECONDS_BETWEEN_MEMORY_CHECKS = 0.1
_SECONDS_BETWEEN_REPORTS = 30
_SECONDS_BEFORE_SIGKILL = 5
_SECONDS_AFTER_SIGKILL = 15
_ERROR_BYTES_KEPT = 4096
_PIPE_BYTES = 1 << 16
_RESIDENT_FIELD = 1  # in /proc/PID/statm


@dataclass
class _Copy:
    """One copy of the command. Times are on the monotonic clock."""

    number: int
    started: float  # just before it was spawned
    error_pipe: int | None  # None once it is closed
    error_output: bytes = b""
    ended: float = inf
    status: int | None = None  # as a shell reports it

    @property
    def seconds(self) -> float:
        """Return how long it ran, or has run so far."""
        return min(self.ended, time.monotonic()) - self.started

    def read_errors(self) -> None:
        """Read what it has written to standard error since, and keep the end of that."""
        if self.error_pipe is None:
            return
        with contextlib.suppress(BlockingIOError):
            chunk = os.read(self.error_pipe, _PIPE_BYTES)
            self.error_output = (self.error_output + chunk)[-_ERROR_BYTES_KEPT:]
            if not chunk:
                self.close_pipe()

    def close_pipe(self) -> None:
        """Stop reading its standard error."""
        if self.error_pipe is not None:
            os.close(self.error_pipe)
            self.error_pipe = None


class TrialRunner:
    """The parent of the copies. Making one has this process adopt whatever they leave running.

    `check_for_stop` is called often, and may raise an exception to end the trial.
    """

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        on_progress: Callable[[Running], None],
        check_for_stop: Callable[[], None],
    ) -> None:
        self._argv = argv
        self._env = env
        self._on_progress = on_progress
        self._check_for_stop = check_for_stop
        self._memory_at_start = available_memory()
        self._memory_of_one = 1  # the most bytes that one copy was seen to use
        self._is_first_trial = True
        self._copies: dict[int, _Copy] = {}  # those of the present trial, by pid
        self._overlap = 0.0  # for how long all of them were seen to run
        processes.adopt_orphans()

    def copies_that_fit_in_memory(self) -> int:
        """Return how many copies the host has memory for, going by the largest one so far."""
        return int(self._memory_at_start * _MEMORY_PART_FOR_COPIES) // self._memory_of_one

    def run(self, count: int, time_limit: float, result_if_late: str) -> Trial:
        """Run `count` copies, each for at most `time_limit` seconds. None of their processes is left afterwards."""
        self._copies = {}
        self._overlap = 0.0
        self._on_progress(Running(count, count, 0))
        try:
            trial = self._start(count) or self._wait(count, time_limit)
            trial = trial or self._judge(count, time_limit, result_if_late)
            self._check_for_stop()  # the signal that stops this process may be what ended the copies
            return trial
        finally:
            self._is_first_trial = False
            try:
                self._end_all_processes()
            finally:
                for copy in self._copies.values():
                    copy.close_pipe()

    def _start(self, count: int) -> Trial | None:
        """Start the copies. Return the trial's result if one cannot be started."""
        for number in range(1, count + 1):
            self._check_for_stop()
            try:
                self._start_copy(number)
            except (CommandError, OSError) as error:
                return self._result(count, records.FAILED, f"copy {number} could not be started: {error}")
            self._reap()
        return None

    def _start_copy(self, number: int) -> None:
        env = {**self._env, COPY_VARIABLE: str(number)}
        reader, writer = os.pipe()
        started = time.monotonic()
        try:
            with _as_stderr(writer):
                # In a group of its own, a copy that cleans up with `kill 0` ends nothing else.
                pid = spawn(self._argv, env, mask=[], own_group=True)
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        os.set_blocking(reader, False)
        self._copies[pid] = _Copy(number, started, reader)

    def _wait(self, count: int, time_limit: float) -> Trial | None:
        """Wait until each copy has exited or had its time. Return the trial's result if memory runs low first."""
        began = time.monotonic()
        next_memory_check = began
        next_report = began + _SECONDS_BETWEEN_REPORTS
        while True:
            self._check_for_stop()
            now = time.monotonic()
            self._reap()
            running = [copy for copy in self._copies.values() if copy.status is None]
            if len(running) == count:
                self._overlap = now - began
            if all(now - copy.started > time_limit for copy in running):
                return None
            if now >= next_memory_check:
                left = available_memory()
                if left < self._memory_at_start * _MEMORY_PART_IN_RESERVE:
                    signal_together(_descendants, signal.SIGKILL)  # during a grace period, they could take the rest
                    return self._result(count, records.HOST_MEMORY, f"the host had {format_size(left)} of memory left")
                if self._is_first_trial:  # this takes a while, so the other single copies are timed without it
                    self._memory_of_one = max(self._memory_of_one, _memory_of_descendants())
                next_memory_check = time.monotonic() + _SECONDS_BETWEEN_MEMORY_CHECKS
            if now >= next_report:
                self._on_progress(Running(count, len(running), now - began))
                next_report = now + _SECONDS_BETWEEN_REPORTS
            self._read_errors_for_a_moment()

    def _judge(self, count: int, time_limit: float, result_if_late: str) -> Trial:
        """Return the result of a trial in which each copy has exited or had its time."""
        copies = list(self._copies.values())
        if failed := [copy for copy in copies if copy.status]:
            first = min(failed, key=lambda copy: copy.ended)
            return self._result(count, records.FAILED, f"copy {first.number} exited {first.status}", first)
        if late := [copy for copy in copies if copy.status is None or copy.seconds > time_limit]:
            detail = f"copy {late[0].number} had not ended after {round(time_limit, 2):g}s"
            return self._result(count, result_if_late, detail, late[0])
        needed = max(_MIN_OVERLAP_SECONDS, _MIN_OVERLAP_PART * min(copy.seconds for copy in copies))
        if count > 1 and self._overlap < needed:
            return self._result(count, records.NO_OVERLAP, f"they ran together for only {self._overlap:.2f}s")
        return self._result(count, records.SUCCEEDED)

    def _result(self, count: int, result: str, detail: str | None = None, culprit: _Copy | None = None) -> Trial:
        seconds = max((copy.seconds for copy in self._copies.values()), default=0)
        error_output = ""
        if culprit:
            culprit.read_errors()
            error_output = culprit.error_output.decode(errors="backslashreplace")
        return Trial(count, result, round(seconds, 3), detail, error_output)

    def _read_errors_for_a_moment(self) -> None:
        by_pipe = {copy.error_pipe: copy for copy in self._copies.values() if copy.error_pipe is not None}
        poller = select.poll()
        for pipe in by_pipe:
            poller.register(pipe, select.POLLIN)
        for pipe, _ in poller.poll(1000 * _SECONDS_BETWEEN_POLLS):
            by_pipe[pipe].read_errors()

    def _reap(self) -> bool:
        """Reap every child that has exited, and return whether any child is left."""
        while True:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            copy = self._copies.get(pid)
            if copy and copy.status is None:  # else an orphan, which may have been given the pid of an ended copy
                copy.ended = time.monotonic()
                copy.status = exit_of(wait_status, saw_keyboard=False).status
                self._memory_of_one = max(self._memory_of_one, usage.ru_maxrss * 1024)

    def _end_all_processes(self) -> None:
        """End the copies and all that they started. Raise UnavailableError if some process cannot be ended."""
        if not self._reap():
            return
        signal_together(_descendants, signal.SIGTERM)
        kill_at = time.monotonic() + _SECONDS_BEFORE_SIGKILL
        while self._reap():
            now = time.monotonic()
            if now > kill_at + _SECONDS_AFTER_SIGKILL and (left := _descendants()):
                raise UnavailableError(f"the command has left process {left[0].pid}, which SIGKILL does not end")
            if now > kill_at:
                signal_together(_descendants, signal.SIGKILL)
            self._read_errors_for_a_moment()


def _descendants() -> list[Process]:
    """Return all the live processes that stem from this one. None can escape, since it adopts their orphans."""
    children = map(Process.of, processes.own_children())
    return processes.with_descendants(child for child in children if child)


def _memory_of_descendants() -> int:
    """Return the resident bytes of all the processes that stem from this one."""
    pages = 0
    for process in _descendants():
        if sizes := processes.read_proc_file(process.pid, "statm").split():
            pages += int(sizes[_RESIDENT_FIELD])
    return pages * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def _as_stderr(descriptor: int) -> Iterator[None]:
    """Make a descriptor the standard error of the processes that are started within the block."""
    saved = os.dup(2)
    try:
        os.dup2(descriptor, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
