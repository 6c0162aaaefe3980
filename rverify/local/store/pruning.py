"""Delete the caller's old records, logs and environments, at a cost that does not grow with their number.

There is no daemon, so a submission, `status` and the commands on jobs call `prune_if_due`. As a rule that only looks at
the time of the file `pruned` in the caller's home.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial

from rverify.base.atomic import discard_file
from rverify.base.errors import InputError
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_files import DAYS_TO_KEEP_RECORDS, JobFiles
from rverify.local.store.job_record import JobRecord

MAX_RECORDS = 250_000  # of one user. Beyond that, the oldest go early, unless they can be run again

_DAY = 86400
_SECONDS_TO_KEEP_ENVIRONMENT = _DAY  # of a job that has succeeded
_SECONDS_BETWEEN_PRUNINGS = 3600
_SECONDS_FOR_ONE_PRUNING = 0.1


def prune_if_due(directory: StateDirectory, *, has_submitted: bool = False) -> None:
    """Prune once an hour. What one call has no time for is left to the next. It needs no lock, and ignores errors.

    Nothing is changed before the caller's first submission, since the directory may still be an older release's.
    """
    if not directory.layout.has_home(os.geteuid()):  # such as root, who looks at a user's jobs
        return
    stamp = directory.layout.home(os.geteuid()) / "pruned"
    with contextlib.suppress(OSError):
        if has_submitted and not stamp.exists():
            stamp.touch(0o600)
        last_pruned = stamp.stat().st_mtime
        if abs(time.time() - last_pruned) < _SECONDS_BETWEEN_PRUNINGS:  # the clock may have been set back
            return
        stamp.touch()  # so that other submissions do not join in
        seconds_left = _SECONDS_FOR_ONE_PRUNING
        for delete in _deletions(directory, last_pruned):
            # Only deleting is timed, so that each call gets further than the last.
            began = time.monotonic()
            delete()
            seconds_left -= time.monotonic() - began
            if seconds_left <= 0:
                os.utime(stamp, (last_pruned, last_pruned))
                return


def _deletions(directory: StateDirectory, last_pruned: float) -> Iterator[Callable[[], None]]:
    files = directory.job_files
    for job_id in _expired_jobs(directory):
        yield partial(files.remove, job_id)
    for own_files in _with_nested(directory):
        for job_id in _expired_environments(own_files, last_pruned):
            yield partial(discard_file, own_files.path(job_id, "run"))


def _with_nested(directory: StateDirectory) -> Iterator[JobFiles]:
    """Yield the files of a directory and of those within its jobs. Nobody submits to one of those after its job."""
    yield directory.job_files
    for job_id in directory.job_files.job_ids(os.geteuid(), "within"):
        with contextlib.suppress(InputError):
            yield from _with_nested(directory.inside(job_id, os.geteuid()))


def _expired_jobs(directory: StateDirectory) -> Iterator[str]:
    """Yield the jobs to forget. They are read from the oldest, and only as far as the first that is too young."""
    files = directory.job_files
    job_ids = files.job_ids(os.geteuid())
    alive = set(directory.live_job_ids())
    cutoff = time.time() - DAYS_TO_KEEP_RECORDS * _DAY
    excess = len(job_ids) - MAX_RECORDS
    for position, job_id in enumerate(job_ids):
        record = files.read(job_id, os.geteuid())
        is_beyond_max = position < excess
        is_old = files.modified(job_id) < cutoff
        if not is_beyond_max and not is_old and record and record.submitted >= cutoff:
            return
        if job_id in alive or (record and _awaits_rerun(files, record)):
            continue
        if is_old or (is_beyond_max and not files.exists(job_id, "run")):
            yield job_id


def _expired_environments(files: JobFiles, last_pruned: float) -> Iterator[str]:
    """Yield the jobs that succeeded a day ago, or whose submission was killed before it had written a record."""
    cutoff = time.time() - _SECONDS_TO_KEEP_ENVIRONMENT
    last_cutoff = last_pruned - _SECONDS_TO_KEEP_ENVIRONMENT
    for job_id in files.job_ids(os.geteuid(), "run"):
        ended = files.modified(job_id) or files.modified(job_id, "run")
        if last_cutoff <= ended < cutoff:  # the last pruning has seen the earlier ones
            record = files.read(job_id, os.geteuid())
            if not files.exists(job_id) or (record and record.outcome and record.outcome.state == "done"):
                yield job_id


def _awaits_rerun(files: JobFiles, record: JobRecord) -> bool:
    """Return whether a job was interrupted, and can still be queued again. It is kept however long that takes."""
    return files.final_state(record) == "interrupted" and files.exists(record.id, "run")
