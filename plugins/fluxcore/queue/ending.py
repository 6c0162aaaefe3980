"""End Flux jobs: cancel runs, and end a placeholder as its list or job has ended."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Mapping
from typing import Any

from rverify.plugins.fluxcore.queue.connection import Connection, Reply
from rverify.plugins.fluxcore.queue.flux_jobs import Outcome
from rverify.plugins.fluxcore.queue.records import EXIT_STATUS_MEMO, STATE_MEMO

HELD = 0  # the urgency at which Flux keeps a job from the scheduler

_DEFAULT_URGENCY = 16
_FATAL_SEVERITY = 0
_ERRORS_FOR_AN_ENDED_JOB = (errno.ENOENT, errno.EINVAL)


def cancel_all(connection: Connection, job_ids: Iterable[int]) -> None:
    """Cancel jobs in this order, and pass over any that has ended."""
    requests = (_exception(job_id, "cancel", "cancelled through rverify") for job_id in job_ids)
    for reply in connection.request_all("job-manager.raise", requests):
        _check(reply)


def raise_exception(connection: Connection, job_id: int, exception_type: str, note: str) -> None:
    """End a job with an exception, unless it has ended."""
    _check(connection.request("job-manager.raise", _exception(job_id, exception_type, note)))


def send_signal(connection: Connection, job_id: int, number: int) -> None:
    """Signal a job's task, if it runs."""
    connection.send("job-manager.kill", {"id": job_id, "signum": int(number)}, _check)


def set_urgency(connection: Connection, job_id: int, urgency: int) -> None:
    """Change a job's urgency, unless it has ended."""
    _check(connection.request("job-manager.urgency", {"id": job_id, "urgency": urgency}))


def add_memos(connection: Connection, job_id: int, memos: Mapping[str, Any]) -> None:
    """Add memos to a job, unless it has ended."""
    _check(connection.request("job-manager.memo", {"id": job_id, "memo": memos}))


def end_placeholder(connection: Connection, job_id: int, outcome: Outcome) -> None:
    """End a placeholder with this outcome, unless it has ended. That starts or cancels the jobs that depend on it."""
    add_memos(connection, job_id, {STATE_MEMO: outcome.state, EXIT_STATUS_MEMO: outcome.exit_status})
    if outcome.state == "done":  # only a job that has run satisfies `afterok`
        set_urgency(connection, job_id, _DEFAULT_URGENCY)
    else:
        exception_type = "cancel" if outcome.state == "cancelled" else "rverify"
        raise_exception(connection, job_id, exception_type, f"the jobs that it stands for ended as {outcome.state}")


def _exception(job_id: int, exception_type: str, note: str) -> dict[str, Any]:
    return {"id": job_id, "type": exception_type, "severity": _FATAL_SEVERITY, "note": note}


def _check(reply: Reply) -> None:
    if reply.error not in _ERRORS_FOR_AN_ENDED_JOB:
        reply.get()
