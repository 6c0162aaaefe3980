"""Decide whether a job is alive, from its pipe, its socket and its processes."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rverify.local.liveness.folder_locks import jobs_with_locks
from rverify.local.liveness.job_ids import job_id_of
from rverify.local.liveness.pipes import JobPipes
from rverify.local.liveness.sockets import SocketEntry, list_sockets
from rverify.local.system.marks import mark_of, marked_processes
from rverify.local.system.processes import Process


class Whereabouts(NamedTuple):
    """The facts about a state directory by which its jobs are found, even after it has been deleted."""

    path: Path
    key: str  # its name in the jobs' sockets
    within: str | None  # the job whose runs it holds, if any
    origin: Path  # the directory of the outermost job
    owner: int
    group: int | None


class Liveness:
    """The jobs of one state directory that are alive now. Make a new one for each transaction.

    The kernel's lists of sockets and of locks are read only once, when they are first needed.
    """

    def __init__(self, pipes: JobPipes, directory: Whereabouts) -> None:
        self._pipes = pipes
        self._directory = directory
        self._is_ledger_lost = False

    def note_lost_ledger(self) -> None:
        """Make `sockets` and `unseen_jobs` look beyond this network namespace, which is too slow to do always."""
        self._is_ledger_lost = True

    @cached_property
    def all_sockets(self) -> list[SocketEntry]:
        """Return the sockets of the jobs of every state directory. None has been checked."""
        return list(list_sockets())

    @property
    def sockets(self) -> list[SocketEntry]:
        """Return the sockets that claim to belong to this directory's jobs. Check one with `is_trusted`."""
        return self._sockets_here + self._sockets_elsewhere if self._is_ledger_lost else self._sockets_here

    @property
    def unseen_jobs(self) -> dict[str, bool]:
        """Return, by id, whether each job of a lost ledger has started, if it has no socket that can be seen."""
        if not self._is_ledger_lost:
            return {}
        held = filter(self._pipes.is_held, self._pipes.job_ids())
        jobs = {job_id: bool(self._pipes.read_processes(job_id)) for job_id in held}
        jobs.update(self._locks)
        seen = {entry.job_id for entry in self.sockets if self.is_trusted(entry)}
        return {job_id: has_started for job_id, has_started in jobs.items() if job_id not in seen}

    @property
    def has_jobs(self) -> bool:
        """Return whether this directory has any job. This works even if every file is deleted."""
        return any(map(self.is_trusted, self.sockets)) or bool(self.unseen_jobs)

    def is_trusted(self, entry: SocketEntry) -> bool:
        """Return whether a socket was made by a user who may run jobs in this directory."""
        return entry.is_from(self._directory.owner, self._directory.group)

    def is_alive(self, job_id: str) -> bool:
        """Return whether any process of a job is left. The cheapest evidence is tried first."""
        if self._pipes.is_held(job_id):
            return True
        sockets = (entry for entry in self.sockets if entry.job_id == job_id)
        if self._pipes.user_of(job_id) is None:
            # Files have been deleted, perhaps with those that show which group may use the directory.
            return any(entry.is_genuine for entry in sockets) or self._is_alive_elsewhere(job_id)
        return any(map(self.is_trusted, sockets)) or self._has_marked_processes(job_id)

    def is_supervised(self, job_id: str, supervisor: Process | None) -> bool:
        """Return whether a job's `run`, or the process that has the lease, is alive."""
        return self._pipes.is_supervised(job_id, supervisor)

    def has_pipe_or_processes(self, job_id: str, user: int) -> bool:
        """Return whether anything but its socket shows that this user's job is alive."""
        return self._pipes.is_held(job_id) or bool(self._marked_processes(job_id, user))

    @cached_property
    def _sockets_here(self) -> list[SocketEntry]:
        return [entry for entry in self.all_sockets if entry.directory_key == self._directory.key]

    @cached_property
    def _sockets_elsewhere(self) -> list[SocketEntry]:
        from rverify.local.liveness.other_networks import sockets_in_other_networks  # seldom needed

        return list(sockets_in_other_networks(self._directory.key))

    @cached_property
    def _locks(self) -> dict[str, bool]:
        by_number = jobs_with_locks(self._directory.path)
        return {job_id_of(number, self._directory.within): has_started for number, has_started in by_number.items()}

    def _is_alive_elsewhere(self, job_id: str) -> bool:
        """Return whether a job that has no pipe is alive in another network namespace."""
        return job_id in self._locks or any(entry.job_id == job_id for entry in self._sockets_elsewhere)

    def _has_marked_processes(self, job_id: str) -> bool:
        """Return whether /proc has a process with the job's mark: an orphan that closed the job's descriptors."""
        user = self._pipes.user_of(job_id)
        if user is None:
            return False
        found = self._marked_processes(job_id, user)
        if found and user == os.geteuid():
            self._pipes.write_processes(job_id, found)  # which spares the next caller the search
        return bool(found)

    def _marked_processes(self, job_id: str, user: int) -> list[Process]:
        marked = marked_processes({mark_of(self._directory.origin, job_id)})
        return [process for process in marked if process.belongs_to(user)]
