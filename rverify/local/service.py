"""An operator's questions and commands, answered from a state directory."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from rverify.base.errors import InputError
from rverify.formats.events import reply_of
from rverify.formats.history import past_job
from rverify.formats.messages import Json, answer, read_command
from rverify.local import history
from rverify.local.event_log import LogPosition
from rverify.local.ledger import Ledger
from rverify.placement.report.history import History, Window
from rverify.placement.report.status import Reporter

_POLL_SECONDS = 0.1


class LocalService:
    def __init__(self, path: Path) -> None:
        self._ledger = Ledger(path)

    def ask(self, question: str, arguments: Json) -> Json:
        if self._ledger.is_mine:
            with self._ledger.transaction() as state:
                pass  # it frees what dead jobs held
        else:
            state = self._ledger.snapshot()
            self._ledger.health.ask(state.topology)
            self._ledger.tell_of_health(state)
        return answer(Reporter(state.engine.snapshot(), state.now), question, arguments)

    def command(self, name: str, arguments: Json) -> Json:
        with self._ledger.transaction() as state:
            (decision,) = state.apply(read_command(name, arguments))
        return reply_of(decision)

    def move(self, arguments: Json) -> Json:
        raise InputError("only Flux can resubmit a job. Stop it, and start it again with: rverify run --pin GPU")

    def history(self, window: Window, with_requests: bool) -> History:
        state, path = self._ledger.snapshot(), self._ledger.path
        running = [past_job(state.engine, job, None) for job in state.engine.running.values()]
        ended = history.read(path, path.stat().st_uid, window)
        return History([*ended, *(job for job in running if window.holds(job.start, None))], state.now)

    def events(self, follow: bool) -> Iterator[Json]:
        position = LogPosition()
        while True:
            end = LogPosition(*self._ledger.read()["log"])
            yield from self._ledger.events.read(position, end)
            if not follow:
                return
            position = end
            time.sleep(_POLL_SECONDS)
