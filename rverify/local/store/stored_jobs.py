"""Read and write one job of ledger.json. In a group any member may have written it, so every value is checked."""

from __future__ import annotations

from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from rverify.base.accounts import name_of_uid
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.binding.nics import parse_max_hca
from rverify.local.liveness.job_ids import JOB_ID
from rverify.local.store.checks import NoneType, checked, checked_count
from rverify.local.system.processes import Process
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.job import Job
from rverify.placement.model.request import ANY, Grant, Need, Request
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare

# The reasons why a job is set aside, which makes the scheduler skip it:
STOPPED = "stopped"  # its process did not accept an offer in time
NARROWED = "narrowed"  # its own --max-sessions leaves no room
DECLINED = "declined"  # its process sees less room than the one that made the offer
DEPENDENCY = "dependency"  # a job that it is to start after has not succeeded yet

_Json = dict[str, Any]
_OPTIONAL_NUMBER = (int, float, NoneType)
# The fields of a `Job` that are stored as they are, with the types that each may have.
_PLAIN_FIELDS: dict[str, tuple[type, ...]] = {
    "id": (str,),
    "name": (str,),
    "priority": (int,),
    "user": (int,),
    "sequence": (int,),
    "submitted": (int, float),
    "duration": _OPTIONAL_NUMBER,
    "start": _OPTIONAL_NUMBER,
    "end": _OPTIONAL_NUMBER,
    "preemptible_after": _OPTIONAL_NUMBER,
    "preempted_for": (str, NoneType),
}
_user_name = lru_cache(maxsize=256)(name_of_uid)  # a uid without a name would be looked up for each job


class Dispatch(NamedTuple):
    """The handover of a job to the process that is to run it. It is stored under the key `turn`.

    A job that the engine has started is only *offered* its GPUs, until its own process has accepted them.
    """

    process: Process | None  # None if it is not known
    accepted: bool = False
    aside: str | None = None  # STOPPED, NARROWED, DECLINED or DEPENDENCY, while the job is set aside
    after: tuple[str, ...] = ()  # the jobs that it still waits for
    parent: str | None = None  # the job without GPUs from within which it was submitted

    @property
    def can_give_way(self) -> bool:
        """Return whether the process would end its job now, if that were preempted for being idle."""
        return self.process is not None and self.process.is_alive and not self.process.is_stopped

    def with_dependencies(self, after: tuple[str, ...]) -> Dispatch:
        """Return the dispatch of a job that waits for these jobs. It is set aside unless there are none."""
        return self._replace(aside=DEPENDENCY if after else None, after=after)


def write_job(job: Job, dispatch: Dispatch | None = None) -> _Json:
    """Return a job in its stored form."""
    request = job.request
    stored = {name: getattr(job, name) for name in _PLAIN_FIELDS}
    stored["request"] = {
        "need": _write_need(request.need),
        "least": request.min_count,
        "spread": request.spread,
        "max_hca": request.max_hca,
    }
    stored["victims"] = job.victims
    if not job.may_preempt:
        stored["may_preempt"] = False
    stored["nodes"] = [_write_grant(grant) for grant in job.grants]
    if dispatch:
        process = str(dispatch.process) if dispatch.process else None
        stored["turn"] = {"process": process, "taken": dispatch.accepted, "aside": dispatch.aside}
        if dispatch.after:
            stored["turn"]["after"] = list(dispatch.after)
        if dispatch.parent:
            stored["turn"]["parent"] = dispatch.parent
    return stored


def read_job(stored: _Json, node_type: NodeType, user: int | None = None) -> Job:
    """Return a stored job, or raise ValueError, KeyError or TypeError. A `user` overrides the stored one."""
    fields = {name: checked(stored.get(name), *types) for name, types in _PLAIN_FIELDS.items()}
    request = _read_request(stored["request"])
    grants = tuple(read_grant(node, request, node_type) for node in stored["nodes"])
    expected_grants = 0 if fields["start"] is None else 1
    if not JOB_ID.fullmatch(fields["id"]) or len(grants) != expected_grants:
        raise ValueError("a job has a bad id, or a start without a place")
    if user is not None:
        fields["user"] = user
    fields["may_preempt"] = checked(stored.get("may_preempt", True), bool)
    victims = tuple(checked(job_id, str) for job_id in stored["victims"])
    return Job(request=request, grants=grants, victims=victims, user_name=_user_name(fields["user"]), **fields)


