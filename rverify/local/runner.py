"""Wait for each job's turn, run its command, and see it to its end: that of the last process that it left running.

One thread waits for signals. A lease that is rung sends SIGIO, and a child that ends sends SIGCHLD.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from rverify.base.errors import RverifyError
from rverify.local import processes
from rverify.local.background import leave_the_session
from rverify.local.job_files import Outcome
from rverify.local.launch import cpus_of, environment_of, job_of, marked_processes, warn_of_neighbours
from rverify.local.lookout import Lookout
from rverify.local.presence import Presence
from rverify.local.processes import Process
from rverify.local.supervisor import PASSED_ON, Exit, exit_of, is_from_keyboard, spawn
from rverify.local.tickets import Ticket, Tickets, Work
from rverify.topology.drivers.processes import arguments

SECONDS_TO_END = 10  # between SIGTERM and SIGKILL
CANCELLED = 128 + signal.SIGTERM

_WATCHED = PASSED_ON | {signal.SIGCHLD, signal.SIGIO}
_ENDS_A_LIST = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_SECONDS_FOR_STRAGGLERS, _SECONDS_BETWEEN_POLLS = 0.3, 0.05


class Ended(NamedTuple):
    work: Work
    job: str
    state: str
    exit: Exit


@dataclass
class _Command:
    ticket: Ticket
    pid: int | None  # None once it has ended
    processes: set[Process] = field(default_factory=set)
    ending: str | None = None  # cancelled or preempted
    kill_at: float = inf
    ended_at: float = inf


class Runner:
    """`is_list`: each command is one of many, so signals reach all that it started, and it does not read the input."""

    def __init__(self, tickets: Tickets, on_end: Callable[[Ended], None], *, is_list: bool = False) -> None:
        self._tickets, self._on_end, self._is_list = tickets, on_end, is_list
        self._lookout = Lookout(tickets)
        self._commands: dict[str, _Command] = {}
        self._ringing: set[str] = set()
        self._keyboard = self._has_launched = False
        self._is_parent = True
        self.list_presence: Presence | None = None
        self.stopped_by: int | None = None  # the signal
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the kernel would discard the exit status
        self._inherited_mask = [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)]
        self._strangers = processes.own_children()
        processes.adopt_orphans()

    def run(self) -> None:
        """Until every command has ended. The signals that it passes on stay blocked afterwards."""
        self._until(lambda: not self._tickets.backlog and all(map(self._has_an_outcome, self._tickets.held.values())))

    def outlast(self, *, in_background: bool) -> None:
        """Hold the GPUs of what the commands have left running. A fork can do that, so that the caller goes on."""
        if self._tickets.held and in_background:
            with contextlib.suppress(OSError):  # the leases alone must then do
                if os.fork() == 0:
                    self._keep()
        elif self._tickets.held:
            self._until(lambda: not self._tickets.held)

    def _keep(self) -> None:
        try:
            leave_the_session()
            self._is_parent, self._tickets.process = False, Process.of(os.getpid())
            for ticket in self._tickets.held.values():
                ticket.presence.take_over()
            self._until(lambda: not self._tickets.held)
        finally:
            os._exit(0)

    def _has_an_outcome(self, ticket: Ticket) -> bool:
        """Stragglers get a moment, so that the GPU is free when `run` returns."""
        command = self._commands.get(ticket.job.id)
        return bool(command and not command.ending and time.monotonic() > command.ended_at + _SECONDS_FOR_STRAGGLERS)

    def _until(self, is_done: Callable[[], bool]) -> None:
        tickets, lookout, next_look = self._tickets, self._lookout, 0.0
        while True:
            self._launch_the_started()
            self._reap()
            has_rung = self._has_rung()
            is_due = any(ticket.is_over for ticket in tickets.held.values())
            if has_rung or time.monotonic() >= next_look:
                is_due = lookout.is_due() or tickets.wants_more or is_due
                is_due = self._heed_requests() or is_due
                next_look = time.monotonic() + lookout.interval
            if is_due:
                lookout.step()
                next_look = min(next_look, time.monotonic() + lookout.interval)
                self._ringing &= tickets.held.keys()
            if is_done():
                return
            has_stragglers = any(command.pid is None or command.ending for command in self._commands.values())
            seconds = 0 if is_due else _SECONDS_BETWEEN_POLLS if has_stragglers else next_look - time.monotonic()
            if received := signal.sigtimedwait(_WATCHED, max(seconds, 0)):
                self._pass_on(received)

    def _has_rung(self) -> bool:
        presences = [ticket.presence for ticket in self._tickets.held.values()]
        rung = False
        for presence in filter(None, (*presences, self.list_presence)):
            if presence.record.id not in self._ringing:
                self._ringing.add(presence.record.id)
                presence.ring_by_signal()
            rung = presence.lease.was_rung() or rung
        return rung

    def _launch_the_started(self) -> None:
        for ticket in self._tickets.held.values():
            if ticket.has_started and not ticket.is_over and ticket.job.id not in self._commands:
                try:
                    pid = self._spawn(ticket)
                except RverifyError as error:
                    self._tickets.warn(str(error))
                    self._conclude(ticket, Exit(getattr(error, "status", 2)), None)
                    ticket.is_over = True
                else:
                    command = self._commands[ticket.job.id] = _Command(
                        ticket, pid, set(filter(None, [Process.of(pid)]))
                    )
                    ticket.presence.note(command.processes)

    def _spawn(self, ticket: Ticket) -> int:
        if not self._has_launched:
            self._has_launched = True
            warn_of_neighbours(ticket, self._tickets)
        env = environment_of(ticket, self._tickets)
        with contextlib.ExitStack() as stack:
            if ticket.job.grants[0].core_mask and (cpus := cpus_of(ticket)):
                stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, cpus)
            for descriptor in ticket.presence.descriptors:
                os.set_inheritable(descriptor, True)
                stack.callback(os.set_inheritable, descriptor, False)
            pid = spawn(ticket.work.words, env, self._inherited_mask)
        for number in signal.sigpending() & {signal.SIGINT, signal.SIGQUIT}:
            os.kill(pid, number)  # Ctrl-C may have come just before it was there
        return pid

    def _reap(self) -> None:
        by_pid = {command.pid: command for command in self._commands.values() if command.pid}
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if command := by_pid.get(reaped[0]):
                    command.pid, command.ended_at = None, time.monotonic()
                    self._conclude(command.ticket, exit_of(reaped[1], self._keyboard), command.ending)
        for command in list(self._commands.values()):
            if time.monotonic() >= command.kill_at:
                self._signal_all(command, signal.SIGKILL)
            if command.pid is None and not any(process.is_alive for process in command.processes):
                command.processes = self._left_running(command)
                if command.processes:
                    command.ticket.presence.note(command.processes)
                else:
                    self._commands.pop(command.ticket.job.id).ticket.is_over = True

    def _left_running(self, command: _Command) -> set[Process]:
        ledger, job = self._tickets.ledger, command.ticket.job.id
        if not self._is_parent:
            return marked_processes(job, ledger)
        known = {pid for each in self._commands.values() for pid in (each.pid, *(one.pid for one in each.processes))}
        orphans = processes.own_children() - self._strangers - known
        # One that has cleared its environment is taken for this job's. A fork of this process asks a driver.
        ours = (
            pid for pid in orphans if job_of(pid, ledger) in (job, None) and arguments(pid) != arguments(os.getpid())
        )
        return set(filter(None, map(Process.of, ours)))

    def _conclude(self, ticket: Ticket, ended: Exit, ending: str | None) -> None:
        state = ending or ("failed" if ended.status else "done")
        ticket.presence.conclude(Outcome(state, ended.status, ticket.job.start, time.time()))
        # The next job must not follow this one onto a GPU that has just failed under it.
        if ended.status or not self._is_list:
            self._tickets.ledger.health.expire()
        self._on_end(Ended(ticket.work, ticket.job.id, state, ended))

    def _heed_requests(self) -> bool:
        """Whether a job has left the queue."""
        ends_all = False
        if self.list_presence:
            self.list_presence.keep_fresh()
            self.list_presence.mend()
            if ends_all := self.list_presence.is_cancelled:
                self.stopped_by = signal.SIGTERM
                self._tickets.backlog.clear()
        for command in self._commands.values():
            if not command.ending and (ends_all or command.ticket.presence.is_cancelled):
                self._end(command, "cancelled", "is cancelled")
            elif not command.ending and (other := self._lookout.preempted_for(command.ticket)):
                self._end(command, "preempted", f"is preempted for job {other}")
        cancelled = [ticket for ticket in self._tickets.waiting if ends_all or ticket.presence.is_cancelled]
        for ticket in cancelled:
            self._tickets.warn(f"job {ticket.job.id} is cancelled")
            self._leave_the_queue(ticket, Exit(CANCELLED))
        return bool(cancelled)

    def _end(self, command: _Command, ending: str, message: str) -> None:
        self._tickets.warn(f"job {command.ticket.job.id} {message}")
        command.ending, command.kill_at = ending, time.monotonic() + SECONDS_TO_END
        self._signal_all(command, signal.SIGTERM, signal.SIGCONT)

    def _signal_all(self, command: _Command, *numbers: int) -> None:
        marked = marked_processes(command.ticket.job.id, self._tickets.ledger)
        command.processes = processes.with_descendants(command.processes | marked)
        for number in numbers:
            for process in command.processes:
                process.signal(number)

    def _leave_the_queue(self, ticket: Ticket, ended: Exit) -> None:
        self._conclude(ticket, ended, "cancelled")
        ticket.is_over = True

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if number not in PASSED_ON:
            return
        is_heeded = signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        if is_heeded and (number in _ENDS_A_LIST or not self._is_list):
            self.stopped_by = number
            self._tickets.backlog.clear()
            for ticket in self._tickets.held.values():
                if not ticket.is_over and ticket.job.id not in self._commands:
                    self._leave_the_queue(ticket, Exit(128 + number, number == signal.SIGINT))
        if is_from_keyboard(received):
            self._keyboard = True
            return
        for command in self._commands.values():
            if self._is_list or command.pid is None:
                self._signal_all(command, number)
            else:
                with contextlib.suppress(PermissionError):  # it has become another user
                    os.kill(command.pid, number)
