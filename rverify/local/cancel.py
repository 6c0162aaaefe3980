"""End jobs from another process: the work of `rverify cancel`.

A job's supervisor does the signalling: `cancel` leaves a request, and wakes it through the job's pipe. That takes no
pid, so it works across PID namespaces and users. Only where the supervisor is gone does `cancel` send signals itself.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Sequence

from rverify.base.accounts import name_of_uid
from rverify.base.errors import RverifyError, UnavailableError
from rverify.local.jobs import JobHandle
from rverify.local.ledger.admin import release_dead_jobs
from rverify.local.ledger.ledger import Ledger
from rverify.local.store.cancel_requests import CancelRequest, is_cancel_requested
from rverify.local.system.marks import job_processes, mark_of
from rverify.local.system.processes import Process
from rverify.local.system.signalling import GRACE_SECONDS, signal_together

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
        for cancellation in needed:
            cancellation.tell_job()
        pending = needed
        while pending := [cancellation for cancellation in pending if not cancellation.poll()]:
            time.sleep(_SECONDS_BETWEEN_POLLS)

    directories = {cancellation.job.directory.path: cancellation.job.directory for cancellation in needed}
    for directory in directories.values():
        with contextlib.suppress(RverifyError, OSError):
            release_dead_jobs(Ledger(directory))
    if failures := [cancellation.failure for cancellation in needed if cancellation.failure]:
        raise UnavailableError("\n".join(failures))
    return already_ended


class _Cancellation:
    """The ending of one job. Making one raises InputError if the caller may not cancel it."""

    def __init__(self, job: JobHandle) -> None:
        self.job = job
        self.failure: str | None = None  # why the job has not ended
        self._user = job.require_permission("cancel it")
        self._supervisor = job.record.supervisor if job.record else None
        self._grace = GRACE_SECONDS if job.record is None or job.record.grace is None else job.record.grace
        self._request: CancelRequest | None = None
        self._told_at = 0.0
        self._is_out_of_reach = False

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

    def tell_job(self) -> None:
        """Wake the job's supervisor, and continue it if it is stopped. If it is gone, signal what it has left."""
        if self.failure:
            return
        if self.job.record and self._is_supervised():
            self.job.directory.pipes.wake(self.job.id)
            supervisor = self._supervisor.seen_from_here() if self._supervisor else None
            if supervisor and supervisor.is_stopped and supervisor.belongs_to(self._user):
                supervisor.signal(signal.SIGCONT)
        else:
            self._is_out_of_reach = not self._signal_orphans(signal.SIGTERM)
        self._told_at = time.monotonic()

    def poll(self) -> bool:
        """Send SIGKILL if that is due, and return whether the job is gone or has been given up."""
        if self.failure:
            return True
        if not self.job.is_alive():
            self._withdraw_request()
            return True
        waited = time.monotonic() - self._told_at
        patience = _SECONDS_FOR_A_JOB_OUT_OF_REACH if self._is_out_of_reach else self._grace + _SECONDS_AFTER_SIGKILL
        if waited > patience:
            self.failure = f"job {self.job.id} has not ended. {self._cause_of_failure()}"
            return True
        if waited > self._grace and not self._is_supervised():
            self._signal_orphans(signal.SIGKILL)
        return False

    def _is_supervised(self) -> bool:
        return self.job.directory.pipes.is_supervised(self.job.id, self._supervisor)

    def _withdraw_request(self) -> None:
        """Withdraw the request, unless the job has no outcome. The request then shows that it was not interrupted."""
        record = self.job.directory.job_files.read(self.job.id, self._user)
        if self._request and (record is None or record.outcome):
            self._request.withdraw()

    def _signal_orphans(self, number: int) -> bool:
        """Signal what is left of a job whose supervisor is gone, and return whether any of it could be signalled.

        Only processes of the job's user are signalled, since that user can write any pid in the job's list.
        """
        directory = self.job.directory
        marks = {mark_of(directory.origin, self.job.id)}
        visible = filter(None, map(Process.seen_from_here, directory.pipes.read_processes(self.job.id)))
        listed = [process for process in visible if process.belongs_to(self._user)]

        def find() -> list[Process]:
            return [process for process in job_processes(marks, listed) if process.belongs_to(self._user)]

        return signal_together(find, number)

    def _cause_of_failure(self) -> str:
        if self._is_supervised():
            cause = "It is stuck, or its `rverify run` is stopped and cannot be continued from here"
            stays = self._request and self._request.outlasts_caller
            return f"{cause}. The request stays in force" if stays else cause
        if self._is_out_of_reach:
            return (
                "Its `rverify run` is gone, and what is left of it cannot be signalled from here. "
                f"Cancel it as {name_of_uid(self._user)} or root, on the host or in the job's own container"
            )
        return "A process of it is stuck, and has outlived SIGKILL"
