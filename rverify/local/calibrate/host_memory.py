"""Say how much of the host's memory this process and its children could still take."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps its figures of memory."""

    mount: str
    limit: str
    usage: str
    cache_keys: tuple[str, ...]  # in memory.stat: the page cache, which counts as used but can be dropped


# By the controller that /proc/self/cgroup names. Version 2 names none.
_CGROUP_FILES = {
    "": _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _CgroupFiles(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that are left on the host, or under the limit of a job's or container's cgroup if fewer."""
    on_host: int = psutil.virtual_memory().available
    return min([on_host, *_left_in_cgroups(root)])


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """Yield what is left under each limit on this process's cgroup and on those above it."""
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controller, path = line.split(":", 2)
        files = _CGROUP_FILES.get(controller)
        if files is None:
            continue
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            left = _left_in(root / files.mount / cgroup, files)
            if left is not None:
                yield left


def _left_in(folder: Path, files: _CgroupFiles) -> int | None:
    """Return what is left under one cgroup's limit, or None if it shows none."""
    try:
        limit = int((folder / files.limit).read_text())
        usage = int((folder / files.usage).read_text())
    except (OSError, ValueError):  # version 2 writes `max` for no limit
        return None
    cache = 0
    for line in _read_lines(folder / "memory.stat"):
        key, _, amount = line.partition(" ")
        if key in files.cache_keys:
            cache += int(amount)
    return max(limit - usage + cache, 0)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
