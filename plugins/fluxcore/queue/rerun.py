"""Queue Flux jobs again, each after those that it depends on. A new job's record names the one that it replaces."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rverify.base.errors import InputError, RverifyError
from rverify.base.records import to_json
from rverify.formats.command_list import ListLine
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.catalog import Catalog, id_to_depend_on, with_lines
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.flux_jobs import format_id
from rverify.plugins.fluxcore.queue.folding import Job
from rverify.plugins.fluxcore.queue.jobspecs import Jobspec, Template, dependencies
from rverify.plugins.fluxcore.queue.lists import ListRun
from rverify.plugins.fluxcore.queue.one_job import OneJob
from rverify.plugins.fluxcore.queue.records import Record
from rverify.plugins.fluxcore.queue.signals import catch_signals
from rverify.plugins.fluxcore.queue.submitter import RefusedError, Submitter, submit_or_cancel

_SECONDS_BETWEEN_TRIES = 0.1


@contextlib.contextmanager
def one_rerun_at_a_time(connection: Connection) -> Iterator[None]:
    """Wait until no other `rerun` of the caller's is at work on this node, so that no job is queued twice."""
    service = f"{connection.user}-rverify-rerun"  # a broker lets only one process have a service's name
    while (reply := connection.request("service.add", {"service": service})).error == errno.EEXIST:
        time.sleep(_SECONDS_BETWEEN_TRIES)
    reply.get()
    try:
        yield
    finally:
        connection.call("service.remove", {"service": service})


