"""Start estimates for the front of the queue. A forecast plays the queue ahead, so it is made in the background."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from itertools import islice
from math import inf
from typing import Any

from rverify.placement.report.forecast import forecast, next_event
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore.sched.background import Background, Outcome
from rverify.plugins.fluxcore.sched.timers import Soon

_JOBS_WITH_AN_ESTIMATE = 64
_SHORTEST_PAUSE = 0.5
_PAUSE_FOR_EACH_SECOND = 9  # so that forecasts take at most a tenth of a core


class Estimates:
    def __init__(self, handle: Any, engine: EngineView, on_news: Callable[[], None]) -> None:
        self.starts: dict[str, float] = {}
        self._engine, self._on_news = engine, on_news
        self._background = Background(handle)
        self._soon = Soon(handle, _SHORTEST_PAUSE, self._begin)
        self._began: float | None = None
        self._is_stale = False
        self._pause = _SHORTEST_PAUSE

    def note_change(self) -> None:
        self._is_stale = True
        if self._began is None and (self._engine.waiting or self.starts):
            self._soon(self._pause)

    def stop(self) -> None:
        self._background.stop()

    def _begin(self) -> None:
        self._began, self._is_stale = time.monotonic(), False
        if self._engine.queue_length and (next_event(self._engine) < inf or self._engine.claims):
            self._background.run(self._forecast, self._end)
        else:
            self._end(Outcome("{}"))

    def _forecast(self) -> str:
        front = [job.id for job in islice(self._engine.in_order(), _JOBS_WITH_AN_ESTIMATE)]
        return json.dumps(forecast(self._engine, time.time(), front))

    def _end(self, outcome: Outcome) -> None:
        self._pause = max(_SHORTEST_PAUSE, _PAUSE_FOR_EACH_SECOND * (time.monotonic() - (self._began or 0)))
        self._began, before = None, self.starts
        self.starts = {} if outcome.errno else json.loads(outcome.text)
        if self.starts != before:
            self._on_news()
        if self._is_stale:
            self.note_change()
