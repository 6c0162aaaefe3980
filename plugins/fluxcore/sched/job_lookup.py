"""What Flux says of a job that the scheduler does not have."""

from __future__ import annotations

from typing import Any

from flux.job import JobID

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.schedule.view import EngineView

_SCHED, _RUN, _INACTIVE = 8, 16, 64


def plain_id(text: object) -> str:
    try:
        return str(JobID(str(text)).f58plain)
    except (ValueError, OSError):
        raise InputError(f"{quoted(text)} is not a Flux job id") from None


def known_id(handle: Any, engine: EngineView, text: object, viewer: int | None = None) -> str:
    """The id of a job that the engine has. To a `viewer`, another user's job looks like one that does not exist."""
    job_id = plain_id(text)
    job = engine.waiting.get(job_id) or engine.running.get(job_id)
    if job and viewer in (None, job.user):
        return job_id
    listed = None if job else _listed(handle, job_id)
    where = _whereabouts(job_id, listed) if listed and viewer in (None, listed["userid"]) else "there is no such job"
    raise InputError(f"job {job_id} is not with the scheduler: {where}")


def has_ended(handle: Any, job_id: str) -> bool:
    listed = _listed(handle, job_id)
    return listed is None or bool(listed["state"] == _INACTIVE)


def is_waiting(handle: Any, job_id: str) -> bool:
    return bool((_listed(handle, job_id) or {}).get("state") == _SCHED)


def is_running(handle: Any, job_id: str) -> bool:
    return bool((_listed(handle, job_id) or {}).get("state") == _RUN)


def _whereabouts(job_id: str, listed: Any) -> str:
    if listed.get("exception_type") == "preempt":
        return f"it was {listed.get('exception_note') or 'preempted'}"
    if listed["state"] == _INACTIVE:
        return "it has ended"
    if listed.get("dependencies"):
        return f"it waits for {', '.join(listed['dependencies'])}"
    if listed.get("urgency") == 0:
        return f"it is held at urgency 0. Let it go with: flux job urgency {job_id} default"
    return "it was only just submitted, or its Flux queue is stopped. See: flux queue status"


def _listed(handle: Any, job_id: str) -> Any:
    attributes = ["state", "urgency", "dependencies", "userid", "exception_type", "exception_note"]
    request = {"id": int(JobID(job_id)), "attrs": attributes}
    try:
        return handle.rpc("job-list.list-id", request).get()["job"]
    except FileNotFoundError:
        return None
