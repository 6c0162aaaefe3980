"""Define what `jobs`, `wait`, `logs`, `cancel` and `rerun` ask of a queue, which is a state directory or Flux."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from rverify.base.errors import RverifyError
from rverify.placement.report.job_rows import JobFilter, JobRow


class JobQueue(Protocol):
    """The jobs of one queue. A method that takes ids raises InputError for a bad one before it acts on any."""

    def jobs(self, wanted: JobFilter) -> list[JobRow]:
        """Return the jobs that match, the oldest first."""

    def wait(self, job_ids: Sequence[str]) -> Iterator[JobRow]:
        """Yield each job once it has ended, in the order given."""

    def read_log(self, job_id: str, follow: bool) -> Iterator[bytes]:
        """Yield a job's output in pieces. With `follow`, go on until the job has ended."""

    def cancel(self, job_ids: Sequence[str]) -> list[str]:
        """End jobs, wait until they are gone, and return the ids of those that had already ended."""

    def cancel_matching(self, wanted: JobFilter) -> list[str]:
        """End the caller's jobs that match, so that none of them starts meanwhile. Return their ids."""

    def rerun(self, job_ids: Sequence[str]) -> Iterator[str | RverifyError]:
        """Queue jobs again, and yield for each its new id, or why it was not queued."""

    def rerun_interrupted(self) -> Iterator[str | RverifyError]:
        """Do the same for each job of the caller's that was interrupted, and has not been queued again yet."""
