"""Write the engine's decisions as JSON: the lines of `rverify events`, and the replies to an operator's commands."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from rverify.base.records import to_json
from rverify.placement.model.identity import CardsByHost
from rverify.placement.model.job import Job
from rverify.placement.model.users import User
from rverify.placement.schedule import decisions
from rverify.placement.schedule.decisions import Decision

VERSION = 1
_Json = dict[str, Any]


class _Event(NamedTuple):
    name: str
    details: _Json


def event_of(decision: Decision, now: float) -> _Json:
    """Return the line of the event log for a decision that was made at `now`."""
    event = _to_event(decision)
    return {"version": VERSION, "time": now, "event": event.name, **event.details}


def reply_of(decision: Decision) -> _Json:
    """Return the reply to the operator's command that led to a decision: its event without the name and the time."""
    return _to_event(decision).details


def events_for(viewer: int | None, timed: Iterable[tuple[float, Decision]]) -> Iterable[_Json]:
    """Yield the events that the uid `viewer` may see, from pairs of a time and a decision.

    A viewer sees nothing of other users' jobs. If `viewer` is None, every event is yielded in full.
    """
    for now, decision in timed:
        if viewer is None:
            yield event_of(decision, now)
        elif isinstance(decision, decisions.Drained):
            # Everyone sees a drain, but not the jobs that it waits for.
            yield event_of(decision._replace(work=decisions.RemainingWork((), None)), now)
        elif isinstance(decision, decisions.Preempted) and decision.job.user == viewer and decision.by.user != viewer:
            # The viewer's job was preempted, and the job that took its place is private.
            yield {**event_of(decision, now), "by": None, "by_user": None, "by_user_name": None}
        elif not hasattr(decision, "job") or _uid_of(decision) == viewer:
            yield event_of(decision, now)


def _uid_of(decision: Any) -> object:
    """Return the uid that owns a decision's job. In a hold, release or pin, `job` is only an id and `owner` has it."""
    return decision.job.user if isinstance(decision.job, Job) else decision.owner.uid


def _to_event(decision: Decision) -> _Event:
    if isinstance(decision, decisions.Queued):
        return _job_event("submit", decision.job, wants=decision.job.request.describe())
    if isinstance(decision, decisions.Denied):
        return _job_event("deny", decision.job, reason=decision.reason._asdict())
    if isinstance(decision, decisions.Started):
        nodes = []
        for grant, node in zip(decision.job.grants, decision.nodes):
            cards = [node.card(node.topology.gpu(gpu))._asdict() for gpu in grant.gpus]
            nodes.append({**grant.to_dict(), "cards": cards})
        return _job_event("start", decision.job, nodes=nodes)
    if isinstance(decision, decisions.Preempted):
        by = decision.by
        cause = {} if decision.idle_seconds is None else {"idle_seconds": round(decision.idle_seconds, 3)}
        return _job_event("preempt", decision.job, by=by.id, by_user=by.user, by_user_name=by.user_name, **cause)
    if isinstance(decision, decisions.Finished):
        return _job_event("finish", decision.job, **decision.ending._asdict())
    if isinstance(decision, decisions.Cancelled):
        return _job_event("cancel", decision.job, **decision.ending._asdict())
    if isinstance(decision, decisions.Drained):
        return _Event("drain", {**_target_keys(*decision.target), "reason": decision.reason, **to_json(decision.work)})
    if isinstance(decision, decisions.Undrained):
        return _Event("undrain", _target_keys(*decision.target))
    if isinstance(decision, decisions.HealthChanged):
        target = _target_keys(decision.host, str(decision.card.id), {decision.host: (decision.card,)})
        return _Event("gpu-out" if decision.problem else "gpu-back", {**target, "reason": decision.problem})
    if isinstance(decision, decisions.Paused):
        return _Event("pause" if decision.paused else "resume", {"paused": decision.paused})
    if isinstance(decision, decisions.SettingsChanged):
        return _Event("set", {"settings": decision.settings})
    if isinstance(decision, decisions.PolicyChanged):
        return _Event("policy", {})
    if isinstance(decision, decisions.Pinned):
        return _Event("pin", {"job": decision.job, **_user_keys(decision.owner), **_target_keys(*decision.pin)})
    name = "hold" if isinstance(decision, decisions.Held) else "release"
    return _Event(name, {"job": decision.job, **_user_keys(decision.owner)})


def _job_event(name: str, job: Job, **details: object) -> _Event:
    return _Event(name, {"job": job.id, "name": job.name, **_user_keys(job.owner), **details})


def _user_keys(owner: User) -> _Json:
    return {"user": owner.uid, "user_name": owner.name}


def _target_keys(hosts: str, gpus: str | None, cards: CardsByHost) -> _Json:
    """Return the keys that name nodes, or some of their GPUs. GPUs are also listed by identity, since ids can shift."""
    keys: _Json = {"hosts": hosts, "gpus": gpus}
    if gpus:
        keys["cards"] = [{"host": host, **card._asdict()} for host in cards for card in cards[host]]
    return keys
