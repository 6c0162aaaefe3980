"""Answer the requests that only read the scheduler's state: reports, events, resource status and statistics.

Any user may send these. In Flux's private mode a guest sees only their own jobs: the `viewer` is then that guest's
user id. It is None for a sender who may see everything.
"""

from __future__ import annotations

import errno
import json
import time
from collections.abc import Callable
from typing import Any

from flux.constants import FLUX_ROLE_OWNER

from rverify.formats.messages import answer
from rverify.placement.model.job import Job
from rverify.placement.report.status import DriverNotes, Reporter
from rverify.plugins.fluxcore.queue.names import FOLLOW_UP_SUFFIX, PLACEHOLDER_SUFFIX
from rverify.plugins.fluxcore.rpc import drain_reasons
from rverify.plugins.fluxcore.sched.background import BackgroundRunner, Outcome
from rverify.plugins.fluxcore.sched.deferred import ReporterWithoutPolicy
from rverify.plugins.fluxcore.sched.job_lookup import normalized_id, require_known_job
from rverify.plugins.fluxcore.sched.job_r import allocated_r
from rverify.plugins.fluxcore.sched.policy_source import PolicySource
from rverify.plugins.fluxcore.sched.scheduler import Scheduler

_FLUX_ROLE_ADMIN = 8  # a bit of a message's rolemask


class Queries:
    """The handlers of the read-only requests. Each takes the request message and responds to it, now or later."""

    def __init__(self, handle: Any, scheduler: Scheduler, policy_source: PolicySource) -> None:
        self._handle = handle
        self._policy_source = policy_source
        self._engine = scheduler.engine
        self._inventory = scheduler.inventory
        self._event_log = scheduler.event_log
        self._alloc_requests = scheduler.alloc_requests
        self._housekeeping = scheduler.housekeeping
        self._job_watch = scheduler.job_watch
        self._background = BackgroundRunner(handle)

    def stop(self) -> None:
        """End the report that is being made, if any."""
        self._background.stop()

    def report(self, message: Any) -> None:
        """Respond with one of the reports of formats/messages.py, as for `rverify status` or `why`."""
        payload = message.payload
        name = payload["name"]
        arguments = payload["arguments"]
        viewer = self._viewer(message)
        # Make all requests to Flux here, since the background process has no connection.
        if "job" in arguments:
            arguments["job"] = self._reportable_id(arguments["job"], viewer)
        # Flux tells a scheduler that a rank is down, but not that it is drained, or why.
        drained_ranks = drain_reasons(self._handle) if self._inventory.down else {}

        def make_report() -> object:
            ended = self._housekeeping.ended
            notes = DriverNotes(drained_ranks, self._policy_source.error, housekeeping=ended, uses=self._job_watch.uses)
            return answer(self._reporter(viewer, notes, arguments.get("job")), name, arguments)

        self._housekeeping.refresh(lambda: self._respond_in_background(message, make_report))

    def events(self, message: Any) -> None:
        """Respond with the events that the sender has not had yet."""
        self._event_log.receive(message, self._viewer(message))

    def resource_status(self, message: Any) -> None:
        """Respond with the resource sets that `flux resource list` shows."""

        def resource_sets() -> object:
            r = self._inventory.r
            return {
                "all": r.to_dict(),
                "allocated": allocated_r(self._engine, r).to_dict(),
                "down": r.only(self._inventory.down).to_dict(),
            }

        self._respond_in_background(message, resource_sets)

    def stats(self, message: Any) -> None:
        """Respond with the counts that `flux module stats sched-rverify` shows."""
        if self._viewer(message) is not None:
            self._handle.respond_error(message, errno.EPERM, "job counts are private in this instance")
            return
        engine = self._engine
        node_types = {engine.state_of(rank).node_type for rank in engine.node_table.nodes}
        counts = {
            "pending_jobs": len(engine.waiting) + len(self._alloc_requests.deferred),
            "running_jobs": len(engine.running),
            "node_kinds": len(node_types),
        }
        self._handle.respond(message, counts)

    def _viewer(self, message: Any) -> int | None:
        return viewer_of(message, self._policy_source.private)

    def _reportable_id(self, text: object, viewer: int | None) -> str:
        """Return the id of a job that the viewer may ask about. Raise InputError if there is no such job here."""
        deferred_job = self._alloc_requests.deferred.get(normalized_id(text))
        if deferred_job and viewer in (None, deferred_job.user):
            return deferred_job.id
        return require_known_job(self._handle, self._engine, text, viewer)

    def _reporter(self, viewer: int | None, notes: DriverNotes, asked_for: str | None) -> Reporter:
        snapshot = self._engine.snapshot()
        jobs = [job for job in snapshot.jobs if job.id == asked_for or not self._is_waiting_chore(job)]
        snapshot = snapshot._replace(jobs=jobs)
        if self._policy_source.is_unreadable:
            return ReporterWithoutPolicy(snapshot, time.time(), viewer, notes, self._alloc_requests.deferred)
        return Reporter(snapshot, time.time(), viewer, notes)

    def _is_waiting_chore(self, job: Job) -> bool:
        """Return whether a job is a placeholder or a follow-up of `run --uri` that only waits for a core.

        Reports leave it out, since no user has asked for it. One that needs an operator has to be seen.
        """
        if job.start is not None or not job.name.endswith((PLACEHOLDER_SUFFIX, FOLLOW_UP_SUFFIX)):
            return False
        need = job.request.need
        is_small = job.request.min_count == 1 and need.cores == 1 and not need.gpus
        return is_small and not self._engine.withheld(job)

    def _respond_in_background(self, message: Any, make_payload: Callable[[], object]) -> None:
        """Respond with the result of `make_payload`, which runs in a forked process while scheduling goes on."""

        def encode() -> str:
            return json.dumps(make_payload(), separators=(",", ":"))

        def respond(outcome: Outcome) -> None:
            if outcome.errno:
                self._handle.respond_error(message, outcome.errno, outcome.text)
            else:
                self._handle.respond(message, outcome.text)

        self._background.run(encode, respond, caller=message.userid)


def viewer_of(message: Any, is_private_mode: bool) -> int | None:
    """Return the user id of a request's sender if they may see only their own jobs, and otherwise None."""
    is_privileged = message.rolemask & (FLUX_ROLE_OWNER | _FLUX_ROLE_ADMIN)
    if is_privileged or not is_private_mode:
        return None
    return int(message.userid)
