"""Find the jobs and lists of a Flux instance, with all the Flux jobs that belong to them.

Reading also tidies up, as it does on one box: a placeholder whose list or job is over is ended by whoever sees that.
"""

from __future__ import annotations

import errno
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rverify.base.errors import InputError
from rverify.formats.batch_options import EXIT_CANCELLED
from rverify.placement.report.job_rows import JobRow
from rverify.plugins.fluxcore.job_shares import gpu_shares, job_share_of
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.ending import HELD, end_placeholder
from rverify.plugins.fluxcore.queue.flux_jobs import FluxJob, FluxJobs, format_id
from rverify.plugins.fluxcore.queue.folding import Job, job_of_placeholder, plain_job
from rverify.plugins.fluxcore.queue.names import FOLLOW_UP_SUFFIX, GIVEN_UP_NAME, PLACEHOLDER_SUFFIX
from rverify.plugins.fluxcore.rpc import LOOKUP_JSON_DECODE
from rverify.rspec.resource_set import ResourceSet

_MAX_CLOCK_SKEW_SECONDS = 300  # a job's time of submission is by the clock of the node that took it
_SECONDS_BETWEEN_POLLS = 0.2
_SECONDS_BETWEEN_TIDYING = 5
_SECONDS_FOR_A_PING = 1
_FAILED_DEPENDENCY = re.compile(r"dependency after-success=(\S+)")  # how Flux words it


