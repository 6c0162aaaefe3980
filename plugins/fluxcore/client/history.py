"""Read the jobs that a Flux instance has run, from its own job list and each job's R. This runs in Flux's Python.

The requests carry the caller's rights, so Flux decides whose jobs are shown. No scheduler is involved.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flux.job import JobID

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError
from rverify.base.records import from_json
from rverify.base.text import plural
from rverify.formats.history import job_list_keys
from rverify.placement.model.job import Job
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Request
from rverify.placement.model.users import WHOLE_GPU, total_gpu_parts
from rverify.placement.report.history import HeldGpu, History, MeanUse, PastJob, Window
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.job_shares import gpu_shares, job_share_of
from rverify.plugins.fluxcore.rpc import LOOKUP_JSON_DECODE, look_up_job
from rverify.rspec.resource_set import ResourceSet
from rverify.rspec.scheduling import GpuRecord

_ATTRIBUTES = ["userid", "name", "priority", "t_submit", "t_run", "t_cleanup", "exception_type", "exception_severity"]
_BATCH_SIZE = 256  # lookups in flight at once

_ListEntry = Mapping[str, Any]  # one job in the response of job-list: its "id", and those of _ATTRIBUTES that it has


def read_history(handle: Any, window: Window, with_requests: bool) -> History:
    """Return the jobs that ran during `window`, oldest first. `with_requests` adds what each asked for."""
    now = time.time()
    request = {"max_entries": 0, "attrs": _ATTRIBUTES, "since": float(max(window.since or 0, 0)), "constraint": {}}
    entries = []
    for entry in handle.rpc("job-list.list", request).get()["jobs"]:
        if entry.get("t_run") and window.overlaps(entry["t_run"], entry.get("t_cleanup")):
            entries.append(entry)
    entries.sort(key=lambda entry: entry["id"])

    reader = _JobReader(handle, ["R", "jobspec"] if with_requests else ["R"])
    jobs: list[PastJob] = []
    for start in range(0, len(entries), _BATCH_SIZE):
        jobs += reader.read(entries[start : start + _BATCH_SIZE])
    return History(jobs, now, list(reader.caveats(jobs)))


class _JobReader:
    """Looks up `keys` in the KVS directories of jobs, and counts the jobs that it cannot read."""

    def __init__(self, handle: Any, keys: Sequence[str]) -> None:
        self._handle = handle
        self._keys = keys
        self._forbidden_count = 0
        self._unreadable_count = 0

    def read(self, batch: Sequence[_ListEntry]) -> Iterator[PastJob]:
        """Yield the jobs of a batch that can be read. Each round of lookups is sent whole before any is awaited."""
        lookups = [self._look_up(entry["id"], self._keys) for entry in batch]
        jobs = []
        usage_lookups = {}
        for entry, lookup in zip(batch, lookups):
            try:
                job = _past_job(entry, lookup.get())
            except PermissionError:
                self._forbidden_count += 1
            except (FileNotFoundError, InputError):
                self._unreadable_count += 1
            else:
                if job.gpus and job.end:
                    usage_lookups[job.id] = self._look_up(entry["id"], [kvs.MEASURED])
                jobs.append(job)
        for job in jobs:
            yield _with_measured_use(job, usage_lookups[job.id]) if job.id in usage_lookups else job

    def caveats(self, jobs: Sequence[PastJob]) -> Iterator[str]:
        """Yield a line for each way in which the history of these jobs is incomplete."""
        if self._forbidden_count:
            yield f"left out: {plural(self._forbidden_count, 'job')} of other users, whose R Flux does not let you read"
        if self._unreadable_count:
            yield f"left out: {plural(self._unreadable_count, 'job')} whose R is gone or cannot be read"
        ids_only = [job for job in jobs if any(gpu.pci is None and gpu.uuid is None for gpu in job.gpus)]
        if ids_only:
            yield f"the R of {plural(len(ids_only), 'job')} names GPUs only by their ids, and says nothing of locality"

    def _look_up(self, job_id: int, keys: Sequence[str]) -> Any:
        return look_up_job(self._handle, job_id, keys, LOOKUP_JSON_DECODE)


def _past_job(entry: _ListEntry, job_data: Mapping[str, Any]) -> PastJob:
    """Combine a job's entry in the job list with its R, and with its jobspec if `job_data` has that."""
    r = ResourceSet.from_dict(job_data["R"])
    job_share = job_share_of(r)
    gpus = []
    for rank, node in zip(r.ranks, job_share.nodes):
        for share in gpu_shares(node, r.holding(rank).gpus):
            fraction = total_gpu_parts([share]) / WHOLE_GPU
            held = HeldGpu(fraction, node.host, share.id, *node.records.get(share.id, GpuRecord()))
            gpus.append(held._replace(booked_memory=share.memory))
    was_preempted = entry.get("exception_type") == "preempt" and entry.get("exception_severity") == 0  # 0 is fatal
    return PastJob(
        JobID(entry["id"]).f58plain,
        name_of_uid(entry["userid"]),
        job_share.type,
        entry["t_submit"],
        entry["t_run"],
        entry.get("t_cleanup"),
        gpus,
        was_preempted,
        _request_keys(entry, job_data["jobspec"], r) if "jobspec" in job_data else {},
    )


def _request_keys(entry: _ListEntry, jobspec: Any, r: ResourceSet) -> dict[str, Any]:
    """Return what the job asked for, as the keys of an entry in a job list of `rverify place`."""
    try:
        job = job_from_jobspec("", jobspec, flatten_levels=True)
    except InputError:  # another scheduler accepted what ours would not, so go by what the job got
        cores, gpus = r.holding(r.ranks.first)
        job = Job("", Request.of(nodes=len(r.ranks), cores=len(cores), gpus=len(gpus)), entry.get("name", "job"))
    return job_list_keys(job._replace(priority=entry.get("priority", job.priority)))


def _with_measured_use(job: PastJob, lookup: Any) -> PastJob:
    """Add to a job's GPUs the mean use and the peak that sched/usage_recorder.py stored, if it stored any."""
    try:
        record = json.loads(lookup.get()[kvs.MEASURED])
    except FileNotFoundError:
        return job
    stored_by_gpu = {(stored["host"], stored["id"]): stored for stored in record["gpus"]}
    gpus = []
    for gpu in job.gpus:
        if stored := stored_by_gpu.get((gpu.host, gpu.id)):
            gpu = gpu._replace(measured=from_json(MeanUse, stored), peak_memory=stored.get("peak_memory"))
        gpus.append(gpu)
    return job._replace(gpus=gpus)
