"""Answer `jobs`, `wait`, `logs`, `cancel` and `rerun` from a Flux instance. See `rverify.job_queue.JobQueue`."""

from __future__ import annotations

import shlex
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rverify.base.errors import InputError, RverifyError
from rverify.formats.batch_options import EXIT_CANCELLED
from rverify.formats.list_progress import progress_text, summary_text
from rverify.placement.report.job_rows import JobFilter, JobRow
from rverify.plugins.fluxcore.queue import ending, records
from rverify.plugins.fluxcore.queue.catalog import Catalog, with_lines
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.flux_jobs import Outcome
from rverify.plugins.fluxcore.queue.folding import Job, progress_of
from rverify.plugins.fluxcore.queue.rerun import Rerunner, one_rerun_at_a_time
from rverify.plugins.fluxcore.queue.streams import Output, OutputWatch, output_so_far
from rverify.plugins.fluxcore.queue.submitter import give_up

_ACTIVE = {"states": ["active"]}


class FluxJobQueue:
    """The jobs of the instance at `uri`, whoever submitted them and how. `warn` shows a message."""

    def __init__(self, uri: str, warn: Callable[[str], None]) -> None:
        self._connection = Connection(uri)
        self._catalog = Catalog(self._connection)
        self._warn = warn

    def jobs(self, wanted: JobFilter) -> list[JobRow]:
        """Return the jobs that match, the oldest first."""
        jobs = self._catalog.all() if wanted.wants_ended else self._catalog.all(_ACTIVE)
        matching = [job for job in with_lines(jobs) if wanted.matches(job.row)]
        return self._catalog.rows_with_gpus(sorted(matching, key=lambda job: job.row.submitted))

    def wait(self, job_ids: Sequence[str]) -> Iterator[JobRow]:
        """Yield each job once it has ended, in the order given."""
        for job in self._find(job_ids):
            yield self._catalog.wait(job).row

    def read_log(self, job_id: str, follow: bool) -> Iterator[bytes]:
        """Yield a job's output in pieces, that of its runs in turn. With `follow`, go on until the job has ended."""
        (job,) = self._find([job_id])
        self._require_permission(job, "read its log")
        if job.row.kind == "list":
            yield self._log_of_list(self._catalog.wait(job) if follow else job).encode()
            return
        runs_read = 0
        while True:
            for run in job.runs[runs_read:]:
                if follow or not run.is_active:
                    yield from self._stream_output(run.id)
                else:
                    yield output_so_far(self._connection, run.id)
            if not follow or job.has_ended:
                return
            runs_read = len(job.runs)
            job = self._catalog.after_a_change(job)

    def cancel(self, job_ids: Sequence[str]) -> list[str]:
        """End jobs, and return the ids of those that had already ended. An interrupted job becomes a cancelled one."""
        jobs = self._find(list(dict.fromkeys(job_ids)))
        for job in jobs:
            self._require_permission(job, "cancel it")
        self._cancel([job for job in jobs if not job.has_ended])
        already_ended = []
        for job in jobs:
            if job.row.state == "interrupted" and job.row.user == self._connection.user:
                self._catalog.flux_jobs.wait_for([give_up(self._connection, job.row.id)])
            elif job.has_ended:
                already_ended.append(job.row.id)
        return already_ended

    def cancel_matching(self, wanted: JobFilter) -> list[str]:
        """End the caller's jobs that match, so that none of them starts meanwhile. Return their ids."""
        own_jobs = self._catalog.all(_ACTIVE, {"userid": [self._connection.user]})
        jobs = [job for job in with_lines(own_jobs) if wanted.matches(job.row)]
        job_ids = {job.row.id for job in jobs}
        self._cancel([job for job in jobs if job.row.list_id not in job_ids])
        return [job.row.id for job in jobs]

    def rerun(self, job_ids: Sequence[str]) -> Iterator[str | RverifyError]:
        """Queue jobs again, and yield for each its new id, or why it was not queued."""
        jobs = self._find(job_ids)
        with one_rerun_at_a_time(self._connection):
            yield from Rerunner(self._connection, self._catalog, self._warn).rerun(jobs)

    def rerun_interrupted(self) -> Iterator[str | RverifyError]:
        """Queue the caller's interrupted jobs again, unless that has been done. Yield as `rerun` does."""
        with one_rerun_at_a_time(self._connection):
            yield from Rerunner(self._connection, self._catalog, self._warn).rerun_interrupted()

    def _find(self, job_ids: Sequence[str]) -> list[Job]:
        """Look up all the jobs at once, so that a bad id fails before anything is done to the others."""
        return [self._catalog.find(job_id) for job_id in job_ids]

    def _require_permission(self, job: Job, action: str) -> None:
        if job.row.user != self._connection.user and not self._connection.is_owner:
            owner = job.row.user_name
            raise InputError(f"job {job.row.id} is {owner}'s, and only {owner} or the instance's owner can {action}")

    def _cancel(self, jobs: Sequence[Job]) -> None:
        """Cancel jobs, and wait until they are gone. A retry that is submitted meanwhile is cancelled in its turn."""
        for job in jobs:  # placeholders go first, so that nothing more is submitted for them
            if job.main.role == records.PLACEHOLDER:
                ending.end_placeholder(self._connection, job.main.id, Outcome("cancelled", EXIT_CANCELLED))
        while jobs:
            # Waiting runs go before running ones, so that none starts on a GPU that a cancelled one frees.
            active = sorted((each for job in jobs for each in job.active), key=lambda each: each.has_started)
            ending.cancel_all(self._connection, [each.id for each in active])
            jobs = [job for job in map(self._catalog.after_a_change, jobs) if not job.has_ended]

    def _stream_output(self, job_id: int) -> Iterator[bytes]:
        pieces: deque[Output | None] = deque()
        watch = OutputWatch(self._connection, job_id, pieces.append)
        self._catalog.flux_jobs.on_end(job_id, lambda _: watch.job_has_ended())
        while True:
            self._connection.poll_until(lambda: bool(pieces))
            piece = pieces.popleft()
            if piece is None:
                return
            yield piece.data

    def _log_of_list(self, job: Job) -> str:
        progress = progress_of(job.lines, len(job.unsent))
        progress.is_input_open = job.lacks_lines
        if job.has_ended:
            return summary_text(progress, shlex.join(["rverify", "rerun", "--uri", self._connection.uri, job.row.id]))
        return progress_text(progress) + "\n"
