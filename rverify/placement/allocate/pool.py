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

from rverify.placement.allocate.fit import Fit, best_fit, most_slots
from rverify.placement.allocate.kinds import kinds_of
from rverify.placement.allocate.masks import bit_count
from rverify.placement.allocate.ranking import NodeIndex
from rverify.placement.allocate.states import Outside, State
from rverify.placement.model.node import nodes_of
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Grant, Need, Request
from rverify.placement.model.roster import Roster
from rverify.rspec.constraints import matching_ranks
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

Veto = Callable[[int, Need, Fit], Optional[Fit]]
"""Sees each node that is about to be chosen, and may change the choice on it or refuse the node."""


class Pool:
    """The nodes of a cluster, and what is in use on them."""

    def __init__(
        self, roster: Roster, policy: Policy | None = None, properties: Mapping[str, IdSet] | None = None
    ) -> None:
        self.roster, self.policy, self.properties = roster, policy or Policy(), properties or {}
        self.everyone = self.open = IdSet(roster.nodes).mask  # `open` leaves out what is down or drained
        self.index = NodeIndex()
        self.empty_states = {kind: State.empty(kind) for kind in kinds_of(roster, self.policy)}
        self.groups: dict[str | None, int] = {}
        for kind, empty in self.empty_states.items():
            self.index.add(empty, IdSet.from_mask(kind.members))
            self.groups[kind.group] = self.groups.get(kind.group, 0) | kind.members
        self._nic_use: dict[int, Counter[str]] = {}
        self._constraints: dict[str, int] = {}

    @classmethod
    def of(
        cls, topology: Topology | Mapping[str, Topology], nodes: int | None = None, policy: Policy | None = None
    ) -> Pool:
        """A pool of `nodes` like nodes, or of one node for each host name."""
        return cls(Roster(nodes_of(topology, nodes)), policy)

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

    def set_outside(self, rank: int, outside: Outside) -> None:
        self.index.move(rank, self.state(rank).with_outside(outside))

    def close(self, nodes: int) -> None:
        """Choose none of these nodes from now on, and any of the others."""
        self.open = self.everyone & ~nodes

    def allowed(self, request: Request) -> int:
        """The nodes that the request's constraint leaves."""
        if request.constraint is None:
            return self.everyone
        if request.constraint not in self._constraints:
            if len(self._constraints) > 4096:
                self._constraints.clear()
            ranks = IdSet.from_mask(self.everyone)
            matched = matching_ranks(json.loads(request.constraint), ranks, self.properties, self.roster.ranks_of)
            self._constraints[request.constraint] = matched.mask
        return self._constraints[request.constraint]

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
        kinds = ((kind.members & nodes, empty) for kind, empty in self.empty_states.items())
        return sum(bit_count(members) * _room_when_empty(empty, request) for members, empty in kinds if members)

    def _largest(self, need: Need, wanted: int, nodes: int) -> int:
        """The most slots, up to `wanted`, that any of these nodes can take now."""
        low, high = 1, max((most_slots(empty, need, wanted) for empty in self.empty_states.values()), default=0)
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
        gpus = [share.id for share in fit.shares]
        nics = self.index.states[rank].kind.nics.choose(gpus, limit, self._nic_use.get(rank))
        return Grant(rank, self.roster.nodes[rank].host, need, fit.cores, fit.shares, nics, slots)

    def _change(self, grants: Iterable[Grant], sign: int) -> None:
        for grant in grants:
            state = self.index.states.get(grant.rank)
            if state is None:  # the node has left the cluster
                continue
            self.index.move(grant.rank, state.changed(grant.need, grant.core_mask, grant.shares, sign))
            if 0 < len(grant.nics) < len(state.kind.topology.nics):
                use = self._nic_use.setdefault(grant.rank, Counter())
                for nic in grant.nics:
                    use[nic] += sign


def room_for(state: State, request: Request) -> int:
    """How many of the request's nodes (0 or 1) or slots fit in a state."""
    return most_slots(state, request.need, request.least if request.spread else 1)


def _room_when_empty(empty: State, request: Request) -> int:
    kind, need = empty.kind, request.need
    if not kind.assumed:
        return room_for(empty, request)
    # Nothing is refused on a guess about a node that has never been up.
    counts = ((bit_count(kind.cores), need.cores), (len(kind.gpus), need.gpus))
    return min([request.least if request.spread else 1, *(has // wants for has, wants in counts if wants)])
