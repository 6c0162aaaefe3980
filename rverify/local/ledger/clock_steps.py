"""Move the times of jobs along with the clock when that is stepped. `system.clock` explains why that is enough."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rverify.local.store.checks import checked
from rverify.local.system.clock import step_between
from rverify.local.system.processes import boot_id
from rverify.placement.model.job import Job


def write_clock(boot_time: float) -> dict[str, Any]:
    """Return the `clock` of ledger.json, which says how the clock was set when the jobs' times were written."""
    return {"boot": boot_id(), "boot_time": boot_time}


def step_since(stored: Mapping[str, Any] | None, boot_time: float) -> float:
    """Return by how many seconds the clock has been set forward since `write_clock` gave `stored`."""
    if stored is None or stored["boot"] != boot_id():  # an earlier release wrote the ledger, or an earlier boot
        return 0.0
    return step_between(checked(stored["boot_time"], int, float), boot_time)


def moved(job: Job, step: float) -> Job:
    """Return a job with its times later by `step` seconds. No time goes back past 1970."""
    if not step:
        return job
    return job._replace(
        submitted=max(job.submitted + step, 0),
        start=None if job.start is None else max(job.start + step, 0),
        end=None if job.end is None else max(job.end + step, 0),
    )
