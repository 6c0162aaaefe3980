"""Run a list of commands as Flux jobs: the work of `rverify run --uri URI --each FILE`."""

from __future__ import annotations

import signal
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rverify.formats.command_list import ListLine, ListReader
from rverify.formats.list_progress import ListProgress
from rverify.plugins.fluxcore.queue import ending, records
from rverify.plugins.fluxcore.queue.connection import Reply
from rverify.plugins.fluxcore.queue.flux_jobs import FluxJob, FluxJobs, Outcome, format_id
from rverify.plugins.fluxcore.queue.folding import count_line, line_of, outcome_of_list
from rverify.plugins.fluxcore.queue.records import Record
from rverify.plugins.fluxcore.queue.signals import SIGNALS_THAT_END_A_LIST, Signals
from rverify.plugins.fluxcore.queue.streams import Output, OutputWatch, write_output
from rverify.plugins.fluxcore.queue.submitter import Submitter, is_harmless

_MAX_SUBMISSIONS_AT_ONCE = 24  # with 32, Flux starts a second validator, and lines could change places
_MAX_LINES_READ_AHEAD = 10_000
_MIN_LINES_IN_THE_QUEUE = 4
_SECONDS_OF_STARTS_IN_THE_QUEUE = 2
_SECONDS_BETWEEN_UPDATES = 1
_EXIT_BAD_INPUT = 2


@dataclass
class _Run:
    """A run in the foreground that has not ended, or whose output has not."""

    record: Record
    earlier: list[FluxJob] = field(default_factory=list)  # the runs of its line before it
    has_started: bool = False
    has_more_output: bool = True
    entry: Mapping[str, Any] | None = None  # once it has ended


