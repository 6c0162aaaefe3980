"""Run one transaction on a state directory: lock, load, let the caller act, schedule, and save.

Files can vanish at any moment. What a running job holds is then read from its socket, and the rest comes back from the
memory of any process that has a job. The package's docstring explains the protocol.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Collection, Mapping
from math import inf
from typing import Any, NamedTuple, TypeVar

from rverify.base.errors import InputError
from rverify.formats.events import event_of
from rverify.local.ledger.monitor import MachineMonitor
from rverify.local.ledger.reconcile import NextId, next_id_from_live_jobs, reconcile
from rverify.local.ledger.state import State, empty_ledger
from rverify.local.liveness.check import Liveness
from rverify.local.machine.health import Health
from rverify.local.store import history
from rverify.local.store.directory import StateDirectory
from rverify.local.store.layout import Layout
from rverify.local.store.locations import default_state_dir
from rverify.local.store.older_releases import migrating
from rverify.local.store.policy_file import PolicyFollower, with_implied_standing
from rverify.local.store.rules import Rules, policy_digest
from rverify.local.store.spare_room import has_spare_room, is_lack_of_room, keep_spare_room, using_spare_room
from rverify.local.store.stored_file import DamagedError, reporting_damage
from rverify.local.store.stored_ledger import DAMAGE_ERRORS, StoredLedger
from rverify.local.store.stored_node import StoredNode
from rverify.local.system.lock import LockTimeouts, lock_folder
from rverify.placement.report.history import PastJob
from rverify.placement.schedule.decisions import HealthChanged, PolicyChanged

_Result = TypeVar("_Result")
_USUAL_TIMEOUTS = LockTimeouts()
_MAX_ATTEMPTS = 5
_SECONDS_BETWEEN_HISTORY_WRITES = 1


class _Loaded(NamedTuple):
    """A state, and the contents of ledger.json, node.json and rules.json that it corresponds to."""

    state: State
    stored: StoredLedger | None
    node: StoredNode
    rules: Rules


class Ledger:
    """The scheduler of one state directory, as one process uses it. See `MachineMonitor` for the other arguments.

    `transact`, `load` and `preview` hand out the private `State`, and so are for this package's own modules.
    """

    def __init__(
        self, directory: StateDirectory, env: Mapping[str, str] = os.environ, outermost_node: StoredNode | None = None
    ) -> None:
        self.directory = directory
        self.monitor = MachineMonitor(directory, env, outermost_node)
        # Set if the admin's node.json is out of date, and the caller is a group member who cannot replace it.
        self.member_node: StoredNode | None = None
        self._env = env
        self._policy_follower = PolicyFollower()
        self._last_saved: _Loaded | None = None
        self._next_id: NextId | None = None  # as this process last saw it
        self._unwritten_history: list[PastJob] = []
        self._history_written_at = -inf
        self._was_preempting = False  # the last transaction that failed was part of a preemption

    @property
    def health(self) -> Health:
        """Return this process's cache of the drivers' reports."""
        return self.monitor.health

    @property
    def is_default(self) -> bool:
        """Return whether this is where the caller's runs go when they name no state directory."""
        return self.directory.path == default_state_dir(self._env)

    @property
    def policy_error(self) -> str | None:
        """Return why the standing policy's file could not be used at the last load, or None if it could."""
        return self._policy_follower.error

    def inside(self, job_id: str) -> Ledger:
        """Return the ledger of the runs within one of the caller's jobs. It shares out only what that job holds."""
        directory = self.directory.inside(job_id, os.geteuid(), create=True)
        return Ledger(directory, self._env, self.monitor.outermost_node or self.stored_node())

    def use_layout(self, layout: Layout) -> None:
        """Switch to another layout of the directory, after `init --group` has moved its files."""
        self.directory.use_layout(layout)
        self.health.cancel_query()
        self.monitor.open_files()
        self._last_saved = None

    def stored_node(self) -> StoredNode | None:
        """Return the machine that this ledger hands out, or None if none has been stored."""
        return self.member_node or self.directory.json_files.read_setup().node

    def refresh_health(self) -> None:
        """Query the drivers about the stored machine. Call it before a transaction, because a driver can hang."""
        if node := self.stored_node():
            self.health.refresh(node.topology)

    def peek(self) -> StoredLedger | None:
        """Return ledger.json without taking the lock. Return None if any file is damaged, or has to be restored."""
        with contextlib.suppress(InputError, ValueError, OverflowError, *DAMAGE_ERRORS):
            stored = self.directory.json_files.read_ledger()
            if stored is not None and not self.directory.json_files.needs_restoring():
                self._next_id = NextId(max(stored.next_id, self._lowest_next_id), time.time())
                return stored
        return None

    def load(self) -> State:
        """Return the state as it is stored, dead jobs and all. This takes no lock, and writes nothing."""
        self._last_saved = None
        return self._load(None, self.directory.liveness()).state

    def preview(self) -> State:
        """Return the state as the next transaction would find it. This takes no lock, and saves nothing."""
        self.refresh_health()
        state = self.load()
        liveness = self.directory.liveness()
        self.monitor.uses.load(state)
        reconcile(state, liveness, self.directory.job_files)
        self.monitor.update(state, liveness)
        return state

    def transact(
        self,
        act: Callable[[State], _Result],
        *,
        fallback_node: StoredNode | None = None,
        own_ids: Collection[str] = (),
        timeouts: LockTimeouts = _USUAL_TIMEOUTS,
    ) -> _Result:
        """Free what dead jobs held, call `act`, start whatever fits, and save. An error saves nothing.

        `fallback_node` is used if no node is stored. `own_ids` is a live view of this process's jobs, which `act` may
        change. If a file is deleted in mid-transaction, everything is rolled back and `act` is called again.
        """
        if not self.directory.layout.is_shared:
            self.directory.require_owner()
        for _ in range(_MAX_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError):
                return self._attempt(act, fallback_node, own_ids, timeouts)
        return self._attempt(act, fallback_node, own_ids, timeouts)

    def _attempt(
        self,
        act: Callable[[State], _Result],
        fallback_node: StoredNode | None,
        own_ids: Collection[str],
        timeouts: LockTimeouts,
    ) -> _Result:
        directory = self.directory
        if layout := directory.new_group_layout():
            self.use_layout(layout)
            self.refresh_health()
        directory.restore_folders()
        with contextlib.ExitStack() as locks:
            folder = locks.enter_context(lock_folder(directory.layout.queue, timeouts))
            if directory.new_group_layout():  # `init --group` had the lock just before, so start again
                raise FileNotFoundError(errno.ENOENT, "the ledger has moved", str(directory.layout.queue))
            # Skip the check if this process has jobs here: it has already seen the directory migrated.
            if not own_ids and directory.json_files.is_from_older_release():
                locks.enter_context(migrating(directory, timeouts))
            try:
                state, result = self._change(act, fallback_node, own_ids, folder)
            except OSError as error:
                # A new job fails before it is scheduled, so only another try shows whether it would preempt.
                may_preempt = self._was_preempting or not own_ids
                if not (is_lack_of_room(error) and may_preempt and has_spare_room(directory.layout.queue)):
                    raise
                with using_spare_room(directory.layout.queue):
                    state, result = self._change(act, fallback_node, own_ids, folder, unless_preempting=error)
            if state.has_started_preemptible_job:
                keep_spare_room(directory.layout.queue)
            self._write_history(at_once=not own_ids)
        self._wake(state, own_ids)
        return result

    def _change(
        self,
        act: Callable[[State], _Result],
        fallback_node: StoredNode | None,
        own_ids: Collection[str],
        locked_folder: int,
        unless_preempting: OSError | None = None,
    ) -> tuple[State, _Result]:
        """Load, act, schedule and save. `unless_preempting` is raised instead, if no preemption is under way."""
        liveness = self.directory.liveness()
        loaded = self._load(fallback_node, liveness)
        self._last_saved = None  # the state is about to differ from the files
        state = loaded.state
        try:
            self.monitor.uses.load(state)
            reconcile(state, liveness, self.directory.job_files, own_ids)
            self.monitor.update(state, liveness)
            result = act(state)
            state.schedule(own_ids)
            if unless_preempting and not state.is_preempting:
                raise unless_preempting
            stored = self._save(state, loaded.stored, locked_folder)
            self.monitor.uses.save(state, locked_folder)
        except BaseException:
            self._was_preempting = state.is_preempting
            for undo in reversed(state.on_rollback):
                undo()
            raise
        self._last_saved = _Loaded(state, stored, state.node, state.rules)
        self._next_id = NextId(state.next_id, state.now)
        return state, result

    @property
    def _lowest_next_id(self) -> int:
        return self._next_id.number if self._next_id else 1

    def _load(self, fallback_node: StoredNode | None, liveness: Liveness) -> _Loaded:
        files = self.directory.json_files
        try:
            return self._build_state(files.read_ledger(), fallback_node, liveness)
        except DamagedError as error:
            # Rebuild a damaged ledger.json in a group, where one member must not be able to block the others, and in
            # a process that has had jobs here, since it knows enough to go on.
            has_had_jobs = self._next_id is not None and self.directory.may_create
            can_rebuild = self.directory.layout.is_shared or has_had_jobs
            if error.source != str(files.ledger_path) or not can_rebuild:
                raise
            return self._build_state(None, fallback_node, liveness)

    def _build_state(
        self, stored: StoredLedger | None, fallback_node: StoredNode | None, liveness: Liveness
    ) -> _Loaded:
        if stored is None:
            liveness.note_lost_ledger()
        node, rules = self._node_and_rules(stored, fallback_node, liveness)
        last = self._last_saved
        has_same_files = last and stored and last.stored is stored and last.node == node and last.rules == rules
        if last and has_same_files and not last.state.is_behind_the_clock:
            last.state.begin_transaction()  # the last engine can be used again
            return last
        data = self._replacement_for_lost_ledger(liveness) if stored is None else stored.data
        with reporting_damage(self.directory.json_files.ledger_path):
            state = State(data, node, rules, self._trusted_user_of)
        state.changed = stored is None or stored.version_1 is not None
        state.next_id = max(state.next_id, self._lowest_next_id)
        has_usable_standing_policy = stored is not None and rules.standing and not self.policy_error
        if has_usable_standing_policy and data.get("policy_digest") != policy_digest(rules.policy.data):
            state.log([PolicyChanged()])
        return _Loaded(state, stored, node, rules)

    def _node_and_rules(
        self, stored: StoredLedger | None, fallback_node: StoredNode | None, liveness: Liveness
    ) -> tuple[StoredNode, Rules]:
        files = self.directory.json_files
        layout = self.directory.layout
        setup = files.read_setup()
        node = self.member_node or setup.node
        if node is None and layout.is_mine:
            node = fallback_node
        if node is None:
            raise files.lost_error("node.json")
        rules = setup.rules or files.rules_in_old_ledger(stored, node)
        if rules is None:
            if layout.is_shared and not layout.is_mine:
                raise files.lost_error("rules.json")
            rules = Rules(guessed=liveness.has_jobs)
        if not self.directory.within:
            rules = with_implied_standing(rules, layout)
        return node, self._policy_follower.refresh(rules, layout)

    def _trusted_user_of(self, job_id: str) -> int | None:
        """Return the owner of a job's pipe in a group's directory, where any member can write the stored user."""
        return self.directory.pipes.user_of(job_id) if self.directory.layout.is_shared else None

    def _replacement_for_lost_ledger(self, liveness: Liveness) -> dict[str, Any]:
        """Return an empty ledger whose job ids and event log start after any that may have been used."""
        next_id = self.directory.job_files.highest_number() + 1
        if last_known := self._next_id or next_id_from_live_jobs(liveness):
            next_id = max(next_id, last_known.safe_at(time.time()))
        return empty_ledger(next_id, self.directory.events.next_segment())

    def _save(self, state: State, stored: StoredLedger | None, locked_folder: int) -> StoredLedger | None:
        """Write what has changed, and return ledger.json as it is afterwards."""
        directory = self.directory
        directory.json_files.write_setup(state.node, state.rules, locked_folder)
        ended = state.take_unrecorded(os.geteuid())
        if not state.changed:
            return stored
        events = [event_of(decision, state.now) for decision in state.decisions]
        state.log_end = directory.events.append(state.log_end, events)
        stored = directory.json_files.write_ledger(state.to_dict(), locked_folder)
        # The transaction is now committed, so nothing that follows may fail it.
        if any(isinstance(decision, HealthChanged) for decision in state.decisions):
            with contextlib.suppress(OSError):
                self.health.store_conditions(locked_folder, state.topology, state.engine.conditions_of(0))
        for job_id in directory.pipes.job_ids():
            if not state.job(job_id) and (job_id in state.released or not directory.pipes.is_held(job_id)):
                directory.pipes.remove(job_id)
        if not directory.within:  # a nested job's GPU time is already counted for the job around it
            self._unwritten_history += ended
        return stored

    def _write_history(self, at_once: bool) -> None:
        """Add ended jobs to the caller's history. A process with more jobs to come does so only once a second."""
        is_due = at_once or time.monotonic() > self._history_written_at + _SECONDS_BETWEEN_HISTORY_WRITES
        if self._unwritten_history and is_due:
            with contextlib.suppress(OSError, InputError):
                home = self.directory.layout.make_own_folder("jobs").parent
                history.record(home, self._unwritten_history)
            self._unwritten_history = []
            self._history_written_at = time.monotonic()

    def _wake(self, state: State, own_ids: Collection[str]) -> None:
        """Wake the jobs that were offered GPUs or preempted, except those that this process has already accepted."""
        for job_id in state.to_wake:
            if job_id not in own_ids or state.is_offered(job_id) or state.is_preempted(job_id):
                self.directory.pipes.wake(job_id)
