"""Turn the R of a job into the R of the child instance that runs in it. This module needs no Flux.

Usually the child has one broker on each node of the job. Where a node has several, they divide its cores and GPUs.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from rverify.plugins.fluxcore.gpu_properties import without_gpu_properties
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, ResourceSet, group_ranks
from rverify.rspec.scheduling import GpuShare, NodeShare, read_share, without_share


class BrokerPosition(NamedTuple):
    """The place of one of the child's brokers in the job."""

    node_index: int  # the position of its node in the job's nodelist
    local_index: int = 0  # its position among the brokers on that node
    brokers_on_node: int = 1


class Nesting:
    """A child instance within its job. `broker_hosts` has the host name of each of the child's ranks, in order."""

    def __init__(self, job_r: ResourceSet, broker_hosts: Hostlist) -> None:
        # The site's `scheduling` and properties stay. rverify's do not, since a scheduler would copy them to each job.
        self._job_r = replace(
            job_r.with_shared_gpus(),
            scheduling=without_share(job_r.scheduling),
            properties=without_gpu_properties(job_r.properties),
        )
        self._job_share = read_share(job_r.scheduling, job_r.hosts)
        self._size = len(broker_hosts)
        # None in the usual case of one broker on each node, which then needs no table.
        self._positions = None if broker_hosts == job_r.hosts else _broker_positions(job_r.hosts, broker_hosts)

    def position(self, rank: int) -> BrokerPosition:
        """Return where one of the child's ranks is in the job."""
        return self._positions[rank] if self._positions else BrokerPosition(rank)

    def holding(self, rank: int) -> Holding:
        """Return the cores and GPUs of one of the child's ranks, in the parent's numbering."""
        node_index, local_index, brokers_on_node = self.position(rank)
        parent_rank = self._job_r.ranks.select(IdSet([node_index])).first
        node_cores, node_gpus = self._job_r.holding(parent_rank)
        cores = even_slice(node_cores, local_index, brokers_on_node)
        if not cores:  # there are more brokers than cores, so some must share one
            cores = node_cores.select(IdSet([local_index % len(node_cores)]))
        return Holding(cores, even_slice(node_gpus, local_index, brokers_on_node))

    def instance_r(self) -> ResourceSet:
        """Return the child's R. Ranks and cores count from 0, GPUs keep their ids, and shared GPUs are in `R_lite`."""
        r = self._job_r.reranked()
        if self._positions is None:
            return r

        holdings = []
        for rank in range(self._size):
            cores, gpus = self.holding(rank)
            holdings.append((IdSet([rank]), Holding(IdSet(range(len(cores))), gpus)))
        node_indexes = [position.node_index for position in self._positions]
        # A broker has the properties of its node.
        properties = {}
        for name, nodes in r.properties.items():
            properties[name] = IdSet(rank for rank, node_index in enumerate(node_indexes) if node_index in nodes)
        hosts = Hostlist(r.hosts[node_index] for node_index in node_indexes)
        scheduling = r.scheduling if self._size == len(r.ranks) else None  # it describes undivided nodes
        return replace(r, groups=group_ranks(holdings), hosts=hosts, properties=properties, scheduling=scheduling)

    def shared_gpus(self, rank: int) -> tuple[GpuShare, ...]:
        """Return the job's shares of the GPUs that it does not hold whole, on the node of one of the child's ranks."""
        if self._job_share is None:
            return ()
        node = self._job_share.nodes[self.position(rank).node_index]
        return tuple(gpu for gpu in node.gpus if gpu.sessions)

    def shares(self) -> list[NodeShare] | None:
        """Return each rank's sessions, GPU memory and counted resources, or None if the job's R has no such record."""
        if self._job_share is None:
            return None
        shares = []
        for rank in range(self._size):
            position = self.position(rank)
            node = self._job_share.nodes[position.node_index]
            resources = {name: amount // position.brokers_on_node for name, amount in node.resources.items()}
            shares.append(node._replace(resources=resources))
        return shares


def even_slice(ids: IdSet, index: int, count: int) -> IdSet:
    """Cut `ids` into `count` runs of nearly equal length, and return the one at `index`.

    The ids 0-4 in two slices are 0-2 and 3-4.
    """
    start = math.ceil(index * len(ids) / count)
    stop = math.ceil((index + 1) * len(ids) / count)
    return ids.select(IdSet(range(start, stop)))


def _broker_positions(job_hosts: Hostlist, broker_hosts: Hostlist) -> list[BrokerPosition]:
    """Work out which of the job's nodes each broker is on."""
    index_of_host = {host: index for index, host in enumerate(job_hosts)}
    if len(index_of_host) == len(job_hosts) and set(broker_hosts) <= set(index_of_host):
        node_indexes = [index_of_host[host] for host in broker_hosts]
    else:  # the names do not tell the nodes apart, so go by Flux's default, block distribution
        divisor = max(len(broker_hosts), len(job_hosts))
        node_indexes = [rank * len(job_hosts) // divisor for rank in range(len(broker_hosts))]

    brokers_on_node = Counter(node_indexes)
    placed_on_node: Counter[int] = Counter()
    positions = []
    for node_index in node_indexes:
        positions.append(BrokerPosition(node_index, placed_on_node[node_index], brokers_on_node[node_index]))
        placed_on_node[node_index] += 1
    return positions
