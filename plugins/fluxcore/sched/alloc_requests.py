"""The job manager's `sched.alloc` requests, and the responses to them (RFC 27).

There is one open request for each pending job. It gets any number of ANNOTATE responses, which `flux jobs` shows, and
then one that closes it: SUCCESS with the job's R, DENY or CANCEL.

A job's R must be in the KVS before its SUCCESS is sent, and a commit is slow. So the jobs that start in one pass share
a commit, and jobs that arrive during a commit wait for it and share the next. A job that comes alone waits for nothing.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from flux import Flux
from flux.job import JobID

from rverify.base.errors import InputError
from rverify.placement.model.job import Job
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule import commands
from rverify.placement.schedule.decisions import Decision, Denied, Preempted, Started
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.sched.admission import Admission, denial_text
from rverify.plugins.fluxcore.sched.deferred import deferral_reason
from rverify.plugins.fluxcore.sched.engine_driver import EngineDriver
from rverify.plugins.fluxcore.sched.hello import with_job_manager_fields
from rverify.plugins.fluxcore.sched.inventory import Inventory
from rverify.plugins.fluxcore.sched.job_r import job_r, resource_summary
from rverify.plugins.fluxcore.sched.preemptions import Preemptions

# The types of a response.
_SUCCESS = 0
_ANNOTATE = 1
_DENY = 2
_CANCEL = 3

_MAX_ARRIVALS_DURING_COMMIT = 64  # with this many waiting, a pass runs although a commit is under way
_MAX_DECISIONS_PER_PASS = 128  # bounds a commit, and the time for which other messages wait
_MAX_ANNOTATIONS = 500  # `annotate` covers this many jobs at the front of the queue, and as many from its backlog
_JOBS_WITH_EXACT_REASON = 16


class _AnnotationKey(NamedTuple):
    """The values that are compared to decide whether a job's annotation must be sent again."""

    reason: Reason | str  # the whole reason, or only its code
    start_estimate: float | None
    private: bool | None


@dataclass
class _OpenRequest:
    message: Any
    flux_id: JobID
    last_annotation: _AnnotationKey | None = None


class _Response(NamedTuple):
    message: Any  # the request
    payload: dict[str, Any]


