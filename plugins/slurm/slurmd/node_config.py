"""One node's part of Slurm's configuration, joined with the node's hardware where that is known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf, socket_unit
from rverify.plugins.slurm.slurmd.autodetect import is_mig_type
from rverify.plugins.slurm.slurmd.devices import Device
from rverify.plugins.slurm.slurmd.divided_cards import without_repeated_files
from rverify.plugins.slurm.slurmd.identity import ID_COMMENT, MISSING, identify, with_mig_instances
from rverify.plugins.slurm.slurmd.registration import Registration
from rverify.plugins.slurm.slurmd.sharing import shares_per_gpu
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology


class NodeConfig:
    """The GPUs that Slurm has on one host, and which GPU of the topology each of them is.

    `gpus`, `matches` and `ids` are parallel lists in the order of Slurm's indexes. `node` is the host's NodeName line.
    `topology` is the given one, with the MIG instances of gres.conf added where it could not show them.
    """

    def __init__(
        self, conf: SlurmConf, host: str, topology: Topology | None = None, release: Release | None = None
    ) -> None:
        self.conf = conf
        self.host = host
        self.release = release
        self.registration = Registration(conf, host, topology, release)
        self.node = self.registration.node
        self.gpus = self.registration.gpus
        self.autodetect = self.registration.autodetect
        self.topology = with_mig_instances(without_repeated_files(topology), self.gpus) if topology else None
        self.matches = identify(self.gpus, self.topology)
        self.ids = [match.ids.first for match in self.matches]

    def ids_at(self, indexes: Iterable[int]) -> IdSet:
        """Return the ids of the GPUs that Slurm means by these indexes. An index beyond its GPUs stays as it is."""
        count = len(self.matches)
        return IdSet.union(self.matches[index].ids if index < count else IdSet([index]) for index in indexes)

    def ids_of(self, gpus: Sequence[Device]) -> IdSet:
        """Return the ids of these devices, which must be from `self.gpus`."""
        return IdSet.union(match.ids for match, gpu in zip(self.matches, self.gpus) if gpu in gpus)

    @property
    def offered(self) -> IdSet:
        """Return the ids of the GPUs that the node has and that Slurm hands out."""
        return IdSet.union(match.ids for match in self.matches if match.basis != MISSING)

    @property
    def has_missing_gpu(self) -> bool:
        """Return whether Slurm has a GPU that matches none of the topology's."""
        return any(match.basis == MISSING for match in self.matches)

    @property
    def guesses_ids(self) -> bool:
        """Return whether `ids` would be only a guess if there were no topology to match the GPUs with."""
        if self.autodetect:  # AutoDetect lists whole cards in the order of their ids
            return any(is_mig_type(gpu.type) for gpu in self.gpus)
        return len(self.gpus) > 1 and not self.is_generated

    @property
    def is_generated(self) -> bool:
        """Return whether `gres-conf` wrote the lines of all GPUs."""
        return all(ID_COMMENT in gpu.line.comment for gpu in self.gpus)

    def shares(self, name: str = "shard") -> list[int]:
        """Return each GPU's count of a shared GRES, `shard` or `mps`, in the order of Slurm's indexes."""
        return shares_per_gpu(self.registration, name)

    @property
    def socket_unit(self) -> str:
        """Return the field of `Core` that this node's slurmd takes for a socket."""
        return socket_unit(self.conf, self.node)
