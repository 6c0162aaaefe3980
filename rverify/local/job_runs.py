"""Take each job that has its GPUs through one *run* of its command, and decide what follows.

After a run the job either gets its outcome, or waits again for a retry or a requeue. It keeps its id and its record
meanwhile, and the record gets no outcome until the last run. So `wait` and `--after` see only that one.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection
from math import inf
from typing import NamedTuple

from rverify.base.errors import RverifyError, UnavailableError
from rverify.base.units import format_duration
from rverify.formats.batch_options import EXIT_CANCELLED, exit_status_of
from rverify.local.client.confinement import plan_for, refusal
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.store.dependencies import describe_ending
from rverify.local.store.job_record import Outcome
from rverify.local.supervise.spawn import Exit, PreparationError
from rverify.local.supervise.supervisor import RunningCommand, Supervisor


class Stop(NamedTuple):
    """The cause for which a `run` starts nothing more."""

    signal: int  # the one that it received, or SIGTERM
    state: str = "cancelled"  # of the jobs that this ends; `interrupted` at a shutdown


class JobRuns:
    """The runs of one process's jobs. `on_outcome` is called once for each job, when it gets its outcome."""

    def __init__(self, client: QueueClient, supervisor: Supervisor, on_outcome: Callable[[OwnJob, Exit], None]) -> None:
        self.stop: Stop | None = None
        self._client = client
        self._jobs = client.jobs
        self._batch = client.submission.batch
        self._supervisor = supervisor
        self._on_outcome = on_outcome
        self._to_repeat: dict[str, Outcome] = {}  # by job: a run that has ended, while some of its processes are left

    @property
    def next_time_limit(self) -> float:
        """Return when the next time limit runs out, on the monotonic clock."""
        commands = self._supervisor.commands.values()
        return min((command.limit_at for command in commands if command.kill_at == inf), default=inf)

    def start(self, own: OwnJob) -> None:
        """Start the command of a job that has just got its GPUs."""
        client = self._client
        if own.registration.is_cancelled:
            client.warn(f"job {own.id} is cancelled")
            self.leave_queue(own, Exit(EXIT_CANCELLED))
            return
        try:
            plan = plan_for(client, own)
            command = self._supervisor.start(
                own.id,
                own.command.argv,
                client.environment_of(own, confined_to=plan.accessible if plan else None),
                mark=client.mark_of(own),
                cpus=client.cpus_of(own),
                descriptors=own.registration.descriptors,
                log=own.registration.log,
                prepare=plan.enter if plan else None,
            )
        except RverifyError as error:
            is_refused = isinstance(error, (UnavailableError, PreparationError))
            client.warn(refusal(f"job {own.id}", error) if is_refused else str(error))
            self.note_exit(own, Exit(getattr(error, "status", 2)), ending=None)
            self._finish(own)
            return
        own.registration.list_processes(command.processes)
        if self._batch.time_limit:
            command.limit_at = time.monotonic() + self._batch.time_limit

    def note_exit(self, own: OwnJob, ended: Exit, ending: str | None) -> None:
        """Record the outcome of a job whose command has exited, unless it is to be run again."""
        state = ending or ("failed" if ended.status else "done")
        # The next job must not follow this one onto a GPU that has just failed under it.
        if state != "done" or not self._jobs.list_registration:
            self._client.ledger.health.expire()
        if self._batch.runs_again_after(state, own.retries_used) and not self.stop:
            self._to_repeat[own.id] = self._outcome_of(own, state, ended.status)
        else:
            self._record_outcome(own, state, ended)

    def follow_processes(self) -> None:
        """Enforce the time limits and the grace periods, and finish each run of which no process is left."""
        supervisor = self._supervisor
        for command in supervisor.search_for_orphans():
            own = self._jobs.by_id[command.job_id]
            if not command.processes:
                self._finish(own)
                continue
            own.registration.list_processes(command.processes)
            if own.id in self._to_repeat and command.kill_at == inf:  # the next run must not find these still at work
                self.end([command], self._to_repeat[own.id].state)
        now = time.monotonic()
        if now >= self.next_time_limit:
            self._end_at_time_limit(now)
        supervisor.kill_overdue(self._client.poller.supervisors_of_children)

    def end(self, commands: Collection[RunningCommand], ending: str) -> None:
        """Send these commands SIGTERM, and have SIGKILL follow after the grace period."""
        self._supervisor.signal_all(commands, signal.SIGTERM)
        kill_at = time.monotonic() + self._batch.grace_seconds
        for command in commands:
            command.ending = command.ending or ending
            command.kill_at = min(command.kill_at, kill_at)

    def leave_queue(self, own: OwnJob, ended: Exit) -> None:
        """End a job that has no command running."""
        self._record_outcome(own, self.stop.state if self.stop else "cancelled", ended)
        own.is_over = True

    def _end_at_time_limit(self, now: float) -> None:
        commands = self._supervisor.commands.values()
        overdue = [command for command in commands if now >= command.limit_at and command.kill_at == inf]
        limit = format_duration(self._batch.time_limit or 0)
        for command in overdue:
            self._client.warn(f"job {command.job_id} has reached its time limit of {limit}")
        self.end(overdue, "timed-out")

    def _finish(self, own: OwnJob) -> None:
        """Let a job go, or queue it again, now that no process of its run is left."""
        outcome = self._to_repeat.pop(own.id, None)
        if outcome is None:
            own.is_over = True
        elif self.stop or own.registration.is_cancelled:
            self.leave_queue(own, Exit(EXIT_CANCELLED))
        else:
            own.wait_again(outcome)
            self._client.warn(self._describe_restart(own, outcome))

    def _describe_restart(self, own: OwnJob, outcome: Outcome) -> str:
        if outcome.state == "preempted":
            return f"job {own.id} is queued again"
        what = f"job {own.id} {describe_ending(outcome.state)}, with exit status {outcome.exit_status}"
        return f"{what}. It is queued for retry {own.retries_used} of {self._batch.retries}"

    def _outcome_of(self, own: OwnJob, state: str, command_status: int) -> Outcome:
        now = self._jobs.follow_clock()  # this can move the job's start
        return Outcome(state, exit_status_of(state, command_status), own.job.start, now)

    def _record_outcome(self, own: OwnJob, state: str, ended: Exit) -> None:
        outcome = self._outcome_of(own, state, ended.status)
        own.registration.write_outcome(outcome)
        self._on_outcome(own, ended._replace(status=outcome.exit_status))
