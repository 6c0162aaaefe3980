"""Receive the nodes' GPU reports (gpu_reports.py), and turn them into conditions for the engine.

A report says which processes use a GPU. A condition also says how much of that use belongs to jobs, and how much to
foreign processes. So each report is compared with what the running jobs have booked.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from rverify.base.records import from_json
from rverify.placement.model.conditions import Bookings, bookings_by_rank, condition_of, is_busy
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Inherited, Measured, Node
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.gpu_reports import RESEND_EVENT, GpuReport, NodeReport
from rverify.plugins.fluxcore.sched.job_watch import JobWatch
from rverify.plugins.fluxcore.sched.timers import CoalescingTimer

_BATCH_SECONDS = 0.2  # reports are processed in batches, since each batch takes a walk over the running jobs
_MAX_REPORT_AGE_SECONDS = 2.0  # a reading may have been taken this long before it is processed here


class _EndedJob(NamedTuple):
    job: Job
    end_time: float


class GpuReadings:
    """The latest conditions from the drivers. `on_update` is called with the ranks that have new ones."""

    def __init__(
        self, handle: Any, engine: EngineView, job_watch: JobWatch, on_update: Callable[[Sequence[int]], None]
    ) -> None:
        self.conditions: dict[int, Mapping[int, GpuCondition]] = {}  # by rank and GPU id
        self._handle = handle
        self._engine = engine
        self._job_watch = job_watch
        self._on_update = on_update
        self._broker_count = int(handle.attr_get("size"))
        self._unprocessed: dict[int, NodeReport] = {}  # each rank's latest
        self._recently_ended: deque[_EndedJob] = deque()
        self._batch_timer = CoalescingTimer(handle, _BATCH_SECONDS, self._process_reports)

    def request_resend(self) -> None:
        """Ask every node to send its last report again."""
        self._handle.event_send(RESEND_EVENT)

    def load_stored(self, ranks: Iterable[int]) -> None:
        """Process the reports that these ranks have left in the KVS. Call this before any job can start on them."""
        keys = [kvs.health_key(rank) for rank in ranks if rank < self._broker_count]  # simulated ranks have none
        for data in kvs.get_many(self._handle, keys):
            if data:
                self._enqueue(data)
        self._process_reports()

    def receive(self, data: Mapping[str, Any]) -> None:
        """Take a report from a node. A change of health is processed at once, and anything else with the next batch."""
        report = self._enqueue(data)
        known = self.conditions.get(report.rank, {})
        if any(_has_changed(gpu, known.get(gpu.id, GpuCondition())) for gpu in report.gpus):
            self._process_reports()
        else:
            self._batch_timer.request()

    def job_ended(self, job: Job) -> None:
        """Remember an ended job briefly, so that its memory in a late reading is not counted as foreign."""
        if self.conditions:
            self._forget_long_ended_jobs()
            self._recently_ended.append(_EndedJob(job, time.monotonic()))

    def _forget_long_ended_jobs(self) -> None:
        cutoff = time.monotonic() - _MAX_REPORT_AGE_SECONDS
        while self._recently_ended and self._recently_ended[0].end_time < cutoff:
            self._recently_ended.popleft()

    def _enqueue(self, data: Mapping[str, Any]) -> NodeReport:
        report = from_json(NodeReport, data)
        self._unprocessed[report.rank] = report
        return report

    def _process_reports(self) -> None:
        nodes = self._engine.node_table.nodes
        reports = {rank: report for rank, report in self._unprocessed.items() if rank in nodes}
        self._unprocessed = {}
        if not reports:
            return
        self._forget_long_ended_jobs()
        running = self._engine.running
        on_these_nodes = [job for job in running.values() if any(grant.rank in reports for grant in job.grants)]
        bookings = bookings_by_rank(chain(on_these_nodes, (ended.job for ended in self._recently_ended)), reports)
        job_ids_by_rank: dict[int, set[str]] = defaultdict(set)
        for job in on_these_nodes:
            for grant in job.grants:
                job_ids_by_rank[grant.rank].add(job.id)
        for rank, report in reports.items():
            self.conditions[rank] = _conditions(report, nodes[rank], bookings.get(rank, {}), job_ids_by_rank[rank])
        periods = {rank: report.period for rank, report in reports.items() if report.period}
        self._job_watch.note_readings({rank: self.conditions[rank] for rank in periods}, periods, on_these_nodes)
        self._on_update(list(reports))


def _has_changed(gpu: GpuReport, known: GpuCondition) -> bool:
    return gpu.finding != known.problem or gpu.exclusive_process != known.exclusive_process


def _conditions(report: NodeReport, node: Node, bookings: Bookings, running: Container[str]) -> dict[int, GpuCondition]:
    """Return the conditions of one node's GPUs, by id. `running` are the ids of the jobs on that node."""
    inherited = node.offer.inherited or Inherited()
    shared_in_parent = {share.id for share in inherited.gpus if share.sessions}
    conditions = {}
    for gpu in report.gpus:
        measured = Measured(gpu.memory, gpu.utilization)
        condition = condition_of(gpu.finding, measured, gpu.tenants, bookings.get(gpu.id, {}), running)
        condition = condition._replace(
            exclusive_process=gpu.exclusive_process,
            compute_pids=tuple(gpu.compute_pids),
            is_busy=is_busy(gpu.utilization, gpu.video_utilization),
        )
        # Drop the jobs that have just ended: they account for their memory, but the engine no longer knows them.
        condition = condition._replace(
            overuse=tuple(overuse for overuse in condition.overuse if overuse.job in running),
            memory_by_job={job_id: used for job_id, used in condition.memory_by_job.items() if job_id in running},
        )
        if gpu.id in shared_in_parent:  # its other users are the parent's jobs, so they do not count as foreign
            condition = condition._replace(foreign_memory=0, foreign_pids=())
        conditions[gpu.id] = condition
    return conditions
