"""Run one command as a Flux job: the work of `rverify run --uri URI -- COMMAND`."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rverify.base.errors import RverifyError
from rverify.plugins.fluxcore.queue import ending, records
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.flux_jobs import FluxJob, FluxJobs, Outcome, format_id
from rverify.plugins.fluxcore.queue.records import Record
from rverify.plugins.fluxcore.queue.signals import Signals
from rverify.plugins.fluxcore.queue.streams import (
    STDIN,
    Event,
    InputSender,
    Output,
    OutputWatch,
    watch_eventlog,
    write_output,
)
from rverify.plugins.fluxcore.queue.submitter import RefusedError, Submitter

_SECONDS_FOR_THE_SCHEDULER = 5  # under --no-wait, how long to wait for a scheduler that gives no reason
_SECONDS_BETWEEN_POLLS = 0.02
_SECONDS_BETWEEN_LOOKS = 1  # how often to check why the job waits, and whether the terminal is ours again

Say = Callable[[str], None]


class NoRoomError(RverifyError):
    """A job with --no-wait cannot start now."""

    status = 75  # EX_TEMPFAIL


class OneJob:
    """A job that has been submitted. `argv` is its command, encoded."""

    def __init__(self, submitter: Submitter, argv: Sequence[str], rerun_of: str | None = None) -> None:
        self._submitter = submitter
        self._connection = submitter.connection
        self._flux_jobs = FluxJobs(submitter.connection)
        self._placeholder = None
        self._run: int | None  # the latest

        record = Record(records.RUN, argv=argv, rerun_of=rerun_of)
        if submitter.settings.may_run_again:
            self._placeholder = submitter.submit_placeholder(record._replace(role=records.PLACEHOLDER))
            self._submit_run(record._replace(placeholder=self._placeholder))
            if submitter.detached:
                submitter.hand_over()
        else:
            self._run = submitter.submit_plain_job(record)
        own_id = self._placeholder or self._run
        assert own_id is not None
        self.id = format_id(own_id)
        self._flux_jobs.get(self._run or own_id)  # so that the next command finds it listed

    def require_start(self) -> None:
        """Wait until the scheduler has decided. If the job has to wait, cancel it and raise NoRoomError."""
        if self._run is None:
            return
        deadline = time.monotonic() + _SECONDS_FOR_THE_SCHEDULER
        job = self._flux_jobs.get(self._run)
        while _is_pending(job) and not _why_pending(job) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            job = self._flux_jobs.get(self._run)
        if not _is_pending(job):
            return
        # Hold it first. If it has started just now, it must go on, and not be killed.
        ending.set_urgency(self._connection, self._run, ending.HELD)
        time.sleep(_SECONDS_BETWEEN_POLLS)
        if _is_pending(self._flux_jobs.get(self._run)):
            job_ids = [job_id for job_id in (self._placeholder, self._run) if job_id]
            ending.cancel_all(self._connection, job_ids)
            self._flux_jobs.wait_for(job_ids)
            self._submitter.hand_over()
            raise NoRoomError(f"the job cannot start now: {_why_pending(job) or 'the scheduler has not started it'}")

    def attach(self, signals: Signals, warn: Say, on_wait: Say) -> Outcome:
        """Pass on the job's input, output and signals, run it again as its options ask, and return how it ended."""
        if self._placeholder:
            self._flux_jobs.on_end(self._placeholder, self._on_placeholder_ended)
            if self._run is None:  # a job of --after had failed already
                cause = self._flux_jobs.get_when_ended(self._placeholder).cause
                warn(f"job {self.id} ended in the state cancelled ({cause})")
        outcome = Outcome("cancelled", 128 + signal.SIGTERM)
        while self._run is not None:
            attachment = _Attachment(self._connection, self._flux_jobs, self._run, signals)
            run = attachment.wait(lambda reason: on_wait(f"job {self.id} waits: {reason}"))
            if run is None:
                outcome = Outcome("cancelled", 128 + signal.SIGPIPE)
                break
            assert run.outcome is not None
            outcome = run.outcome
            if attachment.was_signalled:
                break
            next_run = None if self._was_cancelled() else run.next_run()
            cause = run.cause or f"exit status {outcome.exit_status}"
            how_it_ended = f"job {self.id} ended in the state {outcome.state} ({cause})"
            if next_run is None:
                if run.exception:  # otherwise the command's own exit status says enough
                    warn(how_it_ended)
                break
            warn(f"{how_it_ended}, and is queued again")
            self._submit_run(next_run)
        if self._placeholder:
            ending.end_placeholder(self._connection, self._placeholder, outcome)
            self._submitter.hand_over()
        return outcome

    def _submit_run(self, record: Record) -> None:
        assert self._placeholder is not None
        try:
            self._run = self._submitter.submit_run(record)
        except RefusedError as error:
            ending.end_placeholder(self._connection, self._placeholder, Outcome("failed", error.status))
            self._submitter.hand_over()
            raise
        if self._run and self._was_cancelled():
            ending.cancel_all(self._connection, [self._run])

    def _was_cancelled(self) -> bool:
        return self._placeholder is not None and self._flux_jobs.get(self._placeholder).outcome is not None

    def _on_placeholder_ended(self, _entry: Mapping[str, Any]) -> None:
        if self._run is not None:
            ending.cancel_all(self._connection, [self._run])


