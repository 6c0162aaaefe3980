"""Follow each running job's use of the GPUs, tell it what it does wrong, and carry out the policy's `enforce`.

A job that stays over its booking is ended here, with an exception of type `over-memory`. An idle job is only named to
the engine, which preempts it if another job waits for its GPUs. Nothing is stored, so after a reload of the scheduler
every job's idle time and peak start again from 0.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rverify.placement.model.job import Job
from rverify.placement.model.job_use import JobUse, NodeUse, after_reading, idle_seconds, is_idle_too_long
from rverify.placement.model.node import GpuCondition
from rverify.placement.report.meter import HostAndGpuId
from rverify.placement.report.use_findings import FindingsTold, use_findings, why_over_memory
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore.sched.job_notices import end_job, tell_job

# A node's readings have stopped once this many of its reports are missing. Nothing is then known of its jobs.
_MAX_REPORTS_MISSED = 3


@dataclass
class _WatchedJob:
    use: dict[int, NodeUse] = field(default_factory=dict)  # by rank
    told: FindingsTold = field(default_factory=FindingsTold)
    is_being_ended: bool = False  # for being over its booking


class JobWatch:
    """The use of the GPUs by each running job, from the nodes' reports."""

    def __init__(self, handle: Any, engine: EngineView) -> None:
        self._handle = handle
        self._engine = engine
        self._jobs: dict[str, _WatchedJob] = {}
        self._valid_until: dict[int, float] = {}  # by rank, for its last reading; on the monotonic clock

    @property
    def uses(self) -> dict[str, JobUse]:
        """Return each job's use, by id."""
        return {job_id: watched.use for job_id, watched in self._jobs.items()}

    def idle_jobs(self) -> dict[str, float]:
        """Return the jobs that `enforce.idle` lets a waiting job preempt, each with its idle seconds."""
        enforce = self._engine.policy.enforce
        if not enforce.idle:
            return {}
        idle = {}
        for job_id, watched in self._jobs.items():
            job = self._engine.running.get(job_id)
            if job and not watched.is_being_ended and is_idle_too_long(job, watched.use, enforce):
                idle[job_id] = idle_seconds(job, watched.use) or 0
        return idle

    def note_readings(
        self, conditions: Mapping[int, Mapping[int, GpuCondition]], periods: Mapping[int, float], jobs: Iterable[Job]
    ) -> None:
        """Add one new reading of some nodes to the running `jobs` on them, and act on what it shows.

        `conditions` are by rank and GPU id. `periods` has the most seconds until each of those ranks reports again.
        """
        self.forget_stale_readings()
        now = time.monotonic()
        for rank, period in periods.items():
            self._valid_until[rank] = now + period * _MAX_REPORTS_MISSED
        for job in jobs:
            watched = self._jobs.setdefault(job.id, _WatchedJob())
            for grant in job.grants:
                if grant.rank in conditions:
                    before = watched.use.get(grant.rank)
                    watched.use[grant.rank] = after_reading(before, job.id, grant, conditions[grant.rank], now)
            if not watched.is_being_ended and job.preempted_for is None:
                self._act(job, watched)

    def forget_stale_readings(self) -> None:
        """Reset the idle and overuse times of the jobs on each node whose reports have stopped. Peaks are kept."""
        now = time.monotonic()
        stale = {rank for rank, valid_until in self._valid_until.items() if now > valid_until}
        if not stale:
            return
        for rank in stale:
            del self._valid_until[rank]
        for watched in self._jobs.values():
            for rank in stale & watched.use.keys():
                watched.use[rank] = watched.use[rank].without_streaks()

    def take_peaks(self, job_id: str) -> dict[HostAndGpuId, int]:
        """Forget a job that has ended, and return its peak memory on each GPU."""
        nodes = self._engine.node_table.nodes
        watched = self._jobs.pop(job_id, _WatchedJob())
        peaks = {}
        for rank in watched.use.keys() & nodes.keys():
            peaks.update({(nodes[rank].host, gpu_id): peak for gpu_id, peak in watched.use[rank].peaks.items()})
        return peaks

    def _act(self, job: Job, watched: _WatchedJob) -> None:
        enforce = self._engine.policy.enforce
        if cause := why_over_memory(job, watched.use, enforce):
            watched.is_being_ended = True
            message = f"job {job.id} is ended: {cause}"
            tell_job(self._handle, job.id, message, then=lambda: end_job(self._handle, job.id, "over-memory", cause))
            return
        for message in watched.told.news(use_findings(job, watched.use, enforce)):
            tell_job(self._handle, job.id, message)
