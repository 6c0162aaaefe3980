"""Work that is put off a little, so that a burst of requests shares one pass and its KVS commits."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

_GAP_SECONDS = 0.02  # the least between calls
_PAUSE_SECONDS = 0.05  # ends a burst
_LONGEST_BURST_SECONDS = 0.5


class Soon:
    """Calls a function once, however often it is asked for in the meantime."""

    def __init__(self, handle: Any, seconds: float, work: Callable[[], None]) -> None:
        self._seconds, self._work = seconds, work
        self._due_since: float | None = None
        self._called_at = self._asked_at = 0.0
        self._timer = handle.timer_watcher_create(seconds, self._fire)

    @property
    def is_due(self) -> bool:
        return self._due_since is not None

    def __call__(self) -> None:
        if self._due_since is None:
            self._due_since = time.monotonic()
            self._timer.reset(after=max(self._seconds, self._called_at + _GAP_SECONDS - self._due_since))

    def after_the_burst(self) -> None:
        """A lone request is served at once, and one that follows another waits for the rest."""
        self()
        now, before = time.monotonic(), self._asked_at
        self._asked_at = now
        if now - before < _PAUSE_SECONDS and now - (self._due_since or now) < _LONGEST_BURST_SECONDS:
            self._timer.reset(after=_PAUSE_SECONDS)

    def _fire(self, *_: Any) -> None:
        self._due_since, self._called_at = None, time.monotonic()
        self._work()
