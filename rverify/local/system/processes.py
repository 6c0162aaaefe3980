"""Identify processes, and walk the process tree.

psutil lists processes and finds their parents and users. It is imported where it is used, since a job that simply
runs and ends needs none of that. Four things are asked of Linux directly:

- A process's start in clock ticks. That is stored, and compared by other processes. psutil turns it into a date,
  which moves when the clock is set.
- Whether a zombie still has threads, and so can still use a GPU.
- This process's own children, after every command. psutil would read all of /proc for that.
- The adoption of orphans, which psutil does not offer.

A process that cannot be seen has not always ended: it may be in another PID namespace, or another user's where /proc is
mounted with hidepid. So `Process.is_alive` is the test before a signal, and `may_be_alive` the test before a release.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from rverify.base.user_namespace import uid_as_shown
from rverify.local.system.pid_namespace import is_known_as, listed_pid, own_namespace, pid_of_listed, read_file
from rverify.topology.drivers import processes as listed_processes

_PR_SET_CHILD_SUBREAPER = 36
_MAX_LISTINGS = 100
# Positions in /proc/PID/stat, counted after the command's name.
_STATE_FIELD = 0
_THREADS_FIELD = 17
_START_FIELD = 19


class _Stat(NamedTuple):
    state: bytes
    started: int


class Process(NamedTuple):
    """The identity of a process, which tells it from a later one with the same pid. `str` gives its stored form."""

    pid: int
    started: int  # clock ticks after boot
    boot: str  # empty if /proc did not show it
    namespace: int | None = None  # the PID namespace in which it has this pid. Earlier releases did not store it

    @classmethod
    def of(cls, pid: int) -> Process | None:
        """Return the process that has this pid now, or None if it has ended."""
        stat = _read_stat(pid)
        return cls(pid, stat.started, boot_id(), own_namespace()) if stat else None

    @classmethod
    def parse(cls, text: object) -> Process | None:
        """Return the process that `str` wrote, or None if the text is anything else."""
        try:
            pid, started, place = str(text).split(" ")
            boot, _, namespace = place.partition(":")
            process = cls(int(pid), int(started), boot, int(namespace) if namespace else None)
        except ValueError:
            return None
        return process if process.pid > 0 else None  # to kill(2), the others are groups of processes

    def __str__(self) -> str:
        text = f"{self.pid} {self.started} {self.boot}"
        return text if self.namespace is None else f"{text}:{self.namespace}"

    @property
    def is_alive(self) -> bool:
        """Return whether this very process can be seen under its pid. A zombie is not alive."""
        if not self._is_of_this_boot or not self._is_of_this_namespace:
            return False
        stat = _read_stat(self.pid)
        return stat is not None and stat.started == self.started

    @property
    def may_be_alive(self) -> bool:
        """Return whether it is alive here or in a namespace below this one, or a hidden process has its pid."""
        if self._is_of_this_boot and self._is_of_this_namespace and not read_proc_file(self.pid, "stat"):
            return _is_in_use(self.pid)
        return self.seen_from_here() is not None

    def seen_from_here(self) -> Process | None:
        """Return this process with the pid that it has in the caller's namespace, or None if it cannot be seen."""
        if self._is_of_this_namespace:
            return self if self.is_alive else None
        if self._is_of_this_boot and self.namespace:
            for process in map(Process.of, all_pids()):
                if process and process.started == self.started and is_known_as(process.pid, self.pid, self.namespace):
                    return process
        return None

    @property
    def is_stopped(self) -> bool:
        """Return whether a signal has stopped it."""
        return is_stopped(self.pid) and self.is_alive

    @property
    def is_runnable(self) -> bool:
        """Return whether it is on a CPU, or is waiting for one."""
        stat = _read_stat(self.pid)
        return stat is not None and stat.state == b"R" and stat.started == self.started

    def shares_descriptor(self, descriptor: int) -> bool:
        """Return whether it is known to have the same file open as the caller has under this number."""
        try:
            return os.path.samestat(os.stat(f"/proc/{listed_pid(self.pid)}/fd/{descriptor}"), os.fstat(descriptor))
        except OSError:
            return False

    def belongs_to(self, uid: int) -> bool:
        """Return whether it is alive and has this real user."""
        return self.is_alive and user_of(self.pid) == uid_as_shown(uid)

    def signal(self, number: int) -> bool:
        """Send it a signal, and return whether that could be done."""
        if not self.is_alive:
            return False
        try:
            os.kill(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    @property
    def _is_of_this_boot(self) -> bool:
        return self.boot == boot_id() or "" in (self.boot, boot_id())

    @property
    def _is_of_this_namespace(self) -> bool:
        return self.namespace in (None, own_namespace())


@cache
def boot_id() -> str:
    """Return the kernel's random id of this boot."""
    return read_file("/proc/sys/kernel/random/boot_id").decode().strip()


def clock_tick() -> int:
    """Return the present time in the unit of `Process.started`."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9


def is_stopped(pid: int) -> bool:
    """Return whether a signal has stopped the process with this pid."""
    stat = _read_stat(pid)
    return stat is not None and stat.state == b"T"


def user_of(pid: int) -> int | None:
    """Return the real uid of a process, or None if it cannot be seen."""
    import psutil

    listed = listed_pid(pid)
    try:
        return None if listed is None else psutil.Process(listed).uids().real
    except (psutil.Error, ValueError, OverflowError):  # a stored pid can be any number
        return None


def arguments(pid: int) -> list[str]:
    """Return the command line of a process. It is empty if the process cannot be seen."""
    listed = listed_pid(pid)
    return [] if listed is None else list(listed_processes.arguments(listed))


def all_pids() -> list[int]:
    """Return the pid of every process that this one can see."""
    import psutil

    return _pids_of_listed(psutil.pids())


def own_children() -> set[int]:
    """Return the pids of this process's children, with those that it has adopted."""
    listing = f"/proc/self/task/{listed_pid(os.getpid())}/children"
    if os.path.exists(listing):  # a kernel can be built without it
        return set(_pids_of_listed(map(int, read_file(listing).split())))
    return {pid for pid, parent in _parents().items() if parent == os.getpid()}


def list_until_stable(list_pids: Callable[[], Iterable[int]]) -> Iterator[int]:
    """Yield each pid of a listing once, and list again until no new one turns up.

    A single listing misses a daemon whose parent forks and exits before the caller has looked at it.
    """
    seen: set[int] = set()
    for _ in range(_MAX_LISTINGS):
        new = set(list_pids()) - seen
        if not new:
            return
        seen |= new
        yield from new


def with_descendants(roots: Iterable[Process]) -> list[Process]:
    """Return the roots that are alive and all their descendants, each after its parent."""
    root_pids = {root.pid for root in roots if root.is_alive}
    if not root_pids:
        return []
    parent_of = _parents()
    children = defaultdict(list)
    for pid, parent in parent_of.items():
        children[parent].append(pid)
    # The walk starts at the top of the whole tree, since one root may descend from another.
    to_visit = [pid for pid, parent in parent_of.items() if parent not in parent_of]
    found: dict[int, Process | None] = {}
    while to_visit:
        pid = to_visit.pop()
        if pid in root_pids or parent_of[pid] in found:
            found[pid] = Process.of(pid)
        to_visit += children[pid]
    return [process for process in found.values() if process]


def read_proc_file(pid: int, name: str) -> bytes:
    """Return one of a process's files in /proc, or empty bytes if it cannot be read."""
    listed = listed_pid(pid)
    return b"" if listed is None else read_file(f"/proc/{listed}/{name}")


def adopt_orphans() -> None:
    """Make this process a subreaper, so that it becomes the parent of every process that its commands orphan."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _parents() -> dict[int, int]:
    """Return the parent of every process, by pid. One pass serves all the roots of a long list of commands."""
    import psutil

    parent_of = {}
    for listed in psutil.pids():
        if pid := pid_of_listed(listed):
            with contextlib.suppress(psutil.Error):  # it has ended since
                parent_of[pid] = pid_of_listed(psutil.Process(listed).ppid()) or 0
    return parent_of


def _pids_of_listed(listed: Iterable[int]) -> list[int]:
    return [pid for pid in map(pid_of_listed, listed) if pid]


def _is_in_use(pid: int) -> bool:
    """Return whether any process has this pid. Signal 0 tells that even under hidepid, and is not delivered."""
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True


def _read_stat(pid: int) -> _Stat | None:
    """Return the state and the start of a process, or None if it has ended."""
    fields = read_proc_file(pid, "stat").rpartition(b")")[2].split()  # the name before that may hold blanks
    if not fields:
        return None
    state = fields[_STATE_FIELD]
    if state in (b"Z", b"X") and int(fields[_THREADS_FIELD]) <= 1:  # other threads can outlive the first
        return None
    return _Stat(state, int(fields[_START_FIELD]))
