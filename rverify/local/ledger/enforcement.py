"""Run the transaction that adds a reading of the GPU drivers, and decides whether the caller's own jobs must end.

Only a job's own process ends it, and only if a reading that it has just taken itself shows the job over its booking,
or idle. use.json, which any member of a group can write, says only for how long that has been so.
"""

from __future__ import annotations

from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.own_jobs import ForcedEnd, OwnJob, OwnJobs
from rverify.local.ledger.state import State
from rverify.local.system.lock import LockTimeouts
from rverify.placement.model.job_use import after_reading
from rverify.placement.report.use_findings import why_idle_job_is_preempted, why_over_memory

_BRIEF_TIMEOUTS = LockTimeouts(stopped=1, stuck=1, total=2)
_NO_WAIT = LockTimeouts(total=0)


def enforce_on_own_jobs(ledger: Ledger, own_jobs: OwnJobs, *, wait_for_lock: bool) -> None:
    """Store the drivers' latest reports, and act on them for this process's jobs.

    A job that must end gets a `forced_end`. One that was preempted as idle, and is not, declines the preemption.
    """

    def act(state: State) -> None:
        state.next_reader = str(own_jobs.process)
        for own in own_jobs.running:
            if own.forced_end or not state.has_begun(own.id):
                continue
            own.forced_end = _forced_end(state, own)
            if not own.forced_end and state.is_preempted(own.id) and not own.is_preemptible_at(state.now):
                _decline_preemption(state, own, own_jobs)

    ledger.transact(act, own_ids=own_jobs.by_id, timeouts=_BRIEF_TIMEOUTS if wait_for_lock else _NO_WAIT)


def _forced_end(state: State, own: OwnJob) -> ForcedEnd | None:
    """Return the end that a job's record calls for, if this process's own reading bears the record out."""
    job = own.job
    enforce = state.engine.policy.enforce
    on_record = state.uses.get(own.id)
    if on_record is None:
        return None
    as_read_now = after_reading(None, job.id, job.grants[0], state.engine.conditions_of(0), state.now)

    if any(memory.is_over for memory in as_read_now.held):
        cause = why_over_memory(job, {0: on_record._replace(held=as_read_now.held)}, enforce)
        if cause:
            return ForcedEnd("over-memory", f"job {own.id} is ended: {cause}")

    other_id = state.engine.running[own.id].preempted_for
    idle_seconds = min(on_record.idle_seconds or 0, state.now - (job.start or 0))
    if other_id and as_read_now.is_idle and enforce.idle and idle_seconds >= enforce.idle:
        cause = why_idle_job_is_preempted(idle_seconds)
        return ForcedEnd("preempted", f"job {own.id} is preempted for job {other_id}: {cause}")
    return None


def _decline_preemption(state: State, own: OwnJob, own_jobs: OwnJobs) -> None:
    """Let a job that was taken for idle run on. The job that was to have its GPUs goes back into the queue."""
    state.put(own.job._replace(preempted_for=None), own_jobs.dispatch(accepted=True))
    if own.id in state.uses:
        state.uses[own.id] = state.uses[own.id]._replace(idle_seconds=None, is_idle=False)
