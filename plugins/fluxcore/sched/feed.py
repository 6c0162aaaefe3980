"""The way in to the engine, which keeps its latest decisions for `rverify events`."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from rverify.formats.events import events_for
from rverify.placement.schedule.commands import Command
from rverify.placement.schedule.decisions import Decision
from rverify.placement.schedule.engine import Engine
from rverify.plugins.fluxcore.sched.measures import Measures

_MOST_EVENTS = 10_000
_MOST_IN_A_REPLY = 500


class _Reader(NamedTuple):
    message: Any
    after: int
    viewer: int | None


class Feed:
    """A reader asks for the events after the last that it had, and may be kept waiting if there are none."""

    def __init__(self, handle: Any, engine: Engine) -> None:
        self._handle, self._engine = handle, engine
        self._events: deque[tuple[float, Decision]] = deque(maxlen=_MOST_EVENTS)
        self._count = 0
        self._epoch = os.urandom(4).hex()  # tells readers that the module was reloaded
        self._waiting: list[_Reader] = []
        self._measures = Measures(handle)

    def apply(self, command: Command) -> Sequence[Decision]:
        decisions = self._engine.apply(command, time.time())
        self._measures.note(command, decisions)
        self.note(decisions)
        return decisions

    def note(self, decisions: Sequence[Decision]) -> None:
        now = time.time()
        self._events.extend((now, decision) for decision in decisions)
        self._count += len(decisions)

    def request(self, message: Any, viewer: int | None) -> None:
        payload = message.payload
        reader = _Reader(message, int(payload.get("after", 0)) if payload.get("epoch") == self._epoch else 0, viewer)
        if payload.get("wait") and reader.after >= self._count:
            self._waiting.append(reader)
        else:
            self._respond(reader)

    def flush(self, everyone: bool = False) -> None:
        """`everyone` is for a timer, so that the requests of readers that have gone do not pile up."""
        if self._waiting and (everyone or self._waiting[0].after < self._count):
            for reader in self._waiting:
                self._respond(reader)
            self._waiting = []

    def _respond(self, reader: _Reader) -> None:
        fresh = list(islice(reversed(self._events), max(self._count - reader.after, 0)))[::-1]
        left = max(len(fresh) - _MOST_IN_A_REPLY, 0)
        events = list(events_for(reader.viewer, fresh[:_MOST_IN_A_REPLY]))
        reply = {"epoch": self._epoch, "after": self._count - left, "more": bool(left), "events": events}
        self._handle.respond(reader.message, reply)
