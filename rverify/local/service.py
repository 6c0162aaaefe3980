"""An operator's questions and commands, answered from a state directory."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rverify.base.errors import InputError
from rverify.local.event_log import LogPosition
from rverify.local.ledger import Ledger
from rverify.placement.report.status import answer
from rverify.placement.schedule.commands import Operator

_POLL_SECONDS = 0.1


class LocalService:
    def __init__(self, path: Path) -> None:
        self._ledger = Ledger(path)

    def ask(self, question: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if not self._ledger.is_mine:
            state = self._ledger.snapshot()
            return answer(state.scheduler, state.now, question, arguments)
        with self._ledger.transaction() as state:
            return answer(state.scheduler, state.now, question, arguments)

    def command(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        with self._ledger.transaction() as state:
            return Operator(state.scheduler, state.now).run(name, arguments)

    def move(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        raise InputError("only Flux can resubmit a job. Stop it, and start it again with: rverify run --pin GPU")

    def events(self, follow: bool) -> Iterator[dict[str, Any]]:
        position = LogPosition()
        while True:
            end = LogPosition(*self._ledger.read()["log"])
            yield from self._ledger.events.read(position, end)
            if not follow:
                return
            position = end
            time.sleep(_POLL_SECONDS)
