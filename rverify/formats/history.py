"""Record the engine's jobs as history, and write a history as a job list for `place` to replay."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from rverify.base.units import memory_to_write
from rverify.placement.model.gpu_requests import ALL_OF_A_GPU
from rverify.placement.model.job import DEFAULT_PRIORITY, Job
from rverify.placement.model.job_use import NodeUse
from rverify.placement.model.users import WHOLE_GPU, total_gpu_parts
from rverify.placement.report.history import HeldGpu, History, MeanUse, PastJob
from rverify.placement.report.locality import locality_of
from rverify.placement.schedule.view import EngineView

# Counted resources that may be sizes of memory. Only the policy would tell, and a history does not have it.
_MAY_BE_MEMORY = re.compile("mem|vram", re.IGNORECASE)


def past_job(
    engine: EngineView,
    job: Job,
    end: float | None,
    *,
    preempted: bool = False,
    measured: Mapping[int, MeanUse] | None = None,
    use: NodeUse | None = None,
) -> PastJob:
    """Return the history record of a started single-node job.

    `measured` has the mean use of its GPUs, by GPU id, and `use` has its own peaks.
    """
    (grant,) = job.grants
    node = engine.node_table.nodes[grant.rank]
    locality = locality_of(engine, grant)
    measured = measured or {}
    peaks = use.peaks if use else {}
    gpus = []
    for share in grant.shares:
        fraction = total_gpu_parts([share]) / WHOLE_GPU
        held = HeldGpu(fraction, grant.host, share.id, measured=measured.get(share.id))
        held = held._replace(booked_memory=share.memory, peak_memory=peaks.get(share.id))
        if share.id in node.topology.gpu_ids:  # the GPU may have vanished while the job ran
            gpu = node.topology.gpu(share.id)
            held = held._replace(**node.card(gpu)._asdict(), model=gpu.model, local=locality.get(share.id))
        gpus.append(held)
    job_type = job.request.need.type
    user = str(job.owner)
    return PastJob(job.id, user, job_type, job.submitted, job.start or 0, end, gpus, preempted, job_list_keys(job))


def job_list_keys(job: Job) -> dict[str, Any]:
    """Return a job's request as the keys of a job list, leaving out those at their defaults."""
    request = job.request
    need = request.need.resized(1)  # for one task
    optional_keys = {
        "name": job.name[:255].strip(),
        "nodes": None if request.spread or request.tasks == 1 else request.min_count,
        "tasks": request.tasks if request.spread or request.tasks > request.min_count else None,
        "gpus": need.gpus,
        "sessions": None if need.fraction or need.sessions_vary else need.sessions,
        "gpu_exclusive": need.gpus and not (need.sessions or need.exclusive) and need.fallback_sessions is None,
        "gpu_fraction": need.fraction / ALL_OF_A_GPU,
        "gpu_model": list(need.models),
        "memory": need.memory,
        "gpu_memory": need.gpu_memory,
        "resource": need.resource,
        "resources": dict(need.resources),
        "exclusive": need.exclusive,
        "max_hca_per_gpu": request.max_hca,
        "type": need.type,
        "affinity": job.affinity,
        "affinity_required": job.affinity_required,
    }
    keys: dict[str, Any] = {key: value for key, value in optional_keys.items() if value}
    # For the keys below, 0 is not the default.
    keys["cores"] = need.cores
    if job.priority != DEFAULT_PRIORITY:
        keys["priority"] = job.priority
    if job.preemptible_after is not None:
        keys["preemptible_after"] = job.preemptible_after
    return keys


def _with_units(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Add the unit B to small sizes of memory. An old history may hold them, and a job list refuses them bare."""
    keys = dict(asked)
    for name in ("memory", "gpu_memory"):
        if name in keys:
            keys[name] = memory_to_write(keys[name])
    if "resources" in keys:
        keys["resources"] = {
            name: memory_to_write(amount) if _MAY_BE_MEMORY.search(name) else amount
            for name, amount in keys["resources"].items()
        }
    return keys


def job_list_text(history: History) -> str:
    """Write a history as a JSON job list, with one job on each line.

    The first submission is time 0, and each job's `duration` is the time that it ran.
    """
    jobs = sorted((job for job in history.jobs if job.asked), key=_submit_time)
    lines = []
    for job in jobs:
        entry = _with_units(job.asked)
        if job.user:
            entry["user"] = job.user
        end = history.time if job.end is None else job.end
        entry["submit"] = round(_submit_time(job) - _submit_time(jobs[0]), 3)
        entry["duration"] = round(max(end - job.start, 0), 3)
        lines.append(json.dumps(entry))
    return '{"version": 1, "jobs": [\n' + ",\n".join(lines) + "\n]}"


def _submit_time(job: PastJob) -> float:
    return job.start if job.submitted is None else job.submitted
