"""Write a message into a running job's own output, and end a job once it has been told why.

A job's leader shell prints the `message` of any request to its `exception` service as a warning, which goes wherever
the job's standard error does. Flux's job-exec reports a lost shell in the same way. The request is no job exception, so
it changes neither the job's state nor its result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from flux.job import JobID, job_raise_async

from rverify.plugins.fluxcore.rpc import ignore_result, look_up_job

_EXEC_EVENTLOG = "guest.exec.eventlog"  # its event `shell.init` names the shell's service and rank
_SHELL_SERVICE = re.compile(r"[0-9]+-shell-\w+")
_MAX_RANK = 1 << 31
_SECONDS_FOR_A_REPLY = 2.0  # a shell that is stopped must not keep its job from being ended
_FATAL_SEVERITY = 0
_LOWEST_SEVERITY = 7


def tell_job(handle: Any, job_id: str, message: str, then: Callable[[], None] = lambda: None) -> None:
    """Have a job's shell print a message. `then` is called afterwards, and also if the job has no shell."""

    def on_eventlog(future: Any) -> None:
        shell = _shell_of(future)
        if shell is None:
            then()
            return
        request = {"type": "rverify", "severity": _LOWEST_SEVERITY, "shell_rank": 0, "message": f"rverify: {message}"}
        reply = handle.rpc(f"{shell['service']}.exception", request, nodeid=shell["leader-rank"])
        reply.then(lambda _: then(), timeout=_SECONDS_FOR_A_REPLY)

    look_up_job(handle, JobID(job_id), [_EXEC_EVENTLOG], flags=0).then(on_eventlog, timeout=_SECONDS_FOR_A_REPLY)


def end_job(handle: Any, job_id: str, exception_type: str, note: str) -> None:
    """End a job with a fatal exception. The request fails if the job has ended meanwhile, which does no harm."""
    ignore_result(job_raise_async(handle, JobID(job_id), exception_type, _FATAL_SEVERITY, note))


def _shell_of(future: Any) -> dict[str, Any] | None:
    """Return the context of a job's `shell.init` event, or None if it has none that is fit to use.

    The job's user can write that eventlog. So the service must be a shell's, or the scheduler could be made to send a
    request to any other, with the rights of the instance's owner.
    """
    try:
        for event in map(json.loads, future.get()[_EXEC_EVENTLOG].splitlines()):
            if event["name"] == "shell.init":
                shell: dict[str, Any] = event["context"]
                is_rank = type(shell["leader-rank"]) is int and 0 <= shell["leader-rank"] < _MAX_RANK
                return shell if is_rank and _SHELL_SERVICE.fullmatch(shell["service"]) else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return None
