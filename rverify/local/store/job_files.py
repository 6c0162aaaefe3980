"""Keep each job's record and log in its user's own folder, which no other member can write.

jobs/ID.json     its record: what was asked for, its start and its outcome. See `job_record`
jobs/ID.log      the output of a detached job
jobs/ID.within/  the state directory of the runs within the job
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from rverify.base.atomic import discard_file, replace_file
from rverify.base.files import open_regular, read_regular
from rverify.local.liveness.job_ids import JOB_ID, job_number
from rverify.local.store.job_record import DAMAGE_ERRORS, JobRecord, decode_record, encode_last_line, encode_record
from rverify.local.store.job_record import EXIT_CANCELLED as EXIT_CANCELLED
from rverify.local.store.job_record import Outcome as Outcome
from rverify.local.store.layout import Layout
from rverify.local.system.files import list_folder

MAX_RECORDS = 1000  # of jobs without a log
DAYS_TO_KEEP_LOGS = 30


class _RecordFile(NamedTuple):
    modified: float
    job_id: str
    uid: int


class JobFiles:
    """The records and logs of one state directory. A `uid` that is left out is the caller's."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._folder_of = cache(lambda uid: str(layout.home(uid) / "jobs"))

    def path(self, job_id: str, suffix: str, uid: int | None = None) -> str:
        """Return the path of one of a job's files: `json`, `log` or `within`."""
        folder = self._folder_of(os.geteuid() if uid is None else uid)
        return f"{folder}/{job_id}.{suffix}"

    def exists(self, job_id: str, suffix: str = "json") -> bool:
        """Return whether the caller has this file of a job."""
        return os.path.lexists(self.path(job_id, suffix))

    def write(self, record: JobRecord) -> None:
        """Create or replace the record of one of the caller's jobs."""
        # A member's home is checked each time, since another member could have made it.
        if self._layout.is_shared or not os.path.isdir(self._folder_of(os.geteuid())):
            self._layout.make_own_folder("jobs")
        replace_file(self.path(record.id, "json"), encode_record(record), 0o644, durable=False, sole_writer=True)

    def update(self, record: JobRecord) -> None:
        """Overwrite the last line of a record with its start and its outcome. A deleted record is written anew."""
        try:
            descriptor = open_regular(self.path(record.id, "json"), os.O_WRONLY, os.geteuid())
        except FileNotFoundError:
            self.write(record)
            return
        try:
            line = encode_last_line(record)
            offset = max(os.fstat(descriptor).st_size - len(line), 0)
            os.pwrite(descriptor, line, offset)
        finally:
            os.close(descriptor)

    def read(self, job_id: str, uid: int | None = None) -> JobRecord | None:
        """Return a job's record, or None. Without `uid`, every user's are searched, the caller's own first."""
        if not JOB_ID.fullmatch(job_id):
            return None
        if uid is None:
            users = sorted(self._layout.users_with_homes(), key=lambda user: user != os.geteuid())
        else:
            users = [uid] if self._layout.has_home(uid) else []
        for user in users:
            with contextlib.suppress(OSError, *DAMAGE_ERRORS):
                return decode_record(read_regular(self.path(job_id, "json", user), user) or b"", job_id, user)
        return None

    def last_finished(self, count: int) -> list[JobRecord]:
        """Return the records of up to `count` jobs that have ended, the latest first."""
        found: list[JobRecord] = []
        for file in self._newest_first(self._layout.users_with_homes()):
            if len(found) == count:
                break
            record = self.read(file.job_id, file.uid)
            if record and record.outcome:
                found.append(record)
        return found

    def highest_number(self) -> int:
        """Return the highest number of any user's job on record, or 0."""
        users = self._layout.users_with_homes()
        return max((job_number(job_id) for uid in users for job_id in self._job_ids(uid)), default=0)

    def create_log(self, job_id: str) -> int:
        """Create a job's log, which only its user and the admin can read, and return a descriptor of it."""
        self._layout.make_own_folder("jobs")
        descriptor = os.open(self.path(job_id, "log"), os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        if self._layout.owner not in (0, os.geteuid()):
            with contextlib.suppress(OSError):  # on a file system without ACLs, only root can read it for the admin
                os.setxattr(descriptor, "system.posix_acl_access", _acl_that_lets_read(self._layout.owner))
        return descriptor

    def remove(self, job_id: str) -> None:
        """Delete all the files of one of the caller's jobs."""
        discard_file(self.path(job_id, "json"))
        discard_file(self.path(job_id, "log"))
        if self.exists(job_id, "within"):
            import shutil

            shutil.rmtree(self.path(job_id, "within"), ignore_errors=True)

    def prune(self, is_alive: Callable[[str], bool]) -> None:
        """Delete the caller's old jobs: by their age if they have a log, and beyond MAX_RECORDS if they have none."""
        names = set(list_folder(self._folder_of(os.geteuid())))
        cutoff = time.time() - DAYS_TO_KEEP_LOGS * 86400
        expired = []
        without_log = []
        for file in self._newest_first([os.geteuid()]):
            if f"{file.job_id}.log" not in names:
                without_log.append(file.job_id)
            elif file.modified < cutoff:
                expired.append(file.job_id)
        for job_id in expired + without_log[MAX_RECORDS:]:
            if not is_alive(job_id):
                self.remove(job_id)

    def _job_ids(self, uid: int) -> Iterator[str]:
        names = (name for name in list_folder(self._folder_of(uid)) if name.endswith(".json"))
        return filter(JOB_ID.fullmatch, (name.removesuffix(".json") for name in names))

    def _newest_first(self, users: list[int]) -> list[_RecordFile]:
        files = []
        for uid in users:
            for job_id in self._job_ids(uid):
                with contextlib.suppress(OSError):
                    modified = os.lstat(self.path(job_id, "json", uid)).st_mtime
                    files.append(_RecordFile(modified, job_id, uid))
        return sorted(files, reverse=True)


def _acl_that_lets_read(uid: int) -> bytes:
    """Return a POSIX ACL in the kernel's format: a version, then a tag, permissions and an id for each entry."""
    no_id = 0xFFFFFFFF
    entries = (
        (0x01, 6, no_id),  # the file's owner reads and writes
        (0x02, 4, uid),  # this user reads
        (0x04, 0, no_id),  # the file's group
        (0x10, 4, no_id),  # the mask
        (0x20, 0, no_id),  # others
    )
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
