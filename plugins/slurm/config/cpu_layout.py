"""A node's cores as slurmd counts them."""

from __future__ import annotations

from collections.abc import Sequence

from rverify.plugins.slurm.config import releases
from rverify.plugins.slurm.config.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.model import Core, Gpu, Topology


def performance_cores(topology: Topology) -> list[Core]:
    """Slurm needs like cores, so on a hybrid CPU it leaves out the efficiency cores."""
    return [core for core in topology.cores if core.id not in topology.efficiency_cores] or list(topology.cores)


def counted_cores(config: NodeConfig, topology: Topology) -> list[Core]:
    """In the order of Slurm's core indexes."""
    keeps_all = releases.judged(config.release) < releases.EFFICIENCY_CORES_LEFT_OUT or config.conf.has(
        "slurmdparameters", "allow_ecores"
    )
    return list(topology.cores) if keeps_all else performance_cores(topology)


def as_indexes(ids: IdSet, counted: Sequence[Core]) -> IdSet:
    return IdSet(at for at, core in enumerate(counted) if core.id in ids)


def as_ids(indexes: IdSet, counted: Sequence[Core]) -> IdSet:
    """An index beyond the node's cores stays as it is, for a check to find."""
    return IdSet(counted[at].id if at < len(counted) else at for at in indexes)


class Sockets:
    """The performance cores, by the field of `Core` that Slurm is to take for a socket."""

    def __init__(self, topology: Topology, unit: str) -> None:
        self.unit, self.cores = unit, performance_cores(topology)
        members: dict[int | None, list[int]] = {}
        for at, core in enumerate(self.cores):
            members.setdefault(getattr(core, unit), []).append(at)
        self.each = [IdSet(indexes) for indexes in members.values()]

    @property
    def are_alike(self) -> bool:
        return len({len(socket) for socket in self.each}) == 1

    def shape(self) -> list[str]:
        """The words of a NodeName line. Unlike sockets are described as one."""
        if not self.cores:
            return []
        count, threads = len(self.each) if self.are_alike else 1, min(len(core.pus) for core in self.cores)
        return [f"Sockets={count}", f"CoresPerSocket={len(self.cores) // count}", f"ThreadsPerCore={threads}"]

    def near(self, gpu: Gpu) -> IdSet:
        """For Cores=, which takes one socket or all."""
        local = as_indexes(gpu.cores, self.cores)
        touched = [socket for socket in self.each if socket & local]
        return IdSet.union(touched if len(touched) < 2 and (self.are_alike or not touched) else self.each)
