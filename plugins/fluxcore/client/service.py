"""Talk to a Flux instance from any Python. Flux's bindings belong to Flux's own, so a helper process runs there."""

from __future__ import annotations

import errno
import json
import subprocess
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from rverify.base.errors import InputError, UnavailableError
from rverify.base.records import from_json
from rverify.placement.report.history import History, Window
from rverify.plugins.fluxcore.folders import LOAD
from rverify.plugins.fluxcore.install.loading import flux_command

_RELOAD_SECONDS = 30


class SchedulerAbsentError(UnavailableError):
    pass


class Bridge:
    def __init__(self, uri: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self._uri = uri
        command = [flux_command(), "python", str(LOAD / "bootstrap.py"), "rverify.plugins.fluxcore.client.bridge"]
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only the caller.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env, start_new_session=True)
        weakref.finalize(self, _end, self._process)

    def call(self, name: str, *arguments: Any) -> Any:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            print(
                json.dumps({"uri": self._uri, "call": name, "arguments": arguments}),
                file=self._process.stdin,
                flush=True,
            )
            reply = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise UnavailableError(
                "`flux python` could not run rverify's helper; Flux 0.88 or later is needed"
            ) from None
        if "result" in reply:
            return reply["result"]
        if not reply["connected"]:
            cure = "Run this inside one, or give --uri; for `rverify run`, give --state-dir"
            raise UnavailableError(f"cannot reach a Flux instance: {reply['error']}. {cure}")
        if reply["errno"] in (errno.ENOSYS, errno.EHOSTUNREACH):  # the second, if it went while we waited
            raise SchedulerAbsentError(
                "this Flux instance does not run sched-rverify. Start one with: rverify flux start"
            )
        if reply["errno"] == errno.EPERM:
            raise InputError("only the owner of the Flux instance can do that")
        raise (InputError if reply["errno"] in (None, errno.EINVAL) else UnavailableError)(reply["error"])


class FluxService:
    """An operator's questions and commands, answered by sched-rverify."""

    def __init__(self, uri: str | None = None) -> None:
        self._bridge = Bridge(uri)
        self._has_answered = False

    def ask(self, question: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return self._rpc("ask", {"name": question, "arguments": arguments})

    def command(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return self._rpc("command", {"name": name, "arguments": arguments})

    def move(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._bridge.call("move", arguments))

    def history(self, window: Window, with_requests: bool) -> History:
        try:
            return from_json(History, self._bridge.call("history", window, with_requests))
        except SchedulerAbsentError:
            raise UnavailableError(
                "this Flux instance keeps no list of jobs; load it: flux module load job-list"
            ) from None

    def events(self, follow: bool) -> Iterator[dict[str, Any]]:
        reply = self._rpc("events", {})
        yield from reply.pop("events")
        while follow or reply.get("more"):
            reply = self._rpc("events", {**reply, "wait": follow})
            yield from reply.pop("events")

    def _rpc(self, method: str, payload: Mapping[str, Any]) -> dict[str, Any]:
        """A scheduler that has answered before and is now absent is taken to be reloading."""
        deadline = time.monotonic() + _RELOAD_SECONDS * self._has_answered
        while True:
            try:
                reply = dict(self._bridge.call("rpc", f"sched-rverify.{method}", payload))
            except SchedulerAbsentError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.2)
            else:
                self._has_answered = True
                return reply


def _end(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()
