"""Read the jobs in the output of `sacct -P`, for `place` and `usage` alike.

    for job in parse_sacct(text, "jobs.txt").jobs:
        print(job.id, job.user, job.held.gpus * job.elapsed)

Each array task, each component of a heterogeneous job and each run of a requeued job is a job here. `sacct_table`
splits the text into rows, and `sacct_values` reads their cells.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from rverify.base.errors import InputError
from rverify.base.text import plural, quoted
from rverify.formats.sacct_table import COMMAND, Header, Row, read_header, read_rows
from rverify.formats.sacct_values import (
    NO_PEAKS,
    NO_VALUE,
    GpuPeaks,
    Tres,
    parse_count,
    parse_elapsed,
    parse_gpu_peaks,
    parse_time,
    parse_tres,
    without_exponent,
)

UNFINISHED_STATES = ("RUNNING", "SUSPENDED")
NO_GPUS_RECORDED = "no job holds a GPU. Slurm records them only with AccountingStorageTRES=gres/gpu"
USAGE_COLUMNS = ("tresusageintot", "tresusageinave", "tresusageinmax")
_STATES_BEFORE_ANOTHER_RUN = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING", "")  # the last is without State
_JOB_ID = re.compile(r"[0-9]{1,10}(?:[_+][0-9]{1,10}|_\[.*)?")  # 123, 123_4, 123+1, 123_[5-9]
_MAX_RUNS_COMPARED = 100
_MAX_IDS_NAMED = 10
_Value = TypeVar("_Value")


class SacctStep(NamedTuple):
    """A step of a job. A figure is None if the file lacks its column."""

    name: str  # batch, extern, interactive or a number
    start: float | None
    elapsed: float | None
    tasks: int  # 0 if that is not known
    held: Tres | None
    total: GpuPeaks  # TRESUsageInTot
    per_task: GpuPeaks  # TRESUsageInAve, or else TRESUsageInMax
    is_sampled: bool  # it has usage of some kind, which it lacks until it has ended


class SacctJob(NamedTuple):
    """One run of a job."""

    id: str  # 123, 123_4 or 123+1
    user: str | None
    account: str | None
    partition: str | None
    state: str
    submitted: float | None  # when it was first free to start, in seconds since the epoch
    start: float | None
    elapsed: float
    held: Tres  # AllocTRES
    asked: Tres | None  # ReqTRES; None without that column
    hosts: str  # a Slurm hostlist; empty without the column NodeList
    tasks: int  # of its widest step; 0 if that is not known
    line: int  # in the file, for errors
    steps: Sequence[SacctStep] = ()

    @property
    def arrival(self) -> float | None:
        """The earliest time that is known of the job."""
        return self.submitted or self.start

    @property
    def has_gpus(self) -> bool:
        """True if it held GPUs, shards or MPS shares."""
        return bool(self.held.gpus or self.held.shards or self.held.mps)


class Accounting(NamedTuple):
    """The jobs in one file of sacct's output."""

    source: str  # the file's name, for errors
    jobs: list[SacctJob]
    never_started: int  # how many jobs were left out for that reason
    columns: Sequence[str]  # the headings in lower case
    warnings: list[str]  # of what else the jobs lack


def parse_sacct(text: str, source: str) -> Accounting:
    """Read the jobs that have started from the output of `sacct -P`. `source` names the file in errors."""
    header = read_header(text, source)
    _require_columns(header, source)
    runs = _Runs()
    for row in read_rows(text, header, source):
        if row.header is not header:
            header = row.header
            _require_columns(header, source)
        try:
            runs.add(row)
        except InputError as error:
            raise InputError(error.message, source, row.line) from None
    jobs = runs.jobs()
    never_started = runs.unstarted_ids - {job.id for job in jobs}
    return Accounting(source, jobs, len(never_started), header.columns, list(runs.warnings(header)))


@dataclass
class _Run:
    """One run of a job, while its steps are being collected."""

    job: SacctJob
    header: Header  # of the output that listed it last
    steps: list[SacctStep] = field(default_factory=list)


