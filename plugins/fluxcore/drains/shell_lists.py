"""Give the job shells on each node the list of its GPUs that are out of service, for parts/withheld_gpus.lua.

The list is a Lua file beside the broker's socket, so a shell makes no request for it. A node with no GPU out has none.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flux.subprocess

from rverify.base.lua import to_lua
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.broker.shell_plugin import gpus_out_path
from rverify.plugins.fluxcore.rpc import in_flight_together
from rverify.rspec.idset import IdSet

# Each broker gives the command its own FLUX_URI. The arguments are the rest of the file's name, and its text.
_WRITE_SCRIPT = """
file=${FLUX_URI#local://}$1
[ -n "$2" ] || exec rm -f "$file"
umask 022 && printf '%s\\n' "$2" > "$file.$$" && mv -f "$file.$$" "$file"
"""
_TIMEOUT_SECONDS = 5
_UNKNOWN = "?"  # the text of a file that may or may not be there


class ListedGpu(NamedTuple):
    """One entry of a node's list. The field names are the Lua keys."""

    id: int  # in R
    reason: str
    since: float | None  # when it went out of service; None if an admin's undrain of the node would allow its use


class ShellLists:
    """The files that the nodes have."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        # The ranks are stored, since the files outlast this process.
        record = kvs.get(handle, kvs.SHELL_LISTS)
        self._stored_ranks = IdSet.parse(record["ranks"]) if record else IdSet()
        self._texts = dict.fromkeys(self._stored_ranks, _UNKNOWN)  # by rank

    def forget(self, rank: int) -> None:
        """Write a rank's file again at the next `update`, since its broker may have restarted."""
        if rank in self._texts:
            self._texts[rank] = _UNKNOWN

    def update(self, lists: Mapping[int, Sequence[ListedGpu]], skip: IdSet) -> None:
        """Give each rank its list, and remove the other ranks' files. The ranks in `skip` are left for a later call."""
        wanted = {rank: f"return {to_lua([gpu._asdict() for gpu in gpus])}" for rank, gpus in lists.items()}
        all_ranks = IdSet(wanted) | IdSet(self._texts)
        changed = [rank for rank in all_ranks - skip if wanted.get(rank) != self._texts.get(rank)]
        self._store(all_ranks)
        self._texts.update(dict.fromkeys(changed, _UNKNOWN))

        writes = in_flight_together(self._start_write(rank, wanted.get(rank, "")) for rank in changed)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        failure = None
        for rank, write in zip(changed, writes):
            try:
                self._wait(rank, write, deadline)
            except OSError as error:
                failure = OSError(error.errno, f"rank {rank} did not take its list of GPUs: {error.strerror}")
                continue
            if rank in wanted:
                self._texts[rank] = wanted[rank]
            else:
                del self._texts[rank]
        self._store(IdSet(self._texts))
        if failure:
            raise failure

    def _start_write(self, rank: int, text: str) -> Any:
        command = ["/bin/sh", "-c", _WRITE_SCRIPT, "sh", gpus_out_path(uri=""), text]
        env = {"PATH": os.environ.get("PATH", os.defpath)}
        return flux.subprocess.rexec_bg(self._handle, command, cwd="/", env=env, waitable=True, nodeid=rank)

    def _wait(self, rank: int, write: Any, deadline: float) -> None:
        pid = write.wait_for(max(deadline - time.monotonic(), 0.1)).get_pid()
        end = flux.subprocess.wait(self._handle, pid, nodeid=rank)
        if end.wait_for(max(deadline - time.monotonic(), 0.1)).get_status():
            raise OSError(errno.EIO, "the broker's rundir cannot be written")

    def _store(self, ranks: IdSet) -> None:
        if ranks != self._stored_ranks:
            kvs.put(self._handle, {kvs.SHELL_LISTS: {"version": 1, "ranks": str(ranks)}})
            self._stored_ranks = ranks