class Rerunner:
    """One call of `rerun`. Its methods yield, for each job, the new id or the error that kept it out of the queue."""

    def __init__(self, connection: Connection, catalog: Catalog, warn: Callable[[str], None]) -> None:
        self._connection = connection
        self._catalog = catalog
        self._warn = warn
        self._own_jobs = {job.row.id: job for job in with_lines(catalog.all({"userid": [connection.user]}))}
        self._successors = {job.row.rerun_of: job for job in self._own_jobs.values() if job.row.rerun_of}
        self._chosen: dict[str, Job] = {}  # the jobs to queue again, by id
        self._tried: set[str] = set()
        self._new_ids: dict[str, str] = {}  # by the old id

    def rerun(self, jobs: Sequence[Job]) -> Iterator[str | RverifyError]:
        """Queue these jobs again. Of one that has been queued again before, the last run is meant."""
        for job in jobs:
            if job.row.user != self._connection.user:
                owner = job.row.user_name
                raise InputError(f"job {job.row.id} is {owner}'s, and only {owner} can run it again")
        return self._queue_all(map(self._latest, jobs))

    def rerun_interrupted(self) -> Iterator[str | RverifyError]:
        """Queue the caller's interrupted jobs again, unless that has been done."""
        return self._queue_all(filter(self._is_due, self._own_jobs.values()))

    def _is_due(self, job: Job) -> bool:
        """Return whether a job was interrupted, and has to be queued by itself."""
        if job.row.state != "interrupted" or job.row.id in self._successors:
            return False
        if job.row.kind == "list":
            return bool(self._lines_left(job))
        # A line goes with its list, unless the rest of that still runs, as after the loss of one node.
        its_list = self._own_jobs.get(job.row.list_id or "")
        return its_list is None or not its_list.has_ended

    def _latest(self, job: Job) -> Job:
        """Return the last of the jobs that have replaced this one, or the job itself."""
        while job.row.id in self._successors:
            job = self._successors[job.row.id]
        return job

    def _queue_all(self, jobs: Iterable[Job]) -> Iterator[str | RverifyError]:
        self._chosen = {job.row.id: job for job in sorted(jobs, key=lambda job: job.row.submitted)}
        for job_id in self._chosen:
            yield from self._queue_with_dependencies(job_id)

    def _queue_with_dependencies(self, job_id: str) -> Iterator[str | RverifyError]:
        """Queue a chosen job once, after the chosen jobs that it depends on, even if a rerun made those newer."""
        job = self._chosen.get(job_id)
        if job is None or job_id in self._tried:
            return
        self._tried.add(job_id)
        try:
            earlier_jobs = [each for earlier in self._dependencies_of(job) for each in self._replacements(earlier)]
            for earlier in earlier_jobs:
                yield from self._queue_with_dependencies(earlier.row.id)
            new_id = self._queue(job, earlier_jobs)
        except (InputError, RefusedError) as error:
            yield InputError(f"job {job_id} is not queued again: {error}")
            return
        if new_id:
            self._new_ids[job_id] = new_id
            yield new_id

    def _dependencies_of(self, job: Job) -> list[Job]:
        """Return the jobs that had to succeed before this one, except those that Flux has purged."""
        if job.main.record and job.main.record.settings:
            job_ids = list(job.row.after)
        else:
            system = self._catalog.flux_jobs.original_jobspec(job.main.id)["attributes"]["system"]
            job_ids = [each["value"] for each in system.get("dependencies", ()) if each["scheme"] == "afterok"]
        flux_jobs = self._catalog.flux_jobs
        known = [job_id for job_id in job_ids if flux_jobs.get_if_known(flux_jobs.parse_id(job_id))]
        return [self._own_jobs.get(job_id) or self._catalog.find(job_id) for job_id in known]

    def _replacements(self, job: Job) -> list[Job]:
        """Return the jobs that now do the work of this one. Lines of a list may have become jobs of their own."""
        jobs = []
        while job.row.state != "done":
            jobs += [self._latest(line) for line in job.lines if self._goes_by_itself(line)]
            if job.row.id in self._successors:
                job = self._successors[job.row.id]
                continue
            if job.row.kind != "list" or not job.has_ended or self._lines_left(job) or not jobs:
                jobs.append(job)
            break
        return jobs

    def _ids_to_wait_for(self, earlier_jobs: Sequence[Job]) -> list[str]:
        """Return the ids that a new job must depend on, in order to run after these jobs."""
        job_ids = []
        for job in earlier_jobs:
            if job.row.id in self._new_ids:
                job_ids.append(self._new_ids[job.row.id])
            elif not job.has_ended:
                job_ids.append(id_to_depend_on(job))
            elif job.row.state != "done":
                state = job.row.state
                raise InputError(f"it runs after job {job.row.id}, whose state is {state}. Queue that again first")
        return job_ids

    def _queue(self, job: Job, earlier_jobs: Sequence[Job]) -> str | None:
        """Queue one job, and return its new id, or None if there is nothing to do."""
        if not job.has_ended:
            raise InputError(f"it is still {job.row.state}")
        after = self._ids_to_wait_for(earlier_jobs)
        jobspec = self._catalog.flux_jobs.original_jobspec(job.main.id)
        record = job.main.record
        if record is None or record.settings is None:
            return self._queue_copy(job, jobspec, after)

        # A line becomes a job of its own, under the name that it had.
        settings = record.settings._replace(name=job.row.name, batch=record.settings.batch._replace(after=after))
        template = Template.of(jobspec, record)._replace(settings=settings)
        submitter = Submitter(self._connection, template, detached=True)
        submitter.require_feasible()
        if record.is_list:
            return self._queue_list(job, submitter, record.argv)
        return OneJob(submitter, record.argv, rerun_of=job.row.id).id

    def _queue_list(self, job: Job, submitter: Submitter, argv: Sequence[str]) -> str | None:
        if job.lacks_lines:
            self._warn(
                f"job {job.row.id}: it ended before its input did, so the lines that it had not read are missing"
            )
        lines = self._lines_left(job)
        if not lines:
            self._warn(f"job {job.row.id}: no line of it is left to run")
            return None
        run = ListRun(submitter, argv, lines, rerun_of=job.row.id)
        with catch_signals() as signals:
            run.run(signals, on_progress=lambda _: None)
        if run.refusal:
            self._warn(f"job {run.id}: the rest of the list cannot run: {run.refusal}")
        if run.was_signalled:
            raise KeyboardInterrupt
        return run.id

    def _lines_left(self, job: Job) -> list[ListLine]:
        """Return the lines of a list that have not succeeded, and are not being run again by themselves."""
        lines = list(job.unsent)
        for line in job.lines:
            if line.row.state != "done" and not self._goes_by_itself(line):
                assert line.main.record is not None
                lines += records.lines_of(line.main.record)
        return sorted(lines)

    def _goes_by_itself(self, line: Job) -> bool:
        """Return whether a line has been queued again as a job of its own, or is about to be."""
        return line.row.id in self._successors or line.row.id in self._chosen

    def _queue_copy(self, job: Job, jobspec: Jobspec, after: Sequence[str]) -> str:
        """Submit the jobspec of a job that came from elsewhere than `rverify run`, with these dependencies."""
        attributes = jobspec["attributes"]
        attributes["system"]["dependencies"] = dependencies("afterok", after)
        record = Record(records.COPY, rerun_of=job.row.id)
        attributes["user"] = {**attributes.get("user", {}), records.ATTRIBUTE: to_json(record)}
        new_id = submit_or_cancel(self._connection, jobspec, job.main.entry["urgency"])
        return format_id(self._catalog.flux_jobs.get(new_id).id)
