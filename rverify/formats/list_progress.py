"""Count how far a list of commands has come, on one box or on Flux."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class FailedLine(NamedTuple):
    """A line of a list whose job did not succeed."""

    number: int
    job_id: str
    state: str  # such as failed, cancelled or timed-out
    exit_status: int
    text: str


@dataclass
class ListProgress:
    """The count of a list's lines that have been read, and of those that have ended."""

    total: int
    succeeded: int = 0
    failures: list[FailedLine] = field(default_factory=list)
    is_input_open: bool = False  # it is read from a pipe that has not ended, so `total` may grow

    @property
    def remaining(self) -> int:
        """Return how many lines run, wait, or never ran."""
        return self.total - self.succeeded - len(self.failures)
