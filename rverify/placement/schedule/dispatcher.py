"""Move jobs from the queue to the allocations, and keep the scheduler's indexes in step with each move.

A job that has not started is in `Dispatcher.waiting`, and in one of three situations:

- It is in the queue, where the search can find it.
- It is withheld: it is not in the queue, and waits for an operator to release, approve or pin it.
- It has a claim: others were preempted for it, and it starts in the first pass after they have ended.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import inf

from rverify.placement.allocate.bitsets import NodeMask
from rverify.placement.allocate.node.fit import best_fit
from rverify.placement.model.controls import JobControl
from rverify.placement.model.job import Job
from rverify.placement.model.request import Grant
from rverify.placement.schedule.allocations import Allocations, state_without
from rverify.placement.schedule.cluster import Cluster
from rverify.placement.schedule.decisions import Preempted, Started
from rverify.placement.schedule.demand import Demand
from rverify.placement.schedule.ends import nodes_held
from rverify.placement.schedule.passes import SchedulingPass
from rverify.placement.schedule.preempt.preemptible_jobs import PreemptibleJobs
from rverify.placement.schedule.queue.affinity import Affinity
from rverify.placement.schedule.queue.costs import cost_of_grants
from rverify.placement.schedule.queue.job_classes import UserKey
from rverify.placement.schedule.queue.job_queue import JobQueue
from rverify.placement.schedule.search import Choice, JobSearch
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.idset import IdSet

_NO_CONTROL = JobControl()


class Dispatcher:
    """Owns the waiting and the running jobs, and runs the scheduling passes."""

    def __init__(self, cluster: Cluster, snapshot: Snapshot) -> None:
        self._cluster = cluster
        self._pool = cluster.pool
        self.waiting: dict[str, Job] = {}
        # What each user holds, in parts of a GPU. It is filled only if the policy has user limits or the order is fair.
        self.held_by_user: dict[UserKey, int] = {}
        self.allocations = Allocations(
            self._pool, snapshot.endless, cluster.with_measured_memory, self._on_take, self._on_free
        )
        self.queue = JobQueue(self._pool, self.held_by_user, snapshot.latest_submission)
        self.preemptible = PreemptibleJobs(self._pool, self.allocations)
        self.affinity = Affinity(self._pool, snapshot.last_host_of_key)
        self.search: JobSearch
        self.reset_search()
        # Claims come first, since a job that has one must stay out of the queue.
        for claim in snapshot.claims:
            self.allocations.add_claim(claim)
            self._charge_user(claim, 1)
        for job in snapshot.jobs:
            if job.start is None:
                self.enqueue(cluster.with_request_resolved(job))  # the policy may have changed
            else:
                self._book(job)
                if snapshot.learned is None:
                    self._pool.learn(job.request, job.grants)
        self.set_idle(snapshot.idle)

    def reset_search(self) -> None:
        """Discard all reservations and cached failures. Call this when nodes or GPUs leave service or return to it."""
        self.preemptible.note_changed(self._pool.all_nodes)
        self.search = JobSearch(self._pool, self.allocations, self.queue, self.preemptible, self.affinity)

    # Waiting jobs

    def enqueue(self, job: Job) -> None:
        """Add a waiting job, or move one whose priority, controls or required nodes have changed."""
        if job.id in self.waiting:
            self._remove_from_queue(self.waiting[job.id])
        self.waiting[job.id] = job
        self.affinity.note_waiting(job)
        if self.withheld(job):
            self.drop_claim(job.id)
        elif job.id not in self.allocations.claims:
            self.queue.add(job, self.demand(job))

    def dequeue(self, job_id: str) -> None:
        """Remove a waiting job. Its claim stays, if it has one."""
        job = self.waiting.pop(job_id)
        self._remove_from_queue(job)
        self.affinity.note_not_waiting(job)

    def withheld(self, job: Job) -> str | None:
        """Return the reason code if a job waits for an operator, or None if it only waits for resources."""
        policy = self._cluster.policy
        control = self._cluster.controls.jobs.get(job.id, _NO_CONTROL)
        if control.held:
            return "held"
        job_type = job.request.need.type
        if job_type and not policy.job_type(job_type).is_open_to(job.owner):
            return "job-type"
        if policy.scheduling == "automatic" or control.pin:
            return None
        if policy.scheduling == "semi-automatic" and control.released:
            return None
        return policy.scheduling

    def demand(self, job: Job) -> Demand:
        """Return a job's request, restricted by its pin or else its required affinity, and by its user's limit."""
        pin = self._cluster.controls.jobs.get(job.id, _NO_CONTROL).pin
        if pin:
            demand = self._cluster.pinned_demand(job.request, pin)
        else:
            demand = Demand(job.request, self.affinity.required_nodes(job))
        if self.queue.tracks_users:
            return self.queue.limits.restrict(demand, job.owner)
        return demand

    def adopt_claim(self, job: Job, now: float) -> None:
        """Restore a claim on `job.grants`, unless a job that was not preempted is in the way."""
        grants = self._regrant(job, ignore_ending=True)
        if not grants:
            return
        claim = _as_running(job, grants, now)
        self.allocations.add_claim(claim)
        self._charge_user(claim, 1)
        if job.id in self.waiting:
            self.enqueue(self.waiting[job.id])  # which takes it out of the queue, since it has a claim

    def drop_claim(self, job_id: str) -> None:
        """Release a job's claim, if it has one. The job is not put back in the queue."""
        claim = self.allocations.claims.get(job_id)
        if claim:
            self.allocations.drop_claim(claim)
            self._charge_user(claim, -1)

    # Running jobs

    def add_running(self, job: Job) -> None:
        """Book a job that has its grants, and move the waiting jobs that must follow its affinity key."""
        self._book(job)
        self._pool.learn(job.request, job.grants)
        for follower_id in self.affinity.note_running(job):
            self.enqueue(self.waiting[follower_id])

    def replace_running(self, old: Job, new: Job | None) -> None:
        """Rebook a running job. `new` is the same job with another end or fewer grants, or None if it has ended."""
        self.allocations.replace(old, new)
        self.preemptible.discard(old)
        self._charge_user(old, -1)
        if new:
            self.preemptible.add(self.allocations.as_counted(new))
            self._charge_user(new, 1)
        else:
            self.preemptible.idle.pop(old.id, None)

    def set_idle(self, idle: Mapping[str, float]) -> None:
        """Replace the jobs that may be preempted for being idle. An id that is not that of a running job is ignored."""
        running = self.allocations.running
        idle = {job_id: seconds for job_id, seconds in idle.items() if job_id in running}
        changed_ids = sorted(idle.keys() ^ self.preemptible.idle.keys())
        changed = [self.allocations.as_counted(running[job_id]) for job_id in changed_ids]
        for job in changed:
            self.preemptible.discard(job)
        self.preemptible.idle = idle
        for job in changed:
            self.preemptible.add(job)
            self.preemptible.note_changed(nodes_held(job))

    def recount_memory(self, job_ids: Iterable[str]) -> None:
        """Rebook these jobs with the GPU memory that was last measured for them."""
        for job_id in job_ids:
            job = self.allocations.running.get(job_id)
            if job and self._cluster.with_measured_memory(job) != self.allocations.as_counted(job):
                self.replace_running(job, job)

    # The scheduling pass

    def schedule(self, now: float, max_decisions: float) -> list[Started | Preempted]:
        """Start and preempt jobs until nothing more can be done, or `max_decisions` are made.

        A start can be revoked only within its own pass. So the pass runs to its end, whatever `max_decisions` is, if a
        waiting job might yet take the place of one that it has started.
        """
        this_pass = SchedulingPass(now)
        # Jobs that have preempted go first.
        for claim in list(self.allocations.claims.values()):
            if claim.id in self.waiting:
                self._resolve_claim(claim, this_pass)
        while True:
            if len(this_pass.decisions) >= max_decisions:
                if not self._queue_outranks_any(this_pass.revocable.values()):
                    break
                max_decisions = inf
            # This is inside the loop because a job that was just started may be preemptible at once.
            newly_preemptible = self.preemptible.advance_to(now)
            if newly_preemptible:
                self.search.blocked.note_freed(newly_preemptible)
            choice = self.search.next_choice(now)
            if choice is None:
                break
            self._carry_out(choice, this_pass)
        return this_pass.decisions

    def _queue_outranks_any(self, jobs: Iterable[Job]) -> bool:
        """Return whether the first job of some class has a higher priority than at least one of these jobs."""
        lowest = min(map(self.preemptible.priority, jobs), default=None)
        if lowest is None:
            return False
        return any(self.preemptible.priority(job_class.first) > lowest for job_class in self.queue.classes.values())

    def _carry_out(self, choice: Choice, this_pass: SchedulingPass) -> None:
        """Start the chosen job, or preempt for it. A victim that has only just started goes back to the queue."""
        if not choice.victims:
            self._start(choice.job, choice.grants, this_pass)
            return
        victims = []
        for victim in choice.victims:
            if victim.id in this_pass.revocable:
                self._revoke_start(victim.id, this_pass)
            else:
                victims.append(victim)
        # Even with no victim left, the choice may count on jobs that an earlier preemption is ending.
        if victims or self.allocations.ending.on_any(grant.rank for grant in choice.grants):
            this_pass.decisions += self._preempt(choice._replace(victims=victims), this_pass.now)
        else:
            self._start(choice.job, choice.grants, this_pass)

    def _start(self, job: Job, grants: Sequence[Grant], this_pass: SchedulingPass) -> None:
        host_of_key = self.affinity.last_host_of_key.get(job.affinity or "")
        running = _as_running(job, grants, this_pass.now)
        self.dequeue(job.id)
        self.add_running(running)
        nodes = tuple(self._cluster.node_table.nodes[grant.rank] for grant in grants)
        this_pass.note_start(job, Started(running, nodes), host_of_key)

    def _revoke_start(self, job_id: str, this_pass: SchedulingPass) -> None:
        """Undo a start of this pass: free the job's resources, move its affinity key back, and queue it again."""
        job = this_pass.revoke(job_id)
        self.replace_running(self.allocations.running[job_id], None)
        if job.affinity:
            for follower_id in self.affinity.move_key(job.affinity, this_pass.host_of_key(job.affinity)):
                self.enqueue(self.waiting[follower_id])
        self.enqueue(job)

    def _preempt(self, choice: Choice, now: float) -> list[Preempted]:
        """Mark a choice's victims as preempted, and give its job a claim on the chosen grants."""
        victim_ids = [victim.id for victim in choice.victims]
        job = choice.job._replace(victims=(*choice.job.victims, *victim_ids))
        victims = [self.allocations.running[victim_id]._replace(preempted_for=job.id) for victim_id in victim_ids]
        # The claim also waits for the jobs on its nodes that were preempted for others.
        already_ending = self.allocations.ending.on_any(grant.rank for grant in choice.grants)
        awaited_ids = tuple(dict.fromkeys((*job.victims, *already_ending)))
        claim = _as_running(job, choice.grants, now)._replace(victims=awaited_ids)
        for victim in choice.victims:
            self.preemptible.discard(victim)
        self.allocations.add_claim(claim, victims)
        self._charge_user(claim, 1)
        self.enqueue(job)  # which takes it out of the queue, since it has a claim
        return [Preempted(victim, job, self.preemptible.idle_seconds_for(victim, job)) for victim in victims]

    def _resolve_claim(self, claim: Job, this_pass: SchedulingPass) -> None:
        """Start a job whose victims have all ended. If it can no longer have the place it claimed, queue it again."""
        job = self.waiting[claim.id]
        is_valid = job.request == claim.request and all(map(self._is_in_service, claim.grants))
        if is_valid and self.allocations.remaining_victims(claim):
            return
        self.drop_claim(claim.id)
        # A job that was submitted again after a restart knows its victims only through its claim.
        job = job._replace(victims=job.victims or claim.victims)
        grants = self._regrant(claim, ignore_ending=False) if is_valid else None
        if grants and cost_of_grants(grants) <= self.queue.limits.headroom(job.owner):
            self._start(job, grants, this_pass)
        else:
            self.enqueue(job)

    def _is_in_service(self, grant: Grant) -> bool:
        """Return whether a grant's node and GPUs all exist, and are neither down, drained nor unhealthy."""
        if not self._pool.available >> grant.rank & 1:
            return False
        state = self._pool.state(grant.rank)
        for gpu_id in grant.gpus:
            index = state.node_type.index_of.get(gpu_id)
            if index is None or state.restrictions.drained >> index & 1:
                return False
        return True

    def _regrant(self, claim: Job, *, ignore_ending: bool) -> list[Grant] | None:
        """Return grants for a claim's cores and GPUs under the current policy, or None if they are not all free.

        With `ignore_ending`, what preempted jobs still hold counts as free.
        """
        grants = []
        for grant in claim.grants:
            if grant.rank not in self._cluster.node_table.nodes:
                return None
            state = self._pool.state(grant.rank)
            if ignore_ending:
                for job in self.allocations.ending.on(grant.rank).values():
                    state = state_without(state, grant.rank, job)
            same_place = grant.need._replace(core_mask=grant.core_mask, gpu_mask=IdSet(grant.gpus).mask)
            fit = best_fit(state, same_place)
            if fit is None:
                return None
            grants.append(grant._replace(core_mask=fit.cores, shares=fit.shares))
        return grants

    # Keeping the indexes in step

    def _book(self, job: Job) -> None:
        self.allocations.add(job)
        self.preemptible.add(self.allocations.as_counted(job))
        self._charge_user(job, 1)

    def _remove_from_queue(self, job: Job) -> None:
        emptied_class = self.queue.discard(job)
        if emptied_class:
            self.search.domains.discard(emptied_class)
            self.search.blocked.discard(emptied_class)

    def _charge_user(self, job: Job, sign: int) -> None:
        """Add a job's GPUs to what its user holds (`sign` 1), or subtract them (`sign` -1)."""
        if not self.queue.tracks_users:
            return
        cost = cost_of_grants(job.grants)
        if not cost:
            return
        user = job.owner.key
        self.held_by_user[user] = self.held_by_user.get(user, 0) + sign * cost
        if not self.held_by_user[user]:
            del self.held_by_user[user]
        self.queue.note_usage_changed(user)

    def _on_take(self, booking: Job, nodes: NodeMask) -> None:
        self.preemptible.note_changed(nodes)
        self.search.domains.note_start(booking, nodes)
        self.search.blocked.note_taken(booking.grants)

    def _on_free(self, booking: Job, nodes: NodeMask) -> None:
        self.preemptible.note_changed(nodes)
        self.search.domains.note_end(booking, nodes)
        self.search.blocked.note_freed(nodes)


def _as_running(job: Job, grants: Sequence[Grant], now: float) -> Job:
    """Return a job as it is when it starts at `now` with these grants."""
    end = None if job.duration is None else now + job.duration
    return job._replace(grants=tuple(grants), start=now, end=end)
