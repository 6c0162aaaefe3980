"""Keep each job's record and log in its user's own folder, which no other member can write.

    jobs/ID.json             its record: what was asked for, its start and its outcome. See `job_record`
    jobs/ID.log              the output of a detached job
    jobs/ID.run, .rerun      what `rerun` needs. See `saved_run`
    jobs/ID.lines, .progress the lines of a list. See `list_files`
    jobs/ID.within/          the state directory of the runs within the job

The time of a record's last change is also when its job was last known to be alive.
"""

from __future__ import annotations

import contextlib
import os
import struct
from functools import cache

from rverify.base.atomic import discard_file, replace_file
from rverify.base.files import open_regular, read_regular
from rverify.local.liveness.job_ids import JOB_ID, job_number
from rverify.local.store.cancel_requests import is_cancel_requested
from rverify.local.store.job_record import DAMAGE_ERRORS, JobRecord, decode_record, encode_last_line, encode_record
from rverify.local.store.layout import Layout
from rverify.local.system.files import list_folder, open_folder

DAYS_TO_KEEP_RECORDS = 30

# The record comes last, so that a removal that is killed leaves no file that pruning would not find.
_SUFFIXES = ("run", "rerun", "lines", "progress", "log", "json")


class JobFiles:
    """The records and logs of one state directory. A `uid` that is left out is the caller's."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._folder_of = cache(lambda uid: str(layout.home(uid) / "jobs"))

    def path(self, job_id: str, suffix: str, uid: int | None = None) -> str:
        """Return the path of one of a job's files, such as `json` or `log`."""
        folder = self._folder_of(os.geteuid() if uid is None else uid)
        return f"{folder}/{job_id}.{suffix}"

    def exists(self, job_id: str, suffix: str = "json") -> bool:
        """Return whether the caller has this file of a job."""
        return os.path.lexists(self.path(job_id, suffix))

    def modified(self, job_id: str, suffix: str = "json", uid: int | None = None) -> float:
        """Return when one of a job's files was last changed or touched, or 0 if it is not there."""
        try:
            return os.lstat(self.path(job_id, suffix, uid)).st_mtime
        except OSError:
            return 0

    def last_alive(self, job_id: str, uid: int | None) -> float:
        """Return when a job was last known to be alive, or 0. See `note_alive`."""
        touched = self.modified(job_id, "json", uid)
        with contextlib.suppress(OSError):
            touched = max(touched, os.lstat(self._layout.pipes / job_id).st_mtime)
        return touched

    def note_alive(self, job_id: str) -> None:
        """Note that a job is alive, in case its `run` is dead or stopped. Any member can touch its pipe."""
        with contextlib.suppress(OSError):
            os.utime(self._layout.pipes / job_id, follow_symlinks=False)

    def state_without_outcome(self, record: JobRecord | None) -> str:
        """Return the state of a job that is gone and has no outcome: `interrupted`, unless someone has cancelled it."""
        return "cancelled" if record and is_cancel_requested(self._layout, record) else "interrupted"

    def final_state(self, record: JobRecord) -> str:
        """Return the state of a job that is gone or has an outcome. An interrupted one can be cancelled later."""
        if record.outcome and record.outcome.state != "interrupted":
            return record.outcome.state
        return self.state_without_outcome(record)

    def job_ids(self, uid: int, suffix: str = "json") -> list[str]:
        """Return a user's jobs that have this file, the oldest first."""
        ending = f".{suffix}"
        names = (name.removesuffix(ending) for name in list_folder(self._folder_of(uid)) if name.endswith(ending))
        return sorted(filter(JOB_ID.fullmatch, names), key=job_number)

    def make_folder(self) -> None:
        """Make the caller's folder, if it is missing."""
        # A member's home is checked each time, since another member could have made it.
        if self._layout.is_shared or not os.path.isdir(self._folder_of(os.geteuid())):
            self._layout.make_own_folder("jobs")

    def write(self, record: JobRecord) -> None:
        """Create or replace the record of one of the caller's jobs."""
        self.make_folder()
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

    def touch(self, job_id: str) -> None:
        """Update the timestamps of all the files of one of the caller's jobs."""
        for suffix in _SUFFIXES:
            with contextlib.suppress(OSError):
                os.utime(self.path(job_id, suffix))

    def sync(self, job_id: str) -> None:
        """Wait until what `rerun` needs of one of the caller's jobs is on the disk."""
        for suffix in ("run", "json"):
            with contextlib.suppress(FileNotFoundError), open(open_regular(self.path(job_id, suffix)), "rb") as file:
                os.fsync(file)
        self.sync_folder()

    def sync_folder(self) -> None:
        """Wait until the names of the caller's files are on the disk. Not every file system can do that."""
        with contextlib.suppress(OSError), open_folder(self._folder_of(os.geteuid())) as folder:
            os.fsync(folder)

    def highest_number(self) -> int:
        """Return the highest number of any user's job on record, or 0."""
        users = self._layout.users_with_homes()
        return max((job_number(job_id) for uid in users for job_id in self.job_ids(uid)), default=0)

    def create_log(self, job_id: str) -> int:
        """Create a job's log, which only its user and the admin can read, and return a descriptor of it."""
        self.make_folder()
        descriptor = os.open(self.path(job_id, "log"), os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        if self._layout.owner not in (0, os.geteuid()):
            with contextlib.suppress(OSError):  # on a file system without ACLs, only root can read it for the admin
                os.setxattr(descriptor, "system.posix_acl_access", _acl_that_lets_read(self._layout.owner))
        return descriptor

    def remove(self, job_id: str) -> None:
        """Delete all the files of one of the caller's jobs."""
        if self.exists(job_id, "within"):
            import shutil

            shutil.rmtree(self.path(job_id, "within"), ignore_errors=True)
        for suffix in _SUFFIXES:
            discard_file(self.path(job_id, suffix))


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
