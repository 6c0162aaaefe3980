"""Follow the jobs that `run --after` names, by their records."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord

# At a shutdown, the signal that has interrupted one job is on its way to those that wait for it. They are to be
# interrupted too, so that `rerun --interrupted` finds them.
_SECONDS_AFTER_AN_INTERRUPTION = 2


class Dependency(NamedTuple):
    """A job or a list that must succeed first."""

    directory: StateDirectory
    record: JobRecord  # as it was at the submission of the job that waits

    def final_state(self) -> str | None:
        """Return the state in which it has ended, or None while it waits, runs, or is to be run again."""
        if self.record.outcome:
            return self.record.outcome.state
        # The outcome is written before the job closes its pipe, so check liveness first and read the record second.
        is_alive = self.directory.liveness().is_alive(self.record.id)
        record = self.directory.job_files.read(self.record.id, self.record.user)
        if record and record.outcome:
            return record.outcome.state
        return None if is_alive else "interrupted"


class Dependencies:
    """The jobs that one `run` still waits for. One that did not succeed stays among them, so that nothing starts."""

    def __init__(self, dependencies: Iterable[Dependency]) -> None:
        self.failure: str | None = None  # such as "job 3 failed", once it is known that they cannot all succeed
        self._awaited = list(dependencies)
        self._interrupted_at: float | None = None

    @property
    def job_ids(self) -> tuple[str, ...]:
        """Return the jobs that had not succeeded at the last `refresh`."""
        return tuple(dependency.record.id for dependency in self._awaited)

    def refresh(self) -> None:
        """Read the jobs' records again."""
        awaited = []
        for dependency in self._awaited:
            state = dependency.final_state()
            if state == "done":
                continue
            awaited.append(dependency)
            if state == "interrupted" and self._is_interruption_recent():
                continue
            if state:
                self.failure = self.failure or f"job {dependency.record.id} {describe_ending(state)}"
        self._awaited = awaited

    def _is_interruption_recent(self) -> bool:
        self._interrupted_at = self._interrupted_at or time.monotonic()
        return time.monotonic() < self._interrupted_at + _SECONDS_AFTER_AN_INTERRUPTION


def describe_ending(state: str) -> str:
    """Return the words that follow "job 3" for a job that did not succeed."""
    words = {"failed": "failed", "timed-out": "timed out", "over-memory": "outgrew its GPU memory booking"}
    return words.get(state, f"was {state}")
