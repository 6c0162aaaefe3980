"""The one scheduler behind `place`, `run` and Flux. Commands go in, and decisions come out.

    engine = Engine(Snapshot(nodes, policy))
    engine.apply(Submit(Job("1", Request.of(gpus=1))), now=0)   # [Queued(...)]
    engine.apply(Schedule(), now=0)                             # [Started(...)]
    engine.apply(Finish("1"), now=60)                           # [Finished(...)]

The engine reads no clock: drivers pass the time in. Only `Schedule` starts jobs, so a driver sends it after any command
that may have made room. Each command is documented in `commands.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from rverify.placement.model.controls import Controls, JobControl
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition
from rverify.placement.model.renumbering import with_current_gpu_ids
from rverify.placement.model.users import User
from rverify.placement.schedule import admin_commands, commands, decisions
from rverify.placement.schedule.commands import Command
from rverify.placement.schedule.decisions import Decision
from rverify.placement.schedule.view import EngineView

_Decisions = Sequence[Decision]
_Handler = TypeVar("_Handler", bound=Callable[..., _Decisions])
_HANDLERS: dict[type, Callable[[Any, Any, float], _Decisions]] = {}  # the method of `Engine` for each type of command


def _handles(command_type: type) -> Callable[[_Handler], _Handler]:
    """Return a decorator that registers a method of `Engine` as the handler of one type of command."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS[command_type] = handler
        return handler

    return register


