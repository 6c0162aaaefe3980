"""A ledger's decisions, as JSON lines on disk.

Events are appended before the ledger is saved, and the ledger records where the log ends. Whatever lies past that
point was left by a caller that died in mid-write: readers stop short of it, and the next writer writes over it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rverify.base.errors import InputError

SEGMENT_BYTES = 4 << 20


class LogPosition(NamedTuple):
    segment: int = 0
    offset: int = 0


class EventLog:
    """Only the segment being written and the one before it are kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def append(self, end: LogPosition, events: Sequence[Mapping[str, Any]]) -> LogPosition:
        if not events:
            return end
        if end.offset >= SEGMENT_BYTES or self._size(end.segment) < end.offset:
            self._path(end.segment - 1).unlink(missing_ok=True)
            end = LogPosition(end.segment + 1)
        data = "".join(json.dumps(event) + "\n" for event in events).encode()
        with open(os.open(self._path(end.segment), os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.truncate(end.offset)
            file.seek(end.offset)
            file.write(data)
        return LogPosition(end.segment, end.offset + len(data))

    def read(self, start: LogPosition, end: LogPosition) -> Iterator[dict[str, Any]]:
        for segment in range(max(start.segment, end.segment - 1), end.segment + 1):
            try:
                with self._path(segment).open("rb") as file:
                    first = file.seek(start.offset if segment == start.segment else 0)
                    data = file.read(max(end.offset - first, 0) if segment == end.segment else -1)
            except FileNotFoundError:
                continue  # rotated away, or never begun
            for line in data.split(b"\n")[:-1]:
                try:
                    yield json.loads(line)
                except ValueError:
                    raise InputError("the event log is damaged; remove it", str(self._path(segment))) from None

    def _size(self, segment: int) -> int:
        return self._path(segment).stat().st_size if self._path(segment).exists() else 0

    def _path(self, segment: int) -> Path:
        return self._folder / f"events.{segment}.jsonl"
