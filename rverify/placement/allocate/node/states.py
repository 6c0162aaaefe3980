"""The state of a node: which of its cores, GPU sessions and counted resources are in use.

A state never changes. When a job starts or ends, its node moves to another state. States are interned: all nodes of one
type with the same things in use share one object. So states are compared with `is`, and whatever is worked out for one
is cached on it for all of those nodes. A state lives only while something refers to it.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import add
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from rverify.placement.allocate.bitsets import CoreMask, GpuMask, bits
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.request import HOST_MEMORY, Need
from rverify.rspec.scheduling import GpuShare

_NEARLY_FULL = 0.25  # a GPU is nearly full with less than this fraction of its memory free

_CounterKey = tuple[str, str, int]  # the three arguments of `used`
_Counters = tuple[tuple[_CounterKey, int], ...]  # a dict that can be hashed: its sorted items, without the zeros


class GpuRestrictions(NamedTuple):
    """The restrictions on a node's GPUs that do not come from what jobs have booked."""

    drained: GpuMask = 0  # by an operator, or as unhealthy
    in_foreign_use: GpuMask = 0  # used by an outsider: a process of no job that holds the GPU
    foreign_memory: tuple[int, ...] = ()  # the bytes that such processes hold, by GPU index; empty if all are 0
    taken_by_outsiders: GpuMask = 0  # such processes hold more than the policy's `max_foreign_memory`
    overused: GpuMask = 0  # a job holds more than the GPU memory that it stated
    exclusive_process: GpuMask = 0  # only one process can use it, so it takes one task of one job
    locked_by_outsiders: GpuMask = 0  # an outsider is that one process
    in_stray_use: GpuMask = 0  # one of its outsiders is a job that holds other GPUs, or none


