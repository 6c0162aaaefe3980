"""Run the transactions on a process's own jobs: submit them, accept their offers, and release them.

The caller hands in its `OwnJobs`, and finds them updated afterwards. Nothing calls back into the caller. The process is
the authority on its jobs, so each `sync` first makes the ledger agree with what the process knows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from rverify.base.errors import InputError, RverifyError
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.new_jobs import NewJobs, Refusal
from rverify.local.ledger.offers import place_privately
from rverify.local.ledger.own_jobs import OwnJob, OwnJobs
from rverify.local.ledger.reasons import why_waiting
from rverify.local.ledger.reconcile import ending_of
from rverify.local.ledger.state import State
from rverify.local.ledger.submission import EXIT_NO_ROOM, CommandLine, NewList, NotPlacedError
from rverify.local.ledger.view import LedgerView
from rverify.local.liveness.sockets import list_sockets
from rverify.local.machine.socket_text import socket_text, socket_text_on_machine
from rverify.local.store.job_record import Outcome
from rverify.local.store.pruning import prune_if_due
from rverify.local.store.registration import JobRegistration
from rverify.local.store.stored_jobs import DECLINED, NARROWED, Dispatch, write_job
from rverify.local.system.lock import LockTimeouts
from rverify.local.system.marks import mark_of
from rverify.placement.model.job import Job
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule.commands import PinExpected
from rverify.placement.schedule.decisions import Cancelled, Queued

_Result = TypeVar("_Result")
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

    def act(state: State) -> Submitted:
        new_jobs = NewJobs(ledger, own_jobs, state)
        warnings = new_jobs.admit_caller()
        own = new_jobs.submit(command, with_log=with_log)
        _JobChanges(ledger, own_jobs, state).accept_offers()
        if own.has_started:
            return Submitted(own, None, warnings)
        reason = why_waiting(state, own.job, Explainer(state.engine, state.now))
        if not submission.wait:
            error = NotPlacedError(reason, EXIT_NO_ROOM, submission.withheld)
            raise Refusal(error, Queued(own.job), Cancelled(own.job))
        return Submitted(own, reason, warnings)

    submitted = _first_transaction(ledger, own_jobs, act)
    _after_submission(ledger, own_jobs, submitted.own.registration)
    return submitted


def submit_list(ledger: Ledger, own_jobs: OwnJobs, new_list: NewList, *, with_logs: bool) -> list[str]:
    """Admit the caller, register its list, and submit the first line if one has been read. Return the warnings.

    A list has an id, a record and perhaps a log, as a job has. It holds nothing, and is not in the queue.
    """

    def act(state: State) -> list[str]:
        new_jobs = NewJobs(ledger, own_jobs, state)
        warnings = new_jobs.admit_caller()
        new_jobs.start_list(new_list, with_logs=with_logs)
        _JobChanges(ledger, own_jobs, state).accept_offers()
        return warnings

    warnings = _first_transaction(ledger, own_jobs, act)
    assert own_jobs.list_registration is not None
    _after_submission(ledger, own_jobs, own_jobs.list_registration)
    return warnings


def _first_transaction(ledger: Ledger, own_jobs: OwnJobs, act: Callable[[State], _Result]) -> _Result:
    """Run a process's first transaction. If its job is refused, log that and raise NotPlacedError."""

    def log_refusal(refusal: Refusal, state: State) -> None:
        job_id = NewJobs(ledger, own_jobs, state).take_job_id()
        state.log(event._replace(job=event.job._replace(id=job_id)) for event in refusal.events)

    own_jobs.dependencies.refresh()
    try:
        return ledger.transact(act, fallback_node=own_jobs.submission.node, own_ids=own_jobs.by_id)
    except Refusal as refusal:
        # The error has rolled back the caller's topology and limits, so the events need a transaction of their own.
        with contextlib.suppress(RverifyError, OSError):  # there may be no ledger yet
            ledger.transact(partial(log_refusal, refusal), timeouts=_BRIEF_TIMEOUTS)
        raise refusal.error from None


def _after_submission(ledger: Ledger, own_jobs: OwnJobs, registration: JobRegistration) -> None:
    """Do the slow parts of a submission, which need no lock."""
    if registration.log is not None:  # it is detached, so its caller is about to rely on it
        registration.sync()
    if registration.record.rerun_of and own_jobs.submission.rerun_of:
        own_jobs.submission.rerun_of.forget_saved_run()
    prune_if_due(ledger.directory, has_submitted=True)


