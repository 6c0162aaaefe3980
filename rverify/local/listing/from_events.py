"""Learn from the event log what the records do not say.

The first release kept no records, and those of the next had no GPUs. A live job can lose its record too, if that is
deleted while its `run` is dead or stopped. In a group any member may have written an event, so each is checked.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Set
from typing import Any

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID
from rverify.local.liveness.job_ids import JOB_ID
from rverify.local.store.checks import NoneType, checked, checked_count
from rverify.local.store.directory import StateDirectory
from rverify.local.store.event_log import LogPosition
from rverify.local.store.stored_ledger import DAMAGE_ERRORS
from rverify.placement.report.job_rows import JobRow

_ENDS = ("finish", "cancel")
_RECENT_BYTES = 64 << 10


def first_release_job_ids(directory: StateDirectory) -> set[str]:
    """Return the jobs of the first release. Its events name no user, and come before all others."""
    job_ids = set()
    for event in _job_events(directory):
        if "user" in event:
            break
        job_ids.add(event["job"])
    return job_ids


def recently_ended_ids(directory: StateDirectory) -> set[str]:
    """Return the jobs whose end is among the latest events."""
    return {event["job"] for event in _job_events(directory, only_recent=True) if event.get("event") in _ENDS}


def rows_from_events(directory: StateDirectory, job_ids: Set[str], alive: Container[str]) -> list[JobRow]:
    """Return a row for each of these jobs whose submission is still in the log. It has no command."""
    if not job_ids:
        return []
    rows: dict[str, JobRow] = {}
    for event in _job_events(directory):
        job_id = event["job"]
        with contextlib.suppress(ValueError, *DAMAGE_ERRORS):
            if job_id in rows:
                rows[job_id] = _after_event(rows[job_id], event)
            elif job_id in job_ids and event["event"] == "submit":
                rows[job_id] = _submitted(event, directory.layout.owner)
    return [row if row.end or row.id in alive else row._replace(state="interrupted") for row in rows.values()]


def _job_events(directory: StateDirectory, *, only_recent: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the events that name a job. There are none if ledger.json, which says where they end, cannot be read."""
    try:
        stored = directory.json_files.read_ledger()
        end = LogPosition(*map(checked_count, stored.data["log"])) if stored else LogPosition()
    except (InputError, ValueError, *DAMAGE_ERRORS):
        return
    start = LogPosition(end.segment, max(end.offset - _RECENT_BYTES, 0)) if only_recent else LogPosition()
    for event in directory.events.read(start, end):
        if isinstance(event, dict) and isinstance(event.get("job"), str) and JOB_ID.fullmatch(event["job"]):
            yield event


def _submitted(event: dict[str, Any], owner: int) -> JobRow:
    user = checked_count(event.get("user", owner), 0, 2**32 - 1)
    return JobRow(
        id=event["job"],
        name=checked(event["name"], str),
        state="pending",
        exit_status=None,
        user=user,
        user_name=name_of_uid(user),
        command="",
        directory=None,
        submitted=checked(event["time"], int, float),
    )


def _after_event(row: JobRow, event: dict[str, Any]) -> JobRow:
    time = checked(event["time"], int, float)
    if event["event"] == "start":
        gpus = tuple(checked_count(gpu, 0, MAX_DEVICE_ID) for gpu in event["nodes"][0]["gpus"])
        return row._replace(state="running", start=time, end=None, gpus=gpus)
    if event["event"] not in _ENDS:
        return row
    if "user" in event:  # a later release has found the job dead, and does not know when it died
        state = checked(event.get("state"), str, NoneType) or "interrupted"
        return row._replace(state=state, end=row.start or row.submitted)
    # The first release logged no exit status, so `done` says only that the job has run.
    return row._replace(state="done" if event["event"] == "finish" else "cancelled", end=time)
