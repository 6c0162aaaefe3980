"""Choose the running jobs to end so that a job of higher priority can start, losing as little work as possible.

The package's docstring has a worked example. Here, *room* is counted in the waiting job's units: nodes or, if its
request is spread, slots.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from rverify.placement.allocate.bitsets import NodeMask, bit_count
from rverify.placement.allocate.node.states import NodeState
from rverify.placement.allocate.pool import Pool, room_for
from rverify.placement.model.job import Job
from rverify.placement.model.request import ANY, Grant
from rverify.placement.model.users import WHOLE_GPU
from rverify.placement.schedule.allocations import Allocations, grant_on, state_without
from rverify.placement.schedule.backfill.attempt import PlacementAttempt
from rverify.placement.schedule.ends import nodes_held
from rverify.placement.schedule.preempt.preemptible_jobs import PreemptibleJobs
from rverify.placement.schedule.queue.costs import cost_of_grants
from rverify.rspec.idset import IdSet

_EXTRA_NODES = 32  # how many more candidate nodes are listed than the job needs, so that there is a choice
_MAX_BACKTRACKING_STEPS = 600  # shared among all candidate nodes
_CORE_IN_GPUS = 1 / 1024  # the weight of a core; so small that cores only break ties between jobs with the same GPUs


class PreemptionPlan(NamedTuple):
    """The jobs to preempt, and the grants that the waiting job gets once they have ended."""

    victims: list[Job]
    grants: list[Grant]


class _NodeOption(NamedTuple):
    """A way to gain room on one node. Options sort with the best first."""

    tier: int  # the node's index in `VictimSearch._tiers`
    work_per_room: float  # the work lost for each node or slot that is gained
    highest_priority: int  # among the victims
    rank: int
    room_before: int  # if the node's room is no longer this, the option is out of date
    victims: list[Job]


class _Branch(NamedTuple):
    """A partial solution in the search for one node's victims."""

    decided: int  # how many of the candidates have been kept or made victims; the others are still off the node
    state: NodeState  # of the node with the kept ones on it
    victims: list[Job]
    work: float  # that the victims lose


