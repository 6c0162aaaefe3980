"""Read a job's output from Flux, and pass it this process's input (RFC 24)."""

from __future__ import annotations

import base64
import errno
import itertools
import json
import os
import select
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from rverify.plugins.fluxcore.queue.connection import Connection, Reply

STDIN = 0
STDOUT = 1
STDERR = 2

_WAIT_FOR_THE_EVENTLOG = 1  # FLUX_JOB_EVENT_WATCH_WAITCREATE
_BYTES_PER_READ = 1 << 16
# ENOENT is for a job that never started, and ENOTSUP for one whose output was lost in a crash of Flux.
_ERRORS_AT_THE_END = (errno.ENODATA, errno.ENOENT, errno.ENOTSUP)

Event = Mapping[str, Any]


class Output(NamedTuple):
    """A piece of a job's output."""

    stream: int  # STDOUT or STDERR
    data: bytes  # it is empty for an event that only shows that the job has started


def watch_eventlog(
    connection: Connection,
    job_id: int,
    path: str,
    on_event: Callable[[Event | None], None],
    flags: int = _WAIT_FOR_THE_EVENTLOG,
) -> None:
    """Have each event of one of a job's eventlogs passed to `on_event`, and None after the last."""

    def on_reply(reply: Reply) -> None:
        on_event(None if reply.error in _ERRORS_AT_THE_END else json.loads(reply.get()["event"]))

    request = {"id": job_id, "path": path, "flags": flags}
    connection.send("job-info.eventlog-watch", request, on_reply, is_streaming=True)


class OutputWatch:
    """A watch that passes a job's output to `on_output` as it comes, and None after the last piece.

    Call `job_has_ended` when the job ends. In Flux, a watch that begins just then may never finish, so one that has
    fallen silent is started again.
    """

    def __init__(self, connection: Connection, job_id: int, on_output: Callable[[Output | None], None]) -> None:
        self._watch = partial(watch_eventlog, connection, job_id)
        self._on_output = on_output
        self._events_passed_on = 0
        self._is_finished = False
        self._watch_output()

    def job_has_ended(self) -> None:
        """Wait until Flux has stored the job's end, and begin anew if nothing has come meanwhile."""
        events_before = self._events_passed_on

        def on_event_of_job(event: Event | None) -> None:
            if event or self._is_finished:
                return
            if self._events_passed_on == events_before:
                self._watch_output(flags=0)
            else:
                self.job_has_ended()

        if not self._is_finished:
            self._watch("eventlog", on_event_of_job, flags=0)

    def _watch_output(self, flags: int = _WAIT_FOR_THE_EVENTLOG) -> None:
        positions = itertools.count()

        def on_event(event: Event | None) -> None:
            if self._is_finished or next(positions) < self._events_passed_on:  # the other watch has brought it
                return
            if event is None:
                self._is_finished = True
                self._on_output(None)
            else:
                self._events_passed_on += 1
                self._on_output(_output_of(event))

        self._watch("guest.output", on_event, flags=flags)


def output_so_far(connection: Connection, job_id: int) -> bytes:
    """Return what a job has written to both streams until now."""
    reply = connection.request("job-info.lookup", {"id": job_id, "keys": ["guest.output"], "flags": 0})
    if reply.error in _ERRORS_AT_THE_END:
        return b""
    events = filter(None, reply.get()["guest.output"].split("\n"))
    return b"".join(_output_of(json.loads(event)).data for event in events)


def write_output(output: Output) -> bool:
    """Write a job's output to our stream of that name. Return False if that fails, as when the reader has gone."""
    remaining = memoryview(output.data)
    while remaining:
        try:
            remaining = remaining[os.write(output.stream, remaining) :]
        except BlockingIOError:
            select.select([], [output.stream], [])
        except OSError:
            return False
    return True


class InputSender:
    """The sender of this process's standard input to a job, a piece at a time, through its shell's `service`."""

    def __init__(self, connection: Connection, service: str, rank: int) -> None:
        self._connection = connection
        self._topic = f"{service}.stdin"
        self._rank = rank
        self._may_send = True

    @property
    def wants_input(self) -> bool:
        """Return whether `send_more` should be called once standard input is readable."""
        return self._may_send and not _is_in_the_background()

    def send_more(self) -> None:
        """Read some input and send it, or send its end."""
        try:
            data = os.read(STDIN, _BYTES_PER_READ)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        context: dict[str, Any] = {"stream": "stdin", "rank": "all"}
        if data:
            context.update(encoding="base64", data=base64.b64encode(data).decode())
        else:
            context["eof"] = True

        def on_reply(reply: Reply) -> None:
            self._may_send = bool(data) and not reply.error  # an error means that the job is ending

        self._may_send = False
        self._connection.send(self._topic, context, on_reply, rank=self._rank)


def _is_in_the_background() -> bool:
    """Return whether reading standard input would stop this process, as a terminal does to a background job."""
    try:
        return os.tcgetpgrp(STDIN) != os.getpgrp()
    except OSError:
        return False


def _output_of(event: Event) -> Output:
    context = event.get("context", {})
    if event["name"] == "log":
        return Output(STDERR, f"flux-shell: {context['message']}\n".encode())
    if event["name"] == "redirect":
        return Output(STDERR, f"rverify: the job's {context['stream']} goes to {context['path']}\n".encode())
    text = context.get("data", "") if event["name"] == "data" else ""
    data = base64.b64decode(text) if context.get("encoding") == "base64" else text.encode()
    return Output(STDERR if context.get("stream") == "stderr" else STDOUT, data * context.get("repeat", 1))
