"""The program of a follow-up job, which carries on with work that is detached, or whose `rverify run` was killed.

It submits a run again if `--retries` or `--requeue` asks for that. Otherwise it ends the placeholder, or, if other runs
are left, submits another follow-up behind those.
"""

from __future__ import annotations

import os
import sys

from rverify.base.errors import RverifyError
from rverify.plugins.fluxcore.queue.catalog import Catalog
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.jobspecs import Template
from rverify.plugins.fluxcore.queue.records import Record
from rverify.plugins.fluxcore.queue.submitter import Submitter


def follow_up(connection: Connection, own_id: str) -> None:
    """Do the work of the follow-up that has this id."""
    catalog = Catalog(connection)
    flux_jobs = catalog.flux_jobs
    own_job = flux_jobs.get(flux_jobs.parse_id(own_id))
    record = own_job.record
    assert record is not None
    assert record.placeholder is not None

    def submitter_like(job_id: int, its_record: Record) -> Submitter:
        return Submitter(connection, Template.of(flux_jobs.original_jobspec(job_id), its_record), detached=True)

    if record.follows is not None:
        next_run = flux_jobs.get_when_ended(record.follows).next_run()  # job-list may not have heard of its end yet
        if next_run and not flux_jobs.get(record.placeholder).outcome:
            submitter_like(record.follows, next_run).submit_run(next_run)
            return
    if record.line is not None:
        return

    job = catalog.find(record.placeholder)  # this ends the placeholder if all is over
    remaining = sorted(flux_job.id for flux_job in job.active if flux_job.id != own_job.id)
    if remaining and not job.has_ended:
        assert job.main.record is not None
        submitter_like(job.main.id, job.main.record).submit_final_follow_up(job.main.id, remaining)


if __name__ == "__main__":
    try:
        follow_up(Connection(os.environ["FLUX_URI"]), os.environ["FLUX_JOB_ID"])
    except RverifyError as error:
        sys.exit(f"rverify: {error}")
