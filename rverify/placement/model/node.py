"""A node that jobs can be placed on, and the last reported health and use of its GPUs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, Optional

from rverify.placement.model.identity import Card
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare, MissingGpu
from rverify.topology.drivers.usage import IDLE_MEMORY
from rverify.topology.model import Gpu, Topology


class Inherited(NamedTuple):
    """The shares of GPUs and the counted resources that an enclosing allocation holds on a node."""

    gpus: tuple[GpuShare, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()  # the name and amount of each


class Offer(NamedTuple):
    """The part of a node that may be given to jobs."""

    cores: IdSet | None = None  # None means all of the topology's
    gpus: IdSet | None = None  # likewise
    inherited: Inherited | None = None
    assumed: bool = False  # its hardware is not known yet, only its counts
    missing: tuple[MissingGpu, ...] = ()  # the GPUs that an enclosing job did not get, though it has the node whole


class Node(NamedTuple):
    """A node of the cluster.

    Like nodes may share one `topology` object. Each then has its own GPUs' UUIDs in `uuids`, by GPU id.
    """

    rank: int
    host: str
    topology: Topology
    offer: Offer = Offer()
    uuids: Mapping[int, str] | None = None

    def card(self, gpu: Gpu) -> Card:
        """Return the identity of one of this node's GPUs."""
        uuid = gpu.uuid if self.uuids is None else self.uuids.get(gpu.id)
        return Card(gpu.id, gpu.pci, gpu.partition, uuid)

    @property
    def cards(self) -> list[Card]:
        """Return the identities of all of this node's GPUs, whether or not they are offered."""
        return [self.card(gpu) for gpu in self.topology.gpus]


class Measured(NamedTuple):
    """A GPU driver's reading: the bytes in use, and the percentage of time that the GPU was busy."""

    # These are read at run time, which Python 3.9 cannot do with `X | None`.
    memory: Optional[int] = None  # noqa: UP045
    utilization: Optional[int] = None  # noqa: UP045


class Overuse(NamedTuple):
    """A job that holds more of a GPU's memory than it has booked, in bytes."""

    job: str
    booked: int
    used: int


class StrayUse(NamedTuple):
    """A job that uses a GPU without holding it, and the bytes that it has there. They are 0 if no size is known."""

    job: str
    used: int


class GpuCondition(NamedTuple):
    """A GPU's health and use, as last reported. It is never stored, so a GPU that recovers returns by itself."""

    problem: str | None = None  # why no job may start on it
    foreign_memory: int = 0  # bytes held by processes that no job accounts for
    foreign_pids: tuple[int, ...] = ()
    measured: Measured | None = None
    overuse: tuple[Overuse, ...] = ()
    memory_by_job: Mapping[str, int] = {}  # measured bytes, for each job that holds more than it booked or booked none
    exclusive_process: bool = False  # as in `Gpu`
    compute_pids: tuple[int, ...] = ()  # in that mode, the process that has the GPU's one context
    stray_use: tuple[StrayUse, ...] = ()
    stray_pids: tuple[int, ...] = ()
    traced_memory: Mapping[str, int] = {}  # the exact bytes of each holder's own processes, where they can be seen
    is_busy: bool | None = None  # it runs kernels, or encodes or decodes video; None if the driver does not tell

    @classmethod
    def as_recorded(cls, gpu: Gpu) -> GpuCondition:
        """Return the condition that a GPU was in when its topology was taken."""
        return cls(gpu.finding, exclusive_process=gpu.exclusive_process)

    @property
    def is_locked_by_outsider(self) -> bool:
        """Return whether an outsider has the GPU in exclusive-process mode, so that no other process can use it."""
        outsiders = (*self.foreign_pids, *self.stray_pids)
        return self.exclusive_process and any(pid in outsiders for pid in self.compute_pids)

    @property
    def has_outsiders(self) -> bool:
        """Return whether an *outsider* uses the GPU: a process of no job, or of a job that does not hold it."""
        return bool(self.foreign_memory or self.foreign_pids or self.stray_use)

    @property
    def outsiders_memory(self) -> int:
        """Return the bytes that outsiders hold, which no job can book."""
        return self.foreign_memory + rounded_up(sum(stray.used for stray in self.stray_use))


def rounded_up(amount: int) -> int:
    """Round bytes up to a coarse step, since each change makes the scheduler plan again."""
    return math.ceil(amount / IDLE_MEMORY) * IDLE_MEMORY


def nodes_of(topology: Topology | Mapping[str, Topology], count: int | None = None) -> list[Node]:
    """Return the nodes of a cluster, with ranks from 0.

    A mapping gives one node for each host name. A topology gives `count` like nodes named node0, node1 and so on, or
    without a count, one node under the topology's own host name.
    """
    if not isinstance(topology, Topology):
        return [Node(rank, host, host_topology) for rank, (host, host_topology) in enumerate(topology.items())]
    if count is None:
        return [Node(0, topology.host or "node0", topology)]
    return [Node(rank, f"node{rank}", topology) for rank in range(count)]
