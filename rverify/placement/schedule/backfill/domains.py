"""Give each part of the cluster a reservation of its own.

Blocked job classes that could run on the same nodes and GPUs form a `BackfillDomain`. The class that is furthest ahead
in a domain is its *leader*, and only the leader's first job has a reservation.

Domains can overlap. Each node is *owned* by the domain whose leader is furthest ahead, and a leader reserves among the
nodes that its domain owns. Suppose that jobs of type `a` may use node 0 only, and jobs of type `b` nodes 0 and 1. If an
`a` job is ahead, it reserves on node 0, and the first `b` job on node 1.

A leader also reserves on nodes that others own in two cases: where it uses other GPUs of the node than the jobs ahead
of it do, and where its own nodes could never hold it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from rverify.placement.allocate.bitsets import ClusterGpuMask, NodeMask, bit_count
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.job import Job
from rverify.placement.model.request import ANY
from rverify.placement.schedule.allocations import Allocations
from rverify.placement.schedule.backfill.reservation import Reservation
from rverify.placement.schedule.queue.job_classes import ClassMask, JobClass
from rverify.placement.schedule.queue.order import QueueKey, QueueOrder
from rverify.rspec.idset import IdSet

_MAX_NARROW_NODES = 64  # a *narrow* domain is listed under each of its nodes; a larger one is *wide*
_BEHIND_ALL = QueueKey(1 << 8, 0, 0, 0, 0)


class BackfillDomain:
    """The blocked job classes that could run on one set of nodes and GPUs, and the reservation of their first job."""

    def __init__(self, nodes: NodeMask, gpus: ClusterGpuMask) -> None:
        self.nodes = nodes
        self.gpus = gpus  # `ANY` if its jobs are not restricted to some of the GPUs of those nodes
        self.ranks = list(IdSet.from_mask(nodes)) if bit_count(nodes) <= _MAX_NARROW_NODES else None  # None if wide
        self.classes: ClassMask = 0
        self.leader: JobClass | None = None  # None if none of the classes may have a reservation
        self.key = _BEHIND_ALL  # that of the leader's first job
        self.priority = 0  # the one with which that job preempts
        self.owned_nodes: NodeMask = 0  # those that no leader further ahead could use
        self.reservation: Reservation | None = None
        # A wide reservation is costly to make. So the last one is kept up to date, in case its class leads again.
        self.saved_reservation: Reservation | None = None

    @property
    def active_reservation(self) -> Reservation | None:
        """The reservation, if it waits for a job to end. One that has room now restricts nobody."""
        return self.reservation if self.reservation and self.reservation.freed_by else None


# These are used as ordered sets. A `set` of objects is ordered by their addresses, which differ from run to run.
_DomainSet = dict[BackfillDomain, None]


class DomainChanges(NamedTuple):
    """The changes of an `update` that make blocked classes worth another try."""

    relaxed_nodes: NodeMask  # where a reservation may allow a job that it had refused
    new_leaders: ClassMask


_NO_CHANGES = DomainChanges(0, 0)


class BackfillDomains:
    """Maintains the backfill domains. Leaders, owned nodes and reservations are up to date only after `update`."""

    def __init__(self, pool: Pool, allocations: Allocations, order: QueueOrder) -> None:
        self.classes: ClassMask = 0  # those that are in a domain
        self._pool = pool
        self._allocations = allocations
        self._order = order
        self._by_nodes_and_gpus: dict[tuple[NodeMask, ClusterGpuMask], BackfillDomain] = {}
        self._by_class_number: dict[int, BackfillDomain] = {}
        self._narrow_by_rank: dict[int, _DomainSet] = {}
        self._wide: _DomainSet = {}
        # The classes for which no job's end makes room, as when their GPUs are drained. They never lead a domain.
        self._unreservable: ClassMask = 0
        # The work that the next `update` has to do, and what it will report.
        self._stale_leaders: _DomainSet = {}
        self._stale_reservations: _DomainSet = {}
        self._relaxed_nodes: NodeMask = 0
        self._new_leaders: ClassMask = 0

    def add(self, job_class: JobClass) -> None:
        """Put a blocked class into its domain, unless it is there already."""
        if job_class.number in self._by_class_number:
            return
        nodes, gpus = self._usable_nodes_and_gpus(job_class)
        domain = self._by_nodes_and_gpus.get((nodes, gpus)) or self._create_domain(nodes, gpus)
        self._by_class_number[job_class.number] = domain
        domain.classes |= job_class.bit
        self.classes |= job_class.bit
        if self._order.key(job_class.first, job_class) < domain.key or domain.leader is None:
            self._stale_leaders[domain] = None

    def discard(self, job_class: JobClass) -> None:
        """Take an empty class out of its domain, if it is in one."""
        domain = self._by_class_number.pop(job_class.number, None)
        if domain:
            domain.classes ^= job_class.bit
            self.classes ^= job_class.bit
            self._unreservable &= ~job_class.bit
            self._stale_leaders[domain] = None
            if domain.leader is job_class and job_class.demand.request.spread:
                self._drop_narrow_reservation(domain)

    def note_start(self, job: Job, nodes: NodeMask) -> None:
        """Tell the reservations of a job's start on these nodes. Call this before the pool takes its grants."""
        for domain in self._domains_near(job):
            if domain.saved_reservation and domain.saved_reservation.demand.request == job.request:
                domain.saved_reservation = None  # the job that it was saved for has most likely started
            if domain.reservation and domain.nodes & nodes:
                self._stale_reservations[domain] = None
                domain.reservation.note_start(job, nodes)
            if domain.saved_reservation:
                domain.saved_reservation.note_start(job, nodes)

    def note_end(self, job: Job, nodes: NodeMask) -> None:
        """Tell the reservations of a job's end on these nodes. Call this before the pool frees its grants."""
        for domain in self._domains_near(job):
            if domain.reservation and domain.nodes & nodes:
                self._stale_reservations[domain] = None
                domain.reservation.note_end(job, nodes)
            if domain.saved_reservation:
                domain.saved_reservation.note_end(job, nodes)
        if self._unreservable and job.end is None and self._allocations.by_end.endless:
            # A job that was never to end has ended after all, so an unreservable class may now get a reservation.
            self._mark_leaders_stale(self._unreservable)
            self._unreservable = 0

    def update(self, eligible: ClassMask, moved: ClassMask) -> DomainChanges:
        """Bring leaders, owned nodes and reservations up to date, and return what has changed since the last call.

        Only `eligible` classes may lead. `moved` are those whose place in the queue or eligibility has changed.
        """
        self._mark_leaders_stale(moved & self.classes)
        if self._allocations.by_end.preemptible:
            self._unreservable &= ~moved  # a class may now have a first job that can preempt more
        # The two steps alternate, because a leader that turns out to be unreservable has to be replaced.
        while self._stale_leaders or self._stale_reservations:
            if self._stale_leaders:
                self._divide_nodes(self._choose_leaders(eligible))
            if self._stale_reservations:
                domain, _ = self._stale_reservations.popitem()
                self._update_reservation(domain)
        if not (self._relaxed_nodes or self._new_leaders):
            return _NO_CHANGES
        changes = DomainChanges(self._relaxed_nodes, self._new_leaders)
        self._relaxed_nodes = 0
        self._new_leaders = 0
        return changes

    def reservation_of(self, job_class: JobClass) -> Reservation | None:
        """Return the active reservation of a class, if it leads its domain."""
        domain = self._by_class_number.get(job_class.number)
        return domain.active_reservation if domain and domain.leader is job_class else None

    def unrestricted_classes(self) -> ClassMask:
        """Return the classes that could use every GPU of every available node."""
        domain = self._by_nodes_and_gpus.get((self._pool.available, ANY))
        return domain.classes if domain else 0

    def on_node(self, rank: int) -> list[BackfillDomain]:
        """Return the domains whose jobs could use a node."""
        node = 1 << rank
        wide = [domain for domain in self._wide if domain.nodes & node]
        return [*self._narrow_by_rank.get(rank, ()), *wide]

    def on_any(self, nodes: NodeMask) -> list[BackfillDomain]:
        """Return the domains whose jobs could use any of these nodes, the one that is furthest ahead first."""
        domains: Iterable[BackfillDomain] = self._by_nodes_and_gpus.values()
        if len(self._by_nodes_and_gpus) > bit_count(nodes):  # otherwise checking them all is cheaper
            domains = {domain: None for rank in IdSet.from_mask(nodes) for domain in self.on_node(rank)}
        return sorted([domain for domain in domains if domain.nodes & nodes], key=attrgetter("key"))

    def wide(self) -> Iterable[BackfillDomain]:
        """Return the domains that have too many nodes to visit them one by one."""
        return self._wide

    def containing(self, classes: ClassMask) -> Iterator[BackfillDomain]:
        """Yield each domain that holds one of these classes, once."""
        classes &= self.classes
        while classes:
            highest_number = classes.bit_length() - 1
            domain = self._by_class_number[highest_number]
            classes &= ~domain.classes
            yield domain

    # Finding, creating and deleting domains

    def _usable_nodes_and_gpus(self, job_class: JobClass) -> tuple[NodeMask, ClusterGpuMask]:
        """Return the nodes in service that a class could use if they were empty, and its GPUs on them or `ANY`."""
        pool = self._pool
        request = job_class.demand.request
        nodes = pool.capable_nodes(request, pool.available & pool.allowed(request) & job_class.demand.within)
        if not request.need.gpus or request.need.exclusive:
            return nodes, ANY
        all_gpus = pool.catalogue.enabled & pool.catalogue.grid.gpus_of(nodes)
        usable_gpus = all_gpus & pool.catalogue.usable(request.need)
        if usable_gpus == all_gpus:
            return nodes, ANY
        return nodes, usable_gpus

    def _create_domain(self, nodes: NodeMask, gpus: ClusterGpuMask) -> BackfillDomain:
        domain = BackfillDomain(nodes, gpus)
        self._by_nodes_and_gpus[nodes, gpus] = domain
        if domain.ranks is None:
            self._wide[domain] = None
        else:
            for rank in domain.ranks:
                self._narrow_by_rank.setdefault(rank, {})[domain] = None
        return domain

    def _delete_domain(self, domain: BackfillDomain) -> None:
        del self._by_nodes_and_gpus[domain.nodes, domain.gpus]
        if domain.ranks is None:
            del self._wide[domain]
            return
        for rank in domain.ranks:
            del self._narrow_by_rank[rank][domain]
            if not self._narrow_by_rank[rank]:
                del self._narrow_by_rank[rank]

    def _domains_near(self, job: Job) -> Iterable[BackfillDomain]:
        """Return the narrow domains on a job's nodes, and all wide ones."""
        if not self._narrow_by_rank:
            return self._wide
        domains = dict(self._wide)
        for grant in job.grants:
            domains.update(self._narrow_by_rank.get(grant.rank, ()))
        return domains

    def _overlapping(self, domains: Iterable[BackfillDomain], nodes: NodeMask) -> list[BackfillDomain]:
        """Return all domains that share a node with the given ones, which are included. `nodes` are all their nodes."""
        candidates = dict(self._wide)
        for domain in domains:
            if domain.ranks is None or len(domain.ranks) > len(self._by_nodes_and_gpus):
                # Checking every domain is cheaper than looking up every rank.
                candidates = dict.fromkeys(self._by_nodes_and_gpus.values())
                break
            for rank in domain.ranks:
                candidates.update(self._narrow_by_rank[rank])
        return [domain for domain in candidates if domain.nodes & nodes]

    # The steps of `update`

    def _mark_leaders_stale(self, classes: ClassMask) -> None:
        if classes:
            self._stale_leaders.update(dict.fromkeys(self.containing(classes)))

    def _choose_leaders(self, eligible: ClassMask) -> list[BackfillDomain]:
        """Choose the stale leaders again. Return the domains that have another leader or key, or are empty."""
        changed = []
        while self._stale_leaders:
            domain, _ = self._stale_leaders.popitem()
            candidates = domain.classes & eligible & ~self._unreservable
            leader = self._order.first_of(candidates) if candidates else None
            key = self._order.key(leader.first, leader) if leader else _BEHIND_ALL
            priority = leader.first.priority_to_preempt(self._pool.policy) if leader else 0
            if leader is domain.leader and key == domain.key and priority == domain.priority and domain.classes:
                continue
            if leader and leader is not domain.leader:
                self._new_leaders |= leader.bit
            domain.leader = leader
            domain.key = key
            domain.priority = priority
            self._stale_reservations[domain] = None
            changed.append(domain)
        return changed

    def _divide_nodes(self, changed: list[BackfillDomain]) -> None:
        """Give each node of the changed domains to the domain whose leader is furthest ahead."""
        nodes: NodeMask = 0
        for domain in changed:
            nodes |= domain.nodes
        if not nodes:
            return
        unowned = nodes
        other_nodes = ~nodes
        for domain in sorted(self._overlapping(changed, nodes), key=attrgetter("key")):
            taken = domain.nodes & unowned if domain.leader else 0
            unowned ^= taken
            owned = (domain.owned_nodes & other_nodes) | taken
            if owned != domain.owned_nodes:
                if domain.reservation:
                    gained_or_lost = owned ^ domain.owned_nodes
                    self._relaxed_nodes |= domain.reservation.last_held_nodes & gained_or_lost
                domain.owned_nodes = owned
                self._stale_reservations[domain] = None
            elif domain.gpus != ANY:
                # It also reserves on nodes that it does not own, and who is ahead of it there may have changed.
                self._stale_reservations[domain] = None

    def _update_reservation(self, domain: BackfillDomain) -> None:
        """Give a domain the reservation that its leader should have, and delete the domain if it is empty."""
        old = domain.reservation
        new = self._reserve_for_leader(domain)
        if new:
            self._relaxed_nodes |= new.pop_nodes_to_retry()
        if domain.saved_reservation is new:
            domain.saved_reservation = None
        if old and old is not new:
            self._relaxed_nodes |= old.last_held_nodes
            if old.is_wide:
                domain.saved_reservation = old
        domain.reservation = new
        if not domain.classes:
            self._delete_domain(domain)

    def _drop_narrow_reservation(self, domain: BackfillDomain) -> None:
        """Drop the reservation of a leader that is gone, so that it need not follow that job's start on each node."""
        if domain.reservation and not domain.reservation.is_wide:
            self._relaxed_nodes |= domain.reservation.last_held_nodes
            domain.reservation = None
            self._stale_reservations[domain] = None

    def _reserve_for_leader(self, domain: BackfillDomain) -> Reservation | None:
        """Return a reservation for a domain's leader, or None. A leader that no end can help is marked as such."""
        leader = domain.leader
        if leader is None:
            return None
        nodes = self._uncontested_nodes(domain)
        if not nodes:
            return None
        reservation = self._fresh_reservation(domain, leader, nodes)
        if not reservation.is_possible and nodes != domain.nodes:
            reservation = self._fresh_reservation(domain, leader, domain.nodes)
        if reservation.is_possible:
            return reservation
        self._unreservable |= leader.bit
        self._stale_leaders[domain] = None
        return None

    def _fresh_reservation(self, domain: BackfillDomain, leader: JobClass, nodes: NodeMask) -> Reservation:
        """Return an up-to-date reservation for a leader on these nodes, reusing one of the domain's if it matches."""
        for reservation in (domain.reservation, domain.saved_reservation):
            if not reservation or reservation.nodes != nodes or reservation.demand != leader.demand:
                continue
            if reservation.ends.change_priority(domain.priority):
                reservation.refresh()
                return reservation
        reservation = Reservation(self._pool, self._allocations, leader.demand, domain.priority, nodes)
        reservation.refresh()
        return reservation

    def _uncontested_nodes(self, domain: BackfillDomain) -> NodeMask:
        """Return the domain's nodes on which no leader further ahead could use any of the domain's GPUs."""
        if domain.gpus == ANY or domain.owned_nodes == domain.nodes:
            return domain.owned_nodes
        contested: NodeMask = 0
        for other in self._overlapping([domain], domain.nodes):
            if other.key >= domain.key:
                continue
            if other.gpus == ANY:
                contested |= other.nodes
            else:
                contested |= self._pool.catalogue.grid.nodes_of(other.gpus & domain.gpus)
        return domain.nodes & ~contested
