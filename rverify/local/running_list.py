"""Feed the lines of a list to the queue as they are read, and keep count of them in memory and on the disk."""

from __future__ import annotations

from collections.abc import Callable

from rverify.base.text import shortened
from rverify.formats.command_list import ListLine, ListReader
from rverify.formats.list_progress import MAX_TEXT_OF_A_FAILURE, FailedLine, ListProgress
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.ledger.submission import CommandLine, NewList
from rverify.local.store.job_record import Outcome
from rverify.local.store.list_files import ListFiles
from rverify.local.store.registration import JobRegistration
from rverify.local.supervise.spawn import Exit

# A pipe is read ahead of the jobs, so that `rerun` knows its lines. These limits are for one that never ends.
_MAX_LINES_AHEAD = 100_000
_MAX_BYTES_AHEAD = 16 << 20


def command_of_line(list_name: str, line: ListLine) -> CommandLine:
    """Return the command for one line of a list."""
    return CommandLine(f"{list_name}:{line.number}", line.text, line.argv, line.number)


class RunningList:
    """The list that this process runs. `lines` have been read, and `reader` gives any others. Call `submit` first."""

    registration: JobRegistration  # the list's own
    _files: ListFiles

    def __init__(
        self,
        client: QueueClient,
        name: str,
        lines: list[ListLine],
        reader: ListReader | None,
        on_progress: Callable[[ListProgress], None],
    ) -> None:
        self.progress = ListProgress(total=0, is_input_open=reader is not None and not reader.is_at_end)
        self.has_bad_input = False
        self._client = client
        self._name = name
        self._first_lines = lines
        self._reader = reader if self.progress.is_input_open else None  # None once nothing more is to be read
        self._on_progress = on_progress
        self._is_stopped = False
        self._can_store = True
        self._bytes_ahead = 0  # of the lines that have not ended

    @property
    def is_reading(self) -> bool:
        """Return whether more lines may come."""
        return self._reader is not None

    def submit(self, whole_list: CommandLine, *, with_logs: bool) -> JobRegistration:
        """Register the list, store its lines and submit the first. Return the list's registration."""
        self._add_to_backlog(self._first_lines)
        self.registration = self._client.submit_list(NewList(whole_list, self._create_files), with_logs=with_logs)
        return self.registration

    def read_more(self) -> bool:
        """Add the lines that have arrived to the backlog, and return whether there were any. This never waits."""
        if self._client.jobs.backlog_refusal:
            self._reader = None
        total_before = self.progress.total
        while self._reader and self._has_room_ahead():
            reader = self._reader
            lines = reader.read()
            if not lines and not reader.is_at_end:
                break
            if reader.is_at_end:
                self._reader = None
                self.progress.is_input_open = False
            if reader.error:
                self.has_bad_input = True
                self._client.warn(f"{reader.error}. The list is read no further")
            self._store(lines, is_at_end=reader.is_at_end and not reader.error)
            self._add_to_backlog(lines)
        return self.progress.total > total_before

    def stop(self) -> None:
        """Read no more lines, and count those that have not started as not run."""
        self._reader = None
        self._is_stopped = True

    def note_start(self, own: OwnJob) -> None:
        """Note that a line has started. The list starts with its first."""
        if self.registration.record.start is None:
            self.registration.write_start(own.job.start)

    def note_outcome(self, own: OwnJob, ended: Exit) -> None:
        """Count a line that has ended for good."""
        assert own.outcome is not None
        command = own.command
        self._bytes_ahead -= len(command.text)
        if self._is_stopped and not own.has_started and not own.restarts:
            return
        self._files.note_end(command.line_number, has_succeeded=ended.status == 0)
        if ended.status == 0:
            self.progress.succeeded += 1
        else:
            text = shortened(command.text, MAX_TEXT_OF_A_FAILURE)
            self.progress.failures.append(
                FailedLine(command.line_number, own.id, own.outcome.state, ended.status, text)
            )
        self._on_progress(self.progress)

    def keep_up(self) -> None:
        """Write back any of the list's files that were deleted, put its progress on the disk, and report it."""
        self._on_progress(self.progress)
        self.registration.touch_files()
        self.registration.restore_files()
        self._files.flush()

    def finish(self, outcome: Outcome) -> None:
        """Store how the list has ended."""
        self._files.flush(at_once=True)
        self.registration.write_outcome(outcome)

    def _create_files(self, list_id: str) -> None:
        self._files = ListFiles(self._client.ledger.directory.job_files, list_id)
        self._files.add(self._first_lines, is_at_end=not self.is_reading)
        self._files.flush()

    def _store(self, lines: list[ListLine], *, is_at_end: bool) -> None:
        if not self._can_store:
            return
        try:
            self._files.add(lines, is_at_end=is_at_end)
        except OSError as error:
            self._can_store = False
            self._client.warn(f"cannot store more lines: {error.strerror}. They will run, but `rerun` will lack them")

    def _add_to_backlog(self, lines: list[ListLine]) -> None:
        commands = [command_of_line(self._name, line) for line in lines]
        self._client.jobs.backlog.extend(commands)
        self._bytes_ahead += sum(len(command.text) for command in commands)
        self.progress.total += len(commands)

    def _has_room_ahead(self) -> bool:
        return self.progress.remaining < _MAX_LINES_AHEAD and self._bytes_ahead < _MAX_BYTES_AHEAD
