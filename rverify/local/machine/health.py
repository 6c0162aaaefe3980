"""Query the GPU drivers for the health and the use of a ledger's GPUs.

health.json holds each GPU's last finding. That stays in force while a driver fails, and shows which findings are new.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rverify.base.atomic import replace_file
from rverify.base.files import read_regular
from rverify.local.machine.tracing import Tracer
from rverify.local.system.processes import Process
from rverify.placement.model.conditions import bookings_by_rank
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition
from rverify.rspec.idset import IdSet
from rverify.topology.drivers import query, readings
from rverify.topology.drivers.enumeration import has_a_card_in_common
from rverify.topology.drivers.error_record import ErrorRecord
from rverify.topology.drivers.report import DriverReport, GpuUsage
from rverify.topology.drivers.states import FAULT_CODES, LOST
from rverify.topology.model import HIDDEN, Gpu, Topology
from rverify.topology.variables import XML_VARIABLE

_VERSION = 1
_MUCH_MEMORY = 1 << 30
_FRESH_SECONDS = 1.0
_SECONDS_BEFORE_RETRY = 30.0  # after a driver has failed, or where there is none


class _PendingQuery(NamedTuple):
    query: query.Query
    began: float  # on the monotonic clock


class Health:
    """The drivers' latest reports, as one process has them cached. `folder` is where health.json lies."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "health.json"
        self._errors = ErrorRecord(writes_files=True, shared_folder=folder)
        self._reports: Sequence[DriverReport] = ()
        self._fresh_until = 0.0
        self._queried_at = 0.0  # when the query for `_reports` began, on the monotonic clock
        self.query_seconds = 0.0  # how long it took
        self._pending: _PendingQuery | None = None
        self._gpu_processes: dict[int, Process] = {}  # those in the reports that /proc shows, by pid

    def refresh(self, topology: Topology | None = None) -> Sequence[DriverReport]:
        """Query the drivers, and return their reports. Call it before taking the lock, because a driver can hang.

        Reports of the last second are used again, unless a process that they list has ended since. No driver is
        queried if `topology` has no identifiers by which to match it to this machine.
        """
        if not all(process.is_alive for process in self._gpu_processes.values()):
            self.expire()
        if topology and not readings.is_identifiable(topology):
            query.cancel_prefetch()
        elif time.monotonic() >= self._fresh_until:
            self._query()
        return self._reports

    def take_reports(self, reports: Sequence[DriverReport]) -> None:
        """Go by the reports of a query that the caller has just made itself."""
        self._take(reports, time.monotonic())

    def start_query(self) -> None:
        """Start to query the drivers in the background. Follow it with `finish_query` or `cancel_query`."""
        self._pending = _PendingQuery(query.Query(), time.monotonic())

    def finish_query(self) -> bool:
        """Take the reports of the query in the background if it has finished, and return whether it has."""
        if not (self._pending and self._pending.query.is_finished):
            return False
        pending, self._pending = self._pending, None
        self._take(pending.query.reports(self._errors), pending.began)
        return True

    def cancel_query(self) -> None:
        """End the query in the background, if there is one."""
        if self._pending:
            self._pending.query.cancel()
            self._pending = None

    def expire(self) -> None:
        """Make the next `refresh` query the drivers, unless they failed. A job may have ended because its GPU did."""
        if self._reports and not self.failures:
            self._fresh_until = 0.0

    def expire_untraced_use(self) -> None:
        """Expire the reports if 1 GiB or more of a GPU belongs to no visible process. Its job may just have ended."""
        for gpu_use in self._gpu_uses():
            traced = sum(memory or 0 for pid, memory in gpu_use.processes if pid in self._gpu_processes)
            if (gpu_use.memory or 0) - traced >= _MUCH_MEMORY:
                self.expire()

    def clear_errors(self, topology: Topology, gpu_ids: IdSet) -> bool:
        """Let the Xids and error counts so far of these GPUs' cards count no longer. Return whether they had any."""
        errors = self._errors.uncleared({topology.gpu(gpu_id).pci for gpu_id in gpu_ids})
        if not (errors and self.recognizes(topology)):
            return False
        self._errors.clear(errors)
        self._query()
        return True

    @property
    def is_querying(self) -> bool:
        """Return whether a query runs in the background."""
        return self._pending is not None

    @property
    def is_fresh(self) -> bool:
        """Return whether the drivers have answered within the last second."""
        return self.has_drivers and not self.failures and time.monotonic() < self._fresh_until

    @property
    def age(self) -> float:
        """Return how many seconds ago the reports were asked for."""
        return time.monotonic() - self._queried_at

    @property
    def has_hidden_gpus(self) -> bool:
        """Return whether the drivers withhold a GPU from this process, as under a device cgroup."""
        devices = (device for report in self._reports for device in (*report.listed, *report.unlisted))
        return any(device.state == HIDDEN for device in devices)

    @property
    def failures(self) -> list[str]:
        """Return a sentence for each driver that gave no report."""
        return [f"the {report.vendor} driver {report.failure}" for report in self._reports if report.failure]

    @property
    def has_drivers(self) -> bool:
        """Return whether any driver was found, even one that failed."""
        return bool(self._reports)

    @property
    def sees_processes(self) -> bool:
        """Return whether a driver lists any process on a GPU."""
        return any(gpu_use.processes for gpu_use in self._gpu_uses())

    def recognizes(self, topology: Topology) -> bool:
        """Return whether a topology from a file is this machine's. While a driver fails, any identifiable one is."""
        if self.failures:
            return readings.is_identifiable(topology)
        return readings.is_this_machine(topology, self._reports)

    def contradicts(self, discovered: Topology) -> bool:
        """Return whether the drivers show that the cards have changed since this topology was discovered."""
        is_from_a_file = bool(os.environ.get(XML_VARIABLE))
        if is_from_a_file and not any(has_a_card_in_common(report, discovered.gpus) for report in self._reports):
            return False  # the file describes another machine
        return readings.is_outdated(discovered, self._reports)

    def live_topology(self, topology: Topology) -> Topology:
        """Return a topology with the present state of its GPUs and ports, for binding. It is not to be stored."""
        if reports := self._reports_on(topology):
            topology = readings.with_live_ports(readings.with_health(topology, reports))
        vendors = self._vendors_with_unsure_indexes(topology)
        if not vendors:
            return topology
        gpus = (replace(gpu, uuid_only=True) if gpu.vendor in vendors else gpu for gpu in topology.gpus)
        return replace(topology, gpus=tuple(gpus))

    def stored_conditions(self, topology: Topology) -> dict[int, GpuCondition]:
        """Return the findings in health.json, by GPU id."""
        try:
            data = read_regular(self._file)
            if not data:
                return {}
            stored = json.loads(data)
            findings = dict(stored["findings"]) if stored["version"] == _VERSION else {}
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}  # it is damaged, and the next finding replaces it
        return {gpu.id: GpuCondition(str(findings[_key(gpu)])) for gpu in topology.gpus if _key(gpu) in findings}

    def conditions(
        self, topology: Topology, running: Iterable[Job], tracer: Tracer, last: Mapping[int, GpuCondition]
    ) -> dict[int, GpuCondition]:
        """Return each GPU's condition from the drivers' reports. A GPU that they omit keeps its `last` finding."""
        reports = self._reports_on(topology)
        devices = readings.read_gpus(topology, reports)
        booked = bookings_by_rank(running, [0]).get(0, {})
        gpus = readings.with_health(topology, reports).gpus if reports else topology.gpus
        conditions = {}
        for gpu in gpus:
            if gpu.id in devices and gpu.state != HIDDEN:
                conditions[gpu.id] = tracer.condition(gpu, devices[gpu.id].use or GpuUsage(), booked.get(gpu.id, {}))
            elif gpu.id in last and (reports or self.failures):
                conditions[gpu.id] = GpuCondition.as_recorded(gpu)._replace(problem=last[gpu.id].problem)
            elif gpu.finding and not (self.failures and self._file.exists()):
                # The topology's own finding counts only if health.json has nothing newer.
                conditions[gpu.id] = GpuCondition.as_recorded(gpu)
            elif gpu.exclusive_process:
                conditions[gpu.id] = GpuCondition(exclusive_process=True)
        return conditions

    def store_conditions(self, locked_folder: int, topology: Topology, conditions: Mapping[int, GpuCondition]) -> None:
        """Replace health.json with the findings among these conditions."""
        findings = {}
        for gpu_id, condition in conditions.items():
            if condition.problem:
                findings[_key(topology.gpu(gpu_id))] = condition.problem
        data = json.dumps({"version": _VERSION, "findings": findings}).encode()
        replace_file(self._file.name, data, 0o644, dir_fd=locked_folder, durable=False, sole_writer=True)

    def _query(self) -> None:
        self.cancel_query()
        began = time.monotonic()
        self._take(query.query_drivers(self._errors), began)

    def _take(self, reports: Sequence[DriverReport], queried_at: float) -> None:
        self._reports = reports
        self._queried_at = queried_at
        self.query_seconds = self.age
        pids = (pid for gpu_use in self._gpu_uses() for pid, _ in gpu_use.processes)
        self._gpu_processes = {process.pid: process for process in map(Process.of, pids) if process}
        has_succeeded = self._reports and not self.failures
        self._fresh_until = time.monotonic() + (_FRESH_SECONDS if has_succeeded else _SECONDS_BEFORE_RETRY)

    def _vendors_with_unsure_indexes(self, topology: Topology) -> set[str]:
        """Return the vendors whose driver fails while one of their cards is lost.

        A lost card often hangs its driver too, and may have shifted the indexes of the other cards.
        """
        failing = {report.vendor for report in self._reports if report.failure}
        if not failing:
            return set()
        with_a_lost_card = set()
        for gpu_id, condition in self.stored_conditions(topology).items():
            if (condition.problem or "").startswith(FAULT_CODES[LOST]):
                with_a_lost_card.add(topology.gpu(gpu_id).vendor)
        return failing & with_a_lost_card

    def _gpu_uses(self) -> Iterator[GpuUsage]:
        return (device.use for report in self._reports for device in report.listed if device.use)

    def _reports_on(self, topology: Topology) -> Sequence[DriverReport]:
        """Return the reports if they are about this topology's machine, or else an empty sequence."""
        if not readings.is_this_machine(topology, self._reports):
            return ()
        return readings.complete_reports(topology, self._reports)


def _key(gpu: Gpu) -> str:
    """Return a GPU's key in health.json: its identity, since its id can change."""
    return "{}/{}".format(*gpu.identity)