def read_dispatch(stored: _Json) -> Dispatch:
    """Return the dispatch of a stored job."""
    turn = stored["turn"]
    return Dispatch(
        process=Process.parse(turn["process"]),
        accepted=bool(turn["taken"]),
        aside=checked(turn["aside"], str, NoneType),
        after=tuple(checked(job_id, str) for job_id in turn.get("after", ())),
        parent=checked(turn.get("parent"), str, NoneType),
    )


def read_grant(node: _Json, request: Request, node_type: NodeType) -> Grant:
    """Return what a job holds, from what `Grant.to_dict` wrote."""
    need = request.need
    slots = request.min_count if request.spread else 1
    sessions_by_gpu = node.get("sessions") or repeat(need.sessions)  # stored only where the request does not tell
    tasks_by_gpu = node.get("tasks") or repeat(None)
    shares = tuple(
        _read_share(checked_count(gpu_id, 0, MAX_DEVICE_ID), sessions, tasks, need, node_type)
        for gpu_id, sessions, tasks in zip(node["gpus"][:MAX_GPUS], sessions_by_gpu, tasks_by_gpu)
    )
    nics = tuple(checked(name, str) for name in node["nics"])
    return Grant(0, checked(node["host"], str), need.times(slots), _read_mask(node["cores"]), shares, nics, slots)


def _write_grant(grant: Grant) -> _Json:
    stored = grant.to_dict()
    if grant.need.sessions_vary:  # once the policy has changed, a GPU's sessions no longer tell how many tasks it has
        stored["tasks"] = [share.slots for share in grant.shares]
    return stored


def _read_share(gpu_id: int, sessions: int | None, tasks: int | None, need: Need, node_type: NodeType) -> GpuShare:
    if gpu_id not in node_type.index_of:
        return GpuShare(gpu_id)
    gpu = node_type.gpus[node_type.index_of[gpu_id]]
    tasks_by_sessions = max(checked_count(sessions or 0) // gpu.sessions_for(need), 1)
    return gpu.share_for(need, checked_count(tasks or tasks_by_sessions, 1))._replace(sessions=sessions or None)


def _read_request(data: _Json) -> Request:
    max_hca = None if data["max_hca"] is None else parse_max_hca(data["max_hca"])
    min_count = checked_count(data["least"], 1, MAX_DEVICE_ID)
    return Request(_read_need(data["need"]), min_count, bool(data["spread"]), max_hca=max_hca)


@lru_cache(maxsize=256)  # each transaction writes every job, and most ask for the same
def _write_need(need: Need) -> _Json:
    return {
        "cores": need.cores,
        "gpus": need.gpus,
        "sessions": need.sessions,
        "gpu_memory": need.gpu_memory,
        "resource": need.resource,
        "resources": dict(need.resources),
        "type": need.type,
        "exclusive": need.exclusive,
        "gpu_mask": None if need.gpu_mask == ANY else str(IdSet.from_mask(need.gpu_mask)),
        "core_mask": None if need.core_mask == ANY else str(IdSet.from_mask(need.core_mask)),
        "models": need.models,
        "fraction": need.fraction,
        "memory": need.memory,
        "slots": need.slots,
        "fallback_sessions": need.fallback_sessions,
        "sessions_vary": need.sessions_vary,
        "default_sessions": need.default_sessions,
    }


def _read_need(data: _Json) -> Need:
    resources = sorted((name, checked_count(amount)) for name, amount in data["resources"].items())
    fallback_sessions = data.get("fallback_sessions")  # earlier releases stored neither this nor the two after it
    return Need(
        cores=checked_count(data["cores"]),
        gpus=checked_count(data["gpus"]),
        sessions=checked_count(data["sessions"]),
        gpu_memory=checked_count(data["gpu_memory"]),
        resource=checked(data["resource"], str, NoneType),
        resources=tuple(resources),
        type=checked(data["type"], str, NoneType),
        exclusive=bool(data["exclusive"]),
        gpu_mask=ANY if data["gpu_mask"] is None else _read_mask(data["gpu_mask"]),
        core_mask=ANY if data["core_mask"] is None else _read_mask(data["core_mask"]),
        models=tuple(checked(name, str) for name in data["models"]),
        fraction=checked_count(data["fraction"]),
        memory=checked_count(data["memory"]),
        slots=checked_count(data["slots"], 1),
        fallback_sessions=None if fallback_sessions is None else checked_count(fallback_sessions),
        sessions_vary=bool(data.get("sessions_vary")),
        default_sessions=checked_count(data.get("default_sessions", 0)),
    )


def _read_mask(text: object) -> int:
    return IdSet.coerce(checked(text, str), MAX_DEVICE_ID).mask
