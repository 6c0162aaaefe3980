"""The jobs that a Flux instance has run, from its own job list and each job's R. This runs in Flux's Python.

It asks with the caller's rights, so Flux decides whose jobs are shown. No scheduler is involved.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flux.job import JobID

from rverify.base.accounts import name_of
from rverify.base.errors import InputError
from rverify.base.records import from_json
from rverify.base.text import plural
from rverify.formats.history import listed_keys
from rverify.placement.model.job import Job
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Request
from rverify.placement.model.users import WHOLE_GPU, parts_of
from rverify.placement.report.history import HeldGpu, History, MeanUse, PastJob, Window
from rverify.plugins.fluxcore import stored
from rverify.rspec.resource_set import ResourceSet
from rverify.rspec.scheduling import GpuRecord, GpuShare, JobShare, NodeShare, read_share

_ATTRIBUTES = ["userid", "name", "priority", "t_submit", "t_run", "t_cleanup", "exception_type", "exception_severity"]
_IN_FLIGHT = 256
_DECODED = 1
_Listed = Mapping[str, Any]


def read_history(handle: Any, window: Window, with_requests: bool) -> History:
    now = time.time()
    request = {"max_entries": 0, "attrs": _ATTRIBUTES, "since": float(max(window.since or 0, 0)), "constraint": {}}
    every = handle.rpc("job-list.list", request).get()["jobs"]
    ran = [job for job in every if job.get("t_run") and window.holds(job["t_run"], job.get("t_cleanup"))]
    ran.sort(key=lambda job: job["id"])
    reader = _Reader(handle, ["R", "jobspec"] if with_requests else ["R"])
    jobs = [job for at in range(0, len(ran), _IN_FLIGHT) for job in reader.read(ran[at : at + _IN_FLIGHT])]
    return History(jobs, now, list(reader.notes(jobs)))


class _Reader:
    def __init__(self, handle: Any, keys: Sequence[str]) -> None:
        self._handle, self._keys = handle, keys
        self._forbidden = self._unreadable = 0

    def read(self, batch: Sequence[_Listed]) -> Iterator[PastJob]:
        jobs = []
        for listed, lookup in [(listed, self._look_up(listed["id"], self._keys)) for listed in batch]:
            try:
                job = _past_job(listed, lookup.get())
            except PermissionError:
                self._forbidden += 1
            except (FileNotFoundError, InputError):
                self._unreadable += 1
            else:
                jobs.append((job, self._look_up(listed["id"], [stored.MEASURED]) if job.gpus and job.end else None))
        for job, lookup in jobs:
            try:
                yield _with_measured(job, lookup.get()[stored.MEASURED]) if lookup is not None else job
            except FileNotFoundError:
                yield job

    def notes(self, jobs: Sequence[PastJob]) -> Iterator[str]:
        if self._forbidden:
            yield f"left out: {plural(self._forbidden, 'job')} of other users, whose R Flux does not let you read"
        if self._unreadable:
            yield f"left out: {plural(self._unreadable, 'job')} whose R is gone or cannot be read"
        if unnamed := sum(any(gpu.pci is None and gpu.uuid is None for gpu in job.gpus) for job in jobs):
            yield f"the R of {plural(unnamed, 'job')} names GPUs only by their ids, and says nothing of locality"

    def _look_up(self, job_id: int, keys: Sequence[str]) -> Any:
        return self._handle.rpc("job-info.lookup", {"id": job_id, "keys": keys, "flags": _DECODED})


def _past_job(listed: _Listed, found: Mapping[str, Any]) -> PastJob:
    r = ResourceSet.from_dict(found["R"])
    share = read_share(r.scheduling, r.hosts) or JobShare(tuple(map(NodeShare, r.hosts)))
    gpus = []
    for rank, node in zip(r.ranks, share.nodes):
        whole = r.holding(rank).gpus
        # A job without a record of its own has its instance's, which is about the enclosing job.
        recorded = {gpu.id: gpu for gpu in node.gpus if gpu.sessions or gpu.id in whole}
        for id_, gpu in sorted({**{id_: GpuShare(id_) for id_ in whole}, **recorded}.items()):
            gpus.append(HeldGpu(parts_of([gpu]) / WHOLE_GPU, node.host, id_, *node.records.get(id_, GpuRecord())))
    return PastJob(
        JobID(listed["id"]).f58plain,
        name_of(listed["userid"]),
        share.type,
        listed["t_submit"],
        listed["t_run"],
        listed.get("t_cleanup"),
        gpus,
        listed.get("exception_type") == "preempt" and listed.get("exception_severity") == 0,
        _asked(listed, found["jobspec"], r) if "jobspec" in found else {},
    )


def _asked(listed: _Listed, jobspec: Any, r: ResourceSet) -> dict[str, Any]:
    try:
        job = job_from_jobspec("", jobspec, flatten_levels=True)
    except InputError:  # another scheduler may have accepted what this one would not
        cores, gpus = r.holding(r.ranks.first)
        job = Job("", Request.of(nodes=len(r.ranks), cores=len(cores), gpus=len(gpus)), listed.get("name", "job"))
    return listed_keys(job._replace(priority=listed.get("priority", job.priority)))


def _with_measured(job: PastJob, text: str) -> PastJob:
    uses = {(each["host"], each["id"]): from_json(MeanUse, each) for each in json.loads(text)["gpus"]}
    return job._replace(gpus=[gpu._replace(measured=uses.get((gpu.host, gpu.id))) for gpu in job.gpus])
