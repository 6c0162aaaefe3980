"""End the jobs that the engine preempts. Who waits for what is stored first, so that a reload loses nothing."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from flux.job import JobID, job_raise_async

from rverify.base.accounts import name_of
from rverify.base.errors import InputError
from rverify.placement.model.job import Job
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Grant
from rverify.placement.schedule import commands
from rverify.placement.schedule.decisions import Preempted
from rverify.placement.schedule.engine import Engine
from rverify.plugins.fluxcore import stored
from rverify.plugins.fluxcore.rpc import look_up
from rverify.plugins.fluxcore.sched.job_lookup import is_running, is_waiting
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare

_VERSION = 1
_SECONDS_TO_ASK_AGAIN = 10  # for the job manager, after a reload, to send the request of a job that has a claim


class Preemptions:
    def __init__(self, handle: Any, engine: Engine, is_private: Callable[[], bool]) -> None:
        self._handle, self._engine, self._is_private = handle, engine, is_private
        found = stored.get(handle, stored.PREEMPTIONS)
        self._stored = found if found and found["version"] == _VERSION else self._record({})
        self._victims: dict[str, str] = dict(self._stored["victims"])  # and for whom
        self._loaded = time.monotonic()

    def recognized(self, job: Job) -> Job:
        """A job that was running before the reload."""
        return job._replace(preempted_for=self._victims.get(job.id))

    def resume(self) -> None:
        """Call once the running jobs have been taken over."""
        for claim in self._stored["claims"]:
            if is_waiting(self._handle, claim["job"]):
                self._adopt(claim)
        for job_id, claimant in self._victims.items():
            if job_id in self._engine.running and is_running(self._handle, job_id):
                self._raise(job_id, "" if self._is_private() else f"for job {claimant}")

    def carry_out(self, decisions: Sequence[Preempted]) -> None:
        self._victims.update((each.job.id, each.by.id) for each in decisions)

        def raise_all(_: Any) -> None:
            for victim, by in decisions:
                may_name = not self._is_private() or victim.user == by.user
                self._raise(victim.id, f"for job {by.id} of {by.owner}" if may_name else "")

        stored.commit(self._handle, {stored.PREEMPTIONS: self._updated()}).then(raise_all)

    def tidy(self) -> bool:
        """Returns whether a claim was given up."""
        engine = self._engine
        is_late = time.monotonic() - self._loaded > _SECONDS_TO_ASK_AGAIN
        unasked = [job_id for job_id in engine.claims if job_id not in engine.waiting and is_late]
        engine.apply(commands.Forget(unasked), time.time())
        if self._stored != self._updated():
            stored.put(self._handle, {stored.PREEMPTIONS: self._stored})
        return bool(unasked)

    def _raise(self, job_id: str, cause: str) -> None:
        note = f"preempted {cause or 'for a job of higher priority'}"
        job_raise_async(self._handle, JobID(job_id), "preempt", 0, note).then(lambda _: None)  # it may have ended

    def _updated(self) -> dict[str, Any]:
        self._victims = {job_id: by for job_id, by in self._victims.items() if job_id in self._engine.running}
        self._stored = self._record(self._victims)
        return self._stored

    def _record(self, victims: dict[str, str]) -> dict[str, Any]:
        claims = [_stored_claim(claim) for claim in self._engine.claims.values()]
        return {"version": _VERSION, "victims": dict(victims), "claims": claims}

    def _adopt(self, claim: dict[str, Any]) -> None:
        flux_id = JobID(claim["job"])
        try:
            job = job_from_jobspec(claim["job"], look_up(self._handle, flux_id, ["jobspec"]).get()["jobspec"])
        except (OSError, InputError):
            return
        request = job.request.under(self._engine.policy)
        grants = tuple(
            Grant(
                node["rank"],
                node["host"],
                request.need.resized(node["tasks"]),
                IdSet.parse(node["cores"]).mask,
                tuple(map(GpuShare, node["gpus"])),
                tuple(node["nics"]),
                node["slots"],
            )
            for node in claim["nodes"]
        )
        job = job._replace(request=request, grants=grants, victims=tuple(claim["victims"]), sequence=int(flux_id))
        user = claim["user"]
        self._engine.apply(commands.AdoptClaim(job._replace(user=user, user_name=name_of(user))), time.time())


def _stored_claim(claim: Job) -> dict[str, Any]:
    nodes = [{**grant.to_dict(), "tasks": grant.need.slots, "slots": grant.slots} for grant in claim.grants]
    return {"job": claim.id, "user": claim.user, "victims": list(claim.victims), "nodes": nodes}
