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
    """Return the last of the caller's reruns of a job, or the job itself if there was none."""
    seen = {job.id}
    while (successor := _successor(directory, job)) and successor.id not in seen:
        seen.add(successor.id)
        job = successor
    return job


def lines_left(directory: StateDirectory, job: JobHandle) -> UnfinishedLines:
    """Return the lines of a list that did not succeed, without those that have been queued again one by one."""
    assert job.record is not None
    files = job.directory.job_files
    taken_over = set()
    for job_id in files.job_ids(os.geteuid(), "rerun"):
        line = files.read(job_id, os.geteuid())
        if line is None or line.list_id != job.id:
            continue
        latest = latest_run(directory, JobHandle(directory, job_id)).record
        if latest and latest.id != job_id and (not latest.outcome or latest.outcome.state in ("done", "interrupted")):
            taken_over.add(line_of(files, line).number)
    unfinished = unfinished_lines(files, job.record)
    return unfinished._replace(lines=[line for line in unfinished.lines if line.number not in taken_over])


def _successor(directory: StateDirectory, job: JobHandle) -> JobHandle | None:
    rerun_of = RerunOf(job.id, job.directory.job_files)
    if claimed_id := rerun_of.claimed_id():
        with contextlib.suppress(InputError):  # that rerun was killed before it had queued anything
            successor = JobHandle(directory, claimed_id)
            if rerun_of.is_rerun_as(successor.record):
                return successor
    return None
