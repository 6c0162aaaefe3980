"""Turn Slurm's accounting records into a history for `usage`, whether they come from sacct or from a saved file."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import FilePath, read_text, source_name
from rverify.base.text import plural
from rverify.formats.history import job_list_keys
from rverify.formats.sacct import NO_GPUS_RECORDED, UNFINISHED_STATES, USAGE_COLUMNS, Accounting, SacctJob, parse_sacct
from rverify.formats.sacct_gpu_use import gpus_touched, lacks_task_count, mean_use
from rverify.formats.sacct_replay import MPS_PER_GPU, request_of, types_of
from rverify.formats.sacct_table import COMMAND
from rverify.placement.model.job import Job
from rverify.placement.report.history import HeldGpu, History, PastJob, Window
from rverify.topology.mig import card_in

_COLUMNS_BY_GROUPING = {"user": ("User", "UID"), "account": ("Account",), "type": ("Partition",)}


class NodeFacts(NamedTuple):
    """What the records leave unsaid about a job's nodes. A number is 0 where it is not known."""

    shards_per_gpu: float = 0
    mps_per_gpu: float = 0
    cpus_per_core: int = 0
    has_mig: bool = False


def load_history(
    path: FilePath, window: Window, by: str, *, with_requests: bool, needs_times: bool, shards_per_gpu: int | None
) -> History:
    """Return the jobs within a window from saved output of sacct, for a report by `by`.

    `needs_times` refuses a file that does not say when its jobs ran.
    """
    accounting = parse_sacct(read_text(path), source_name(path))
    if needs_times and any(job.arrival is None for job in accounting.jobs):
        raise InputError(f"it does not say when its jobs ran. Add the column Start: {COMMAND}", accounting.source)
    facts = NodeFacts(shards_per_gpu or 0, MPS_PER_GPU)
    advice = "Give the shards of each GPU as --shards-per-gpu"
    history = history_of(accounting, window, lambda job: facts, advice, with_requests=with_requests, is_live=False)
    return history._replace(notes=[*_column_notes(accounting, by), *history.notes])


def history_of(
    accounting: Accounting,
    window: Window,
    facts_of: Callable[[SacctJob], NodeFacts],
    on_unknown_shares: str,
    *,
    with_requests: bool,
    is_live: bool,
) -> History:
    """Return the jobs that ran within a window.

    facts_of: gives the facts about a job's nodes.
    on_unknown_shares: the end of the note about jobs whose shares are an unknown part of a GPU.
    with_requests: add what it takes to replay each job.
    is_live: an unfinished job runs until now, and not only until the records were saved.
    """
    records = []
    jobs = []
    for record in accounting.jobs:
        job = _past_job(record, facts_of(record), with_requests)
        if is_live and record.state in UNFINISHED_STATES:
            job = job._replace(end=None)
        if window.overlaps(job.start, job.end):
            records.append(record)
            jobs.append(job)

    notes = list(accounting.warnings)
    if left_out := sum(1 for record, job in zip(records, jobs) if record.has_gpus and not job.gpus):
        notes.append(f"left out: the shards or MPS shares of {plural(left_out, 'job')}. {on_unknown_shares}")
    if any(job.gpus for job in jobs):
        notes += _use_notes(accounting, records, jobs, facts_of)
    elif records and not left_out:
        notes.append(NO_GPUS_RECORDED)
    if with_requests and (assumed := sum(1 for record in records if not facts_of(record).cpus_per_core)):
        advice = "If they are threads, give sacct's output to `place` itself, which counts them by the topology"
        notes.append(f"Slurm's CPUs are written as cores for {plural(assumed, 'job')}. {advice}")
    return History(jobs, time.time(), notes)


