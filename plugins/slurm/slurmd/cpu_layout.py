"""Count a node's sockets and cores as slurmd does, and convert between Slurm's core indexes and the topology's ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.model import Core, Gpu, Topology


def performance_cores(topology: Topology) -> list[Core]:
    """Return the cores without a hybrid CPU's efficiency cores, which Slurm leaves out since it needs equal cores."""
    return [core for core in topology.cores if core.id not in topology.efficiency_cores] or list(topology.cores)


def counted_cores(config: NodeConfig, topology: Topology) -> list[Core]:
    """Return the cores that this node's slurmd counts, in the order of Slurm's core indexes."""
    is_old_release = releases.or_assumed(config.release) < releases.EFFICIENCY_CORES_LEFT_OUT
    if is_old_release or config.conf.has("slurmdparameters", "allow_ecores"):
        return list(topology.cores)
    return performance_cores(topology)


def core_ids_to_indexes(ids: IdSet, counted: Sequence[Core]) -> IdSet:
    """Return Slurm's indexes for cores of the topology. A core that is not among the `counted` ones is left out."""
    return IdSet(index for index, core in enumerate(counted) if core.id in ids)


def core_indexes_to_ids(indexes: IdSet, counted: Sequence[Core]) -> IdSet:
    """Return the topology's ids for Slurm's core indexes. One out of range is kept as it is, so a check reports it."""
    return IdSet(counted[index].id if index < len(counted) else index for index in indexes)


class CpuLayout(NamedTuple):
    """The Sockets=, CoresPerSocket= and ThreadsPerCore= of a NodeName line."""

    sockets: int
    cores_per_socket: int
    threads: int

    @property
    def cores(self) -> int:
        """Return the number of cores on all sockets together."""
        return self.sockets * self.cores_per_socket

    @property
    def cpus(self) -> int:
        """Return the number of hardware threads, which Slurm calls CPUs."""
        return self.cores * self.threads

    @property
    def has_only_cpus(self) -> bool:
        """Return whether this is what Slurm makes of a line that has only CPUs=, whose cores may really be threads."""
        return self.sockets > 1 and self.cores_per_socket == 1 and self.threads == 1

    def __str__(self) -> str:
        return f"Sockets={self.sockets} CoresPerSocket={self.cores_per_socket} ThreadsPerCore={self.threads}"


class Sockets:
    """A node's cores, grouped into what Slurm is to take for sockets.

    `unit` is the field of `Core` to group by: `package`, `numa` or `l3`. Efficiency cores count only with `all_cores`.
    """

    def __init__(self, topology: Topology, unit: str, *, all_cores: bool = False) -> None:
        self.cores = list(topology.cores) if all_cores else performance_cores(topology)
        indexes_by_socket: dict[int | None, list[int]] = {}
        for index, core in enumerate(self.cores):
            indexes_by_socket.setdefault(getattr(core, unit), []).append(index)
        self._sockets = [IdSet(indexes) for indexes in indexes_by_socket.values()]

    @property
    def have_equal_size(self) -> bool:
        """Return whether all sockets have the same number of cores, as a NodeName line requires."""
        return len({len(socket) for socket in self._sockets}) == 1

    def layout(self) -> CpuLayout | None:
        """Return the values for the NodeName line, or None without cores. Sockets of unequal size count as one."""
        if not self.cores:
            return None
        socket_count = len(self._sockets) if self.have_equal_size else 1
        threads = min(len(core.pus) for core in self.cores)
        return CpuLayout(socket_count, len(self.cores) // socket_count, threads)

    def cores_near(self, gpu: Gpu) -> IdSet:
        """Return a GPU's Cores=, which must be one socket or all. It is empty if no counted core is local to it."""
        local_cores = core_ids_to_indexes(gpu.cores, self.cores)
        local_sockets = [socket for socket in self._sockets if socket & local_cores]
        if not local_sockets:
            return IdSet()
        if len(local_sockets) == 1 and self.have_equal_size:
            return local_sockets[0]
        return IdSet.union(self._sockets)
