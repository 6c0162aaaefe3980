"""Let code outside this package read a ledger's state, with no way to change it."""

from __future__ import annotations

from collections.abc import Container, Mapping

from rverify.formats.history import past_job
from rverify.local.ledger.reasons import why_set_aside, why_waiting
from rverify.local.ledger.state import State
from rverify.local.machine.holdings import Holding
from rverify.local.store.event_log import LogPosition
from rverify.local.store.stored_node import StoredNode
from rverify.placement.model.controls import JobControl
from rverify.placement.model.job import Job
from rverify.placement.model.job_use import JobUse
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.report.history import PastJob
from rverify.placement.schedule.snapshot import Snapshot


class LedgerView:
    """A read-only view of a ledger's state. It is valid until this process's next transaction."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def now(self) -> float:
        """Return the time at which the state was loaded."""
        return self._state.now

    @property
    def node(self) -> StoredNode:
        """Return the machine."""
        return self._state.node

    @property
    def policy(self) -> Policy:
        """Return the policy in force, with the temporary limits and the live settings."""
        return self._state.engine.policy

    @property
    def has_standing_policy(self) -> bool:
        """Return whether `rverify init` has set the policy."""
        return self._state.rules.standing is not None

    @property
    def log_end(self) -> LogPosition:
        """Return where the event log ends."""
        return self._state.log_end

    @property
    def jobs(self) -> list[Job]:
        """Return this directory's running and waiting jobs."""
        return self._state.jobs

    @property
    def running(self) -> Mapping[str, Job]:
        """Return, by id, the jobs that hold or are offered GPUs. Those of other state directories are among them."""
        return dict(self._state.engine.running)

    @property
    def other_jobs(self) -> Mapping[str, Holding]:
        """Return what each job of another state directory holds, by its id in `running`."""
        return dict(self._state.other_jobs)

    @property
    def supervisors(self) -> Mapping[str, int]:
        """Return, by running job, the pid of its `run` or of the process that has the lease, if that is alive."""
        return self._state.supervisors

    @property
    def uses(self) -> Mapping[str, JobUse]:
        """Return what the drivers' readings show of each running job, by id."""
        return {job_id: {0: use} for job_id, use in self._state.uses.items()}

    def job(self, job_id: str) -> Job | None:
        """Return a running or waiting job, or None if it is not there."""
        return self._state.job(job_id)

    def parents_of(self, job_id: str) -> list[str]:
        """Return the job without GPUs from within which this one was submitted, then that job's own, and so on."""
        parents: list[str] = []
        dispatch = self._state.dispatches.get(job_id)
        while dispatch and dispatch.parent and dispatch.parent not in parents:
            parents.append(dispatch.parent)
            dispatch = self._state.dispatches.get(dispatch.parent)
        return parents

    def stopped_supervisors(self, own_ids: Container[str]) -> dict[str, int]:
        """Return, by running job, the pid of a supervisor that a signal has stopped. `own_ids` are left out."""
        pids = {}
        for job_id, dispatch in self._state.dispatches.items():
            if job_id not in own_ids and dispatch.accepted and dispatch.process and dispatch.process.is_stopped:
                pids[job_id] = dispatch.process.pid
        return pids

    def extra_reasons(self) -> dict[str, Reason]:
        """Return, by job id, the reasons for waiting that the engine alone would get wrong or leave incomplete."""
        state = self._state
        explainer = Explainer(state.engine, state.now)
        reasons = {}
        for job in state.jobs:
            if state.other_jobs and job.start is None and not state.engine.withheld(job):
                reasons[job.id] = why_waiting(state, job, explainer)
            elif reason := why_set_aside(job, state.dispatches[job.id]):
                reasons[job.id] = reason
        return reasons

    def snapshot_with(self, jobs: list[Job]) -> Snapshot:
        """Return the engine's snapshot for a report on these jobs. A job that is set aside is shown as held."""
        state = self._state
        snapshot = state.engine.snapshot()
        job_controls = dict(snapshot.controls.jobs)
        for job in state.aside.values():
            if why_set_aside(job, state.dispatches[job.id]):
                job_controls[job.id] = JobControl(held=True)
        return snapshot._replace(jobs=jobs, controls=snapshot.controls._replace(jobs=job_controls))

    def jobs_missing_from_history(self) -> list[PastJob]:
        """Return the jobs that still run, and those that have ended but are in no user's history yet."""
        state = self._state
        begun = (job for job in state.jobs if state.has_begun(job.id))
        running = [past_job(state.engine, job, None, use=state.uses.get(job.id)) for job in begun]
        return running + [item.job for item in state.unrecorded]