class VictimSearch:
    """The search for victims for one job, after its `attempt` on free resources has failed. Call `plan` once."""

    def __init__(
        self, pool: Pool, allocations: Allocations, preemptible: PreemptibleJobs, attempt: PlacementAttempt
    ) -> None:
        self._pool = pool
        self._ending = allocations.ending
        self._preemptible = preemptible
        self._attempt = attempt
        self._request = attempt.request._replace(max_count=0)  # nobody is preempted for more than the job's minimum
        self._priority = preemptible.priority(attempt.job)
        # Sets of nodes, the best first. A job that takes nodes whole cares more for missing GPUs than for lost work.
        self._tiers = pool.missing_gpus.fewest_first([ANY]) if self._request.need.exclusive else [ANY]
        self._useful_nodes: NodeMask = 0  # those that have preemptible jobs, and would have room without them
        self._victims: dict[str, Job] = {}  # those chosen so far, by id
        self._room_by_rank: dict[int, int] = {}  # once those and the ending jobs are gone
        self._missing = self._request.min_count  # the room that is still to be found
        self._work_by_job_id: dict[str, float] = {}

    def plan(self, places: Sequence[NodeMask]) -> PreemptionPlan | None:
        """Return the victims and the job's grants, or None if preemption would not help.

        `places` are sets of nodes, the most preferred first. The last includes all the others.
        """
        pool = self._pool
        nodes = pool.available & pool.allowed(self._request) & places[-1]

        # 1. Give up at once if the job would not fit even with every preemptible job gone.
        if not self._find_useful_nodes(nodes):
            return None

        # 2. Count the room that is free now, or will be once the jobs that are already ending have gone.
        self._count_room_without_victims(nodes)
        if self._missing <= 0:
            self._attempt.is_cacheable = False
            return None  # the job only has to wait for those

        # 3. List the nodes on which this job may preempt, and gains by it.
        ranks = self._candidate_ranks()
        if ranks is None:
            return None
        self._attempt.is_cacheable = False  # from here on, the result depends on the jobs' ages too

        # 4. Take the cheapest nodes one by one. A victim on a later node may make an earlier one unnecessary.
        if not self._choose_victims(ranks):
            return None
        if self._request.min_count > 1:
            self._drop_unneeded_victims()

        # 5. Let the allocator place the job in the room that was made.
        grants = self._choose_grants(places)
        return PreemptionPlan(list(self._victims.values()), grants) if grants else None

    # The steps of `plan`

    def _find_useful_nodes(self, nodes: NodeMask) -> bool:
        """Set `_useful_nodes`, and return whether the job could fit if all preemptible jobs on `nodes` were gone."""
        request = self._request
        with_preemptible = nodes & self._preemptible.nodes
        if not with_preemptible:
            return False
        max_room_per_node = request.min_count if request.spread else 1
        cleared = self._preemptible.cleared_index(with_preemptible)
        nodes_by_room = cleared.nodes_by_capacity(request.need, max_room_per_node, with_preemptible)
        total_room = 0
        for room, nodes_with_that_room in nodes_by_room.items():
            total_room += room * bit_count(nodes_with_that_room)
            self._useful_nodes |= nodes_with_that_room
        if not total_room:
            return False
        if total_room >= request.min_count:
            return True
        return total_room + self._pool.capacity(request, nodes ^ with_preemptible) >= request.min_count

    def _count_room_without_victims(self, nodes: NodeMask) -> None:
        """Count the room that the job gets without any new preemption, and lower `_missing` by it."""
        to_count = self._useful_nodes & self._ending.nodes
        if self._request.min_count > 1:  # a job for one node or slot would have started on any that is free
            not_closed = nodes & ~self._attempt.closed_nodes(nodes)
            to_count |= self._pool.index.fitting(self._request.need, not_closed)
        for rank in IdSet.from_mask(to_count):
            self._recount(rank)

    def _candidate_ranks(self) -> list[int] | None:
        """Return enough nodes to make up the missing room, and some more. Return None if there are not enough."""
        ranks = []
        missing = self._missing
        extra_nodes = 0
        for rank in self._useful_ranks():
            victims = self._possible_victims_on(rank)
            if not victims:
                continue
            gain = self._room(rank, victims) - self._room_by_rank.get(rank, 0)
            if gain <= 0:
                continue
            ranks.append(rank)
            if missing <= 0:
                extra_nodes += 1
                if extra_nodes == _EXTRA_NODES:
                    break
            missing -= gain
        return ranks if missing <= 0 else None

    def _useful_ranks(self) -> Iterator[int]:
        """Yield the useful nodes, tier by tier. In a large tier, those with the youngest jobs come first."""
        for tier in self._tiers:
            remaining = self._useful_nodes & tier
            if bit_count(remaining) <= _EXTRA_NODES:
                yield from IdSet.from_mask(remaining)
                continue
            for job in self._preemptible.youngest_first():
                for grant in job.grants:
                    if remaining >> grant.rank & 1:
                        remaining ^= 1 << grant.rank
                        yield grant.rank

    def _choose_victims(self, ranks: Sequence[int]) -> bool:
        """Take the best option on any of these nodes until the job fits, and return whether it does."""
        steps_per_node = _MAX_BACKTRACKING_STEPS // len(ranks)
        options = []
        for rank in ranks:
            option = self._best_option(rank, steps_per_node)
            if option:
                options.append(option)
        heapq.heapify(options)

        while options and self._missing > 0:
            best = heapq.heappop(options)
            if best.room_before != self._room_by_rank.get(best.rank, 0):
                continue
            for job in best.victims:
                self._victims[job.id] = job
            changed_ranks = self._recount_nodes_of(best.victims)
            if self._missing <= 0:
                break
            # The nodes that have lost jobs may offer more room, or offer it at a lower price.
            for rank in changed_ranks:
                option = self._best_option(rank, steps_per_node)
                if option:
                    heapq.heappush(options, option)
        return self._missing <= 0

    def _best_option(self, rank: int, max_steps: int) -> _NodeOption | None:
        """Return the cheapest way to gain at least one more node or slot of room on a node, if there is any."""
        room = self._room_by_rank.get(rank, 0)
        if room and not self._request.spread:
            return None  # a node counts only once
        victims = self._cheapest_victims(rank, room + 1, max_steps)
        if not victims:
            return None
        gain = min(self._room(rank, victims) - room, self._missing) if self._request.spread else 1
        work = sum(map(self._work_per_node, victims))
        highest_priority = max(map(self._preemptible.priority, victims))
        tier = next(index for index, nodes in enumerate(self._tiers) if nodes >> rank & 1)
        return _NodeOption(tier, work / gain, highest_priority, rank, room, victims)

    def _cheapest_victims(self, rank: int, wanted_room: int, max_steps: int) -> list[Job] | None:
        """Return the jobs on a node whose end gives `wanted_room` and loses the least work, or None if none do.

        This is a depth-first branch and bound. It takes all candidates off the node, and then decides for each whether
        to put it back, the most work first. Putting back is tried first, so the first solution is the greedy one. After
        that, the search goes on for at most `max_steps`.
        """
        candidates = sorted(self._possible_victims_on(rank), key=self._most_work_first)
        already_gone = self._gone_from(rank)
        all_gone = [*already_gone, *candidates]
        emptied = self._state_without(rank, all_gone)
        if self._usable_room(rank, emptied, all_gone) < wanted_room:
            return None

        best_victims = None
        best_work = inf
        steps_left = max_steps
        stack = [_Branch(0, emptied, [], 0.0)]
        while stack:
            if best_victims is not None:
                steps_left -= 1
                if steps_left <= 0:
                    break
            decided, state, victims, work = stack.pop()
            if work >= best_work:
                continue
            if decided == len(candidates):
                best_victims = victims
                best_work = work
                continue
            job = candidates[decided]
            # Either the job is a victim...
            stack.append(_Branch(decided + 1, state, [*victims, job], work + self._work_per_node(job)))
            # ...or it stays, if that leaves enough room. This branch is pushed last, and so is tried first.
            grant = grant_on(job, rank)
            with_job = state.changed(grant.need, grant.core_mask, grant.shares, 1)
            gone = [*already_gone, *victims, *candidates[decided + 1 :]]
            if self._usable_room(rank, with_job, gone) >= wanted_room:
                stack.append(_Branch(decided + 1, with_job, victims, work))
        return best_victims

    def _drop_unneeded_victims(self) -> None:
        """Let each victim run on if the job fits without its end, starting with the one that would lose the most."""
        for job in sorted(self._victims.values(), key=self._most_work_first):
            del self._victims[job.id]
            self._recount_nodes_of([job])
            if self._missing > 0:
                self._victims[job.id] = job
                self._recount_nodes_of([job])

    def _choose_grants(self, places: Sequence[NodeMask]) -> list[Grant] | None:
        """Return the grants that the allocator would choose if the victims had already ended."""
        index = self._pool.index
        ranks = [rank for rank, room in self._room_by_rank.items() if room]
        real_states = {rank: index.states[rank] for rank in ranks}
        future_states = {}
        for rank in ranks:
            gone = self._gone_from(rank)
            future_states[rank] = self._attempt.usable_state(rank, self._state_without(rank, gone), gone)
        # Put the future states into the pool's index for this one choice, and then put the real ones back.
        for rank, state in future_states.items():
            index.move(rank, state)
        nodes = IdSet(ranks).mask
        grants = self._pool.choose(self._request, [place & nodes for place in places])
        for rank, state in real_states.items():
            index.move(rank, state)
        return grants

    # Counting room

    def _recount_nodes_of(self, jobs: Sequence[Job]) -> list[int]:
        """Count the room on the useful nodes of these jobs again, and return those nodes' ranks."""
        all_ranks = {grant.rank for job in jobs for grant in job.grants}
        ranks = sorted(rank for rank in all_ranks if self._useful_nodes >> rank & 1)
        for rank in ranks:
            self._recount(rank)
        return ranks

    def _recount(self, rank: int) -> None:
        """Update a node's room, and with it `_missing`, for the victims that are chosen so far."""
        room = self._room(rank)
        self._missing -= room - self._room_by_rank.get(rank, 0)
        self._room_by_rank[rank] = room

    def _room(self, rank: int, more_victims: Sequence[Job] = ()) -> int:
        """Return the room on a node once the ending jobs, the chosen victims and `more_victims` are gone."""
        gone = [*self._gone_from(rank), *more_victims]
        return self._usable_room(rank, self._state_without(rank, gone), gone)

    def _usable_room(self, rank: int, state: NodeState, gone: Sequence[Job]) -> int:
        """Return the room in a node's state that no reservation needs. `state` is already without the jobs `gone`."""
        if not room_for(state, self._request):
            return 0
        return room_for(self._attempt.usable_state(rank, state, gone), self._request)

    def _state_without(self, rank: int, gone: Sequence[Job]) -> NodeState:
        removable_count = len(self._preemptible.eligible.on(rank)) + len(self._ending.on(rank))
        if gone and len(gone) == removable_count:
            return self._preemptible.cleared_state(rank)  # which is cached
        state = self._pool.state(rank)
        for job in gone:
            state = state_without(state, rank, job)
        return state

    def _gone_from(self, rank: int) -> list[Job]:
        """Return the jobs on a node that are already ending, or are chosen as victims."""
        victims = [job for job in self._preemptible.eligible.on(rank).values() if job.id in self._victims]
        return [*self._ending.on(rank).values(), *victims]

    def _possible_victims_on(self, rank: int) -> list[Job]:
        """Return the jobs on a node that this job may preempt, and has not chosen yet."""
        victims = []
        for job in self._preemptible.eligible.on(rank).values():
            if job.id in self._victims or self._preemptible.priority(job) >= self._priority:
                continue
            if self._is_spared(job):
                # Another job may succeed that the cache takes to be alike, and so may this one later.
                self._attempt.is_cacheable = False
            else:
                victims.append(job)
        return victims

    def _is_spared(self, job: Job) -> bool:
        """Return whether an eligible job that ranks below the waiting job is safe from it all the same."""
        preemptible = self._preemptible
        waiting_job = self._attempt.job
        now = self._attempt.now
        if not waiting_job.may_preempt:
            return True
        if preemptible.idle_seconds_for(job, waiting_job) is not None:
            return False
        if job.id in preemptible.idle and not preemptible.yields_by_priority(job, waiting_job, now):
            return True
        return preemptible.is_protected(job, waiting_job, now)

    # Weighing victims

    def _most_work_first(self, job: Job) -> tuple[float, ...]:
        """Return a sort key that puts the job that most deserves to stay first: by work, priority and age."""
        return -self._work(job), -self._preemptible.priority(job), job.sequence

    def _work_per_node(self, job: Job) -> float:
        """Return a job's work, divided among the nodes on which its end would make room that is still missing."""
        if len(job.grants) == 1:
            return self._work(job)
        useful_node_count = min(bit_count(nodes_held(job) & self._useful_nodes), self._missing)
        return self._work(job) / max(useful_node_count, 1)

    def _work(self, job: Job) -> float:
        """Return the work that is lost if a job is preempted now, in GPU seconds."""
        if job.id not in self._work_by_job_id:
            cores = sum(bit_count(grant.core_mask) for grant in job.grants)
            size = cost_of_grants(job.grants) / WHOLE_GPU + max(cores, 1) * _CORE_IN_GPUS
            if job.id in self._preemptible.idle:
                # Less than any job that is at work, and the least for the one that has been idle longest.
                seconds = 1 / (self._preemptible.idle[job.id] + 2)
            else:
                seconds = max(self._attempt.now - (job.start or 0), 0) + 1  # its start counts as a second of work
            self._work_by_job_id[job.id] = size * seconds
        return self._work_by_job_id[job.id]
