"""Jobs as a ledger stores them."""

from __future__ import annotations

from typing import Any

from rverify.placement.allocate.kinds import Kind
from rverify.placement.model.job import Job
from rverify.placement.model.request import ANY, Grant, Need, Request
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare

_Json = dict[str, Any]
_JOB_FIELDS = ("id", "name", "priority", "duration", "submitted", "user", "sequence", "start", "end")
_MASKS = ("gpu_mask", "core_mask")


def write_job(job: Job) -> _Json:
    need = job.request.need
    masks = {key: None if getattr(need, key) == ANY else str(IdSet.from_mask(getattr(need, key))) for key in _MASKS}
    request = {**job.request._asdict(), "need": {**need._asdict(), "resources": dict(need.resources), **masks}}
    nodes = [grant.to_dict() for grant in job.grants]
    return {**{key: getattr(job, key) for key in _JOB_FIELDS}, "request": request, "nodes": nodes}


def read_job(stored: _Json, kind: Kind) -> Job:
    data = stored["request"]["need"]
    masks = {key: ANY if data[key] is None else IdSet.parse(data[key]).mask for key in _MASKS}
    need = Need(**{**data, "resources": tuple(sorted(data["resources"].items())), **masks})
    grants = tuple(_read_grant(node, need, kind) for node in stored["nodes"])
    return Job(
        request=Request(**{**stored["request"], "need": need}),
        grants=grants,
        **{key: stored[key] for key in _JOB_FIELDS},
    )


def _read_grant(node: _Json, need: Need, kind: Kind) -> Grant:
    shares = tuple(
        kind.gpus[kind.index_of[id_]].share_for(need) if id_ in kind.index_of else GpuShare(id_) for id_ in node["gpus"]
    )
    return Grant(node["rank"], node["host"], need, IdSet.parse(node["cores"]).mask, shares, tuple(node["nics"]))
