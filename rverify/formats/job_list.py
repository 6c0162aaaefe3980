"""Read a job list for `place`: YAML, JSON or CSV, a Flux jobspec, or the output of sacct.

`read_jobs` tells the format from the content, and `ListedJob` declares the keys of a job.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any
from unicodedata import normalize

from rverify.base.documents import Document, NullWord, parse_document
from rverify.base.entries import read_entries
from rverify.base.errors import InputError
from rverify.base.files import FilePath, read_text, source_name
from rverify.base.keys import AMOUNTS, DURATION, FLAG, MEMORY, NAME, key, list_of, parsed, record, whole
from rverify.base.schema import Schema, keyed_error
from rverify.base.text import quoted, suggestion
from rverify.binding.nics import MaxHca
from rverify.formats.dates import SUBMIT, DateError, Submit, seconds_from_start
from rverify.formats.sacct import Accounting, parse_sacct
from rverify.formats.sacct_replay import replay
from rverify.formats.sacct_table import is_sacct
from rverify.formats.spreadsheet import Table, are_day_numbers, are_parts_of_days, read_table
from rverify.placement.model.gpu_requests import parse_fraction, parse_models
from rverify.placement.model.job import DEFAULT_PRIORITY, Job
from rverify.placement.model.job_options import parse_amounts
from rverify.placement.model.jobspecs import job_from_jobspec, require_memory_units
from rverify.placement.model.policy import MAX_HCA
from rverify.placement.model.request import Request
from rverify.placement.simulate.entry import JobEntry
from rverify.rspec.jobspec import is_jobspec

MAX_JOBS = 1_000_000
_HEAD_LENGTH = 1 << 14  # how much of a file is searched for sacct's header
_KEYS_OF_OTHER_FILES = {"mode", "nodes", "job_types", "queue", "execution"}  # of a policy or an R
_COUNT = whole(1, 1_000_000)
_MODELS = parsed("models", parse_models, "GPU models, MIG profiles or patterns", ("string", "integer", "array"))


@dataclass(frozen=True)
class ListedJob:
    """The keys of one entry in a job list."""

    name: str | None = key(NAME)
    count: int = key(_COUNT.described("Copies"), 1)
    nodes: int | None = key(_COUNT.described("The counts below are per node"))
    tasks: int | None = key(_COUNT.described("In all; cores, gpus and memory are then per task"))
    cores: int = key(whole(0, 65536).described("0 leaves the job unbound"), 1)
    gpus: int = key(whole(0, 65536).described("Distinct devices"), 0)
    sessions: int | None = key(_COUNT.described("Per GPU; leave out for whole GPUs, or the policy's default"))
    gpu_fraction: float | None = key(parsed("fraction", parse_fraction, "Of each GPU's sessions: 0.25 or 25%"))
    gpu_memory: int = key(MEMORY, 0)
    gpu_model: tuple[str, ...] = key(_MODELS, ())
    memory: int = key(MEMORY.described("Host memory, such as 64G"), 0)
    resource: str | None = key(NAME)
    resources: Mapping[str, int] | None = key(AMOUNTS._replace(parse=parse_amounts))
    exclusive: bool = key(FLAG, False)
    max_hca_per_gpu: MaxHca | None = key(MAX_HCA)
    type: str | None = key(NAME)
    priority: int = key(whole(-1_000_000_000, 2**32 - 1).described("Higher goes first"), DEFAULT_PRIORITY)
    submit: Submit = key(SUBMIT, 0)
    duration: float | None = key(DURATION)
    after: tuple[str, ...] = key(list_of(NAME), ())
    affinity: str | None = key(NAME)
    affinity_required: bool = key(FLAG, False)
    user: str | None = key(NAME.described("For limits, the order fair, and job types that only some may use"))
    preemptible_after: float | None = key(DURATION)
    gpu_exclusive: bool = key(FLAG.described("Take whole GPUs, whatever share the policy gives by default"), False)


@dataclass(frozen=True)
class _JobList:
    jobs: tuple[ListedJob, ...] = key(list_of(record(ListedJob)).described("A file may also be this list alone"), ())


SCHEMA = Schema.of("job list", record(_JobList), required=["jobs"])


class _BareList(Document):
    """A file that holds only a list of jobs, or only one job, presented as `{jobs: [...]}`."""

    def __init__(self, document: Document, jobs: list[Any]) -> None:
        super().__init__({"jobs": jobs}, document.source)
        self._file = document

    def line_of(self, key_path: Sequence[str | int]) -> int | None:
        """Return a value's line, after dropping the steps of the path that the file does not have."""
        if isinstance(self._file.data, list):
            return self._file.line_of(key_path[1:])  # without "jobs"
        return self._file.line_of(key_path[2:])  # without "jobs" and the index