class ListRun:
    """A list whose placeholder has been submitted. `reader` gives the lines after `lines`, if there may be any.

    A detached list is put into Flux's queue whole, so that it needs nothing else. In the foreground only a few lines
    wait there at a time, so that other people's jobs get their turns.
    """

    def __init__(
        self,
        submitter: Submitter,
        argv: Sequence[str],
        lines: Sequence[ListLine],
        reader: ListReader | None = None,
        rerun_of: str | None = None,
    ) -> None:
        self.progress = ListProgress(len(lines))
        self.stop_signal: int | None = None  # the signal after which no more lines were started
        self.was_signalled = False  # that signal came to this process, and does not stand for `cancel`
        self.refusal: str | None = None  # why Flux accepted no more lines
        self._submitter = submitter
        self._connection = submitter.connection
        self._flux_jobs = FluxJobs(submitter.connection)
        self._reader = reader
        self._backlog = deque(lines)
        self._last_stored_line = lines[-1].number if lines else 0  # the placeholder keeps the lines up to this one
        self._refused_lines: list[ListLine] = []
        self._is_stopped = False
        self._is_output_closed = False  # this process can no longer write to its stdout or stderr
        self._submissions_under_way = 0
        self._submitted: list[int] = []
        self._runs: dict[int, _Run] = {}
        self._waiting_count = 0  # of `_runs`
        self._recent_starts: deque[float] = deque()

        stored = records.store_lines(lines)
        record = Record(records.PLACEHOLDER, argv=argv, is_list=True, lines=stored, rerun_of=rerun_of)
        self._placeholder = submitter.submit_placeholder(record._replace(is_input_open=self._is_input_open))
        self._flux_jobs.on_end(self._placeholder, self._on_placeholder_ended)
        self.id = format_id(self._placeholder)

    def run(self, signals: Signals, on_progress: Callable[[ListProgress], None]) -> Outcome | None:
        """Submit all lines. In the foreground, also pass on their output, and return how the list ended."""
        self._serve_until(
            lambda: not self._has_lines_to_submit and not self._submissions_under_way, signals, on_progress
        )
        self._keep_unsent_lines()
        input_status = _EXIT_BAD_INPUT if self._reader and self._reader.error else 0
        ending.add_memos(self._connection, self._placeholder, {records.SUBMITTED_MEMO: input_status})
        if self._submitter.detached and not self.stop_signal:
            follow_up = self._submitter.submit_final_follow_up(self._placeholder, self._submitted)
            self._submitter.hand_over()
            self._flux_jobs.get(follow_up)  # so that the next command finds the whole list listed
            return None

        self._serve_until(lambda: not self._runs and not self._submissions_under_way, signals, on_progress)
        if self.stop_signal:
            outcome = Outcome("cancelled", 128 + self.stop_signal)
        else:
            outcome = outcome_of_list(self.progress, input_status)
            ending.end_placeholder(self._connection, self._placeholder, outcome)
        self._submitter.hand_over()
        return outcome

    def failed_dependency(self) -> str | None:
        """Return the cause, if the list has been cancelled because a job of `--after` did not succeed."""
        if not (self.stop_signal and self._submitter.settings.batch.after):
            return None
        placeholder = self._flux_jobs.get_when_ended(self._placeholder)
        return placeholder.cause if placeholder.exception == "dependency" else None

    def _serve_until(
        self, is_done: Callable[[], bool], signals: Signals, on_progress: Callable[[ListProgress], None]
    ) -> None:
        while True:
            for number in signals.take():
                self._on_signal(number)
            if self._is_output_closed:
                self._stop(signal.SIGPIPE)
            self._read_more()
            self._submit_more()
            on_progress(self.progress)
            if is_done():
                return
            readers = [signals.descriptor]
            if self._reader and self._wants_more_lines:
                readers.append(self._reader.fileno())
            self._connection.poll(_SECONDS_BETWEEN_UPDATES, readers)

    # Submission

    @property
    def _is_input_open(self) -> bool:
        return self._reader is not None and not self._reader.is_at_end and not self._is_stopped

    @property
    def _wants_more_lines(self) -> bool:
        return self._is_input_open and len(self._backlog) < _MAX_LINES_READ_AHEAD

    @property
    def _has_lines_to_submit(self) -> bool:
        return not self._is_stopped and bool(self._backlog or self._is_input_open)

    def _read_more(self) -> None:
        if self._reader and self._wants_more_lines:
            lines = self._reader.read()
            self._backlog += lines
            self.progress.total += len(lines)
        self.progress.is_input_open = self._is_input_open

    def _submit_more(self) -> None:
        while self._backlog and not self._is_stopped and self._has_room():
            line = self._backlog.popleft()
            argv = [records.encode_word(word) for word in line.argv]
            record = Record(records.RUN, self._submitter.settings, argv, self._placeholder, line.number)
            self._submit(_Run(record))

    def _has_room(self) -> bool:
        """Return whether to submit another line now. Enough wait in the queue to keep up with how fast lines start."""
        if self._submissions_under_way >= _MAX_SUBMISSIONS_AT_ONCE:
            return False
        if self._submitter.detached:
            return True
        while self._recent_starts and self._recent_starts[0] < time.monotonic() - _SECONDS_OF_STARTS_IN_THE_QUEUE:
            self._recent_starts.popleft()
        return self._waiting_count + self._submissions_under_way < _MIN_LINES_IN_THE_QUEUE + len(self._recent_starts)

    def _submit(self, run: _Run) -> None:
        self._submissions_under_way += 1
        self._submitter.send_run(run.record, partial(self._on_submitted, run))

    def _on_submitted(self, run: _Run, reply: Reply) -> None:
        self._submissions_under_way -= 1
        if reply.error:
            self._on_refused(run, reply)
            return
        job_id = reply.payload
        self._submitted.append(job_id)
        if not self._submitter.detached:
            self._runs[job_id] = run
            self._waiting_count += 1
            watch = OutputWatch(self._connection, job_id, partial(self._on_output, job_id))
            self._flux_jobs.on_end(job_id, partial(self._on_end, job_id, watch))
        if self.stop_signal:
            ending.cancel_all(self._connection, [job_id])

    def _on_refused(self, run: _Run, reply: Reply) -> None:
        if run.earlier:
            self._count(run.earlier)
        else:
            self._refused_lines += records.lines_of(run.record)
        if is_harmless(reply):  # a job of --after has failed, and Flux has cancelled the placeholder
            self._stop(signal.SIGTERM)
        else:
            self._is_stopped = True
            self.refusal = reply.payload

    def _keep_unsent_lines(self) -> None:
        unsent = [line for line in (*self._refused_lines, *self._backlog) if line.number > self._last_stored_line]
        if unsent and not self.refusal:  # a queue that takes no jobs would not take this one either
            self._submitter.keep_unsent(self._placeholder, unsent)

    # Runs in the foreground

    def _on_output(self, job_id: int, output: Output | None) -> None:
        run = self._runs[job_id]
        if not run.has_started:  # the output begins with a header, and ends even if the job never starts
            run.has_started = True
            self._waiting_count -= 1
            self._recent_starts.append(time.monotonic())
        if output is None:
            run.has_more_output = False
            self._finish_if_over(job_id)
        elif not write_output(output):
            self._is_output_closed = True

    def _on_end(self, job_id: int, watch: OutputWatch, entry: Mapping[str, Any]) -> None:
        watch.job_has_ended()
        self._runs[job_id].entry = entry
        self._finish_if_over(job_id)

    def _finish_if_over(self, job_id: int) -> None:
        run = self._runs[job_id]
        if run.entry is None or run.has_more_output:
            return
        del self._runs[job_id]
        job = FluxJob(run.entry, run.record, records.lines_of(run.record)[0].text)
        next_run = job.next_run()
        if next_run and not self._is_stopped:
            self._submit(_Run(next_run, [*run.earlier, job]))
        else:
            self._count([*run.earlier, job])

    def _count(self, runs: Sequence[FluxJob]) -> None:
        count_line(self.progress, line_of(runs, runs[-1].outcome))

    # Signals and cancellation

    def _on_signal(self, number: int) -> None:
        if number not in SIGNALS_THAT_END_A_LIST:
            self._signal_all(number)
        elif not self.stop_signal:
            self.was_signalled = True
            self._stop(number)
        elif number == signal.SIGINT:  # a second Ctrl-C
            self._signal_all(signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for job_id, run in self._runs.items():
            if run.has_started:
                ending.send_signal(self._connection, job_id, number)

    def _on_placeholder_ended(self, entry: Mapping[str, Any]) -> None:
        outcome = FluxJob(entry).outcome
        if outcome and outcome.state == "cancelled":  # otherwise it has ended because the last line has
            self._stop(signal.SIGTERM)

    def _stop(self, number: int) -> None:
        """Start no more lines, and cancel the list with those that it has submitted."""
        if self.stop_signal:
            return
        self.stop_signal = number
        self._is_stopped = True
        ending.end_placeholder(self._connection, self._placeholder, Outcome("cancelled", 128 + number))
        # The newest go first, so that none starts on a GPU that a cancelled one frees.
        job_ids = self._submitted if self._submitter.detached else list(self._runs)
        ending.cancel_all(self._connection, job_ids[::-1])