class Catalog:
    """The jobs of one instance, as the user submitted them. Each call reads them anew."""

    def __init__(self, connection: Connection) -> None:
        self.flux_jobs = FluxJobs(connection)
        self._connection = connection
        self._follows_a_lost_job: dict[int, bool] = {}

    def find(self, job_id: str | int) -> Job:
        """Return the job, list or line that has this id, or a run with this id. Otherwise raise InputError."""
        number = self.flux_jobs.parse_id(job_id) if isinstance(job_id, str) else job_id
        flux_job = self.flux_jobs.get(number)
        record = flux_job.record
        if record and record.role == records.RUN and record.settings and not record.settings.may_run_again:
            jobs = [plain_job(flux_job)]  # the rest of its list need not be read
        else:
            jobs = self._jobs_of([flux_job])
        (job,) = self._with_interruptions(jobs)
        return next((line for line in job.lines if any(run.id == number for run in line.runs)), job)

    def all(self, *constraints: Mapping[str, Any]) -> list[Job]:
        """Return the jobs and lists that have a Flux job which meets these constraints (RFC 43), oldest first."""
        flux_jobs = self.flux_jobs.with_records(self.flux_jobs.list_entries(*constraints))
        jobs = self._jobs_of([job for job in flux_jobs if job.role != records.GIVEN_UP])
        return self._with_interruptions(sorted(jobs, key=lambda job: job.row.submitted))

    def rows_with_gpus(self, jobs: Sequence[Job]) -> list[JobRow]:
        """Return the jobs' rows, with the GPUs in the R of each one's last run, if the caller may read that."""
        started = [job for job in jobs if job.runs and job.row.start is not None]
        lookups = ({"id": job.runs[-1].id, "keys": ["R"], "flags": LOOKUP_JSON_DECODE} for job in started)
        gpus = {}
        for job, reply in zip(started, self._connection.request_all("job-info.lookup", lookups)):
            if reply.error not in (errno.EPERM, errno.ENOENT):
                gpus[job.row.id] = _gpus_in(ResourceSet.from_dict(reply.get()["R"]))
        return [job.row._replace(gpus=gpus.get(job.row.id, ())) for job in jobs]

    def wait(self, job: Job) -> Job:
        """Wait for a job, list or line to end, and return it as it then is."""
        while not job.has_ended:
            job = self.after_a_change(job)
        return job

    def after_a_change(self, job: Job) -> Job:
        """Wait until the Flux jobs that a job has now have ended, and return the job as it then is."""
        if not job.active:  # its `rverify run` may have more to submit
            time.sleep(_SECONDS_BETWEEN_POLLS)
        ended: list[object] = []
        for flux_job in job.active:
            self.flux_jobs.on_end(flux_job.id, ended.append)
        while not self._connection.poll_until(lambda: len(ended) == len(job.active), _SECONDS_BETWEEN_TIDYING):
            if job.row.after:  # it may wait for a placeholder whose `rverify run` has been killed
                self._tidy_up(job.row.user)
        return self.find(job.main.id)

    def _tidy_up(self, user: int) -> None:
        """End each placeholder of a user whose list or job is over."""
        waiting = self.flux_jobs.list_entries({"userid": [user]}, {"states": ["pending"]})
        self._jobs_of(self.flux_jobs.with_records([entry for entry in waiting if entry["urgency"] == HELD]))

    def _jobs_of(self, flux_jobs: Sequence[FluxJob]) -> list[Job]:
        """Return the jobs and lists to which these Flux jobs belong."""
        placeholders = {job.id: job for job in flux_jobs if job.role == records.PLACEHOLDER}
        referred_to = {job.record.placeholder for job in flux_jobs if job.record and job.record.placeholder}
        for job_id in referred_to - placeholders.keys():
            if placeholder := self.flux_jobs.get_if_known(job_id):
                placeholders[job_id] = placeholder
        jobs = self._jobs_of_placeholders(list(placeholders.values())) if placeholders else []
        for job in flux_jobs:
            if job.id not in placeholders and not (job.record and job.record.placeholder in placeholders):
                jobs.append(plain_job(job))
        return jobs

    def _jobs_of_placeholders(self, placeholders: Sequence[FluxJob]) -> list[Job]:
        # Check the submitters before listing the jobs. If one has exited, the listing then has every job of its own.
        has_submitter = {job.id: self._has_submitter(job) for job in placeholders}
        current = {job.id: job for job in placeholders}
        members = defaultdict(list)
        for listed in self._jobs_named_after(placeholders):
            if listed.id in current:
                current[listed.id] = listed
            elif listed.record and listed.record.placeholder in current:
                placeholder = current[listed.record.placeholder]
                if listed.entry["userid"] == placeholder.entry["userid"]:  # anyone can write any record
                    members[placeholder.id].append(listed)

        jobs = [job_of_placeholder(job, members[job.id], has_submitter[job.id]) for job in current.values()]
        for job in jobs:
            is_still_held = job.main.is_active and job.main.entry["urgency"] == HELD
            if job.has_ended and is_still_held:
                end_placeholder(self._connection, job.main.id, job.outcome)
        return jobs

    def _has_submitter(self, placeholder: FluxJob) -> bool:
        """Return whether the `rverify run` that submitted a placeholder still lives, if that matters."""
        assert placeholder.record is not None
        service = placeholder.record.submitter
        if service is None or placeholder.outcome:
            return False
        for _ in range(2):  # a request is lost if its receiver is just exiting
            reply = self._connection.request(f"{service.name}.ping", {}, rank=service.rank, timeout=_SECONDS_FOR_A_PING)
            if reply.error != errno.ETIMEDOUT:
                break
        return reply.error not in (errno.ENOSYS, errno.EHOSTUNREACH)

    def _jobs_named_after(self, placeholders: Sequence[FluxJob]) -> list[FluxJob]:
        """Return these placeholders and the jobs that may belong to them. Going by names saves most lookups."""
        names = {job.name for job in placeholders}
        users = list({job.entry["userid"] for job in placeholders})
        since = min(job.entry["t_submit"] for job in placeholders) - _MAX_CLOCK_SKEW_SECONDS
        entries = []
        for entry in self.flux_jobs.list_entries({"userid": users}, {"t_submit": [f">={since}"]}):
            name = entry.get("name", "")
            stem = name.removesuffix(FOLLOW_UP_SUFFIX).removesuffix(PLACEHOLDER_SUFFIX)
            if name in names or stem in names or stem.rpartition(":")[0] in names:
                entries.append(entry)
        return self.flux_jobs.with_records(entries)

    def _with_interruptions(self, jobs: Sequence[Job]) -> list[Job]:
        """Correct the jobs' states: `interrupted` behind an interrupted job, and `cancelled` once the user gives up."""
        jobs = [self._marked_if_lost(job) for job in jobs]
        if not any(job.row.state == "interrupted" for job in with_lines(jobs)):
            return jobs
        notes = self.flux_jobs.with_records(self.flux_jobs.list_entries({"name": [GIVEN_UP_NAME]}))
        given_up = {(note.entry["userid"], note.record.cancels) for note in notes if note.record}

        def marked_if_given_up(job: Job) -> Job:
            row = job.row
            if row.state == "interrupted" and given_up & {(row.user, row.id), (row.user, row.list_id)}:
                row = row._replace(state="cancelled", exit_status=EXIT_CANCELLED)
            return job._replace(row=row, lines=[marked_if_given_up(line) for line in job.lines])

        return [marked_if_given_up(job) for job in jobs]

    def _marked_if_lost(self, job: Job) -> Job:
        """Return a job as interrupted if Flux cancelled it only because a job that it waited for was interrupted."""
        if job.row.state != "cancelled" or not self._is_behind_a_lost_job(job.main):
            return job
        row = job.row._replace(state="interrupted", exit_status=None)
        return job._replace(row=row, lines=[self._marked_if_lost(line) for line in job.lines])

    def _is_behind_a_lost_job(self, job: FluxJob) -> bool:
        """Follow a chain of failed dependencies to its start, and return whether that job was interrupted."""
        chain = []
        cause: FluxJob | None = job
        while cause and cause.id not in self._follows_a_lost_job and cause.exception == "dependency":
            chain.append(cause.id)
            match = _FAILED_DEPENDENCY.match(cause.note)
            cause = self.flux_jobs.get_if_known(self.flux_jobs.parse_id(match[1])) if match else None
        if cause is None:
            is_lost = False
        else:
            was_interrupted = cause.outcome is not None and cause.outcome.state == "interrupted"
            is_lost = self._follows_a_lost_job.get(cause.id, was_interrupted)
        self._follows_a_lost_job.update(dict.fromkeys(chain, is_lost))
        return is_lost


def with_lines(jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs, and after each list its lines."""
    return [each for job in jobs for each in (job, *job.lines)]


def id_to_depend_on(job: Job) -> str:
    """Return the id of the Flux job that succeeds if and when this job does. Raise InputError if there is none yet."""
    record = job.main.record
    if job.row.list_id and record and record.settings and record.settings.may_run_again and not job.has_ended:
        raise InputError(
            f"--after: job {job.row.id} is a line that may run again. Name its list, job {job.row.list_id}"
        )
    return format_id(job.main.id)


def _gpus_in(r: ResourceSet) -> list[int]:
    """Return the ids of a job's GPUs, whole or shared, on any of its nodes."""
    gpus: set[int] = set()
    for rank, node in zip(r.ranks, job_share_of(r).nodes):
        gpus.update(share.id for share in gpu_shares(node, r.holding(rank).gpus))
    return sorted(gpus)
