"""Drive the engine with random commands, and check every decision in two ways.

The referee in `engine_referee.py` checks the scheduling rules. A *twin* engine, which is often rebuilt from a snapshot,
must make the same decisions. To run at least a given number of commands:

    python tests/engine_simulation.py COMMANDS [FIRST_SEED]
"""

import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import count
from math import inf
from typing import NamedTuple

from engine_referee import CORES, DISK, MAX_WAIT, SESSIONS, URGENT, URGENT_USERS, USER_LIMITS, Referee, priority_of

from rverify import Card, IdSet, InputError, Machine, parse_policy, parse_topology, synthesize
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Node
from rverify.placement.model.policy import MODES, ORDERS
from rverify.placement.model.request import Request
from rverify.placement.schedule import commands, decisions
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot

HOSTS = ["n0", "n1", "n2", "n3"]
CARDS = [Card(0, model="Big"), Card(0, model="Small"), Card(1, model="Big"), Card(1, model="Small")]
MACHINE = parse_topology(synthesize(Machine(2, CORES // 2, cards=CARDS)))
USERS = ["user1", "user2", "user3", "user4"]
MAX_DURATION = 100  # a job without a time limit is ended after this long too
DURATIONS = [None, 5, 5, 20, 20, 50, 50, MAX_DURATION]
MAX_QUEUE_LENGTH = 25
TOP_PRIORITY = 31


class Place(NamedTuple):
    """A host and perhaps some of its GPUs, named both for the engine and for the referee."""

    host: str
    gpus: object  # an idset as text, or None for the whole host
    cards: tuple


def all_cards_of(host):
    """Return the names of a host's cards, with none missing."""
    return [f"{host}/{position}" for position in range(len(CARDS))]


def random_policy(rng):
    """Return a policy that has the referee's limits, and a random mode and order."""
    gpus = [{"model": model, "max_sessions": limit} for model, limit in SESSIONS.items()]
    return {
        "mode": rng.choice(MODES),
        "nodes": [{"resources": {"disk": DISK}, "gpus": gpus}, {"hosts": "n[0-1]", "group": "rack1"}],
        "job_types": {"batch": {}, "urgent": {"priority": URGENT, "users": list(URGENT_USERS)}},
        "users": [{"names": [user], "max_gpus": float(limit)} for user, limit in USER_LIMITS.items()],
        "queue": {"order": rng.choice(["priority", "fair", *ORDERS]), "max_wait": MAX_WAIT},
    }


def random_request(rng):
    """Return a request. An option that is listed several times is that much more likely."""
    gpus = rng.choice([0, 1, 1, 1, 2, 3])
    share = rng.choice([{}, {}, {"sessions": 1}, {"sessions": 2, "gpu_memory": 6 << 30}, {"gpu_fraction": 0.5}])
    model = rng.choice([{}, {}, {}, {"gpu_model": rng.choice(list(SESSIONS))}])
    return Request.of(
        cores=rng.choice([1, 1, 2, 4]),
        gpus=gpus,
        type=rng.choice([None, None, None, "batch", "urgent"]),
        **rng.choice([{}] * 6 + [{"nodes": 2}, {"nodes": 3}, {"tasks": 3}, {"nodes": 2, "tasks": 4}]),
        **rng.choice([{}, {}, {}, {"resources": {"disk": rng.randint(1, 3)}}]),
        **({**share, **model} if gpus else {}),
    )


class Simulation:
    """One random run, which its seed determines. A broken rule raises AssertionError."""

    def __init__(self, seed, with_idle_jobs=False):
        self.with_idle_jobs = with_idle_jobs
        self.rng = random.Random(seed)
        self.now = 0
        self.job_ids = map(str, count())
        self.seen = Counter()  # commands and decisions, by name
        self.referee = Referee()
        for host in HOSTS:
            self.referee.cards[host] = all_cards_of(host)
            for name, card in zip(all_cards_of(host), CARDS):
                self.referee.models[name] = card.model
        self.engine = Engine(Snapshot(self._nodes(), parse_policy(random_policy(self.rng))))
        self.rebuild_twin()

    def run(self, steps):
        """Take this many random actions, then check that no job starves and nothing leaks. Return what was seen."""
        weights = self._action_weights()
        for action in self.rng.choices(list(weights), list(weights.values()), k=steps):
            action()
            assert self.engine.waiting.keys() == self.referee.waiting.keys(), "a job was lost"
            assert self.engine.running.keys() == self.referee.running.keys(), "a job was lost"
        self._check_that_no_job_starves()
        for job_id in list(self.referee.running):
            self._end(job_id)
        for job_id in list(self.referee.waiting):
            self.apply(commands.Cancel(job_id))
        assert all(self.engine.state_of(rank).is_idle for rank in self.engine.node_table.nodes), "something has leaked"
        assert (self.engine.snapshot().claims, self.engine.controls.jobs) == ((), {}), "something has leaked"
        return self.seen

    def apply(self, command):
        """Send a command to both engines, and their decisions to the referee. Return those, or None if refused."""
        made = self._decisions_of(self.engine, command)
        assert made == self._decisions_of(self.twin, command), "a restored engine decides otherwise"
        self.seen.update(["commands", type(command).__name__])
        if not isinstance(command, commands.Schedule):
            self.referee.just_started.clear()
        for decision in made or ():
            self.seen[type(decision).__name__] += 1
            if isinstance(decision, decisions.Queued):
                self.referee.waiting[decision.job.id] = command.job
            elif isinstance(decision, decisions.Started):
                self.referee.start(decision.job, self.now)
            elif isinstance(decision, decisions.Preempted):
                self.referee.preempt(decision.job.id, decision.by.id, self.now)
            elif isinstance(decision, decisions.Finished):
                self.referee.finish(decision.job.id)
            elif isinstance(decision, (decisions.Cancelled, decisions.Denied)):
                self.referee.forget(decision.job.id)
        return made

    def _action_weights(self):
        weights = {
            self.submit: 30,
            self.schedule: 22,
            self.let_time_pass: 10,
            self.finish: 10,
            self.cancel: 2,
            self.drain: 1,
            self.undrain: 3,
            self.pin: 2,
            self.hold: 1,
            self.release: 2,
            self.pause: 1,
            self.change_health: 1,
            self.change_down: 1,
            self.set_priority: 1,
        }
        if self.with_idle_jobs:
            weights[self.change_idle] = 4
        # These rebuild an engine. In most runs they are rare, so that its caches have time to go stale.
        rebuilding = {self.change_settings: 2, self.change_nodes: 1, self.change_cards: 1, self.rebuild_twin: 3}
        rarity = self.rng.choice([1, 10, 10, 30])
        for action, weight in rebuilding.items():
            weights[action] = weight / rarity
        return weights

    # The actions

    def rebuild_twin(self):
        """Replace the twin by an engine that is built from a snapshot of the first."""
        self.twin = Engine(self.engine.snapshot())

    def submit(self, **fixed_fields):
        """Submit a random job, unless the queue is full. One with `fixed_fields` is submitted even then."""
        rng = self.rng
        user = rng.choice(USERS)
        job = Job(
            next(self.job_ids),
            random_request(rng),
            priority=rng.choice([8, 16, 16, 16, 24]),
            duration=rng.choice(DURATIONS),
            affinity=rng.choice([None] * 8 + ["a", "b"]),
            affinity_required=rng.random() < 0.3,
            submitted=self.now,
            user=USERS.index(user),
            user_name=user,
            preemptible_after=rng.choice([None, None, 0, 15]),
        )
        if len(self.referee.waiting) < MAX_QUEUE_LENGTH or fixed_fields:
            self.apply(commands.Submit(job._replace(**fixed_fields)))

    def schedule(self):
        """Run and check a pass. In some orders each start changes who is first, so each decision is checked alone."""
        if self.engine.policy.order in ("backlog", "fair"):
            while self._checked_pass(commands.Schedule(max_decisions=1)):
                pass
        else:
            self._checked_pass(commands.Schedule())

    def let_time_pass(self, max_seconds=20):
        """Advance the clock, and end the jobs that are due."""
        self.now += self.rng.randint(1, max_seconds)
        self.referee.just_started.clear()
        for job in list(self.referee.running.values()):
            if (job.end or job.start + MAX_DURATION) <= self.now:
                self._end(job.id)

    def finish(self):
        """End a running job early: a preempted one, if there is any."""
        if self.referee.running:
            self._end(self.rng.choice(list(self.referee.preempted or self.referee.running)))

    def cancel(self):
        """Cancel a waiting job."""
        self.apply(commands.Cancel(self._any_waiting_job()))

    def set_priority(self):
        """Change the priority of a waiting job."""
        job_id = self._any_waiting_job()
        priority = self.rng.randint(0, TOP_PRIORITY)
        if self.apply(commands.SetPriority(job_id, priority)) is not None:
            self.referee.waiting[job_id] = self.referee.waiting[job_id]._replace(priority=priority)

    def drain(self):
        """Drain a host, or some of its GPUs."""
        place = self._any_place()
        if self.apply(commands.Drain(place.host, place.gpus)):
            self.referee.drained |= set(place.cards or [place.host])

    def undrain(self):
        """Undrain some GPUs, or a host with all of its GPUs."""
        place = self._any_place()
        if self.apply(commands.Undrain(place.host, place.gpus)):
            self.referee.drained -= set(place.cards or [place.host, *all_cards_of(place.host)])

    def change_settings(self):
        """Set the session limit of some GPUs, or else the mode and the order."""
        place = self._any_place()
        limit = self.rng.randint(1, 5)
        if not place.gpus:
            self.apply(commands.Set({"mode": self.rng.choice(MODES), "queue": {"order": self.rng.choice(ORDERS)}}))
            return
        rule = {"hosts": place.host, "gpus": [{"ids": place.gpus, "max_sessions": limit}]}
        if self.apply(commands.Set({"nodes": [rule]})):
            self.referee.limits.update(dict.fromkeys(place.cards, limit))

    def pin(self):
        """Pin a waiting job to a host, or to some of its GPUs."""
        job_id = self._any_waiting_job()
        place = self._any_place()
        if self.apply(commands.PinJob(job_id, place.host, place.gpus, wait=self.rng.random() < 0.7)):
            self.referee.pins[job_id] = place
            self.referee.held.discard(job_id)

    def hold(self):
        """Put a hold on a waiting job."""
        job_id = self._any_waiting_job()
        if self.apply(commands.Hold(job_id)):
            self.referee.held.add(job_id)

    def release(self):
        """Release a waiting job: one that is held or pinned, if there is any."""
        referee = self.referee
        job_id = self.rng.choice(sorted({*referee.held, *referee.pins}) or [self._any_waiting_job()])
        if not self.apply(commands.Release(job_id)):
            return
        if job_id in referee.held:
            referee.held.remove(job_id)
        else:
            referee.pins.pop(job_id, None)

    def pause(self):
        """Pause the queue or, more often, resume it."""
        self.referee.paused = self.rng.random() < 0.15
        self.apply(commands.Pause(self.referee.paused))

    def change_nodes(self):
        """Let a node leave or return. At most one is away, and the jobs on it end when it leaves."""
        referee = self.referee
        host = self.rng.choice(HOSTS)
        if host not in referee.cards:
            referee.cards[host] = all_cards_of(host)
        elif len(referee.cards) == len(HOSTS):
            del referee.cards[host]
        self._report_nodes(host)
        for job_id, bookings in list(referee.bookings.items()):
            if any(booking.host not in referee.cards for booking in bookings):
                self._end(job_id)

    def change_cards(self):
        """Let a card leave or return, which renumbers the others under the jobs that run on them."""
        referee = self.referee
        host = self.rng.choice(sorted(referee.cards))
        missing = f"{host}/{self.rng.randrange(len(CARDS) + 2)}"  # sometimes no real card, so that all return
        referee.cards[host] = [card for card in all_cards_of(host) if card != missing]
        self._report_nodes(host)
        for job_id, bookings in list(referee.bookings.items()):
            if any(share.card == missing for booking in bookings for share in booking.shares):
                self._end(job_id)

    def change_health(self):
        """Make one GPU of a host unhealthy, or none."""
        place = self._any_place()
        self._report_health(place.host, place.cards[:1])

    def change_idle(self):
        """Name some of the running jobs that have GPUs as idle, and no others."""
        with_gpus = [job.id for job in self.referee.running.values() if job.request.need.gpus]
        idle = {job_id: self.rng.randint(60, 600) for job_id in with_gpus if self.rng.random() < 0.3}
        self.referee.idle = set(idle)
        self.apply(commands.SetIdle(idle))

    def change_down(self):
        """Mark one node as down, or none."""
        self.referee.down = set(self.rng.sample(HOSTS, self.rng.choice([0, 0, 1])))
        self.apply(commands.SetDown(IdSet(map(HOSTS.index, self.referee.down))))

    # Helpers of the actions

    def _decisions_of(self, engine, command):
        try:
            return list(engine.apply(command, self.now))
        except InputError:
            return None

    def _nodes(self):
        """Return the nodes that are present, each with its present cards numbered from 0."""
        nodes = []
        for host, cards in sorted(self.referee.cards.items()):
            gpus = []
            for gpu_id, card in enumerate(cards):
                original = MACHINE.gpus[all_cards_of(host).index(card)]
                gpus.append(replace(original, id=gpu_id, index=gpu_id))
            topology = replace(MACHINE, gpus=tuple(gpus))
            nodes.append(Node(HOSTS.index(host), host, topology, uuids=dict(enumerate(cards))))
        return nodes

    def _report_nodes(self, changed_host):
        self.apply(commands.SetNodes(self._nodes()))
        self._report_health(changed_host, ())
        self.apply(commands.DenyImpossible())

    def _report_health(self, host, unhealthy_cards):
        self.referee.unhealthy -= set(all_cards_of(host))
        self.referee.unhealthy |= set(unhealthy_cards)
        conditions = {self.referee.cards[host].index(card): GpuCondition("lost") for card in unhealthy_cards}
        self.apply(commands.SetConditions(HOSTS.index(host), conditions))

    def _end(self, job_id):
        self.apply(commands.Finish(job_id))

    def _any_waiting_job(self):
        """Return the id of a waiting job or, if there is none, an id that the engine must refuse."""
        return self.rng.choice(list(self.referee.waiting) or ["none"])

    def _any_place(self):
        host = self.rng.choice(sorted(self.referee.cards))
        cards = self.referee.cards[host]
        gpu_ids = sorted(self.rng.sample(range(len(cards)), self.rng.choice([0, 1, 1, 2])))
        return Place(host, ",".join(map(str, gpu_ids)) or None, tuple(cards[gpu_id] for gpu_id in gpu_ids))

    # Checks that span a whole pass, or several

    def _unrestricted_head(self):
        """Return the first job in the queue if room alone decides whether it starts, and otherwise None."""
        head = next(self.engine.in_order(), None)
        if head is None or head.user_name in USER_LIMITS or _must_follow_its_key(head):
            return None
        return self.referee.waiting[head.id]

    def _checked_pass(self, command):
        """Run a scheduling pass, check what it did for the head of the queue, and return its decisions."""
        referee = self.referee
        head = self._unrestricted_head()
        had_claims = bool(self.engine.snapshot().claims)
        already_preempted = set(referee.preempted)
        made = self.apply(command)
        started = {decision.job.id for decision in made if isinstance(decision, decisions.Started)}
        preemptions = [decision for decision in made if isinstance(decision, decisions.Preempted)]
        for claimant_id in {preemption.by.id for preemption in preemptions}:
            self._check_that_preemption_helps(claimant_id)

        # The rest holds only if the same job was the head all through the pass. A pass may go past its limit to see
        # whether a waiting job takes the place of one that it has started.
        went_past_limit = len(made) > command.max_decisions and started
        if not head or head != self._unrestricted_head() or had_claims or referee.paused or went_past_limit:
            return made
        victims_of_head = {preemption.job.id for preemption in preemptions if preemption.by.id == head.id}
        assert not referee.fits(head), "the first job fits and did not start"
        if head.request.need.gpus and not referee.preempted:
            assert not referee.fits(head, referee.idle), "the first job waits for idle jobs"
        for victim_id in victims_of_head - already_preempted:
            other_victims = victims_of_head - {victim_id}
            assert not referee.fits(head, other_victims), "a job was preempted that could have been spared"
        if not preemptions and not self._may_give_way(head, started):
            self.seen["backfilled"] += len(started)
            with_backfill = referee.earliest(head)
            without_backfill = referee.earliest(head, started)
            assert with_backfill <= max(without_backfill, (self.now, 0)), "a reservation was delayed"
            if without_backfill[0] == inf:
                self.seen["backfilled without a time"] += len(started)
        return made

    def _may_give_way(self, job, served_ids):
        """Return whether one of the jobs that were served would have preempted this one as soon as it started."""
        jobs = {**self.referee.waiting, **self.referee.running}
        is_outranked = any(priority_of(jobs[job_id]) > priority_of(job) for job_id in served_ids)
        return job.preemptible_after == 0 and is_outranked

    def _check_that_preemption_helps(self, claimant_id):
        """Check, on a copy of the engine, that a job starts once all preempted jobs have ended."""
        trial = Engine(self.engine.snapshot())
        for job_id in self.referee.preempted:
            trial.apply(commands.Finish(job_id), self.now)
        trial.apply(commands.Schedule(), self.now)
        served_ids = [job_id for job_id in (*trial.running, *trial.claims) if job_id in self.referee.waiting]
        gave_way = self._may_give_way(self.referee.waiting[claimant_id], served_ids)
        assert claimant_id in trial.running or gave_way, "a job was preempted to no purpose"

    def _check_that_no_job_starves(self):
        """Check that every waiting job starts, although small jobs of the top priority keep the cluster full."""
        referee = self.referee
        self._lift_all_restrictions()
        old_ids = {job.id for job in referee.waiting.values() if not _must_follow_its_key(job)}
        deadline = self.now + MAX_WAIT + (len(referee.waiting) + 20) * MAX_DURATION
        small = Request.of(cores=2, gpus=1)
        while old_ids & referee.waiting.keys():
            assert self.now < deadline, "a job starves"
            already_waiting = sum(job.priority == TOP_PRIORITY for job in referee.waiting.values())
            for _ in range(6 - already_waiting):
                self.submit(request=small, priority=TOP_PRIORITY, duration=MAX_DURATION // 2, affinity=None)
            self.schedule()
            self.let_time_pass(40)

    def _lift_all_restrictions(self):
        """Return all nodes and GPUs to service, lift every hold and pin, and deny the jobs that still cannot run."""
        referee = self.referee
        referee.drained = set()
        referee.down = set()
        referee.paused = False
        self.apply(commands.Undrain(",".join(referee.cards)))
        self.apply(commands.SetDown(IdSet()))
        self.apply(commands.Pause(False))
        for host in referee.cards:
            self._report_health(host, ())
        while referee.held or referee.pins:
            self.release()
        self.apply(commands.DenyImpossible())


def _must_follow_its_key(job):
    return job.affinity and job.affinity_required


def main(command_count, first_seed=0):
    """Run one seed after another until this many commands are done, and print how often each thing happened."""
    total = Counter()
    seed = first_seed
    while total["commands"] < command_count:
        try:
            total += Simulation(seed, with_idle_jobs=seed % 4 == 3).run(1000)
        except Exception as error:
            raise SystemExit(f"seed {seed}: {error!r}") from error
        seed += 1
    print(", ".join(f"{number:,} {name}" for name, number in total.most_common()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
