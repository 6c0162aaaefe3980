"""Decide whether a job is alive, from its pipe, its socket and its processes."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from rverify.local.liveness.pipes import JobPipes
from rverify.local.liveness.sockets import SocketEntry, list_sockets
from rverify.local.system.marks import mark_of, marked_processes
from rverify.local.system.processes import Process


class Liveness:
    """The jobs of one state directory that are alive now. Make a new one for each transaction.

    The kernel's list of sockets is read only once, when it is first needed.
    """

    def __init__(self, pipes: JobPipes, directory_key: str, origin: Path, owner: int, group: int | None) -> None:
        self._pipes = pipes
        self._directory_key = directory_key
        self._origin = origin
        self._owner = owner
        self._group = group

    @cached_property
    def all_sockets(self) -> list[SocketEntry]:
        """Return the sockets of the jobs of every state directory. None has been checked."""
        return list(list_sockets())

    @cached_property
    def sockets(self) -> list[SocketEntry]:
        """Return the sockets that claim to belong to this directory's jobs. Check one with `is_trusted`."""
        return [entry for entry in self.all_sockets if entry.directory_key == self._directory_key]

    @property
    def has_job_sockets(self) -> bool:
        """Return whether any job of this directory has a trusted socket. This works even if every file is deleted."""
        return any(map(self.is_trusted, self.sockets))

    def is_trusted(self, entry: SocketEntry) -> bool:
        """Return whether a socket was made by a user who may run jobs in this directory."""
        return entry.is_from(self._owner, self._group)

    def is_alive(self, job_id: str) -> bool:
        """Return whether any process of a job is left. The cheapest evidence is tried first."""
        if self._pipes.is_held(job_id):
            return True
        sockets = (entry for entry in self.sockets if entry.job_id == job_id)
        if self._pipes.user_of(job_id) is None:
            # Files have been deleted, perhaps with those that show which group may use the directory.
            return any(entry.is_genuine for entry in sockets)
        return any(map(self.is_trusted, sockets)) or self._has_marked_processes(job_id)

    def is_supervised(self, job_id: str, supervisor: Process | None) -> bool:
        """Return whether a job's `run`, or the process that has the lease, is alive."""
        return self._pipes.is_supervised(job_id, supervisor)

    def has_pipe_or_processes(self, job_id: str, user: int) -> bool:
        """Return whether anything but its socket shows that this user's job is alive."""
        return self._pipes.is_held(job_id) or bool(self._marked_processes(job_id, user))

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
        marked = marked_processes({mark_of(self._origin, job_id)})
        return [process for process in marked if process.belongs_to(user)]
