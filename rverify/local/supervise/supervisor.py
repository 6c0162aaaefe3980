"""Start the commands of jobs, signal them, and follow each until the last process that it left running has ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from rverify.local.supervise import terminal
from rverify.local.supervise.orphans import Orphans
from rverify.local.supervise.spawn import FORWARDED_SIGNALS, KEYBOARD_SIGNALS, block_signals, spawn, spawn_prepared
from rverify.local.system.marks import job_processes, mark_children, marked_processes, marks_on
from rverify.local.system.processes import Process, clock_tick
from rverify.local.system.signalling import signal_together

_SECONDS_FOR_INNER_RUNS = 3


@dataclass
class RunningCommand:
    """The processes of one job: its command, and once that has exited, what it left running."""

    job_id: str
    mark: int
    pid: int  # the command's, which also names its process group where it has one of its own
    started: int  # in clock ticks
    processes: set[Process]  # as last found
    exited_at: float = inf  # when the command itself exited, on the monotonic clock
    ending: str | None = None  # such as `cancelled` or `preempted`, once it has been told to end
    limit_at: float = inf  # when its time limit runs out
    kill_at: float = inf  # when it gets SIGKILL

    @property
    def has_exited(self) -> bool:
        """Return whether the command itself has exited."""
        return self.exited_at < inf


class Supervisor:
    """The parent of the commands of one `run`.

    Creating one permanently blocks the signals that it waits for. With `is_list`, each command is one of many.
    """

    def __init__(self, *, is_list: bool, is_detached: bool) -> None:
        self.commands: dict[str, RunningCommand] = {}  # by job id
        self._is_list = is_list
        self._pid = os.getpid()
        self._watched = FORWARDED_SIGNALS | {signal.SIGCHLD, signal.SIGIO}
        has_terminal = is_list and terminal.has_terminal()
        # In a group of its own, a line that cleans up with `kill 0` ends no other line. But a caller that is no
        # terminal may signal the list's group, and expect that to reach the lines.
        self._uses_process_groups = has_terminal or (is_list and is_detached)
        if has_terminal:
            self._watched |= {signal.SIGTSTP}
            terminal.prepare_background_groups()
        self._inherited_mask = block_signals(self._watched)
        self._orphans = Orphans()

    def start(
        self,
        job_id: str,
        argv: Sequence[str | bytes],
        env: Mapping[str, str],
        *,
        mark: int,
        cpus: set[int],
        descriptors: Sequence[int],
        log: int | None,
        prepare: Callable[[], None] | None = None,
    ) -> RunningCommand:
        """Start a command that carries this mark, inherits these descriptors, and has any `cpus` and `log`.

        `prepare` is called in the command's process, just before the command takes it over.
        """
        started = clock_tick()
        # posix_spawn cannot set affinity or limits, so set them on this process just while the child inherits them.
        with contextlib.ExitStack() as stack:
            if cpus:
                stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, cpus)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
                stack.callback(os.set_inheritable, descriptor, False)
            stack.enter_context(mark_children(mark))
            mask = self._inherited_mask
            if prepare:
                pid = spawn_prepared(argv, env, mask, prepare, own_group=self._uses_process_groups, log=log)
            else:
                pid = spawn(argv, env, mask, own_group=self._uses_process_groups, log=log)
        if not self._is_list:
            for number in signal.sigpending() & KEYBOARD_SIGNALS:
                os.kill(pid, number)  # Ctrl-C may have come just before the command was there
        process = Process.of(pid)
        command = RunningCommand(job_id, mark, pid, started, {process} if process else set())
        self.commands[job_id] = command
        return command

    def wait_for_signal(self, timeout: float) -> signal.struct_siginfo | None:
        """Wait for SIGCHLD, SIGIO from a job's pipe, or another watched signal. Return it, or None on a time-out."""
        return signal.sigtimedwait(self._watched, max(timeout, 0))

    def pending_signals(self) -> Iterator[signal.struct_siginfo]:
        """Yield and consume the pending signals among those that are forwarded."""
        while received := signal.sigtimedwait(FORWARDED_SIGNALS, 0):
            yield received

    def is_from_a_job(self, received: signal.struct_siginfo) -> bool:
        """Return whether one of the commands, or a process that it started, has sent a signal."""
        marks = marks_on(received.si_pid)
        return any(command.mark in marks or command.pid == received.si_pid for command in self.commands.values())

    def reap(self) -> dict[str, int]:
        """Reap every child that has exited, and return the wait status of each command among them, by job id."""
        by_pid = {command.pid: command for command in self.commands.values() if not command.has_exited}
        wait_statuses = {}
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                self._orphans.forget(pid)
                if command := by_pid.get(pid):
                    command.exited_at = time.monotonic()
                    wait_statuses[command.job_id] = wait_status
        return wait_statuses

    def search_for_orphans(self) -> list[RunningCommand]:
        """Look for what is left of each command whose known processes have all ended, and return those commands.

        One that has no `processes` afterwards is over, and is dropped from `commands`.
        """
        searched = []
        for command in list(self.commands.values()):
            if command.has_exited and not any(process.is_alive for process in command.processes):
                command.processes = self._orphans_of(command)
                searched.append(command)
                if not command.processes:
                    del self.commands[command.job_id]
        return searched

    def signal_all(self, commands: Collection[RunningCommand], number: int, spared: Container[Process] = ()) -> None:
        """Send a signal to every process of these commands at once, except those that are `spared`."""
        if commands:
            marks = {command.mark for command in commands}
            known = {process for command in commands for process in command.processes}
            signal_together(lambda: [found for found in job_processes(marks, known) if found not in spared], number)

    def forward(self, number: int) -> None:
        """Pass on a signal that this process has received.

        In a list it reaches every process. A single command gets it as if it had been sent there, and once that has
        exited, its orphans do.
        """
        if self._is_list:
            self.signal_all(self.commands.values(), number)
            return
        for command in self.commands.values():
            if command.has_exited:
                self.signal_all([command], number)
            else:
                with contextlib.suppress(PermissionError):  # it has become another user
                    os.kill(command.pid, number)

    def kill_overdue(self, find_inner_runs: Callable[[], Container[Process]]) -> None:
        """Send SIGKILL to the commands whose grace period has run out.

        The `run` of a job that one of them has started gets it a little later, so that it can record its job's end.
        """
        now = time.monotonic()
        overdue = [command for command in self.commands.values() if now >= command.kill_at]
        if overdue:
            self.signal_all(overdue, signal.SIGKILL, spared=find_inner_runs())
            long_overdue = [command for command in overdue if now >= command.kill_at + _SECONDS_FOR_INNER_RUNS]
            self.signal_all(long_overdue, signal.SIGKILL)

    def suspend(self) -> None:
        """Stop the commands and this process, as Ctrl-Z asks. Return once they have been continued."""
        terminal.suspend_with([command.pid for command in self.commands.values()])

    def _orphans_of(self, command: RunningCommand) -> set[Process]:
        if os.getpid() != self._pid:  # a fork has adopted nothing, so it must search all of /proc
            return marked_processes({command.mark})
        running = {other.pid for other in self.commands.values() if not other.has_exited}
        return self._orphans.left_by(command.mark, command.started, running)
