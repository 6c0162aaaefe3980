"""Write the rows of `rverify jobs` as a table, or as JSON."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from functools import lru_cache

from rverify.base.text import printable
from rverify.base.units import format_duration
from rverify.cli.render.terminal import table
from rverify.local.store.dependencies import describe_ending
from rverify.placement.report.job_rows import VERSION, JobRow
from rverify.rspec.idset import IdSet


def end_verb(state: str) -> str:
    """Return how a job came to be in this state, to follow its id in a sentence: `failed`, `was cancelled`."""
    return "ended" if state == "done" else describe_ending(state)


def jobs_json(jobs: Sequence[JobRow]) -> str:
    """Return the text of `jobs --json`, with one job on each line."""
    lines = []
    for job in jobs:
        keys = job._asdict()
        keys["lines"] = job.lines._asdict() if job.lines else None
        lines.append("\n" + json.dumps(keys))
    return f'{{"version": {VERSION}, "jobs": [{",".join(lines)}\n]}}'


def jobs_table(jobs: Sequence[JobRow], now: float) -> str:
    """Return the table of `jobs`. It has USER only if a job is another user's, and HOSTS only under Flux."""
    home = os.path.expanduser("~")
    caller = os.geteuid()
    columns: dict[str, list[object]] = {"JOB": [job.id for job in jobs], "NAME": [job.name for job in jobs]}
    if any(job.user != caller for job in jobs):
        columns["USER"] = [job.user_name for job in jobs]
    columns["STATE"] = [job.state for job in jobs]
    columns["EXIT"] = [job.exit_status for job in jobs]
    if any(job.hosts for job in jobs):
        columns["HOSTS"] = [job.hosts for job in jobs]
    columns["GPUS"] = [_gpus_text(tuple(job.gpus)) for job in jobs]
    columns["TIME"] = [_run_time(job, now) for job in jobs]
    columns["DIRECTORY"] = [_with_tilde(job.directory, home) for job in jobs]
    columns["COMMAND"] = [_command_text(job) for job in jobs]
    footer = ""
    directories = set(columns["DIRECTORY"])
    # Jobs mostly share their directory, and a terminal has no room to repeat it. A pipe always gets the column.
    if sys.stdout.isatty() and len(jobs) > 1 and len(directories) == 1 and jobs[0].directory:
        footer = "\n" + printable(f"All in {columns.pop('DIRECTORY')[0]}")
    return table(list(columns), zip(*columns.values())) + footer


@lru_cache(maxsize=256)  # thousands of jobs have the same few sets
def _gpus_text(gpus: tuple[int, ...]) -> str:
    return str(IdSet(gpus))


def _run_time(job: JobRow, now: float) -> str | None:
    end = now if job.state == "running" else job.end
    if job.start is None or end is None:
        return None
    return format_duration(max(end - job.start, 0))


def _with_tilde(directory: str | None, home: str) -> str | None:
    if directory and home != "/" and f"{directory}/".startswith(f"{home}/"):
        return "~" + directory.removeprefix(home)
    return directory


def _command_text(job: JobRow) -> str:
    """Return a job's command. Before it comes what is left of a list, or what a job waits for."""
    notes = []
    if job.after and job.state == "pending":
        notes.append(f"after {','.join(job.after)}")
    if counts := job.lines:
        notes.append(f"{counts.succeeded:,} done, {counts.failed:,} failed, {counts.remaining:,} left")
    if job.kind == "lease":
        notes.append("lease")
    return f"({'; '.join(notes)}) {job.command}" if notes else job.command
