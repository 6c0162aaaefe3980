"""The nodes under the policy and the controls: a pool that is always in line with all three."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from rverify.placement.allocate.pool import Pool
from rverify.placement.allocate.states import Outside
from rverify.placement.model.controls import Controls, Pin
from rverify.placement.model.identity import renumbered
from rverify.placement.model.node import GpuCondition
from rverify.placement.model.request import Request
from rverify.placement.model.roster import Roster
from rverify.placement.model.settings import overlay_of
from rverify.placement.schedule.lanes import Demand
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet


class Cluster:
    """A change of nodes, policy or live settings needs a new one."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.roster = Roster(snapshot.nodes)
        self.configured_policy, self.controls = snapshot.policy, snapshot.controls
        self.overlay = overlay_of(self.controls.settings, self.roster)
        self.policy = snapshot.policy.overlaid(self.overlay)
        self.pool = Pool(self.roster, self.policy, snapshot.properties, snapshot.learned)
        self.conditions = {rank: each for rank, each in snapshot.conditions.items() if rank in self.roster.nodes}
        self.set_down(snapshot.down)
        self._limit_gpus([*self.conditions, *self._ranks_on(self.controls.drained_gpus)])

    def set_down(self, ranks: IdSet) -> None:
        self.down = ranks
        self.pool.close(ranks.mask | IdSet(self._ranks_on(self.controls.drained_nodes)).mask)

    def set_controls(self, controls: Controls) -> bool:
        """Returns whether any drain has changed."""
        before, self.controls = self.controls, controls
        if before.drained_nodes is controls.drained_nodes and before.drained_gpus is controls.drained_gpus:
            return False
        self.set_down(self.down)
        self._limit_gpus(self._ranks_on({*before.drained_gpus, *controls.drained_gpus}))
        return True

    def set_conditions(self, rank: int, conditions: Mapping[int, GpuCondition]) -> bool:
        """Returns whether that changes what fits."""
        before = self.pool.state(rank)
        self.conditions[rank] = conditions
        self._limit_gpus([rank])
        return self.pool.state(rank) is not before

    def drain_reasons(self, rank: int) -> dict[int, str]:
        """An operator's reason for each drained GPU of a node, by the id that it has now."""
        node = self.roster.nodes[rank]
        drains = self.controls.drained_gpus.get(node.host, ())
        return {id_: drain.reason for drain in drains for id_ in drain.card.ids_among(node.cards)}

    def pinned_demand(self, request: Request, pin: Pin) -> Demand:
        hosts = Hostlist.parse(pin.hosts)
        if pin.gpus:
            ids = IdSet.parse(pin.gpus)
            now = {host: IdSet(renumbered(ids, pin.cards.get(host, ()), self.roster.cards_on(host))) for host in hosts}
            # A request has one set of ids, so the hosts on which the cards are now numbered otherwise drop out.
            ((ids, _),) = Counter(each for each in now.values() if each).most_common(1) or [(IdSet(), 0)]
            hosts = Hostlist(host for host in now if now[host] == ids)
            request = request._replace(need=request.need._replace(gpu_mask=request.need.gpu_mask & ids.mask))
        return Demand(request, self.roster.ranks_of(hosts).mask, pinned=True)

    def _ranks_on(self, hosts: Iterable[str]) -> list[int]:
        return [rank for host in hosts for rank in self.roster.ranks_on(host)]

    def _limit_gpus(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            drained, said = self.drain_reasons(rank), self.conditions.get(rank, {})
            ids = list(self.pool.state(rank).kind.index_of)
            conditions = [said.get(id_, GpuCondition()) for id_ in ids]
            foreign = tuple(each.foreign_memory for each in conditions)
            outside = Outside(
                sum(1 << at for at, each in enumerate(conditions) if each.problem or ids[at] in drained),
                sum(1 << at for at, each in enumerate(conditions) if each.has_foreign_use),
                foreign if any(foreign) else (),
            )
            self.pool.set_outside(rank, outside)
