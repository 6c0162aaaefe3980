"""One node's scheduler, kept in a directory and run by whichever caller holds the lock.

ledger.json   the policy, the controls and the jobs; replaced in one step, so a kill in mid-write loses nothing
node.json     the topology
leases/       one pipe for each job, which shows that it is alive
events.N.jsonl
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rverify.base.errors import InputError
from rverify.base.files import write_atomic
from rverify.local.directory import create_private, require_protected, trusted_owner, user_name
from rverify.local.event_log import EventLog, LogPosition
from rverify.local.leases import Leases, boot_id
from rverify.placement.allocate.pool import nodes_of
from rverify.placement.model.controls import Controls
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Grant, Request
from rverify.placement.schedule.queue import Job
from rverify.placement.schedule.scheduler import Event, Scheduler
from rverify.topology.model import Topology

VERSION = 1
_NEW = {"version": VERSION, "policy": {"version": 1}, "jobs": [], "next_id": 1, "log": [0, 0]}
_JOB_FIELDS = ("id", "name", "priority", "duration", "submitted", "user", "sequence", "start", "end")


class Transaction:
    """The ledger while its lock is held."""

    def __init__(self, data: Mapping[str, Any], topology: Topology) -> None:
        self.now = time.time()
        self.events: list[Event] = []
        self.next_id: int = data["next_id"]
        self.log = LogPosition(*data["log"])
        self.topology = topology
        controls = Controls.from_dict(data["controls"]) if "controls" in data else None
        policy = Policy.from_dict(data["policy"])
        self.scheduler = Scheduler(nodes_of(topology), policy, controls, on_event=self.events.append)
        for stored in data["jobs"]:
            job = Job(request=Request.from_dict(stored["request"]), **{key: stored[key] for key in _JOB_FIELDS})
            job.grants = [Grant.from_dict(grant, job.request.need) for grant in stored["nodes"]]
            (self.scheduler.adopt if job.grants else self.scheduler.requeue)(job)

    @property
    def jobs(self) -> list[Job]:
        return [*self.scheduler.running.values(), *self.scheduler.waiting.values()]

    def remove(self, job_id: str) -> None:
        if job_id in self.scheduler.running:
            self.scheduler.finish(job_id, self.now)
        elif job_id in self.scheduler.waiting:
            self.scheduler.cancel(job_id, self.now)
        self.scheduler.controls.jobs.pop(job_id, None)

    def to_dict(self) -> dict[str, Any]:
        jobs = [
            {
                **{key: getattr(job, key) for key in _JOB_FIELDS},
                "request": job.request.to_dict(),
                "nodes": [grant.to_dict() for grant in job.grants],
            }
            for job in self.jobs
        ]
        stored = {"policy": self.scheduler.configured_policy.data, "controls": self.scheduler.controls.to_dict()}
        return {"version": VERSION, **stored, "jobs": jobs, "next_id": self.next_id, "log": list(self.log)}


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

    @property
    def is_mine(self) -> bool:
        return self._owner == os.geteuid()

    def read(self) -> dict[str, Any]:
        """The stored ledger. It needs no lock."""
        return self._read("ledger.json") or dict(_NEW)

    def remembered_node(self) -> tuple[Topology, bool] | None:
        """The topology, and whether it is still good: one that was discovered holds only until the next boot."""
        data = self._read("node.json")
        with self._reading("node.json"):
            return (Topology.from_dict(data["topology"]), data["boot"] in (None, boot_id())) if data else None

    def snapshot(self, topology: Topology | None = None) -> Transaction:
        remembered = self.remembered_node()
        node = remembered[0] if remembered else topology
        if node is None:
            raise InputError("the state directory has lost node.json; `rverify run` writes it again", str(self.path))
        with self._reading("ledger.json"):
            return Transaction(self.read(), node)

    @contextlib.contextmanager
    def transaction(self, topology: Topology | None = None) -> Iterator[Transaction]:
        """Free what dead jobs held, let the caller act, start whatever fits, and save. An error saves nothing."""
        if not self.is_mine:
            raise InputError(
                f"only its owner, {user_name(self._owner)}, can change this state directory", str(self.path)
            )
        with open(os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.snapshot(topology)
            for job in state.jobs:
                if not self.leases.is_held(job.id):
                    state.remove(job.id)
            state.scheduler.schedule(state.now)
            yield state
            state.scheduler.schedule(state.now)
            self._save(state)

    def remember_node(self, topology: Topology, discovered: bool) -> None:
        """Call within a transaction."""
        stored = {"version": VERSION, "boot": boot_id() if discovered else None, "topology": topology.to_dict()}
        write_atomic(self.path / "node.json", json.dumps(stored), 0o644)

    def _save(self, state: Transaction) -> None:
        if not state.events:
            return
        state.log = self.events.append(state.log, state.events)
        write_atomic(self.path / "ledger.json", json.dumps(state.to_dict()), 0o644)
        for event in state.events:
            if event["event"] == "start":
                self.leases.wake(event["job"])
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
