"""End jobs from another process: the work of `rverify cancel`."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence

from rverify.base.accounts import name_of_uid
from rverify.base.errors import RverifyError, UnavailableError
from rverify.local.jobs import JobHandle
from rverify.local.ledger.admin import release_dead_jobs
from rverify.local.ledger.ledger import Ledger
from rverify.local.store.cancel_requests import cancel_request
from rverify.local.system.marks import job_processes, mark_of
from rverify.local.system.processes import Process
from rverify.local.system.signalling import GRACE_SECONDS, signal_together

_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_BEFORE_GIVING_UP = 2 * GRACE_SECONDS + 5


def cancel_jobs(jobs: Sequence[JobHandle]) -> list[JobHandle]:
    """End jobs, wait until they are gone, and return those that had already ended.

    Raises InputError, before any job is told, if one is not the caller's to cancel.
    """
    for job in jobs:
        job.require_permission("cancel it")
    already_ended = []
    with contextlib.ExitStack() as stack:
        # Waiting jobs go first, so that none of them starts on a GPU that a cancelled job frees.
        for job in sorted(jobs, key=lambda job: job.has_started):
            if job.is_alive():
                stack.enter_context(_cancelling(job))
            else:
                already_ended.append(job)
    return already_ended


@contextlib.contextmanager
def _cancelling(job: JobHandle) -> Iterator[None]:
    """Tell a job to end. Leaving the block waits until it is gone.

    The job's own `run` does the signalling if it is still alive; otherwise this process does.
    """
    user = job.require_permission("cancel it")
    record = job.record
    supervisor = record.supervisor if record else None
    if supervisor and not supervisor.belongs_to(user):
        supervisor = None
    with contextlib.ExitStack() as stack:
        if record and supervisor:
            stack.enter_context(cancel_request(job.directory.layout, record))
            job.directory.pipes.wake(job.id)
            if supervisor.is_stopped:
                supervisor.signal(signal.SIGCONT)
        else:
            _signal_orphans(job, user, signal.SIGTERM)
        told_at = time.monotonic()
        yield
        _wait_until_gone(job, user, supervisor, told_at)
    with contextlib.suppress(RverifyError, OSError):
        release_dead_jobs(Ledger(job.directory))


def _wait_until_gone(job: JobHandle, user: int, supervisor: Process | None, told_at: float) -> None:
    while job.is_alive():
        waited = time.monotonic() - told_at
        if waited > _SECONDS_BEFORE_GIVING_UP:
            cause = f"It is stuck, or only {name_of_uid(user)} or root can signal what is left of it"
            raise UnavailableError(f"job {job.id} has not ended. {cause}")
        if waited > GRACE_SECONDS and not (supervisor and supervisor.is_alive):
            _signal_orphans(job, user, signal.SIGKILL)
        time.sleep(_SECONDS_BETWEEN_POLLS)


def _signal_orphans(job: JobHandle, user: int, number: int) -> None:
    """Signal what is left of a job whose `run` is gone.

    Only processes of the job's user are signalled, since that user can write any pid in the job's list.
    """
    marks = {mark_of(job.directory.origin, job.id)}
    listed = [process for process in job.directory.pipes.read_processes(job.id) if process.belongs_to(user)]

    def find() -> list[Process]:
        return [process for process in job_processes(marks, listed) if process.belongs_to(user)]

    signal_together(find, number)
