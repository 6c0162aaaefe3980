"""Monitor a broker's GPUs: keep its shell plugin up to date, and report their health and use to the scheduler.

The monitor is a process beside the broker, so that no GPU driver can hold up or crash a module. A start-up task makes
the first check itself, and then starts this module's `main` under `flux python`. The process ends with the broker.

Only the outermost instance on a node queries the drivers. It writes their reports to a file (driver_cache.py), which
the monitors of its descendants poll.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import syslog
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import flux
from flux.job import JobID

from rverify.base.records import to_json
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.broker import shell_plugin
from rverify.plugins.fluxcore.broker.takeover import forget_health
from rverify.plugins.fluxcore.broker_info import GIVEN_TOPOLOGY_VARIABLE, broker_info_path, read_broker_info
from rverify.plugins.fluxcore.drains.protocol import request_refresh
from rverify.plugins.fluxcore.driver_cache import driver_cache_path, read_driver_cache, write_driver_cache
from rverify.plugins.fluxcore.gpu_reports import RESEND_EVENT, TOPIC, UNDRAIN_EVENT, GpuReport, NodeReport
from rverify.plugins.fluxcore.load_paths import LOAD_DIR
from rverify.rspec.idset import IdSet
from rverify.topology.drivers import kernel, processes, readings
from rverify.topology.drivers.enumeration import has_a_card_in_common
from rverify.topology.drivers.error_record import ErrorRecord
from rverify.topology.drivers.query import query_drivers
from rverify.topology.drivers.report import DriverReport, GpuUsage
from rverify.topology.drivers.states import HIDDEN, LOST
from rverify.topology.drivers.usage import IDLE_MEMORY, gpu_processes
from rverify.topology.model import Topology

_DEFAULT_PERIOD_SECONDS = 5.0  # between queries to the drivers
_CACHE_POLL_SECONDS = 0.5
# A slow driver is queried less often: the pause is this many times as long as the query took, up to a limit.
_BACKOFF_FACTOR = 10
_MAX_BACKOFF_SECONDS = 60.0
_MAX_USAGE_REPORTS_PER_SECOND = 50  # from all ranks together. A change of health is always reported at once


class ParentBroker(NamedTuple):
    """The parent instance's broker on this node."""

    uri: str
    rank: int


def start_monitor(handle: Any, topology: Topology, parent: ParentBroker | None, period: float | None) -> None:
    """Check the broker's GPUs once, and start the process that goes on checking, if there is anything to monitor.

    The first report is in the KVS when this returns, so the scheduler never starts without it.
    """
    if parent and os.path.exists(broker_info_path(parent.uri, parent.rank)):  # the parent runs the plugins
        parent_cache = driver_cache_path(parent.uri, parent.rank)
        if not os.path.exists(parent_cache):  # no ancestor monitors a driver
            return
        own_cache = driver_cache_path(handle.attr_get("local-uri"), handle.get_rank())
        with contextlib.suppress(FileNotFoundError):
            os.unlink(own_cache)
        os.symlink(os.path.realpath(parent_cache), own_cache)
        monitor = HealthMonitor(handle, topology, period=None)
        monitor.check()
    else:
        driver_reports = query_drivers(ErrorRecord(writes_files=True))
        if not _drivers_describe(topology, driver_reports):
            _store_health_from_xml(handle, topology)
            return
        monitor = HealthMonitor(handle, topology, period or _DEFAULT_PERIOD_SECONDS)
        monitor.check(driver_reports)
    monitor.continue_in_new_process()


def main() -> None:
    """Run the monitor process, with the state that `continue_in_new_process` writes to its stdin."""
    kernel.let_cards_sleep()
    state = json.load(sys.stdin)
    topology = Topology.from_dict(state["topology"])
    HealthMonitor(flux.Flux(state["uri"]), topology, state["period"], state["seen_cards"]).run()


