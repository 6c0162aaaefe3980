"""When to schedule and when to answer, so that a burst of jobs costs the KVS few commits. No Flux is needed here.

A job that comes alone waits for nothing.
"""

from __future__ import annotations

from typing import Generic, TypeVar

BURST = 64  # jobs
LONGEST_HOLD = 1.0  # seconds

_Answer = TypeVar("_Answer")


class Pacer(Generic[_Answer]):
    def __init__(self) -> None:
        self.arrivals = 0  # since the last pass
        self._being_committed = 0  # jobs
        self._held: list[_Answer] = []
        self._held_since = 0.0

    def arrived(self) -> bool:
        """Returns whether a pass is due. If not, it is when the next commit ends."""
        self.arrivals += 1
        return not self._being_committed or self.arrivals >= BURST

    def passed(self, started: int) -> None:
        self.arrivals = 0
        self._being_committed += started

    def committed(self, answers: list[_Answer], now: float) -> list[_Answer]:
        """Returns the answers to send now. Each sets off a launch, whose KVS work would hold up the rest of a burst."""
        if not self._held:
            self._held_since = now
        self._held += answers
        self._being_committed -= len(answers)
        in_burst = self._being_committed and self._being_committed + len(self._held) >= BURST
        if in_burst and now - self._held_since < LONGEST_HOLD:
            return []
        due, self._held = self._held, []
        return due
