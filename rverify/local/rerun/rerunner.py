"""Choose the jobs to queue again, and queue each after those that it depends on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from rverify.base.accounts import name_of_uid
from rverify.base.atomic import discard_file
from rverify.base.errors import InputError, RverifyError
from rverify.base.text import natural_key
from rverify.formats.batch_options import EXIT_CANCELLED
from rverify.local.jobs import JobHandle
from rverify.local.ledger.admin import view_as_stored
from rverify.local.ledger.ledger import Ledger
from rverify.local.listing.rows import current_row, list_jobs, live_jobs
from rverify.local.rerun.launch import launch
from rverify.local.rerun.successors import jobs_to_wait_for, latest_run, lines_left
from rverify.local.store.cancel_requests import CancelRequest, is_cancel_requested
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord, Outcome
from rverify.local.store.list_files import line_of
from rverify.local.store.saved_run import SavedRun, read_saved_run
from rverify.local.store.stored_file import DamagedError
from rverify.placement.report.job_rows import ACTIVE_STATES, JobFilter


class Rerunner:
    """One call of `rerun`. Its methods yield, for each job, the new id or the error that kept it out of the queue."""

    def __init__(self, directory: StateDirectory, warn: Callable[[str], None]) -> None:
        self._directory = directory
        self._warn = warn
        self._are_named = False  # the user has named the jobs
        self._to_queue: dict[str, JobHandle] = {}
        self._queued: set[str] = set()  # the new ids

    def rerun(self, jobs: Sequence[JobHandle]) -> Iterator[str | RverifyError]:
        """Queue these jobs again. Of one that has been queued again before, the last run is meant."""
        for job in jobs:
            if job.record and job.record.user != os.geteuid():
                owner = name_of_uid(job.record.user)
                raise InputError(f"job {job.id} is {owner}'s, and only {owner} can run it again")
        self._are_named = True
        return self._queue_all(latest_run(self._directory, job) for job in jobs)

    def rerun_interrupted(self) -> Iterator[str | RverifyError]:
        """Queue the caller's interrupted jobs again, unless that has been done."""
        if not self._directory.layout.is_shared:
            self._directory.require_owner()
        jobs = []
        for row in list_jobs(self._directory, JobFilter(["interrupted"], user=os.geteuid())):
            with contextlib.suppress(InputError):  # the first release kept no records
                job = JobHandle(self._directory, row.id)
                if self._is_due(job):
                    jobs.append(job)
        return self._queue_all(jobs)

    def _is_due(self, job: JobHandle) -> bool:
        """Return whether an interrupted job has to be queued by itself."""
        record = job.record
        if record is None or record.list_id:  # a line goes with its list
            return False
        latest = latest_run(self._directory, job)
        if latest is not job:
            if latest.record and latest.record.outcome:  # until then, its submission could still be rolled back
                _forget_saved_run(job)  # which a rerun that was killed has left
            return False
        if parent := self._parent_in_charge(job, record):
            if not parent.is_alive():
                _forget_saved_run(job)
            return False
        if not job.directory.job_files.exists(job.id, "run"):
            self._warn(f"job {job.id} is left as it is: {_why_not_saved(record)}")
            return False
        return True

    def _parent_in_charge(self, job: JobHandle, record: JobRecord) -> JobHandle | None:
        """Return the job that submitted this one, if it would do so again, or has dealt with its end."""
        parent = self._find(_parent_id(record))
        if parent is None or parent.record is None or parent.record.kind == "lease":
            return None
        is_detached = job.directory.job_files.exists(job.id, "log")
        return None if is_detached and _state_of(parent) in ("done", "failed") else parent

    def _queue_all(self, jobs: Iterable[JobHandle]) -> Iterator[str | RverifyError]:
        self._to_queue = {job.id: job for job in sorted(jobs, key=lambda job: natural_key(job.id))}
        if self._to_queue:
            _discard_damaged_ledger(self._directory)
        for job_id in list(self._to_queue):
            yield from self._queue_with_dependencies(job_id)

    def _queue_with_dependencies(self, job_id: str) -> Iterator[str | RverifyError]:
        """Queue a job, unless that has been tried. Its dependencies go first, though a rerun has a higher id."""
        job = self._to_queue.pop(job_id, None)
        if job is None:
            return
        for dependency_id in job.record.after if job.record else ():
            if dependency := self._find(dependency_id):
                for awaited in jobs_to_wait_for(self._directory, dependency):
                    yield from self._queue_with_dependencies(awaited.id)
        try:
            new_id = self._queue(job)
        except InputError as error:
            # The user may have named an earlier run of it.
            origin = f", the rerun of job {job.record.rerun_of}," if job.record and job.record.rerun_of else ""
            yield InputError(f"job {job_id}{origin} is not queued again: {error}")
            return
        if new_id:
            self._queued.add(new_id)
            yield new_id

    def _queue(self, job: JobHandle) -> str | None:
        """Queue one job, and return its new id, or None if there is nothing to do. Raise InputError on failure."""

        def warn(message: str) -> None:
            self._warn(f"job {job.id}: {message}")

        record = job.record
        state = current_row(job.directory, record).state if record else "running"
        if record is None or state in ACTIVE_STATES:
            raise InputError(f"it is still {state}")
        if record.kind == "list" and not self._has_lines_to_run(job, warn):
            return None
        saved = self._saved_run_of(job, record)
        after = self._dependencies_of(job, record, warn) if saved else None
        new_id = None
        if saved and after is not None:
            new_id = launch(record, saved, after, self._directory.path, warn)
        if new_id is None and self._are_named:
            raise InputError(f"another `rerun` has just queued it, as job {latest_run(self._directory, job).id}")
        return new_id

    def _has_lines_to_run(self, job: JobHandle, warn: Callable[[str], None]) -> bool:
        # If only the list's own `run` was killed, its lines go on.
        if running := [row.id for row in live_jobs(job.directory) if row.list_id == job.id and row.exit_status is None]:
            raise InputError(f"its lines still run as jobs {', '.join(running)}. Wait for them, or cancel them")
        left = lines_left(self._directory, job)
        if not left.is_input_complete:
            warn("it ended before its input did, so the lines that it had not read yet are missing")
        if not left.lines:
            warn("no line of it is left to run")
            if not self._are_named:
                _forget_saved_run(job)
        return bool(left.lines)

    def _saved_run_of(self, job: JobHandle, record: JobRecord) -> SavedRun | None:
        """Return how to submit a job, or None if another `rerun` has just done so. A line becomes a job of its own."""
        files = job.directory.job_files
        saved = read_saved_run(files, record.list_id or record.id)
        if saved is None:
            if latest_run(self._directory, job) is not job:
                return None
            raise InputError(_why_not_saved(record))
        if record.list_id is None:
            return saved
        options = {flag: values for flag, values in saved.options.items() if flag != "--each"}
        command = ["/bin/sh", "-c", "--", os.fsdecode(line_of(files, record).command)]
        return saved._replace(options={**options, "--name": [record.name]}, command=command)

    def _dependencies_of(self, job: JobHandle, record: JobRecord, warn: Callable[[str], None]) -> list[str] | None:
        """Return the jobs that the new one has to wait for, or None if the job is cancelled since one has failed."""
        after = []
        for dependency_id in record.after:
            dependency = self._find(dependency_id)
            if dependency is None:
                if record.start is None and not self._are_named:
                    raise InputError(
                        f"it waited for job {dependency_id}, which is no longer on record. "
                        f"To run it all the same: rverify rerun {job.id}"
                    )
                continue
            for awaited in jobs_to_wait_for(self._directory, dependency):
                state = _state_of(awaited)
                if awaited.id in self._queued:
                    after.append(awaited.id)
                elif "done" in (_state_of(dependency), state):
                    continue
                elif state in ACTIVE_STATES:
                    after.append(awaited.id)
                elif self._are_named or state == "interrupted":
                    raise InputError(f"it runs after job {awaited.id}, whose state is {state}. Queue that again first")
                else:
                    warn(f"it is cancelled, since it runs after job {awaited.id}, whose state is {state}")
                    give_up(job)
                    return None
        return after

    def _find(self, job_id: str) -> JobHandle | None:
        try:
            return JobHandle(self._directory, job_id)
        except InputError:
            return None


