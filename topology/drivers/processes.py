"""Who a process on a GPU is, as far as /proc shows this user."""

from __future__ import annotations

from collections.abc import Iterator

_DEEPEST = 256


def lineage(pid: int) -> Iterator[int]:
    """The process and its ancestors. Empty if it is in another PID namespace, or has ended."""
    for _ in range(_DEEPEST):
        fields = _read(pid, "stat").rpartition(")")[2].split()
        if not fields:
            return
        yield pid
        pid = int(fields[1])


def name(pid: int) -> str | None:
    return _read(pid, "comm").strip() or None


def arguments(pid: int) -> list[str]:
    return _read(pid, "cmdline").split("\0")[:-1]


def variable(pid: int, wanted: str) -> str | None:
    """From the environment that it started with, which only its owner can read."""
    entries = _read(pid, "environ").split("\0")
    return next((entry.partition("=")[2] for entry in entries if entry.startswith(f"{wanted}=")), None)


def _read(pid: int, file: str) -> str:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as stream:
            return stream.read().decode(errors="replace")
    except OSError:
        return ""
