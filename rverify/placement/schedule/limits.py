"""Limits on the GPUs that a user holds, counted in parts of a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import inf

from rverify.placement.allocate.columns import Column
from rverify.placement.allocate.masks import first_bit
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.request import Grant
from rverify.placement.model.users import WHOLE_GPU, User, UserLimits, part_of, parts_of
from rverify.placement.schedule.lanes import Demand, Lane, toggle
from rverify.placement.schedule.order import Order


def parts_held(grants: Iterable[Grant]) -> int:
    return sum(parts_of(grant.shares) for grant in grants)


class Limits:
    """Knows which lanes are over their user's limit. Those are passed over, and reserve nothing."""

    def __init__(self, pool: Pool, order: Order, held: Mapping[object, int]) -> None:
        self._pool, self._order, self._held = pool, order, held
        self._rules = UserLimits(pool.policy.users)
        self._costs = Column()
        self._lanes_of_user: dict[object, int] = {}  # only those with a limit
        self._over = 0
        self._stale: set[object] = set()
        self.cost = lru_cache(maxsize=4096)(self._least_parts)

    def __bool__(self) -> bool:
        return bool(self._rules)

    def limit(self, user: User) -> float:
        return self._rules.of(user) if self._rules else inf

    def headroom(self, user: User) -> float:
        return max(self.limit(user) - self._held.get(user.key, 0), 0) if self._rules else inf

    def lanes_of(self, user: object) -> int:
        return self._lanes_of_user.get(user, 0)

    def costlier(self, parts: float, lanes: int) -> int:
        return self._costs.at_least(int(parts) + 1, lanes)

    def open(self, lane: Lane) -> None:
        if self.limit(lane.first.owner) < inf and (cost := self.cost(lane.demand)):
            toggle(self._lanes_of_user, lane.user, lane.bit)
            self._costs.change(lane.bit, 0, cost)

    def close(self, lane: Lane) -> None:
        if self.lanes_of(lane.user) & lane.bit:
            toggle(self._lanes_of_user, lane.user, lane.bit)
            self._costs.change(lane.bit, self.cost(lane.demand), 0)
            self._over &= ~lane.bit
            self.note(lane.user)

    def note(self, user: object) -> None:
        """The user's holdings or lanes have changed."""
        if user in self._lanes_of_user:
            self._stale.add(user)

    def over(self) -> int:
        while self._stale:
            if lanes := self.lanes_of(self._stale.pop()):
                self._over = self._over & ~lanes | self._over_among(lanes)
        return self._over

    def waited_for(self, lanes: int) -> Lane | None:
        """Among one user's lanes, one that is over the limit and that the user's later jobs may no longer overtake."""
        user = self._order.best(lanes & -lanes).first.owner
        over = self.costlier(self.headroom(user), lanes)
        urgent = over and self._order.urgent(over ^ self.costlier(self.limit(user), over))
        return self._order.best(urgent) if urgent else None

    def _over_among(self, lanes: int) -> int:
        over = self.costlier(self.headroom(self._order.best(lanes & -lanes).first.owner), lanes)
        if over and over != lanes and (lane := self.waited_for(lanes)):
            over |= lanes ^ self._order.ahead_of(self._order.key(lane.first, lane), lanes)
        return over

    def _least_parts(self, demand: Demand) -> int:
        """What a job takes where that is least: a session is less of a GPU that has more of them."""
        request, need, catalogue = demand.request, demand.request.need, self._pool.catalogue
        if not (need.sessions or need.exclusive):
            return request.gpus * WHOLE_GPU
        nodes = self._pool.able(request, self._pool.allowed(request) & demand.within)
        gpus = catalogue.usable(need) & catalogue.grid.gpus_of(nodes)
        if need.sessions:
            limits = (limit for limit, alike in catalogue.gpus_by_limit.items() if alike & gpus)
            return request.gpus * min((part_of(need.sessions_of(limit), limit) for limit in limits), default=0)
        counts = catalogue.grid.total(gpus)
        rank = first_bit(counts.least(nodes))
        fewest = sum((digit >> rank & 1) << place for place, digit in enumerate(counts.digits)) if nodes else 0
        return max(request.least * fewest, request.gpus) * WHOLE_GPU
