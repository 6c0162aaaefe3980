"""Store the mean use of a job's GPUs, and its peak memory on each, in its KVS directory when it ends.

`rverify usage` reads it from there (client/history.py). All else that it needs, Flux records itself.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from flux.job import JobID

from rverify.placement.model.job import Job
from rverify.placement.report.meter import Meter
from rverify.placement.schedule.commands import Command, SetConditions
from rverify.placement.schedule.decisions import Decision, Finished, Started
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.rpc import ignore_result
from rverify.plugins.fluxcore.sched.job_watch import JobWatch


class UsageRecorder:
    """An observer of the engine that averages the GPUs' readings over each job's run."""

    def __init__(self, handle: Any, job_watch: JobWatch) -> None:
        self._handle = handle
        self._job_watch = job_watch
        self._meter = Meter()

    def record(self, command: Command, decisions: Sequence[Decision]) -> None:
        """Take the readings from a command that the engine has applied, and the starts and ends from its decisions."""
        if isinstance(command, SetConditions):
            self._meter.note_readings(command.rank, command.conditions, time.time())
        for decision in decisions:
            if isinstance(decision, Started):
                self._meter.note_start(decision.job, time.time())
            elif isinstance(decision, Finished):
                self._store(decision.job)

    def _store(self, job: Job) -> None:
        use_by_gpu = self._meter.note_end(job, time.time())
        peaks = self._job_watch.take_peaks(job.id)
        if not use_by_gpu:
            return
        gpus = [
            {"host": host, "id": gpu_id, **use._asdict(), "peak_memory": peaks.get((host, gpu_id))}
            for (host, gpu_id), use in use_by_gpu.items()
        ]
        key = f"{JobID(job.id).kvs}.{kvs.MEASURED}"
        ignore_result(kvs.put_async(self._handle, {key: {"version": 1, "gpus": gpus}}))
