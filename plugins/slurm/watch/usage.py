"""Work out each node's cores and GPUs, and which running jobs hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.limits import MAX_CORES, MAX_GPUS
from rverify.plugins.slurm.conf.gres_lines import SHARED_GRES
from rverify.plugins.slurm.jobs.cluster import ClusterState
from rverify.plugins.slurm.jobs.nodes import SlurmNode
from rverify.plugins.slurm.jobs.to_r import Translator
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.slurmd.sharing import split_evenly
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding
from rverify.topology.model import Core, Gpu, Topology


class ManagedGpu(NamedTuple):
    """A GPU that Slurm gives out."""

    gpu: Gpu
    type: str | None  # as in --gres=gpu:TYPE:1
    shares: int  # its shards or MPS shares; 0 if it has none

    @property
    def max_sessions(self) -> int:
        """The number of jobs that can use the GPU at once."""
        return self.shares or 1


class NodeUsage:
    """A node and what its running jobs hold. `usage_of` fills in what is held."""

    def __init__(self, rank: int, node: SlurmNode, config: NodeConfig | None) -> None:
        self.rank = rank
        self.node = node
        self.gpus = list(_managed_gpus(node, config))
        self.held: dict[str, Holding] = {}  # by the job's label; the GPUs include shared ones
        self.busy_cores = IdSet()  # as Slurm counts them, which may be by threads
        self.whole_gpus = IdSet()  # held whole by some job
        self.sessions = Counter[int]()  # the shards in use, by GPU id
        self._config = config

    @property
    def topology(self) -> Topology:
        """The node's topology. If none was given, one is made up from what Slurm knows."""
        if self._config and self._config.topology:
            return self._config.topology
        return _made_up_topology(self.node, self.gpus)

    @property
    def cores(self) -> int:
        """The number of the node's cores, as Slurm counts them."""
        return self.node.sockets * self.node.cores_per_socket

    @property
    def free_cores(self) -> int:
        """The number of cores that no job holds."""
        return max(self.cores - len(self.busy_cores), 0)


def usage_of(state: ClusterState, translator: Translator) -> dict[str, NodeUsage]:
    """Return the usage of every node, by host. A node's rank is its position in the controller's list."""
    nodes = {}
    for rank, (host, node) in enumerate(state.nodes.items()):
        nodes[host] = NodeUsage(rank, node, translator.config(host))
    for job in state.running:
        for details in job.nodes:
            for host in details.hosts:
                allocation = translator.allocation(job, details, host)
                usage = nodes[host]
                usage.held[job.label] = Holding(allocation.cores, allocation.gpus)
                usage.busy_cores |= translator.core_indexes(job, details, host)
                usage.whole_gpus |= allocation.whole_gpus
                usage.sessions.update({share.id: share.sessions or 0 for share in allocation.shares})
    return nodes


def _managed_gpus(node: SlurmNode, config: NodeConfig | None) -> Iterator[ManagedGpu]:
    """Yield a node's GPUs in the order of Slurm's indexes.

    The controller knows only types and totals. Slurm's files add ids, cores and unequal shards, if they agree with it.
    """
    types: list[str | None] = []
    for entry in node.gres:
        if entry.name == "gpu":
            types += [entry.type] * min(entry.amount, MAX_GPUS)
    if config is None or len(config.gpus) != len(types):
        share_counts = split_evenly(node.gres_count(*SHARED_GRES), len(types) or 1)
        for index, (gpu_type, shares) in enumerate(zip(types, share_counts)):
            yield ManagedGpu(Gpu(index, index, "unknown", gpu_type), gpu_type, shares)
        return

    known = config.topology.gpu_ids & config.offered if config.topology else IdSet()
    max_shares = map(max, *map(config.shares, SHARED_GRES))  # for each GPU, its shards or its MPS shares
    for device, gpu_id, shares in zip(config.gpus, config.ids, max_shares):
        if config.topology and gpu_id in known:
            gpu = config.topology.gpu(gpu_id)
        else:
            gpu = Gpu(gpu_id, gpu_id, "unknown", device.type, cores=device.cores or IdSet())
        yield ManagedGpu(gpu, device.type, shares)


def _made_up_topology(node: SlurmNode, gpus: list[ManagedGpu]) -> Topology:
    cores = []
    for core_id in range(min(node.sockets * node.cores_per_socket, MAX_CORES)):
        pus = IdSet(range(core_id * node.threads, (core_id + 1) * node.threads))
        cores.append(Core(core_id, pus, core_id // node.cores_per_socket))
    by_id = sorted((managed.gpu for managed in gpus), key=lambda gpu: gpu.id)
    return Topology(node.host, tuple(cores), tuple(by_id))