def _past_job(record: SacctJob, facts: NodeFacts, with_request: bool) -> PastJob:
    request_keys = {}
    if with_request:
        request = request_of(record.held, record.tasks, facts.cpus_per_core or 1, types_of(record))
        request_keys = job_list_keys(Job("", request, record.id))
    start = record.start or record.submitted or 0
    return PastJob(
        id=record.id,
        user=record.user,
        type=record.partition,
        submitted=record.submitted if record.start else None,  # without both, the wait is not known
        start=start,
        end=start + record.elapsed,
        gpus=list(_held_gpus(record, facts)),
        preempted=record.state == "PREEMPTED",
        asked=request_keys,
        account=record.account,
    )


def _held_gpus(record: SacctJob, facts: NodeFacts) -> Iterator[HeldGpu]:
    """Yield how many GPUs of each type a job held. sacct has only counts, and types if the accounting tracks them."""
    held = record.held
    count = held.shards or held.mps or held.gpus
    count_per_gpu = 1.0
    if held.shards or held.mps:
        count_per_gpu = facts.shards_per_gpu if held.shards else facts.mps_per_gpu
    if not (count and count_per_gpu):
        return
    measured = None if _may_be_on_mig(record, facts) else mean_use(record)
    if measured and measured.utilization:
        # Slurm measures the job's own processes, so 25% of a GPU is all of a job's quarter.
        part_held = count / count_per_gpu / gpus_touched(held)
        measured = measured._replace(utilization=min(measured.utilization / part_held, 100))
    untyped = count - sum(amount for _, amount in held.by_type)
    for model, amount in (*held.by_type, (None, untyped)):
        if amount > 0:
            yield HeldGpu(amount / count_per_gpu, model=model, measured=measured)


def _may_be_on_mig(record: SacctJob, facts: NodeFacts) -> bool:
    """Return whether a job's GPUs may be MIG instances. NVML has no figures for those, and Slurm then records 0."""
    if any(card_in(gpu_type) is not None for gpu_type, _ in record.held.by_type):
        return True
    # Where the accounting does not track the job's type, only some use shows that it had a whole card.
    return facts.has_mig and not record.held.types and not any(step.total.utilization for step in record.steps)


def _column_notes(accounting: Accounting, by: str) -> Iterator[str]:
    """Yield a note for each column that a saved file would need for this report."""
    needed = _COLUMNS_BY_GROUPING.get(by)
    if needed and not any(column.lower() in accounting.columns for column in needed):
        yield f"it has no column {needed[0]}, so all jobs are in one row"
    if "alloctres" not in accounting.columns:
        yield "it has no column AllocTRES, so jobs hold what they asked for. Slurm often gives more"


def _use_notes(
    accounting: Accounting,
    records: Sequence[SacctJob],
    jobs: Sequence[PastJob],
    facts_of: Callable[[SacctJob], NodeFacts],
) -> Iterator[str]:
    """Yield the notes on what the measured use means, and on why some jobs have none."""
    if not any(column in accounting.columns for column in USAGE_COLUMNS):
        yield "it has no column TRESUsageInTot, so the use of the GPUs is not known"
        return
    if not any(record.steps for record in records):
        yield "it has no steps, and Slurm records the use of GPUs only for those. Leave out sacct's -X"
        return
    with_gpus = [(record, job) for record, job in zip(records, jobs) if job.gpus]
    unmeasured = [record for record, job in with_gpus if not job.gpus[0].measured]
    if len(unmeasured) < len(with_gpus):
        yield "Slurm records each task's peak, so the GPUs were at most this busy, and at least this idle"
    if estimated := sum(1 for record, _ in with_gpus if any(map(lacks_task_count, record.steps))):
        yield f"it has neither TRESUsageInTot nor NTasks, so each GPU of {plural(estimated, 'job')} is given one task"
    on_mig = sum(_may_be_on_mig(record, facts_of(record)) for record in unmeasured)
    if on_mig:
        yield f"not measured: {plural(on_mig, 'job')} on MIG instances or their nodes, for which Slurm has no figures"
    if len(unmeasured) > on_mig:
        needs = "Slurm 23.02 or later, a JobAcctGatherType, and AutoDetect=nvml or rsmi"
        yield f"not measured: {plural(len(unmeasured) - on_mig, 'job')}. That takes a step that has ended, {needs}"
