"""End jobs from another process: the work of `rverify cancel`.

A job's supervisor does the signalling: `cancel` leaves a request, and wakes it through the job's pipe. That takes no
pid, so it works across PID namespaces and users. Only where the supervisor is gone does `cancel` send signals itself.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Sequence
from functools import partial

from rverify.base.accounts import name_of_uid
from rverify.base.errors import RverifyError, UnavailableError
from rverify.formats.batch_options import BatchOptions
from rverify.local.jobs import JobHandle
from rverify.local.ledger.admin import release_dead_jobs
from rverify.local.ledger.ledger import Ledger
from rverify.local.store.cancel_requests import CancelRequest, is_cancel_requested
from rverify.local.system.marks import job_processes, mark_of
from rverify.local.system.processes import Process
from rverify.local.system.signalling import signal_together

_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_AFTER_SIGKILL = 15
_SECONDS_FOR_A_JOB_OUT_OF_REACH = 2  # it may be about to end by itself


def cancel_jobs(jobs: Sequence[JobHandle]) -> list[JobHandle]:
    """End jobs, wait until they are gone, and return those that had already ended.

    Raises InputError, before any job is told, if one is not the caller's to cancel. Raises UnavailableError, after
    the others have ended, if some do not end.
    """
    # Waiting jobs go first, so that none of them starts on a GPU that a cancelled job frees.
    cancellations = [_Cancellation(job) for job in sorted(jobs, key=lambda job: job.has_started)]
    needed = []
    already_ended = []
    for cancellation in cancellations:
        if cancellation.job.is_alive():
            needed.append(cancellation)
        else:
            already_ended.append(cancellation.job)

    with contextlib.ExitStack() as stack:
        for cancellation in needed:
            cancellation.leave_request(stack)
        pending = [cancellation for cancellation in needed if not cancellation.failure]
        _tell_jobs(pending)
        while pending := [cancellation for cancellation in pending if not cancellation.is_finished()]:
            # A supervisor that was killed just now may not have sent SIGTERM.
            _tell_jobs([cancellation for cancellation in pending if cancellation.has_lost_supervisor])
            _signal_orphans([cancellation for cancellation in pending if cancellation.needs_sigkill], signal.SIGKILL)
            time.sleep(_SECONDS_BETWEEN_POLLS)

    directories = {cancellation.job.directory.path: cancellation.job.directory for cancellation in needed}
    for directory in directories.values():
        with contextlib.suppress(RverifyError, OSError):
            release_dead_jobs(Ledger(directory))
    if failures := [cancellation.failure for cancellation in needed if cancellation.failure]:
        raise UnavailableError("\n".join(failures))
    return already_ended


def _tell_jobs(cancellations: Sequence[_Cancellation]) -> None:
    """Wake each job's supervisor, or send SIGTERM to the job's processes if it has none."""
    orphaned = [cancellation for cancellation in cancellations if not cancellation.wake_supervisor()]
    has_reached_any = _signal_orphans(orphaned, signal.SIGTERM)
    for cancellation in orphaned:
        cancellation.is_out_of_reach = not has_reached_any
    for cancellation in cancellations:
        cancellation.told_at = time.monotonic()


def _signal_orphans(cancellations: Sequence[_Cancellation], number: int) -> bool:
    """Signal what is left of jobs whose supervisors are gone, and return whether anything could be signalled."""
    results = []
    for user in {cancellation.user for cancellation in cancellations}:
        jobs = [cancellation.job for cancellation in cancellations if cancellation.user == user]
        results.append(signal_together(partial(_processes_of, jobs, user), number))
    return any(results)


def _processes_of(jobs: Sequence[JobHandle], user: int) -> list[Process]:
    """Return the processes of one user's jobs. No other user's counts, since a job's list can name any pid."""
    marks = {mark_of(job.directory.origin, job.id) for job in jobs}
    listed = (process.seen_from_here() for job in jobs for process in job.directory.pipes.read_processes(job.id))
    roots = [process for process in listed if process and process.belongs_to(user)]
    return [process for process in job_processes(marks, roots) if process.belongs_to(user)]


class _Cancellation:
    """The ending of one job. Making one raises InputError if the caller may not cancel it."""

    def __init__(self, job: JobHandle) -> None:
        self.job = job
        self.failure: str | None = None  # why the job has not ended
        self.told_at = 0.0
        self.is_out_of_reach = False  # it has no supervisor, and no process that the caller can signal
        self.user = job.require_permission("cancel it")
        self._supervisor = job.record.supervisor if job.record else None
        self._grace = BatchOptions(grace=job.record.grace if job.record else None).grace_seconds
        self._request: CancelRequest | None = None
        self._is_left_to_supervisor = False

    def leave_request(self, stack: contextlib.ExitStack) -> None:
        """Leave the request that the job's supervisor looks for. It lasts at least as long as `stack`."""
        record = self.job.record
        layout = self.job.directory.layout
        if record is None:
            return
        try:
            self._request = CancelRequest(layout, record)
        except OSError as error:
            if self._is_supervised() and not is_cancel_requested(layout, record):  # another `cancel` may have the lock
                self.failure = (
                    f"job {self.job.id} cannot be asked to end: {layout.path}: {error.strerror}. "
                    "Send SIGTERM to its `rverify run`, or make the state directory writable"
                )
        else:
            stack.callback(self._request.close)

    def wake_supervisor(self) -> bool:
        """Wake the job's supervisor, and continue it if it is stopped. Return False if there is none to ask."""
        self._is_left_to_supervisor = self.job.record is not None and self._is_supervised()
        if not self._is_left_to_supervisor:
            return False
        self.job.directory.pipes.wake(self.job.id)
        supervisor = self._supervisor.seen_from_here() if self._supervisor else None
        if supervisor and supervisor.is_stopped and supervisor.belongs_to(self.user):
            supervisor.signal(signal.SIGCONT)
        return True

    def is_finished(self) -> bool:
        """Return whether the job is gone, or has taken so long that `failure` is now set."""
        if not self.job.is_alive():
            self._withdraw_request()
            return True
        patience = _SECONDS_FOR_A_JOB_OUT_OF_REACH if self.is_out_of_reach else self._grace + _SECONDS_AFTER_SIGKILL
        if time.monotonic() > self.told_at + patience:
            self.failure = f"job {self.job.id} has not ended. {self._cause_of_failure()}"
        return self.failure is not None

    @property
    def has_lost_supervisor(self) -> bool:
        """Return whether the supervisor that was to end the job has gone since."""
        return self._is_left_to_supervisor and not self._is_supervised()

    @property
    def needs_sigkill(self) -> bool:
        """Return whether the job's grace period is over, and no supervisor is left to kill it."""
        return time.monotonic() > self.told_at + self._grace and not self._is_left_to_supervisor

    def _is_supervised(self) -> bool:
        return self.job.directory.pipes.is_supervised(self.job.id, self._supervisor)

    def _withdraw_request(self) -> None:
        """Withdraw the request, unless the job has no outcome. The request then shows that it was not interrupted."""
        record = self.job.directory.job_files.read(self.job.id, self.user)
        if self._request and (record is None or record.outcome):
            self._request.withdraw()

    def _cause_of_failure(self) -> str:
        if self._is_supervised():
            cause = "It is stuck, or its `rverify run` is stopped and cannot be continued from here"
            stays = self._request and self._request.outlasts_caller
            return f"{cause}. The request stays in force" if stays else cause
        return (
            "Its `rverify run` is gone, and what is left of it is stuck or cannot be signalled from here. "
            f"Cancel it as {name_of_uid(self.user)} or root, on the host or in the job's own container"
        )
