"""Talk to a Flux instance from any Python.

Flux's bindings can be imported only by Flux's own Python. So `Bridge` starts bridge.py under `flux python`, and calls
its methods over a pipe. `FluxService` uses that to reach sched-rverify, or the drain service in its place.
"""

from __future__ import annotations

import errno
import json
import subprocess
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from rverify.base.errors import InputError, RverifyError, UnavailableError
from rverify.base.records import from_json
from rverify.placement.report.history import History, Window
from rverify.plugins.fluxcore.install.loading import flux_command
from rverify.plugins.fluxcore.load_paths import LOAD_DIR
from rverify.plugins.fluxcore.queue.names import PLACEHOLDER_SUFFIX

_RELOAD_TIMEOUT_SECONDS = 30
_RETRY_SECONDS = 0.2


class SchedulerAbsentError(UnavailableError):
    """The module that a request was for, usually sched-rverify, is not loaded."""


class Bridge:
    """A helper process under `flux python`, which lives as long as this object.

    It connects to the instance at `uri`, or else to the one that its environment names.
    """

    def __init__(self, uri: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self._uri = uri
        command = [flux_command(), "python", str(LOAD_DIR / "bootstrap.py"), "rverify.plugins.fluxcore.client.bridge"]
        pipe = subprocess.PIPE
        # It gets a session of its own, so that Ctrl-C reaches only the caller.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env, start_new_session=True)
        weakref.finalize(self, _kill, self._process)

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the method `name` of `bridge.BridgeMethods`, and return its result. Both travel as JSON."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        request = {"uri": self._uri, "call": name, "arguments": arguments}
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            reply = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise UnavailableError(
                "`flux python` could not run rverify's helper; Flux 0.88 or later is needed"
            ) from None
        if "result" not in reply:
            raise _error_from(reply)
        return reply["result"]


class FluxService:
    """The client of sched-rverify, behind `rverify status`, `why`, `drain` and the other commands of an admin."""

    def __init__(self, uri: str | None = None) -> None:
        self._uri = uri
        self._bridge = Bridge(uri)
        self._has_answered = False

    def ask(self, question: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Request a report by its name in formats/messages.py. Any user may."""
        if question == "why":
            return self._why(arguments["job"])
        return self._rpc("ask", {"name": question, "arguments": arguments})

    def command(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Run an admin command, such as "drain", and return the event that it caused. Only the instance's owner may."""
        return self._rpc("command", {"name": name, "arguments": arguments})

    def move(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Cancel a running job and run a copy of it in the place that these arguments of "pin" name."""
        return dict(self._bridge.call("move", arguments))

    def history(self, window: Window, with_requests: bool) -> History:
        """Return the jobs that ran during `window`, from Flux's own records. No scheduler is needed."""
        try:
            return from_json(History, self._bridge.call("history", window, with_requests))
        except SchedulerAbsentError:
            raise UnavailableError(
                "this Flux instance keeps no list of jobs; load it: flux module load job-list"
            ) from None

    def events(self, follow: bool) -> Iterator[dict[str, Any]]:
        """Yield the scheduler's recent events. With `follow`, go on yielding new ones for ever."""
        cursor: dict[str, Any] = {}
        while True:
            reply = self._rpc("events", cursor)
            yield from self._bridge.call("with_endings", reply["events"])
            if not (follow or reply["more"]):
                return
            cursor = {"epoch": reply["epoch"], "after": reply["after"], "wait": follow}

    def _why(self, job_id: str) -> dict[str, Any]:
        """Ask the scheduler about a job. For one that it does not have, turn to Flux's own records."""
        try:
            reply = self._ask_scheduler_why(job_id)
        except (InputError, SchedulerAbsentError):
            if explanation := self._why_from_records(job_id):
                return explanation
            raise
        if reply["name"].endswith(PLACEHOLDER_SUFFIX):  # the list or job that it stands for is over
            return self._why_from_records(job_id) or reply
        return reply

    def _ask_scheduler_why(self, job_id: str) -> dict[str, Any]:
        return self._rpc("ask", {"name": "why", "arguments": {"job": job_id}})

    def _why_from_records(self, job_id: str) -> dict[str, Any] | None:
        from rverify.plugins.fluxcore.queue.why import explain  # slow to import, and no other question needs it

        return explain(self._uri or "", job_id, self._ask_scheduler_why)

    def _rpc(self, method: str, payload: Mapping[str, Any]) -> dict[str, Any]:
        """Send a request to the scheduler. If one answered before and is now absent, wait for it to reload."""
        deadline = time.monotonic() + (_RELOAD_TIMEOUT_SECONDS if self._has_answered else 0)
        while True:
            try:
                reply = self._bridge.call("scheduler_rpc", method, payload)
            except SchedulerAbsentError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY_SECONDS)
            else:
                if reply["is_scheduler"]:
                    self._has_answered = True
                return dict(reply["response"])


def _error_from(reply: Mapping[str, Any]) -> RverifyError:
    """Return the exception that stands for an error reply of the helper."""
    if not reply["connected"]:
        advice = "Run this inside one, or give --uri; for `rverify run`, give --state-dir"
        return UnavailableError(f"cannot reach a Flux instance: {reply['error']}. {advice}")
    if reply["errno"] in (errno.ENOSYS, errno.EHOSTUNREACH):  # EHOSTUNREACH: it was unloaded while we waited
        return SchedulerAbsentError("this Flux instance does not run sched-rverify. Start one with: rverify flux start")
    if reply["errno"] == errno.EPERM:
        return InputError("only the owner of the Flux instance can do that")
    if reply["errno"] in (None, errno.EINVAL):
        return InputError(reply["error"])
    return UnavailableError(reply["error"])


def _kill(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()
