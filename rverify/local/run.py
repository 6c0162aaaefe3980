"""Take a turn on this node's GPUs: queue in the ledger, wait, run the command, and give the turn back."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError, RverifyError
from rverify.local.leases import Lease
from rverify.local.ledger import Ledger, Transaction
from rverify.local.supervisor import Exit, find_command, supervise
from rverify.placement.allocate.launch import grant_environment
from rverify.placement.allocate.pool import nodes_of
from rverify.placement.allocate.reasons import unmatched_rules
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Reason
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule.commands import Operator
from rverify.placement.schedule.queue import Job
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

NO_ROOM = 75  # EX_TEMPFAIL
JOB_VARIABLE = "RVERIFY_JOB_ID"


class NotPlacedError(RverifyError):
    """`status` is 1 if the job can never run, and 75 if it cannot run now."""

    def __init__(self, reason: Reason, never: bool) -> None:
        super().__init__(f"{'denied' if never else 'pending'}  {reason.code}  {reason.message}")
        self.reason = reason
        self.status = 1 if never else NO_ROOM


class Setting(NamedTuple):
    """The node and the policy that a caller brings. Without a policy, it takes the one that the ledger has."""

    topology: Topology
    discovered: bool
    policy: Policy | None
    accessible: IdSet | None = None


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
        job.id, job.submitted, job.user = str(state.next_id), state.now, os.getuid()
        job.sequence, state.next_id = state.next_id, state.next_id + 1
        lease = ledger.leases.take(job.id)
        reason = state.scheduler.submit(job, state.now)
        never = reason is not None
        if not never:
            if pin is not None:
                Operator(state.scheduler, state.now).run("pin", {"job": job.id, "gpus": str(pin), "wait": True})
            state.scheduler.schedule(state.now)
            reason = None if job.grants else Explainer(state.scheduler, state.now).reason(job)
        if reason and not wait:
            state.remove(job.id)
    if reason and (never or not wait):
        raise NotPlacedError(reason, never)
    try:
        if reason:
            tell(f"job {job.id} waits: {reason.message}")
            state = _wait_for_turn(ledger, lease)
        return _launch(state, lease, setting, command, env)
    finally:
        with ledger.transaction() as state:
            state.remove(job.id)


def _settle(ledger: Ledger, state: Transaction, setting: Setting, tell: Callable[[str], None]) -> None:
    """The node and the policy can change only while no job runs or waits."""
    scheduler, remembered = state.scheduler, ledger.remembered_node()
    new_node = setting.topology.node_type != state.topology.node_type
    new_policy = setting.policy is not None and setting.policy != scheduler.configured_policy
    if state.jobs and (new_node or new_policy):
        cure = "Leave out the policy flags to join them, change a limit with `rverify set`, or use another --state-dir"
        what = "topology" if new_node else "policy"
        raise InputError(f"{len(state.jobs)} running or waiting jobs use another {what}. {cure}", str(ledger.path))
    if remembered is None or new_node or not remembered[1]:
        ledger.remember_node(setting.topology, setting.discovered)
        state.topology, scheduler.nodes = setting.topology, nodes_of(setting.topology)
    if new_node or new_policy:
        scheduler.configured_policy = setting.policy or scheduler.configured_policy
        scheduler.rebuild()
        for problem in unmatched_rules(scheduler.pool):
            tell(f"warning: {problem}")


def _wait_for_turn(ledger: Ledger, lease: Lease) -> Transaction:
    """Whoever frees room rings this job's lease. A killed holder rings nobody, so waiters also look for the dead."""
    while True:
        jobs = ledger.read()["jobs"]
        mine = next((job for job in jobs if job["id"] == lease.job), None)
        if mine is None:
            raise InputError(f"job {lease.job} is no longer in the ledger; was it removed?", str(ledger.path))
        if mine["nodes"]:
            return ledger.snapshot()
        # A dead waiter matters if it is at the front, where it can hold a reservation.
        watched = [job["id"] for job in jobs if job["nodes"]] + [job["id"] for job in jobs if not job["nodes"]][:8]
        if all(map(ledger.leases.is_held, watched)):
            lease.wait(min(0.1 + 0.02 * len(jobs), 5))
            continue
        with ledger.transaction():
            pass


def _launch(state: Transaction, lease: Lease, setting: Setting, command: Sequence[str], env: Mapping[str, str]) -> Exit:
    job = state.scheduler.running[lease.job]
    (grant,) = job.grants
    environment = grant_environment(state.scheduler.pool, job.request, grant, setting.accessible).apply(env)
    if grant.core_mask:
        os.sched_setaffinity(0, set(state.topology.pus_of(grant.cores)) & os.sched_getaffinity(0))
    lease.pass_to_children()
    return supervise(command, {**environment, JOB_VARIABLE: job.id}, lease.note_command)