def give_up(job: JobHandle) -> bool:
    """Make an interrupted job a cancelled one, and return whether it was such a job. The caller may cancel it."""
    record = job.record
    if record is None or _state_of(job) != "interrupted":
        return False
    if record.user != os.geteuid():  # only its user can write its record
        CancelRequest(job.directory.layout, record).close()
        return is_cancel_requested(job.directory.layout, record)
    files = job.directory.job_files
    last_alive = files.modified(job.id)
    files.write(record._replace(outcome=Outcome("cancelled", EXIT_CANCELLED, record.start, last_alive)))
    os.utime(files.path(job.id, "json"), (last_alive, last_alive))  # `usage` goes by that
    return True


def _state_of(job: JobHandle) -> str:
    if job.record is None:
        return "running"  # or it would not have been found
    if job.record.outcome:
        return job.directory.job_files.final_state(job.record)
    return current_row(job.directory, job.record).state


def _parent_id(record: JobRecord) -> str:
    """Return the id of the job that submitted this one, or an empty string."""
    return record.parent or record.id.rpartition(".")[0]


def _forget_saved_run(job: JobHandle) -> None:
    discard_file(job.directory.job_files.path(job.id, "run"))


def _why_not_saved(record: JobRecord) -> str:
    if record.kind == "lease":
        return "it is a lease, which only its own program can take again"
    if record.name == "calibrate" and record.command.startswith("rverify calibrate "):
        return "it held a GPU for `rverify calibrate`. Run that command again"
    if record.directory is None:
        return "an earlier release ran it, and did not store its environment"
    if record.list_id:
        return f"its list, job {record.list_id}, keeps no environment: it was queued again, or succeeded a day ago"
    has_succeeded = record.outcome is not None and record.outcome.state == "done"
    if _parent_id(record) and not has_succeeded:
        return f"it was left to job {_parent_id(record)}, which submitted it, and its environment is no longer stored"
    return "its environment is no longer stored. That of a job that succeeded is kept for a day"


def _discard_damaged_ledger(directory: StateDirectory) -> None:
    """Remove a ledger.json that a loss of power has torn, as `run` would ask the user to. At boot nobody is there."""
    ledger_path = directory.json_files.ledger_path
    try:
        view_as_stored(Ledger(directory))
    except DamagedError as error:
        if error.source != str(ledger_path):
            raise
        discard_file(ledger_path)
