"""Find the next job to start: the first in the queue that fits, or can preempt, and delays no reservation ahead of it.

The search works on job classes (see `queue/`), and tries them in the order of their first jobs. A class that fails
joins a backfill domain, where it may get a reservation, and is marked as blocked in the cache, so that later searches
skip it.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple

from rverify.placement.allocate.bitsets import bit_count
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.job import Job
from rverify.placement.model.request import Grant
from rverify.placement.schedule.allocations import Allocations
from rverify.placement.schedule.backfill.attempt import BackfillContext, PlacementAttempt
from rverify.placement.schedule.backfill.domains import BackfillDomain, BackfillDomains
from rverify.placement.schedule.cache.blocked_classes import BlockedClasses
from rverify.placement.schedule.demand import Demand
from rverify.placement.schedule.preempt.preemptible_jobs import PreemptibleJobs
from rverify.placement.schedule.preempt.preemption import VictimSearch
from rverify.placement.schedule.queue.affinity import Affinity
from rverify.placement.schedule.queue.job_classes import ClassMask, JobClass
from rverify.placement.schedule.queue.job_queue import JobQueue
from rverify.placement.schedule.queue.order import QueueKey


class Choice(NamedTuple):
    """A job that may start, and the resources that it gets."""

    job: Job
    grants: list[Grant]
    victims: list[Job]  # the running jobs that must be preempted first


class _ShorterJob(NamedTuple):
    """A job behind the first of its class, which may use the reserved resources that the first may not."""

    key: QueueKey
    job: Job
    job_class: JobClass


class JobSearch:
    """Chooses jobs one at a time, and owns the reservations and the cache of blocked classes.

    Everything that it remembers can be worked out again, and only saves time. So when nodes or GPUs leave service or
    return to it, the dispatcher simply makes a new one.
    """

    def __init__(
        self, pool: Pool, allocations: Allocations, queue: JobQueue, preemptible: PreemptibleJobs, affinity: Affinity
    ) -> None:
        self.domains = BackfillDomains(pool, allocations, queue.order)
        self.blocked = BlockedClasses(pool, self.domains, preemptible)
        self._pool = pool
        self._allocations = allocations
        self._queue = queue
        self._order = queue.order
        self._limits = queue.limits
        self._preemptible = preemptible
        self._affinity = affinity
        # These two hold for one call of `next_choice`.
        self._untried: ClassMask = 0
        self._shorter_jobs: list[_ShorterJob] = []  # a heap

    def next_choice(self, now: float) -> Choice | None:
        """Return the next job to start or to preempt for, or None if there is none. Nothing is booked."""
        eligible = self._queue.eligible()
        if not eligible:
            return None
        self._untried = eligible
        self._shorter_jobs.clear()
        self.blocked.note_jobs_changed(self._queue.take_changed(), self._queue.classes)

        # No reservation is ahead of the head of the queue, so it may take whatever is free.
        head = self._order.first_of(eligible)
        if not self.blocked.has_no_room(head):
            choice = self._try_job(head.first, head, now, None)
            if choice:
                return choice
        self._untried &= ~head.bit
        if not self._pool.policy.backfill_depth:
            return None
        return self._backfill(eligible, head, now)

    def domains_with_reservations(self) -> list[BackfillDomain]:
        """Return the backfill domains that have an active reservation, in the order of the queue."""
        eligible = self._queue.eligible()
        # A class normally joins its domain when it fails to start. No pass may have reached these yet.
        unassigned = eligible & ~self.domains.classes
        while unassigned:
            job_class = self._order.first_of(unassigned)
            if self._is_beyond_depth(self._order.key(job_class.first, job_class), eligible):
                break
            self.domains.add(job_class)
            unassigned ^= job_class.bit
        self._update_reservations(eligible)
        domains = [
            domain
            for domain in self.domains.containing(eligible)
            if domain.active_reservation and not self._is_beyond_depth(domain.key, eligible)
        ]
        return sorted(domains, key=lambda domain: domain.key)

    def _backfill(self, eligible: ClassMask, head: JobClass, now: float) -> Choice | None:
        """Try the jobs behind the blocked head of the queue, in order, and return the first that may start."""
        if self._untried:
            self._update_reservations(eligible)
            self._untried ^= self.blocked.oversized(self._untried, head, now)
        while self._untried or self._shorter_jobs:
            self._update_reservations(eligible)  # the last failure may have added one
            candidates = self.blocked.worth_trying(self._untried, now)
            job_class = self._order.first_of(candidates) if candidates else None
            key = self._order.key(job_class.first, job_class) if job_class else None
            # Take whichever is further ahead: the first job of that class, or a shorter job of a class that has failed.
            if self._shorter_jobs and (key is None or self._shorter_jobs[0].key < key):
                key, job, job_class = heapq.heappop(self._shorter_jobs)
            elif key and job_class:
                job = job_class.first
            else:
                return None
            if self._is_beyond_depth(key, eligible):
                return None
            choice = self._try_job(job, job_class, now, BackfillContext(self.domains, key))
            if choice:
                return choice
        return None

    def _update_reservations(self, eligible: ClassMask) -> None:
        """Bring the reservations up to date, and tell the cache which of their refusals may no longer hold."""
        relaxed_nodes, new_leaders = self.domains.update(eligible, self._queue.take_moved())
        self.blocked.note_changed(relaxed_nodes)
        self.blocked.retry(new_leaders)

    def _is_beyond_depth(self, key: QueueKey, eligible: ClassMask) -> bool:
        """Return whether more classes are ahead of a key than the policy's `backfill_depth` lets a pass look past."""
        depth = self._pool.policy.backfill_depth
        return len(self._queue.classes) > depth and bit_count(self._order.ahead_of(key, eligible)) > depth

    def _try_job(self, job: Job, job_class: JobClass, now: float, context: BackfillContext | None) -> Choice | None:
        """Try to place a job, first on free resources and then by preemption. A failure is recorded."""
        demand = job_class.demand
        if self._limits.limited_classes(job_class.user) & job_class.bit:
            restricted = self._demand_within_limit(job, job_class, context)
            if restricted is None:
                return None
            demand = restricted

        # Sets of nodes, the best first: the host of the job's affinity key, that host's group, and all allowed nodes.
        places = []
        for preferred in self._affinity.preferred_nodes(job):
            place = preferred & demand.within
            if place != demand.within:
                places.append(place)
        places.append(demand.within)

        attempt = PlacementAttempt(self._pool, job, demand.request, now, context)
        # A restriction by the user's limit can be lifted by an end on any node, which the cache would not notice.
        attempt.is_cacheable = demand == job_class.demand
        grants = attempt.place(places)
        if grants:
            return Choice(job, grants, [])
        if self._may_preempt(job, job_class):
            plan = VictimSearch(self._pool, self._allocations, self._preemptible, attempt).plan(places)
            if plan:
                return Choice(job, plan.grants, plan.victims)
        # A job that waits alone has nobody to reserve against. On a single node, another try costs less than caching.
        if len(self._queue) > 1 or len(self._pool.node_table.nodes) > 1:
            self._record_failure(job_class, attempt)
        return None

    def _may_preempt(self, job: Job, job_class: JobClass) -> bool:
        """Return whether a job outranks some preemptible job.

        A job can have a higher priority than the first of its class, if that one is overdue. Such a job does not
        preempt: the cache knows a class only by the priority of its first job, and must not change any decision.
        """
        lowest = self._preemptible.lowest_priority
        if lowest is None or job.priority > job_class.first.priority:
            return False
        return self._preemptible.priority(job) > lowest

    def _demand_within_limit(self, job: Job, job_class: JobClass, context: BackfillContext | None) -> Demand | None:
        """Restrict a class's demand to what its user's limit still allows. Return None if it allows nothing."""
        headroom = max(self._limits.headroom(job.owner) - self._headroom_reserved(job_class, context), 0)
        tier = self._limits.costs.widest_within(job_class.demand, headroom)
        if tier is None:
            self.domains.add(job_class)
            # Skip the user's other classes that cost too much, unless they have yet to join a domain.
            in_domains = self._limits.limited_classes(job_class.user) & self.domains.classes
            self._untried &= ~self._limits.costing_more_than(headroom, in_domains)
            return None
        request = tier.demand.request
        if request.max_count and tier.cost:
            # The request takes as many nodes or slots as are free, up to `max_count`. The cost is that of `min_count`.
            allowed_count = int(headroom * request.min_count // tier.cost)
            if allowed_count < request.max_count:
                return tier.demand._replace(request=request._replace(max_count=allowed_count))
        return tier.demand

    def _headroom_reserved(self, job_class: JobClass, context: BackfillContext | None) -> int:
        """Return how much of the user's limit is kept for their jobs that have a reservation ahead of this one.

        A job that went over its user's limit would lose its reservation, so the user's later jobs must leave it room.
        """
        if context is None:
            return 0
        reserved = 0
        for domain in self.domains.containing(self._limits.limited_classes(job_class.user)):
            leader = domain.leader
            if domain.active_reservation and domain.key < context.key and leader and leader.user == job_class.user:
                reserved = max(reserved, self._limits.costs.max_cost(leader.demand))
        return reserved

    def _record_failure(self, job_class: JobClass, attempt: PlacementAttempt) -> None:
        """Put a class that could not start into its backfill domain and, if the failure will last, into the cache."""
        self.domains.add(job_class)
        self._untried &= ~job_class.bit
        # If a reservation was in the way, a shorter job of the same class may end before it is due.
        window = attempt.window
        shorter = job_class.find_job(lambda job: window.admits(job, attempt.now, self._pool.policy)) if window else None
        if shorter:
            heapq.heappush(self._shorter_jobs, _ShorterJob(self._order.key(shorter, job_class), shorter, job_class))
        if shorter or not attempt.is_cacheable or attempt.job is not job_class.first:
            self.blocked.unblock(job_class.bit)
            return
        failing = self._classes_failing_alike(job_class, attempt) | job_class.bit
        self.blocked.block(failing, no_room=window is None)

    def _classes_failing_alike(self, job_class: JobClass, attempt: PlacementAttempt) -> ClassMask:
        """Return the classes in the cache that are sure to fail for the same reason, and so need no try."""
        index = self.blocked.index
        # Only a class that asks for at least as much on each node or slot can be sure to fail.
        larger = self.blocked.register(job_class)
        if larger == job_class.bit:
            return 0
        lowest = self._preemptible.lowest_priority
        may_preempt = 0 if lowest is None else index.above_priority(lowest, larger)
        failing = index.count_above(attempt.request.min_count - 1, larger)
        if attempt.capacity is not None:
            # A class that wants fewer nodes or slots fails too, if it still wants more than were counted.
            failing |= index.count_above(attempt.capacity, larger & ~may_preempt)

        if attempt.window is not None:
            # A reservation refused the job. That says nothing of a class that was tried earlier, which may be ahead of
            # the reservation, nor of one that may preempt, nor of one with a job that would end in time.
            failing &= self._untried & ~may_preempt
            may_end_in_time = index.may_end_within(attempt.window.deadline - attempt.now, failing)
            return failing ^ may_end_in_time

        # There was no room. Leave out the classes of higher priority, which can preempt jobs that this one could not.
        may_preempt_more = index.above_priority(self._preemptible.priority(attempt.job), failing & may_preempt)
        return failing ^ may_preempt_more
