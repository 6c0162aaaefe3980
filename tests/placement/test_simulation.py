"""Random commands under an independent referee, and planted faults that it must catch."""

from collections import Counter
from math import inf

import engine_simulation
import pytest
from engine_simulation import Simulation

from rverify.placement.allocate.node.states import NodeState
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.users import UserLimits
from rverify.placement.schedule import commands, engine
from rverify.placement.schedule.backfill.reservation import BackfillWindow
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.passes import SchedulingPass
from rverify.placement.schedule.preempt.preemptible_jobs import PreemptibleJobs


@pytest.mark.parametrize(("runs", "at_least"), [(3, 1), pytest.param(12, 21, marks=pytest.mark.stress)])
def test_no_rule_is_broken(runs, at_least):
    seen = sum((Simulation(seed).run(500) for seed in range(runs)), Counter())
    for name in ("Started", "Preempted", "backfilled", "Pinned", "Drained", "SetNodes"):
        assert seen[name] >= at_least, name


def with_few_time_limits(patch):
    patch.setattr(engine_simulation, "DURATIONS", [None, None, None, 50])


@pytest.mark.parametrize("runs", [2, pytest.param(12, marks=pytest.mark.stress)])
def test_no_rule_is_broken_where_few_jobs_have_a_time_limit(monkeypatch, runs):
    with_few_time_limits(monkeypatch)
    seen = sum((Simulation(seed).run(300) for seed in range(runs)), Counter())
    assert seen["backfilled without a time"]


def altered(patch, change):
    """Pass each command through `change` on its way to the engine, so that the referee hears something else."""
    apply = Engine.apply
    patch.setattr(Engine, "apply", lambda self, command, now: apply(self, change(command), now))


def submitted_as(**fields):
    def change(command):
        return commands.Submit(command.job._replace(**fields)) if isinstance(command, commands.Submit) else command

    return change


def keep_the_cores(patch):
    changed = NodeState.changed

    def never_freeing_cores(state, need, cores, shares, sign):
        return changed(state, need, cores if sign > 0 else 0, shares, sign)

    patch.setattr(NodeState, "changed", never_freeing_cores)


def book_no_gpus(patch):
    changed = NodeState.changed
    patch.setattr(NodeState, "changed", lambda self, need, cores, _, sign: changed(self, need, cores, (), sign))


def ignore_what_is_out(patch):
    patch.setattr(Pool, "set_restrictions", lambda *_: None)


def go_by_number(patch):
    patch.setattr(engine, "with_current_gpu_ids", lambda jobs, *_: jobs)


def forget_affinity(patch):
    snapshot = Engine.snapshot
    patch.setattr(Engine, "snapshot", lambda self: snapshot(self)._replace(last_host_of_key={}))


def lift_user_limits(patch):
    patch.setattr(UserLimits, "of", lambda *_: float("inf"))


def preempt_anyone(patch):
    altered(patch, submitted_as(preemptible_after=0))


def revoke_no_start(patch):
    patch.setattr(SchedulingPass, "note_start", lambda self, waiting, started, host: self.decisions.append(started))


def protect_nobody(patch):
    patch.setattr(PreemptibleJobs, "is_protected", lambda *_: False)


def backfill_anything(patch):
    altered(patch, submitted_as(duration=0.001))


def lend_to_any_job(patch):
    with_few_time_limits(patch)
    admits = BackfillWindow.admits
    patch.setattr(BackfillWindow, "admits", lambda window, *rest: window.deadline == inf or admits(window, *rest))


def never_age(patch):
    altered(patch, submitted_as(submitted=0))


@pytest.mark.stress
@pytest.mark.parametrize(
    ("plant", "verdict", "likely_seed"),
    [
        (keep_the_cores, "fits and did not start", 3),
        (book_no_gpus, "given twice", 1),
        (ignore_what_is_out, "a GPU that is out", 0),
        (go_by_number, "given twice", 19),
        (forget_affinity, "restored engine decides otherwise", 1),
        (lift_user_limits, "past the limit", 0),
        (preempt_anyone, "did not allow it", 0),
        (revoke_no_start, "started only to be preempted", 0),
        (protect_nobody, "one that it overtook", 8),
        (backfill_anything, "reservation was delayed", 1),
        (lend_to_any_job, "reservation was delayed", 1),
        (never_age, "starves", 0),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, verdict, likely_seed):
    """`likely_seed` only saves time: it is known to catch the fault, unless the simulation has changed."""
    plant(monkeypatch)
    assert any(verdict in failure(seed) for seed in (likely_seed, *range(20)))


def failure(seed):
    """Return the rule that a short run with this seed finds broken, or an empty string."""
    try:
        Simulation(seed).run(300)
    except AssertionError as error:
        return str(error)
    return ""
