"""Work out when a blocked job can start, and what other jobs may take until then without delaying it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from math import inf
from typing import NamedTuple

from rverify.placement.allocate.bitsets import FEW_NODES, NodeMask, bit_count, lowest_bits
from rverify.placement.allocate.index.node_index import NodeIndex
from rverify.placement.allocate.node.constraints import Obstacle, admit
from rverify.placement.allocate.node.cores import cores_near
from rverify.placement.allocate.node.fit import Fit
from rverify.placement.allocate.node.links import Breakage, breakage
from rverify.placement.allocate.node.states import NodeState
from rverify.placement.allocate.node.totals import Totals, free_totals
from rverify.placement.allocate.pool import Pool, room_for
from rverify.placement.model.job import Job
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Need
from rverify.placement.schedule.allocations import Allocations, state_without
from rverify.placement.schedule.backfill.projection import Projection
from rverify.placement.schedule.demand import Demand
from rverify.placement.schedule.ends import ExpectedEnds, nodes_held
from rverify.rspec.idset import IdSet

_AFTER_ANY_SEQUENCE = 1 << 64
_MAX_CACHED_STATES = 1024

_BackfillKey = tuple[NodeState, NodeState, int]  # a node's current state, its future state, and the slots reserved


class BackfillWindow(NamedTuple):
    """The terms for using reserved resources."""

    deadline: float  # the reservation's time; infinite if it waits for a job without a time limit
    priority: int  # of the reserved job

    def admits(self, job: Job, now: float, policy: Policy) -> bool:
        """Return whether a job that starts now is sure to have given the resources back by the deadline.

        A job with a time limit must end by then, even if it is preemptible, so that no job starts only to be
        preempted. One without a limit must be a job that the reserved one may preempt at once.
        """
        if job.duration is not None:
            return now + job.duration <= self.deadline
        if now - job.submitted > policy.max_wait:  # see `ends.protected_until`
            return False
        return job.preemptible_after == 0 and job.priority_under(policy) < self.priority

    def widened_by(self, other: BackfillWindow) -> BackfillWindow:
        """Return the window that admits the jobs which either of the two does."""
        return BackfillWindow(max(self.deadline, other.deadline), max(self.priority, other.priority))


class Reservation:
    """Room that is kept for `demand` on some of `nodes`, from the earliest time at which enough jobs will have ended.

    The caller reports each start and end, and then calls `refresh`. The result is the same as for a new reservation.

    If the room needs the end of a job that has no time limit, `time` is infinite. The reservation holds particular
    resources even so, and lends them only to jobs that are sure to give them back. Once the job without a limit has
    ended, `time` is finite again, so a stream of later jobs cannot starve the reserved one.
    """

    def __init__(self, pool: Pool, allocations: Allocations, demand: Demand, priority: int, nodes: NodeMask) -> None:
        self.demand = demand
        self.nodes = nodes
        self.time = inf
        self.freed_by: Job | None = None  # the job whose end makes room; None if there is room now, or never
        self._pool = pool
        self._request = demand.request
        self._room_when_empty = pool.capacity_when_empty(self._request, nodes)
        self._nodes_of_freed_by: NodeMask = 0
        self._is_fresh = False

        # On a small part of the cluster, keep a separate list of job ends, to save stepping over those on other nodes.
        node_count = bit_count(nodes)
        self._has_own_list = node_count <= FEW_NODES and 4 * node_count < len(pool.node_table.nodes)
        self._by_end = allocations.by_end_on(nodes) if self._has_own_list else allocations.by_end
        self.ends = ExpectedEnds(self._by_end, priority)

        # The first projection stops at the very end that makes room. The second includes the other jobs that end at
        # the same time, and is made when first needed.
        self._at_first_room = Projection(pool, self.ends, self._request, nodes)
        self._at_start: Projection | None = None

        self._backfill_states: dict[_BackfillKey, NodeState] = {}  # the cache of `backfill_state`
        self._left_over: dict[NodeState, Totals] = {}  # the cache of `left_over`, by a node's future state
        self._stale_in_index: NodeMask = ANY  # the nodes whose state in `_index` is out of date

        # What `pop_nodes_to_retry` last saw.
        self.last_held_nodes: NodeMask = 0
        self._last_window = BackfillWindow(-inf, priority)
        self._last_slack = 0

    @property
    def is_possible(self) -> bool:
        """True if the demand fits now or after some ends."""
        return self._at_first_room.spare >= 0

    @property
    def window(self) -> BackfillWindow:
        """The terms on which a job may use the reserved resources."""
        return BackfillWindow(self.time, self.ends.priority)

    @property
    def held_nodes(self) -> NodeMask:
        """The nodes on which the reserved job will have room. On other nodes, no job can delay it."""
        return self._projection_at_start().nodes_with_room

    @property
    def is_wide(self) -> bool:
        """True if the reserved job will have room on too many nodes to visit them one by one."""
        return bit_count(self._at_first_room.nodes_with_room) > FEW_NODES

    @property
    def slack(self) -> int:
        """The nodes or slots of room beyond what the reserved job needs, which other jobs may use up.

        For a wide reservation, less than an average node's worth counts as none, since it is not worth the search.
        """
        spare = self._projection_at_start().spare
        if self.is_wide and spare * bit_count(self.nodes) < self._room_when_empty:
            return 0
        return spare

    @property
    def slack_totals(self) -> Totals:
        """The resources that the `slack` stands for."""
        slack = self.slack
        return Totals._make([slack * amount for amount in self.needed])

    @cached_property
    def needed(self) -> Totals:
        """The least that each node or slot of the reserved job takes."""
        return self._pool.needed_totals(self._request.need)

    def refresh(self) -> None:
        """Bring `time` and `freed_by` up to date with the starts and ends that have been reported."""
        if self._is_fresh or self._room_when_empty < self._request.min_count:
            return
        job = self._at_first_room.move_to_first_room()
        if job is not self.freed_by:
            self._nodes_of_freed_by = nodes_held(job) if job else 0
        self.freed_by = job
        self.time = self.ends.key(job)[0] if job else inf
        if self._at_start:
            self._move_to_start(self._at_start)
        self._is_fresh = True

    def awaited_jobs(self) -> Iterator[Job]:
        """Yield the running jobs and claims that must end before the reserved job starts, the last to end first."""
        return self._at_first_room.needed_ends()

    def note_start(self, job: Job, nodes: NodeMask) -> None:
        """Follow the start of a job on these nodes. Call this before the pool takes its grants."""
        if not nodes & self.nodes:
            return
        if self._has_own_list:
            self._by_end.add(job)
        self._at_first_room.note_start(job)
        if self._at_start:
            self._at_start.note_start(job)
            self._at_start.changed |= nodes
        # A start can change the time only if the demand fitted at once before it, or no longer fits at the horizon.
        if self.freed_by is None or not self.is_possible:
            self._is_fresh = False

    def note_end(self, job: Job, nodes: NodeMask) -> None:
        """Follow the end of a job on these nodes. Call this before the pool frees its grants."""
        if not nodes & self.nodes:
            return
        if self._has_own_list:
            self._by_end.remove(job)
        spare_before = self._at_first_room.spare
        self._at_first_room.note_end(job)
        if self._at_start:
            self._at_start.note_end(job)
            self._at_start.changed |= nodes
        # An end changes the time only if it adds room, or if it may make the end of `freed_by` unnecessary.
        if spare_before != self._at_first_room.spare or nodes & self._nodes_of_freed_by:
            self._is_fresh = False

    def pop_nodes_to_retry(self) -> NodeMask:
        """Return the nodes on which the reservation may allow a job that it refused before the last call."""
        projection = self._at_start
        if projection is None:
            return self.last_held_nodes
        window = self.window
        slack = self.slack
        admits_more = self._last_window.widened_by(window) != self._last_window
        if self.freed_by is None or admits_more or slack > self._last_slack:
            relaxed = self.last_held_nodes
        else:
            relaxed = self.last_held_nodes & projection.changed
        self._stale_in_index |= projection.changed
        projection.changed = 0
        self.last_held_nodes = projection.nodes_with_room
        self._last_window = window
        self._last_slack = slack
        return relaxed

    def left_over(self, rank: int) -> Totals:
        """Return what will be free on a node when the reserved job starts, once that has filled all its room there."""
        future = self._projection_at_start().state(rank)
        left_over = self._left_over.get(future)
        if left_over is None:
            if len(self._left_over) >= _MAX_CACHED_STATES:
                self._left_over.clear()
            room = room_for(future, self._request)
            left_over = Totals._make([free - room * needed for free, needed in zip(free_totals(future), self.needed)])
            self._left_over[future] = left_over
        return left_over

    def backfill_state(self, rank: int, slack: int = 0, preempted: Iterable[Job] = ()) -> NodeState:
        """Return a node as a job that runs past the deadline must see it, with what is reserved counted as in use.

        The reservation gives up `slack` of its room on the node. The jobs in `preempted` count as gone.
        """
        projection = self._projection_at_start()
        current = self._pool.state(rank)
        future = projection.state(rank)
        slots = room_for(future, self._request) - slack
        for job in preempted:
            current = state_without(current, rank, job)
            if not projection.has_ended(job):
                future = state_without(future, rank, job)
        if slots <= 0:
            return current
        state = self._backfill_states.get((current, future, slots))
        if state is None:
            if len(self._backfill_states) >= _MAX_CACHED_STATES:
                self._backfill_states.clear()
            state = _with_need_reserved(current, future, self._request.need.times(slots))
            self._backfill_states[current, future, slots] = state
        return state

    def slack_used_by(self, rank: int, need: Need, fit: Fit) -> int:
        """Return how much room the reserved job loses if a job that runs past the deadline takes `fit` on a node."""
        future = self._projection_at_start().state(rank)
        with_job = self._pool.changed_state(future, need, fit.cores, fit.shares, 1)
        return room_for(future, self._request) - room_for(with_job, self._request)

    def nodes_closed_to(self, need: Need) -> NodeMask:
        """Return the held nodes on which a job that runs past the deadline has no room, unless it uses the slack."""
        held = self.held_nodes
        for rank in IdSet.from_mask(self._stale_in_index & held):
            self._index.move(rank, self.backfill_state(rank))
        self._stale_in_index = 0
        return held ^ self._index.fitting(need, held)

    @cached_property
    def _index(self) -> NodeIndex:
        """An index of the `backfill_state` of each held node."""
        return NodeIndex(self._pool.catalogue)

    def _projection_at_start(self) -> Projection:
        """Return the nodes as they will be when the reserved job starts."""
        if self._at_start is None:
            self._at_start = self._at_first_room.copy()
            self._move_to_start(self._at_start)
            self.pop_nodes_to_retry()  # so that the next call has something to compare with
        return self._at_start

    def _move_to_start(self, projection: Projection) -> None:
        if self.time < inf:
            projection.move_to((self.time, _AFTER_ANY_SEQUENCE))
        else:  # jobs without a time limit do not end together, although their keys have the same time
            projection.move_to(self._at_first_room.horizon)


def _with_need_reserved(current: NodeState, future: NodeState, need: Need) -> NodeState:
    """Return a node's state in which only what is free now, and is not kept for `need` in the future, is free.

    The need must fit in `future`. It gets GPUs and cores that are busy now before idle ones, since no other job could
    use those anyway. Of the idle GPUs it gets those in the largest linked sets, so that other jobs leave these whole.
    """
    gpus = future.node_type.gpus
    room_on_gpu = admit(future, need)  # by GPU index, the slots that each could take
    assert not isinstance(room_on_gpu, Obstacle)

    def busy_until_then(index: int) -> tuple[int, int, int, Breakage]:
        sessions_freed = current.sessions[index] - future.sessions[index]
        memory_freed = current.memory[index] - future.memory[index]
        return sessions_freed, memory_freed, current.sessions[index], breakage(future, [index])

    slots_on_gpu: dict[int, int] = {}
    slots_left = need.gpus
    for index in sorted(room_on_gpu, key=busy_until_then, reverse=True):
        if slots_left:
            slots_on_gpu[index] = min(room_on_gpu[index], slots_left)
            slots_left -= slots_on_gpu[index]

    cores_freed = future.free_cores & ~current.free_cores & need.core_mask
    cores = lowest_bits(cores_freed, need.cores)
    missing_cores = need.cores - bit_count(cores)
    if missing_cores:
        reserved_gpus = [gpus[index] for index in slots_on_gpu]
        cores |= cores_near(current, reserved_gpus, current.free_cores & need.core_mask, missing_cores)

    shares = [gpus[index].share_for(need, slots) for index, slots in slots_on_gpu.items()]
    return current.overlap(future.changed(need, cores, shares, 1))
