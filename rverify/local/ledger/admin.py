"""Run the transactions that concern no job of the caller's own: look at the queue, control it, and set its policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import named_ids, plural
from rverify.local.ledger.admission import policy_warnings
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.reconcile import reconcile
from rverify.local.ledger.state import State
from rverify.local.ledger.view import LedgerView
from rverify.local.store.older_releases import OlderReleaseError
from rverify.local.store.rules import PolicySource
from rverify.local.store.stored_node import StoredNode
from rverify.local.system.lock import LockBusyError, LockTimeouts
from rverify.placement.model.policy import Policy
from rverify.placement.schedule.commands import OperatorCommand
from rverify.placement.schedule.decisions import Decision, Target, Undrained
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.report import DriverReport

_BRIEF_TIMEOUTS = LockTimeouts(stopped=0.5, stuck=1, total=2)


class PolicySummary(NamedTuple):
    """The result of setting a standing policy."""

    text: str  # such as `55 sessions on GPUs 0-2 in mode load`
    warnings: list[str]


def view_as_stored(ledger: Ledger) -> LedgerView:
    """Return the ledger as it is on disk, dead jobs and all. This takes no lock."""
    return LedgerView(ledger.load())


def view_live_jobs(ledger: Ledger) -> LedgerView:
    """Return the ledger with just the jobs that are alive. This takes no lock, and queries no driver."""
    state = ledger.load()
    reconcile(state, ledger.directory.liveness(), ledger.directory.job_files)
    return LedgerView(state)


def view_up_to_date(ledger: Ledger) -> tuple[LedgerView, list[str]]:
    """Free what dead jobs held, and return a view of the ledger and any warnings.

    If the ledger cannot be locked or written, the view is still up to date, but nothing is saved.
    """
    layout = ledger.directory.layout
    warnings = []
    if layout.is_mine or layout.is_shared:
        ledger.refresh_health()
        try:
            return ledger.transact(LedgerView, timeouts=_BRIEF_TIMEOUTS), []
        except LockBusyError as error:
            if error.is_stopped:
                warnings.append(str(error))
        except OlderReleaseError as error:
            warnings.append(str(error))
        except OSError as error:
            warnings.append(f"{layout.path} cannot be written ({error.strerror}), so no job can start")
    return LedgerView(ledger.preview()), warnings


def view_with_reports(ledger: Ledger, reports: Sequence[DriverReport]) -> LedgerView:
    """Return the ledger as these fresh reports of the drivers show it. This takes no lock, and saves nothing."""
    ledger.health.take_reports(reports)
    return LedgerView(ledger.preview())


def release_dead_jobs(ledger: Ledger) -> None:
    """Free what dead jobs held, and offer it to the waiting jobs."""
    ledger.transact(lambda state: None, timeouts=LockTimeouts(stopped=1, stuck=1, total=1))


def apply_command(ledger: Ledger, command: OperatorCommand) -> Decision:
    """Carry out an operator's command, such as a drain or a hold, and return the engine's decision."""
    ledger.directory.require_owner()
    ledger.refresh_health()
    (decision,) = ledger.transact(lambda state: state.apply_admin_command(command))
    if isinstance(decision, Undrained):
        _clear_errors(ledger, decision.target)
    return decision


def start_ledger(ledger: Ledger, node: StoredNode) -> None:
    """Store this node and an empty queue, as the first `run` does. A node that is stored already stays."""
    ledger.transact(lambda state: None, fallback_node=node)


def replace_node_if_idle(ledger: Ledger, node: StoredNode) -> None:
    """Replace the stored node, unless any job runs or waits."""

    def act(state: State) -> None:
        if not state.jobs:
            ledger.monitor.replace_node(state, node)

    ledger.transact(act, timeouts=_BRIEF_TIMEOUTS)


def forget_removed_cards(ledger: Ledger, present: StoredNode) -> None:
    """Take the machine as it is now to be complete. Raise InputError if jobs still go by the GPU ids of before."""

    def act(state: State) -> None:
        if state.node.discovered and not present.is_same_machine(state.node):
            _require_same_machine_or_idle(ledger, state, present)
            ledger.monitor.replace_node(state, present)
        state.set_node(state.node._replace(removed=None))

    ledger.directory.require_owner()
    ledger.health.refresh(present.topology)
    ledger.transact(act)


def require_node_can_be_set(ledger: Ledger, node: StoredNode) -> None:
    """Raise InputError if `set_standing_policy` would refuse this machine."""
    ledger.transact(lambda state: _require_same_machine_or_idle(ledger, state, node), fallback_node=node)


def set_standing_policy(ledger: Ledger, node: StoredNode, source: PolicySource, policy: Policy) -> PolicySummary:
    """Store the machine as complete, and a policy that no `run` can replace."""

    def act(state: State) -> PolicySummary:
        _require_same_machine_or_idle(ledger, state, node)
        state.set_node(node)
        warnings = []
        if node.discovered and state.node.removed:
            warnings = [f"{gpu.describe()} is gone; doctor will no longer name it" for gpu in state.node.removed.gpus]
            state.set_node(state.node._replace(removed=None))
        state.set_rules(state.rules._replace(policy=policy, standing=source, guessed=False))
        warnings += policy_warnings(state, state.engine.policy)
        return PolicySummary(_describe_capacity(state), warnings)

    ledger.directory.require_owner()
    ledger.health.refresh(node.topology)
    return ledger.transact(act, fallback_node=node)


def _clear_errors(ledger: Ledger, undrained: Target) -> None:
    """Return the undrained GPUs to service if an Xid or an error count has kept them out."""
    if node := ledger.stored_node():
        gpu_ids = node.topology.gpu_ids if undrained.gpus is None else IdSet.parse(undrained.gpus)
        if ledger.health.clear_errors(node.topology, gpu_ids):
            ledger.transact(lambda state: None)  # so that waiting jobs get them


def _require_same_machine_or_idle(ledger: Ledger, state: State, node: StoredNode) -> None:
    if state.jobs and not node.is_same_machine(state.node) and not state.rules.guessed:
        jobs = plural(len(state.jobs), "running or waiting job")
        raise InputError(f"the topology cannot change under {jobs}", str(ledger.directory.path))


def _describe_capacity(state: State) -> str:
    enabled = [gpu for gpu in state.node_type.gpus if gpu.enabled]
    sessions = sum(gpu.limit for gpu in enabled)
    gpu_ids = IdSet(gpu.gpu.id for gpu in enabled)
    return f"{plural(sessions, 'session')} on {named_ids('GPU', gpu_ids)} in mode {state.engine.policy.mode}"