class NodeState:
    """A snapshot of what is in use on a node. Get the first from `empty`, and all others from its methods."""

    __slots__ = (
        "__weakref__",
        "_free_memories",
        "_interned",
        "counters",
        "dense_capacity",
        "exclusive",
        "fit_cache",
        "free_cores",
        "free_totals",
        "index_row",
        "index_row_metrics",
        "linked_set_sizes",
        "memory",
        "node_type",
        "restrictions",
        "sessions",
        "slot_count_cache",
        "whole_gpus",
    )

    def __init__(
        self,
        node_type: NodeType,
        free_cores: CoreMask,
        sessions: tuple[int, ...],
        memory: tuple[int, ...],
        whole_gpus: GpuMask,
        counters: _Counters,
        restrictions: GpuRestrictions,
        exclusive: bool,
    ) -> None:
        self.node_type = node_type
        self.free_cores = free_cores
        self.sessions = sessions  # in use, by GPU index; a GPU that is held whole counts as one session
        self.memory = memory  # the bytes that jobs have booked, by GPU index
        self.whole_gpus = whole_gpus  # the GPUs that a job holds whole
        self.counters = counters  # see `used`
        self.restrictions = restrictions
        self.exclusive = exclusive  # one job holds the whole node

        # Caches. Other modules keep theirs here, so that each lasts exactly as long as the state.
        self.fit_cache: dict[Need, Any] = {}  # kept by `node.fit`
        self.slot_count_cache: dict[object, int] = {}  # kept by `node.slots`
        self.free_totals: Any = None  # kept by `node.totals`
        self.linked_set_sizes: Any = None  # kept by `node.links`
        self.index_row: list[int] = []  # kept by `index.free_resources`
        self.index_row_metrics: object = None  # the metrics for which that row was made
        self.dense_capacity: Any = None  # kept by `dense.capacity`
        self._free_memories: list[int] | None = None

        self._interned: WeakValueDictionary[object, NodeState]  # all living states of this node type, by their fields

    @classmethod
    def empty(cls, node_type: NodeType) -> NodeState:
        """Return the state of a node without jobs. Call it once for each type: it starts a new table of states."""
        zeros = (0,) * len(node_type.gpus)
        fields = (node_type.cores, zeros, zeros, 0, (), GpuRestrictions(), False)
        state = cls(node_type, *fields)
        state._interned = WeakValueDictionary()
        state._interned[fields] = state
        return state

    @property
    def is_idle(self) -> bool:
        """Return whether no job holds anything on the node."""
        return self.free_cores == self.node_type.cores and not (self.exclusive or self.counters or any(self.sessions))

    @property
    def idle_gpus(self) -> GpuMask:
        """Return the GPUs that a job could have whole: unused, enabled and not drained."""
        unused = sum([1 << index for index, sessions in enumerate(self.sessions) if not sessions])
        return (
            unused
            & self.node_type.layout.enabled
            & ~(self.restrictions.drained | self.restrictions.locked_by_outsiders)
        )

    @property
    def closed_gpus(self) -> GpuMask:
        """Return the GPUs that take no job even if they have sessions left: drained, held whole, or exclusive."""
        closed = self.whole_gpus | self.restrictions.drained | self.restrictions.locked_by_outsiders
        if self.restrictions.exclusive_process:
            closed |= sum(1 << index for index in bits(self.restrictions.exclusive_process) if self.sessions[index])
        return closed

    @property
    def full_gpus(self) -> GpuMask:
        """Return the GPUs that take only jobs which state how much GPU memory they need.

        These are the GPUs that other programs have taken, and those nearly filled by a job that exceeds its booking.
        """
        full = self.restrictions.taken_by_outsiders
        for index in bits(self.restrictions.overused):
            total = self.node_type.gpus[index].memory
            if total and self.free_memory(index) < total * _NEARLY_FULL:
                full |= 1 << index
        return full

    def used(self, counter: str, name: str, gpu_index: int = 0) -> int:
        """Return one of the node's counters. A job type is counted only where the policy gives it that limit.

        used("resource", "scratch")      the amount of a counted resource that is in use
        used("jobs", "encode")           the number of jobs of a type
        used("sessions", "encode", 2)    the sessions that jobs of a type hold on the GPU with index 2
        """
        wanted = (counter, name, gpu_index)
        for key, amount in self.counters:
            if key == wanted:
                return amount
        return 0

    def free_amount(self, resource: str) -> int:
        """Return what is left of a counted resource. It is negative if the total was lowered under running jobs."""
        free = self.node_type.amounts.get(resource, 0) - self.used("resource", resource)
        shared = self.node_type.shared_memory
        if shared and resource == HOST_MEMORY and self.restrictions.foreign_memory:
            free -= shared.foreign_of_host(self.restrictions.foreign_memory)
        return free

    def free_memory(self, gpu_index: int) -> int:
        """Return one GPU's entry in `free_memories`."""
        return self.free_memories[gpu_index]

    @property
    def free_memories(self) -> list[int]:
        """Return the bytes of each GPU that neither jobs nor other programs hold. An entry may be negative."""
        if self._free_memories is None:
            foreign = self.restrictions.foreign_memory
            held = tuple(map(add, self.memory, foreign)) if foreign else self.memory
            free = [(gpu.memory or 0) - amount for gpu, amount in zip(self.node_type.gpus, held)]
            shared = self.node_type.shared_memory
            self._free_memories = shared.free_memories(free, held, self.free_amount(HOST_MEMORY)) if shared else free
        return self._free_memories

    def changed(self, need: Need, cores: CoreMask, shares: Iterable[GpuShare], sign: int) -> NodeState:
        """Return the state after a job takes these cores and GPU shares (`sign` is 1) or gives them back (-1).

        Cores and GPUs that the node no longer offers are ignored.
        """
        node_type = self.node_type
        is_taken = sign > 0
        index_of = node_type.index_of
        share_by_index = {index_of[share.id]: share for share in shares if share.id in index_of}

        sessions = list(self.sessions)
        memory = list(self.memory)
        whole_gpus = self.whole_gpus
        for index, share in share_by_index.items():
            sessions[index] += sign * (share.sessions or 1)
            memory[index] += sign * (share.memory or 0)
            if share.sessions:
                continue
            if is_taken:
                whole_gpus |= 1 << index
            else:
                whole_gpus &= ~(1 << index)

        free_cores = self.free_cores & ~cores if is_taken else self.free_cores | (cores & node_type.cores)
        counters = self.counters
        if need.resources or need.type or need.memory or node_type.shared_memory:
            counters = self._changed_counters(need, share_by_index, sign)
        exclusive = is_taken if need.exclusive else self.exclusive
        return self._intern(
            free_cores, tuple(sessions), tuple(memory), whole_gpus, counters, self.restrictions, exclusive
        )

    def with_restrictions(self, restrictions: GpuRestrictions) -> NodeState:
        """Return the state with the same jobs, and other restrictions on its GPUs."""
        return self._intern(
            self.free_cores, self.sessions, self.memory, self.whole_gpus, self.counters, restrictions, self.exclusive
        )

    def overlap(self, other: NodeState) -> NodeState:
        """Return the state in which a thing is free only if it is free in both this state and `other`."""
        counters = self.counters
        if other.counters != counters:
            mine = dict(counters)
            theirs = dict(other.counters)
            counters = tuple(sorted([(key, max(mine.get(key, 0), theirs.get(key, 0))) for key in {*mine, *theirs}]))
        return self._intern(
            self.free_cores & other.free_cores,
            tuple(map(max, self.sessions, other.sessions)),
            tuple(map(max, self.memory, other.memory)),
            self.whole_gpus | other.whole_gpus,
            counters,
            self.restrictions,
            self.exclusive or other.exclusive,
        )

    def _intern(self, *fields: Any) -> NodeState:
        """Return the one state of this node type that has these fields, which are the constructor's in its order."""
        state = self._interned.get(fields)
        if state is None:
            state = self._interned[fields] = NodeState(self.node_type, *fields)
            state._interned = self._interned
        return state

    def _changed_counters(self, need: Need, share_by_index: dict[int, GpuShare], sign: int) -> _Counters:
        job_type = self.node_type.policy.job_type(need.type)
        type_name = need.type or ""
        changes = [(("resource", resource, 0), amount) for resource, amount in self.node_type.amounts_needed(need)]
        if shared := self.node_type.shared_memory:
            changes.append((("resource", HOST_MEMORY, 0), shared.booked_of_host(share_by_index)))
        if job_type.max_per_node:
            changes.append((("jobs", type_name, 0), 1))
        if job_type.max_sessions:
            for index, share in share_by_index.items():
                changes.append((("sessions", type_name, index), share.sessions or 1))
        counters = dict(self.counters)
        for key, amount in changes:
            counters[key] = counters.get(key, 0) + sign * amount
        return tuple(sorted([(key, amount) for key, amount in counters.items() if amount]))