def load_jobs(path: FilePath) -> list[JobEntry]:
    """Read a job list, a jobspec or the output of `sacct -P`, from standard input for `-`."""
    jobs = read_jobs(path)
    return replay(jobs).jobs if isinstance(jobs, Accounting) else jobs


def read_jobs(path: FilePath) -> list[JobEntry] | Accounting:
    """Read a job list in any format. The output of sacct is returned as an `Accounting`, not yet as jobs.

    The caller passes that to `replay` once it knows the cluster, which tells what Slurm's CPUs and GPU types mean.
    """
    text = read_text(path)
    source = source_name(path)
    if is_sacct(text[:_HEAD_LENGTH]):
        accounting = parse_sacct(text, source)
        if len(accounting.jobs) > MAX_JOBS:
            raise InputError(f"has more than the limit of {MAX_JOBS:,} jobs", source)
        return accounting
    try:
        document = parse_document(text, source, as_typed=True)
    except InputError as error:
        return _read_document(_read_csv(text, source, error))
    if isinstance(document.data, str):  # YAML takes most CSV for one long text
        cause = "is not a job list: neither a list in YAML or JSON, nor CSV with a header such as name,gpus,duration"
        document = _read_csv(text, source, document.error(cause))
    elif _holds_jobspecs(document.data):
        # Jobspecs have no schema here to convert text to numbers, so they are parsed again with the file's own types.
        document = parse_document(text, source)
    return _read_document(document)


def parse_jobs(data: Any, source: str = "the job list") -> list[JobEntry]:
    """Validate a job list that is given as Python data, and return its jobs. `source` names it in errors."""
    return _read_document(Document(data, source))


def _read_csv(text: str, source: str, not_csv_error: InputError) -> Document:
    """Read the text as a CSV job list, or raise `not_csv_error` if it has no header that names a job's keys."""
    table = read_table(text, source, record(ListedJob).schema["properties"])
    if table is None:
        raise not_csv_error
    if not table.data:
        raise table.error("has a header, and no jobs under it")
    # A spreadsheet keeps dates and times as numbers of days, and saves them so if the cells lose their format.
    cause = "which are a spreadsheet's day numbers; format them as dates, or add the unit s"
    _refuse_column(table, "submit", are_day_numbers, cause)
    cause = "which are a spreadsheet's days; format them as [h]:mm:ss, or add the unit d or s"
    _refuse_column(table, "duration", are_parts_of_days, cause)
    return table


def _refuse_column(table: Table, column: str, is_damaged: Callable[[Collection[str]], bool], cause: str) -> None:
    """Raise InputError if `is_damaged` holds for the cells of a column, taken together."""
    cells = {index: row[column] for index, row in enumerate(table.data) if column in row}
    if cells and is_damaged(cells.values()):
        first = min(cells)
        raise table.error(f"{column} holds {quoted(cells[first])} and the like, {cause}", [first])


def _holds_jobspecs(data: Any) -> bool:
    items = data if isinstance(data, list) else [data]
    return bool(items) and all(map(is_jobspec, items))


def _read_document(document: Document) -> list[JobEntry]:
    """Return the jobs of a parsed file: jobspecs, `{jobs: [...]}`, a bare list of jobs, or a single job."""
    data = document.data
    items = data if isinstance(data, list) else [data]
    if _holds_jobspecs(data):
        return _read_jobspecs(document, items)
    has_top_level_keys = isinstance(data, dict) and any(str(name).lower() in ("jobs", "version") for name in data)
    if not has_top_level_keys:
        document = _BareList(document, items)
    elif _KEYS_OF_OTHER_FILES & set(data):
        raise document.error("this is a policy or an R, where a job list was expected; are the arguments swapped?")

    jobs = _listed_jobs(document)
    if sum(job.count for job in jobs) > MAX_JOBS:
        raise document.error(f"has more than the limit of {MAX_JOBS:,} jobs")
    try:
        submit_times = seconds_from_start([job.submit for job in jobs])
    except DateError as error:
        raise keyed_error(document, error.message, ("jobs", error.index, "submit")) from None
    entries = []
    for index, job in enumerate(jobs):
        try:
            entries.append(_to_entry(job, index, submit_times[index]))
        except InputError as error:
            raise keyed_error(document, error.message, ("jobs", index)) from None
    _match_accents(entries)
    _check_after_null(entries, document)
    _check_dependencies(entries, document)
    return entries


