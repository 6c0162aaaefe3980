"""Answer `jobs`, `wait`, `logs`, `cancel` and `rerun` from a state directory. See `rverify.job_queue.JobQueue`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from rverify.base.errors import InputError, RverifyError
from rverify.local.cancel import cancel_jobs
from rverify.local.client.lookup import enclosing_state_dir
from rverify.local.jobs import JobHandle, OutcomeLostError
from rverify.local.listing.rows import current_row, list_jobs, live_jobs
from rverify.local.rerun.rerunner import Rerunner, give_up
from rverify.local.store.directory import StateDirectory, has_ledger
from rverify.local.store.locations import default_state_dir
from rverify.local.store.pruning import prune_if_due
from rverify.placement.report.job_rows import JobFilter, JobRow


class LocalJobQueue:
    """The jobs of the state directory at `named_path`, or else of the caller's default. `warn` shows a message."""

    def __init__(self, named_path: str | None, warn: Callable[[str], None]) -> None:
        self._path = Path(named_path or enclosing_state_dir(os.environ) or default_state_dir(os.environ))
        self._warn = warn
        # Before a user's first `run` there are simply no jobs. A directory that was named is more likely misspelt.
        self._is_unused = not named_path and not has_ledger(self._path)

    @cached_property
    def _directory(self) -> StateDirectory:
        directory = StateDirectory(self._path)
        prune_if_due(directory)
        return directory

    def jobs(self, wanted: JobFilter) -> list[JobRow]:
        """Return the jobs that match, the oldest first."""
        return [] if self._is_unused else list_jobs(self._directory, wanted)

    def wait(self, job_ids: Sequence[str]) -> Iterator[JobRow]:
        """Yield each job once it has ended, in the order given."""
        for job in self._find(job_ids):
            with contextlib.suppress(OutcomeLostError):
                job.wait()
            if job.record is None:
                raise OutcomeLostError(job.id)
            row = current_row(job.directory, job.record)
            # It has ended for `wait`, even if a process that it has left still holds its GPUs.
            yield row._replace(state=job.record.outcome.state) if job.record.outcome else row

    def read_log(self, job_id: str, follow: bool) -> Iterator[bytes]:
        """Yield a job's output in pieces. With `follow`, go on until the job has ended."""
        (job,) = self._find([job_id])
        return job.read_log(follow)

    def cancel(self, job_ids: Sequence[str]) -> list[str]:
        """End jobs, and return the ids of those that had already ended. An interrupted job becomes a cancelled one."""
        already_ended = cancel_jobs(self._find(list(dict.fromkeys(job_ids))))
        return [job.id for job in already_ended if not give_up(job)]

    def cancel_matching(self, wanted: JobFilter) -> list[str]:
        """End the caller's jobs that match, so that none of them starts meanwhile. Return their ids."""
        if self._is_unused:
            return []
        wanted = JobFilter(name=wanted.name, user=os.geteuid())
        rows = filter(wanted.matches, live_jobs(self._directory))
        jobs = []
        # Lists go first, so that none of them puts its next line in the place of one that is cancelled.
        for row in sorted(rows, key=lambda row: row.kind != "list"):
            with contextlib.suppress(InputError):  # it was refused, and has left no trace
                jobs.append(JobHandle(self._directory, row.id))
        cancel_jobs(jobs)
        return [job.id for job in jobs]

    def rerun(self, job_ids: Sequence[str]) -> Iterator[str | RverifyError]:
        """Queue jobs again, and yield for each its new id, or why it was not queued."""
        return Rerunner(self._directory, self._warn).rerun(self._find(job_ids))

    def rerun_interrupted(self) -> Iterator[str | RverifyError]:
        """Do the same for each job of the caller's that was interrupted, and has not been queued again yet."""
        if self._is_unused:
            return iter(())
        return Rerunner(self._directory, self._warn).rerun_interrupted()

    def _find(self, job_ids: Sequence[str]) -> list[JobHandle]:
        """Look up all the jobs at once, so that a bad id fails before anything is done to the others."""
        return [JobHandle(self._directory, job_id.strip()) for job_id in job_ids]
