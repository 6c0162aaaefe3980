"""Put work off until the reactor has dealt with the messages at hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Soon:
    """Calls a function once, however often it is asked for in the meantime."""

    def __init__(self, handle: Any, seconds: float, work: Callable[[], None]) -> None:
        self._seconds, self._work, self._is_due = seconds, work, False
        self._timer = handle.timer_watcher_create(seconds, self._fire)

    def __call__(self, seconds: float | None = None) -> None:
        if not self._is_due:
            self.after(self._seconds if seconds is None else seconds)

    def after(self, seconds: float) -> None:
        """In place of any call that is due."""
        self._is_due = True
        self._timer.reset(after=seconds)

    def _fire(self, *_: Any) -> None:
        self._is_due = False
        self._work()
