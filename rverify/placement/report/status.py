"""What a scheduler can be asked, answered as JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.allocate.fit import bit_count
from rverify.placement.allocate.reasons import node_classes
from rverify.placement.model.policy import parse_hosts, parse_ids
from rverify.placement.report.explain import Explainer, forecast
from rverify.placement.schedule.queue import Job
from rverify.placement.schedule.scheduler import Scheduler
from rverify.placement.simulate.summary import is_local

_FORECAST_JOBS = 20
Reply = dict[str, Any]


def answer(scheduler: Scheduler, now: float, question: str, arguments: Mapping[str, Any]) -> Reply:
    if question not in QUESTIONS:
        raise InputError(f"unknown question {quoted(question)}")
    return QUESTIONS[question](scheduler, now, **arguments)


def status(scheduler: Scheduler, now: float, hosts: str | None = None, max_jobs: int | None = None) -> Reply:
    """Nodes, GPUs, running jobs, and then up to `max_jobs` waiting ones in the order in which they would be served."""
    pool, policy = scheduler.pool, scheduler.policy
    ranks = list(pool.nodes if hosts is None else pool.require_hosts(parse_hosts(hosts)))
    shown = set(ranks)
    running = [job for job in scheduler.running.values() if any(grant.rank in shown for grant in job.grants)]
    holders: dict[tuple[int, int | None], list[str]] = {}
    for job in running:
        for grant in job.grants:
            for gpu in (None, *grant.gpus):
                holders.setdefault((grant.rank, gpu), []).append(job.id)
    aside = (job for job in scheduler.waiting.values() if scheduler.withheld(job))
    waiting = list(islice(chain(scheduler.queue.in_order(), aside), max_jobs))
    explainer = Explainer(scheduler, now)
    starts = forecast(scheduler, now, [job.id for job in waiting[:_FORECAST_JOBS]])
    queue = {key: getattr(policy, key) for key in ("mode", "order", "scheduling")}
    counts = {"running": len(scheduler.running), "pending": len(scheduler.waiting)}
    return {
        "version": 1,
        "time": now,
        "queue": {**queue, "paused": scheduler.controls.paused, **counts},
        "settings": scheduler.controls.settings,
        "nodes": [_node(scheduler, rank, holders.get((rank, None), [])) for rank in ranks],
        "gpus": [gpu for rank in ranks for gpu in _gpus(scheduler, rank, holders)],
        "jobs": [_job(scheduler, job) for job in running]
        + [_job(scheduler, job, explainer, starts) for job in waiting],
    }


def why(scheduler: Scheduler, now: float, job: str) -> Reply:
    """What a job wants, what rules out each class of node, and when it should start."""
    if job in scheduler.running:
        return {**_job(scheduler, scheduler.running[job]), "time": now, "position": None, "classes": []}
    found = waiting_job(scheduler, job)
    position = next((at for at, other in enumerate(scheduler.queue.in_order(), 1) if other is found), None)
    request, within, _ = scheduler.demand(found)
    return {
        **_job(scheduler, found, Explainer(scheduler, now), forecast(scheduler, now, [job])),
        "time": now,
        "position": position,
        "classes": node_classes(scheduler.pool, request, within),
    }


def draining_work(scheduler: Scheduler, now: float, hosts: str, gpus: str | None = None) -> Reply:
    """The jobs still running there, and the seconds until their time limits end them (None: some have no limit)."""
    ranks, ids = scheduler.pool.ranks_of(parse_hosts(hosts)), None if gpus is None else parse_ids(gpus)
    jobs = [
        job
        for job in scheduler.running.values()
        if any(grant.rank in ranks and (ids is None or any(gpu in ids for gpu in grant.gpus)) for grant in job.grants)
    ]
    ends = [job.end for job in jobs if job.end is not None]
    return {"jobs": [job.id for job in jobs], "seconds": max([now, *ends]) - now if len(ends) == len(jobs) else None}


def topology(scheduler: Scheduler, _now: float, host: str) -> Reply:
    return scheduler.pool.nodes[scheduler.pool.require_hosts(parse_hosts(host)).first].topology.to_dict()


QUESTIONS: dict[str, Callable[..., Reply]] = {
    "status": status,
    "why": why,
    "draining": draining_work,
    "topology": topology,
}


def waiting_job(scheduler: Scheduler, job: str) -> Job:
    if job in scheduler.running:
        raise InputError(f"job {job} is already running; only a waiting job can be held, released or pinned")
    if job not in scheduler.waiting:
        raise InputError(f"there is no job {quoted(job)} in the queue; see: rverify status")
    return scheduler.waiting[job]


def _drain_state(reason: str | None, jobs: list[str]) -> str:
    return "up" if reason is None else "draining" if jobs else "drained"


def _node(scheduler: Scheduler, rank: int, jobs: list[str]) -> Reply:
    state, host = scheduler.pool.state(rank), scheduler.pool.nodes[rank].host
    kind, reason = state.kind, scheduler.controls.drained_nodes.get(host)
    return {
        "rank": rank,
        "host": host,
        "state": "down" if reason is None and scheduler.down >> rank & 1 else _drain_state(reason, jobs),
        "reason": reason,
        "weight": kind.weight,
        "group": kind.group,
        "cores": bit_count(kind.cores),
        "free_cores": bit_count(state.free),
        "max_sessions": kind.max_sessions or sum(slot.limit for slot in kind.slots if slot.enabled),
        "resources": {name: {"used": state.used("resource", name), "total": n} for name, n in kind.resources.items()},
        "jobs": jobs,
    }


def _gpus(scheduler: Scheduler, rank: int, holders: Mapping[tuple[int, int | None], list[str]]) -> Iterator[Reply]:
    state, host, controls = scheduler.pool.state(rank), scheduler.pool.nodes[rank].host, scheduler.controls
    for_node = controls.drained_nodes.get(host, "the node is down or drained" if scheduler.down >> rank & 1 else None)
    for index, slot in enumerate(state.kind.slots):
        jobs, whole = holders.get((rank, slot.gpu.id), []), bool(state.whole >> index & 1)
        reason = controls.drained_gpus.get(host, {}).get(str(slot.gpu.id), for_node)
        if slot.enabled or jobs:
            yield {
                "rank": rank,
                "host": host,
                "id": slot.gpu.id,
                "model": slot.gpu.model,
                "sessions": slot.limit if whole else state.sessions[index],
                "max_sessions": slot.limit,
                "whole": whole,
                "priority": slot.priority,
                "memory": slot.memory,
                "memory_used": state.memory[index],
                "state": _drain_state(reason if slot.enabled else "", jobs),
                "reason": reason if slot.enabled else "the policy no longer uses it",
                "jobs": jobs,
            }


def _job(
    scheduler: Scheduler, job: Job, explainer: Explainer | None = None, starts: Mapping[str, float] | None = None
) -> Reply:
    control, need, pool = scheduler.controls.jobs.get(job.id, {}), job.request.need, scheduler.pool
    known = [grant for grant in job.grants if grant.rank in pool.nodes and grant.core_mask and grant.gpus]
    return {
        "id": job.id,
        "name": job.name,
        "state": "running" if explainer is None else "held" if control.get("held") else "pending",
        "type": need.type,
        "priority": job.priority,
        "user": job.user,
        "wants": job.request.describe(),
        "request": {"count": job.request.least, **{key: getattr(need, key) for key in need._fields[:5]}},
        "affinity": job.affinity,
        "pin": control.get("pin"),
        "submitted": job.submitted,
        "start": job.start,
        "end": job.end,
        "estimated_start": (starts or {}).get(job.id),
        "nodes": [grant.to_dict() for grant in job.grants],
        "local": all(is_local(pool, grant) for grant in known) if known else None,
        "reason": explainer.reason(job)._asdict() if explainer else None,
    }
