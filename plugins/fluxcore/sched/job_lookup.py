"""Resolve the job ids that users give, and ask Flux's job-list service about jobs that the engine does not have."""

from __future__ import annotations

from typing import Any

from flux.constants import FLUX_JOB_STATE_INACTIVE, FLUX_JOB_STATE_RUN, FLUX_JOB_STATE_SCHED
from flux.job import JobID

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore.queue.names import PLACEHOLDER_SUFFIX

_ATTRIBUTES = ["name", "state", "urgency", "dependencies", "userid", "exception_type", "exception_note"]


def normalized_id(text: object) -> str:
    """Convert a job id in any of Flux's encodings to the one that the engine uses. Raise InputError if it is none."""
    try:
        return str(JobID(str(text)).f58plain)
    except (ValueError, OSError):
        raise InputError(f"{quoted(text)} is not a Flux job id") from None


def require_known_job(handle: Any, engine: EngineView, text: object, viewer: int | None = None) -> str:
    """Return the normalized id of a job that the engine has. Otherwise raise an InputError that says where the job is.

    To a `viewer`, who is a guest in private mode, another user's job looks like one that does not exist.
    """
    job_id = normalized_id(text)
    job = engine.waiting.get(job_id) or engine.running.get(job_id)
    if job and viewer in (None, job.user):
        return job_id
    explanation = "there is no such job"
    if job is None:
        entry = _list_entry(handle, job_id)
        if entry and viewer in (None, entry["userid"]):
            explanation = _why_not_with_scheduler(job_id, entry)
    raise InputError(f"job {job_id} is not with the scheduler: {explanation}")


def has_ended(handle: Any, job_id: str) -> bool:
    """Return whether Flux has the job as inactive, or has purged it."""
    return _state(handle, job_id) in (None, FLUX_JOB_STATE_INACTIVE)


def is_waiting(handle: Any, job_id: str) -> bool:
    """Return whether Flux has the job as waiting for resources."""
    return bool(_state(handle, job_id) == FLUX_JOB_STATE_SCHED)


def is_running(handle: Any, job_id: str) -> bool:
    """Return whether Flux has the job as running, and not yet in cleanup."""
    return bool(_state(handle, job_id) == FLUX_JOB_STATE_RUN)


def _state(handle: Any, job_id: str) -> int | None:
    entry = _list_entry(handle, job_id)
    return None if entry is None else int(entry["state"])


def _why_not_with_scheduler(job_id: str, entry: Any) -> str:
    if entry.get("exception_type") == "preempt":
        return f"it was {entry.get('exception_note') or 'preempted'}"
    if entry["state"] == FLUX_JOB_STATE_INACTIVE:
        return "it has ended"
    if entry.get("name", "").endswith(PLACEHOLDER_SUFFIX):  # to let it go would start the jobs that wait for it
        return "it stands for a list, or for a job that may run again. For the ids of its runs see: rverify status"
    if entry.get("dependencies"):
        return f"it waits for {', '.join(entry['dependencies'])}"
    if entry.get("urgency") == 0:
        return f"it is held at urgency 0. Let it go with: flux job urgency {job_id} default"
    return "it was only just submitted, or its Flux queue is stopped. See: flux queue status"


def _list_entry(handle: Any, job_id: str) -> Any:
    """Return the job's _ATTRIBUTES from job-list, or None if Flux does not know the job."""
    request = {"id": int(JobID(job_id)), "attrs": _ATTRIBUTES}
    try:
        return handle.rpc("job-list.list-id", request).get()["job"]
    except FileNotFoundError:
        return None
