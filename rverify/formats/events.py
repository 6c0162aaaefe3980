"""The engine's decisions as JSON: the lines of `rverify events`, and the replies to an operator's commands."""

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


class _Described(NamedTuple):
    event: str
    details: _Json


def event_of(decision: Decision, now: float) -> _Json:
    event, details = _described(decision)
    return {"version": VERSION, "time": now, "event": event, **details}


def reply_of(decision: Decision) -> _Json:
    return _described(decision).details


def events_for(viewer: int | None, timed: Iterable[tuple[float, Decision]]) -> Iterable[_Json]:
    """With a `viewer`, nothing of other users' jobs."""
    for now, decision in timed:
        if viewer is None:
            yield event_of(decision, now)
        elif isinstance(decision, decisions.Drained):
            yield event_of(decision._replace(work=decisions.RemainingWork((), None)), now)
        elif isinstance(decision, decisions.Preempted) and decision.by.user != viewer == decision.job.user:
            yield {**event_of(decision, now), **dict.fromkeys(("by", "by_user", "by_user_name"))}
        elif not hasattr(decision, "job") or _user_of(decision) == viewer:
            yield event_of(decision, now)


def _user_of(decision: Any) -> object:
    return decision.job.user if isinstance(decision.job, Job) else decision.owner.uid


def _described(decision: Decision) -> _Described:
    if isinstance(decision, decisions.Queued):
        return _about("submit", decision.job, wants=decision.job.request.describe())
    if isinstance(decision, decisions.Denied):
        return _about("deny", decision.job, reason=decision.reason._asdict())
    if isinstance(decision, decisions.Started):
        nodes = [
            {**grant.to_dict(), "cards": [node.card(node.topology.gpu(gpu))._asdict() for gpu in grant.gpus]}
            for grant, node in zip(decision.job.grants, decision.nodes)
        ]
        return _about("start", decision.job, nodes=nodes)
    if isinstance(decision, decisions.Preempted):
        by = decision.by
        return _about("preempt", decision.job, by=by.id, by_user=by.user, by_user_name=by.user_name)
    if isinstance(decision, decisions.Finished):
        return _about("finish", decision.job)
    if isinstance(decision, decisions.Cancelled):
        return _about("cancel", decision.job)
    if isinstance(decision, decisions.Drained):
        return _Described("drain", {**_place(*decision.target), "reason": decision.reason, **to_json(decision.work)})
    if isinstance(decision, decisions.Undrained):
        return _Described("undrain", _place(*decision.target))
    if isinstance(decision, decisions.HealthChanged):
        place = _place(decision.host, str(decision.card.id), {decision.host: (decision.card,)})
        return _Described("gpu-out" if decision.problem else "gpu-back", {**place, "reason": decision.problem})
    if isinstance(decision, decisions.Paused):
        return _Described("pause" if decision.paused else "resume", {"paused": decision.paused})
    if isinstance(decision, decisions.SettingsChanged):
        return _Described("set", {"settings": decision.settings})
    if isinstance(decision, decisions.PolicyChanged):
        return _Described("policy", {})
    if isinstance(decision, decisions.Pinned):
        return _Described("pin", {"job": decision.job, **_user(decision.owner), **_place(*decision.pin)})
    event = "hold" if isinstance(decision, decisions.Held) else "release"
    return _Described(event, {"job": decision.job, **_user(decision.owner)})


def _about(event: str, job: Job, **details: object) -> _Described:
    return _Described(event, {"job": job.id, "name": job.name, **_user(job.owner), **details})


def _user(owner: User) -> _Json:
    return {"user": owner.uid, "user_name": owner.name}


def _place(hosts: str, gpus: str | None, cards: CardsByHost) -> _Json:
    named = [{"host": host, **card._asdict()} for host in cards for card in cards[host]]
    return {"hosts": hosts, "gpus": gpus, **({"cards": named} if gpus else {})}