def sync(ledger: Ledger, own_jobs: OwnJobs, *, wait_for_lock: bool) -> LedgerView:
    """Release finished jobs, accept offers and submit the backlog, all in one transaction."""

    def act(state: State) -> LedgerView:
        own_jobs.dependencies.refresh()  # under the lock, so as to agree with `State.tell_dependents`
        change = _JobChanges(ledger, own_jobs, state)
        for own in own_jobs.all:
            if own.ended_run:
                change.log_ended_run(own)
            if own.is_over:
                change.release(own)
            else:
                own.registration.restore_files()
                change.correct_entry(own)
        change.accept_offers()
        while own_jobs.can_submit_more:
            NewJobs(ledger, own_jobs, state).submit_from_backlog()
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
        own_jobs.follow_clock(state.boot_time)

    # Correcting and releasing

    def correct_entry(self, own: OwnJob) -> None:
        """Make the ledger's entry for a job agree with what this process knows. It may be missing, or forged."""
        state = self._state
        self._update_share(own)
        dispatch = self._own_jobs.dispatch(accepted=own.has_started).with_dependencies(
            self._own_jobs.dependencies.job_ids
        )
        stored = state.job(own.id)
        stored_dispatch = state.dispatches.get(own.id)
        if stored is own.job and stored_dispatch == dispatch:
            return  # no other process has written the ledger since this one did
        self._state.add_limits(own.id, own.limits)
        if self._must_stay_aside(own, dispatch):
            return
        job = own.job if dispatch.after else _corrected(own, stored)
        if stored is None or stored_dispatch != dispatch or write_job(stored) != write_job(job):
            state.put(job, dispatch)
        if stored is None and not own.has_started:  # its pin has been lost with it
            self._restore_pin(own)

    def _restore_pin(self, own: OwnJob) -> None:
        """Pin a waiting job again as its --pin asks. This is no new event."""
        if self._submission.pin is not None:
            with contextlib.suppress(InputError):
                command = PinExpected(self._submission.pin_command(own.id), own.job.request)
                self._state.engine.apply(command, self._state.now)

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
        if stored_dispatch is None or not stored_dispatch.aside or dispatch.after:
            return False
        is_for_the_same_cause = stored_dispatch == dispatch._replace(aside=self._cause_to_set_aside(own))
        return is_for_the_same_cause and place_privately(self._state, own.job, None, own.narrowed) is None

    def log_ended_run(self, own: OwnJob) -> None:
        """Release the GPUs of a job that is to be run again, and put it back in its old place in the queue."""
        state = self._state
        assert own.ended_run is not None
        ran, outcome = own.ended_run
        state.put(ran, self._own_jobs.dispatch(accepted=True))  # so that it enters the history as it really was
        self._remove(own, ran, outcome)
        state.add_limits(own.id, own.limits)
        state.put(own.job, self._own_jobs.dispatch())
        state.log([Queued(own.job)])
        self._restore_pin(own)
        state.on_rollback.append(partial(setattr, own, "ended_run", own.ended_run))
        own.ended_run = None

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
            self._remove(own, own.job, outcome)
            state.released.add(own.id)
        state.tell_dependents(own.id, has_succeeded=outcome is not None and outcome.state == "done")
        del self._own_jobs.by_id[own.id]
        state.on_rollback.append(partial(self._own_jobs.by_id.update, {own.id: own}))

    def _remove(self, own: OwnJob, job: Job, outcome: Outcome | None) -> None:
        """Take a job out of the ledger, and log how its run has ended."""
        measured = own.take_measured_use(job, self._state.now)
        preempted = outcome.state == "preempted" if outcome else None
        self._state.remove(own.id, measured, preempted, ending=ending_of(outcome))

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
            state.put(waiting, self._own_jobs.dispatch(aside=self._cause_to_set_aside(own)))
            return
        started = _with_preemptions_of(placed, offer)

        def step_back() -> None:
            own.job = waiting
            own.registration.publish(socket_text(waiting))

        # 2. Publish what the job holds, and step back if a job of another state directory has started meanwhile.
        if not self._publish_start(own, started):
            step_back()
            state.put(_with_preemptions_of(waiting, offer), self._own_jobs.dispatch())
            return

        # 3. Accept.
        state.on_rollback.append(step_back)
        state.accept(started, self._own_jobs.dispatch(accepted=True))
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
        conditions = self._state.engine.conditions_of(0).values()
        has_foreign_use = any(condition.outsiders_memory for condition in conditions)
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
