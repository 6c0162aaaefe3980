"""Kinds of node, and the states that a node of each kind can be in.

A kind is a topology with the policy applied. A state is immutable and interned, so all nodes in the same state share
one object, and whatever is worked out for it is worked out once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rverify.base.keys import last_wins
from rverify.binding.nics import NicChooser
from rverify.placement.model.policy import GpuSettings, NodeRule, NodeSettings, Policy
from rverify.placement.model.request import Need
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu, Topology


class Inherited(NamedTuple):
    """What an enclosing allocation gave a node: (id, sessions, limit, memory) of each shared GPU, and amounts."""

    gpus: tuple[tuple[int, int, int, int], ...] = ()
    resources: tuple[tuple[str, int], ...] = ()


class Node(NamedTuple):
    """A node to allocate from. Without `cores` or `gpus`, all of the topology's are offered."""

    rank: int
    host: str
    topology: Topology
    cores: IdSet | None = None
    gpus: IdSet | None = None
    inherited: Inherited | None = None
    assumed: bool = False  # its hardware is not known yet, only its counts


class Slot(NamedTuple):
    """A GPU under the policy."""

    gpu: Gpu
    enabled: bool
    limit: int
    device_limit: int  # the limit on the whole node, which is more than `limit` inside a shared allocation
    priority: int
    memory: int | None
    job_types: frozenset[str] | None
    names: frozenset[str]
    near: int
    rings: tuple[int, ...]


class Kind:
    def __init__(self, node: Node, rules: Sequence[NodeRule], policy: Policy) -> None:
        topology = node.topology
        self.topology, self.policy, self.assumed = topology, policy, node.assumed
        self.cores = (topology.core_ids if node.cores is None else node.cores).mask
        self._rules = rules
        self.settings = last_wins(NodeSettings, [rule.settings for rule in rules])
        self.weight, self.group = self.settings.weight or 0, self.settings.group
        self.max_sessions, self.job_types = self.settings.max_sessions, self.settings.job_types
        self.resources = {name: amount for rule in rules for name, amount in rule.resources.items()}
        if node.inherited:
            given = dict(node.inherited.resources)
            self.resources = {name: given.get(name, 0) for name in {*self.resources, *given}}
        offered = [gpu for gpu in topology.gpus if node.gpus is None or gpu.id in node.gpus]
        self.slots = tuple(self._slot(gpu, node.inherited or Inherited()) for gpu in offered)
        self.index_of = {slot.gpu.id: index for index, slot in enumerate(self.slots)}
        self.members = 0  # a mask of ranks
        self.states: dict[tuple[Any, ...], State] = {}
        self._permitted: dict[Need, tuple[int, ...]] = {}
        zeros = (0,) * len(self.slots)
        self.empty = self.state(self.cores, zeros, zeros, 0, (), 0, False)

    def state(self, *fields: Any) -> State:
        state = self.states.get(fields)
        if state is None:
            state = self.states[fields] = State(self, *fields)
        return state

    def forget_unused_states(self) -> None:
        self.states = {key: state for key, state in self.states.items() if state.members or state is self.empty}

    def permitted(self, need: Need) -> tuple[int, ...]:
        """The GPUs that this job may ever use, as indexes into `slots`."""
        found = self._permitted.get(need)
        if found is None:
            if len(self._permitted) > 4096:
                self._permitted.clear()
            found = self._permitted[need] = tuple(
                index
                for index, slot in enumerate(self.slots)
                if self.offers(slot, need) and self.takes_type(slot, need.type)
            )
        return found

    def offers(self, slot: Slot, need: Need) -> bool:
        named = need.resource is None or need.resource in slot.names
        return slot.enabled and named and bool(need.gpu_mask >> slot.gpu.id & 1)

    def takes_type(self, slot: Slot, name: str | None) -> bool:
        own = self.policy.job_type(name).gpus
        return (slot.job_types is None or name in slot.job_types) and (own is None or slot.gpu.id in own)

    @cached_property
    def nics(self) -> NicChooser:
        return NicChooser(self.topology)

    @cached_property
    def distances(self) -> list[list[int]]:
        """How far apart each pair of GPUs is. One step of a higher digit outweighs any sum of lower ones."""
        gpus, base = [slot.gpu for slot in self.slots], len(self.slots) ** 2 + 1

        def distance(one: Gpu, other: Gpu) -> int:
            same_card = one.pci is not None and one.pci == other.pci
            apart = (
                one.vendor != other.vendor,
                not same_card and other.id not in one.peers,
                one.numa is None or one.numa != other.numa,
                one.package is None or one.package != other.package,
                not same_card,
            )
            return sum(int(flag) * base**power for power, flag in enumerate(reversed(apart)))

        return [[0 if one is other else distance(one, other) for other in gpus] for one in gpus]

    def gpu_settings(self, gpu: Gpu) -> GpuSettings:
        matching = [each.settings for rule in self._rules for each in rule.gpus if each.match.matches(gpu)]
        return last_wins(GpuSettings, matching)

    def _slot(self, gpu: Gpu, inherited: Inherited) -> Slot:
        settings = self.gpu_settings(gpu)
        limit = device_limit = settings.max_sessions or 1
        memory = gpu.memory if settings.memory is None else settings.memory
        for id_, sessions, parent_limit, parent_memory in inherited.gpus:
            if id_ == gpu.id:
                limit, device_limit = min(settings.max_sessions or sessions, sessions), parent_limit
                memory = parent_memory or memory
        declared = (name for name, resource in self.policy.gpu_resources.items() if resource.match.matches(gpu))
        return Slot(
            gpu,
            settings.enabled is not False,
            limit,
            device_limit,
            settings.priority or 0,
            memory,
            settings.job_types,
            frozenset({gpu.resource, *declared}),
            gpu.cores.mask & self.cores,
            tuple(ring.mask for ring in gpu.core_rings),
        )


