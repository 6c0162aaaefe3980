"""Find the processes that a command has left running, among the children that this process has adopted."""

from __future__ import annotations

import os
from collections.abc import Set
from typing import NamedTuple

from rverify.local.system import processes
from rverify.local.system.marks import marks_on
from rverify.local.system.processes import Process, arguments


class _Orphan(NamedTuple):
    process: Process
    marks: Set[int]  # without those of the jobs that this process itself runs in


class Orphans:
    """The processes that the kernel hands to this one when their parents exit. Make it before starting a command."""

    def __init__(self) -> None:
        self._earlier_children = processes.own_children()
        self._own_marks = set(marks_on(os.getpid()))
        self._seen: dict[int, _Orphan | None] = {}
        processes.adopt_orphans()

    def left_by(self, mark: int, started: int, commands: Set[int]) -> set[Process]:
        """Return the live orphans of the job with this mark, whose command began at the clock tick `started`.

        `commands` are the pids of the commands that still run. An orphan that has lost every mark counts for each job
        that had begun when it was born, so that no GPU is given out under it.
        """

        def adopted() -> set[int]:
            return processes.own_children() - self._earlier_children - commands

        found = set()
        for pid in processes.list_until_stable(adopted):
            if pid not in self._seen:
                self._seen[pid] = self._identify(pid)
            orphan = self._seen[pid]
            if orphan is None:
                continue
            is_ours = mark in orphan.marks if orphan.marks else orphan.process.started >= started
            if is_ours and orphan.process.is_alive:
                found.add(orphan.process)
        return found

    def forget(self, pid: int) -> None:
        """Drop what is known of a child that has been reaped, since its pid can be used again."""
        self._seen.pop(pid, None)

    def _identify(self, pid: int) -> _Orphan | None:
        """Return an adopted child with its marks, or None if it has ended or belongs to no job."""
        process = Process.of(pid)
        marks = set(marks_on(pid)) - self._own_marks
        is_driver_query = not marks and arguments(pid) == arguments(os.getpid())  # a fork of this process
        if process is None or is_driver_query:
            return None
        return _Orphan(process, marks)
