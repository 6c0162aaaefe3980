"""Run the transactions on a process's own jobs: submit them, accept their offers, and release them.

The caller hands in its `OwnJobs`, and finds them updated afterwards. Nothing calls back into the caller. The process is
the authority on its jobs, so each `sync` first makes the ledger agree with what the process knows.
"""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import NamedTuple

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError, RverifyError
from rverify.local.ledger.admission import admit
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.offers import Narrowed, narrow, place_privately
from rverify.local.ledger.own_jobs import OwnJob, OwnJobs
from rverify.local.ledger.reasons import why_waiting
from rverify.local.ledger.reconcile import ending_of
from rverify.local.ledger.state import State
from rverify.local.ledger.submission import EXIT_DENIED, EXIT_NO_ROOM, CommandLine, NotPlacedError
from rverify.local.ledger.temporary_limits import Limits
from rverify.local.ledger.view import LedgerView
from rverify.local.liveness.sockets import list_sockets
from rverify.local.machine.socket_text import socket_text, socket_text_on_machine
from rverify.local.store.job_record import JobRecord, working_directory
from rverify.local.store.pruning import prune_if_due
from rverify.local.store.registration import JobRegistration
from rverify.local.store.stored_jobs import DECLINED, NARROWED, Dispatch, write_job
from rverify.local.system.lock import LockTimeouts
from rverify.local.system.marks import mark_of
from rverify.placement.model.job import Job
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule.commands import PinJob
from rverify.placement.schedule.decisions import Cancelled, Denied, Queued

_BRIEF_TIMEOUTS = LockTimeouts(stopped=1, stuck=2, total=5)
_NO_WAIT = LockTimeouts(total=0)


class Submitted(NamedTuple):
    """The result of a process's first submission."""

    own: OwnJob
    reason: Reason | None  # why it did not start at once
    warnings: list[str]


def submit_first(ledger: Ledger, own_jobs: OwnJobs, command: CommandLine, *, with_log: bool) -> Submitted:
    """Admit the caller, submit its first job, and start that if there is room.

    Raise NotPlacedError if the job is denied, or may not wait. It then leaves nothing behind but its events.
    """
    submission = own_jobs.submission
    refusal_events: list[Denied | Queued | Cancelled] = []

    def act(state: State) -> Submitted:
        change = _JobChanges(ledger, own_jobs, state)
        warnings = change.admit_caller()
        own = change.submit(command, with_log=with_log)
        if isinstance(own, Denied):
            refusal_events.append(own)
            raise NotPlacedError(own.reason, EXIT_DENIED, submission.withheld)
        change.accept_offers()
        if own.has_started:
            return Submitted(own, None, warnings)
        reason = why_waiting(state, own.job, Explainer(state.engine, state.now))
        if not submission.wait:
            refusal_events.extend((Queued(own.job), Cancelled(own.job)))
            raise NotPlacedError(reason, EXIT_NO_ROOM, submission.withheld)
        return Submitted(own, reason, warnings)

    def log_refusal(state: State) -> None:
        job_id = _JobChanges(ledger, own_jobs, state).new_job(command).id
        state.log(event._replace(job=event.job._replace(id=job_id)) for event in refusal_events)

    try:
        submitted = ledger.transact(act, fallback_node=submission.node, own_ids=own_jobs.by_id)
    except NotPlacedError:
        # The error has rolled back the caller's topology and limits, so the events need a transaction of their own.
        with contextlib.suppress(RverifyError, OSError):  # there may be no ledger yet
            ledger.transact(log_refusal, timeouts=_BRIEF_TIMEOUTS)
        raise
    _after_submission(ledger, own_jobs, submitted.own.registration)
    return submitted


def _after_submission(ledger: Ledger, own_jobs: OwnJobs, registration: JobRegistration) -> None:
    """Do the slow parts of a submission, which need no lock."""
    if registration.log is not None:  # it is detached, so its caller is about to rely on it
        registration.sync()
    if registration.record.rerun_of and own_jobs.submission.rerun_of:
        own_jobs.submission.rerun_of.forget_saved_run()
    prune_if_due(ledger.directory)


