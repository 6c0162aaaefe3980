"""Take a turn on this node's GPUs: queue in the ledger, wait, run the command, and give the turn back."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError, RverifyError
from rverify.binding.nics import nic_faults
from rverify.local.health import JOB_VARIABLE, RECHECK_SECONDS
from rverify.local.leases import Lease
from rverify.local.ledger import Ledger, Transaction
from rverify.local.supervisor import Exit, find_command, supervise
from rverify.placement.allocate.launch import grant_environment, nics_are_exported
from rverify.placement.allocate.unmatched import unmatched_rules
from rverify.placement.model.job import Job
from rverify.placement.model.node import nodes_of
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule.commands import PinJob, Schedule, SetNodes, SetPolicy, Submit
from rverify.placement.schedule.decisions import Denied
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.verify.node import uncertain_ids

NO_ROOM = 75  # EX_TEMPFAIL


class NotPlacedError(RverifyError):
    """`status` is 1 if the job can never run, and 75 if it cannot run now."""

    def __init__(self, reason: Reason, never: bool, withheld: str | None = None) -> None:
        verdict = f"{'denied' if never else 'pending'}  {reason.code}  {reason.message}"
        super().__init__(f"{verdict}\n{withheld}" if withheld else verdict)
        self.reason = reason
        self.status = 1 if never else NO_ROOM


class Setting(NamedTuple):
    """The node and the policy that a caller brings. Without a policy, it takes the one that the ledger has."""

    topology: Topology
    discovered: bool
    policy: Policy | None
    accessible: IdSet | None = None
    withheld: str | None = None  # what keeps the caller from some of the GPUs


def run(
    ledger: Ledger,
    setting: Setting,
    job: Job,
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    wait: bool = True,
    pin: IdSet | None = None,
    tell: Callable[[str], None] = lambda message: None,
) -> Exit:
    find_command(command[0])
    with ledger.transaction(setting.topology) as state:
        _settle(ledger, state, setting, tell)
        job = job._replace(id=str(state.next_id), submitted=state.now, user=os.getuid(), sequence=state.next_id)
        state.next_id += 1
        lease = ledger.leases.take(job.id)
        (decision,) = state.apply(Submit(job))
        reason = decision.reason if isinstance(decision, Denied) else None
        never = reason is not None
        if not never:
            if pin is not None:
                state.apply(PinJob(job.id, gpus=str(pin), wait=True))
            state.apply(Schedule())
            waiting = state.engine.waiting.get(job.id)
            reason = Explainer(state.engine, state.now).reason(waiting) if waiting else None
        if reason and not wait:
            state.remove(job.id)
    if reason and (never or not wait):
        raise NotPlacedError(reason, never, setting.withheld)
    try:
        if reason:
            tell(f"job {job.id} waits: {reason.message}")
            state = _wait_for_turn(ledger, lease)
            ledger.health.ask(state.topology)
        return _launch(state, ledger.health.current(state.topology), lease, setting, command, env, tell)
    finally:
        # The next job must not follow this one onto a GPU that has just failed under it.
        ledger.health.expire()
        with ledger.transaction(ask_drivers=any(not job["nodes"] for job in ledger.read()["jobs"])) as state:
            state.remove(job.id)


def _settle(ledger: Ledger, state: Transaction, setting: Setting, tell: Callable[[str], None]) -> None:
    """The node and the policy can change only while no job runs or waits."""
    remembered = ledger.remembered_node()
    new_node = setting.topology.node_type != state.topology.node_type
    other_cards = nodes_of(setting.topology)[0].cards != state.engine.roster.nodes[0].cards
    new_policy = setting.policy is not None and setting.policy != state.engine.configured_policy
    if state.jobs and (new_node or new_policy):
        cure = "Leave out the policy flags to join them, change a limit with `rverify set`, or use another --state-dir"
        what = "topology" if new_node else "policy"
        raise InputError(f"{len(state.jobs)} running or waiting jobs use another {what}. {cure}", str(ledger.path))
    if remembered is None or new_node or other_cards or setting.discovered:
        ledger.remember_node(setting.topology, setting.discovered)
        state.apply(SetNodes(nodes_of(setting.topology)))
        ledger.tell_of_health(state)
        for fault in uncertain_ids(list(setting.topology.gpus), setting.topology):
            tell(f"warning: {fault.line}")
    for failure in ledger.health.failures:
        tell(f"warning: driver-failed: {failure}, so each GPU counts as it was last found")
    if setting.policy is not None:
        state.engine.apply(SetPolicy(setting.policy), state.now)
    if new_node or new_policy:
        for problem in unmatched_rules(state.engine.roster, state.engine.policy):
            tell(f"warning: {problem}")


def _wait_for_turn(ledger: Ledger, lease: Lease) -> Transaction:
    """Whoever frees room rings this job's lease. A killed holder rings nobody, so waiters also look for the dead."""
    rechecked = time.monotonic()
    while True:
        jobs = ledger.read()["jobs"]
        mine = next((job for job in jobs if job["id"] == lease.job), None)
        if mine is None:
            raise InputError(f"job {lease.job} is no longer in the ledger; was it removed?", str(ledger.path))
        if mine["nodes"]:
            return ledger.snapshot()
        # A dead waiter matters if it is at the front, where it can hold a reservation.
        watched = [job["id"] for job in jobs if job["nodes"]] + [job["id"] for job in jobs if not job["nodes"]][:8]
        # Nor does a GPU that recovers, or an outsider that leaves, so the oldest waiter asks the drivers.
        is_oldest = mine is next(job for job in jobs if not job["nodes"])
        is_due = is_oldest and ledger.health.has_drivers and time.monotonic() - rechecked > RECHECK_SECONDS
        if not is_due and all(map(ledger.leases.is_held, watched)):
            lease.wait(min(0.1 + 0.02 * len(jobs), 5))
            continue
        with ledger.transaction():
            rechecked = time.monotonic()


def _launch(
    state: Transaction,
    node: Topology,
    lease: Lease,
    setting: Setting,
    command: Sequence[str],
    env: Mapping[str, str],
    tell: Callable[[str], None],
) -> Exit:
    job = state.engine.running[lease.job]
    (grant,) = job.grants
    kind = state.engine.state_of(0).kind
    environment = grant_environment(node, kind, job.request, grant, setting.accessible).apply(env)
    for fault in nic_faults(node, grant.gpus, kind.settings.nics) if nics_are_exported(kind, job.request) else ():
        tell(f"warning: {fault.line}")
    if grant.core_mask:
        os.sched_setaffinity(0, set(state.topology.pus_of(grant.cores)) & os.sched_getaffinity(0))
    lease.pass_to_children()
    return supervise(command, {**environment, JOB_VARIABLE: job.id}, lease.note_command)
