"""One node's scheduler, kept in a directory and run by whichever caller holds the lock.

ledger.json   the policy, the controls and the jobs; replaced in one step, so a kill in mid-write loses nothing
node.json     the topology
health.json   what the drivers last found wrong
leases/       one pipe for each job, which shows that it is alive
events.N.jsonl
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import write_atomic
from rverify.formats.events import event_of
from rverify.formats.stored_controls import read_controls, write_controls, write_version_1
from rverify.local.directory import create_private, require_protected, trusted_owner, user_name
from rverify.local.event_log import EventLog, LogPosition
from rverify.local.health import Health, stand_in_digest
from rverify.local.leases import Leases, boot_id
from rverify.local.stored_jobs import read_job, write_job
from rverify.placement.allocate.kinds import Kind
from rverify.placement.model.controls import Controls
from rverify.placement.model.job import Job
from rverify.placement.model.node import nodes_of
from rverify.placement.model.policy import Policy
from rverify.placement.model.roster import Roster
from rverify.placement.model.settings import overlay_of
from rverify.placement.schedule.commands import Cancel, Command, Finish, Schedule, SetConditions
from rverify.placement.schedule.decisions import Decision, HealthChanged, Started
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.topology.model import Topology

VERSION = 1
_NEW = {"version": VERSION, "policy": {"version": 1}, "jobs": [], "next_id": 1, "log": [0, 0]}


class RememberedNode(NamedTuple):
    topology: Topology
    is_current: bool  # one that was discovered holds until the next boot, or until HWLOC_XMLFILE says otherwise
    discovered: bool


class Transaction:
    """The ledger while its lock is held."""

    def __init__(self, data: Mapping[str, Any], topology: Topology) -> None:
        self.now = time.time()
        self.decisions: list[Decision] = []
        self.next_id: int = data["next_id"]
        self.log = LogPosition(*data["log"])
        nodes, policy = nodes_of(topology), Policy.from_dict(data["policy"])
        roster, stored = Roster(nodes), data.get("controls_by_identity") or data.get("controls")
        controls = read_controls(stored, roster) if stored else Controls()
        kind = Kind.of(nodes[0], policy.overlaid(overlay_of(controls.settings, roster)))
        self.engine = Engine(Snapshot(nodes, policy, controls, [read_job(job, kind) for job in data["jobs"]]))

    @property
    def topology(self) -> Topology:
        return self.engine.roster.nodes[0].topology

    @property
    def jobs(self) -> list[Job]:
        return [*self.engine.running.values(), *self.engine.waiting.values()]

    def apply(self, command: Command) -> Sequence[Decision]:
        decisions = self.engine.apply(command, self.now)
        self.decisions += decisions
        return decisions

    def remove(self, job_id: str) -> None:
        if job_id in self.engine.running:
            self.apply(Finish(job_id))
        elif job_id in self.engine.waiting:
            self.apply(Cancel(job_id))

    def to_dict(self) -> dict[str, Any]:
        engine = self.engine
        return {
            "version": VERSION,
            "policy": engine.configured_policy.data,
            "controls": write_version_1(engine.controls, engine.roster),
            "controls_by_identity": write_controls(engine.controls),
            "jobs": [write_job(job) for job in self.jobs],
            "next_id": self.next_id,
            "log": list(self.log),
        }


class Ledger:
    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path = Path(os.path.abspath(path))
        if create:
            create_private(self.path)
        elif not (self.path / "node.json").exists():
            cause = "holds no ledger" if self.path.exists() else "does not exist"
            raise InputError(f"the state directory {cause}; `rverify run` starts one", str(self.path))
        self._owner = trusted_owner(self.path)
        for name in ("ledger.json", "node.json", "lock", "leases"):
            if os.path.exists(self.path / name):
                require_protected(self.path / name, self._owner)
        self.leases = Leases(self.path / "leases")
        self.events = EventLog(self.path)
        self.health = Health(self.path)

    @property
    def is_mine(self) -> bool:
        return self._owner == os.geteuid()

    def read(self) -> dict[str, Any]:
        """The stored ledger. It needs no lock."""
        return self._read("ledger.json") or dict(_NEW)

    def remembered_node(self) -> RememberedNode | None:
        data = self._read("node.json")
        with self._reading("node.json"):
            if not data:
                return None
            discovered = data["boot"] is not None
            is_current = not discovered or (data["boot"], data.get("stand_in")) == (boot_id(), stand_in_digest())
            return RememberedNode(Topology.from_dict(data["topology"]), is_current, discovered)

    def snapshot(self, topology: Topology | None = None) -> Transaction:
        remembered = self.remembered_node()
        node = remembered[0] if remembered else topology
        if node is None:
            raise InputError("the state directory has lost node.json; `rverify run` writes it again", str(self.path))
        with self._reading("ledger.json"):
            return Transaction(self.read(), node)

    def ask_drivers(self, topology: Topology | None = None) -> None:
        if node := topology or (remembered.topology if (remembered := self.remembered_node()) else None):
            self.health.ask(node)

    def tell_of_health(self, state: Transaction) -> None:
        """Give the engine the drivers' last answers. Only what is news becomes an event."""
        last = self.health.last_conditions(state.topology)
        state.engine.apply(SetConditions(0, last), state.now)
        state.apply(SetConditions(0, self.health.conditions(state.topology, state.engine.running.values(), last)))

    @contextlib.contextmanager
    def transaction(self, topology: Topology | None = None, *, ask_drivers: bool = True) -> Iterator[Transaction]:
        """Free what dead jobs held, let the caller act, start whatever fits, and save. An error saves nothing."""
        if not self.is_mine:
            raise InputError(
                f"only its owner, {user_name(self._owner)}, can change this state directory", str(self.path)
            )
        if ask_drivers:
            self.ask_drivers(topology)
        with open(os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.snapshot(topology)
            for job in state.jobs:
                if not self.leases.is_held(job.id):
                    state.remove(job.id)
            self.tell_of_health(state)
            state.apply(Schedule())
            yield state
            state.apply(Schedule())
            self._save(state)

    def remember_node(self, topology: Topology, discovered: bool) -> None:
        """Call within a transaction."""
        stored = {"version": VERSION, "boot": boot_id() if discovered else None, "topology": topology.to_dict()}
        write_atomic(self.path / "node.json", json.dumps({**stored, "stand_in": stand_in_digest()}), 0o644)

    def _save(self, state: Transaction) -> None:
        if not state.decisions:
            return
        state.log = self.events.append(state.log, [event_of(each, state.now) for each in state.decisions])
        write_atomic(self.path / "ledger.json", json.dumps(state.to_dict()), 0o644)
        if any(isinstance(decision, HealthChanged) for decision in state.decisions):
            self.health.store(state.topology, state.engine.conditions_of(0))
        for decision in state.decisions:
            if isinstance(decision, Started):
                self.leases.wake(decision.job.id)
        for job_id in set(self.leases.jobs()) - {job.id for job in state.jobs}:
            self.leases.remove(job_id)
        for leftover in self.path.glob(".*.tmp"):
            leftover.unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any]:
        with self._reading(name):
            try:
                data: dict[str, Any] = json.loads((self.path / name).read_bytes())
            except FileNotFoundError:
                return {}
            if data["version"] != VERSION:
                raise InputError(f"has version {data['version']!r}; upgrade rverify to read it", str(self.path / name))
            return data

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cure = "Once no job runs, remove it to start afresh"
            raise InputError(f"the file is damaged ({error!r}). {cure}", str(self.path / name)) from None
