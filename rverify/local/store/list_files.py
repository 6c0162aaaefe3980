"""Store the lines of a list and how far it has come, so that `rerun` can go on with it after a crash.

    jobs/ID.lines     `NUMBER COMMAND` for each line that has been read. Only the list's user can read it
    jobs/ID.progress  a byte for each of those lines, and then a newline once the input has ended

Each file starts with a line of JSON that gives its version. A line's byte is `.` until the line has ended, and is then
overwritten in place with `+` or `x`. So the end of a line costs one write, and a full disk cannot lose it.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from rverify.base.atomic import create_file, discard_file
from rverify.base.errors import InputError
from rverify.base.files import open_regular
from rverify.formats.command_list import ListLine
from rverify.local.store.job_files import JobFiles
from rverify.local.store.job_record import JobRecord
from rverify.placement.report.job_rows import LineCounts

VERSION = 1

_HEADER = json.dumps({"version": VERSION}).encode() + b"\n"
_NOT_ENDED = b"."
_SUCCEEDED = b"+"
_FAILED = b"x"
_END_OF_INPUT = b"\n"
_SECONDS_BETWEEN_FLUSHES = 1


class UnfinishedLines(NamedTuple):
    """The lines of a list that failed or never ran."""

    lines: list[ListLine]
    is_input_complete: bool  # False if the list ended before its pipe did, so that later lines are not known


class _OpenFile:
    """A new file that this process keeps open, so that it can write the file back if it is deleted."""

    def __init__(self, path: str, mode: int) -> None:
        self._path = path
        self._mode = mode
        self._is_flushed = False
        self._size = len(_HEADER)
        self._descriptor = self._create(_HEADER)

    def append(self, data: bytes) -> None:
        """Add to the end of the file. Raise OSError if not all of it fits."""
        self._is_flushed = False
        while data:
            written = os.pwrite(self._descriptor, data, self._size)
            self._size += written
            data = data[written:]

    def overwrite(self, position: int, byte: bytes) -> None:
        """Replace one byte. `position` counts from the end of the header."""
        self._is_flushed = False
        os.pwrite(self._descriptor, byte, len(_HEADER) + position)

    def flush(self) -> None:
        """Write the file back if it was deleted, and wait until it is on the disk."""
        if os.fstat(self._descriptor).st_nlink == 0:
            deleted = self._descriptor
            self._descriptor = self._create(os.pread(deleted, self._size, 0))
            self._is_flushed = False
            os.close(deleted)
        if not self._is_flushed:
            os.fdatasync(self._descriptor)
            self._is_flushed = True

    def _create(self, data: bytes) -> int:
        discard_file(self._path)
        create_file(self._path, data, self._mode)
        return open_regular(self._path, os.O_RDWR, os.geteuid())


class ListFiles:
    """The files of the list that this process runs. Making one creates them, with no lines yet."""

    def __init__(self, job_files: JobFiles, list_id: str) -> None:
        self._lines = _OpenFile(job_files.path(list_id, "lines"), 0o600)
        self._progress = _OpenFile(job_files.path(list_id, "progress"), 0o644)
        self._numbers: list[int] = []  # of the lines that are stored, in ascending order
        self._next_flush = 0.0

    def add(self, lines: Sequence[ListLine], *, is_at_end: bool) -> None:
        """Store more lines. `is_at_end` says that they are the last. After an OSError, add no more."""
        self._lines.append(b"".join(b"%d %b\n" % (line.number, line.command) for line in lines))
        self._progress.append(_NOT_ENDED * len(lines))
        self._numbers += (line.number for line in lines)
        if is_at_end:
            self._progress.append(_END_OF_INPUT)

    def note_end(self, line_number: int, *, has_succeeded: bool) -> None:
        """Store that a line has ended. Errors are ignored: `rerun` would then run the line again."""
        position = bisect_left(self._numbers, line_number)
        if position < len(self._numbers):
            with contextlib.suppress(OSError):
                self._progress.overwrite(position, _SUCCEEDED if has_succeeded else _FAILED)

    def flush(self, *, at_once: bool = False) -> None:
        """Put both files on the disk, unless that was done less than a second ago. Errors are ignored."""
        if at_once or time.monotonic() >= self._next_flush:
            with contextlib.suppress(OSError):
                self._lines.flush()
                self._progress.flush()
            self._next_flush = time.monotonic() + _SECONDS_BETWEEN_FLUSHES


def line_counts(job_files: JobFiles, record: JobRecord) -> LineCounts | None:
    """Return how far any user's list has come, or None if that cannot be read."""
    try:
        with _open_after_header(job_files, record.id, "progress", record.user) as file:
            progress = file.read().removesuffix(_END_OF_INPUT)
    except (InputError, OSError):
        return None
    succeeded = progress.count(_SUCCEEDED)
    failed = progress.count(_FAILED)
    return LineCounts(succeeded, failed, len(progress) - succeeded - failed)


def unfinished_lines(job_files: JobFiles, record: JobRecord) -> UnfinishedLines:
    """Return the lines of one of the caller's lists that did not succeed. Raise InputError if they cannot be read."""
    lines = _read_lines(job_files, record.id, record.user)
    with _open_after_header(job_files, record.id, "progress", record.user) as file:
        progress = file.read()
    # After a loss of power, either file can be the shorter one.
    unfinished = [line for position, line in enumerate(lines) if not progress.startswith(_SUCCEEDED, position)]
    return UnfinishedLines(unfinished, is_input_complete=progress[len(lines) :] == _END_OF_INPUT)


def line_of(job_files: JobFiles, record: JobRecord) -> ListLine:
    """Return the line that one job of the caller's list ran, or raise InputError."""
    assert record.list_id is not None
    number = record.name.rpartition(":")[2]  # the job is named NAME:LINE_NUMBER
    for line in _read_lines(job_files, record.list_id, record.user):
        if str(line.number) == number:
            return line
    raise InputError(f"the line of job {record.id} is not among those that are stored for list {record.list_id}")


def _read_lines(job_files: JobFiles, list_id: str, uid: int) -> list[ListLine]:
    lines = []
    with _open_after_header(job_files, list_id, "lines", uid) as file:
        for entry in file:
            if not entry.endswith(b"\n"):
                break  # a crash or a full disk has cut it short, and half a command must not be run
            number, _, command = entry.removesuffix(b"\n").partition(b" ")
            if not number.isdigit() or len(number) > 18 or not command or b"\0" in command:
                raise InputError(
                    f"the stored lines of list {list_id} are damaged", job_files.path(list_id, "lines", uid)
                )
            lines.append(ListLine(int(number), command))
    return lines


def _open_after_header(job_files: JobFiles, list_id: str, suffix: str, uid: int) -> BinaryIO:
    """Open one of a list's files, and check its version. Raise InputError if that fails."""
    path = job_files.path(list_id, suffix, uid)
    try:
        file = open(open_regular(path, owner=uid), "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read the stored lines of list {list_id}: {error.strerror}", path) from None
    if file.readline(len(_HEADER)) != _HEADER:
        file.close()
        raise InputError(f"expected version {VERSION} of this file. It is damaged, or of a later release", path)
    return file
