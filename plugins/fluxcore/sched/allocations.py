"""The job manager's open requests, and the answers to them."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import islice
from math import inf
from typing import Any

from flux.job import JobID

from rverify.base.errors import InputError
from rverify.placement.allocate.reasons import why_never
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule.queue import Job
from rverify.placement.schedule.scheduler import Scheduler
from rverify.plugins.fluxcore import stored
from rverify.plugins.fluxcore.sched.pacing import BURST, Pacer
from rverify.plugins.fluxcore.sched.records import job_r, summary

_SUCCESS, _ANNOTATE, _DENY, _CANCEL = range(4)
_BATCH = 2 * BURST  # the most jobs in one KVS commit, and between looks at other messages
_MOST_ANNOTATED = 500  # in one go; and only so many at the front are kept up to date
_Answer = tuple[Any, dict[str, Any]]  # the request, and the payload for it


class Allocations:
    def __init__(
        self, handle: Any, scheduler: Scheduler, schedule: Callable[[], None], on_failure: Callable[[str], None]
    ) -> None:
        self.expiration: float = 0  # the instance's
        self.constrained = False
        self._handle, self._scheduler, self._schedule, self._on_failure = handle, scheduler, schedule, on_failure
        self._pacer: Pacer[_Answer] = Pacer()
        self._open: dict[str, tuple[Any, JobID]] = {}
        self._told: dict[str, object] = {}
        self._untold: dict[str, None] = {}

    def parse(self, job_id: str, jobspec: Any) -> Job:
        job = job_from_jobspec(job_id, jobspec)
        job.request = self._scheduler.normalized(job.request)
        if job.request.need.sessions and self.constrained:
            cause = "this instance's device cgroups (exec.sdexec-constrain-resources) let a job open only whole GPUs"
            raise InputError(f"--gpu-sessions cannot work here: {cause}")
        return job

    def infeasible(self, jobspec: Any) -> Reason | None:
        return why_never(self._scheduler.pool, self.parse("", jobspec).request)

    def request(self, message: Any) -> bool:
        """Returns whether a pass is due."""
        payload = message.payload
        flux_id = JobID(payload["id"])
        job_id = flux_id.f58plain
        self._open[job_id] = message, flux_id
        try:
            job = self.parse(job_id, payload["jobspec"])
            job.priority, job.user, job.submitted = payload["priority"], payload["userid"], payload["t_submit"]
            job.sequence = int(flux_id)
            reason = self._scheduler.submit(job, time.time())
        except (InputError, RecursionError) as error:
            reason = Reason("bad-request", str(error))
        if reason:
            self._close(job_id, _DENY, note=f"{reason.code}: {reason.message}")
        else:
            self._untold[job_id] = None
        return self._pacer.arrived()

    def cancel(self, job_id: str) -> None:
        if job_id in self._scheduler.waiting:
            self._scheduler.cancel(job_id, time.time())
            self._close(job_id, _CANCEL)

    def deny_impossible(self) -> None:
        """After nodes have left, or have turned out to lack what was assumed of them."""
        scheduler = self._scheduler
        reasons = {
            request: why_never(scheduler.pool, request) for request in {j.request for j in scheduler.waiting.values()}
        }
        for job in list(scheduler.waiting.values()):
            if reason := reasons[job.request]:
                scheduler.cancel(job.id, time.time())
                self._close(job.id, _DENY, note=f"{reason.code}: {reason.message}")

    def start_some(self) -> bool:
        """Returns whether more may be able to start."""
        scheduler = self._scheduler
        started = scheduler.schedule(time.time(), _BATCH)
        records, answers = {}, []
        for job in started:
            if self.expiration and (job.end or inf) > self.expiration:
                scheduler.set_end(job.id, self.expiration)
            scheduler.controls.jobs.pop(job.id, None)
            message, flux_id = self._open.pop(job.id)
            self._untold.pop(job.id, None)
            stale = {"reason_pending": None, "t_estimate": None} if self._told.pop(job.id, None) else {}
            r = records[f"{flux_id.kvs}.R"] = job_r(scheduler.pool, job).to_dict()
            annotations = {"sched": {**stale, "resource_summary": summary(job)}}
            answers.append((message, {"id": int(flux_id), "type": _SUCCESS, "R": r, "annotations": annotations}))
        if records:  # R must be in the KVS before the job manager hears of it
            stored.commit(self._handle, records).then(self._committed, answers)
        self._pacer.passed(len(started))
        return len(started) == _BATCH

    def annotate(self) -> bool:
        """Tell `flux jobs` why jobs wait. Returns whether some have not been told yet."""
        scheduler = self._scheduler
        explainer, first = Explainer(scheduler, time.time(), relative_times=False), scheduler.reservation()
        controlled = (job_id for job_id in scheduler.controls.jobs if job_id in scheduler.waiting)
        due = [job.id for job in islice(scheduler.queue.in_order(), _MOST_ANNOTATED)]
        for job_id in dict.fromkeys([*due, *controlled, *islice(self._untold, _MOST_ANNOTATED)]):
            self._untold.pop(job_id, None)
            reason = explainer.reason(scheduler.waiting[job_id])
            estimate = first.time if first and first.job.id == job_id and first.time < inf else None
            # Figures change with every job that ends, so only the very front is told each change in them.
            news = (reason if job_id in due[:16] else reason.code, estimate)
            if self._told.get(job_id) != news:
                self._told[job_id] = news
                message, flux_id = self._open[job_id]
                sched = {"reason_pending": f"{reason.code}: {reason.message}", "t_estimate": estimate}
                self._handle.respond(message, {"id": int(flux_id), "type": _ANNOTATE, "annotations": {"sched": sched}})
        return bool(self._untold)

    def annotate_all_again(self) -> None:
        self._untold = dict.fromkeys(self._scheduler.waiting)

    def _close(self, job_id: str, kind: int, **details: Any) -> None:
        message, flux_id = self._open.pop(job_id)
        self._told.pop(job_id, None)
        self._untold.pop(job_id, None)
        self._handle.respond(message, {"id": int(flux_id), "type": kind, **details})

    def _committed(self, future: Any, answers: list[_Answer]) -> None:
        try:
            future.get()
        except OSError as error:
            self._on_failure(f"cannot store R: {error}")
            return
        due = self._pacer.committed(answers, time.monotonic())
        if self._pacer.arrivals:  # first, so that their R does not queue in the KVS behind these launches
            self._schedule()
        for message, answer in due:
            self._handle.respond(message, answer)