def _read_jobspecs(document: Document, jobspecs: Sequence[Any]) -> list[JobEntry]:
    try:
        for jobspec in jobspecs:
            require_memory_units(jobspec)
        return [JobEntry(job_from_jobspec("", jobspec)) for jobspec in jobspecs]
    except InputError as error:
        raise document.error(error.message) from None


def _listed_jobs(document: Document) -> Sequence[ListedJob]:
    """Validate a document of the form `{jobs: ...}`, and return its entries."""
    items = document.data.get("jobs")
    if not isinstance(items, list):  # the full schema accepts a single job, or says what is wrong
        jobs: Sequence[ListedJob] = record(_JobList).parse(SCHEMA.read(document)).jobs
        return jobs
    if len(items) > MAX_JOBS:
        raise document.error(f"has more than the limit of {MAX_JOBS:,} jobs")
    # The schema checks only the top-level keys, since `read_entries` checks a long list far faster.
    SCHEMA.read(document.with_data({**document.data, "jobs": []}))
    return list(read_entries(document, "jobs", items, ListedJob))


def _to_entry(job: ListedJob, index: int, submitted: float) -> JobEntry:
    """Convert a listed job to the simulator's record. A job with no name is named by its position: job1, job2."""
    request = Request.of(
        nodes=job.nodes,
        cores=job.cores,
        gpus=job.gpus,
        sessions=job.sessions,
        gpu_memory=job.gpu_memory,
        resource=job.resource,
        resources=job.resources,
        type=job.type,
        exclusive=job.exclusive,
        max_hca_per_gpu=job.max_hca_per_gpu,
        tasks=job.tasks,
        gpu_model=job.gpu_model,
        gpu_fraction=job.gpu_fraction,
        memory=job.memory,
        gpu_exclusive=job.gpu_exclusive,
    )
    name = job.name or f"job{index + 1}"
    template = Job("", request, name, job.priority, job.duration, job.affinity, job.affinity_required, submitted)
    if job.user or job.preemptible_after is not None:
        template = template._replace(user_name=job.user, preemptible_after=job.preemptible_after)
    return JobEntry(template, job.count, tuple(dict.fromkeys(job.after)))


def _match_accents(entries: list[JobEntry]) -> None:
    """Let `after` find a job whose name differs only in how its accents are encoded, as in a file name from macOS."""
    names = {entry.job.name for entry in entries}
    name_by_nfc = {normalize("NFC", name): name for name in names if not name.isascii()}
    if not name_by_nfc:
        return
    for index, entry in enumerate(entries):
        after = [name if name in names else name_by_nfc.get(normalize("NFC", name), name) for name in entry.after]
        entries[index] = entry._replace(after=tuple(dict.fromkeys(after)))


def _check_after_null(entries: Sequence[JobEntry], document: Document) -> None:
    """Refuse `after: null` in a list that has a job named null, since YAML's null would silently mean no job."""
    items = document.data.get("jobs")
    if not isinstance(items, list) or not any(entry.job.name == "null" for entry in entries):
        return
    for index, item in enumerate(items):
        after = item.get("after") if isinstance(item, dict) else None
        if isinstance(after, NullWord) and after == "null":
            cause = "null could mean no job, or the job named null; put it in quotes, or delete the key"
            raise keyed_error(document, cause, ("jobs", index, "after"))


def _check_dependencies(entries: Sequence[JobEntry], document: Document) -> None:
    """Refuse an `after` that names no job, and jobs that wait for one another in a cycle."""
    if not any(entry.after for entry in entries):
        return
    index_by_name = {entry.job.name: index for index, entry in enumerate(entries)}
    graph: TopologicalSorter[str] = TopologicalSorter()
    for index, entry in enumerate(entries):
        for name in entry.after:
            if name not in index_by_name:
                cause = f"no job is named {quoted(name)}{suggestion(name, list(index_by_name)[:1000])}"
                raise keyed_error(document, cause, ("jobs", index, "after"))
        graph.add(entry.job.name, *entry.after)
    try:
        graph.prepare()
    except CycleError as error:
        cycle = error.args[1]
        cause = f"the jobs wait for one another in a cycle: {' -> '.join(cycle[:10])}"
        raise keyed_error(document, cause, ("jobs", index_by_name[cycle[0]], "after")) from None
