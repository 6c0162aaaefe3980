"""Keep what `rerun` needs to queue a job again, and see to it that a job is queued again only once.

    jobs/ID.run    how `rverify run` was called. It has the environment, so only the job's user can read it
    jobs/ID.rerun  the id of the job as which this one has been queued again

A rerun first writes OLD.rerun, and then the new job's record, whose `rerun_of` is OLD. It counts only once both are
there. So a rerun that is killed at any point has either not happened, or has left a new job that is itself interrupted.
Both are written under the ledger's lock, after a check that no other rerun has come first.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rverify.base.atomic import discard_file, replace_file
from rverify.base.errors import InputError
from rverify.base.files import read_regular
from rverify.local.store.job_files import JobFiles
from rverify.local.store.job_record import DAMAGE_ERRORS, JobRecord
from rverify.local.store.os_text import from_stored, to_stored

VERSION = 1
EXIT_ALREADY_RERUN = 76


class SavedRun(NamedTuple):
    """One call of `rverify run`. The field names are stored keys. The directory is in the job's record."""

    options: Mapping[str, list[str]]  # the values of each option as they were typed, by its long name
    command: list[str]  # empty for a list
    environment: Mapping[str, str]
    umask: int
    policy: Mapping[str, Any] | None = None  # the content of the file of --policy


class AlreadyRerunError(InputError):
    """Another `rerun` has queued the job first."""

    status = EXIT_ALREADY_RERUN

    def __init__(self, job_id: str, new_id: str) -> None:
        super().__init__(f"job {job_id} has already been queued again, as job {new_id}")


class RerunOf(NamedTuple):
    """The job of the caller's that a submission queues again, and the files of that job's state directory."""

    job_id: str
    job_files: JobFiles

    def claim(self, new_id: str, new_files: JobFiles) -> None:
        """Name the job that takes this one's place, or raise AlreadyRerunError. The caller holds the ledger's lock."""
        claimed_id = self.claimed_id(os.geteuid())
        if claimed_id and self.is_rerun_as(new_files.read(claimed_id, os.geteuid())):
            raise AlreadyRerunError(self.job_id, claimed_id)
        replace_file(self.job_files.path(self.job_id, "rerun"), new_id.encode(), 0o644, durable=True)
        self.job_files.sync_folder()

    def forget_saved_run(self) -> None:
        """Delete this job's saved run. Call it once the new job's own copy is on the disk."""
        discard_file(self.job_files.path(self.job_id, "run"))

    def claimed_id(self, uid: int) -> str | None:
        """Return the id that this user's last rerun meant to give the new job. Check that job with `is_rerun_as`."""
        with contextlib.suppress(OSError, ValueError):
            return (read_regular(self.job_files.path(self.job_id, "rerun", uid), uid) or b"").decode() or None
        return None

    def is_rerun_as(self, record: JobRecord | None) -> bool:
        """Return whether this record takes the job's place. If a rerun was killed, another job may have got its id."""
        return record is not None and record.rerun_of == self.job_id


def write_saved_run(job_files: JobFiles, job_id: str, saved: SavedRun, *, durable: bool) -> None:
    """Store how one of the caller's jobs was submitted. `durable` waits until that is on the disk."""
    job_files.make_folder()
    data = json.dumps({"version": VERSION, **_converted(saved, to_stored)._asdict()}).encode()
    replace_file(job_files.path(job_id, "run"), data, 0o600, durable=durable, sole_writer=True)


def read_saved_run(job_files: JobFiles, job_id: str) -> SavedRun | None:
    """Return how one of the caller's jobs was submitted, or None if that is not kept. Raise InputError if damaged.

    The file says what to execute. So it is read only from the caller's own folder, and only if the caller owns it.
    """
    path = job_files.path(job_id, "run")
    try:
        data = read_regular(path, os.geteuid())
        if data is None:
            return None
        stored = json.loads(data)
        if stored["version"] == VERSION:
            return _checked(stored)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", path) from None
    except DAMAGE_ERRORS:
        raise InputError("the file is damaged, so submit the job anew", path) from None
    raise InputError(f"has version {stored['version']!r:.20}; upgrade rverify to read it", path)


def _checked(stored: dict[str, Any]) -> SavedRun:
    """Return a saved run that can be passed to a process, or raise ValueError, KeyError, TypeError or the like."""
    saved = SavedRun(*(stored[key] for key in SavedRun._fields))
    if not all(type(words) is list for words in (saved.command, *saved.options.values())):
        raise ValueError("expected a list of words")
    if type(saved.umask) is not int or not 0 <= saved.umask <= 0o777:
        raise ValueError("expected a umask")
    return _converted(saved, from_stored)


def _converted(saved: SavedRun, convert: Callable[[str], str]) -> SavedRun:
    """Return a saved run with a function applied to each of its arguments and variables."""
    return saved._replace(
        options={convert(flag): list(map(convert, values)) for flag, values in saved.options.items()},
        command=list(map(convert, saved.command)),
        environment={convert(name): convert(value) for name, value in saved.environment.items()},
    )
