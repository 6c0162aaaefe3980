"""Hand a job or a list over to a fork of this process, for `run --detach`."""

from __future__ import annotations

import contextlib
import os

from rverify.base.errors import InputError
from rverify.local.client.queue_client import QueueClient
from rverify.local.store.registration import JobRegistration
from rverify.local.supervise.background import Background


def fork_if_detached(client: QueueClient, detach: bool) -> Background | None:
    """With `detach`, go on in a fork while the caller waits to be released. Call it before the first submission.

    Without it, raise InputError if the job is to start after one that the caller is part of.
    """
    if detach:
        background = Background()
        client.jobs.adopt_after_fork()
        return background
    for job_id in client.submission.enclosing_ids:
        if job_id in client.jobs.dependencies.job_ids:
            raise InputError(f"this run is within job {job_id}, so --after {job_id} would wait for ever. Add --detach")
    return None


def release_caller(background: Background, registration: JobRegistration) -> None:
    """Print a job's id, send all further output to its log, and let the calling process exit."""
    assert registration.log is not None
    with contextlib.suppress(OSError):
        os.write(1, f"{registration.record.id}\n".encode())
    background.release_caller(registration.log)