class _Attachment:
    """The link between this process and one run."""

    def __init__(self, connection: Connection, flux_jobs: FluxJobs, job_id: int, signals: Signals) -> None:
        self.was_signalled = False
        self._connection = connection
        self._flux_jobs = flux_jobs
        self._id = job_id
        self._signals = signals
        self._entry: Mapping[str, Any] | None = None  # once it has ended
        self._has_more_output = True
        self._is_output_closed = False  # this process can no longer write to its stdout or stderr
        self._input: InputSender | None = None  # once its shell is up
        self._has_task = False
        flux_jobs.on_end(job_id, self._on_end)
        self._output_watch = OutputWatch(self._connection, job_id, self._on_output)
        watch_eventlog(self._connection, job_id, "guest.exec.eventlog", self._on_shell_event)

    def wait(self, on_wait: Say) -> FluxJob | None:
        """Serve the run until it has ended, and return it. `on_wait` is told once why it waits, if it has to.

        If its output cannot be written, cancel it and return None at once. Flux may have much more of that to deliver.
        """
        has_told = False
        while self._entry is None or self._has_more_output:
            readers = [self._signals.descriptor]
            if self._input and self._input.wants_input:
                readers.append(STDIN)
            ready = self._connection.poll(_SECONDS_BETWEEN_LOOKS, readers)
            if self._is_output_closed:
                self._cancel(signal.SIGPIPE)
                return None
            for number in self._signals.take():
                self._on_signal(number)
            if self._input and STDIN in ready:
                self._input.send_more()
            if not (self._input or has_told) and (reason := _why_pending(self._flux_jobs.get(self._id))):
                on_wait(reason)
                has_told = True
        return self._flux_jobs.with_records([self._entry])[0]

    def _on_signal(self, number: int) -> None:
        """Pass a signal on to the command. If that has not started, the job leaves the queue."""
        self.was_signalled = True
        if not self._has_task and self._flux_jobs.get(self._id).has_started:
            # The command may be running already, and Flux drops a signal that comes before it is.
            self._connection.poll_until(lambda: self._has_task or self._entry is not None)
        if self._has_task:
            ending.send_signal(self._connection, self._id, number)
        else:
            self._cancel(number)

    def _cancel(self, number: int) -> None:
        """Cancel the run, with the exit status of a command that died of this signal."""
        ending.add_memos(self._connection, self._id, {records.EXIT_STATUS_MEMO: 128 + number})
        ending.cancel_all(self._connection, [self._id])

    def _on_shell_event(self, event: Event | None) -> None:
        if event and event["name"] == "shell.init":
            self._input = InputSender(self._connection, event["context"]["service"], event["context"]["leader-rank"])
        elif event and event["name"] == "shell.start":
            self._has_task = True

    def _on_output(self, output: Output | None) -> None:
        if output is None:
            self._has_more_output = False
        elif not self._is_output_closed:
            self._is_output_closed = not write_output(output)

    def _on_end(self, entry: Mapping[str, Any]) -> None:
        self._entry = entry
        self._output_watch.job_has_ended()


def _is_pending(job: FluxJob) -> bool:
    return job.is_active and not job.has_started


def _why_pending(job: FluxJob) -> str | None:
    """Return why a job waits, if Flux or its scheduler says."""
    if not _is_pending(job):
        return None
    if job.entry.get("dependencies"):
        return f"dependency: {', '.join(job.entry['dependencies'])}"
    reason: str | None = job.entry.get("annotations", {}).get("sched", {}).get("reason_pending")
    return reason
