"""End the jobs that the engine preempts, and keep the preemptions under way in the KVS over a reload.

A preempted job is a "victim", and the job that it makes room for is the "claimant". The victim holds its resources
until Flux frees them. Meanwhile the claimant has a "claim" on them, so that no other job takes them.

    {"version": 1,
     "victims": {VICTIM_ID: CLAIMANT_ID},
     "claims": [{"job": CLAIMANT_ID, "user": UID, "victims": [VICTIM_ID], "nodes": [...]}]}
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from flux.job import JobID

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError
from rverify.placement.model.job import Job
from rverify.placement.model.request import Grant, Request
from rverify.placement.report.use_findings import why_idle_job_is_preempted
from rverify.placement.schedule import commands
from rverify.placement.schedule.decisions import Preempted
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.rpc import look_up_job
from rverify.plugins.fluxcore.sched.admission import Admission
from rverify.plugins.fluxcore.sched.engine_driver import EngineDriver
from rverify.plugins.fluxcore.sched.job_lookup import is_running, is_waiting
from rverify.plugins.fluxcore.sched.job_notices import end_job, tell_job
from rverify.plugins.fluxcore.sched.policy_source import PolicySource
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare

_VERSION = 1
_CLAIM_GRACE_SECONDS = 10  # after a reload, for the job manager to send a claimant's alloc request again


class Preemptions:
    """The preemptions under way."""

    def __init__(self, handle: Any, driver: EngineDriver, policy_source: PolicySource, admission: Admission) -> None:
        self._handle = handle
        self._driver = driver
        self._engine = driver.engine
        self._policy_source = policy_source
        self._admission = admission
        self._load_time = time.monotonic()
        stored = kvs.get(handle, kvs.PREEMPTIONS)
        if not stored or stored["version"] != _VERSION:
            stored = {"version": _VERSION, "victims": {}, "claims": []}
        self._stored: dict[str, Any] = stored  # the record as the KVS has it
        self._claimant_of: dict[str, str] = dict(stored["victims"])  # by the victim's id

    def marked_if_preempted(self, job: Job) -> Job:
        """Return a job that was running before the reload, with its claimant set if it had been preempted."""
        return job._replace(preempted_for=self._claimant_of.get(job.id))

    def resume(self) -> None:
        """Go on with the stored preemptions. Call this once the engine has the running jobs."""
        for claim in self._stored["claims"]:
            if is_waiting(self._handle, claim["job"]):
                self._adopt_claim(claim)
        # The module may have stopped between storing a preemption and raising its exception.
        for victim_id, claimant_id in self._claimant_of.items():
            if victim_id in self._engine.running and is_running(self._handle, victim_id):
                self._raise_exception(victim_id, None if self._policy_source.private else f"job {claimant_id}")

    def preempt(self, decisions: Sequence[Preempted]) -> None:
        """Store these preemptions, and then end their victims. In that order, a reload in between loses nothing."""
        for decision in decisions:
            self._claimant_of[decision.job.id] = decision.by.id

        def end_victims(_commit: Any) -> None:
            for victim, claimant, idle_seconds in decisions:
                may_name = not self._policy_source.private or victim.user == claimant.user
                claimant_name = f"job {claimant.id} of {claimant.owner}" if may_name else None
                if idle_seconds is None:
                    self._raise_exception(victim.id, claimant_name)
                else:
                    self._end_idle_job(victim.id, claimant_name, idle_seconds)

        self._stored = self._current_record()
        kvs.put_async(self._handle, {kvs.PREEMPTIONS: self._stored}).then(end_victims)

    def clean_up(self) -> bool:
        """Drop the claims of jobs that did not return after a reload, and bring the stored record up to date.

        Return whether a claim was dropped, which may let other jobs start.
        """
        abandoned = []
        if time.monotonic() - self._load_time > _CLAIM_GRACE_SECONDS:
            abandoned = [job_id for job_id in self._engine.claims if job_id not in self._engine.waiting]
            self._driver.apply(commands.Forget(abandoned))
        record = self._current_record()
        if record != self._stored:
            self._stored = record
            kvs.put(self._handle, {kvs.PREEMPTIONS: record})
        return bool(abandoned)

    def _raise_exception(self, victim_id: str, claimant: str | None) -> None:
        """End a victim with a `preempt` exception. `claimant` is None if the victim's user may not see that job."""
        note = f"preempted for {claimant or 'a job of higher priority'}"
        end_job(self._handle, victim_id, "preempt", note)

    def _end_idle_job(self, victim_id: str, claimant: str | None, idle_seconds: float) -> None:
        """Tell a victim of `enforce.idle` why it is preempted, and then end it. It has not asked to be preemptible."""
        note = f"preempted for {claimant or 'another job'}: {why_idle_job_is_preempted(idle_seconds)}"
        end_it = partial(end_job, self._handle, victim_id, "preempt", note)
        tell_job(self._handle, victim_id, f"job {victim_id} is {note}", then=end_it)

    def _current_record(self) -> dict[str, Any]:
        """Forget the victims that have ended, and return the record that the KVS should have."""
        running = self._engine.running
        self._claimant_of = {victim: claimant for victim, claimant in self._claimant_of.items() if victim in running}
        claims = [_encode_claim(claimant) for claimant in self._engine.claims.values()]
        return {"version": _VERSION, "victims": dict(self._claimant_of), "claims": claims}

    def _adopt_claim(self, claim: Mapping[str, Any]) -> None:
        """Give the engine a stored claim, ahead of the claimant's alloc request."""
        flux_id = JobID(claim["job"])
        try:
            jobspec = look_up_job(self._handle, flux_id, ["jobspec"]).get()["jobspec"]
            job = self._admission.parse(claim["job"], jobspec)
        except (OSError, InputError):
            return
        request = self._engine.resolved(job.request)
        claimant = job._replace(
            request=request,
            grants=tuple(_decode_grant(node, request) for node in claim["nodes"]),
            victims=tuple(claim["victims"]),
            sequence=int(flux_id),
            user=claim["user"],
            user_name=name_of_uid(claim["user"]),
        )
        self._driver.apply(commands.AdoptClaim(claimant))


def _encode_claim(claimant: Job) -> dict[str, Any]:
    nodes = [{**grant.to_dict(), "tasks": grant.need.slots, "slots": grant.slots} for grant in claimant.grants]
    return {"job": claimant.id, "user": claimant.user, "victims": list(claimant.victims), "nodes": nodes}


def _decode_grant(node: Mapping[str, Any], request: Request) -> Grant:
    """Rebuild what a claim holds on one node, from an entry of its "nodes"."""
    return Grant(
        node["rank"],
        node["host"],
        request.need.resized(node["tasks"]),
        IdSet.parse(node["cores"]).mask,
        tuple(GpuShare(gpu_id) for gpu_id in node["gpus"]),
        tuple(node["nics"]),
        node["slots"],
    )
