"""Keep a job without GPUs and the jobs that it has started, its *children*, from waiting for each other for ever.

A *parent*, such as a workflow engine, may hold cores, memory, counted resources or a place under its job type's limit.
It is taken to keep them until its children have run. That can block the queue in two ways:

- A child needs what its parent holds, or what other parents hold whose children are blocked too. `would_deadlock` finds
  that when the child is submitted.
- A job ahead of the child needs what the parent holds, and reserves the GPUs that the child needs. `blocked_by_parents`
  finds such jobs, which must reserve nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rverify.local.store.stored_jobs import Dispatch
from rverify.placement.model.job import Job
from rverify.placement.model.request import Need, Reason, Request
from rverify.placement.schedule.commands import Schedule, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot


def holds_host_resources(need: Need) -> bool:
    """Return whether a job with this need holds cores, memory or counted resources."""
    return bool(need.cores or need.memory or need.resources)


def blocked_by_parents(engine: Engine, dispatches: Mapping[str, Dispatch], now: float) -> list[Job]:
    """Return the waiting jobs that cannot start until a parent has ended whose child waits."""
    parents = [engine.running[job_id] for job_id in _waiting_children(engine, dispatches)]
    if not parents:
        return []
    alike = {(job.request, job.user): job for job in engine.waiting.values()}  # one trial serves for all of these
    fits = {key: _fits_beside(engine, job, parents, now) for key, job in alike.items()}
    return [job for job in engine.waiting.values() if not fits[job.request, job.user]]


def would_deadlock(engine: Engine, dispatches: Mapping[str, Dispatch], child: Job, now: float) -> bool:
    """Return whether a child that has just been queued could never start, even once all other jobs had ended."""
    own_parent = dispatches[child.id].parent
    blocked = _waiting_children(engine, dispatches)
    while own_parent in blocked:
        parents = [engine.running[job_id] for job_id in blocked]
        if _fits_beside(engine, child, parents, now):
            return False
        # Another parent can end if all of its children can run, which may then make room for this one.
        can_end = [
            job_id
            for job_id, children in blocked.items()
            if all(_fits_beside(engine, other, parents, now) for other in children)
        ]
        if not can_end:
            return True
        for job_id in can_end:
            del blocked[job_id]
    return False


def without_parents_resources(request: Request, parent: Job) -> Request:
    """Return a child's request without the cores, memory and counted resources of which its parent holds enough."""
    held = parent.grants[0].need
    held_amounts = dict(held.resources)
    wanted = request.need.times(request.min_count)
    still_wanted = {name for name, amount in wanted.resources if amount > held_amounts.get(name, 0)}
    need = request.need._replace(
        cores=request.need.cores if wanted.cores > held.cores else 0,
        memory=request.need.memory if wanted.memory > held.memory else 0,
        resources=tuple((name, amount) for name, amount in request.need.resources if name in still_wanted),
    )
    return request._replace(need=need)


def deadlock_reason(child: Job, parent: Job) -> Reason:
    """Return why a child is denied."""
    holder = f"job {parent.id}, which has started it and holds {parent.request.describe()}"
    advice = "Ask for less for one of them"
    return Reason("deadlock", f"wants {child.request.describe()}; that will never be free beside {holder}. {advice}.")


def _waiting_children(engine: Engine, dispatches: Mapping[str, Dispatch]) -> dict[str, list[Job]]:
    """Return the children that wait, by the id of each running parent that holds anything."""
    children: dict[str, list[Job]] = {}
    for job_id, dispatch in dispatches.items():
        if dispatch.parent is None or job_id not in engine.waiting:
            continue
        parent = engine.running.get(dispatch.parent)
        if parent and (holds_host_resources(parent.request.need) or parent.request.need.type):
            children.setdefault(parent.id, []).append(engine.waiting[job_id])
    return children


def _fits_beside(engine: Engine, job: Job, parents: Iterable[Job], now: float) -> bool:
    """Return whether a waiting job could start if only these jobs ran, and neither a fault nor an operator kept it."""
    policy = engine.policy.overlaid({"queue": {"scheduling": "automatic"}})
    kept = [parent._replace(preemptible_after=None) for parent in parents]
    trial = Engine(Snapshot(engine.snapshot().nodes, policy, jobs=kept))
    trial.apply(Submit(job), now)
    trial.apply(Schedule(), now)
    return job.id in trial.running