class Engine(EngineView):
    """A scheduler that is changed only through `apply`. It inherits its queries from `EngineView`."""

    def apply(self, command: Command, now: float) -> _Decisions:
        """Carry out a command at the time `now`, and return the decisions that follow from it, in order.

        A command that raises InputError has changed nothing.
        """
        return _HANDLERS[type(command)](self, command, now)

    # Commands about jobs

    @_handles(commands.Submit)
    def _submit(self, command: commands.Submit, now: float) -> _Decisions:
        job = command.job
        reason = self.why_denied(job)
        if reason:
            self._forget(commands.Forget([job.id]), now)  # a hold, pin or claim may have been kept for it
            return [decisions.Denied(job, reason)]
        job = self._with_sequence(self._cluster.with_request_resolved(job))
        self._dispatcher.enqueue(job)
        return [decisions.Queued(job)]

    @_handles(commands.Adopt)
    def _adopt(self, command: commands.Adopt, now: float) -> _Decisions:
        job = self._with_sequence(command.job)
        if job.start is None:
            self._dispatcher.enqueue(self._cluster.with_request_resolved(job))
        else:
            self._dispatcher.add_running(job)
        return []

    @_handles(commands.AdoptClaim)
    def _adopt_claim(self, command: commands.AdoptClaim, now: float) -> _Decisions:
        self._dispatcher.adopt_claim(self._with_sequence(command.job), now)
        return []

    @_handles(commands.Schedule)
    def _schedule(self, command: commands.Schedule, now: float) -> _Decisions:
        if self.controls.paused:
            return []
        made = self._dispatcher.schedule(now, command.max_decisions)
        if self.controls.jobs:
            # A pin or an approval is of no more use once its job has started.
            started = [decision.job.id for decision in made if isinstance(decision, decisions.Started)]
            self._forget(commands.Forget(started), now)
        return made

    @_handles(commands.Finish)
    def _finish(self, command: commands.Finish, now: float) -> _Decisions:
        job = self.running[command.job]
        if command.ranks is None:
            self._dispatcher.replace_running(job, None)
            return [decisions.Finished(job)]
        kept = tuple(grant for grant in job.grants if grant.rank not in command.ranks)
        self._dispatcher.replace_running(job, job._replace(grants=kept))
        return []

    @_handles(commands.Cancel)
    def _cancel(self, command: commands.Cancel, now: float) -> _Decisions:
        job = self.waiting_job(command.job)
        self._dispatcher.dequeue(job.id)
        self._dispatcher.drop_claim(job.id)
        if not command.may_return:
            self._set_job_control(job.id, None)
        return [decisions.Cancelled(job)]

    @_handles(commands.Forget)
    def _forget(self, command: commands.Forget, now: float) -> _Decisions:
        for job_id in command.jobs:
            if job_id not in self.waiting:
                self._dispatcher.drop_claim(job_id)
            self._set_job_control(job_id, None)
        return []

    @_handles(commands.DenyImpossible)
    def _deny_impossible(self, command: commands.DenyImpossible, now: float) -> _Decisions:
        why_never = cache(self.why_never)  # most jobs share their request with others
        denials = []
        for job in self.waiting.values():
            reason = why_never(job.request) or self.why_not_permitted(job.request, job.owner)
            if reason:
                denials.append(decisions.Denied(job, reason))
        for denial in denials:
            self._cancel(commands.Cancel(denial.job.id), now)
        return denials

    @_handles(commands.SetEnd)
    def _set_end(self, command: commands.SetEnd, now: float) -> _Decisions:
        job = self.running[command.job]
        self._dispatcher.replace_running(job, job._replace(end=command.end))
        return []

    @_handles(commands.SetIdle)
    def _set_idle(self, command: commands.SetIdle, now: float) -> _Decisions:
        self._dispatcher.set_idle(command.jobs)
        return []

    @_handles(commands.SetPriority)
    def _set_priority(self, command: commands.SetPriority, now: float) -> _Decisions:
        job = self.waiting_job(command.job)
        self._dispatcher.enqueue(job._replace(priority=command.priority))
        return []

    # Commands about the cluster and its policy

    @_handles(commands.SetNodes)
    def _set_nodes(self, command: commands.SetNodes, now: float) -> _Decisions:
        old_nodes = self.node_table.nodes
        snapshot = self.snapshot()
        # Conditions are stored by GPU id, so they no longer hold on a node whose GPUs have changed.
        conditions = {}
        for node in command.nodes:
            if node.rank in snapshot.conditions and node.cards == old_nodes[node.rank].cards:
                conditions[node.rank] = snapshot.conditions[node.rank]
        jobs = tuple(with_current_gpu_ids(snapshot.jobs, old_nodes, command.nodes))
        claims = tuple(with_current_gpu_ids(snapshot.claims, old_nodes, command.nodes))
        self._load(snapshot._replace(nodes=command.nodes, jobs=jobs, claims=claims, conditions=conditions))
        return []

    @_handles(commands.SetDown)
    def _set_down(self, command: commands.SetDown, now: float) -> _Decisions:
        if command.ranks != self._cluster.down:
            self._dispatcher.reset_search()
        self._cluster.set_down(command.ranks)
        return []

    @_handles(commands.SetConditions)
    def _set_conditions(self, command: commands.SetConditions, now: float) -> _Decisions:
        node = self.node_table.nodes.get(command.rank)
        if node is None:
            return []
        before = self.conditions_of(node.rank)
        if self._cluster.set_conditions(node.rank, command.conditions):
            self._dispatcher.reset_search()
        # A job in the old readings may have shrunk, and one in the new readings may have grown.
        for condition in (*before.values(), *command.conditions.values()):
            self._dispatcher.recount_memory(condition.memory_by_job)
        healthy = GpuCondition()
        changes = []
        for card in node.cards:
            old_problem = before.get(card.id, healthy).problem
            problem = command.conditions.get(card.id, healthy).problem
            if bool(problem) != bool(old_problem):
                changes.append(decisions.HealthChanged(node.host, card, problem))
        return changes

    @_handles(commands.SetPolicy)
    def _set_policy(self, command: commands.SetPolicy, now: float) -> _Decisions:
        if command.policy == self.configured_policy:
            return []
        self._load(self.snapshot()._replace(policy=command.policy))
        return [decisions.PolicyChanged()]

    @_handles(commands.SetControls)
    def _set_controls(self, command: commands.SetControls, now: float) -> _Decisions:
        self._load(self.snapshot()._replace(controls=command.controls))
        return []

    # Operators' commands

    @_handles(commands.Drain)
    def _drain(self, command: commands.Drain, now: float) -> _Decisions:
        target = self.target(command.hosts, command.gpus)
        self._update_controls(admin_commands.with_drain(self.controls, target, command.reason))
        return [decisions.Drained(target, command.reason, self.remaining_work(target, now))]

    @_handles(commands.Undrain)
    def _undrain(self, command: commands.Undrain, now: float) -> _Decisions:
        target = self.target(command.hosts, command.gpus)
        self._update_controls(admin_commands.without_drain(self._cluster, target))
        return [decisions.Undrained(target)]

    @_handles(commands.Pause)
    def _pause(self, command: commands.Pause, now: float) -> _Decisions:
        self._update_controls(self.controls._replace(paused=command.paused))
        return [decisions.Paused(command.paused)]

    @_handles(commands.Set)
    def _set(self, command: commands.Set, now: float) -> _Decisions:
        controls = admin_commands.with_live_settings(self._cluster, command)
        self._set_controls(commands.SetControls(controls), now)
        return [decisions.SettingsChanged(self.live_settings)]

    @_handles(commands.Hold)
    def _hold(self, command: commands.Hold, now: float) -> _Decisions:
        job = self.waiting_job(command.job)
        self._set_job_control(job.id, self._control_of(job.id)._replace(held=True))
        return [decisions.Held(job.id, job.owner)]

    @_handles(commands.Release)
    def _release(self, command: commands.Release, now: float) -> _Decisions:
        job = self.waiting_job(command.job)
        self._set_job_control(job.id, admin_commands.after_release(self._control_of(job.id)))
        return [decisions.Released(job.id, job.owner)]

    @_handles(commands.PinJob)
    def _pin(self, command: commands.PinJob, now: float) -> _Decisions:
        job = self.waiting_job(command.job)
        return self._pin_expected(commands.PinExpected(command, job.request), now)

    @_handles(commands.PinExpected)
    def _pin_expected(self, command: commands.PinExpected, now: float) -> _Decisions:
        job_id = command.pin.job
        job = self.waiting.get(job_id)
        request = self.resolved(command.request)
        pin = admin_commands.checked_pin(self._cluster, request, command.pin)
        self._set_job_control(job_id, self._control_of(job_id)._replace(held=False, pin=pin))
        return [decisions.Pinned(job_id, job.owner if job else User(), pin)]

    # Helpers

    def _update_controls(self, controls: Controls) -> None:
        """Replace the controls without rebuilding the engine, which is right only if the live settings are the same."""
        if self._cluster.set_controls(controls):
            self._dispatcher.reset_search()

    def _control_of(self, job_id: str) -> JobControl:
        return self.controls.jobs.get(job_id, JobControl())

    def _set_job_control(self, job_id: str, control: JobControl | None) -> None:
        """Replace a job's hold, pin and approval, or with None remove them. A waiting job is then queued again."""
        if control == self.controls.jobs.get(job_id):
            return
        job_controls = dict(self.controls.jobs)
        job_controls.pop(job_id, None)
        if control is not None:
            job_controls[job_id] = control
        self._update_controls(self.controls._replace(jobs=job_controls))
        if job_id in self.waiting:
            self._dispatcher.drop_claim(job_id)
            self._dispatcher.enqueue(self.waiting[job_id])

    def _with_sequence(self, job: Job) -> Job:
        """Return the job with the next sequence number, unless it has one already."""
        if not job.sequence:
            job = job._replace(sequence=self._last_sequence + 1)
        self._last_sequence = max(self._last_sequence, job.sequence)
        return job
