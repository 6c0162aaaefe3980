"""The allocator: choose nodes, cores and GPUs for a request, and keep track of what is in use.

It is pure: it reads no clock, no environment and no file.

    pool = Pool.of(topology, nodes=4, policy=policy)
    grants = pool.allocate(Request.of(cores=8, gpus=1))
    pool.free(grants)

The scheduler calls `choose` and `take` separately, because it often asks where a job would go without starting it.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

from rverify.placement.allocate.bitsets import FEW_NODES, NodeMask, bit_count, bits, first_bit
from rverify.placement.allocate.dense.packer import Packer
from rverify.placement.allocate.groups import GroupTree, NodesByCapacity, total_capacity
from rverify.placement.allocate.index.catalogue import Catalogue
from rverify.placement.allocate.index.node_index import NodeIndex
from rverify.placement.allocate.node.fit import Fit, best_fit
from rverify.placement.allocate.node.gpus import mode_of
from rverify.placement.allocate.node.node_types import NodeType, node_types_of
from rverify.placement.allocate.node.slots import max_slots
from rverify.placement.allocate.node.states import GpuRestrictions, NodeState
from rverify.placement.allocate.node.totals import Totals, needed_totals
from rverify.placement.allocate.whole_nodes import MissingGpuCounts
from rverify.placement.model.mix import LearnedMix
from rverify.placement.model.node import nodes_of
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Grant, Need, Request
from rverify.rspec.constraints import matching_ranks
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

_CACHED_CHANGES = 8192
_CACHED_CONSTRAINTS = 4096


class Veto(Protocol):
    """A say in the choice of each node. Backfill guards reservations with it."""

    def allowed_fit(self, rank: int, need: Need, fit: Fit) -> Fit | None:
        """Return the fit that is about to be chosen, another fit on the same node, or None to refuse it."""

    def fit_if_restricted(self, rank: int, need: Need) -> Fit | None:
        """Return the allowed fit on a node where the job may not have just any, and otherwise None."""

    def allowed_slots(self, rank: int, slots: int) -> int:
        """Return how many of these slots of a `spread` request would be allowed on a node."""


class _Choice(NamedTuple):
    """A node that has been chosen for a job, before it becomes a `Grant`."""

    rank: int
    need: Need
    fit: Fit
    slots: int  # how much of the request's count this node covers


class Pool:
    """The nodes of a cluster under one policy, and what is in use on them."""

    def __init__(
        self,
        node_table: NodeTable,
        policy: Policy | None = None,
        properties: Mapping[str, IdSet] | None = None,
        learned: LearnedMix | None = None,
    ) -> None:
        """Start with all nodes empty.

        `properties` has the ranks of each node property that a constraint can name. `learned` lets mode dense carry on
        from an earlier pool's `learned()`.
        """
        self.node_table = node_table
        self.policy = policy or Policy()
        self.properties = properties or {}
        self.all_nodes: NodeMask = IdSet(node_table.nodes).mask
        self.available: NodeMask = self.all_nodes  # the nodes that are neither down nor drained

        self.empty_states = {
            node_type: NodeState.empty(node_type) for node_type in node_types_of(node_table, self.policy)
        }
        self.catalogue = Catalogue(self.empty_states.values(), self.policy)
        self.index = NodeIndex(self.catalogue)
        self.groups: dict[str | None, NodeMask] = {}  # by the group's path; None has the nodes without a group
        for node_type in self.empty_states:
            self.groups[node_type.group] = self.groups.get(node_type.group, 0) | node_type.nodes

        self.missing_gpus = MissingGpuCounts(self.empty_states.values())
        self._jobs_per_nic: dict[int, Counter[str]] = {}  # by rank
        self._nodes_by_constraint: dict[str, NodeMask] = {}
        # Nodes often return to an earlier state. This cache keeps recent states alive, with all that is cached on them.
        self.changed_state = lru_cache(_CACHED_CHANGES)(NodeState.changed)

        self._packer: Packer | None = None
        modes = {self.policy.mode, *(job_type.mode for job_type in self.policy.job_types.values())}
        if "dense" in modes:
            self._packer = Packer(self.catalogue, self.index, self.allowed, learned or LearnedMix())

    @classmethod
    def of(
        cls, topology: Topology | Mapping[str, Topology], nodes: int | None = None, policy: Policy | None = None
    ) -> Pool:
        """Return a pool of `nodes` like nodes, or of one node for each host name."""
        return cls(NodeTable(nodes_of(topology, nodes)), policy)

    def allocate(self, request: Request) -> list[Grant] | None:
        """Choose and take what the request needs. Return its grants, or None if it does not fit now."""
        grants = self.choose(request)
        if grants:
            self.take(grants)
            self.learn(request, grants)
        return grants

    def choose(
        self, request: Request, places: Sequence[NodeMask] = (ANY,), veto: Veto | None = None
    ) -> list[Grant] | None:
        """Return the best grants for a request in order of rank, without taking them, or None if it does not fit now.

        `places` are the sets of nodes that it may use, in order of preference. For whole nodes, it matters more that
        they miss no GPU.
        """
        if request.need.exclusive:
            places = self.missing_gpus.fewest_first(places)
        allowed = self.available & self.allowed(request)
        wanted = max(request.min_count, request.max_count)
        if wanted == 1:
            return self._choose_one_node(request, allowed, places, veto)
        if request.min_count > 1:
            # Counting is much quicker than choosing node after node, only to run short.
            anywhere = 0
            for place in places:
                anywhere |= place
            if self.capacity(request, allowed & anywhere) < request.min_count:
                return None

        chosen: list[_Choice] = []
        missing = wanted
        for place in places:
            nodes = allowed & place
            # A veto may leave the best groups short, and then the next best are tried.
            while missing and nodes:
                to_try = self._nodes_in_fewest_groups(request, missing, nodes) if len(self.groups) > 1 else nodes
                missing = self._choose_more(request, missing, to_try, veto, chosen)
                if not missing or not to_try:
                    break
                nodes ^= to_try
                allowed ^= to_try
        if wanted - missing < request.min_count:
            return None

        chosen.sort()
        # Where the tasks do not divide evenly, the last nodes run one task fewer.
        for position in range(len(chosen) - request.short_nodes, len(chosen)):
            chosen[position] = self._with_one_slot_less(chosen[position])
        return [self._grant(request, *choice) for choice in chosen]

    def take(self, grants: Iterable[Grant]) -> None:
        """Mark these grants as in use. It does not check that they are free."""
        self._change(grants, 1)

    def free(self, grants: Iterable[Grant]) -> None:
        """Release grants that were taken."""
        self._change(grants, -1)

    def learn(self, request: Request, grants: Iterable[Grant]) -> None:
        """Tell mode dense of a job that has started. It does nothing in the other modes."""
        if self._packer:
            self._packer.learn(request, grants)

    def learned(self) -> LearnedMix | None:
        """Return what mode dense has learned of the jobs, or None if the policy does not use that mode."""
        return self._packer.learned() if self._packer else None

    def state(self, rank: int) -> NodeState:
        """Return what is in use on a node."""
        return self.index.states[rank]

    def set_restrictions(self, rank: int, restrictions: GpuRestrictions) -> None:
        """Replace the restrictions on a node's GPUs, such as drains and foreign processes."""
        old = self.state(rank)
        new = old.with_restrictions(restrictions)
        self.missing_gpus.update(rank, old, new)
        self.index.move(rank, new)

    def set_unavailable(self, nodes: NodeMask) -> None:
        """Make exactly these nodes unavailable to new jobs. All others become available."""
        self.available = self.all_nodes & ~nodes

    def allowed(self, request: Request) -> NodeMask:
        """Return the nodes that meet the request's RFC 31 constraint, whether or not they are up."""
        constraint = request.constraint
        if constraint is None:
            return self.all_nodes
        if constraint not in self._nodes_by_constraint:
            if len(self._nodes_by_constraint) > _CACHED_CONSTRAINTS:
                self._nodes_by_constraint.clear()
            ranks = IdSet.from_mask(self.all_nodes)
            matched = matching_ranks(json.loads(constraint), ranks, self.properties, self.node_table.ranks_of)
            self._nodes_by_constraint[constraint] = matched.mask
        return self._nodes_by_constraint[constraint]

    def capacity(self, request: Request, nodes: NodeMask) -> int:
        """Return how many of the request's nodes, or its slots if it is `spread`, fit on these nodes now."""
        return total_capacity(self.nodes_by_capacity(request, nodes))

    def nodes_by_capacity(self, request: Request, nodes: NodeMask) -> NodesByCapacity:
        """Group the nodes that have room for a part of the request by what each adds to its `capacity`."""
        return _nodes_by_capacity(self.index, request, request.min_count, nodes)

    def needed_totals(self, need: Need) -> Totals:
        """Return the least that a need takes on any node."""
        return needed_totals(need, (example for example, _ in self.catalogue.gpus_by_sessions))

    def capacity_when_empty(self, request: Request, nodes: NodeMask) -> int:
        """Return what `capacity` would be if these nodes had no jobs, and none of their GPUs were restricted."""
        total = 0
        for node_type in self.catalogue.assumed_types:
            total += bit_count(node_type.nodes & nodes) * _assumed_capacity(node_type, request)
            nodes &= ~node_type.nodes
        return total + total_capacity(_nodes_by_capacity(self._empty_index, request, request.min_count, nodes))

    def capable_nodes(self, request: Request, nodes: NodeMask) -> NodeMask:
        """Return the nodes that could run a part of the request if they were empty, or whose hardware is unknown."""
        unknown = sum(node_type.nodes for node_type in self.catalogue.assumed_types)
        return self._empty_index.fitting(request.need, nodes) | (unknown & nodes)

    @cached_property
    def _empty_index(self) -> NodeIndex:
        """Return a second index, in which all nodes stay empty."""
        return NodeIndex(self.catalogue)

    @cached_property
    def _group_tree(self) -> GroupTree:
        return GroupTree(self.groups)

    def _choose_one_node(
        self, request: Request, allowed: NodeMask, places: Sequence[NodeMask], veto: Veto | None
    ) -> list[Grant] | None:
        need = request.need
        for place in places:
            for rank, fit in self._best_first(need, allowed & place):
                accepted = veto.allowed_fit(rank, need, fit) if veto else fit
                if accepted:
                    return [self._grant(request, rank, need, accepted, 1)]
            allowed &= ~place
        return None

    def _nodes_in_fewest_groups(self, request: Request, wanted: int, nodes: NodeMask) -> NodeMask:
        """Narrow the nodes to the fewest groups that can take `wanted`. With no room to spare, keep all with room."""
        free = _nodes_by_capacity(self.index, request, wanted, nodes)
        if total_capacity(free) <= wanted:
            return sum(free.values())
        return self._group_tree.nodes_in_fewest_groups(free, wanted)

    def _choose_more(
        self, request: Request, missing: int, nodes: NodeMask, veto: Veto | None, chosen: list[_Choice]
    ) -> int:
        """Append the best of these nodes to `chosen`, and return how much of the request's count is still missing.

        A `spread` request first gets the nodes that take the most slots, so that it ends up on few nodes. A node on
        which the veto allows fewer slots waits for the round of that number.
        """
        free = dict(self.index.nodes_by_capacity(request.need, missing, nodes)) if request.spread else {1: nodes}
        while missing and free:
            slots = min(max(free), missing)
            need = request.need.times(slots)
            untried = sum([free.pop(capacity) for capacity in list(free) if capacity >= slots])
            if veto and slots > 1 and bit_count(untried) <= FEW_NODES:
                # Asking first saves choosing cores and GPUs that would be refused.
                for rank in bits(untried):
                    allowed = veto.allowed_slots(rank, slots)
                    if allowed < slots:
                        untried ^= 1 << rank
                        _put_back(free, 1 << rank, allowed)
            ranked: Iterable[tuple[int, Fit]] = self._best_first(need, untried, missing // slots)
            if veto and bit_count(untried) == 1:  # with nothing to rank, a fit that would be replaced is of no use
                rank = first_bit(untried)
                if restricted := veto.fit_if_restricted(rank, need):
                    ranked = [(rank, restricted)]
            for rank, fit in ranked:
                untried ^= 1 << rank
                accepted = veto.allowed_fit(rank, need, fit) if veto else fit
                if accepted:
                    chosen.append(_Choice(rank, need, accepted, slots))
                    missing -= slots
                elif veto and slots > 1:
                    _put_back(free, 1 << rank, veto.allowed_slots(rank, slots - 1))
                if missing < slots:
                    _put_back(free, untried, missing)
                    break
        return missing

    def _best_first(self, need: Need, nodes: NodeMask, wanted: int = 1) -> Iterator[tuple[int, Fit]]:
        """Return the rank and fit of each node on which the need fits, in the order of the job's mode."""
        if self._packer and mode_of(self.policy, need) == "dense":
            return self._packer.best_first(need, nodes)
        return self.index.best_first(need, nodes, wanted)

    def _with_one_slot_less(self, choice: _Choice) -> _Choice:
        """Shrink a choice by one slot. It stays within the cores and GPUs that it had, which a veto has accepted."""
        need = choice.need.resized(choice.need.slots - 1)
        gpu_ids = IdSet(share.id for share in choice.fit.shares)
        fit = best_fit(self.state(choice.rank), need._replace(gpu_mask=gpu_ids.mask, core_mask=choice.fit.cores))
        assert fit is not None
        return choice._replace(need=need, fit=fit)

    def _grant(self, request: Request, rank: int, need: Need, fit: Fit, slots: int) -> Grant:
        """Complete a choice on one node with its NICs."""
        max_hca = request.max_hca or self.policy.max_hca_per_gpu
        gpu_ids = [share.id for share in fit.shares]
        nics = self.index.states[rank].node_type.nics.choose(gpu_ids, max_hca, self._jobs_per_nic.get(rank))
        return Grant(rank, self.node_table.nodes[rank].host, need, fit.cores, fit.shares, nics, slots)

    def _change(self, grants: Iterable[Grant], sign: int) -> None:
        """Take grants (`sign` is 1) or release them (-1)."""
        for grant in grants:
            state = self.index.states.get(grant.rank)
            if state is None:  # the node has left the cluster
                continue
            self.index.move(grant.rank, self.changed_state(state, grant.need, grant.core_mask, grant.shares, sign))
            # A job that has all NICs, or none, does not make one busier than another.
            if 0 < len(grant.nics) < len(state.node_type.topology.nics):
                jobs_per_nic = self._jobs_per_nic.setdefault(grant.rank, Counter())
                for nic in grant.nics:
                    jobs_per_nic[nic] += sign


def room_for(state: NodeState, request: Request) -> int:
    """Return how many of a `spread` request's slots fit on a node in this state. For other requests it is 0 or 1."""
    return max_slots(state, request.need, request.min_count if request.spread else 1)


def _put_back(free: dict[int, NodeMask], nodes: NodeMask, capacity: int) -> None:
    """List nodes under the number of slots that they can take, if that is any."""
    if nodes and capacity:
        free[capacity] = free.get(capacity, 0) | nodes


def _nodes_by_capacity(index: NodeIndex, request: Request, wanted: int, nodes: NodeMask) -> NodesByCapacity:
    return index.nodes_by_capacity(request.need, wanted if request.spread else 1, nodes)


def _assumed_capacity(node_type: NodeType, request: Request) -> int:
    """Return the most that a node which has never been up could take, so that no job is refused on a guess.

    Only its numbers of cores and GPUs are known.
    """
    need = request.need
    gpus = len(node_type.gpus)
    capacity = request.min_count if request.spread else 1
    if need.cores:
        capacity = min(capacity, bit_count(node_type.cores) // need.cores)
    # GPUs limit the capacity only if they are too few or are wanted whole, since their session limits are unknown.
    if gpus < need.min_distinct_gpus or (need.gpus and not need.sessions):
        capacity = min(capacity, gpus // need.gpus)
    return capacity
