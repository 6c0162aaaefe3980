"""Answer quick questions about ledger.json, without the lock and without building an engine.

A process that waits asks these several times a second. `ledger.state` reads and writes the file as a whole.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from rverify.local.system.processes import Process
from rverify.placement.model.job import Job

LEDGER_VERSION = 2

DAMAGE_ERRORS = (LookupError, TypeError, AttributeError)
"""The errors that a `StoredLedger` method can raise if the file is damaged."""


class StoredLedger:
    """The unchecked content of ledger.json. Use it only as a hint, such as whether to start a transaction."""

    def __init__(self, data: dict[str, Any], version_1: dict[str, Any] | None = None) -> None:
        self.data = data  # in the form of LEDGER_VERSION
        self.version_1 = version_1  # the file as it is on disk, if an older release wrote it

    @cached_property
    def _jobs(self) -> dict[str, dict[str, Any]]:
        return {job["id"]: job for job in self.data["jobs"]}

    @property
    def job_count(self) -> int:
        """Return how many jobs run or wait."""
        return len(self._jobs)

    @property
    def next_id(self) -> int:
        """Return the number that the next job will get."""
        return int(self.data["next_id"])

    @property
    def placed_ids(self) -> list[str]:
        """Return the jobs that run, or have been offered their GPUs."""
        return [job_id for job_id, job in self._jobs.items() if job["nodes"]]

    @property
    def waiting_ids(self) -> list[str]:
        """Return the jobs that wait, in the stored order."""
        return [job_id for job_id, job in self._jobs.items() if not job["nodes"]]

    def is_placed(self, job_id: str) -> bool:
        """Return whether a job runs, or has been offered its GPUs."""
        return job_id in self._jobs and bool(self._jobs[job_id]["nodes"])

    def is_set_aside(self, job_id: str) -> bool:
        """Return whether a job is set aside, so that the scheduler skips it."""
        return bool(self._jobs[job_id]["turn"]["aside"])

    def dependencies_of(self, job_id: str) -> tuple[str, ...]:
        """Return the jobs for which this one is set aside."""
        return tuple(self._jobs[job_id]["turn"].get("after", ()))

    @property
    def parents_of_jobs_on_gpus(self) -> set[str]:
        """Return the jobs from within which a job was submitted that has GPUs now."""
        on_gpus = (job for job in self._jobs.values() if job["nodes"] and job["nodes"][0]["gpus"])
        return {job["turn"]["parent"] for job in on_gpus if "parent" in job["turn"]}

    @property
    def supervisors_of_children(self) -> set[Process]:
        """Return the `run` of each job that was submitted from within another."""
        turns = (job["turn"] for job in self._jobs.values() if "parent" in job["turn"])
        return {process for turn in turns if (process := Process.parse(turn["process"]))}

    def belongs_to(self, job_id: str, process: Process | None) -> bool:
        """Return whether a job is there, and is dispatched to this process."""
        return job_id in self._jobs and self._jobs[job_id]["turn"]["process"] == str(process)

    def shows_running(self, job: Job) -> bool:
        """Return whether a job is stored as accepted, with exactly the grants that it has."""
        stored = self._jobs[job.id]
        return bool(stored["turn"]["taken"]) and stored["nodes"] == [grant.to_dict() for grant in job.grants]

    def preempted_for(self, job_id: str) -> str | None:
        """Return the job for which this one has been told to end, if any."""
        other = self._jobs.get(job_id, {}).get("preempted_for")
        return str(other) if other else None
