"""Keep the running jobs' use of the GPUs up to date. Every transaction that has a new reading of the drivers adds it.

So `status`, a waiting job and the process that takes the regular readings all add to the same records, in use.json.
"""

from __future__ import annotations

from rverify.local.ledger.state import State
from rverify.local.liveness.check import Liveness
from rverify.local.machine.health import Health
from rverify.local.store.use_file import LastReading, StoredUse, UseFile
from rverify.placement.model.job import Job
from rverify.placement.model.job_use import NodeUse, after_reading

_MAX_SECONDS_WITHOUT_A_READING = 120  # after that, nothing is known of what a job has done meanwhile
_SAME_READING_SECONDS = 0.01  # the error of working out when a reading was taken
_SECONDS_BETWEEN_WRITES = 1


class JobUses:
    """Load use.json into a transaction's `State.uses`, add a reading, and save it."""

    def __init__(self, file: UseFile, health: Health) -> None:
        self.file = file
        self._health = health
        self._stored = StoredUse()
        self._loaded: dict[str, NodeUse] = {}
        self._read_at: float | None = None  # the time of the reading that this transaction has added

    def load(self, state: State) -> None:
        """Give the state the stored records of its jobs. Do so before dead jobs leave, which takes their peaks."""
        self._stored = self.file.read()
        self._read_at = None
        self._loaded = {}
        for job_id in filter(state.has_begun, self._stored.jobs):
            use = self._stored.use_of(job_id)
            if use is None:
                continue
            if not -1 < state.now - use.read_at < _MAX_SECONDS_WITHOUT_A_READING:  # or the clock was stepped
                use = use.without_streaks()._replace(read_at=0)  # so that any reading counts as later
            self._loaded[job_id] = use
        state.uses = dict(self._loaded)

    def add_reading(self, state: State, liveness: Liveness) -> None:
        """Add the drivers' reports, which the engine has been given, to each job that has no later reading."""
        if not self._health.has_drivers:
            return
        read_at = state.now - self._health.age
        conditions = state.engine.conditions_of(0)
        for job in state.jobs:
            if not state.has_begun(job.id):
                continue
            before = state.uses.get(job.id)
            known_until = max(before.read_at if before else 0, job.start or 0)
            if read_at > known_until + _SAME_READING_SECONDS and self._can_see(state, job, liveness):
                state.uses[job.id] = after_reading(before, job.id, job.grants[0], conditions, read_at)
                self._read_at = read_at

    def save(self, state: State, locked_folder: int) -> None:
        """Write use.json if it has changed. A burst of callers, each with a reading, writes it only for what is new."""
        reading = self._stored.reading
        if self._read_at is not None:
            is_due = abs(self._read_at - reading.time) >= _SECONDS_BETWEEN_WRITES or state.next_reader is not None
            if is_due or self._has_news(state):
                self.file.write(locked_folder, self._own_reading(state, self._read_at), state.uses)
        elif self._stored.jobs.keys() != state.uses.keys() or state.uses != self._loaded:
            self.file.write(locked_folder, reading, state.uses)

    def _has_news(self, state: State) -> bool:
        """Return whether a job has come or gone, or its memory, stray use or idleness has changed."""
        if self._stored.jobs.keys() != state.uses.keys() or self._loaded.keys() != state.uses.keys():
            return True
        return any(_facts_of(use) != _facts_of(self._loaded[job_id]) for job_id, use in state.uses.items())

    def _own_reading(self, state: State, read_at: float) -> LastReading:
        conditions = state.engine.conditions_of(0)
        return LastReading(
            time=read_at,
            gpus={gpu_id: condition.measured for gpu_id, condition in conditions.items() if condition.measured},
            enforce=state.engine.policy.enforce,
            reader=state.next_reader or self._stored.reading.reader,
            query_seconds=self._health.query_seconds if state.next_reader else self._stored.reading.query_seconds,
        )

    def _can_see(self, state: State, job: Job, liveness: Liveness) -> bool:
        """Return False if this process is shut off from a job's GPUs or processes, as in a container.

        It then leaves the job's record alone, and the job's own process takes the readings.
        """
        if self._health.has_hidden_gpus:
            conditions = state.engine.conditions_of(0)
            if not all(gpu_id in conditions and conditions[gpu_id].measured for gpu_id in job.grants[0].gpus):
                return False
        process = state.dispatches[job.id].process
        is_in_other_pid_namespace = process and not process.is_alive and liveness.is_supervised(job.id, process)
        return not is_in_other_pid_namespace


def _facts_of(use: NodeUse) -> tuple[object, ...]:
    return use.held, use.stray, use.is_idle
