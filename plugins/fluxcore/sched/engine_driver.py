"""The one way in to the engine. Every command goes through `EngineDriver.apply`, so no decision goes unrecorded."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from rverify.placement.schedule.commands import Command
from rverify.placement.schedule.decisions import Decision
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore.sched.event_log import EventLog
from rverify.plugins.fluxcore.sched.job_watch import JobWatch
from rverify.plugins.fluxcore.sched.usage_recorder import UsageRecorder


class EngineDriver:
    """The owner of the engine. It supplies the time, and passes decisions to the event log and usage recorder."""

    def __init__(self, handle: Any, snapshot: Snapshot) -> None:
        self._engine = Engine(snapshot)
        self.engine: EngineView = self._engine  # for reading: this type has no `apply`
        self.job_watch = JobWatch(handle, self.engine)
        self._usage_recorder = UsageRecorder(handle, self.job_watch)
        self.event_log = EventLog(handle)

    def apply(self, command: Command, *, log_events: bool = True) -> Sequence[Decision]:
        """Apply a command now, and return the engine's decisions. One that raises InputError has changed nothing.

        A caller that may still undo the command turns off `log_events`, and logs the decisions once they are final.
        """
        decisions = self._engine.apply(command, time.time())
        self._usage_recorder.record(command, decisions)
        if log_events:
            self.event_log.append(decisions)
        return decisions
