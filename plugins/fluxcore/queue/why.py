"""Answer `rverify why` for a job that the scheduler does not have under that id.

That is a list, a job that may run again, one that waits for another, or one that has ended.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from rverify.base.errors import InputError
from rverify.base.records import to_json
from rverify.formats.messages import Json, write_why
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Reason
from rverify.placement.report.job_rows import holds_nothing_until
from rverify.placement.report.records import FinishedJob, JobStatus, RequestStatus, Why
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.catalog import Catalog
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.flux_jobs import format_id
from rverify.plugins.fluxcore.queue.folding import Job, awaited_jobs


def explain(uri: str, job_id: str, ask_scheduler: Callable[[str], Json]) -> Json | None:
    """Return the JSON of `why`, or None if the instance has no such job, or the caller may not know more of it."""
    catalog = Catalog(Connection(uri))
    try:
        job = catalog.find(job_id)
    except InputError:
        return None
    if job.has_ended or job.row.kind == "list":
        (row,) = catalog.rows_with_gpus([job])
        note = _cause_of_end(job) if job.has_ended else _unmet_dependencies(job)
        return dict(to_json(FinishedJob.of(row)._replace(note=note)))
    if not job.runs:  # its `rverify run` is just submitting it
        return None

    run = job.runs[-1]
    if cause := _unmet_dependencies(job):
        return _waiting(catalog, job, cause)
    if not run.is_active:
        return _waiting(catalog, job, _wait_for_next_run(job))
    return {**ask_scheduler(format_id(run.id)), "id": job.row.id}


def _cause_of_end(job: Job) -> str | None:
    """Return what Flux says of the exception that ended a job, such as the job for which it was preempted."""
    last = job.runs[-1] if job.runs else job.main
    says_more_than_its_state = last.role != records.PLACEHOLDER or last.exception == "dependency"
    return last.cause if last.cause and says_more_than_its_state else None


def _unmet_dependencies(job: Job) -> str | None:
    """Return words for the dependencies that a job still has, if it has any."""
    dependencies = job.main.entry.get("dependencies")
    if not dependencies:
        return None
    job_ids = awaited_jobs(job.main)
    if len(job_ids) == len(dependencies):
        return holds_nothing_until(job_ids)
    return f"it waits for {', '.join(dependencies)}"


def _wait_for_next_run(job: Job) -> str:
    submitter = f"its follow-up, job {format_id(job.active[0].id)}," if job.active else "its `rverify run`"
    return f"its last run has ended, and {submitter} has yet to submit the next"


def _waiting(catalog: Catalog, job: Job, cause: str) -> Json | None:
    """Return the JSON for a job that waits for another, or None if the caller may not read what it asks for."""
    run = job.runs[-1]
    if not run.command:
        return None
    row = job.row
    request = job_from_jobspec(row.id, catalog.flux_jobs.original_jobspec(run.id)).request
    status = JobStatus(
        id=row.id,
        name=row.name,
        state="pending",
        type=request.need.type,
        priority=run.entry["urgency"],
        user=row.user,
        wants=request.describe(),
        request=RequestStatus.of(request),
        affinity=None,
        pin=None,
        submitted=row.submitted,
        start=None,
        end=None,
        estimated_start=None,
        nodes=[],
        local=None,
        reason=Reason("dependency", f"wants {request.describe()}; {cause}."),
        user_name=row.user_name,
    )
    return write_why(Why(status, time.time(), position=None, classes=[]))
