"""Act on a job from another process: the work of `rverify wait` and `logs`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError, RverifyError
from rverify.base.files import open_regular
from rverify.formats.batch_options import EXIT_NOT_KNOWN
from rverify.local.client.lookup import directory_of_job, unknown_job_error
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import Outcome

_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_FOR_THE_RELEASE = 2


class OutcomeLostError(RverifyError):
    """A job has ended without an exit status on record, because its `rverify run` was killed."""

    status = EXIT_NOT_KNOWN

    def __init__(self, job_id: str) -> None:
        super().__init__(f"job {job_id} is over, but its exit status is not known: its `rverify run` was killed")


class JobHandle:
    """One job, found by its id. Making one raises InputError if the job is neither alive nor on record."""

    def __init__(self, directory: StateDirectory, job_id: str) -> None:
        self.id = job_id
        self.directory = directory_of_job(directory, job_id)
        self._pipes = self.directory.pipes
        self.record = self.directory.job_files.read(job_id, self._pipes.user_of(job_id))
        if self.record is None and not self.is_alive():
            raise unknown_job_error(job_id)

    @property
    def has_started(self) -> bool:
        """Return whether the job's command has been started, and the job has not been released yet."""
        return bool(self._pipes.read_processes(self.id))

    def wait(self) -> Outcome:
        """Wait for the job's outcome and return it, or raise OutcomeLostError."""
        while self._is_outcome_pending():
            time.sleep(_SECONDS_BETWEEN_POLLS)
        if self.record is None or self.record.outcome is None:
            raise OutcomeLostError(self.id)
        # Give its `run` a moment to release the GPUs. If it has left something running, that can take long.
        since_end = max(time.time() - self.record.outcome.end, 0)  # the clock may have been set back
        deadline = time.monotonic() + _SECONDS_FOR_THE_RELEASE - since_end
        while time.monotonic() < deadline and self._pipes.user_of(self.id) is not None and self.is_alive():
            time.sleep(0.01)
        return self.record.outcome

    def read_log(self, follow: bool) -> Iterator[bytes]:
        """Yield the job's log in pieces. With `follow`, go on until the job has an outcome."""
        user = self.require_permission("read its log")
        try:
            descriptor = open_regular(self.directory.job_files.path(self.id, "log", user), owner=user)
        except FileNotFoundError:
            raise InputError(f"job {self.id} has no log: only one that is run with --detach has") from None
        with open(descriptor, "rb", buffering=0) as log:
            while True:
                # Check before reading, so that the last lines are not missed.
                has_more_to_come = follow and self._is_outcome_pending()
                while piece := log.read(1 << 16):
                    yield piece
                if not has_more_to_come:
                    return
                time.sleep(_SECONDS_BETWEEN_POLLS)

    def require_permission(self, action: str) -> int:
        """Return the job's uid. Raise InputError about `action` unless the caller is that user, the admin or root."""
        user = self.record.user if self.record else self._pipes.user_of(self.id)
        if user is None:
            raise unknown_job_error(self.id)
        if os.geteuid() not in (user, self.directory.layout.owner, 0):
            raise InputError(f"job {self.id} is {name_of_uid(user)}'s, and only its owner or the admin can {action}")
        return user

    def is_alive(self) -> bool:
        """Return whether any process of the job is left."""
        return self.directory.liveness().is_alive(self.id)

    def _is_outcome_pending(self) -> bool:
        """Read the record again, and return whether an outcome is still to come."""
        record = self.record
        has_supervisor = bool(record and self._pipes.is_supervised(self.id, record.supervisor))
        # The outcome is written before the job closes its pipe, so check liveness first and read the record second.
        is_alive = has_supervisor or self.is_alive()
        self.record = self.directory.job_files.read(self.id, record.user if record else None) or record
        return is_alive and not (self.record and self.record.outcome)
