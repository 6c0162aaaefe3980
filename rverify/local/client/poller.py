"""Decide when a process that has jobs should start its next transaction. Polling takes no lock, and costs little."""

from __future__ import annotations

import time

from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.own_jobs import OwnJob, OwnJobs
from rverify.local.liveness.check import Liveness
from rverify.local.machine.socket_text import read_holding
from rverify.local.store.stored_ledger import DAMAGE_ERRORS, StoredLedger
from rverify.local.system.processes import Process

_SECONDS_BEFORE_RESTORING = 0.25  # lets an `rm -r` finish before the files are put back
_SECONDS_BETWEEN_RETRIES = 0.5
_SECONDS_BETWEEN_RECHECKS = 2.0
_SECONDS_BETWEEN_LOOKS_AT_A_QUERY = 0.1
_MAX_INTERVAL_SECONDS = 5
_MANY_JOBS = 10
_SECONDS_OF_A_NEW_JOB = 20
_WAITERS_WATCHED = 8


class QueuePoller:
    """A watch on ledger.json and on the pipes of other jobs, for one process."""

    def __init__(self, ledger: Ledger, own_jobs: OwnJobs) -> None:
        self.is_only_rechecking = False  # the transaction that is due is one that any waiter could run
        self.failing_since: float | None = None  # when transactions began to fail; None after a success
        self._ledger = ledger
        self._own_jobs = own_jobs
        self._stored = StoredLedger({"jobs": []})  # as last read
        self._job_count = 0
        self._synced_at = time.monotonic()
        self._files_lost_since: float | None = None

    @property
    def interval(self) -> float:
        """Return the seconds until the next poll. This grows with the queue, since more processes then poll."""
        if self._ledger.health.is_querying:
            return _SECONDS_BETWEEN_LOOKS_AT_A_QUERY
        if self._files_lost_since or self.failing_since:
            return _SECONDS_BETWEEN_RETRIES + 0.01 * self._job_count
        if self._job_count >= _MANY_JOBS and self._has_only_old_jobs():
            # A cancel or a preemption wakes this process, and one of the many others soon notices lost files.
            # That leaves the drivers' readings, which for such jobs come no more often than this.
            return _MAX_INTERVAL_SECONDS
        shortest = 0.1 if self._own_jobs.waiting else 1
        return min(shortest + 0.02 * self._job_count, _MAX_INTERVAL_SECONDS)

    @property
    def has_lost_files(self) -> bool:
        """Return whether the last poll found that files of the state directory have to be restored."""
        return self._files_lost_since is not None

    def poll(self) -> bool:
        """Read the ledger, and return whether a transaction is due."""
        now = time.monotonic()
        self.is_only_rechecking = False
        own_jobs = self._own_jobs.all
        self._own_jobs.dependencies.refresh()
        stored = self._ledger.peek()
        if stored is None or any(own.registration.has_lost_files for own in own_jobs):
            self._files_lost_since = self._files_lost_since or now
            return now - self._files_lost_since > _SECONDS_BEFORE_RESTORING
        self._files_lost_since = None
        has_changed = stored is not self._stored
        try:
            self._job_count = stored.job_count
            self._stored = stored
            if self._own_jobs.max_on_cpus:
                self._own_jobs.driving = stored.parents_of_jobs_on_gpus
            if self.failing_since or any(self._needs_its_process(own, has_changed) for own in own_jobs):
                return True
            wants_room = bool(self._own_jobs.waiting) and not self._own_jobs.dependencies.job_ids
            self.is_only_rechecking = wants_room and self._may_have_missed_a_change(now)
        except DAMAGE_ERRORS:
            return True
        return self.is_only_rechecking

    def note_success(self) -> None:
        """Record that a transaction has succeeded."""
        self._synced_at = time.monotonic()
        self._files_lost_since = None
        self.failing_since = None

    def note_failure(self) -> float:
        """Record that a transaction has failed, and return for how many seconds transactions have been failing."""
        self.failing_since = self.failing_since or time.monotonic()
        return time.monotonic() - self.failing_since

    def preempted_for(self, own: OwnJob) -> str | None:
        """Return the job that preempts this one, if any. The ledger is ignored until this job is preemptible."""
        if not own.is_preemptible_at(self._own_jobs.follow_clock()):
            return None
        return self._stored.preempted_for(own.id)

    def is_preempted_as_idle(self, own: OwnJob) -> bool:
        """Return whether the ledger has preempted a job that gives way only if it really is idle."""
        return self._stored.preempted_for(own.id) is not None and self.preempted_for(own) is None

    def has_offer(self) -> bool:
        """Return whether the last poll showed an offer for one of this process's jobs."""
        try:
            return any(self._stored.is_placed(own.id) for own in self._own_jobs.waiting)
        except DAMAGE_ERRORS:
            return False

    def supervisors_of_children(self) -> set[Process]:
        """Return the `run` of each job that was submitted from within another, as of the last poll."""
        try:
            return self._stored.supervisors_of_children
        except DAMAGE_ERRORS:
            return set()

    def is_anyone_waiting(self) -> bool:
        """Return whether any job of any process waits. Return True if the ledger cannot be read."""
        stored = self._ledger.peek()
        try:
            return stored is None or bool(stored.waiting_ids)
        except DAMAGE_ERRORS:
            return True

    def _has_only_old_jobs(self) -> bool:
        """Return whether all of this process's jobs have been running for a while."""
        started_by = self._own_jobs.follow_clock() - _SECONDS_OF_A_NEW_JOB
        jobs = self._own_jobs.all
        return bool(jobs) and all(own.has_started and (own.job.start or 0) <= started_by for own in jobs)

    def _needs_its_process(self, own: OwnJob, has_changed: bool) -> bool:
        """Return whether a job's entry is wrong, or holds an offer."""
        stored = self._stored
        if not stored.belongs_to(own.id, self._own_jobs.process):
            return True
        if own.ended_run:
            return True
        if own.has_started:
            return not stored.shows_running(own.job)
        awaited = self._own_jobs.dependencies.job_ids
        if awaited != stored.dependencies_of(own.id):
            return True
        if awaited:
            return stored.is_placed(own.id)
        # A job that is set aside gets no offer, so it looks for room itself after each change.
        return stored.is_placed(own.id) or (has_changed and stored.is_set_aside(own.id))

    def _may_have_missed_a_change(self, now: float) -> bool:
        """Return whether room may have come free without a wake-up.

        Whoever frees room wakes the next waiter. But a killed job does not, nor does a job of another state directory,
        a GPU that recovers, or the passing of time.
        """
        stored = self._stored
        own_ids = self._own_jobs.by_id
        waiting = stored.waiting_ids
        in_line = [job_id for job_id in waiting if job_id in own_ids or not stored.is_set_aside(job_id)]
        position = min(in_line.index(own.id) for own in self._own_jobs.waiting)
        # The first in line rechecks every 2 seconds, the second every 8, the third every 18.
        if now - self._synced_at > _SECONDS_BETWEEN_RECHECKS * (1 + position) ** 2:
            return True
        liveness = self._ledger.directory.liveness()
        if position == 0 and self._has_a_competitor_ended(liveness):
            return True
        # A dead waiter matters only near the front, where it can hold a reservation.
        watched = stored.placed_ids + waiting[:_WAITERS_WATCHED]
        return any(job_id not in own_ids and not liveness.is_alive(job_id) for job_id in watched)

    def _has_a_competitor_ended(self, liveness: Liveness) -> bool:
        if not self._own_jobs.competitors:
            return False
        running = {holding.mark for holding in map(read_holding, liveness.all_sockets) if holding}
        return any(competitor.mark not in running for competitor in self._own_jobs.competitors)
