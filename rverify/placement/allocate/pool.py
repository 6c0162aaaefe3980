"""The allocator. It is pure: no clock, no environment and no I/O.

pool = Pool.of(topology, nodes=4, policy=policy)
grants = pool.allocate(Request.of(cores=8, gpus=1))
pool.free(grants)
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Optional

from rverify.base.errors import InputError
from rverify.placement.allocate.fit import Fit, best_fit, bit_count, most_slots
from rverify.placement.allocate.nodes import Kind, Node, State
from rverify.placement.allocate.ranking import NodeIndex
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Grant, Need, Request
from rverify.rspec.constraints import matching_ranks
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

Veto = Callable[[int, Need, Fit], Optional[Fit]]
"""Sees each node that is about to be chosen, and may change the choice on it or refuse the node."""


def nodes_of(topology: Topology | Mapping[str, Topology], count: int | None = None) -> list[Node]:
    """One node for each host; or `count` like nodes named node0, node1, ...; or the topology's own host alone."""
    if not isinstance(topology, Topology):
        return [Node(rank, host, node) for rank, (host, node) in enumerate(topology.items())]
    if count is None:
        return [Node(0, topology.host or "node0", topology)]
    return [Node(rank, f"node{rank}", topology) for rank in range(count)]


class Pool:
    """The nodes of a cluster, and what is in use on them."""

    def __init__(
        self, nodes: Iterable[Node], policy: Policy | None = None, properties: Mapping[str, IdSet] | None = None
    ) -> None:
        self.policy = policy or Policy()
        self.nodes = {node.rank: node for node in nodes}
        self.properties = properties or {}
        self.everyone = self.open = IdSet(self.nodes).mask  # `open` leaves out what is down or drained
        self.index = NodeIndex()
        self._ranks_of_host: dict[str, list[int]] = {}
        self._nic_use: dict[int, Counter[str]] = {}
        self._constraints: dict[str, int] = {}
        self._sort_into_kinds()

    @classmethod
    def of(
        cls, topology: Topology | Mapping[str, Topology], nodes: int | None = None, policy: Policy | None = None
    ) -> Pool:
        """A pool of `nodes` like nodes, or of one node for each host name."""
        return cls(nodes_of(topology, nodes), policy)

    def allocate(self, request: Request) -> list[Grant] | None:
        """Take what the request needs, or return None if that is not free now."""
        grants = self.choose(request)
        if grants:
            self.take(grants)
        return grants

    def choose(self, request: Request, places: Sequence[int] = (ANY,), veto: Veto | None = None) -> list[Grant] | None:
        """The best grants, without taking them. `places` are masks of nodes, in order of preference."""
        allowed, left = self.open & self.allowed(request), max(request.least, request.most)
        anywhere = 0
        for place in places:
            anywhere |= place
        if request.least > 1 and self.capacity(request, allowed & anywhere) < request.least:
            return None
        chosen: list[tuple[int, Need, Fit, int]] = []
        for place in places:
            while left:
                slots = self._largest(request.need, left, allowed & place) if request.spread and left > 1 else 1
                need, before = request.need.times(slots), allowed
                for rank, fit in self._best_first(need, allowed & place):
                    accepted = veto(rank, need, fit) if veto else fit
                    allowed ^= 1 << rank
                    if accepted:
                        chosen.append((rank, need, accepted, slots))
                        left -= slots
                        if left < slots:
                            break
                if allowed == before or slots == 1:
                    break
        if max(request.least, request.most) - left < request.least:
            return None
        return [self._grant(request, *choice) for choice in sorted(chosen)]

    def take(self, grants: Iterable[Grant]) -> None:
        self._change(grants, 1)

    def free(self, grants: Iterable[Grant]) -> None:
        """Return what `allocate` gave."""
        self._change(grants, -1)

    def state(self, rank: int) -> State:
        return self.index.states[rank]

    def set_drained_gpus(self, rank: int, gpus: Iterable[int]) -> None:
        state = self.state(rank)
        drained = sum(1 << state.kind.index_of[gpu] for gpu in set(gpus) if gpu in state.kind.index_of)
        self.index.move(rank, state.with_drained(drained))

    def allowed(self, request: Request) -> int:
        """The nodes that the request's constraint leaves."""
        if request.constraint is None:
            return self.everyone
        if request.constraint not in self._constraints:
            if len(self._constraints) > 4096:
                self._constraints.clear()
            ranks = IdSet.from_mask(self.everyone)
            matched = matching_ranks(json.loads(request.constraint), ranks, self.properties, self.ranks_of)
            self._constraints[request.constraint] = matched.mask
        return self._constraints[request.constraint]

    def ranks_of(self, hosts: Hostlist) -> IdSet:
        """The ranks on those of these hosts that exist."""
        known = self._ranks_of_host
        names = (host for host in known if host in hosts) if len(hosts) > len(known) else hosts
        return IdSet(rank for host in names for rank in known.get(host, ()))

    def require_hosts(self, hosts: Hostlist) -> IdSet:
        absent = next((host for host in hosts if host not in self._ranks_of_host), None)
        if absent is not None:
            raise InputError(f"there is no node {absent}; the nodes are {Hostlist(self._ranks_of_host)}")
        return self.ranks_of(hosts)

    def capacity(self, request: Request, nodes: int) -> int:
        """How many of the request's nodes or slots are free now among these nodes."""
        total = 0
        for slots in range(1, (request.least if request.spread else 1) + 1):
            fitting = self.index.ranking(request.need.times(slots)).fitting & nodes
            if not fitting:
                break
            total += bit_count(fitting)
        return total

    def capacity_when_empty(self, request: Request, nodes: int) -> int:
        kinds = (kind for kind in self.index.kinds if kind.members & nodes)
        return sum(bit_count(kind.members & nodes) * _ever(kind, request) for kind in kinds)

    def _largest(self, need: Need, wanted: int, nodes: int) -> int:
        """The most slots, up to `wanted`, that any of these nodes can take now."""
        low, high = 1, max((most_slots(kind.empty, need, wanted) for kind in self.index.kinds), default=0)
        middle = high
        while low < high:
            if self.index.ranking(need.times(middle)).fitting & nodes:
                low = middle
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
        return low

    def _best_first(self, need: Need, nodes: int) -> Iterator[tuple[int, Fit]]:
        ranking = self.index.ranking(need)
        for score in ranking.scores if ranking.fitting & nodes else ():
            equals = ranking.nodes[score] & nodes
            while equals:
                rank = (equals ^ equals - 1).bit_length() - 1
                fit = best_fit(self.index.states[rank], need)
                assert fit is not None
                yield rank, fit
                equals &= equals - 1

    def _grant(self, request: Request, rank: int, need: Need, fit: Fit, slots: int) -> Grant:
        limit = request.max_hca or self.policy.max_hca_per_gpu
        nics = self.index.states[rank].kind.nics.choose(fit.gpus, limit, self._nic_use.get(rank))
        return Grant(rank, self.nodes[rank].host, need, fit.cores, fit.gpus, nics, slots)

    def _change(self, grants: Iterable[Grant], sign: int) -> None:
        for rank, _, need, cores, gpus, nics, _ in grants:
            state = self.index.states.get(rank)
            if state is None:  # the node has left the cluster
                continue
            self.index.move(rank, state.changed(need, cores, gpus, sign))
            if 0 < len(nics) < len(state.kind.topology.nics):
                use = self._nic_use.setdefault(rank, Counter())
                for nic in nics:
                    use[nic] += sign

    def _sort_into_kinds(self) -> None:
        rules = self.policy.nodes
        types: dict[object, int] = {}
        type_of: dict[int, int] = {}
        alike: dict[object, list[Node]] = {}
        for node in self.nodes.values():
            self._ranks_of_host.setdefault(node.host, []).append(node.rank)
            if id(node.topology) not in type_of:
                type_of[id(node.topology)] = types.setdefault(node.topology.node_type, len(types))
            applying = tuple(rule.applies_to(node.host) for rule in rules)
            alike.setdefault((type_of[id(node.topology)], applying, node[3:]), []).append(node)
        for nodes in alike.values():
            kind = Kind(nodes[0], [rule for rule in rules if rule.applies_to(nodes[0].host)], self.policy)
            ranks = [node.rank for node in nodes]
            self.index.add(kind, ranks, IdSet(ranks).mask)


def room_for(state: State, request: Request) -> int:
    """How many of the request's nodes (0 or 1) or slots fit in a state."""
    return most_slots(state, request.need, request.least if request.spread else 1)


def _ever(kind: Kind, request: Request) -> int:
    if not kind.assumed:
        return room_for(kind.empty, request)
    # Nothing is refused on a guess about a node that has never been up.
    need = request.need
    counts = ((bit_count(kind.cores), need.cores), (len(kind.slots), need.gpus))
    return min([request.least if request.spread else 1, *(has // wants for has, wants in counts if wants)])
