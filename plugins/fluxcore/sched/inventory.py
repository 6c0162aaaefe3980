"""The instance's nodes: its R, joined with the topology of each kind of node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rverify.base.errors import RverifyError
from rverify.placement.allocate.nodes import Inherited, Node
from rverify.plugins.fluxcore import stored
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import ResourceSet
from rverify.topology.model import Gpu, Topology
from rverify.topology.reader import parse_topology

_UNKNOWN = Topology(None, ())
_SECONDS = 10


class Inventory:
    """A rank whose topology is not known yet takes no jobs. Nothing here waits for a node."""

    def __init__(self, handle: Any, r: ResourceSet, shares: Any, on_change: Callable[[], None], log: Any) -> None:
        self.r = r
        self.up = IdSet()
        self._handle, self._on_change, self._log = handle, on_change, log
        self._shares: list[Mapping[str, Any]] | None = shares
        self._brokers = IdSet(range(int(handle.attr_get("size"))))
        self._topologies: dict[int, Topology] = {}
        self._kinds: dict[object, Topology] = {}
        self._asked: set[int] = set()

    @property
    def known(self) -> IdSet:
        """Simulated ranks have no broker, and are like rank 0."""
        known = IdSet(self._topologies)
        return known | (self.r.ranks - self._brokers) if 0 in self._topologies else known

    def read_published(self, ranks: IdSet) -> bool:
        """Take the topologies that the brokers have put in the KVS. Returns whether any is new."""
        changed, wanted = False, list(ranks & self._brokers)
        for rank, digest in zip(wanted, stored.get_many(self._handle, map(stored.node_key, wanted))):
            if digest is None:
                continue
            if digest not in self._kinds:
                self._kinds[digest] = Topology.from_dict(stored.get(self._handle, stored.kind_key(digest)))
            changed |= self._topologies.get(rank) is not self._kinds[digest]
            self._topologies[rank] = self._kinds[digest]
        return changed

    def ask_the_rest(self) -> None:
        """Brokers that started without the plugin have published nothing."""
        for rank in ((self.up | IdSet([0])) & self._brokers) - self.known - IdSet(self._asked):
            self._asked.add(rank)
            self._handle.rpc("resource.topo-get", nodeid=rank).then(self._answered, rank, timeout=_SECONDS)

    def nodes(self) -> list[Node]:
        nodes = []
        hosts = dict(zip(self.r.ranks, self.r.hosts))
        for ranks, cores, gpus in self.r.groups:
            padded: dict[int, Topology] = {}
            for rank in ranks:
                topology = self._topologies.get(rank if rank in self._brokers else 0, _UNKNOWN)
                if id(topology) not in padded:
                    padded[id(topology)] = _padded(topology, gpus)
                inherited, assumed = self._inherited(rank), topology is _UNKNOWN
                nodes.append(Node(rank, hosts[rank], padded[id(topology)], cores, gpus, inherited, assumed))
        return sorted(nodes, key=lambda node: node.rank)

    def _inherited(self, rank: int) -> Inherited | None:
        if not self._shares or rank >= len(self._shares):
            return None
        share = self._shares[rank]
        gpus = tuple((id_, sessions, limit, memory or 0) for id_, sessions, limit, memory in share["gpus"])
        return Inherited(gpus, tuple(sorted(share["resources"].items())))

    def _answered(self, future: Any, rank: int) -> None:
        self._asked.discard(rank)
        try:
            topology = parse_topology(future.get_str(), f"the topology of rank {rank}")
        except (OSError, RverifyError) as error:
            self._log.error(f"rank {rank} takes no jobs until its topology is known: {error}")
        else:
            self._topologies[rank] = self._kinds.setdefault(topology.node_type, topology)
        if not self._asked:
            self._on_change()


def _padded(topology: Topology, gpus: IdSet) -> Topology:
    """With a stand-in for each GPU that R has and hwloc does not see, which any other scheduler would allocate."""
    unseen = [Gpu(gpu, gpu, "unknown") for gpu in gpus - topology.gpu_ids]
    return (
        replace(topology, gpus=tuple(sorted([*topology.gpus, *unseen], key=lambda gpu: gpu.id))) if unseen else topology
    )
