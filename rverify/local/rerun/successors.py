"""Follow a job to the one as which it has been queued again, and find the lines that a list has left."""

from __future__ import annotations

import contextlib
import os

from rverify.base.errors import InputError
from rverify.local.jobs import JobHandle
from rverify.local.store.directory import StateDirectory
from rverify.local.store.list_files import UnfinishedLines, line_of, unfinished_lines
from rverify.local.store.saved_run import RerunOf


def latest_run(directory: StateDirectory, job: JobHandle) -> JobHandle:
    """Return the last rerun of any user's job, or the job itself if there was none."""
    seen = {job.id}
    while (successor := _successor(directory, job)) and successor.id not in seen:
        seen.add(successor.id)
        job = successor
    return job


def lines_left(directory: StateDirectory, job: JobHandle) -> UnfinishedLines:
    """Return the lines of a list that did not succeed, without those that have been queued again one by one."""
    assert job.record is not None
    taken_over = _lines_taken_over(directory, job)
    unfinished = unfinished_lines(job.directory.job_files, job.record)
    return unfinished._replace(lines=[line for line in unfinished.lines if line.number not in taken_over])


def jobs_to_wait_for(directory: StateDirectory, dependency: JobHandle) -> list[JobHandle]:
    """Return the jobs that must succeed in the place of a job of `--after`.

    That is its last run. But a list that has no line left is never queued again, so the reruns of its lines count.
    """
    latest = latest_run(directory, dependency)
    record = latest.record
    is_own_list = record is not None and record.kind == "list" and record.user == os.geteuid()
    if is_own_list and not latest.is_alive():
        with contextlib.suppress(InputError):  # its lines are no longer stored
            left = lines_left(directory, latest)
            if left.is_input_complete and not left.lines:
                return list(_lines_taken_over(directory, latest).values())
    return [latest]


def _lines_taken_over(directory: StateDirectory, job: JobHandle) -> dict[int, JobHandle]:
    """Return by number the last run of each line of a list that was queued again alone, and has not failed."""
    files = job.directory.job_files
    taken_over = {}
    for job_id in files.job_ids(os.geteuid(), "rerun"):
        line = files.read(job_id, os.geteuid())
        if line is None or line.list_id != job.id:
            continue
        latest = latest_run(directory, JobHandle(directory, job_id))
        outcome = latest.record.outcome if latest.record else None
        if latest.id != job_id and (not outcome or outcome.state in ("done", "interrupted")):
            taken_over[line_of(files, line).number] = latest
    return taken_over


def _successor(directory: StateDirectory, job: JobHandle) -> JobHandle | None:
    rerun_of = RerunOf(job.id, job.directory.job_files)
    if job.record and (claimed_id := rerun_of.claimed_id(job.record.user)):
        with contextlib.suppress(InputError):  # that rerun was killed before it had queued anything
            successor = JobHandle(directory, claimed_id)
            if rerun_of.is_rerun_as(successor.record):
                return successor
    return None