def register_list(ledger: Ledger, own_jobs: OwnJobs, command: CommandLine) -> JobRegistration:
    """Give a list of commands an id, a record and a log, as a job has. It holds nothing, and is not in the queue."""

    def act(state: State) -> JobRegistration:
        change = _JobChanges(ledger, own_jobs, state)
        return change.register(change.new_job(command), command, with_log=True, is_list=True)

    return ledger.transact(act, own_ids=own_jobs.by_id)


def sync(ledger: Ledger, own_jobs: OwnJobs, *, wait_for_lock: bool) -> LedgerView:
    """Release finished jobs, accept offers and submit the backlog, all in one transaction."""

    def act(state: State) -> LedgerView:
        change = _JobChanges(ledger, own_jobs, state)
        for own in own_jobs.all:
            if own.is_over:
                change.release(own)
            else:
                own.registration.restore_files()
                change.correct_entry(own)
        change.accept_offers()
        while own_jobs.can_submit_more:
            change.submit_from_backlog()
            change.accept_offers()
        return LedgerView(state)

    timeouts = _BRIEF_TIMEOUTS if wait_for_lock else _NO_WAIT
    try:
        return ledger.transact(act, fallback_node=own_jobs.submission.node, own_ids=own_jobs.by_id, timeouts=timeouts)
    finally:
        # If the transaction failed, let go of the finished jobs anyway. The next one will find them dead.
        for own in own_jobs.all:
            if own.is_over:
                del own_jobs.by_id[own.id]
                own.registration.close()


