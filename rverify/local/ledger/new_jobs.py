"""Admit a caller, and queue and register its new jobs, within a transaction of `job_changes`."""

from __future__ import annotations

import os
from functools import partial

from rverify.base.accounts import name_of_uid
from rverify.local.ledger.admission import admit
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.offers import Narrowed, narrow
from rverify.local.ledger.own_jobs import OwnJob, OwnJobs
from rverify.local.ledger.parents import deadlock_reason, without_parents_resources, would_deadlock
from rverify.local.ledger.state import State
from rverify.local.ledger.submission import EXIT_DENIED, CommandLine, NewList, NotPlacedError
from rverify.local.ledger.temporary_limits import Limits
from rverify.local.liveness.job_ids import job_number
from rverify.local.machine.socket_text import socket_text
from rverify.local.store.job_record import JobRecord, working_directory
from rverify.local.store.registration import JobRegistration
from rverify.placement.model.job import Job
from rverify.placement.model.policy import Policy
from rverify.placement.schedule.decisions import Cancelled, Denied, Ending, Queued


class Refusal(Exception):
    """A job is not placed. `events` are to be logged, and `error` is for the caller."""

    def __init__(self, error: NotPlacedError, *events: Denied | Queued | Cancelled) -> None:
        super().__init__(error)
        self.error = error
        self.events = events


