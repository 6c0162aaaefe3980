"""Read and replace use.json, through which one reading of the GPU drivers serves every job of a state directory.

It has each running job's `NodeUse`, and is there only while a job has one. In a group any member can have written it,
so it never ends a job by itself: the job's own process first takes a reading of its own. A file that is damaged, or of
a later version, counts as absent, and the next reading replaces it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rverify.base.atomic import discard_file, replace_file
from rverify.base.files import read_regular
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.base.records import to_json
from rverify.local.store.checks import checked, checked_count
from rverify.placement.model.job_use import GpuMemory, NodeUse
from rverify.placement.model.node import Measured
from rverify.placement.model.policy import Enforcement

FILE_NAME = "use.json"
VERSION = 1

_DAMAGE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_MAX_SECONDS = 1e12


class LastReading(NamedTuple):
    """The facts of the last reading that concern no single job. The field names are stored keys."""

    time: float = 0
    gpus: Mapping[int, Measured] = {}
    enforce: Enforcement = Enforcement()  # as the policy then had it
    reader: str = ""  # the `run` or lease that is to take the next reading
    query_seconds: float = 0  # how long the drivers took to answer it


class StoredUse(NamedTuple):
    """The content of use.json. Each process parses only the jobs that it asks for."""

    reading: LastReading = LastReading()
    jobs: Mapping[str, Any] = {}  # as stored

    def use_of(self, job_id: str) -> NodeUse | None:
        """Return a job's record, or None if it has none or that is damaged."""
        try:
            return _read_use(self.jobs[job_id])
        except _DAMAGE_ERRORS:
            return None


class UseFile:
    """One process's handle on the use.json in a folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._bytes: bytes | None = None  # as last seen on disk
        self._content = StoredUse()

    def read(self) -> StoredUse:
        """Return the file's content, or what this process could not write over it."""
        try:
            data = read_regular(self._path)
        except OSError:
            data = None
        if data != self._bytes:
            self._bytes = data
            self._content = _parse(data) if data else StoredUse()
        return self._content

    def write(self, locked_folder: int, reading: LastReading, uses: Mapping[str, NodeUse]) -> None:
        """Replace the file. On a full disk the content stays in memory, so that this process can go on watching."""
        self._content = StoredUse(reading, to_json(uses))
        if not uses:
            discard_file(FILE_NAME, locked_folder)
            return
        keys = to_json(reading._replace(enforce=vars(reading.enforce)))  # type: ignore[arg-type]
        data = json.dumps({"version": VERSION, **keys, "jobs": self._content.jobs}).encode()
        try:
            replace_file(FILE_NAME, data, 0o644, dir_fd=locked_folder, durable=False, sole_writer=True)
        except OSError:
            return
        self._bytes = data


def _parse(data: bytes) -> StoredUse:
    try:
        stored = json.loads(data)
        if stored["version"] != VERSION:
            return StoredUse()
        enforce = stored["enforce"]
        reading = LastReading(
            time=_seconds(stored["time"]),
            gpus={int(gpu_id): _read_measured(measured) for gpu_id, measured in stored["gpus"].items()},
            enforce=Enforcement(gpu_memory=bool(enforce["gpu_memory"]), idle=_optional_seconds(enforce["idle"])),
            reader=checked(stored["reader"], str),
            query_seconds=_seconds(stored["query_seconds"]),
        )
        return StoredUse(reading, checked(stored["jobs"], dict))
    except _DAMAGE_ERRORS:
        return StoredUse()


def _read_measured(stored: Mapping[str, Any]) -> Measured:
    memory = None if stored["memory"] is None else checked_count(stored["memory"])
    utilization = None if stored["utilization"] is None else checked_count(stored["utilization"])
    return Measured(memory, utilization)


def _read_use(stored: Mapping[str, Any]) -> NodeUse:
    return NodeUse(
        read_at=_seconds(stored["read_at"]),
        held=tuple(map(_read_memory, stored["held"][:MAX_GPUS])),
        stray=tuple(map(_read_memory, stored["stray"][:MAX_GPUS])),
        idle_seconds=_optional_seconds(stored["idle_seconds"]),
        is_idle=bool(stored["is_idle"]),
        overuse_seconds=_seconds(stored["overuse_seconds"]),
        overuse_readings=checked_count(stored["overuse_readings"]),
    )


def _read_memory(stored: Mapping[str, Any]) -> GpuMemory:
    sizes = (checked_count(stored[key]) for key in ("used", "peak", "booked"))
    return GpuMemory(checked_count(stored["gpu"], 0, MAX_DEVICE_ID), *sizes)


def _seconds(value: float) -> float:
    if not 0 <= value < _MAX_SECONDS:
        raise ValueError(value)
    return value


def _optional_seconds(value: float | None) -> float | None:
    return None if value is None else _seconds(value)
