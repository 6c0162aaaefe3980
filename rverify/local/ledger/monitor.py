"""Tell a ledger's engine what happens outside it: what the drivers say, and what other state directories hold."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from rverify.local.ledger.job_uses import JobUses
from rverify.local.ledger.state import State
from rverify.local.liveness.check import Liveness
from rverify.local.liveness.sockets import SocketEntry, list_sockets
from rverify.local.machine.health import Health
from rverify.local.machine.holdings import Location
from rverify.local.machine.identity import machine_key
from rverify.local.machine.other_directories import OtherDirectories, find_competitors
from rverify.local.machine.socket_text import holdings_on_machine
from rverify.local.machine.tracing import Tracer
from rverify.local.store.directory import StateDirectory
from rverify.local.store.locations import allocation_name
from rverify.local.store.stored_node import StoredNode
from rverify.local.store.use_file import UseFile
from rverify.local.system.marks import mark_of, marks_on
from rverify.placement.model.node import GpuCondition
from rverify.placement.schedule.commands import SetConditions


class MachineMonitor:
    """The machine around one state directory, as one caller sees it.

    `env` says which job or allocation the caller runs in. A directory within a job has only a part of the machine;
    `outermost_node` is then the whole machine.
    """

    def __init__(self, directory: StateDirectory, env: Mapping[str, str], outermost_node: StoredNode | None) -> None:
        self.outermost_node = outermost_node
        self.program: int | None = None  # for a lease, the pid of the Python program's main process
        self._directory = directory
        self._env = env
        self.open_files()

    def open_files(self) -> None:
        """Look for health.json and use.json where the directory's present layout has them."""
        self.health = Health(self._directory.layout.queue)
        self.uses = JobUses(UseFile(self._directory.layout.queue), self.health)

    def update(self, state: State, liveness: Liveness) -> None:
        """Give the engine the jobs of other state directories, and the drivers' latest reports."""
        state.set_other_directories(self.other_directories(state.node, liveness.all_sockets))
        self._update_health(state, {})
        self.uses.add_reading(state, liveness)

    def replace_node(self, state: State, node: StoredNode) -> None:
        """Replace the machine in mid-transaction. A card's finding that was just logged is not logged again."""
        conditions = state.engine.conditions_of(0)
        problems = {gpu.identity: conditions.get(gpu.id, GpuCondition()).problem for gpu in state.topology.gpus}
        state.set_node(node)
        state.set_other_directories(self.other_directories(node, list_sockets()))
        same_cards = (gpu for gpu in node.topology.gpus if gpu.identity in problems)
        self._update_health(state, {gpu.id: GpuCondition(problems[gpu.identity]) for gpu in same_cards})

    def other_directories(self, node: StoredNode, sockets: Iterable[SocketEntry]) -> OtherDirectories:
        """Return what other directories' jobs hold of this node, from their sockets.

        They hold nothing of a *made-up* node: one from a topology file that does not describe this machine.
        """
        whole_node = self.outermost_node or node
        if not whole_node.discovered and not self.health.recognizes(whole_node.topology):
            return OtherDirectories()
        location = Location(machine_key(whole_node.topology), allocation_name(self._env), parent=None)
        holdings = holdings_on_machine(sockets, location.machine, self._directory.key)
        if not holdings:
            return OtherDirectories(location)
        return find_competitors(holdings, self._directory.key, node.topology, location, self._enclosing_marks())

    def _enclosing_marks(self) -> list[int]:
        if self._directory.within:
            return [mark_of(self._directory.origin, self._directory.within)]
        return marks_on(os.getpid(), self._env)

    def _update_health(self, state: State, already_logged: Mapping[int, GpuCondition]) -> None:
        last = {**self.health.stored_conditions(state.topology), **already_logged}
        present = self.health.conditions(state.topology, state.engine.running.values(), self._tracer(state), last)
        if last or present or state.engine.conditions_of(0):
            # Apply the last conditions without logging them, so that only what has changed becomes an event.
            state.engine.apply(SetConditions(0, last), state.now)
            state.apply(SetConditions(0, present))

    def _tracer(self, state: State) -> Tracer:
        enclosed = state.topology.gpu_ids if self._directory.within else state.other_directories.enclosed_gpus
        if not self.health.sees_processes:
            return Tracer(enclosed_gpus=enclosed)
        jobs_by_mark = {mark_of(self._directory.origin, job.id): job.id for job in state.jobs if job.grants}
        supervisors = state.supervisors
        for job_id, holding in state.other_jobs.items():
            jobs_by_mark[holding.mark] = job_id
            supervisors[job_id] = holding.pid
        in_allocation = allocation_name(self._env) is not None
        return Tracer(jobs_by_mark, supervisors, enclosed, in_allocation, self.program)
