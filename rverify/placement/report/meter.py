"""Turn the drivers' readings into each job's mean use of its GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Measured
from rverify.placement.report.history import MeanUse


class Totals(NamedTuple):
    """Each figure times the seconds for which it held, and those seconds."""

    utilization: float = 0
    utilization_seconds: float = 0
    memory: float = 0
    memory_seconds: float = 0

    def plus(self, reading: Measured | None, seconds: float) -> Totals:
        memory, utilization = reading or Measured()
        return Totals(
            self.utilization + (utilization or 0) * seconds,
            self.utilization_seconds + (utilization is not None) * seconds,
            self.memory + (memory or 0) * seconds,
            self.memory_seconds + (memory is not None) * seconds,
        )

    def since(self, earlier: Totals) -> Totals:
        return Totals(*(now - then for now, then in zip(self, earlier)))

    def mean(self) -> MeanUse | None:
        seconds = max(self.utilization_seconds, self.memory_seconds)
        utilization = round(self.utilization / self.utilization_seconds, 1) if self.utilization_seconds > 0 else None
        memory = round(self.memory / self.memory_seconds) if self.memory_seconds > 0 else None
        return MeanUse(round(seconds, 3), utilization, memory) if seconds > 0 else None


class _Gauge(NamedTuple):
    totals: Totals = Totals()
    reading: Measured | None = None
    time: float = 0

    def at(self, now: float) -> Totals:
        return self.totals.plus(self.reading, max(now - self.time, 0))


class _Start(NamedTuple):
    job: Job  # with all of its grants, some of which it may give back before it ends
    totals: Mapping[tuple[str, int], Totals]


class Meter:
    """A reading holds until the next. Each GPU has running totals, so a reading costs nothing for each job."""

    def __init__(self) -> None:
        self._gauges: dict[int, dict[int, _Gauge]] = {}  # by rank and GPU id
        self._at_start: dict[str, _Start] = {}

    def note_readings(self, rank: int, conditions: Mapping[int, GpuCondition], now: float) -> None:
        readings = {id_: each.measured for id_, each in conditions.items() if each.measured}
        if readings or rank in self._gauges:
            gauges = self._gauges.setdefault(rank, {})
            for id_ in {*gauges, *readings}:
                gauges[id_] = _Gauge(gauges.get(id_, _Gauge()).at(now), readings.get(id_), now)

    def note_start(self, job: Job, now: float) -> None:
        if self._gauges:
            self._at_start[job.id] = _Start(job, self._totals(job, now))

    def note_end(self, job: Job, now: float) -> dict[tuple[str, int], MeanUse]:
        """By host and GPU id. A job that began before the first reading has been measured from that one on."""
        if not self._gauges:
            return {}
        job, before = self._at_start.pop(job.id, _Start(job, {}))
        means = {gpu: totals.since(before.get(gpu, Totals())).mean() for gpu, totals in self._totals(job, now).items()}
        return {gpu: mean for gpu, mean in means.items() if mean}

    def _totals(self, job: Job, now: float) -> dict[tuple[str, int], Totals]:
        return {
            (grant.host, id_): gauge.at(now)
            for grant in job.grants
            for id_ in grant.gpus
            if (gauge := self._gauges.get(grant.rank, {}).get(id_))
        }
