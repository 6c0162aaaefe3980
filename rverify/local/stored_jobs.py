"""Jobs as a ledger stores them."""

from __future__ import annotations

from itertools import repeat
from typing import Any

from rverify.placement.allocate.kinds import Kind
from rverify.placement.model.job import Job
from rverify.placement.model.request import ANY, Grant, Need, Request
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare

_Json = dict[str, Any]
_JOB_FIELDS = ("id", "name", "priority", "duration", "submitted", "user", "sequence", "start", "end")
_MASKS = ("gpu_mask", "core_mask")
_BESIDE_THE_NEED = ("models", "fraction", "memory", "slots")  # the first release takes no other keys inside it


def write_job(job: Job) -> _Json:
    need = job.request.need
    masks = {key: None if getattr(need, key) == ANY else str(IdSet.from_mask(getattr(need, key))) for key in _MASKS}
    fields = {**need._asdict(), "resources": dict(need.resources), **masks}
    beside = {key: fields.pop(key) for key in _BESIDE_THE_NEED}
    request = {**job.request._asdict(), "need": fields}
    del request["short_nodes"]  # there is only one node
    nodes = [grant.to_dict() for grant in job.grants]
    return {**{key: getattr(job, key) for key in _JOB_FIELDS}, "request": request, "also_needs": beside, "nodes": nodes}


def read_job(stored: _Json, kind: Kind) -> Job:
    data = stored["request"]["need"]
    masks = {key: ANY if data[key] is None else IdSet.parse(data[key]).mask for key in _MASKS}
    need = Need(**{**data, "resources": tuple(sorted(data["resources"].items())), **masks})
    beside = stored.get("also_needs", {})
    need = need._replace(**{**beside, "models": tuple(beside.get("models", ()))})
    slots = stored["request"]["least"] if stored["request"]["spread"] else 1
    grants = tuple(_read_grant(node, need, slots, kind) for node in stored["nodes"])
    return Job(
        request=Request(**{**stored["request"], "need": need}),
        grants=grants,
        **{key: stored[key] for key in _JOB_FIELDS},
    )


def _read_grant(node: _Json, need: Need, slots: int, kind: Kind) -> Grant:
    shares = []
    for id_, sessions in zip(node["gpus"], node.get("sessions") or repeat(need.sessions)):
        each = kind.gpus[kind.index_of[id_]] if id_ in kind.index_of else None
        seats = max(sessions // each.sessions_for(need), 1) if each else 1
        shares.append(each.share_for(need, seats)._replace(sessions=sessions or None) if each else GpuShare(id_))
    cores = IdSet.parse(node["cores"]).mask
    return Grant(node["rank"], node["host"], need.times(slots), cores, tuple(shares), tuple(node["nics"]), slots)
