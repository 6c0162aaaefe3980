"""Act on a job from another process: the work of `rverify wait`, `logs` and `cancel`."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError, RverifyError, UnavailableError
from rverify.base.files import open_regular
from rverify.local.client.lookup import directory_of_job, unknown_job_error
from rverify.local.ledger.admin import release_dead_jobs
from rverify.local.ledger.ledger import Ledger
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import Outcome
from rverify.local.system.marks import job_processes, mark_of
from rverify.local.system.processes import Process
from rverify.local.system.signalling import GRACE_SECONDS, signal_together

_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_FOR_THE_RELEASE = 2
_SECONDS_BEFORE_GIVING_UP = 2 * GRACE_SECONDS + 5


class OutcomeLostError(RverifyError):
    """A job has ended without an exit status on record, because its `rverify run` was killed."""

    status = 125

    def __init__(self, job_id: str) -> None:
        super().__init__(f"job {job_id} is over, but its exit status is not known: its `rverify run` was killed")


class JobHandle:
    """One job, found by its id. Making one raises InputError if the job is neither alive nor on record."""

    def __init__(self, directory: StateDirectory, job_id: str) -> None:
        self.id = job_id
        self._directory = directory_of_job(directory, job_id)
        self._pipes = self._directory.pipes
        self._record = self._directory.job_files.read(job_id, self._pipes.user_of(job_id))
        if self._record is None and not self._is_alive():
            raise unknown_job_error(job_id)

    @property
    def has_started(self) -> bool:
        """Return whether the job's command has been started, and the job has not been released yet."""
        return bool(self._pipes.read_processes(self.id))

    def wait(self) -> Outcome:
        """Wait for the job's outcome and return it, or raise OutcomeLostError."""
        while self._is_outcome_pending():
            time.sleep(_SECONDS_BETWEEN_POLLS)
        if self._record is None or self._record.outcome is None:
            raise OutcomeLostError(self.id)
        # Give its `run` a moment to release the GPUs. If it has left something running, that can take long.
        deadline = self._record.outcome.end + _SECONDS_FOR_THE_RELEASE
        while time.time() < deadline and self._pipes.user_of(self.id) is not None and self._is_alive():
            time.sleep(0.01)
        return self._record.outcome

    def read_log(self, follow: bool) -> Iterator[bytes]:
        """Yield the job's log in pieces. With `follow`, go on until the job has an outcome."""
        user = self.require_permission("read its log")
        try:
            descriptor = open_regular(self._directory.job_files.path(self.id, "log", user), owner=user)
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
        user = self._record.user if self._record else self._pipes.user_of(self.id)
        if user is None:
            raise unknown_job_error(self.id)
        if os.geteuid() not in (user, self._directory.layout.owner, 0):
            raise InputError(f"job {self.id} is {name_of_uid(user)}'s, and only its owner or the admin can {action}")
        return user

    @contextlib.contextmanager
    def cancelling(self) -> Iterator[bool]:
        """Tell the job to end, and yield whether it was still alive. Leaving the block waits until it is gone.

        The two steps let a caller cancel several jobs before waiting for any. The job's own `run` does the signalling
        if it is still alive; otherwise this process does.
        """
        user = self.require_permission("cancel it")
        if not self._is_alive():
            yield False
            return
        record = self._record
        supervisor = record.supervisor if record else None
        if supervisor and not supervisor.belongs_to(user):
            supervisor = None
        with contextlib.ExitStack() as stack:
            if record and supervisor:
                stack.enter_context(self._directory.job_files.cancel_request(record))
                self._pipes.wake(self.id)
                if supervisor.is_stopped:
                    supervisor.signal(signal.SIGCONT)
            else:
                self._signal_orphans(user, signal.SIGTERM)
            told_at = time.monotonic()
            yield True
            self._wait_until_gone(user, supervisor, told_at)
        with contextlib.suppress(RverifyError, OSError):
            release_dead_jobs(Ledger(self._directory))

    def _wait_until_gone(self, user: int, supervisor: Process | None, told_at: float) -> None:
        while self._is_alive():
            waited = time.monotonic() - told_at
            if waited > _SECONDS_BEFORE_GIVING_UP:
                cause = f"It is stuck, or only {name_of_uid(user)} or root can signal what is left of it"
                raise UnavailableError(f"job {self.id} has not ended. {cause}")
            if waited > GRACE_SECONDS and not (supervisor and supervisor.is_alive):
                self._signal_orphans(user, signal.SIGKILL)
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _signal_orphans(self, user: int, number: int) -> None:
        """Signal what is left of a job whose `run` is gone.

        Only processes of the job's user are signalled, since that user can write any pid in the job's list.
        """
        marks = {mark_of(self._directory.origin, self.id)}
        listed = [process for process in self._pipes.read_processes(self.id) if process.belongs_to(user)]

        def find() -> list[Process]:
            return [process for process in job_processes(marks, listed) if process.belongs_to(user)]

        signal_together(find, number)

    def _is_alive(self) -> bool:
        return self._directory.liveness().is_alive(self.id)

    def _is_outcome_pending(self) -> bool:
        """Read the record again, and return whether an outcome is still to come."""
        record = self._record
        has_supervisor = bool(record and record.supervisor and record.supervisor.is_alive)
        # The outcome is written before the job closes its pipe, so check liveness first and read the record second.
        is_alive = has_supervisor or self._is_alive()
        self._record = self._directory.job_files.read(self.id, record.user if record else None) or record
        return is_alive and not (self._record and self._record.outcome)
