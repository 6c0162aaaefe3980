"""Try to place one job without delaying any reservation that is ahead of it in the queue."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rverify.placement.allocate.bitsets import FEW_NODES, NodeMask, bit_count
from rverify.placement.allocate.groups import NodesByCapacity, total_capacity
from rverify.placement.allocate.node.fit import Fit, best_fit
from rverify.placement.allocate.node.slots import max_slots
from rverify.placement.allocate.node.states import NodeState
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.job import Job
from rverify.placement.model.request import Grant, Need, Request
from rverify.placement.schedule.backfill.domains import BackfillDomain, BackfillDomains
from rverify.placement.schedule.backfill.reservation import BackfillWindow, Reservation
from rverify.placement.schedule.backfill.room import room_beside
from rverify.placement.schedule.queue.order import QueueKey
from rverify.rspec.idset import IdSet

_DomainAndReservation = tuple[BackfillDomain, Reservation]


class BackfillContext(NamedTuple):
    """The reservations, and the place in the queue of a job that is not at its head."""

    domains: BackfillDomains
    key: QueueKey


class PlacementAttempt:
    """One try at placing one job. It books nothing. `context` is None for the head of the queue.

    A reservation *applies* to the job if it is ahead in the queue and its window does not admit the job. After a
    failure, `window`, `capacity` and `is_cacheable` say why it failed.
    """

    def __init__(self, pool: Pool, job: Job, request: Request, now: float, context: BackfillContext | None) -> None:
        self.job = job
        self.request = request
        self.now = now
        self.window: BackfillWindow | None = None  # what any of the reservations that refused the job would admit
        self.capacity: int | None = None  # the most nodes or slots that it could have had, if they were counted
        # Whether only a change on some node can help, so that the cache may skip the job's class until there is one.
        # The cache consults only the reservation of a node's owner, so a refusal by any other is not cacheable.
        self.is_cacheable = True
        self._pool = pool
        self._context = context
        self._slack_used: dict[Reservation, int] = {}  # how much of each one's slack the nodes chosen so far take
        self._reservations_by_rank: dict[int, list[_DomainAndReservation]] = {}  # the cache of `_reservations_on`

    def place(self, places: Sequence[NodeMask]) -> list[Grant] | None:
        """Return grants for the job on free resources, or None if there are none that it may take.

        `places` are sets of nodes, the most preferred first. The last includes all the others.
        """
        if self.request.min_count > 1 and not self._has_enough_room(places[-1]):
            return None
        if self._context is None:
            return self._pool.choose(self.request, places)
        if not self._wide_reservations(places[-1]):
            return self._pool.choose(self.request, places, self)
        # Ignore the reservations at first, since that is cheaper and the best place is often on other nodes.
        grants = self._pool.choose(self.request, places)
        if grants and any(self._reservations_on(grant.rank) for grant in grants):
            return self._place_around_reservations(places)
        return grants

    def closed_nodes(self, nodes: NodeMask) -> NodeMask:
        """Return nodes that a wide reservation without slack closes to the job. Only those on `nodes` are asked.

        This is a quick filter that visits no node. Other nodes may turn out to be closed too.
        """
        closed = 0
        for domain, reservation in self._wide_reservations(nodes):
            if not reservation.slack:
                closed |= reservation.nodes_closed_to(self.request.need)
                self._note_refusal(reservation, reservation.nodes == domain.owned_nodes)
        return closed

    def usable_state(self, rank: int, state: NodeState, preempted: Sequence[Job]) -> NodeState:
        """Return a node's state with what is reserved counted as in use, for the search for victims.

        `state` is that of the node without the jobs in `preempted`.
        """
        for domain, reservation in self._reservations_on(rank):
            # Each node is judged on its own here, so a job on several could use the same slack several times.
            slack = reservation.slack if self.request.min_count == 1 else 0
            state = state.overlap(reservation.backfill_state(rank, slack, preempted))
            self._note_refusal(reservation, bool(domain.owned_nodes >> rank & 1))
        return state

    def _has_enough_room(self, within: NodeMask) -> bool:
        """Return False if there is room for too few of the job's nodes or slots, and set `capacity`.

        Counting is much cheaper than choosing, and the count also tells which other jobs cannot start.
        """
        pool = self._pool
        request = self.request
        nodes_by_capacity = pool.nodes_by_capacity(request, pool.available & pool.allowed(request) & within)
        self.capacity = total_capacity(nodes_by_capacity)
        if self.capacity < request.min_count:
            return False
        if not self._context:
            return True
        if not request.spread and not self._has_enough_open_nodes(nodes_by_capacity[1]):
            return False
        return self._has_enough_room_beside_reservations(nodes_by_capacity, self._context)

    def _has_enough_room_beside_reservations(self, free: NodesByCapacity, context: BackfillContext) -> bool:
        """Return False if the reservations leave the job too little of this room, and then lower `capacity`."""
        nodes = sum(free.values())
        if bit_count(nodes) > FEW_NODES:
            nodes &= ~self.closed_nodes(nodes)
        # Count each node under the first reservation that holds it. That leaves the nodes that none holds.
        held_by: dict[_DomainAndReservation, NodeMask] = {}
        for domain, reservation in self._applying(context.domains.on_any(nodes), context.key):
            held = nodes & reservation.held_nodes
            if held:
                held_by[domain, reservation] = held
                nodes ^= held
        found = total_capacity({capacity: with_capacity & nodes for capacity, with_capacity in free.items()})
        wanted = self.request.min_count
        for (_, reservation), held in held_by.items():
            if found < wanted:
                found += room_beside(self._pool, reservation, self.request.need, free, held, wanted - found)
        if found >= wanted:
            return True
        self.capacity = found
        for (domain, reservation), held in held_by.items():
            owns_them_all = not held & ~domain.owned_nodes
            self._note_refusal(reservation, owns_them_all)
        return False

    def _has_enough_open_nodes(self, nodes: NodeMask) -> bool:
        """Return False if the reservations close too many of these nodes to a job that is not spread."""
        # The job may have the nodes that no reservation closes, and as many of the others as there is slack for.
        closed_by = self._closed_nodes_by_reservation(nodes)
        open_nodes = nodes
        from_slack = 0
        for (_, reservation), closed in closed_by.items():
            open_nodes &= ~closed
            from_slack += min(reservation.slack, bit_count(closed))
        if bit_count(open_nodes) + from_slack >= self.request.min_count:
            return True
        for (domain, reservation), closed in closed_by.items():
            if closed:
                owns_them_all = not closed & ~domain.owned_nodes
                self._note_refusal(reservation, owns_them_all)
        return False

    def _closed_nodes_by_reservation(self, nodes: NodeMask) -> dict[_DomainAndReservation, NodeMask]:
        """Return the nodes among these on which each reservation leaves no room, apart from its slack.

        If the nodes are many, only the wide reservations are asked.
        """
        need = self.request.need
        closed_by: dict[_DomainAndReservation, NodeMask] = {}
        if bit_count(nodes) > FEW_NODES:
            for domain, reservation in self._wide_reservations(nodes):
                closed_by[domain, reservation] = reservation.nodes_closed_to(need) & nodes
            return closed_by
        for rank in IdSet.from_mask(nodes):
            for domain, reservation in self._reservations_on(rank):
                if not max_slots(reservation.backfill_state(rank), need, 1):
                    closed_by[domain, reservation] = closed_by.get((domain, reservation), 0) | (1 << rank)
        return closed_by

    def _place_around_reservations(self, places: Sequence[NodeMask]) -> list[Grant] | None:
        """Choose grants again, this time checking each node against the reservations that apply to the job."""
        not_closed = ~self.closed_nodes(self._pool.available & places[-1])
        return self._pool.choose(self.request, [place & not_closed for place in places], self)

    def allowed_slots(self, rank: int, slots: int) -> int:
        """Return how many of these slots a node can take without delaying a reservation. See `Veto`."""
        reservations = self._reservations_on(rank)
        allowed = max_slots(self._allowed_state(rank, reservations), self.request.need, slots)
        if allowed < slots:
            for _, reservation in reservations:
                self._note_refusal(reservation, False)  # choosing the nodes in another order could succeed
        return allowed

    def fit_if_restricted(self, rank: int, need: Need) -> Fit | None:
        """Return the fit that delays no reservation on a node that one holds, if there is any. See `Veto`."""
        reservations = self._reservations_on(rank)
        return best_fit(self._allowed_state(rank, reservations), need) if reservations else None

    def allowed_fit(self, rank: int, need: Need, fit: Fit) -> Fit | None:
        """Replace the pool's choice on one node by one that delays no reservation, or refuse it. See `Veto`."""
        reservations = self._reservations_on(rank)
        if not reservations:
            return fit
        allowed_fit = best_fit(self._allowed_state(rank, reservations), need)
        if allowed_fit:
            for _, reservation in reservations:
                if reservation.slack:
                    used = reservation.slack_used_by(rank, need, allowed_fit)
                    self._slack_used[reservation] = self._slack_used.get(reservation, 0) + used
            return allowed_fit
        for domain, reservation in reservations:
            # With slack, or with fewer slots on the node, choosing the nodes in another order could succeed.
            is_certain = need is self.request.need and (self.request.min_count == 1 or not reservation.slack)
            self._note_refusal(reservation, is_certain and bool(domain.owned_nodes >> rank & 1))
        return None

    def _allowed_state(self, rank: int, reservations: Sequence[_DomainAndReservation]) -> NodeState:
        """Return a node's state with what these reservations keep counted as in use, less their unused slack."""
        state = self._pool.state(rank)
        for _, reservation in reservations:
            slack_left = reservation.slack - self._slack_used.get(reservation, 0)
            allowed = reservation.backfill_state(rank, slack_left)
            state = state.overlap(allowed) if len(reservations) > 1 else allowed
        return state

    def _reservations_on(self, rank: int) -> list[_DomainAndReservation]:
        """Return the reservations that apply to the job and hold something on a node."""
        if not self._context:
            return []
        if rank not in self._reservations_by_rank:
            self._reservations_by_rank[rank] = [
                (domain, reservation)
                for domain, reservation in self._applying(self._context.domains.on_node(rank), self._context.key)
                if reservation.nodes >> rank & 1 and reservation.held_nodes >> rank & 1
            ]
        return self._reservations_by_rank[rank]

    def _wide_reservations(self, nodes: NodeMask) -> list[_DomainAndReservation]:
        """Return the wide reservations that apply to the job and cover any of these nodes."""
        if not self._context:
            return []
        return [
            (domain, reservation)
            for domain, reservation in self._applying(self._context.domains.wide(), self._context.key)
            if reservation.nodes & nodes and reservation.is_wide
        ]

    def _applying(self, domains: Iterable[BackfillDomain], key: QueueKey) -> Iterator[_DomainAndReservation]:
        """Yield the reservations of these domains that are ahead of `key`, and whose window does not admit the job."""
        for domain in domains:
            if domain.key < key:
                reservation = domain.active_reservation
                if reservation and not reservation.window.admits(self.job, self.now, self._pool.policy):
                    yield domain, reservation

    def _note_refusal(self, reservation: Reservation, is_cacheable: bool) -> None:
        """Record that a reservation kept something from the job."""
        self.window = self.window.widened_by(reservation.window) if self.window else reservation.window
        if not is_cacheable:
            self.is_cacheable = False
