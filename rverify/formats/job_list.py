"""Read a job list, or a Flux jobspec, from YAML or JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from rverify.base.documents import Document, load_document
from rverify.base.errors import InputError
from rverify.base.files import FilePath
from rverify.base.schema import keyed_error
from rverify.base.text import quoted, suggestion
from rverify.base.units import parse_duration, parse_size
from rverify.binding.nics import parse_max_hca
from rverify.formats.policy_file import schema
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Request
from rverify.placement.schedule.queue import DEFAULT_PRIORITY, Job
from rverify.placement.simulate.simulator import JobEntry
from rverify.rspec.jobspec import is_jobspec

MAX_JOBS = 1_000_000
_AS_THEY_ARE = ("nodes", "cores", "gpus", "sessions", "resource", "type", "exclusive")


class _BareList(Document):
    """A list of jobs, seen as `{jobs: [...]}`."""

    def __init__(self, document: Document, jobs: list[Any]) -> None:
        super().__init__({"jobs": jobs}, document.source)
        self._file = document

    def line_of(self, key_path: Sequence[str | int]) -> int | None:
        return self._file.line_of(key_path[1 if isinstance(self._file.data, list) else 2 :])


def load_jobs(path: FilePath) -> list[JobEntry]:
    """Read a job list or a jobspec, from standard input for `-`."""
    return _read(load_document(path))


def parse_jobs(data: Any, source: str = "the job list") -> list[JobEntry]:
    """Validate a job list that is already a list."""
    return _read(Document(data, source))


def _read(document: Document) -> list[JobEntry]:
    data = document.data
    listed = data if isinstance(data, list) else [data]
    if listed and all(map(is_jobspec, listed)):
        try:
            return [JobEntry(job_from_jobspec("", jobspec)) for jobspec in listed]
        except InputError as error:
            raise document.error(error.message) from None
    if not isinstance(data, dict) or not {"jobs", "version"} & {str(key).lower() for key in data}:
        document = _BareList(document, listed)
    elif {"mode", "nodes", "job_types", "queue", "execution"} & set(data):
        raise document.error("this is a policy or an R, where a job list was expected; are the arguments swapped?")
    jobs = schema("jobs").read(document)["jobs"]
    if sum(job.get("count", 1) for job in jobs) > MAX_JOBS:
        raise document.error(f"has more than the limit of {MAX_JOBS:,} jobs")
    entries = []
    for at, job in enumerate(jobs):
        try:
            entries.append(_entry(job, at))
        except InputError as error:
            raise keyed_error(document, error.message, ("jobs", at)) from None
    _check_dependencies(entries, document)
    return entries


def _entry(job: Mapping[str, Any], at: int) -> JobEntry:
    request = Request.of(
        **{key: job[key] for key in _AS_THEY_ARE if key in job},
        gpu_memory=parse_size(job.get("gpu_memory", 0)),
        resources={name: parse_size(amount) for name, amount in job.get("resources", {}).items()},
        max_hca_per_gpu=parse_max_hca(job["max_hca_per_gpu"]) if "max_hca_per_gpu" in job else None,
    )
    template = Job(
        "",
        request,
        job.get("name", f"job{at + 1}"),
        job.get("priority", DEFAULT_PRIORITY),
        parse_duration(job["duration"]) if "duration" in job else None,
        job.get("affinity"),
        job.get("affinity_required", False),
        parse_duration(job.get("submit", 0)),
    )
    return JobEntry(template, job.get("count", 1), tuple(dict.fromkeys(job.get("after", ()))))


def _check_dependencies(entries: Sequence[JobEntry], document: Document) -> None:
    names = {entry.job.name: at for at, entry in enumerate(entries)}
    graph: TopologicalSorter[str] = TopologicalSorter()
    for at, entry in enumerate(entries):
        for name in entry.after:
            if name not in names:
                cause = f"no job is named {quoted(name)}{suggestion(name, list(names)[:1000])}"
                raise keyed_error(document, cause, ("jobs", at, "after"))
        graph.add(entry.job.name, *entry.after)
    try:
        graph.prepare()
    except CycleError as error:
        cycle = error.args[1]
        cause = f"the jobs wait for one another in a cycle: {' -> '.join(cycle[:10])}"
        raise keyed_error(document, cause, ("jobs", names[cycle[0]], "after")) from None
