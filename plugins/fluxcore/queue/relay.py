"""The helper process that passes the `rverify` command's requests on to Flux. `connection.Connection` starts it.

Unlike client/bridge.py, it has any number of requests under way at once. Each line of stdin is one request, and each
line of stdout is one response, with the tag of its request:

    [TAG, TOPIC, PAYLOAD, RANK or null, IS_STREAMING]
    [TAG, 0, PAYLOAD]   or   [TAG, ERRNO, MESSAGE]

The relay itself serves these topics, which need more of Flux's bindings than a plain request:

    relay.submit         sign a jobspec and submit it
    relay.submit-later   keep such a submission, or null for none, and make it if the command is killed
    relay.parse-id       turn a job id in any of Flux's forms into a number
    relay.serve          answer pings under this name for as long as the command lives
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
from typing import Any

import flux
import flux.job
from flux.constants import FLUX_MSGTYPE_REQUEST, FLUX_NODEID_ANY, FLUX_ROLE_USER, FLUX_RPC_STREAMING
from flux.uri import FluxURIResolver

_BYTES_PER_READ = 1 << 20
_SECONDS_FOR_THE_LAST_SUBMISSION = 60


class Relay:
    """The requests of one command, on one connection to Flux."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._unfinished_line = bytearray()
        self._services: list[str] = []
        self._last_submission: dict[str, Any] | None = None

    def run(self) -> None:
        """Serve requests until stdin closes or Flux goes away."""
        self._handle.fd_watcher_create(0, self._on_input).start()
        try:
            self._handle.reactor_run()
        finally:  # a command that was killed may also show as a broken pipe
            if self._last_submission:
                with contextlib.suppress(OSError):  # the next command that reads the queue tidies up instead
                    self._make_last_submission(self._last_submission)

    def _make_last_submission(self, submission: dict[str, Any]) -> None:
        for service in self._services:  # the job must find the command gone
            self._handle.service_unregister(service)
        self._submit(submission).wait_for(_SECONDS_FOR_THE_LAST_SUBMISSION)

    def _submit(self, submission: dict[str, Any]) -> Any:
        return flux.job.submit_async(self._handle, submission["jobspec"], submission["urgency"])

    def _on_input(self, *_: object) -> None:
        data = os.read(0, _BYTES_PER_READ)
        if not data:
            self._handle.reactor_stop()
        self._unfinished_line += data
        if b"\n" not in data:
            return
        *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
        for line in lines:
            tag, topic, payload, rank, is_streaming = json.loads(line)
            try:
                self._send(tag, topic, payload, rank, is_streaming)
            except (OSError, ValueError) as error:
                _respond_with_error(tag, error)

    def _send(self, tag: int, topic: str, payload: Any, rank: int | None, is_streaming: bool) -> None:
        if topic == "relay.submit":
            self._submit(payload).then(_on_submitted, tag)
        elif topic == "relay.submit-later":
            self._last_submission = payload
            _respond(tag, 0, "null")
        elif topic == "relay.parse-id":
            _respond(tag, 0, str(int(flux.job.JobID(payload))))
        elif topic == "relay.serve":
            self._answer_pings(payload)
            _respond(tag, 0, "null")
        else:
            nodeid = FLUX_NODEID_ANY if rank is None else rank
            future = self._handle.rpc(topic, payload, nodeid, FLUX_RPC_STREAMING if is_streaming else 0)
            future.then(_on_response, tag, is_streaming)

    def _answer_pings(self, service: str) -> None:
        """Register a service that answers `SERVICE.ping`. Flux removes it when this process ends."""

        def answer(handle: Any, _watcher: Any, message: Any, _arguments: Any) -> None:
            handle.respond(message)

        self._handle.msg_watcher_create(
            answer, FLUX_MSGTYPE_REQUEST, f"{service}.ping", rolemask=FLUX_ROLE_USER
        ).start()
        self._handle.service_register(service).get()
        self._services.append(service)


def _on_submitted(future: Any, tag: int) -> None:
    try:
        job_id = future.get_id()
    except OSError as error:
        _respond_with_error(tag, error)
    else:
        _respond(tag, 0, str(int(job_id)))


def _on_response(future: Any, tag: int, is_streaming: bool) -> None:
    try:
        payload = future.get_str()
    except OSError as error:  # a stream ends with ENODATA
        _respond_with_error(tag, error)
        return
    _respond(tag, 0, payload or "null")
    if is_streaming:
        future.reset()


def _respond_with_error(tag: int, error: Exception) -> None:
    message = getattr(error, "strerror", None) or str(error)
    _respond(tag, getattr(error, "errno", None) or errno.EINVAL, json.dumps(message))


def _respond(tag: int, error_number: int, json_text: str) -> None:
    sys.stdout.buffer.write(f"[{tag},{error_number},{json_text}]\n".encode())
    sys.stdout.buffer.flush()


def main() -> None:
    """Connect to the instance whose URI is the last argument, and serve requests. Any failure goes to stderr."""
    try:
        uri = sys.argv[-1]
        Relay(flux.Flux(str(FluxURIResolver().resolve(uri))) if uri else flux.Flux()).run()
    except (OSError, ValueError) as error:
        sys.exit(getattr(error, "strerror", None) or str(error))