class HealthMonitor:
    """The monitor of one broker. It queries the drivers every `period` seconds or, if that is None, polls the cache."""

    def __init__(self, handle: Any, topology: Topology, period: float | None, seen_cards: Sequence[str] = ()) -> None:
        self._handle = handle
        self._topology = topology  # with the health that the last check found
        self._period = period
        self._uri = handle.attr_get("local-uri")
        self._rank = handle.get_rank()
        self._info = read_broker_info(self._uri, self._rank)
        self._start_time = time.time()

        self._cache_path = driver_cache_path(self._uri, self._rank)
        self._cache_mtime = 0.0
        self._seen_cards = set(seen_cards)  # the PCI addresses that a driver has listed at any time
        self._last_good_reports: dict[str, DriverReport] = {}  # by vendor
        self._last_error = ""
        self._errors = ErrorRecord(writes_files=True)

        self._min_seconds_between_reports = int(handle.attr_get("size")) / _MAX_USAGE_REPORTS_PER_SECOND
        self._last_sent: NodeReport | None = None
        self._last_sent_at = 0.0

    def continue_in_new_process(self) -> None:
        """Start the monitor process, and hand it this monitor's state."""
        state = {
            "uri": self._uri,
            "topology": self._topology.to_dict(),
            "period": self._period,
            "seen_cards": list(self._seen_cards),
        }
        process = subprocess.Popen(
            ["flux", "python", str(LOAD_DIR / "bootstrap.py"), __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            text=True,
            start_new_session=True,
        )
        assert process.stdin is not None
        with process.stdin:
            json.dump(state, process.stdin)

    def run(self) -> None:
        """Check the GPUs periodically, and resend the last report when a new scheduler asks, until the broker ends."""
        handle = self._handle
        handle.event_subscribe(RESEND_EVENT)
        resend_watcher = handle.msg_watcher_create(self._resend, flux.constants.FLUX_MSGTYPE_EVENT, RESEND_EVENT)
        resend_watcher.start()
        if self._period:  # a child instance cannot return a card that its parent has taken out
            handle.event_subscribe(UNDRAIN_EVENT)
            handle.msg_watcher_create(self._on_undrain, flux.constants.FLUX_MSGTYPE_EVENT, UNDRAIN_EVENT).start()
        self._timer = handle.timer_watcher_create(self._period or _CACHE_POLL_SECONDS, self._on_timer)
        self._timer.start()
        with contextlib.suppress(OSError):  # the broker has gone
            handle.reactor_run()

    def check(self, driver_reports: Sequence[DriverReport] | None = None) -> None:
        """Check the GPUs and NICs once, and report what has changed. Pass `driver_reports` to save a query."""
        if self._period is None:
            driver_reports = self._read_cache_if_changed()
            if driver_reports is None:
                return
        else:
            driver_reports = self._update_cache(driver_reports or query_drivers(self._errors))

        # Update the shell plugin, so that new jobs get the right masks and no NIC that is down.
        topology = readings.with_live_ports(readings.with_health(self._topology, driver_reports))
        if topology != self._topology:
            shell_plugin.write_plugin(self._uri, topology, self._info)
            if self._period:  # only the outermost instance logs
                self._log_changes(topology)
        health_changed = _health_of(topology) != _health_of(self._topology)
        self._topology = topology

        # Store health for a scheduler that loads later, and tell the one that runs now.
        report = NodeReport(self._rank, tuple(self._gpu_reports(driver_reports)), period=self._longest_period)
        if self._last_sent is None:
            self._store(report)
            self._send(report)
        elif health_changed:
            # Store only the health, since stored measurements would soon be out of date.
            health = [GpuReport(gpu.id, gpu.finding, exclusive_process=gpu.exclusive_process) for gpu in report.gpus]
            self._store(report._replace(gpus=health))
            self._send(report)
        elif self._is_usage_report_due(report):
            self._send(report)

    def _is_usage_report_due(self, report: NodeReport) -> bool:
        if time.monotonic() - self._last_sent_at < self._min_seconds_between_reports:
            return False
        # Memory in use is reported even if it is unchanged, since the jobs that account for it may have changed. So is
        # an idle GPU, since a job's idle time runs on only with each reading.
        is_wanted_again = ((gpu.memory or 0) >= IDLE_MEMORY or gpu.utilization == 0 for gpu in report.gpus)
        return report != self._last_sent or any(is_wanted_again)

    @property
    def _longest_period(self) -> float:
        """Return the most seconds between two reports of a GPU that is idle or in use."""
        return max(self._period or 0, _MAX_BACKOFF_SECONDS) + self._min_seconds_between_reports

    def _on_timer(self, *_: Any) -> None:
        began = time.monotonic()
        try:
            self.check()
        except Exception as error:
            self._log_error_once(f"the GPUs could not be checked: {error!r}")
        if self._period:
            backoff = min((time.monotonic() - began) * _BACKOFF_FACTOR, _MAX_BACKOFF_SECONDS)
            self._timer.reset(after=max(self._period, backoff))
        else:
            self._timer.reset(after=_CACHE_POLL_SECONDS)

    def _on_undrain(self, _handle: Any, _watcher: Any, message: Any, _argument: Any) -> None:
        """Clear the errors of the cards that an admin has undrained, and report the result."""
        if not message.rolemask & flux.constants.FLUX_ROLE_OWNER:  # any user can publish an event
            return
        try:
            if self._rank not in IdSet.parse(message.payload["ranks"]):
                return
            gpus = self._topology.gpus
            if message.payload["gpus"] is not None:
                undrained = IdSet.parse(message.payload["gpus"])
                gpus = tuple(gpu for gpu in gpus if self._info.id_in_r(gpu.id) in undrained)
            if errors := self._errors.uncleared({gpu.pci for gpu in gpus}):
                self._errors.clear(errors)
                self.check()
        except Exception as error:
            self._log_error_once(f"the GPUs could not be undrained: {error}")

    def _update_cache(self, driver_reports: Sequence[DriverReport]) -> Sequence[DriverReport]:
        """Write the cache, and return its reports. A failed driver keeps its last health readings, but no usage."""
        failures = [f"the {report.vendor} driver {report.failure}" for report in driver_reports if report.failure]
        self._log_error_once("; ".join(failures))
        self._last_good_reports = {vendor: _without_use(report) for vendor, report in self._last_good_reports.items()}
        for report in readings.complete_reports(self._info.node or self._topology, driver_reports):
            if not report.failure:
                self._last_good_reports[report.vendor] = self._with_vanished_cards_lost(report)
        current = list(self._last_good_reports.values())
        write_driver_cache(self._cache_path, current)
        return current

    def _with_vanished_cards_lost(self, report: DriverReport) -> DriverReport:
        """Mark as lost each card that the driver listed before and now seems to hide.

        A device cgroup can hide cards too, but this process never changes cgroup, so that cannot be the cause.
        """
        hidden = {device.pci for device in report.listed if device.state == HIDDEN}
        shown = {device.pci for device in report.listed if device.pci and device.state != HIDDEN}
        vanished = (hidden & self._seen_cards) - shown
        self._seen_cards |= shown
        devices = []
        for device in report.listed:
            if device.pci in vanished:
                device = device._replace(state=LOST, problem="the driver no longer lists it")
            devices.append(device)
        # With a card gone the runtime's indexes shift, so masks must use UUIDs.
        return report._replace(listed=tuple(devices), uuid_only=report.uuid_only or bool(vanished))

    def _read_cache_if_changed(self) -> Sequence[DriverReport] | None:
        mtime = os.stat(self._cache_path).st_mtime
        if mtime == self._cache_mtime:
            return None
        self._cache_mtime = mtime
        driver_reports = read_driver_cache(self._cache_path)
        if mtime <= self._start_time:  # these usage readings belong to the job that had the GPUs before this instance
            return [_without_use(report) for report in driver_reports]
        return driver_reports

    def _gpu_reports(self, driver_reports: Sequence[DriverReport]) -> Iterator[GpuReport]:
        for gpu_id, device in readings.read_gpus(self._topology, driver_reports).items():
            use = device.use or GpuUsage()
            gpu = self._topology.gpu(gpu_id)
            yield GpuReport(
                self._info.id_in_r(gpu_id),
                gpu.finding,
                use.memory,
                use.utilization,
                gpu_processes(use, _jobs_of),
                exclusive_process=gpu.exclusive_process,
                compute_pids=use.compute_pids,
                video_utilization=use.video_utilization,
            )

    def _store(self, report: NodeReport) -> None:
        """Store a report, and have the drain service read it, if another scheduler runs."""
        kvs.put(self._handle, {kvs.health_key(self._rank): to_json(report._replace(period=None))})
        request_refresh(self._handle)

    def _send(self, report: NodeReport) -> None:
        """Send a report and expect no response: another scheduler may be running, or none yet."""
        self._last_sent = report
        self._last_sent_at = time.monotonic()
        self._handle.rpc(f"sched-rverify.{TOPIC}", to_json(report), nodeid=0, flags=flux.constants.FLUX_RPC_NORESPONSE)

    def _resend(self, *_: Any) -> None:
        if self._last_sent:
            self._send(self._last_sent._replace(period=None))

    def _log_changes(self, new_topology: Topology) -> None:
        for old_gpu, gpu in zip(self._topology.gpus, new_topology.gpus):
            if gpu.finding == old_gpu.finding:
                continue
            if gpu.finding:
                self._handle.log(syslog.LOG_ERR, f"rverify: {gpu.finding}")
            else:
                self._handle.log(syslog.LOG_NOTICE, f"rverify: {gpu.describe()} is healthy again")
        for old_nic, nic in zip(self._topology.nics, new_topology.nics):
            if old_nic.up and not nic.up:
                self._handle.log(syslog.LOG_WARNING, f"rverify: nic-down: {nic.name} is down, so no new job gets it")

    def _log_error_once(self, text: str) -> None:
        """Log an error unless it repeats the last one. An empty text means that there is none."""
        if text and text != self._last_error:
            self._handle.log(syslog.LOG_ERR, f"rverify: {text}. Each GPU stays as it was last found")
        self._last_error = text


def _store_health_from_xml(handle: Any, topology: Topology) -> None:
    """Store a report of the GPUs that the XML marks as lost, unhealthy or exclusive. No driver will update it."""
    rank = handle.get_rank()
    info = read_broker_info(handle.attr_get("local-uri"), rank)
    gpus = [
        GpuReport(info.id_in_r(gpu.id), gpu.finding, exclusive_process=gpu.exclusive_process)
        for gpu in (info.node or topology).gpus
        if (gpu.finding or gpu.exclusive_process) and gpu.id in topology.gpu_ids
    ]
    if gpus:
        kvs.put(handle, {kvs.health_key(rank): to_json(NodeReport(rank, gpus))})
        request_refresh(handle)
    else:
        forget_health(handle)


def _health_of(topology: Topology) -> list[tuple[str | None, bool]]:
    """Return those facts of each GPU whose change the scheduler must hear of at once."""
    return [(gpu.finding, gpu.exclusive_process) for gpu in topology.gpus]


def _drivers_describe(topology: Topology, driver_reports: Sequence[DriverReport]) -> bool:
    """Return whether this machine's drivers report on the GPUs of this topology, which may be another machine's."""
    if readings.is_this_machine(topology, driver_reports):
        return True
    if GIVEN_TOPOLOGY_VARIABLE in os.environ or "FLUX_HWLOC_XMLFILE_NOT_THISSYSTEM" in os.environ:
        return False
    # The topology is meant to be this machine's, so a partial match will do, or a driver that fails to answer.
    for report in driver_reports:
        if has_a_card_in_common(report, topology.gpus) or (report.failure and report.vendor in topology.vendors):
            return True
    return False


def _without_use(report: DriverReport) -> DriverReport:
    """Return a driver's report without its memory, utilization and process readings."""
    return report._replace(listed=tuple(device._replace(use=None) for device in report.listed))


def _jobs_of(pid: int) -> Iterator[str]:
    """Yield the id of the job that contains a process, for each Flux instance that encloses it.

    A job shell has the job id as its last argument, which any user may read. A process that has daemonized has no job
    shell among its ancestors, so its own FLUX_JOB_ID is used instead.
    """
    candidates: list[str] = []
    for ancestor in processes.ancestry(pid):
        if processes.name(ancestor) == "flux-shell":
            candidates += processes.arguments(ancestor)[-1:]
    if not candidates:
        from_environment = processes.variable(pid, "FLUX_JOB_ID")
        candidates = [from_environment] if from_environment else []
    for text in candidates:
        with contextlib.suppress(ValueError, OSError):
            yield JobID(text).f58plain
