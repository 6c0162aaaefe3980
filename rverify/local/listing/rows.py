"""Make the rows of `jobs` from the records of a state directory, and from which of its jobs are alive."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from functools import lru_cache

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError
from rverify.local.client.lookup import former_default
from rverify.local.listing.from_events import first_release_job_ids, recently_ended_ids, rows_from_events
from rverify.local.liveness.job_ids import job_number
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord
from rverify.local.store.list_files import line_counts
from rverify.placement.report.job_rows import ENDED_STATES, JobFilter, JobRow

_NEWEST_JOBS_EXAMINED = 1000
_user_name = lru_cache(maxsize=256)(name_of_uid)


def list_jobs(directory: StateDirectory, wanted: JobFilter) -> list[JobRow]:
    """Return the jobs that match, the oldest first. Those that were run within a job follow that job."""
    return [row for row in _all_rows(directory, wanted.wants_ended) if wanted.matches(row)]


def live_jobs(directory: StateDirectory) -> list[JobRow]:
    """Return the jobs of which any process is left, even if their command has ended."""
    return list(_all_rows(directory, with_ended=False))


def current_row(directory: StateDirectory, record: JobRecord) -> JobRow:
    """Return the row of one job as it is now."""
    alive = [record.id] if directory.liveness().is_alive(record.id) else []
    (row,) = _completed(directory, [_row_of(directory, record, alive)])
    return row


def last_ended(directory: StateDirectory, count: int) -> list[JobRow]:
    """Return up to `count` jobs that have ended, the latest first. Only a bounded number of records is looked at."""
    files = directory.job_files
    # An old job that has only just ended is in the latest events, unless it is a list.
    from_events = recently_ended_ids(directory)
    candidates = []
    for uid in directory.layout.users_with_homes():
        job_ids = {*files.job_ids(uid)[-_NEWEST_JOBS_EXAMINED:], *files.job_ids(uid, "progress"), *from_events}
        candidates += [(files.modified(job_id, "json", uid), job_number(job_id), job_id, uid) for job_id in job_ids]
    alive = set(directory.live_job_ids())
    rows: list[JobRow] = []
    for _modified, _number, job_id, uid in sorted(candidates, reverse=True):
        if len(rows) == count:
            break
        record = files.read(job_id, uid)
        if record and (record.outcome or job_id not in alive):
            rows.append(_row_of(directory, record, alive=()))
    return rows


def _all_rows(directory: StateDirectory, with_ended: bool) -> Iterator[JobRow]:
    if former := former_default(directory):
        yield from _rows_with_nested(former, with_ended)
    yield from _rows_with_nested(directory, with_ended)


def _rows_with_nested(directory: StateDirectory, with_ended: bool) -> Iterator[JobRow]:
    files = directory.job_files
    users = directory.layout.users_with_homes() if with_ended else []
    with_nested = {job_id for uid in users for job_id in files.job_ids(uid, "within")}
    for row in _rows_in(directory, with_ended):
        yield row
        if row.id in with_nested or not with_ended:
            with contextlib.suppress(InputError, OSError):  # there are none, or they are closed to the caller
                yield from _rows_with_nested(directory.inside(row.id, row.user), with_ended)


def _rows_in(directory: StateDirectory, with_ended: bool) -> list[JobRow]:
    """Return the rows of one directory, without those within its jobs."""
    files = directory.job_files
    if with_ended:
        users = directory.layout.users_with_homes()
        # The records come first: a job that is submitted between the two steps must not be taken for dead.
        records = [files.read(job_id, uid) for uid in users for job_id in files.job_ids(uid)]
        alive = set(directory.live_job_ids())
    else:
        alive = set(directory.live_job_ids())
        records = [files.read(job_id, directory.pipes.user_of(job_id)) for job_id in alive]
    rows = _completed(directory, [_row_of(directory, record, alive) for record in records if record])

    known = set(alive)
    if with_ended:
        known |= first_release_job_ids(directory)
    without_record = known - {row.id for row in rows}
    rows += rows_from_events(directory, without_record, alive)
    return sorted(rows, key=lambda row: job_number(row.id))


def _row_of(directory: StateDirectory, record: JobRecord, alive: Container[str]) -> JobRow:
    """Return the row of a record that was read before or after the jobs in `alive` were found to be."""
    files = directory.job_files
    is_alive = record.id in alive
    if record.outcome is None and not is_alive:
        record = files.read(record.id, record.user) or record  # it may have ended in between

    outcome = record.outcome
    end = None
    if outcome and not (is_alive and _has_left_processes(directory, record)):
        state = files.final_state(record)
        end = outcome.end
    elif not is_alive:
        state = files.state_without_outcome(record)
        end = max(files.modified(record.id, "json", record.user), record.start or 0)
    elif record.start is None:
        state = "pending"
    else:
        state = "running"

    row = JobRow(
        id=record.id,
        name=record.name,
        state=state,
        exit_status=outcome.exit_status if outcome else None,
        user=record.user,
        user_name=_user_name(record.user),
        command=record.command,
        directory=record.directory,
        submitted=record.submitted,
        start=record.start,
        end=end,
        gpus=record.gpus,
        kind=record.kind,
        after=record.after,
        list_id=record.list_id,
        rerun_of=record.rerun_of,
    )
    return row._replace(lines=line_counts(files, record)) if record.kind == "list" else row


def _has_left_processes(directory: StateDirectory, record: JobRecord) -> bool:
    """Return whether a job whose command has ended still holds its GPUs, for a process that it has left running."""
    return any(process.is_alive for process in directory.pipes.read_processes(record.id))


def _completed(directory: StateDirectory, rows: list[JobRow]) -> list[JobRow]:
    """Give the rows of earlier releases' records, which have no directory, their start and GPUs from the events."""
    old_ids = {row.id for row in rows if row.directory is None}
    if not old_ids:
        return rows
    logged = {row.id: row for row in rows_from_events(directory, old_ids, alive=old_ids)}
    completed = []
    for row in rows:
        known = logged.get(row.id)
        if known and known.start is not None:
            state = row.state if row.state in ENDED_STATES else "running"
            row = row._replace(state=state, start=known.start, gpus=known.gpus)
        completed.append(row)
    return completed