class _Runs:
    """Collects rows into runs. Outputs for two periods both list a job that ran in both, and it is kept once."""

    def __init__(self) -> None:
        self.unstarted_ids: set[str] = set()
        self._runs: list[_Run] = []
        self._runs_by_times: dict[object, list[_Run]] = {}
        self._latest: dict[str, _Run | None] = {}  # by job id; None if its latest row was left out
        self._early_steps: dict[str, list[SacctStep]] = {}  # those before their job, as in a sorted file
        self._without_resources: list[str] = []
        self._requeued: list[str] = []
        self._row_counts = Counter[str]()  # by job id, without steps

    def add(self, row: Row) -> None:
        """Take in the row of a job or a step."""
        cells = row.cells
        row_id = without_exponent(cells.get("jobid") or cells.get("jobidraw", ""), "job id")
        job_id, dot, step_name = row_id.partition(".")
        latest = self._latest.get(job_id)
        if dot or (latest and _is_step_zero_of(latest.job, cells)):
            self._add_step(job_id, _read_step(step_name or "0", cells))
            return
        self._row_counts[job_id] += 1
        if cells.get("state") == "REQUEUED" or _first_count(cells, "restarts"):
            self._requeued.append(job_id)
        job = _read_job(job_id, row)
        self._latest[job_id] = None
        if job is None:
            self.unstarted_ids.add(job_id)
        elif job.held == Tres():
            self._without_resources.append(f"{job_id} (line {row.line})")
        else:
            self._latest[job_id] = self._add_run(job, row)

    def jobs(self) -> list[SacctJob]:
        """Return the runs with their steps, in the order of the file."""
        jobs = []
        for run in self._runs:
            tasks = max([run.job.tasks, *(step.tasks for step in run.steps)])
            jobs.append(run.job._replace(tasks=tasks, steps=run.steps or run.job.steps))
        return jobs

    def warnings(self, header: Header) -> Iterator[str]:
        """Yield a warning for each kind of record that is left out or incomplete."""
        if self._without_resources:
            yield f"left out, since sacct shows no resources: {_named_jobs(self._without_resources)}"
        if listed_once := [job_id for job_id in self._requeued if self._row_counts[job_id] == 1]:
            yield f"it has only one run of the requeued {_named_jobs(listed_once)}. To count each, add -D to sacct"
        unfinished = [run.job.id for run in self._runs if run.job.state in UNFINISHED_STATES]
        if unfinished and "elapsed" not in header.columns and "elapsedraw" not in header.columns:
            yield f"it has no column Elapsed, so no time counts for the unfinished {_named_jobs(unfinished)}"

    def _add_step(self, job_id: str, step: SacctStep) -> None:
        if job_id not in self._latest:
            self._early_steps.setdefault(job_id, []).append(step)
        elif run := self._latest[job_id]:
            run.steps.append(step)

    def _add_run(self, job: SacctJob, row: Row) -> _Run:
        """Add a run, or replace the record of it that an earlier row gave."""
        steps = self._early_steps.pop(job.id, [])
        same_times = self._runs_by_times.setdefault((job.id, row.cells.get("cluster"), job.submitted, job.start), [])
        for run in same_times[-_MAX_RUNS_COMPARED:]:
            if _is_same_run(run.job, job, in_one_output=run.header is row.header):
                run.job = job
                run.header = row.header
                run.steps = steps
                return run
        run = _Run(job, row.header, steps)
        same_times.append(run)
        self._runs.append(run)
        return run


def _is_same_run(earlier: SacctJob, later: SacctJob, in_one_output: bool) -> bool:
    """Return whether two records with the same id and times, if they have any, are of one run and not of two."""
    if earlier.state in UNFINISHED_STATES:
        return True
    if earlier.state != later.state:
        return False
    if later.start or (later.submitted and not later.state):  # a requeued job gets new times
        return True
    if in_one_output and earlier.state in _STATES_BEFORE_ANOTHER_RUN:
        return False
    may_have_run_on = not earlier.state and later.elapsed > earlier.elapsed
    return later.elapsed == earlier.elapsed or may_have_run_on


def _named_jobs(names: Sequence[str]) -> str:
    """Return `job 7`, `jobs 7, 8`, or the first few of many."""
    listed = ", ".join(names[:_MAX_IDS_NAMED])
    if len(names) > _MAX_IDS_NAMED:
        listed += f" and {plural(len(names) - _MAX_IDS_NAMED, 'other')}"
    return f"job {listed}" if len(names) == 1 else f"jobs {listed}"


def _require_columns(header: Header, source: str) -> None:
    """Refuse a header from which a job's id, resources or run time cannot be known."""
    columns = header.columns
    missing = []
    if "jobid" not in columns and "jobidraw" not in columns:
        missing.append("JobID")
    if "alloctres" not in columns and "reqtres" not in columns:
        missing.append("AllocTRES")
    if not ("elapsed" in columns or "elapsedraw" in columns or ("start" in columns and "end" in columns)):
        missing.append("Elapsed")
    if missing:
        raise InputError(f"it lacks the column {' and '.join(missing)}. Make it with: {COMMAND}", source, header.line)


def _is_step_zero_of(job: SacctJob, cells: Mapping[str, str]) -> bool:
    """Return whether a row that repeats a job's id is the step 123.0, which a spreadsheet saves as 123.

    A step has no user and no request.
    """
    if job.user and "user" in cells:
        return not cells["user"]
    return job.asked is not None and not _has_value(cells, "reqtres")


