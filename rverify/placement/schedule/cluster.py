"""Keep the allocator's pool in step with the nodes, the policy, the operators' controls and the health of the GPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from rverify.placement.allocate.default_shares import DefaultShares
from rverify.placement.allocate.node.layouts import GpuUnderPolicy
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.allocate.node.states import GpuRestrictions
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.controls import Controls, Pin
from rverify.placement.model.identity import renumbered
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.request import Grant, Request
from rverify.placement.model.settings import overlay_of
from rverify.placement.schedule.demand import Demand
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet


class Cluster:
    """The nodes and their pool, with the policy, drains and GPU conditions applied.

    Drains, down nodes and conditions change in place. A change of the nodes, the policy or the live settings needs a
    new `Cluster`.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.node_table = NodeTable(snapshot.nodes)
        self.configured_policy = snapshot.policy
        self.controls = snapshot.controls
        self.live_settings = overlay_of(self.controls.settings, self.node_table)
        self.policy = snapshot.policy.overlaid(self.live_settings)
        self.pool = Pool(self.node_table, self.policy, snapshot.properties, snapshot.learned)
        self._default_shares = DefaultShares(self.pool)
        self.conditions = {
            rank: conditions for rank, conditions in snapshot.conditions.items() if rank in self.node_table.nodes
        }
        self.set_down(snapshot.down)
        self._update_gpu_restrictions([*self.conditions, *self._ranks_on(self.controls.drained_gpus)])

    def set_down(self, ranks: IdSet) -> None:
        """Replace the set of down ranks. The pool chooses neither those nor the drained nodes."""
        self.down = ranks
        drained = IdSet(self._ranks_on(self.controls.drained_nodes))
        self.pool.set_unavailable(ranks.mask | drained.mask)

    def set_controls(self, controls: Controls) -> bool:
        """Replace the controls, and return whether the drains may have changed. Live settings are not applied."""
        before = self.controls
        self.controls = controls
        if before.drained_nodes is controls.drained_nodes and before.drained_gpus is controls.drained_gpus:
            return False
        self.set_down(self.down)
        self._update_gpu_restrictions(self._ranks_on({*before.drained_gpus, *controls.drained_gpus}))
        return True

    def set_conditions(self, rank: int, conditions: Mapping[int, GpuCondition]) -> bool:
        """Replace the conditions of a node's GPUs, and return whether that changes what fits on it."""
        before = self.pool.state(rank)
        if conditions:
            self.conditions[rank] = conditions
        else:
            self.conditions.pop(rank, None)
        self._update_gpu_restrictions([rank])
        return self.pool.state(rank) is not before  # equal states are one object

    def resolved(self, request: Request) -> Request:
        """Return a request as the policy reads it: with its GPU resources, and with a share if it names none."""
        return self._default_shares.apply(request.with_gpu_resources_resolved(self.policy))

    def with_request_resolved(self, job: Job) -> Job:
        """Return a waiting job with its request `resolved`. It is the same object if that changes nothing."""
        request = self.resolved(job.request)
        return job if request is job.request else job._replace(request=request)

    def with_measured_memory(self, job: Job) -> Job:
        """Return a running job with the GPU memory of each share raised to what was measured, where that is more."""
        if not self.conditions:
            return job
        grants = tuple(self._grant_as_measured(job.id, grant) for grant in job.grants)
        return job if grants == job.grants else job._replace(grants=grants)

    def drain_reasons(self, rank: int) -> dict[int, str]:
        """Return the operator's reason for each drained GPU of a node, by the GPU's current id."""
        node = self.node_table.nodes[rank]
        reasons = {}
        for drain in self.controls.drained_gpus.get(node.host, ()):
            for gpu_id in drain.card.ids_among(node.cards):
                reasons[gpu_id] = drain.reason
        return reasons

    def pinned_demand(self, request: Request, pin: Pin) -> Demand:
        """Return a request restricted to a pin's hosts and GPUs. The pin follows cards that have been renumbered."""
        hosts = Hostlist.parse(pin.hosts)
        if pin.gpus:
            pinned_ids = IdSet.parse(pin.gpus)
            current_ids = {}
            for host in hosts:
                cards_when_pinned = pin.cards.get(host, ())
                current_ids[host] = IdSet(renumbered(pinned_ids, cards_when_pinned, self.node_table.cards_on(host)))
            # A request has one set of ids, so the hosts on which the cards are numbered differently drop out.
            ids = _most_common_ids(current_ids.values())
            hosts = Hostlist(host for host in current_ids if current_ids[host] == ids)
            need = request.need._replace(gpu_mask=request.need.gpu_mask & ids.mask)
            request = request._replace(need=need)
        return Demand(request, self.node_table.ranks_of(hosts).mask, pinned=True)

    def _grant_as_measured(self, job_id: str, grant: Grant) -> Grant:
        conditions = self.conditions.get(grant.rank, {})
        shares = []
        for share in grant.shares:
            measured = conditions[share.id].memory_by_job.get(job_id, 0) if share.id in conditions else 0
            shares.append(share._replace(memory=measured) if measured > (share.memory or 0) else share)
        return grant._replace(shares=tuple(shares))

    def _ranks_on(self, hosts: Iterable[str]) -> list[int]:
        return [rank for host in hosts for rank in self.node_table.ranks_on(host)]

    def _update_gpu_restrictions(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.pool.set_restrictions(rank, self._gpu_restrictions(rank))

    def _gpu_restrictions(self, rank: int) -> GpuRestrictions:
        """Work out what limits a node's GPUs apart from its jobs' bookings."""
        drained_by_operator = self.drain_reasons(rank)
        conditions = self.conditions.get(rank, {})
        # All but the last are sets of GPUs, with one bit for each GPU index.
        drained = 0
        in_foreign_use = 0
        over_foreign_limit = 0
        overused = 0
        exclusive = 0
        locked = 0
        strayed_on = 0
        foreign_memory = []
        node_type = self.pool.state(rank).node_type
        for index, gpu in enumerate(node_type.gpus):
            condition = conditions.get(gpu.gpu.id, GpuCondition())
            if condition.problem or gpu.gpu.id in drained_by_operator:
                drained |= 1 << index
            if condition.has_outsiders:
                in_foreign_use |= 1 << index
            if _exceeds_foreign_memory_limit(node_type, index, conditions):
                over_foreign_limit |= 1 << index
            if condition.overuse:
                overused |= 1 << index
            if condition.exclusive_process:
                exclusive |= 1 << index
            if condition.is_locked_by_outsider:
                locked |= 1 << index
            if condition.stray_use:
                strayed_on |= 1 << index
            foreign_memory.append(_foreign_memory_in_our_share(gpu, condition))
        if not any(foreign_memory):
            foreign_memory = []  # so that the state equals that of a node without readings
        return GpuRestrictions(
            drained, in_foreign_use, tuple(foreign_memory), over_foreign_limit, overused, exclusive, locked, strayed_on
        )


def _most_common_ids(id_sets: Iterable[IdSet]) -> IdSet:
    """Return the non-empty set that occurs most often, or an empty set if there is none."""
    counts = Counter(ids for ids in id_sets if ids)
    return max(counts, key=lambda ids: counts[ids], default=IdSet())


def _exceeds_foreign_memory_limit(node_type: NodeType, index: int, conditions: Mapping[int, GpuCondition]) -> bool:
    """Return whether outsiders hold more of a GPU's memory than the policy's `max_foreign_memory`.

    That never applies to a GPU that an enclosing manager shares out, since other users are expected on it.
    """
    gpu = node_type.gpus[index]
    if gpu.has_neighbours or gpu.max_foreign_memory is None:
        return False
    shared = node_type.shared_memory
    with_same_memory = shared.gpus_in_instance_of(index) if shared else (index,)
    ids = [node_type.gpus[other].gpu.id for other in with_same_memory]
    return sum(conditions[gpu_id].outsiders_memory for gpu_id in ids if gpu_id in conditions) > gpu.max_foreign_memory


def _foreign_memory_in_our_share(gpu: GpuUnderPolicy, condition: GpuCondition) -> int:
    """Return how much of the GPU memory that this scheduler may give out is held by other processes.

    If an enclosing manager gave us only a part of the card, other processes are taken to fill the rest of it first.
    """
    if not (gpu.has_neighbours and gpu.memory and gpu.gpu.memory):
        return condition.outsiders_memory
    rest_of_the_card = max(gpu.gpu.memory - gpu.memory, 0)
    return max(condition.outsiders_memory - rest_of_the_card, 0)
