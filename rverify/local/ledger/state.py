"""Hold a ledger's jobs in the scheduling engine, together with what the engine does not know of them.

This module is private to the `ledger` package, so nothing else can change the queue.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from rverify.base.records import to_json
from rverify.formats.history import past_job
from rverify.local.ledger.clock_steps import moved, step_since, write_clock
from rverify.local.ledger.other_jobs import book_holdings
from rverify.local.ledger.parents import blocked_by_parents
from rverify.local.ledger.temporary_limits import Limits, TemporaryLimits
from rverify.local.machine.holdings import Holding
from rverify.local.machine.other_directories import OtherDirectories
from rverify.local.store import history
from rverify.local.store.checks import checked_count
from rverify.local.store.event_log import LogPosition
from rverify.local.store.rules import Rules, policy_digest
from rverify.local.store.stored_jobs import STOPPED, Dispatch, read_dispatch, read_job, write_job
from rverify.local.store.stored_ledger import LEDGER_VERSION
from rverify.local.store.stored_node import StoredNode
from rverify.local.system import clock
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.controls import PolicyData
from rverify.placement.model.job import Job
from rverify.placement.model.job_use import NodeUse, is_idle_too_long
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.policy import Policy, merged
from rverify.placement.model.request import ANY
from rverify.placement.model.settings import overlay_of
from rverify.placement.report.history import MeanUse, PastJob
from rverify.placement.schedule import commands, decisions
from rverify.placement.schedule.commands import Command
from rverify.placement.schedule.decisions import Decision, Ending
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

_SECONDS_TO_ACCEPT = 15
_NO_GPUS = IdSet()
_MAX_UNRECORDED = 200
_MAX_COUNTER = 10**17 - 1  # the jobs of other state directories are numbered above this


class Unrecorded(NamedTuple):
    """An ended job that enters its user's history at that user's next transaction. The field names are stored keys."""

    user: int | None
    job: PastJob


class State:
    """The content of ledger.json, loaded into an engine.

    Jobs that are set aside are not in the engine, so they reserve nothing. The engine also runs the jobs of other state
    directories, which are not among `jobs` and are never stored.

    `user_of` gives a job's user where the stored one cannot be trusted. Bad data raises ValueError, KeyError or
    TypeError. If ledger.json has not changed, a process uses the same State for its next transaction.
    """

    def __init__(
        self, data: Mapping[str, Any], node: StoredNode, rules: Rules, user_of: Callable[[str], int | None]
    ) -> None:
        self.boot_time = clock.boot_time()  # all times in here go with this
        self.begin_transaction()
        self.node = node
        self._displays = _display_gpus(node)
        self._rules = rules
        self._policy_digest = policy_digest(rules.policy.data)
        self.next_id = _read_counter(data["next_id"])
        self.log_end = LogPosition(*map(_read_counter, data["log"]))
        self.unrecorded = [Unrecorded(int(item["user"]), history.parse(item["job"])) for item in data["unrecorded"]]
        self.dispatches = {stored["id"]: read_dispatch(stored) for stored in data["jobs"]}

        # The engine's policy is the stored one, with the temporary limits laid over it.
        self.limits = TemporaryLimits({} if rules.standing else data["temporary_limits"], self.dispatches)
        self._overlays = self.limits.overlays()
        self._named_displays = IdSet()
        policy = self._policy_with(self._overlays, self._named_displays)
        live_settings = overlay_of(rules.controls.settings, NodeTable([node.node]))
        node_type = NodeType.of(node.node, policy.overlaid(live_settings))

        clock_step = step_since(data.get("clock"), self.boot_time)

        def read(stored: dict[str, Any]) -> Job:
            return moved(read_job(stored, node_type, user_of(stored["id"])), clock_step)

        jobs = {job.id: job for job in map(read, data["jobs"])}
        if len({job.sequence for job in jobs.values()}) < len(data["jobs"]):
            raise ValueError("two jobs have the same number")
        waiting = {job.id for job in jobs.values() if job.start is None}
        self.aside = {job.id: job for job in jobs.values() if job.id in waiting and self.dispatches[job.id].aside}
        in_engine = [job for job in jobs.values() if job.id not in self.aside]
        # A claim is the place that a waiting job will get once the jobs that it has preempted are gone.
        claims = [claim for claim in map(read, data["claims"]) if claim.grants and claim.id in waiting]
        # A hold or a pin lapses once its job has begun, or is gone.
        job_controls = {
            job_id: control
            for job_id, control in rules.controls.jobs.items()
            if job_id in jobs and self._has_not_begun(jobs[job_id])
        }
        controls = rules.controls._replace(jobs=job_controls)
        self.engine = Engine(Snapshot([node.node], policy, controls, in_engine, claims=claims))

        self.other_directories = OtherDirectories()
        self.other_jobs: dict[str, Holding] = {}  # by the id under which the engine runs them
        self._other_jobs_booked_under: NodeType | None = None
        self._update_policy()

    def begin_transaction(self) -> None:
        """Forget what the last transaction did."""
        self.now = self.boot_time + clock.uptime()
        self.changed = False  # ledger.json must be written
        self.decisions: list[Decision] = []  # to be logged as events
        self.offered: dict[str, Job] = {}  # by this very transaction
        self.to_wake: set[str] = set()
        self.released: set[str] = set()  # this process's jobs whose pipes it has found that nothing holds any more
        self.on_rollback: list[Callable[[], object]] = []  # called, last first, if the transaction fails
        self.uses: dict[str, NodeUse] = {}  # what the drivers' readings show of each running job; see `job_uses`
        self.next_reader: str | None = None  # set to this process, if it is to take the regular readings from now on
        self._is_scheduled = False

    def to_dict(self) -> dict[str, Any]:
        """Return the content of ledger.json."""
        return {
            "version": LEDGER_VERSION,
            "clock": write_clock(self.boot_time),
            "policy_digest": self._policy_digest,
            "jobs": [write_job(job, self.dispatches[job.id]) for job in self.jobs],
            "claims": [write_job(claim) for claim in self.engine.claims.values()],
            "temporary_limits": self.limits.to_dict(),
            "next_id": self.next_id,
            "log": list(self.log_end),
            "unrecorded": to_json(self.unrecorded),
        }

    # Queries

    @property
    def is_behind_the_clock(self) -> bool:
        """Return whether the clock has been stepped since this state was loaded, so that it must be loaded again."""
        return bool(clock.step_between(self.boot_time, clock.boot_time()))

    @property
    def topology(self) -> Topology:
        """Return the machine's topology."""
        return self.node.topology

    @property
    def node_type(self) -> NodeType:
        """Return the machine under the policy in force. It is a new object whenever either changes."""
        return self.engine.state_of(0).node_type

    @property
    def rules(self) -> Rules:
        """Return the content of rules.json, with the controls as they are now."""
        return self._rules._replace(controls=self.engine.controls)

    @property
    def jobs(self) -> list[Job]:
        """Return this directory's jobs: the running and offered, the waiting, and those that are set aside."""
        running = (job for job in self.engine.running.values() if job.id not in self.other_jobs)
        return [*running, *self.engine.waiting.values(), *self.aside.values()]

    @property
    def supervisors(self) -> dict[str, int]:
        """Return, by running job, the pid of its `run` or of the process that has the lease, if that is alive."""
        pids = {}
        for job_id, dispatch in self.dispatches.items():
            if job_id in self.engine.running and dispatch.process and dispatch.process.is_alive:
                pids[job_id] = dispatch.process.pid
        return pids

    @property
    def reserved_displays(self) -> IdSet:
        """Return the display GPUs that the policy does not enable. A job gets one only by naming it in --gpus."""
        if not self._displays:
            return IdSet()
        policy = self._policy_with(self._overlays, IdSet()).overlaid(self.engine.live_settings)
        disabled = IdSet(gpu.gpu.id for gpu in NodeType.of(self.node.node, policy).gpus if not gpu.enabled)
        return disabled & self._displays

    @property
    def is_preempting(self) -> bool:
        """Return whether a job waits for those that it has preempted, or has got their place in this transaction."""
        return bool(self.engine.claims) or any(job.victims for job in (*self.offered.values(), *self._accepted))

    @property
    def has_started_preemptible_job(self) -> bool:
        """Return whether this transaction has started a job that others may preempt."""
        return any(job.preemptible_after is not None for job in self._accepted)

    def job(self, job_id: str) -> Job | None:
        """Return a job in any state, or None if it is not there."""
        return self.engine.running.get(job_id) or self.engine.waiting.get(job_id) or self.aside.get(job_id)

    def has_begun(self, job_id: str) -> bool:
        """Return whether a job really runs. The engine counts one that is only offered as running too."""
        return job_id in self.engine.running and not self._has_not_begun(self.engine.running[job_id])

    def is_offered(self, job_id: str) -> bool:
        """Return whether the engine has started a job whose process has not accepted yet."""
        return job_id in self.engine.running and not self.has_begun(job_id)

    def is_preempted(self, job_id: str) -> bool:
        """Return whether a running job has been told to end for another."""
        return job_id in self.engine.running and self.engine.running[job_id].preempted_for is not None

    def fits_under(self, job: Job, limits: Iterable[Limits]) -> bool:
        """Return whether a job could ever run if only these temporary limits were in force."""
        policy = self._policy_with([given.policy for given in limits], self._named_displays)
        return Engine(Snapshot([self.node.node], policy, self.engine.controls)).why_denied(job) is None

    # Changes to the machine and the rules

    def apply(self, command: Command) -> Sequence[Decision]:
        """Give the engine a command, log its decisions, and return them."""
        new_decisions = self.engine.apply(command, self.now)
        self.log(new_decisions)
        self._is_scheduled = False
        return new_decisions

    def apply_admin_command(self, command: commands.OperatorCommand) -> Sequence[Decision]:
        """Apply an operator's command, such as a drain or a hold."""
        # A job that is set aside goes back into the engine, to be held or pinned. If need be, it is set aside again.
        job = self.aside.get(getattr(command, "job", ""))
        if job is None:
            return self.apply(command)
        dispatch = self.dispatches[job.id]
        self.put(job, dispatch._replace(aside=None))
        made = self.apply(command)
        if dispatch.after:
            self.put(job, dispatch)
        return made

    def log(self, made: Iterable[Decision]) -> None:
        """Add decisions to the events of this transaction."""
        for decision in made:
            self.decisions.append(decision)
            self.changed = True

    def set_rules(self, rules: Rules) -> None:
        """Replace all the rules but the controls. A new directory's first policy is not logged as a change."""
        is_first = self._rules.policy == Policy() and self.next_id == 1
        if rules.policy != self._rules.policy and not is_first:
            self.log([decisions.PolicyChanged()])
        self._rules = rules
        self._policy_digest = policy_digest(rules.policy.data)
        if rules.standing:
            self.limits = TemporaryLimits({}, ())
        self._set_policy(self.limits.overlays(), self._named_displays)

    def set_node(self, node: StoredNode) -> None:
        """Replace the machine, and remember the cards that it no longer has."""
        if node.topology is not self.node.topology and (self.node.discovered or self.node.removed):
            from rverify.local.ledger.removed_cards import with_removed_cards  # slow to import, and seldom needed

            node = with_removed_cards(node, self.node)
        self.engine.apply(commands.SetNodes([node.node]), self.now)
        self.node = node
        self._displays = _display_gpus(node)
        self._mark_changed()

    def set_other_directories(self, others: OtherDirectories) -> None:
        """Book what the jobs of other state directories hold now."""
        if others.holdings != self.other_directories.holdings:
            self._other_jobs_booked_under = None
        self.other_directories = others
        self._book_other_jobs()

    def add_limits(self, job_id: str, all_limits: Iterable[Limits]) -> None:
        """Keep a caller's limits in force while this job is there, unless a standing policy has been set."""
        if self._rules.standing:
            return
        for limits in all_limits:
            if limits not in self.limits.in_force and not self._rules.guessed:
                running = (job for job in self.jobs if self.has_begun(job.id))
                self.limits.protect(running, limits, self.node.node, self._rules.policy)
            if self.limits.add(job_id, limits):
                self.changed = True
                self._update_policy()

    # Changes to the jobs

    def take_job_number(self, minimum: int) -> int:
        """Return the next job number, which is at least `minimum`, and count it as used."""
        number = max(self.next_id, minimum)
        self.next_id = number + 1
        self.changed = True
        return number

    def submit(self, job: Job, dispatch: Dispatch) -> Decision:
        """Queue a job, or deny it. A GPU's temporarily kept lower limit is ignored in deciding on a denial."""
        self._update_policy(submitting=job)
        (decision,) = self.apply(commands.Submit(job))
        if isinstance(decision, decisions.Denied):
            self.limits.remove(job.id)
        else:
            self.dispatches[job.id] = dispatch
        return decision

    def put(self, job: Job, dispatch: Dispatch) -> None:
        """Insert or replace a job without logging an event."""
        self._drop(job.id)
        self.dispatches[job.id] = dispatch
        if dispatch.aside:
            self.aside[job.id] = job
        else:
            self.engine.apply(commands.Adopt(job), self.now)
        if not self._has_not_begun(job):
            self._forget_controls(job.id)

    def accept(self, job: Job, dispatch: Dispatch) -> None:
        """Turn an offer into a start. `job` is what was offered, or what its process has chosen instead."""
        if job is self.engine.running[job.id]:
            self.dispatches[job.id] = dispatch
            self._forget_controls(job.id)
        else:
            self.put(job, dispatch)
        self.log([decisions.Started(job, (self.engine.node_table.nodes[0],))])
        if dispatch.parent:
            self.to_wake.add(dispatch.parent)  # if it is a line of a list, that may now start another

    def remove(
        self,
        job_id: str,
        measured: Mapping[int, MeanUse] | None = None,
        preempted: bool | None = None,
        *,
        ending: Ending,
        last_alive: float | None = None,
    ) -> None:
        """Release all that a job holds, and log its end.

        Only its own process knows the `measured` use of each GPU, and whether the job was really `preempted` or had
        ended by then. A job that was found dead counts in `usage` only until it was `last_alive`.
        """
        job = self.job(job_id)
        if job is None:
            return
        if self.has_begun(job_id):
            if preempted is None:
                preempted = self.is_preempted(job_id)
            end = self.now if last_alive is None else max(min(last_alive, self.now), job.start or 0)
            use = self.uses.pop(job_id, None)
            past = past_job(self.engine, job, end, preempted=preempted, measured=measured, use=use)
            self.unrecorded = [*self.unrecorded[-_MAX_UNRECORDED:], Unrecorded(job.user, past)]
            self.log([decisions.Finished(job, ending)])
        else:
            self.log([decisions.Cancelled(job, ending)])
        self._drop(job_id)
        self._forget_controls(job_id)
        self.limits.remove(job_id)
        self._update_policy()

    def tell_dependents(self, job_id: str, *, has_succeeded: bool) -> None:
        """Wake the jobs that wait for this one. After a success they rejoin the queue before its GPUs are given out."""
        for job in list(self.aside.values()):
            dispatch = self.dispatches[job.id]
            if job_id not in dispatch.after:
                continue
            self.to_wake.add(job.id)
            if has_succeeded:
                others = tuple(other for other in dispatch.after if other != job_id)
                self.put(job, dispatch.with_dependencies(others))

    def take_unrecorded(self, uid: int) -> list[PastJob]:
        """Remove and return the ended jobs that wait to enter this user's history."""
        taken = [item.job for item in self.unrecorded if item.user == uid]
        if taken:
            self.unrecorded = [item for item in self.unrecorded if item.user != uid]
            self.changed = True
        return taken

    def schedule(self, own_ids: Container[str] = ()) -> None:
        """Offer GPUs to every job that fits. Set aside any job whose process is stopped, or is too slow to accept."""
        self._update_policy()
        self._book_other_jobs()
        self._update_idle_jobs()
        while not self._is_scheduled:  # setting a job aside frees its GPUs for another round
            self._make_offers()
            self._is_scheduled = True
            offers = [job for job in self.engine.running.values() if job.id not in own_ids and self._has_not_begun(job)]
            for job in offers:
                if self._is_unanswered(job):
                    waiting = job._replace(start=None, end=None, grants=(), preempted_for=None)
                    self.put(waiting, self.dispatches[job.id]._replace(aside=STOPPED))

    @property
    def _accepted(self) -> list[Job]:
        return [decision.job for decision in self.decisions if isinstance(decision, decisions.Started)]

    def _update_policy(self, submitting: Job | None = None) -> None:
        """Bring the engine's policy in line with the temporary limits, and with the display GPUs that jobs name."""
        overlays = self.limits.overlays(as_given=submitting is not None)
        named_displays = _NO_GPUS
        if self._displays:
            masks = {job.request.need.gpu_mask for job in (*self.jobs, submitting) if job} - {ANY}
            named_displays = IdSet.union(map(IdSet.from_mask, masks)) & self._displays
        if overlays != self._overlays or named_displays != self._named_displays:
            self._set_policy(overlays, named_displays)

    def _set_policy(self, overlays: list[PolicyData], named_displays: IdSet) -> None:
        self.engine.apply(commands.SetPolicy(self._policy_with(overlays, named_displays)), self.now)
        self._overlays = overlays
        self._named_displays = named_displays
        self._mark_changed()

    def _policy_with(self, overlays: Iterable[PolicyData], named_displays: IdSet) -> Policy:
        """Return the stored policy with these overlays on top, and with these display GPUs enabled."""
        policy = reduce(Policy.overlaid, overlays, self._rules.policy)
        if not named_displays:
            return policy
        # This rule goes first, so that a policy that disables the GPU still wins.
        enabling = {"nodes": [{"gpus": [{"ids": list(named_displays), "enabled": True}]}]}
        return Policy.from_dict(merged(enabling, policy.data))

    def _book_other_jobs(self) -> None:
        """Book the other directories' jobs anew if they have changed, or if the node or its limits have."""
        holdings = self.other_directories.holdings
        if not (self.other_jobs or holdings) or self._other_jobs_booked_under is self.node_type:
            return
        snapshot = self.engine.snapshot()
        own = [job for job in snapshot.jobs if job.id not in self.other_jobs]
        others = book_holdings(holdings, self.node_type, self.node.node.host)
        self.other_jobs = {job.id: holding for job, holding in zip(others, holdings)}
        self.engine = Engine(snapshot._replace(jobs=own + others))
        self._other_jobs_booked_under = self.node_type
        self._is_scheduled = False

    def _update_idle_jobs(self) -> None:
        """Tell the engine which jobs `enforce.idle` lets it preempt. Each needs a process that can act on that."""
        enforce = self.engine.policy.enforce
        idle = {}
        for job_id, use in self.uses.items():
            job = self.engine.running.get(job_id)
            if job and is_idle_too_long(job, {0: use}, enforce) and self.dispatches[job_id].can_give_way:
                idle[job_id] = use.idle_seconds or 0
        if idle != self.engine.idle_jobs:
            self.engine.apply(commands.SetIdle(idle), self.now)
            self._is_scheduled = False

    def _make_offers(self) -> None:
        """Run the engine's scheduler. Its starts are offers, which are logged only once they are accepted."""
        controls_before = self.engine.controls.jobs
        blocked = blocked_by_parents(self.engine, self.dispatches, self.now)
        for job in blocked:
            self.engine.apply(commands.Cancel(job.id, may_return=True), self.now)
        made = self.engine.apply(commands.Schedule(), self.now)
        for job in blocked:
            self.engine.apply(commands.Adopt(job), self.now)
        for decision in made:
            if isinstance(decision, (decisions.Started, decisions.Preempted)):
                self.to_wake.add(decision.job.id)
            if isinstance(decision, decisions.Started):
                self.offered[decision.job.id] = decision.job
                self.changed = True
            else:
                self.log([decision])
        # The engine drops a pin once its job starts. Put it back, because an offer may still be revoked.
        to_keep = {job_id: control for job_id, control in controls_before.items() if job_id in self.offered}
        controls = self.engine.controls
        if to_keep.keys() - controls.jobs.keys():
            self.engine.apply(commands.SetControls(controls._replace(jobs={**controls.jobs, **to_keep})), self.now)

    def _has_not_begun(self, job: Job) -> bool:
        """Return whether a job waits, or is only offered. Other directories' jobs have no dispatch, and have begun."""
        return job.start is None or (job.id in self.dispatches and not self.dispatches[job.id].accepted)

    def _is_unanswered(self, offer: Job) -> bool:
        if self.now - (offer.start or 0) > _SECONDS_TO_ACCEPT:
            return True
        process = self.dispatches[offer.id].process
        return process is not None and process.is_stopped

    def _drop(self, job_id: str) -> None:
        """Take a job out of the engine without logging an event. Its hold or pin stays."""
        if job_id in self.engine.running:
            self.engine.apply(commands.Finish(job_id), self.now)
        elif job_id in self.engine.waiting:
            self.engine.apply(commands.Cancel(job_id, may_return=True), self.now)
        self.aside.pop(job_id, None)
        self.dispatches.pop(job_id, None)
        self._mark_changed()

    def _forget_controls(self, job_id: str) -> None:
        self.engine.apply(commands.Forget([job_id]), self.now)

    def _mark_changed(self) -> None:
        self.changed = True
        self._is_scheduled = False


def empty_ledger(next_id: int, log_end: LogPosition) -> dict[str, Any]:
    """Return the content of a ledger.json that has no jobs."""
    return {"jobs": [], "claims": [], "temporary_limits": {}, "next_id": next_id, "log": log_end, "unrecorded": []}


def _display_gpus(node: StoredNode) -> IdSet:
    return IdSet(gpu.id for gpu in node.topology.gpus if gpu.display_only)


def _read_counter(value: object) -> int:
    return checked_count(value, 0, _MAX_COUNTER)
