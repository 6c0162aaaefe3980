"""Ask a job to end, in a way that shows who asks: only its user, the admin and root may.

A request is a file, cancel/ID, in the caller's own home. Where the disk has no room for that, it is a write lock on a
file that only the caller can write: node.json for the admin, and the job's record for its user. The byte that is locked
is the job's number. A lock lasts only while `cancel` waits for the job.
"""

from __future__ import annotations

import contextlib
import os
import resource
from pathlib import Path
from typing import NamedTuple

from rverify.base.atomic import create_file, discard_file
from rverify.base.files import open_regular, read_regular
from rverify.local.liveness.job_ids import job_number
from rverify.local.store.job_record import JobRecord
from rverify.local.store.layout import Layout
from rverify.local.system.range_locks import WRITE, is_locked, set_lock


class _OwnedFile(NamedTuple):
    path: str
    owner: int


class CancelRequest:
    """The caller's request that a job end. Making one leaves the request, or raises OSError."""

    def __init__(self, layout: Layout, record: JobRecord) -> None:
        self._file: Path | None = None
        self._locked: int | None = None
        try:
            self._file = layout.make_own_folder("cancel") / record.id
            discard_file(self._file)
            create_file(self._file, _token(record), 0o644)
        except OSError:
            self._locked = _take_lock(layout, record)
            if self._locked is None:
                raise

    @property
    def outlasts_caller(self) -> bool:
        """Return whether the request stays in force after this process has exited."""
        return self._locked is None

    def withdraw(self) -> None:
        """Remove the request's file."""
        if self._file:
            discard_file(self._file)

    def close(self) -> None:
        """Drop the request's lock."""
        if self._locked is not None:
            os.close(self._locked)


def is_cancel_requested(layout: Layout, record: JobRecord) -> bool:
    """Return whether the job's user, the admin or root has asked it to end."""
    for uid in filter(layout.has_home, {record.user, layout.owner, 0}):
        with contextlib.suppress(OSError):
            if read_regular(f"{layout.home(uid)}/cancel/{record.id}", uid) == _token(record):
                return True
    return any(_has_lock(file, job_number(record.id)) for file in _files_to_lock(layout, record))


def _token(record: JobRecord) -> bytes:
    """Return the content of a request's file. It keeps a stale one from ending a later job with the same id."""
    return repr(record.submitted).encode()


def _files_to_lock(layout: Layout, record: JobRecord) -> list[_OwnedFile]:
    files = [_OwnedFile(f"{layout.path}/node.json", layout.owner)]
    if record.user != layout.owner:
        files.append(_OwnedFile(f"{layout.home(record.user)}/jobs/{record.id}.json", record.user))
    return files


def _take_lock(layout: Layout, record: JobRecord) -> int | None:
    """Lock the job's byte of the first file that the caller may write, and return the descriptor that has the lock."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # `cancel --all` needs one for each job
    for file in _files_to_lock(layout, record):
        with contextlib.suppress(OSError):
            descriptor = open_regular(file.path, os.O_WRONLY, file.owner)
            if set_lock(descriptor, WRITE, job_number(record.id)):
                return descriptor
            os.close(descriptor)
    return None


def _has_lock(file: _OwnedFile, offset: int) -> bool:
    try:
        descriptor = open_regular(file.path, owner=file.owner)
    except OSError:
        return False
    try:
        return is_locked(descriptor, WRITE, offset)  # any member could take a read lock
    finally:
        os.close(descriptor)