class AllocRequests:
    """The open alloc requests. Each job among them is waiting in the engine, or else is in `deferred`."""

    def __init__(
        self,
        handle: Any,
        driver: EngineDriver,
        inventory: Inventory,
        admission: Admission,
        preemptions: Preemptions,
        *,
        run_pass: Callable[[], None],
        on_fatal_error: Callable[[str], None],
    ) -> None:
        self._handle = handle
        self._kvs_handle = _second_connection(handle)
        self._driver = driver
        self._engine = driver.engine
        self._inventory = inventory
        self._admission = admission
        self._preemptions = preemptions
        self._run_pass = run_pass
        self._on_fatal_error = on_fatal_error
        self._load_time = time.time()

        self._open: dict[str, _OpenRequest] = {}
        self._to_annotate: dict[str, None] = {}  # an ordered set of job ids
        self._arrivals_since_pass = 0
        self._commits_in_flight = 0
        self.deferred: dict[str, Job] = {}  # the jobs that wait until the policy can be read

    # Requests from the job manager.

    def receive(self, message: Any) -> bool:
        """Queue or deny the job of a new request. Return whether a pass is due; if not, one follows the commit."""
        payload = message.payload
        flux_id = JobID(payload["id"])
        job_id = flux_id.f58plain
        self._open[job_id] = _OpenRequest(message, flux_id)
        self._to_annotate[job_id] = None
        try:
            job = with_job_manager_fields(self._admission.parse(job_id, payload["jobspec"]), payload)
        except (InputError, RecursionError) as error:  # RecursionError: a jobspec that is nested absurdly deep
            self._close(job_id, _DENY, note=f"bad-request: {error}")
        else:
            self._submit(job, payload["jobspec"])
        self._arrivals_since_pass += 1
        return not self._commits_in_flight or self._arrivals_since_pass >= _MAX_ARRIVALS_DURING_COMMIT

    def set_priority(self, job_id: str, priority: int) -> None:
        """Change the priority of a job, if it is still pending."""
        if job_id in self.deferred:
            self.deferred[job_id] = self.deferred[job_id]._replace(priority=priority)
        elif job_id in self._engine.waiting:
            self._driver.apply(commands.SetPriority(job_id, priority))

    def cancel(self, job_id: str) -> None:
        """Close a job's request with CANCEL, if the job is still pending."""
        if job_id in self.deferred:
            del self.deferred[job_id]
            self._close(job_id, _CANCEL)
        elif job_id in self._engine.waiting:
            # Flux also withdraws a job when its queue stops or when it shuts down, so the job keeps its hold or pin.
            self._driver.apply(commands.Cancel(job_id, may_return=True))
            self._close(job_id, _CANCEL)

    # Submission to the engine.

    def submit_deferred(self) -> None:
        """Submit the jobs that have waited for the policy. Call this once the engine has it."""
        jobs = list(self.deferred.values())
        self.deferred.clear()
        for job in jobs:
            self._to_annotate[job.id] = None
            self._submit(job, self._open[job.id].message.payload["jobspec"])

    def send_denials(self, decisions: Iterable[Decision]) -> None:
        """Close with DENY the request of each job that these decisions deny."""
        for decision in decisions:
            if isinstance(decision, Denied):
                self._close(decision.job.id, _DENY, note=denial_text(decision.reason))

    def _submit(self, job: Job, jobspec: Any) -> None:
        try:
            # A job from before this load was accepted once, perhaps by a release that took sizes without a unit.
            if job.submitted >= self._load_time:
                self._admission.require_memory_units(jobspec, job)
            if self._admission.must_defer(job):
                self._defer(job)
            else:
                self.send_denials(self._driver.apply(commands.Submit(job)))
        except (InputError, RecursionError) as error:
            self._close(job.id, _DENY, note=f"bad-request: {error}")

    def _defer(self, job: Job) -> None:
        """Keep a job out of the engine, and annotate it now, since `annotate` covers only the engine's jobs."""
        self.deferred[job.id] = job
        del self._to_annotate[job.id]
        request = self._open[job.id]
        reason = deferral_reason(job)
        request.last_annotation = _AnnotationKey(reason, start_estimate=None, private=None)
        self._send_annotation(request, reason, None)

    def _close(self, job_id: str, response_type: int, **details: Any) -> None:
        request = self._open.pop(job_id)
        self._to_annotate.pop(job_id, None)
        self._handle.respond(request.message, {"id": int(request.flux_id), "type": response_type, **details})

    # Starting jobs.

    def start_jobs(self) -> bool:
        """Run one pass of the engine, and carry out its decisions. Return whether the pass was cut short."""
        self._arrivals_since_pass = 0
        decisions = self._driver.apply(commands.Schedule(_MAX_DECISIONS_PER_PASS))
        started = [decision.job for decision in decisions if isinstance(decision, Started)]
        if started:
            self._commit_and_respond(started)
        preempted = [decision for decision in decisions if isinstance(decision, Preempted)]
        if preempted:
            self._preemptions.preempt(preempted)
        return len(decisions) >= _MAX_DECISIONS_PER_PASS

    def _commit_and_respond(self, jobs: Sequence[Job]) -> None:
        """Store the R of each job that has started, in one commit. Their SUCCESS responses follow when that is done."""
        instance_r = self._inventory.r
        r_by_key = {}
        responses = []
        for job in jobs:
            if instance_r.expiration and (job.end or inf) > instance_r.expiration:  # no job outlives its instance
                self._driver.apply(commands.SetEnd(job.id, instance_r.expiration))
            request = self._open.pop(job.id)
            self._to_annotate.pop(job.id, None)
            r = job_r(self._engine, instance_r, self._engine.running[job.id], self._admission.constrained).to_dict()
            r_by_key[f"{request.flux_id.kvs}.R"] = r

            annotations: dict[str, str | None] = {"resource_summary": resource_summary(job)}
            if request.last_annotation:  # a null deletes an earlier annotation
                annotations.update(reason_pending=None, t_estimate=None)
            payload = {"id": int(request.flux_id), "type": _SUCCESS, "R": r, "annotations": {"sched": annotations}}
            responses.append(_Response(request.message, payload))
        self._commits_in_flight += 1
        kvs.put_async(self._kvs_handle, r_by_key).then(self._on_committed, responses)

    def _on_committed(self, future: Any, responses: list[_Response]) -> None:
        self._commits_in_flight -= 1
        try:
            future.get()
        except OSError as error:
            self._on_fatal_error(f"cannot store R: {error}")
            return
        for response in responses:
            self._handle.respond(response.message, response.payload)
        responses.clear()  # the future is in a reference cycle, and would keep them until a full garbage collection
        if self._arrivals_since_pass:
            self._run_pass()

    # Annotations.

    def annotate(self, forecast: Mapping[str, float], housekeeping: Mapping[str, float], private: bool) -> bool:
        """Send each pending job's reason and estimated start, where they have changed. Return whether any are left.

        `forecast` has start times by job id, and `housekeeping` the end times of the jobs that are in it. With
        `private`, no reason names another user's job.
        """
        engine = self._engine
        explainer = Explainer(engine, time.time(), relative_times=False, private=private, housekeeping=housekeeping)
        start_times = {reserved.job.id: reserved.time for reserved in engine.reservations() if reserved.time < inf}
        start_times.update(forecast)

        front = [job.id for job in islice(engine.in_order(), _MAX_ANNOTATIONS)]
        held_or_pinned = [job_id for job_id in engine.controls.jobs if job_id in engine.waiting]
        backlog = list(islice(self._to_annotate, _MAX_ANNOTATIONS))
        # The numbers in a reason change whenever a job ends. Only the first few jobs are updated for such a change.
        with_exact_reason = set(front[:_JOBS_WITH_EXACT_REASON])

        for job_id in dict.fromkeys(front + held_or_pinned + backlog):  # each job once
            self._to_annotate.pop(job_id, None)
            request = self._open[job_id]
            reason = explainer.reason(engine.waiting[job_id])
            start_estimate = start_times.get(job_id)
            key = _AnnotationKey(reason if job_id in with_exact_reason else reason.code, start_estimate, private)
            if key != request.last_annotation:
                request.last_annotation = key
                self._send_annotation(request, reason, start_estimate)
        return bool(self._to_annotate)

    def invalidate_annotations(self) -> None:
        """Make `annotate` go over every waiting job again, not only those at the front."""
        self._to_annotate = dict.fromkeys(self._engine.waiting)

    def _send_annotation(self, request: _OpenRequest, reason: Reason, start_estimate: float | None) -> None:
        annotations = {"sched": {"reason_pending": f"{reason.code}: {reason.message}", "t_estimate": start_estimate}}
        payload = {"id": int(request.flux_id), "type": _ANNOTATE, "annotations": annotations}
        self._handle.respond(request.message, payload)


def _second_connection(handle: Any) -> Any:
    """Open a connection for KVS commits. On the module's own, their replies would queue behind a burst of requests."""
    connection = Flux(handle.attr_get("local-uri"))
    connection.set_reactor(handle.get_reactor())
    return connection
