"""The jobs that a Slurm cluster has run, from `sacct`. Slurm decides whose jobs the caller is shown."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence

from rverify.base.errors import UnavailableError
from rverify.base.text import plural
from rverify.formats.history import listed_keys
from rverify.formats.sacct import COLUMNS, SacctJob, parse_sacct
from rverify.formats.sacct_replay import first_host, request_of, types_of
from rverify.placement.model.job import Job
from rverify.placement.report.history import HeldGpu, History, PastJob, Window
from rverify.plugins.slurm.jobs.nodes import SlurmNode, parse_nodes
from rverify.plugins.slurm.jobs.scontrol import ask, scontrol

_SECONDS = 600
_EARLIEST = 86400  # sacct takes time 0 for no time
_HOLDING = ("RUNNING", "SUSPENDED")


def read_history(env: Mapping[str, str], window: Window, with_requests: bool) -> History:
    now = time.time()
    records = parse_sacct(_sacct(env, window, with_requests), "sacct").jobs
    needs_nodes = with_requests or any(record.held.shards or record.held.mps for record in records)
    nodes = parse_nodes(scontrol(["--all", "show", "node"], env)) if needs_nodes else {}
    jobs = (_past_job(record, nodes.get(first_host(record.hosts)), with_requests) for record in records)
    in_window = [job for job in jobs if window.holds(job.start, job.end)]
    return History(in_window, now, list(_notes(records, nodes)))


def _sacct(env: Mapping[str, str], window: Window, with_steps: bool) -> str:
    program = shutil.which("sacct", path=env.get("PATH", os.defpath))
    if program is None:
        raise UnavailableError("there is no `sacct` on PATH")
    command = [program, "--allusers", "--duplicates", "--parsable2", f"--format={COLUMNS},State,Partition"]
    command += ["--allocations"] * (not with_steps) + [f"--starttime={_utc(window.since or 0)}"]
    command += [] if window.until is None else [f"--endtime={_utc(window.until + 1)}"]
    clean = {name: value for name, value in env.items() if not name.startswith("SACCT_")}
    done = ask(command, {**clean, "SLURM_TIME_FORMAT": "%s", "TZ": "UTC"}, _SECONDS, "`sacct`")
    if done.returncode or not done.stdout or "error:" in done.stderr:
        raise UnavailableError(
            f"`sacct` failed: {done.stderr.strip().splitlines()[-1] if done.stderr else 'no output'}"
        )
    return done.stdout


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(max(seconds, _EARLIEST)))


def _past_job(record: SacctJob, node: SlurmNode | None, with_request: bool) -> PastJob:
    start, asked = record.start or 0, {}
    if with_request:
        request = request_of(record.held, record.tasks, node.cpus_per_core if node else 1, types_of(record))
        asked = listed_keys(Job("", request, record.id))
    end = None if record.state in _HOLDING else start + record.elapsed
    gpus = list(_gpus(record, node))
    return PastJob(
        record.id, record.user, record.partition, record.arrival, start, end, gpus, record.state == "PREEMPTED", asked
    )


def _gpus(record: SacctJob, node: SlurmNode | None) -> Iterator[HeldGpu]:
    """sacct has only counts, and types where the accounting tracks them."""
    held = record.held
    count = held.shards or held.mps or held.gpus
    part = _part_of_a_gpu("shard" if held.shards else "mps", node) if held.shards or held.mps else 1
    for model, amount in (*held.by_type, (None, count - sum(amount for _, amount in held.by_type))):
        if amount > 0 and part:
            yield HeldGpu(amount * part, model=model)


def _part_of_a_gpu(share: str, node: SlurmNode | None) -> float:
    """By the node's mean, since sacct does not say which GPU it was. 0 if the node no longer has such shares."""
    gpus, shares = (
        sum(each.amount for each in node.gres if each.name == name) if node else 0 for name in ("gpu", share)
    )
    return gpus / shares if shares else 0


def _notes(records: Sequence[SacctJob], nodes: Mapping[str, SlurmNode]) -> Iterator[str]:
    shared = [record for record in records if record.held.shards or record.held.mps]
    if unknown := sum(not any(_gpus(record, nodes.get(first_host(record.hosts)))) for record in shared):
        yield f"left out: the shards or MPS shares of {plural(unknown, 'job')}, whose nodes no longer have any"
    if shared or any(record.held.gpus for record in records):
        yield "Slurm records a GPU's type, but not which GPU it was, its locality or its use"
    elif records:
        yield "no job holds a GPU. Slurm records them only with AccountingStorageTRES=gres/gpu"
