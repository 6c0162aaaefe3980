"""Find the control daemon of NVIDIA's MPS (Multi-Process Service) that a CUDA program would connect to.

A program looks for the daemon in CUDA_MPS_PIPE_DIRECTORY, and runs without MPS if none answers there. A daemon that was
started under a mask serves only the cards in that mask, and its clients count those from 0.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rverify.topology.drivers import kernel, processes
from rverify.topology.drivers.confinement import own_confinement

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
DEFAULT_PIPE_DIRECTORY = "/tmp/nvidia-mps"
PID_FILE = "nvidia-cuda-mps-control.pid"
PROCESS_NAME = "nvidia-cuda-mps"  # the kernel keeps 15 characters of a name
SOCKET_FILE = "control"
NO_PIPE_DIRECTORY = "/nonexistent"  # a program with this as its pipe directory runs without MPS
_MASK = "CUDA_VISIBLE_DEVICES"


class Card(NamedTuple):
    """A card that a job can open."""

    index: int  # type: ignore[assignment]  # as CUDA counts it for the job without MPS; under a device cgroup, from 0
    node_index: int  # as CUDA counts it on the whole node
    uuid: str | None


class Daemon(NamedTuple):
    """A running MPS control daemon."""

    pipe_directory: str
    is_readable: bool = False  # its environment can be read, so `mask` is known. Another user's cannot
    mask: tuple[str, ...] | None = None  # the entries of the mask that it started under, if it had one
    is_in_our_cgroup: bool = False  # so its mask counts only the cards that a device cgroup around us allows

    def serves(self, index: int, uuid: str | None) -> bool:
        """Return whether the daemon serves the card with this index and UUID. True if its mask is not known."""
        if self.mask is None:
            return True
        return any(_names_card(entry, index, uuid) for entry in self.mask)

    def client_variables(self, mask: str, cards: Sequence[Card]) -> dict[str, str]:
        """Return the variables to set, so that `mask` selects those of `cards` that it would without the daemon.

        Under a daemon with the mask `2,3`, the mask `3` becomes GPU 3's UUID. The mask `1` becomes GPU 1's, and its
        program bypasses the daemon, which does not serve that GPU. The Flux plugin's mps.lua does the same.
        """
        by_entry = {entry: card for card in cards for entry in (str(card.index), card.uuid)}
        entries = mask.split(",")
        if self._keeps_indexes(cards) or not all(entry in by_entry for entry in entries):
            return {}
        selected = [by_entry[entry] for entry in entries]
        uuids = [card.uuid for card in selected if card.uuid]
        if len(uuids) < len(selected):
            return {PIPE_VARIABLE: NO_PIPE_DIRECTORY}
        variables = {_MASK: ",".join(uuids)}
        for card in selected:
            if not self.serves(card.index if self.is_in_our_cgroup else card.node_index, card.uuid):
                variables[PIPE_VARIABLE] = NO_PIPE_DIRECTORY
        return variables

    def _keeps_indexes(self, cards: Sequence[Card]) -> bool:
        """Return whether the daemon is known to serve all of these cards, each under its own index."""
        if self.mask is None:
            return self.is_readable
        if any(card.index != card.node_index for card in cards):
            return False
        entries = dict(enumerate(self.mask))
        return all(_names_card(entries.get(card.index, ""), card.index, card.uuid) for card in cards)


def find_daemon(env: Mapping[str, str]) -> Daemon | None:
    """Return the daemon that a program with this environment would connect to, or None. The daemon is not disturbed."""
    directory = env.get(PIPE_VARIABLE)
    if directory is None:
        directory = kernel.real_path(DEFAULT_PIPE_DIRECTORY)
    pid = _daemon_pid(directory)
    if pid is None:
        # In a container, the daemon's process may not be visible, and only its socket shows that it runs.
        return Daemon(directory) if _is_bound(f"{directory}/{SOCKET_FILE}") else None
    environment = processes.environment(pid)
    if environment is None:
        return Daemon(directory)
    if _MASK not in environment:
        return Daemon(directory, is_readable=True)
    entries = tuple(entry.strip() for entry in environment[_MASK].split(","))
    is_in_our_cgroup = _job_cgroups(pid) == _job_cgroups(os.getpid()) and not _is_outside_confinement(pid)
    return Daemon(directory, is_readable=True, mask=entries, is_in_our_cgroup=is_in_our_cgroup)


def _job_cgroups(pid: int) -> list[str]:
    """Return a process's cgroups, without the part that differs among the steps of one Slurm job."""
    return [line.partition("/step_")[0] for line in processes.cgroups(pid)]


def _is_outside_confinement(pid: int) -> bool:
    """Return whether the caller is in a confined job, and that process has another /dev, with other GPUs."""
    try:
        return own_confinement() is not None and not os.path.samefile(f"/proc/{pid}/root/dev", "/dev")
    except OSError:
        return True


def _names_card(entry: str, index: int, uuid: str | None) -> bool:
    """Return whether an entry of a mask is this index, or the start of this UUID."""
    if entry.upper().startswith(("GPU-", "MIG-")):
        return (uuid or "").upper().startswith(entry.upper())
    return entry == str(index)


def _daemon_pid(directory: str) -> int | None:
    """Return the pid in the daemon's pid file, if that process is a daemon. One that is killed leaves the file."""
    try:
        # Anyone may write in /tmp, so the file could be a named pipe that blocks.
        descriptor = os.open(f"{directory}/{PID_FILE}", os.O_RDONLY | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as file:
            match = re.match(rb"\s*([0-9]{1,9})", file.read(32) or b"")
    except OSError:
        return None
    if match is None:
        return None
    pid = int(match[1])
    arguments = processes.arguments(pid)  # a zombie has none
    names = [processes.name(pid) or "", *map(os.path.basename, arguments[:1])]
    is_daemon = bool(arguments) and any(name.startswith(PROCESS_NAME) for name in names)
    return pid if is_daemon else None


def _is_bound(path: str) -> bool:
    """Return whether a process has the Unix socket at this path. The file stays when the daemon has ended."""
    if not os.path.exists(path):
        return False
    import socket  # slow to import, and most nodes have no such file

    # The daemon's socket takes no datagrams. The kernel says so if it is bound, and the daemon never sees a client.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(path)
        except OSError as error:
            return error.errno == errno.EPROTOTYPE
    return True
