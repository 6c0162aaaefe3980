"""Leave the mean use of a job's GPUs in its KVS directory when it ends: all that `usage` needs and Flux lacks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from flux.job import JobID

from rverify.placement.model.job import Job
from rverify.placement.report.meter import Meter
from rverify.placement.schedule.commands import Command, SetConditions
from rverify.placement.schedule.decisions import Decision, Finished, Started
from rverify.plugins.fluxcore import stored


class Measures:
    def __init__(self, handle: Any) -> None:
        self._handle, self._meter = handle, Meter()

    def note(self, command: Command, decisions: Sequence[Decision]) -> None:
        if isinstance(command, SetConditions):
            self._meter.note_readings(command.rank, command.conditions, time.time())
        for decision in decisions:
            if isinstance(decision, Started):
                self._meter.note_start(decision.job, time.time())
            elif isinstance(decision, Finished):
                self._store(decision.job)

    def _store(self, job: Job) -> None:
        if uses := self._meter.note_end(job, time.time()):
            gpus = [{"host": host, "id": id_, **use._asdict()} for (host, id_), use in uses.items()]
            key = f"{JobID(job.id).kvs}.{stored.MEASURED}"
            stored.commit(self._handle, {key: {"version": 1, "gpus": gpus}}).then(lambda _: None)
