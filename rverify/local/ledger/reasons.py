"""Explain why a job of `run` waits, where the engine's own reason is incomplete."""

from __future__ import annotations

from rverify.base.text import named_ids, plural
from rverify.local.ledger.state import State
from rverify.local.store.stored_jobs import DEPENDENCY, NARROWED, STOPPED, Dispatch
from rverify.placement.model.job import Job
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.report.job_rows import holds_nothing_until
from rverify.rspec.idset import IdSet

_LACK_OF_ROOM = ("session-limit", "gpus-busy", "gpu-memory", "cores-busy", "resources", "user-limit", "narrowed")
_MAX_JOBS_NAMED = 3


def why_set_aside(job: Job, dispatch: Dispatch) -> Reason | None:
    """Return why a job is set aside, or None if it is not, or has only declined an offer."""
    wants = f"wants {job.request.describe()}"
    if dispatch.aside == DEPENDENCY:
        return Reason("dependency", f"{wants}; {holds_nothing_until(dispatch.after)}.")
    if dispatch.aside == NARROWED:
        return Reason("narrowed", f"{wants}; its own --max-sessions leaves no room, though the policy does.")
    if dispatch.aside == STOPPED:
        pid = dispatch.process.pid if dispatch.process else "?"
        advice = f"Others go first until it is back: kill -CONT {pid}"
        return Reason("stopped", f"{wants}; process {pid} did not take its turn. {advice}")
    return None


def why_waiting(state: State, job: Job, explainer: Explainer) -> Reason:
    """Return why a job waits, and name a GPU's fault or the jobs of other state directories that are in its way."""
    reason = why_set_aside(job, state.dispatches[job.id]) or explainer.reason(job)
    if reason.code == "drained":
        return _with_gpu_fault(reason, state, job)
    others = (state.engine.running[job_id] for job_id in state.other_jobs)
    in_the_way = [other for other in others if _is_in_the_way(other, job)]
    if reason.code not in _LACK_OF_ROOM or not in_the_way:
        return reason
    named = [_describe(other, state.other_jobs[other.id].pid) for other in in_the_way[:_MAX_JOBS_NAMED]]
    if len(in_the_way) > _MAX_JOBS_NAMED:
        named.append(f"and {plural(len(in_the_way) - _MAX_JOBS_NAMED, 'more job')}")
    return Reason(reason.code, f"{reason.message} Taken from another state directory: {'; '.join(named)}.")


def _with_gpu_fault(reason: Reason, state: State, job: Job) -> Reason:
    """Add the finding of the first lost or unhealthy GPU that the job could use, which says how to cure it."""
    wanted = job.request.need
    for gpu_id, condition in sorted(state.engine.conditions_of(0).items()):
        if condition.problem and wanted.gpus and IdSet([gpu_id]).mask & wanted.gpu_mask:
            return Reason(reason.code, f"{reason.message} {condition.problem}.")
    return reason


def _is_in_the_way(other: Job, job: Job) -> bool:
    """Return whether `other` holds some of a resource that `job` wants."""
    wanted = job.request.need
    (held,) = other.grants
    return bool(
        (wanted.gpus and IdSet(held.gpus).mask & wanted.gpu_mask)
        or (wanted.cores and held.core_mask)
        or (wanted.memory and held.need.memory)
        or dict(wanted.resources).keys() & dict(held.need.resources).keys()
    )


def _describe(other: Job, pid: int) -> str:
    gpus = IdSet(other.grants[0].gpus)
    held = named_ids("GPU", gpus) if gpus else other.request.describe()
    return f"{held} by job {other.id} of {other.owner} (process {pid})"