class _JobChanges:
    """The steps of one transaction. A step that changes `own_jobs` or a file adds its undo to `state.on_rollback`."""

    def __init__(self, ledger: Ledger, own_jobs: OwnJobs, state: State) -> None:
        self._ledger = ledger
        self._directory = ledger.directory
        self._own_jobs = own_jobs
        self._submission = own_jobs.submission
        self._state = state

    # Submitting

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

    def submit(self, command: CommandLine, *, with_log: bool) -> OwnJob | Denied:
        """Queue and register a job, unless the engine denies it."""
        state = self._state
        job = self.new_job(command)
        policy = self._submission.policy
        limits = [policy.limits] if policy and policy.limits else []
        self._add_limits(job.id, limits)
        narrowed = self._narrowed_request()
        narrowed.request.require_memory_units(state.engine.policy)
        decision = state.submit(job._replace(request=narrowed.request), Dispatch(self._own_jobs.process))
        if isinstance(decision, Denied):
            return decision
        job = state.engine.waiting[job.id]
        # A job that fits only under other callers' limits would wait for ever once those had lapsed, so it keeps them.
        has_limits_of_others = any(given not in limits for given in state.limits.in_force)
        if has_limits_of_others and not state.fits_under(job, limits):
            limits = state.limits.in_force
            self._add_limits(job.id, limits)
        if self._submission.pin is not None:
            state.apply(self._pin_command(job.id))
        own = OwnJob(command, job, self.register(job, command, with_log=with_log), narrowed, limits)
        self._own_jobs.by_id[job.id] = own
        state.on_rollback.append(partial(self._own_jobs.by_id.pop, job.id))
        return own

    def submit_from_backlog(self) -> None:
        """Submit the next command of a list. A denial drops the whole backlog, since all have the same request."""
        backlog = self._own_jobs.backlog
        command = backlog.popleft()
        self._state.on_rollback.append(partial(backlog.appendleft, command))
        result = self.submit(command, with_log=False)
        if isinstance(result, Denied):
            self._give_up_backlog(NotPlacedError(result.reason, EXIT_DENIED, self._submission.withheld))

    def _give_up_backlog(self, refusal: NotPlacedError) -> None:
        own_jobs = self._own_jobs
        dropped = list(own_jobs.backlog)

        def undo() -> None:
            own_jobs.backlog.extend(dropped)
            own_jobs.backlog_refusal = None

        own_jobs.backlog.clear()
        own_jobs.backlog_refusal = refusal
        self._state.on_rollback.append(undo)

    def new_job(self, command: CommandLine) -> Job:
        """Return a new job from the caller's template. Ids that a job, record, log or pipe still has are skipped."""
        within = self._directory.within
        while True:
            number = self._state.take_job_number(self._submission.min_job_number)
            job_id = f"{within}.{number}" if within else str(number)
            if not self._is_in_use(job_id):
                break
        uid = os.geteuid()
        return self._submission.template._replace(
            id=job_id,
            name=command.name,
            user=uid,
            user_name=name_of_uid(uid),
            submitted=self._state.now,
            sequence=number,
        )

    def register(self, job: Job, command: CommandLine, *, with_log: bool, is_list: bool = False) -> JobRegistration:
        """Create a job's pipe, socket, record and log."""
        is_line = bool(command.line_number)  # `rerun` takes a line's options and environment from its list
        saved_run = None if is_line else self._submission.saved_run
        rerun_of = None if is_line else self._submission.rerun_of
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

    def _add_limits(self, job_id: str, limits: list[Limits]) -> None:
        for given in limits:
            self._state.add_limits(job_id, given)

    def _pin_command(self, job_id: str) -> PinJob:
        return PinJob(job_id, gpus=str(self._submission.pin), wait=True)

    # Correcting and releasing

    def correct_entry(self, own: OwnJob) -> None:
        """Make the ledger's entry for a job agree with what this process knows. It may be missing, or forged."""
        state = self._state
        self._update_share(own)
        dispatch = Dispatch(self._own_jobs.process, accepted=own.has_started)
        stored = state.job(own.id)
        stored_dispatch = state.dispatches.get(own.id)
        if stored is own.job and stored_dispatch == dispatch:
            return  # no other process has written the ledger since this one did
        self._add_limits(own.id, own.limits)
        if self._must_stay_aside(own, dispatch):
            return
        job = _corrected(own, stored)
        if stored is None or stored_dispatch != dispatch or write_job(stored) != write_job(job):
            state.put(job, dispatch)
        if stored is None and not own.has_started and self._submission.pin is not None:
            with contextlib.suppress(InputError):  # the pin may have been lost with the job; this is no new event
                state.engine.apply(self._pin_command(own.id), state.now)

    def _update_share(self, own: OwnJob) -> None:
        """Give a waiting job that names no share the one of the present policy, as the engine does with its copy."""
        if own.has_started:
            return
        request = self._state.engine.resolved(own.job.request)
        if request != own.job.request:
            own.job = own.job._replace(request=request)

    def _must_stay_aside(self, own: OwnJob, dispatch: Dispatch) -> bool:
        """Return whether this process has set a job aside, and it still could not start."""
        stored_dispatch = self._state.dispatches.get(own.id)
        if stored_dispatch is None or not stored_dispatch.aside:
            return False
        is_for_the_same_cause = stored_dispatch == dispatch._replace(aside=self._cause_to_set_aside(own))
        return is_for_the_same_cause and place_privately(self._state, own.job, None, own.narrowed) is None

    def release(self, own: OwnJob) -> None:
        """Release a job that is over. It stays in the ledger while any orphan of it still holds its pipe."""
        state = self._state
        if own.has_started:
            self.correct_entry(own)  # so that it enters the history as it really was
        outcome = own.outcome
        if outcome and not self._directory.job_files.exists(own.id):
            own.registration.write_outcome(outcome)
        own.registration.close()
        if not self._directory.pipes.is_held(own.id):
            means = own.meter.note_end(own.job, state.now)
            measured = {gpu_id: mean for (_rank, gpu_id), mean in means.items()}
            state.remove(
                own.id, measured, preempted=outcome.state == "preempted" if outcome else None, ending=ending_of(outcome)
            )
        del self._own_jobs.by_id[own.id]
        state.on_rollback.append(partial(self._own_jobs.by_id.update, {own.id: own}))

    # Starting

    def accept_offers(self) -> None:
        """Schedule, and accept or decline each offer to a job of this process."""
        offered = self._schedule()
        if not offered:
            return
        location = self._state.other_directories.own_location
        # The machine's lock keeps two state directories from starting jobs at once. A made-up node needs none.
        lock = self._own_jobs.machine_lock.held(location.machine) if location else contextlib.nullcontext()
        with lock:
            while offered:  # accepting or declining one offer can change the others
                self._answer_offer(offered[0])
                offered = self._schedule()

    def _schedule(self) -> list[OwnJob]:
        """Let the engine make its offers, and return this process's jobs that have one."""
        self._state.schedule(self._own_jobs.by_id)
        self._own_jobs.competitors = self._state.other_directories.holdings
        return [own for own in self._own_jobs.waiting if own.id in self._state.engine.running]

    def _answer_offer(self, own: OwnJob) -> None:
        """Accept the GPUs that a job is offered, or put it back in the queue if it may not have them."""
        state = self._state
        process = self._own_jobs.process
        self._update_share(own)
        waiting = own.job
        offer = state.engine.running[own.id]

        # 1. Check the offer. That is needless if this transaction made it, from the real request, with no own rules.
        is_own_offer = state.offered.get(own.id) is offer and offer.request == waiting.request
        if is_own_offer and not own.narrowed.has_own_rules:
            placed: Job | None = offer
        else:
            placed = place_privately(state, waiting, offer, own.narrowed)
        if placed is None:
            state.put(waiting, Dispatch(process, aside=self._cause_to_set_aside(own)))
            return
        started = _with_preemptions_of(placed, offer)

        def step_back() -> None:
            own.job = waiting
            own.registration.publish(socket_text(waiting))

        # 2. Publish what the job holds, and step back if a job of another state directory has started meanwhile.
        if not self._publish_start(own, started):
            step_back()
            state.put(_with_preemptions_of(waiting, offer), Dispatch(process))
            return

        # 3. Accept.
        state.on_rollback.append(step_back)
        state.accept(started, Dispatch(process, accepted=True))
        own.registration.write_start(started.start, started.grants[0].gpus)
        state.on_rollback.append(partial(own.registration.write_start, None))
        own.job = started
        own.node_type = state.node_type

    def _publish_start(self, own: OwnJob, started: Job) -> bool:
        """Put what a job holds in its socket, and return whether no new competitor has turned up by then."""
        state = self._state
        before = state.other_directories
        if before.own_location is None:  # on a made-up node there are no competitors
            own.registration.publish(socket_text(started))
            return True
        mark = mark_of(self._directory.origin, own.id)
        own.registration.publish(socket_text_on_machine(started, state.node_type, before.own_location, mark))
        after = self._ledger.monitor.other_directories(state.node, list_sockets())
        if set(after.holdings) <= set(before.holdings):
            return True
        state.set_other_directories(after)
        return False

    def _cause_to_set_aside(self, own: OwnJob) -> str | None:
        """Return why to set aside a job that cannot take its offer, or None if it should just wait again.

        Two callers can disagree on which GPU processes are foreign, and on which other directories compete. Unless it
        is set aside, the job would be offered the same GPU again and again, and block a caller that can use it.
        """
        if own.narrowed.max_sessions:
            return NARROWED
        has_foreign_use = any(condition.foreign_memory for condition in self._state.engine.conditions_of(0).values())
        if own.narrowed.has_own_rules or self._state.other_jobs or has_foreign_use:
            return DECLINED
        return None


def _corrected(own: OwnJob, stored: Job | None) -> Job:
    """Return a job as its process knows it, plus the stored entry's offer and preemptions, which the queue decides."""
    if stored is None:
        return own.job
    if own.has_started or not stored.grants:
        return _with_preemptions_of(own.job, stored)
    if stored.preempted_for:  # an offer that was preempted before it was accepted; the job just waits again
        return own.job
    # The offer is kept, to be checked when it is answered.
    return _with_preemptions_of(own.job, stored)._replace(start=stored.start, end=stored.end, grants=stored.grants)


def _with_preemptions_of(job: Job, stored: Job) -> Job:
    """Return a job with the preemptions that the queue has decided for it. It is the same object if none is new."""
    if job.preempted_for == stored.preempted_for and job.victims == stored.victims:
        return job
    return job._replace(preempted_for=stored.preempted_for, victims=stored.victims)
