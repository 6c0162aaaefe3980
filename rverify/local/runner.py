"""Drive the jobs of one `run`: start each when it gets its GPUs, record its outcome, and release it.

A job ends with the last process that its command left running. One thread does all this, and sleeps until a signal
comes: a job's pipe sends SIGIO when it is written to, and a child sends SIGCHLD when it ends.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from math import inf
from typing import NoReturn

from rverify.base.errors import RverifyError
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.store.job_record import EXIT_CANCELLED, Outcome, exit_status_of
from rverify.local.store.registration import JobRegistration
from rverify.local.supervise.background import daemonize
from rverify.local.supervise.spawn import FORWARDED_SIGNALS, Exit, exit_of, is_from_keyboard
from rverify.local.supervise.supervisor import RunningCommand, Supervisor
from rverify.local.system.signalling import GRACE_SECONDS

_SIGNALS_THAT_END_A_LIST = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_SECONDS_FOR_STRAGGLERS = 0.3
_SECONDS_BETWEEN_ORPHAN_CHECKS = 0.05


class Runner:
    """The event loop of one `run`, between its ledger and its commands.

    `on_outcome` is called once for each job, when its command has exited or it has left the queue. With `is_list`,
    each command is one of many. A detached list also has a `list_registration`, by which it can be cancelled.
    """

    def __init__(
        self,
        client: QueueClient,
        on_outcome: Callable[[OwnJob, Exit], None],
        *,
        is_list: bool = False,
        list_registration: JobRegistration | None = None,
    ) -> None:
        self.stop_signal: int | None = None  # the signal after which no more jobs were started
        self._client = client
        self._jobs = client.jobs
        self._on_outcome = on_outcome
        self._is_list = is_list
        self._list_registration = list_registration
        self._supervisor = Supervisor(is_list=is_list)
        self._commands = self._supervisor.commands
        self._saw_keyboard = False

    def run(self) -> None:
        """Return once every job has an outcome. The signals that are forwarded stay blocked afterwards."""
        self._loop(lambda: not self._jobs.backlog and all(map(self._has_only_orphans_left, self._jobs.all)))

    def wait_for_orphans(self, *, in_background: bool) -> None:
        """Hold the jobs' GPUs until their orphans end. With `in_background`, a fork waits and this returns at once."""
        if not self._jobs.by_id:
            return
        if not in_background:
            self._loop(lambda: not self._jobs.by_id)
            return
        with contextlib.suppress(OSError):  # if the fork fails, the pipes that the orphans inherited keep the jobs
            if os.fork() == 0:
                self._go_on_as_daemon()

    def _go_on_as_daemon(self) -> NoReturn:
        try:
            daemonize()
            self._jobs.adopt_after_fork()
            self._loop(lambda: not self._jobs.by_id)
        finally:
            os._exit(0)

    def _has_only_orphans_left(self, own: OwnJob) -> bool:
        """Return whether a job's command exited a moment ago or more, so that `run` may return without its orphans.

        The short delay lets child processes that are already exiting free the GPU first.
        """
        command = self._commands.get(own.id)
        if command is None or command.ending:
            return False
        return time.monotonic() > command.exited_at + _SECONDS_FOR_STRAGGLERS

    def _loop(self, is_done: Callable[[], bool]) -> None:
        client = self._client
        next_poll = 0.0
        while True:
            # 1. Deal with the signals and the processes.
            self._handle_pending_signals()
            self._start_commands()
            self._collect_exits()

            # 2. Look at the ledger, if someone has woken a job or the time has come.
            needs_sync = self._jobs.has_jobs_to_release
            if self._was_woken() or time.monotonic() >= next_poll:
                if client.poll() or self._jobs.can_submit_more:
                    needs_sync = True
                if self._obey_requests_to_end():
                    needs_sync = True
                next_poll = time.monotonic() + client.poller.interval

            # 3. Run a transaction.
            if needs_sync:
                client.sync()
                next_poll = min(next_poll, time.monotonic() + client.poller.interval)
            if is_done():
                return

            # 4. Sleep.
            if needs_sync:
                timeout = 0.0  # a job may just have got its GPUs
            elif any(command.has_exited or command.ending for command in self._commands.values()):
                timeout = _SECONDS_BETWEEN_ORPHAN_CHECKS  # an orphan's end may send this process no signal
            else:
                timeout = next_poll - time.monotonic()
            if received := self._supervisor.wait_for_signal(timeout):
                self._handle_signal(received)

    def _was_woken(self) -> bool:
        """Empty the pipes of all jobs, and return whether any had been written to."""
        registrations = [own.registration for own in self._jobs.all]
        if self._list_registration:
            registrations.append(self._list_registration)
        was_woken = False
        for registration in registrations:
            registration.wake_by_signal()
            if registration.pipe.was_woken():
                was_woken = True
        return was_woken

    # Commands

    def _start_commands(self) -> None:
        """Start the command of each job that has just got its GPUs."""
        client = self._client
        for own in self._jobs.all:
            if not own.has_started or own.is_over or own.id in self._commands:
                continue
            try:
                command = self._supervisor.start(
                    own.id,
                    own.command.argv,
                    client.environment_of(own),
                    mark=client.mark_of(own),
                    cpus=client.cpus_of(own),
                    descriptors=own.registration.descriptors,
                )
            except RverifyError as error:
                client.warn(str(error))
                self._record_outcome(own, Exit(getattr(error, "status", 2)), ending=None)
                own.is_over = True
            else:
                own.registration.list_processes(command.processes)

    def _collect_exits(self) -> None:
        """Record the outcome of each command that has exited, and mark its job as over once nothing of it is left."""
        wait_statuses = self._supervisor.reap()
        if wait_statuses:
            self._handle_pending_signals()  # a signal to the whole process group may be why they exited
        for job_id, wait_status in wait_statuses.items():
            ended = exit_of(wait_status, self._saw_keyboard)
            self._record_outcome(self._jobs.by_id[job_id], ended, self._commands[job_id].ending)
        self._supervisor.kill_overdue()
        for command in self._supervisor.search_for_orphans():
            own = self._jobs.by_id[command.job_id]
            if command.processes:
                own.registration.list_processes(command.processes)
            else:
                own.is_over = True

    def _record_outcome(self, own: OwnJob, ended: Exit, ending: str | None) -> None:
        state = ending or ("failed" if ended.status else "done")
        ended = ended._replace(status=exit_status_of(state, ended.status))
        own.registration.write_outcome(Outcome(state, ended.status, own.job.start, time.time()))
        # The next job must not follow this one onto a GPU that has just failed under it.
        if ended.status or not self._is_list:
            self._client.ledger.health.expire()
        self._on_outcome(own, ended)

    def _leave_queue(self, own: OwnJob, ended: Exit) -> None:
        self._record_outcome(own, ended, "cancelled")
        own.is_over = True

    # Requests from other processes

    def _obey_requests_to_end(self) -> bool:
        """End the jobs that are cancelled or preempted, and return whether any has left the queue."""
        is_list_cancelled = self._check_list()
        to_terminate = []
        for command in self._commands.values():
            if command.kill_at < inf:
                continue
            own = self._jobs.by_id[command.job_id]
            if is_list_cancelled or own.registration.is_cancelled:
                self._start_grace_period(command, "cancelled", "is cancelled")
                to_terminate.append(command)
            elif other := self._client.poller.preempted_for(own):
                self._start_grace_period(command, "preempted", f"is preempted for job {other}")
                to_terminate.append(command)
        self._supervisor.signal_all(to_terminate, signal.SIGTERM)
        cancelled = [own for own in self._jobs.waiting if is_list_cancelled or own.registration.is_cancelled]
        for own in cancelled:
            self._client.warn(f"job {own.id} is cancelled")
            self._leave_queue(own, Exit(EXIT_CANCELLED))
        return bool(cancelled)

    def _check_list(self) -> bool:
        """Keep a detached list's files in place. If it has been cancelled, drop its backlog and return True."""
        registration = self._list_registration
        if registration is None:
            return False
        registration.touch_files()
        registration.restore_files()
        if not registration.is_cancelled:
            return False
        self.stop_signal = signal.SIGTERM
        self._jobs.backlog.clear()
        return True

    def _start_grace_period(self, command: RunningCommand, ending: str, message: str) -> None:
        self._client.warn(f"job {command.job_id} {message}")
        command.ending = ending
        command.kill_at = time.monotonic() + GRACE_SECONDS

    # Signals to this process

    def _handle_pending_signals(self) -> None:
        for received in self._supervisor.pending_signals():
            self._handle_signal(received)

    def _handle_signal(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if number == signal.SIGTSTP:
            self._supervisor.suspend()
        if number not in FORWARDED_SIGNALS:
            return
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as SIGHUP is under nohup
        if not is_ignored and self._is_cancellation(received):
            self._cancel_all(received)
            return
        if not is_ignored and not self._is_list:
            self._start_no_more(number)
        if is_from_keyboard(received):
            self._saw_keyboard = True  # the command has had it from the terminal too
        else:
            self._supervisor.forward(number)

    def _is_cancellation(self, received: signal.struct_siginfo) -> bool:
        """Return whether a signal ends a list, or comes from the `run` of an enclosing job that is being ended."""
        if self._is_list and received.si_signo in _SIGNALS_THAT_END_A_LIST:
            return True
        return received.si_signo == signal.SIGTERM and received.si_pid in self._client.submission.enclosing_supervisors

    def _cancel_all(self, received: signal.struct_siginfo) -> None:
        """Send SIGTERM to every command. They may take their time to end, unless Ctrl-C is pressed again."""
        is_repeated = self.stop_signal is not None and is_from_keyboard(received)
        self._start_no_more(received.si_signo)
        for command in self._commands.values():
            command.ending = command.ending or "cancelled"
            if is_repeated:
                command.kill_at = time.monotonic()
        self._supervisor.signal_all(self._commands.values(), signal.SIGTERM)

    def _start_no_more(self, number: int) -> None:
        """Drop the backlog, and cancel every job whose command has not started. `number` is the signal received."""
        self.stop_signal = number
        self._jobs.backlog.clear()
        for own in self._jobs.all:
            if not own.is_over and own.id not in self._commands:
                self._leave_queue(own, Exit(128 + number, interrupted=number == signal.SIGINT))
