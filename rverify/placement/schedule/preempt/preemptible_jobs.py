"""Track the running jobs that allow preemption, and the states that their nodes would have without them."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from functools import cached_property
from math import isfinite

from rverify.placement.allocate.bitsets import NodeMask
from rverify.placement.allocate.index.node_index import NodeIndex
from rverify.placement.allocate.node.states import NodeState
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.job import BELOW_ANY_PRIORITY, Job
from rverify.placement.model.request import ANY
from rverify.placement.schedule.allocations import Allocations, JobsByNode, state_without
from rverify.placement.schedule.ends import nodes_held, preemptible_from, protected_until
from rverify.rspec.idset import IdSet

_AFTER_ANY_SEQUENCE = 1 << 64


class _SortedJobs:
    """Jobs in ascending order of some value, such as a time, and then of their sequence."""

    def __init__(self) -> None:
        self.entries: list[tuple[float, int, Job]] = []  # value, sequence and job

    @property
    def lowest_value(self) -> float | None:
        """The value of the first job, or None if there is no job."""
        return self.entries[0][0] if self.entries else None

    def add(self, value: float, job: Job) -> None:
        """Insert a job under a value."""
        insort(self.entries, (value, job.sequence, job))

    def discard(self, value: float, job: Job) -> bool:
        """Remove a job that may have been added under this value, and return whether it was there."""
        position = bisect_left(self.entries, (value, job.sequence))
        if position == len(self.entries):
            return False
        _, _, found = self.entries[position]
        if found.id != job.id:
            return False
        del self.entries[position]
        return True

    def pop_until(self, value: float) -> list[Job]:
        """Remove and return the jobs whose value is at most this."""
        count = bisect_left(self.entries, (value, _AFTER_ANY_SEQUENCE))
        jobs = [job for _, _, job in self.entries[:count]]
        del self.entries[:count]
        return jobs


class PreemptibleJobs:
    """The running jobs that have a `preemptible_after`, or are idle.

    Such a job is *eligible* once it has run that long. An idle one is eligible at once, and ranks below every priority.

    A node's *cleared* state is the one it would have without its eligible jobs and those that are already ending.
    Preemption can free no more than that.
    """

    def __init__(self, pool: Pool, allocations: Allocations) -> None:
        self.eligible = JobsByNode()
        self.idle: dict[str, float] = {}  # idle seconds by job id. `discard` a job before it enters or leaves this
        self._pool = pool
        self._allocations = allocations
        self._eligible_by_start = _SortedJobs()
        self._eligible_by_priority = _SortedJobs()
        self._not_yet_eligible = _SortedJobs()  # by the time at which they will be
        self._protected_for_a_time = _SortedJobs()  # by the time at which the protection ends; see `is_protected`
        self._stale_in_index: NodeMask = ANY  # the nodes whose cleared state in `_index` is out of date

    @property
    def nodes(self) -> NodeMask:
        """The nodes that have an eligible job, or one that is already ending."""
        return self.eligible.nodes | self._allocations.ending.nodes

    @property
    def next_change(self) -> float | None:
        """The next time at which a job becomes eligible or loses its protection, or None if none will."""
        times = (self._not_yet_eligible.lowest_value, self._protected_for_a_time.lowest_value)
        return min([time for time in times if time is not None], default=None)

    @property
    def lowest_priority(self) -> int | None:
        """The lowest priority of any eligible job, or None if there is none."""
        priority = self._eligible_by_priority.lowest_value
        return None if priority is None else int(priority)

    def priority(self, job: Job) -> int:
        """Return the priority that counts for preemption: the job's own plus that of its type, unless it is idle."""
        return BELOW_ANY_PRIORITY if job.id in self.idle else job.priority_under(self._pool.policy)

    def idle_seconds_for(self, job: Job, waiting_job: Job) -> float | None:
        """Return a job's idle seconds if they let this waiting job preempt it. That takes a job that wants GPUs."""
        need = waiting_job.request.need
        return self.idle.get(job.id) if need.gpus or need.exclusive else None

    def yields_by_priority(self, job: Job, waiting_job: Job, now: float) -> bool:
        """Return whether a job has run for its `preemptible_after` and is outranked, leaving aside if it is idle."""
        if job.preemptible_after is None or now < preemptible_from(job):
            return False
        return job.priority_under(self._pool.policy) < waiting_job.priority_under(self._pool.policy)

    def add(self, job: Job) -> None:
        """Track a running job, if it allows preemption. It is not eligible before the next `advance_to`."""
        if not self._is_tracked(job):
            return
        self._not_yet_eligible.add(self._eligible_from(job), job)
        protection_ends = protected_until(job, self._pool.policy)
        if isfinite(protection_ends):
            self._protected_for_a_time.add(protection_ends, job)

    def discard(self, job: Job) -> None:
        """Stop tracking a job that was passed to `add`, because it has ended or is being preempted."""
        if not self._is_tracked(job):
            return
        self._protected_for_a_time.discard(protected_until(job, self._pool.policy), job)
        if self._not_yet_eligible.discard(self._eligible_from(job), job):
            return
        self.eligible.remove(job)
        self._eligible_by_start.discard(job.start or 0, job)
        self._eligible_by_priority.discard(self.priority(job), job)

    def advance_to(self, now: float) -> NodeMask:
        """Make the jobs that have run long enough eligible, and return their nodes."""
        if self._protected_for_a_time.entries:
            self._protected_for_a_time.pop_until(now)
        if not self._not_yet_eligible.entries:
            return 0
        nodes = 0
        for job in self._not_yet_eligible.pop_until(now):
            self.eligible.add(job)
            self._eligible_by_start.add(job.start or 0, job)
            self._eligible_by_priority.add(self.priority(job), job)
            nodes |= nodes_held(job)
        self.note_changed(nodes)
        return nodes

    def is_protected(self, job: Job, waiting_job: Job, now: float) -> bool:
        """Return whether a running job is safe from a waiting job, because it overtook that job by being overdue.

        Otherwise a job that had waited past `max_wait` would start only to be preempted.
        """
        overtook = job.submitted < waiting_job.submitted <= (job.start or 0)
        return overtook and now < protected_until(job, self._pool.policy)

    def youngest_first(self) -> Iterator[Job]:
        """Yield the eligible jobs, from the one that started last."""
        return (job for _, _, job in reversed(self._eligible_by_start.entries))

    def lowest_priority_on(self, rank: int) -> int | None:
        """Return the priority that a job must exceed to gain by preemption on a node, or None if no job can gain."""
        if self._allocations.ending.on(rank):
            return BELOW_ANY_PRIORITY  # any job can count on what an ending job frees
        jobs = self.eligible.on(rank)
        return min(map(self.priority, jobs.values())) if jobs else None

    def note_changed(self, nodes: NodeMask) -> None:
        """Mark the cleared states of these nodes as out of date."""
        self._stale_in_index |= nodes

    def cleared_state(self, rank: int) -> NodeState:
        """Return a node's state without its eligible and ending jobs."""
        return self.cleared_index(1 << rank).states[rank]

    def cleared_index(self, nodes: NodeMask) -> NodeIndex:
        """Return an index of cleared states, which is up to date only for these nodes."""
        stale = self._stale_in_index & nodes
        self._stale_in_index ^= stale
        for rank in IdSet.from_mask(stale):
            state = self._pool.state(rank)
            for job in (*self.eligible.on(rank).values(), *self._allocations.ending.on(rank).values()):
                state = state_without(state, rank, job)
            self._index.move(rank, state)
        return self._index

    def _is_tracked(self, job: Job) -> bool:
        return job.preempted_for is None and (job.preemptible_after is not None or job.id in self.idle)

    def _eligible_from(self, job: Job) -> float:
        return (job.start or 0) if job.id in self.idle else preemptible_from(job)

    @cached_property
    def _index(self) -> NodeIndex:
        return NodeIndex(self._pool.catalogue)
