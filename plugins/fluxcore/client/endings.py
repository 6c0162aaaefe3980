"""Add each job's state and exit status to the scheduler's events of its end. This runs in Flux's Python.

Flux tells a scheduler only that a job's resources are free. So the reader of the events asks job-list, and the
scheduler spends nothing on it while nobody reads them.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

from flux.constants import FLUX_JOB_STATE_INACTIVE
from flux.job import JobID

from rverify.plugins.fluxcore.queue.flux_jobs import ATTRIBUTES, FluxJob

# job-list lags behind the scheduler. A job that has only left the queue, as at urgency 0, does not end at all.
_SECONDS_TO_BECOME_INACTIVE = 2
_SECONDS_FOR_A_REPLY = 0.05


def with_endings(handle: Any, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Fill in `state` and `exit_status`, and return the events. Both stay None if Flux has purged the job."""
    lookups = []
    for event in events:
        if event["event"] in ("finish", "cancel"):
            request = {"id": int(JobID(event["job"])), "attrs": ATTRIBUTES, "state": FLUX_JOB_STATE_INACTIVE}
            lookups.append((event, handle.rpc("job-list.list-id", request)))
    deadline = time.monotonic() + _SECONDS_TO_BECOME_INACTIVE
    for event, future in lookups:
        with contextlib.suppress(OSError):
            future.wait_for(max(deadline - time.monotonic(), _SECONDS_FOR_A_REPLY))
            job = FluxJob(future.get()["job"])
            has_come_back = event["event"] == "cancel" and job.has_started  # so this event was not its end
            if job.outcome and not has_come_back:
                event.update(job.outcome._asdict())
    return events
