"""Keep a ledger's decisions as JSON lines, in the files events.N.jsonl.

Events are appended before the ledger is saved, and the ledger records where the log ends. Whatever lies past that
point was left by a caller that died in mid-write: readers stop short of it, and the next writer writes over it.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rverify.base.atomic import create_file, discard_file, write_all
from rverify.base.files import open_regular
from rverify.local.system.files import list_folder

SEGMENT_BYTES = 4 << 20


class LogPosition(NamedTuple):
    """A place in the log: the N of a file, and a byte in that file."""

    segment: int = 0
    offset: int = 0


class EventLog:
    """The event log of one state directory. Only the segment being written and the one before it are kept."""

    def __init__(self, folder: Path, group: int | None = None) -> None:
        self._folder = folder
        self._group = group

    def append(self, end: LogPosition, events: Sequence[Mapping[str, Any]]) -> LogPosition:
        """Write events at the log's recorded end, and return its new end. The caller holds the lock."""
        if not events:
            return end
        descriptor = self._open_to_write(end) if end.offset < SEGMENT_BYTES else None
        if descriptor is None:  # the segment is full, missing or unsafe
            end = self._start_segment(end)
            descriptor = self._open_to_write(end)
        if descriptor is None:
            raise FileNotFoundError(errno.ENOENT, "it was replaced as soon as it was made", self._path(end.segment))
        data = "".join(json.dumps(event) + "\n" for event in events).encode()
        try:
            if os.lseek(descriptor, 0, os.SEEK_END) > end.offset:
                os.ftruncate(descriptor, end.offset)
                os.lseek(descriptor, end.offset, os.SEEK_SET)
            write_all(descriptor, data)
        finally:
            os.close(descriptor)
        return LogPosition(end.segment, end.offset + len(data))

    def read(self, start: LogPosition, end: LogPosition) -> Iterator[dict[str, Any]]:
        """Yield the events between two positions. A line that a crash has damaged is left out."""
        for segment in range(max(start.segment, end.segment - 1), end.segment + 1):
            offset = start.offset if segment == start.segment else 0
            size = max(end.offset - offset, 0) if segment == end.segment else 2 * SEGMENT_BYTES
            try:
                with open(open_regular(self._path(segment)), "rb") as file:
                    file.seek(offset)
                    data = file.read(size)
            except OSError:
                continue  # rotated away, or never begun
            *whole_lines, _ = data.split(b"\n")
            for line in whole_lines:
                with contextlib.suppress(ValueError, RecursionError):
                    yield json.loads(line)

    def next_segment(self) -> LogPosition:
        """Return a position after every file on disk, at which to go on if ledger.json has been lost."""
        matches = (re.fullmatch(r"events\.([0-9]{1,9})\.jsonl", name) for name in list_folder(self._folder))
        return LogPosition(max((int(match[1]) + 1 for match in matches if match), default=0))

    def _start_segment(self, end: LogPosition) -> LogPosition:
        start = LogPosition(end.segment + 1) if end.offset else end
        discard_file(self._path(start.segment - 2))
        discard_file(self._path(start.segment))
        create_file(self._path(start.segment), b"", 0o644 if self._group is None else 0o660)
        return start

    def _open_to_write(self, end: LogPosition) -> int | None:
        """Open the last segment, or return None if it is missing, cut short or unsafe.

        Any member of a group can put another file in its place. So a file is written only if the group could write
        it anyway, and it has no other hard link.
        """
        try:
            descriptor = open_regular(self._path(end.segment), os.O_WRONLY)
        except OSError:
            return None
        info = os.fstat(descriptor)
        is_group_writable = info.st_gid == self._group and info.st_mode & stat.S_IWGRP
        if (self._group is None or is_group_writable) and info.st_nlink == 1 and info.st_size >= end.offset:
            return descriptor
        os.close(descriptor)
        return None

    def _path(self, segment: int) -> str:
        return f"{self._folder}/events.{segment}.jsonl"