class State:
    """What is in use on a node. `sessions` and `memory` follow `kind.slots`; `whole` and `drained` mask them."""

    __slots__ = ("counters", "drained", "exclusive", "fits", "free", "kind", "members", "memory", "sessions", "whole")

    def __init__(
        self,
        kind: Kind,
        free: int,
        sessions: tuple[int, ...],
        memory: tuple[int, ...],
        whole: int,
        counters: tuple[tuple[tuple[str, str, int], int], ...],
        drained: int,
        exclusive: bool,
    ) -> None:
        self.kind, self.free, self.sessions, self.memory, self.whole = kind, free, sessions, memory, whole
        self.counters = counters  # in use of each counted resource, and by each job type that has a limit
        self.drained, self.exclusive = drained, exclusive
        self.members = 0
        self.fits: dict[Need, Any] = {}

    @property
    def is_idle(self) -> bool:
        return self.free == self.kind.cores and not (self.exclusive or self.counters or any(self.sessions))

    def used(self, what: str, name: str, index: int = 0) -> int:
        """A counter: a `resource`, the `jobs` of a type, or a type's `sessions` on one GPU."""
        return next((amount for key, amount in self.counters if key == (what, name, index)), 0)

    def changed(self, need: Need, cores: int, gpus: Iterable[int], sign: int) -> State:
        """After a grant is taken (+1) or returned (-1). A whole GPU counts as one session."""
        kind = self.kind
        sessions, memory, whole = list(self.sessions), list(self.memory), self.whole
        indexes = [kind.index_of[gpu] for gpu in gpus if gpu in kind.index_of]
        for index in indexes:
            sessions[index] += sign * (need.sessions or 1)
            memory[index] += sign * need.gpu_memory
            if not need.sessions:
                whole = whole | 1 << index if sign > 0 else whole & ~(1 << index)
        free = self.free & ~cores if sign > 0 else self.free | cores & kind.cores
        counters = self._counted(need, indexes, sign) if need.resources or need.type else self.counters
        exclusive = sign > 0 if need.exclusive else self.exclusive
        return kind.state(free, tuple(sessions), tuple(memory), whole, counters, self.drained, exclusive)

    def with_drained(self, drained: int) -> State:
        fields = (self.free, self.sessions, self.memory, self.whole, self.counters, drained, self.exclusive)
        return self.kind.state(*fields)

    def overlap(self, other: State) -> State:
        """The state in which only what is free in both is free."""
        mine, theirs = dict(self.counters), dict(other.counters)
        return self.kind.state(
            self.free & other.free,
            tuple(map(max, self.sessions, other.sessions)),
            tuple(map(max, self.memory, other.memory)),
            self.whole | other.whole,
            tuple(sorted((key, max(mine.get(key, 0), theirs.get(key, 0))) for key in {*mine, *theirs})),
            self.drained,
            self.exclusive or other.exclusive,
        )

    def _counted(self, need: Need, indexes: Sequence[int], sign: int) -> tuple[tuple[tuple[str, str, int], int], ...]:
        limits, name = self.kind.policy.job_type(need.type), need.type or ""
        changes = [(("resource", resource, 0), amount) for resource, amount in need.resources]
        if limits.max_per_node:
            changes.append((("jobs", name, 0), 1))
        if limits.max_sessions:
            changes += [(("sessions", name, index), need.sessions or 1) for index in indexes]
        counters = dict(self.counters)
        for key, amount in changes:
            counters[key] = counters.get(key, 0) + sign * amount
        return tuple(sorted(item for item in counters.items() if item[1]))