def _read_step(name: str, cells: Mapping[str, str]) -> SacctStep:
    """Return the step in a row. `cells` maps headings in lower case to their values."""
    start, elapsed = _read_run_time(cells)
    total, mean, largest = (parse_gpu_peaks(cells.get(column, "")) for column in USAGE_COLUMNS)
    return SacctStep(
        name=name,
        start=start,
        elapsed=elapsed,
        tasks=_first_count(cells, "ntasks"),
        held=_parse_cell(cells, "alloctres", parse_tres) if _has_value(cells, "alloctres") else None,
        total=total,
        per_task=largest if mean == NO_PEAKS else mean,
        is_sampled=_has_usage(cells),
    )


def _read_job(job_id: str, row: Row) -> SacctJob | None:
    """Return the job in a row, or None if it never started. It holds nothing if the row shows no resources."""
    if not _JOB_ID.fullmatch(job_id):
        raise InputError(f"expected a job id such as 123 or 123_4, not {quoted(job_id)}")
    cells = row.cells
    submit = _parse_cell(cells, "submit", parse_time)
    eligible = _parse_cell(cells, "eligible", parse_time)
    start, elapsed = _read_run_time(cells)
    has_alloctres = "alloctres" in cells
    asked = _parse_cell(cells, "reqtres", parse_tres) if _has_value(cells, "reqtres") else None
    held = _parse_cell(cells, "alloctres" if has_alloctres else "reqtres", parse_tres)

    # Which columns show that a job never started depends on which the file has.
    holds_something = held != Tres()
    is_pending = cells.get("state", "").upper() in ("PENDING", "PD") or cells.get("nodelist") == "None assigned"
    is_pending_array = "[" in job_id  # 123_[5-9]
    has_started = start is not None if "start" in cells else has_alloctres or bool(cells.get("nodelist"))
    if is_pending or is_pending_array or not (elapsed or (has_started and holds_something)):
        return None

    if holds_something:
        held = _with_other_columns(held, cells)
        if not (eligible or submit or start) and ("submit" in cells or "start" in cells):
            raise InputError(f"job {job_id} ran, and has no time under Submit or Start")
    return SacctJob(
        id=job_id,
        user=cells.get("user") or cells.get("uid") or None,
        account=cells.get("account") or None,
        partition=cells.get("partition") or None,
        state=cells.get("state", "").partition(" ")[0].upper(),  # CANCELLED by 1000
        submitted=eligible or submit,
        start=start,
        elapsed=elapsed or 0,
        held=held,
        asked=asked,
        hosts=cells.get("nodelist", ""),
        tasks=_first_count(cells, "ntasks"),
        line=row.line,
        # sacct leaves a job's own usage empty, but a script that drops the steps may have moved theirs there.
        steps=[_read_step("0", cells)] if _has_usage(cells) else (),
    )


def _read_run_time(cells: Mapping[str, str]) -> tuple[float | None, float | None]:
    """Return when a job or a step started, and for how long it ran. Either follows from the other and End."""
    start = _parse_cell(cells, "start", parse_time)
    end = _parse_cell(cells, "end", parse_time)
    elapsed = _parse_cell(cells, "elapsedraw" if _has_value(cells, "elapsedraw") else "elapsed", parse_elapsed)
    if elapsed is None and start and end:
        elapsed = max(end - start, 0)
    if "start" not in cells and end and elapsed is not None:
        start = end - elapsed
    return start, elapsed


def _with_other_columns(held: Tres, cells: Mapping[str, str]) -> Tres:
    """Fill in what the TRES lack from AllocCPUS, NNodes and the like. AllocCPUS also overrides the CPUs of ReqTRES."""
    cpus = held.cpus
    if "alloctres" not in cells or not cpus:
        cpus = _first_count(cells, "alloccpus", "ncpus") or cpus
    nodes = held.nodes or _first_count(cells, "allocnodes", "nnodes") or 1
    return held._replace(nodes=nodes, cpus=cpus)


def _has_value(cells: Mapping[str, str], column: str) -> bool:
    return cells.get(column, "").lower() not in NO_VALUE


def _has_usage(cells: Mapping[str, str]) -> bool:
    return any(_has_value(cells, column) for column in USAGE_COLUMNS)


def _parse_cell(cells: Mapping[str, str], column: str, parse: Callable[[str], _Value]) -> _Value:
    """Parse one cell, and name its column in any error. An absent column is an empty cell."""
    try:
        return parse(cells.get(column, ""))
    except InputError as error:
        raise InputError(f"{column}: {error.message}") from None


def _first_count(cells: Mapping[str, str], *columns: str) -> int:
    """Return the count in the first of these columns that has a value, or 0."""
    for column in columns:
        if _has_value(cells, column):
            return _parse_cell(cells, column, parse_count)
    return 0