class NewJobs:
    """The submissions of one transaction. A step that changes `own_jobs` or a file adds its undo to `on_rollback`."""

    def __init__(self, ledger: Ledger, own_jobs: OwnJobs, state: State) -> None:
        self._ledger = ledger
        self._directory = ledger.directory
        self._own_jobs = own_jobs
        self._submission = own_jobs.submission
        self._state = state

    def admit_caller(self) -> list[str]:
        """Check the caller and its topology against the ledger, and return the warnings that it is to see."""
        ledger = self._ledger
        warnings = admit(
            self._state,
            self._submission,
            self._directory,
            ledger.monitor,
            is_new_ledger=ledger.stored_node() is None,
            is_default_directory=ledger.is_default,
        )
        if ledger.policy_error:
            warnings.append(f"policy-refused: the last good policy stays in force, because {ledger.policy_error}")
        for failure in ledger.health.failures:
            warnings.append(f"driver-failed: {failure}, so each GPU counts as it was last found")
        return warnings

    def submit(self, command: CommandLine, *, with_log: bool) -> OwnJob:
        """Queue and register a job, or raise Refusal."""
        return self._own(command, *self._enqueue(command), with_log=with_log)

    def start_list(self, new_list: NewList, *, with_logs: bool) -> None:
        """Register a list, and submit the first line of the backlog if there is one. Raise Refusal if it is denied."""
        own_jobs = self._own_jobs
        first = self._take_from_backlog() if own_jobs.backlog else None
        queued = self._enqueue(first) if first else None  # before any file is made, since it may be denied
        whole_list = self.new_job(new_list.command)
        self._state.on_rollback.append(partial(self._directory.job_files.remove, whole_list.id))
        self._directory.layout.make_own_folder("jobs")
        new_list.store_lines(whole_list.id)
        own_jobs.list_registration = self.register(whole_list, new_list.command, with_log=with_logs, is_list=True)
        if first and queued:
            self._own(first, *queued, with_log=with_logs)

    def submit_from_backlog(self) -> None:
        """Submit the next command of a list. A denial drops the whole backlog, since all have the same request."""
        whole_list = self._own_jobs.list_registration
        try:
            self.submit(self._take_from_backlog(), with_log=whole_list is not None and whole_list.log is not None)
        except Refusal as refusal:
            self._give_up_backlog(refusal.error)

    def _take_from_backlog(self) -> CommandLine:
        backlog = self._own_jobs.backlog
        command = backlog.popleft()
        self._state.on_rollback.append(partial(backlog.appendleft, command))
        return command

    def _enqueue(self, command: CommandLine) -> tuple[Job, list[Limits]]:
        """Put a new job in the queue, and return it with the temporary limits that it keeps. Raise Refusal if not."""
        state = self._state
        job = self.new_job(command)
        policy = self._submission.policy
        limits = [policy.limits] if policy and policy.limits else []
        self._state.add_limits(job.id, limits)
        request = self._narrowed_request().request
        request.require_memory_units(state.engine.policy)
        decision = state.submit(job._replace(request=request), self._own_jobs.dispatch())
        if isinstance(decision, Denied):
            raise Refusal(NotPlacedError(decision.reason, EXIT_DENIED, self._submission.withheld), decision)
        job = state.engine.waiting[job.id]
        # A job that fits only under other callers' limits would wait for ever once those had lapsed, so it keeps them.
        has_limits_of_others = any(given not in limits for given in state.limits.in_force)
        if has_limits_of_others and not state.fits_under(job, limits):
            limits = state.limits.in_force
            self._state.add_limits(job.id, limits)
        if self._submission.parent:
            job = self._without_deadlock(job, self._submission.parent)
        if self._submission.pin is not None:
            state.apply(self._submission.pin_command(job.id))
        if awaited := self._own_jobs.dependencies.job_ids:
            state.put(job, self._own_jobs.dispatch().with_dependencies(awaited))
        return job, limits

    def _without_deadlock(self, job: Job, parent_id: str) -> Job:
        """Return a child that can start. If it must, it uses its parent's cores and the like. Raise Refusal if not."""
        state = self._state
        if would_deadlock(state.engine, state.dispatches, job, state.now):
            job = job._replace(request=without_parents_resources(job.request, state.engine.running[parent_id]))
            state.put(job, self._own_jobs.dispatch())
            if would_deadlock(state.engine, state.dispatches, job, state.now):
                state.remove(job.id, ending=Ending())
                reason = deadlock_reason(job, state.engine.running[parent_id])
                raise Refusal(NotPlacedError(reason, EXIT_DENIED), Denied(job, reason))
        return job

    def _own(self, command: CommandLine, job: Job, limits: list[Limits], *, with_log: bool) -> OwnJob:
        """Register a job that has just been queued, and add it to this process's jobs."""
        own = OwnJob(command, job, self.register(job, command, with_log=with_log), self._narrowed_request(), limits)
        self._own_jobs.by_id[job.id] = own
        self._state.on_rollback.append(partial(self._own_jobs.by_id.pop, job.id))
        return own

    def _give_up_backlog(self, refusal: NotPlacedError) -> None:
        own_jobs = self._own_jobs
        dropped = list(own_jobs.backlog)

        def undo() -> None:
            own_jobs.backlog.extend(dropped)
            own_jobs.backlog_refusal = None

        own_jobs.backlog.clear()
        own_jobs.backlog_refusal = refusal
        self._state.on_rollback.append(undo)

    def take_job_id(self) -> str:
        """Return the next id. Those that a job, record, log or pipe still has are skipped."""
        within = self._directory.within
        while True:
            number = self._state.take_job_number(self._submission.min_job_number)
            job_id = f"{within}.{number}" if within else str(number)
            if not self._is_in_use(job_id):
                return job_id

    def new_job(self, command: CommandLine) -> Job:
        """Return a new job from the caller's template."""
        job_id = self.take_job_id()
        uid = os.geteuid()
        return self._submission.template._replace(
            id=job_id,
            name=command.name,
            user=uid,
            user_name=name_of_uid(uid),
            submitted=self._state.now,
            sequence=job_number(job_id),
        )

    def register(self, job: Job, command: CommandLine, *, with_log: bool, is_list: bool = False) -> JobRegistration:
        """Create a job's pipe, socket, record and log."""
        whole_list = None if is_list else self._own_jobs.list_registration
        saved_run = None if whole_list else self._submission.saved_run  # `rerun` takes a line's from its list
        rerun_of = None if whole_list else self._submission.rerun_of
        if rerun_of:
            rerun_of.claim(job.id, self._directory.job_files)
        kind = "job" if command.argv else "lease"
        record = JobRecord(
            id=job.id,
            name=job.name,
            command=command.text,
            user=os.geteuid(),
            submitted=job.submitted,
            supervisor=self._own_jobs.process,
            kind="list" if is_list else kind,
            directory=working_directory(),
            rerun_of=rerun_of.job_id if rerun_of else None,
            grace=self._submission.batch.grace,
            after=() if whole_list else tuple(self._submission.batch.after),
            parent=self._submission.parent,
            list_id=whole_list.record.id if whole_list else None,
        )
        registration = JobRegistration(self._directory, record, socket_text(job), with_log, saved_run)
        self._state.on_rollback.append(registration.withdraw)
        return registration

    def _is_in_use(self, job_id: str) -> bool:
        files = self._directory.job_files
        has_files = files.exists(job_id) or files.exists(job_id, "log")
        return has_files or self._state.job(job_id) is not None or self._directory.pipes.user_of(job_id) is not None

    def _narrowed_request(self) -> Narrowed:
        """Return the caller's request with its flags applied. It is cached until the node or the policy changes."""
        narrowed = self._own_jobs.narrowed
        if narrowed is None or narrowed.node_type is not self._state.node_type:
            flags = Policy()
            if policy := self._submission.policy:
                flags = policy.whole if self._state.rules.standing else policy.flags
            narrowed = narrow(self._submission.template.request, flags, self._state)
            self._own_jobs.narrowed = narrowed
        return narrowed
