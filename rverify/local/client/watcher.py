"""Watch the GPU use of one process's running jobs: tell each what it does wrong, and find those that must end.

One reading of the drivers serves all jobs of a state directory, through use.json. One process, which that file
names as `reader`, takes the regular readings, and all others only read the file. Another steps in once its own job's
record is late, so the watch goes on if the reader ends or is stopped. The drivers are queried through `ledger.health`,
in the background, so that one that hangs delays neither a signal nor a job's end.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rverify.base.errors import RverifyError
from rverify.local.client.poller import QueuePoller
from rverify.local.ledger.enforcement import enforce_on_own_jobs
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.own_jobs import ForcedEnd, OwnJob, OwnJobs
from rverify.local.store.use_file import LastReading, StoredUse
from rverify.placement.model.job_use import NodeUse
from rverify.placement.model.node import GpuCondition
from rverify.placement.report.use_findings import STRAY_USE, FindingsTold, use_findings, why_over_memory

# The seconds between readings are a quarter of the youngest job's age, so that a short job is measured too.
_MIN_PERIOD = 1
_MAX_PERIOD = 5
_READINGS_IN_A_JOBS_AGE = 4
# A slow driver is asked less often: the period is at least this many times as long as it took, up to a limit.
_BACKOFF_FACTOR = 10
_MAX_BACKOFF = 30
_SECONDS_BEFORE_STEPPING_IN = 2


@dataclass
class _WatchedRun:
    """What this process has done about one run of a job."""

    read_at: float = 0  # of the last record that it has looked at
    told: FindingsTold = field(default_factory=FindingsTold)


class JobWatcher:
    """The watch on one process's jobs. `warn` shows a message to the user."""

    def __init__(self, ledger: Ledger, own_jobs: OwnJobs, poller: QueuePoller, warn: Callable[[str], None]) -> None:
        self._ledger = ledger
        self._own_jobs = own_jobs
        self._poller = poller
        self._warn = warn
        self._runs: dict[tuple[str, int], _WatchedRun] = {}  # by job id and count of restarts
        self._tried_at = 0.0  # when this process last asked the drivers for the watch, on the monotonic clock

    def poll(self) -> None:
        """Take a reading if one is due, and act on any new one. Afterwards a job may have a `forced_end`."""
        running = self._own_jobs.running
        if not running:
            return
        health = self._ledger.health
        stored = self._ledger.monitor.uses.file.read()
        must_confirm = any(self._may_have_to_end(own, stored) for own in running)
        has_reading = health.finish_query()
        if not has_reading and not health.is_querying and self._should_query(running, stored, must_confirm):
            self._tried_at = time.monotonic()
            has_reading = health.is_fresh  # as in a list, which asks the drivers before it starts a line
            if not has_reading:
                health.start_query()
        if has_reading:
            with contextlib.suppress(RverifyError, OSError):  # the next reading tries again
                enforce_on_own_jobs(self._ledger, self._own_jobs, wait_for_lock=must_confirm)
            stored = self._ledger.monitor.uses.file.read()

        self._runs = {_run_key(own): self._runs.get(_run_key(own), _WatchedRun()) for own in running}
        for own in running:
            use = self._use_of(own, stored)
            if use and use.read_at != self._runs[_run_key(own)].read_at:
                self._act_on_reading(own, use, stored.reading)

    def announce_end(self, own: OwnJob, end: ForcedEnd) -> None:
        """Tell a job why it is about to be ended, and have that stored with its outcome."""
        own.registration.add_note(end.message)
        self._tell(own, end.message)

    def _tell(self, own: OwnJob, message: str) -> None:
        """Show a message about a job. A line of a detached list has a log of its own, which gets it too."""
        self._warn(message)
        if self._own_jobs.list_registration and own.registration.log is not None:
            with contextlib.suppress(OSError):
                os.write(own.registration.log, f"rverify: {message}\n".encode())

    def _use_of(self, own: OwnJob, stored: StoredUse) -> NodeUse | None:
        use = stored.use_of(own.id)
        return use if use and use.read_at >= (own.job.start or 0) else None

    def _may_have_to_end(self, own: OwnJob, stored: StoredUse) -> bool:
        """Return whether other processes have found cause to end a job, which this one has yet to confirm."""
        if own.forced_end:
            return False
        if self._poller.is_preempted_as_idle(own):
            return True
        use = self._use_of(own, stored) if stored.reading.enforce.gpu_memory else None
        return use is not None and why_over_memory(own.job, {0: use}, stored.reading.enforce) is not None

    def _should_query(self, running: list[OwnJob], stored: StoredUse, must_confirm: bool) -> bool:
        since_last_try = time.monotonic() - self._tried_at
        if must_confirm:
            return since_last_try >= _MIN_PERIOD
        now = self._own_jobs.follow_clock()
        age = now - max(own.job.start or 0 for own in running)
        period = min(max(age / _READINGS_IN_A_JOBS_AGE, _MIN_PERIOD), _MAX_PERIOD)
        backoff = min(stored.reading.query_seconds * _BACKOFF_FACTOR, _MAX_BACKOFF)
        if since_last_try < max(period, backoff):
            return False
        is_due = any(self._is_due(own, stored, now, max(period, backoff)) for own in running)
        health = self._ledger.health
        return is_due and health.has_drivers and health.recognizes(self._own_jobs.submission.node.topology)

    def _is_due(self, own: OwnJob, stored: StoredUse, now: float, period: float) -> bool:
        """Return whether it is for this process to bring a job's record up to date now."""
        use = self._use_of(own, stored)
        if use is None:
            return now - (own.job.start or 0) >= _MIN_PERIOD
        if stored.reading.reader != str(self._own_jobs.process):
            period += _SECONDS_BEFORE_STEPPING_IN + self._poller.interval + stored.reading.query_seconds
        return abs(now - use.read_at) >= period

    def _act_on_reading(self, own: OwnJob, use: NodeUse, reading: LastReading) -> None:
        """Add a reading to a job's mean use, and tell the job of each finding that it has not been told of."""
        run = self._runs[_run_key(own)]
        run.read_at = use.read_at
        if use.read_at == reading.time:
            conditions = {gpu_id: GpuCondition(measured=measured) for gpu_id, measured in reading.gpus.items()}
            own.meter.note_readings(0, conditions, time.time())
        if own.forced_end:
            return
        findings = list(use_findings(own.job, {0: use}, reading.enforce))
        if own.registration.record.kind == "lease":
            # A program keeps its contexts from one lease to the next, and would be told so at each of them.
            findings = [finding for finding in findings if finding.code != STRAY_USE]
        for message in run.told.news(findings):
            self._tell(own, message)


def _run_key(own: OwnJob) -> tuple[str, int]:
    return own.id, own.restarts
