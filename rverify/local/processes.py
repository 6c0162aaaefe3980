"""The processes of a job, as /proc shows them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36


class _Stat(NamedTuple):
    state: bytes
    parent: int
    started: int


class Process(NamedTuple):
    """Its start and the boot tell it from a later one with the same number."""

    pid: int
    started: int
    boot: str

    @classmethod
    def of(cls, pid: int) -> Process | None:
        stat = _stat(pid)
        return cls(pid, stat.started, boot_id()) if stat else None

    @classmethod
    def parse(cls, text: object) -> Process | None:
        try:
            pid, started, boot = str(text).split(" ")
            return cls(int(pid), int(started), boot)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"{self.pid} {self.started} {self.boot}"

    @property
    def is_alive(self) -> bool:
        return Process.of(self.pid) == self

    @property
    def is_stopped(self) -> bool:
        return is_stopped(self.pid) and self.is_alive

    def signal(self, number: int) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


@cache
def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").decode().strip()


def is_stopped(pid: int) -> bool:
    stat = _stat(pid)
    return stat is not None and stat.state == b"T"


def user_of(pid: int) -> int | None:
    """The real uid."""
    words = _read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(maxsplit=1)
    return int(words[0]) if words else None


def every_pid() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def own_children() -> set[int]:
    listing = f"/proc/self/task/{os.getpid()}/children"
    if os.path.exists(listing):  # a kernel can be built without it
        return set(map(int, _read(listing).split()))
    return {pid for pid in every_pid() if (stat := _stat(pid)) and stat.parent == os.getpid()}


def with_descendants(roots: Iterable[Process]) -> set[Process]:
    """Those that are alive, and all below them."""
    pending = [root for root in roots if root.is_alive]
    children: dict[int, list[Process]] = {}
    for pid in every_pid() if pending else ():
        if stat := _stat(pid):
            children.setdefault(stat.parent, []).append(Process(pid, stat.started, boot_id()))
    found = set()
    while pending:
        found.add(process := pending.pop())
        pending += children.pop(process.pid, ())
    return found


def adopt_orphans() -> None:
    """Have what a command leaves running become this process's children, however it detaches itself."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _stat(pid: int) -> _Stat | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    is_over = not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1)  # threads can outlive the first
    return None if is_over else _Stat(fields[0], int(fields[1]), int(fields[19]))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
