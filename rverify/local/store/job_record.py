"""Encode and decode a job's record, jobs/ID.json, which everyone who may use the state directory can read.

It has two lines. The first says what was asked for. The second starts as blanks, and is overwritten in place: first
with the job's start and its GPUs, and then with its outcome. So a full disk cannot lose either.
"""

from __future__ import annotations

import json
import os
from functools import lru_cache
from typing import Any, NamedTuple

from rverify.base.limits import MAX_DEVICE_ID
from rverify.base.text import shortened
from rverify.formats.batch_options import exit_status_of
from rverify.local.liveness.job_ids import JOB_ID
from rverify.local.store.checks import checked
from rverify.local.store.os_text import from_stored, to_stored
from rverify.local.system.processes import Process
from rverify.rspec.idset import IdSet

RECORD_VERSION = 2

DAMAGE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""The errors that `decode_record` raises."""

_LAST_LINE_BYTES = 1023
_MAX_COMMAND_LENGTH = 2000


class Outcome(NamedTuple):
    """The end of a job. The field names are stored keys."""

    state: str  # done, failed, cancelled, preempted, timed-out, over-memory or interrupted
    exit_status: int
    start: float | None  # None if it never ran
    end: float


class JobRecord(NamedTuple):
    """The content of jobs/ID.json. A job that is not alive, and has no outcome, was interrupted."""

    id: str
    name: str
    command: str
    user: int
    submitted: float
    supervisor: Process | None  # its `run`, or the process that has the lease
    outcome: Outcome | None = None
    kind: str = "job"  # or `list`, or `lease`
    directory: str | None = None  # its working directory
    after: tuple[str, ...] = ()  # the jobs that must succeed first
    list_id: str | None = None  # the list of which it is a line
    rerun_of: str | None = None  # the job that `rerun` has queued again as this one
    parent: str | None = None  # the job that submitted it
    grace: float | None = None  # seconds between SIGTERM and SIGKILL; None for the default
    start: float | None = None  # None while it waits
    gpus: tuple[int, ...] = ()
    note: str | None = None  # why the policy's `enforce` has ended it


def working_directory() -> str | None:
    """Return this process's working directory, or None if that has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def encode_record(record: JobRecord) -> bytes:
    """Return both lines of a record."""
    head = {
        "version": RECORD_VERSION,
        "id": record.id,
        "name": record.name,
        "command": shortened(record.command, _MAX_COMMAND_LENGTH),
        "user": record.user,
        "submitted": record.submitted,
        "supervisor": str(record.supervisor),
        "kind": record.kind,
        "directory": to_stored(record.directory) if record.directory else None,
        "after": record.after,
        "list_id": record.list_id,
        "rerun_of": record.rerun_of,
        "parent": record.parent,
        "grace": record.grace,
    }
    return json.dumps(head).encode() + b"\n" + encode_last_line(record)


def encode_last_line(record: JobRecord) -> bytes:
    """Return the second line of a record, which always has the same length."""
    keys: dict[str, Any] = {}
    if record.start is not None:
        keys = {"start": record.start, "gpus": str(IdSet(record.gpus))}
    if record.outcome:
        keys.update(record.outcome._asdict())
    if record.outcome and record.note:
        keys["note"] = record.note
    text = json.dumps(keys) if keys else ""
    if len(text) > _LAST_LINE_BYTES:  # it takes hundreds of GPUs, no two of them neighbours
        text = json.dumps({**keys, "gpus": ""})
    return text.ljust(_LAST_LINE_BYTES).encode() + b"\n"


def decode_record(data: bytes, job_id: str, uid: int) -> JobRecord:
    """Return a record of any version so far. Its id and its user come from its path, since those cannot be forged."""
    first_line, _, last_line = data.decode().partition("\n")
    head = json.loads(first_line)
    try:
        last = json.loads(last_line.strip() or "{}")
    except ValueError:
        last = {}  # it is being written
    start = None if last.get("start") is None else _in_range(last["start"])
    return JobRecord(
        id=job_id,
        name=str(head["name"]),
        command=str(head["command"]),
        user=uid,
        submitted=_in_range(head["submitted"]),
        supervisor=Process.parse(head["supervisor"]),
        outcome=_read_outcome(last, start) if "state" in last else None,
        # Version 1 has none of the keys below.
        kind=checked(head.get("kind", "job"), str),
        directory=from_stored(head["directory"]) if head.get("directory") else None,
        after=tuple(map(_checked_id, head.get("after", ()))),
        list_id=_checked_id(head["list_id"]) if head.get("list_id") else None,
        rerun_of=_checked_id(head["rerun_of"]) if head.get("rerun_of") else None,
        parent=_checked_id(head["parent"]) if head.get("parent") else None,
        grace=None if head.get("grace") is None else _in_range(head["grace"]),
        start=start,
        gpus=_parse_gpus(last.get("gpus", "")),
        note=checked(last["note"], str) if "note" in last else None,
    )


def _read_outcome(last: dict[str, Any], start: float | None) -> Outcome:
    state = str(last["state"])
    status = exit_status_of(state, int(_in_range(last["exit_status"])))  # an older release stored the command's own
    return Outcome(state, status, start, _in_range(last["end"]))


@lru_cache(maxsize=256)  # thousands of jobs have the same few sets
def _parse_gpus(text: str) -> tuple[int, ...]:
    return tuple(IdSet.parse(text, MAX_DEVICE_ID))


def _checked_id(job_id: str) -> str:
    if not JOB_ID.fullmatch(job_id):
        raise ValueError("a job id is malformed")
    return job_id


def _in_range(value: float) -> float:
    """Return a stored time or exit status, or raise ValueError if it is negative or too large to format."""
    if not 0 <= value < 1e12:
        raise ValueError(value)
    return value
