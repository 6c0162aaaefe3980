"""Drive the jobs of one `run`: start each when it gets its GPUs, end it when asked to, and release it.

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
from typing import TYPE_CHECKING, NoReturn

from rverify.formats.batch_options import EXIT_CANCELLED
from rverify.local.client.enclosing_job import is_sent_to_end_enclosing_job
from rverify.local.client.queue_client import QueueClient
from rverify.local.job_runs import JobRuns, Stop
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.supervise.background import daemonize, is_output_closed
from rverify.local.supervise.shutdown import is_shutdown
from rverify.local.supervise.spawn import FORWARDED_SIGNALS, Exit, exit_of, is_from_keyboard
from rverify.local.supervise.supervisor import Supervisor
from rverify.local.system.files import delaying_removal

if TYPE_CHECKING:
    from rverify.local.running_list import RunningList

_SIGNALS_THAT_END_A_RUN = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_SECONDS_FOR_STRAGGLERS = 0.3
_SECONDS_BETWEEN_ORPHAN_CHECKS = 0.05
_SECONDS_BETWEEN_READS = 0.1


class Runner:
    """The event loop of one `run`, between its ledger and its commands.

    `on_outcome` is called once for each job, when its command has exited for the last time or it has left the queue.
    With a `running_list`, each command is one of many.
    """

    def __init__(
        self,
        client: QueueClient,
        on_outcome: Callable[[OwnJob, Exit], None],
        running_list: RunningList | None = None,
        *,
        is_detached: bool,
    ) -> None:
        self._client = client
        self._jobs = client.jobs
        self._list = running_list
        self._is_detached = is_detached
        self._supervisor = Supervisor(is_list=running_list is not None, is_detached=is_detached)
        self._commands = self._supervisor.commands
        self._runs = JobRuns(client, self._supervisor, on_outcome)
        self._saw_keyboard = False

    @property
    def stop(self) -> Stop | None:
        """Return why no more jobs were started, or None if all were."""
        return self._runs.stop

    def run(self) -> None:
        """Return once every job has an outcome. The signals that are forwarded stay blocked afterwards."""
        self._loop(lambda: not self._has_more_to_submit() and all(map(self._has_only_orphans_left, self._jobs.all)))

    def wait_for_orphans(self, *, in_background: bool) -> None:
        """Hold the jobs' GPUs until their orphans end. With `in_background`, a fork waits and this returns at once."""
        if not self._jobs.by_id:
            return
        if not in_background:
            self._loop(lambda: not self._jobs.by_id)
            return
        self._client.ledger.health.cancel_query()  # a fork could not wait for its processes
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

    def _has_more_to_submit(self) -> bool:
        if not self._list or self.stop:
            return False
        # Even a list that turns out to be empty must not succeed before the jobs of its --after.
        return bool(self._jobs.backlog or self._list.is_reading or self._jobs.dependencies.job_ids)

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
            # 1. Deal with the signals, the processes and a list's input.
            self._handle_pending_signals()
            self._start_commands()
            self._collect_exits()
            has_new_lines = self._list is not None and self._list.read_more()
            if has_new_lines or (self._jobs.has_runs_to_log and not client.poller.failing_since):
                next_poll = 0.0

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
                self._sync_and_start()
                next_poll = min(next_poll, time.monotonic() + client.poller.interval)
            if is_done():
                return

            # 4. Sleep, unless the transaction may have left more to do.
            timeout = 0.0 if needs_sync else self._seconds_to_sleep(next_poll)
            if received := self._supervisor.wait_for_signal(timeout):
                self._handle_signal(received)

    def _sync_and_start(self) -> None:
        """Run a transaction, and start the jobs that it has placed before the old ledger.json is freed."""
        with delaying_removal(self._client.ledger.directory.json_files.ledger_path):
            self._client.sync()
            if any(own.has_started for own in self._without_commands()):
                self._handle_pending_signals()
                self._start_commands()

    def _seconds_to_sleep(self, next_poll: float) -> float:
        seconds = min(next_poll, self._runs.next_time_limit) - time.monotonic()
        if any(command.has_exited or command.ending for command in self._commands.values()):
            return min(seconds, _SECONDS_BETWEEN_ORPHAN_CHECKS)  # an orphan's end may send this process no signal
        if self._list and self._list.is_reading:
            return min(seconds, _SECONDS_BETWEEN_READS)  # nor does a line that arrives
        return seconds

    def _was_woken(self) -> bool:
        """Empty the pipes of all jobs, and return whether any had been written to."""
        registrations = [own.registration for own in self._jobs.all]
        if self._list:
            registrations.append(self._list.registration)
        was_woken = False
        for registration in registrations:
            registration.wake_by_signal()
            if registration.pipe.was_woken():
                was_woken = True
        return was_woken

    # Commands

    def _start_commands(self) -> None:
        """Start the command of each job that has just got its GPUs."""
        for own in self._without_commands():
            if own.has_started:
                if self._list:
                    self._list.note_start(own)
                self._runs.start(own)

    def _collect_exits(self) -> None:
        """Act on each command that has exited, and on what it has left running."""
        wait_statuses = self._supervisor.reap()
        if wait_statuses:
            self._handle_pending_signals()  # a signal to the whole process group may be why they exited
        for job_id, wait_status in wait_statuses.items():
            ended = exit_of(wait_status, self._saw_keyboard)
            if self._list and ended.status == 128 + signal.SIGPIPE and is_output_closed():
                # As after `| head`: each further line would die at its first output.
                self._start_no_more(Stop(signal.SIGPIPE))
                self._empty_queue(signal.SIGPIPE)
            self._runs.note_exit(self._jobs.by_id[job_id], ended, self._commands[job_id].ending)
        self._runs.follow_processes()

    def _without_commands(self) -> list[OwnJob]:
        """Return the jobs that wait, or have just got their GPUs."""
        return [own for own in self._jobs.all if not own.is_over and own.id not in self._commands]

    # Requests from other processes

    def _obey_requests_to_end(self) -> bool:
        """End the jobs that are cancelled, preempted or over their booking. Return whether any has left the queue."""
        warn = self._client.warn
        ends_all = self._must_end_all()
        cancelled = []
        preempted = []
        for command in self._commands.values():
            if command.kill_at < inf:
                continue
            own = self._jobs.by_id[command.job_id]
            if ends_all or own.registration.is_cancelled:
                warn(f"job {own.id} is cancelled")
                cancelled.append(command)
            elif own.forced_end:
                self._client.watcher.announce_end(own, own.forced_end)
                self._runs.end([command], own.forced_end.state)
            elif other := self._client.poller.preempted_for(own):
                warn(f"job {own.id} is preempted for job {other}")
                preempted.append(command)
        self._runs.end(cancelled, "cancelled")
        self._runs.end(preempted, "preempted")

        failure = self._jobs.dependencies.failure
        leaving = [own for own in self._jobs.waiting if ends_all or own.registration.is_cancelled]
        for own in leaving:
            warn(f"job {own.id} is cancelled, because {failure}" if failure else f"job {own.id} is cancelled")
            self._runs.leave_queue(own, Exit(EXIT_CANCELLED))
        return bool(leaving)

    def _must_end_all(self) -> bool:
        """Return whether the whole list is cancelled, or a job of --after has failed. Nothing more is then started."""
        if self._list:
            self._list.keep_up()
        is_list_cancelled = self._list is not None and self._list.registration.is_cancelled
        if not is_list_cancelled and not self._jobs.dependencies.failure:
            return False
        self._start_no_more(Stop(signal.SIGTERM))
        return True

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
        if self._is_detached and not self._list and self._supervisor.is_from_a_job(received):
            return  # a script that cleans up with `kill 0` reaches this process too, since it leads the group
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as SIGHUP is under nohup
        if not is_ignored and (state := self._state_imposed_by(received)):
            self._end_all(received, state)
            return
        if not is_ignored and not self._list:
            if number in _SIGNALS_THAT_END_A_RUN:
                self._start_no_more(Stop(number))
            self._empty_queue(number)
        if is_from_keyboard(received):
            self._saw_keyboard = True  # the command has had it from the terminal too
        else:
            self._supervisor.forward(number)

    def _state_imposed_by(self, received: signal.struct_siginfo) -> str | None:
        """Return the state in which a signal ends all jobs, or None if it is just passed on."""
        submission = self._client.submission
        origin = self._client.ledger.directory.origin
        if received.si_signo == signal.SIGTERM and is_sent_to_end_enclosing_job(received.si_pid, submission, origin):
            return "cancelled"
        if is_shutdown(received, detached=self._is_detached):
            return "interrupted"
        if self._list and received.si_signo in _SIGNALS_THAT_END_A_RUN:
            return "cancelled"
        return None

    def _end_all(self, received: signal.struct_siginfo, state: str) -> None:
        """Send SIGTERM to every command. SIGKILL follows only after --grace, or if Ctrl-C is pressed again."""
        grace = self._client.submission.batch.grace
        if self.stop and is_from_keyboard(received):
            grace = 0
        self._start_no_more(Stop(received.si_signo, state))
        self._empty_queue(received.si_signo)
        for command in self._commands.values():
            command.ending = command.ending or state
            if grace is not None:
                command.kill_at = min(command.kill_at, time.monotonic() + grace)
        self._supervisor.signal_all(self._commands.values(), signal.SIGTERM)

    def _start_no_more(self, stop: Stop) -> None:
        """Drop a list's backlog and the rest of its input, and run no job again."""
        self._runs.stop = self._runs.stop or stop
        self._jobs.backlog.clear()
        if self._list:
            self._list.stop()

    def _empty_queue(self, number: int) -> None:
        """End every job whose command has not started, as the signal `number` would have ended it."""
        for own in self._without_commands():
            self._runs.leave_queue(own, Exit(128 + number, interrupted=number == signal.SIGINT))
