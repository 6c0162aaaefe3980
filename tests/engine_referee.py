"""An independent judge of the engine, which raises AssertionError when a scheduling rule is broken.

The referee keeps its own record of the cluster, from commands and decisions alone, and shares no placement code with
the engine. It knows a GPU by its card's name, such as `n0/2`, which stays the same when GPUs are renumbered.
`engine_simulation.py` feeds it. The constants describe the cluster and the policy that both files assume.
"""

from collections import Counter
from fractions import Fraction
from math import ceil, inf
from typing import NamedTuple

CORES = 8  # on each node
DISK = 4  # a counted resource, on each node
GPU_MEMORY = 16 << 30
SESSIONS = {"Big": 4, "Small": 2}  # the limit of each GPU model
USER_LIMITS = {"user1": 2, "user2": Fraction(7, 2)}  # in GPUs
MAX_WAIT = 150
URGENT = 100  # the priority that the job type `urgent` adds
URGENT_USERS = ("user1", "user3")  # those who may use that type


class Share(NamedTuple):
    """A job's share of one card."""

    card: str
    sessions: int  # 0 for the whole card
    memory: int
    fraction: Fraction  # of a GPU, as it counts against the user's limit


class Booking(NamedTuple):
    """The cores and shares of cards that one job holds on one host."""

    job: object
    host: str
    cores: frozenset
    shares: tuple


def priority_of(job):
    """Return a job's priority with that of its type added."""
    if job.request.need.type == "urgent":
        return job.priority + URGENT
    return job.priority


class Referee:
    """The state of the cluster as it should be. The simulation sets the attributes for each command that succeeds."""

    def __init__(self):
        self.cards = {}  # by host, for those that are present: its cards, in the order of their ids
        self.models = {}  # by card
        self.limits = {}  # by card, the session limits that were set live
        self.drained = set()  # hosts and cards
        self.down = set()  # hosts
        self.unhealthy = set()  # cards
        self.waiting = {}  # jobs by id, as they were submitted
        self.running = {}
        self.bookings = {}  # by job id, one for each host
        self.held = set()  # job ids
        self.pins = {}  # by job id
        self.preempted = {}  # by the id of each victim that still runs, the id of the job that it must end for
        self.idle = set()  # the ids of the running jobs that any job which wants GPUs may preempt
        self.paused = False
        self.just_started = set()  # job ids, since time last passed, or a command was not a scheduling pass

    def limit(self, card):
        """Return a card's limit on sessions."""
        return self.limits.get(card, SESSIONS[self.models[card]])

    def start(self, job, now):
        """Check that a job may start with the grants that it was given, and book them."""
        submitted = self.waiting.pop(job.id)
        request = submitted.request
        pin = self.pins.pop(job.id, None)
        assert not self.paused, "a job started in a pause"
        assert job.id not in self.held, "a held job started"
        assert request.need.type != "urgent" or submitted.user_name in URGENT_USERS, "a closed type was used"
        assert sum(grant.need.slots for grant in job.grants) == request.tasks, "not what was asked for"
        hosts = {grant.host for grant in job.grants}
        assert request.spread or len(hosts) == request.min_count, "not what was asked for"
        self.running[job.id] = submitted._replace(start=now, end=submitted.duration and now + submitted.duration)
        self.just_started.add(job.id)
        self.bookings[job.id] = []
        for grant in job.grants:
            others = self._bookings_on(grant.host, self.bookings)
            booking = Booking(submitted, grant.host, frozenset(grant.cores), tuple(self._shares_of(grant)))
            self._check_booking(booking, grant.need.slots, others, pin)
            self.bookings[job.id].append(booking)
        if request.need.gpus:
            user = submitted.user_name
            assert self.held_by(user) <= USER_LIMITS.get(user, inf), "a user is past the limit"

    def preempt(self, job_id, for_id, now):
        """Check that a running job may be preempted for a waiting one, and record it."""
        victim = self.running[job_id]
        claimant = self.waiting[for_id]
        is_for_being_idle = job_id in self.idle and claimant.request.need.gpus
        if job_id not in self.preempted and not is_for_being_idle:
            after = inf if victim.preemptible_after is None else victim.preemptible_after
            assert victim.start + after <= now, "a job was preempted that did not allow it"
            assert priority_of(victim) < priority_of(claimant), "a job was preempted for one of no higher priority"
            assert job_id not in self.just_started, "a job was started only to be preempted"
            assert not self._overtook(victim, claimant, now), "a job was preempted for one that it overtook"
        self.preempted[job_id] = for_id

    def finish(self, job_id):
        """Record the end of a running job."""
        del self.running[job_id]
        del self.bookings[job_id]
        self.idle.discard(job_id)
        self.preempted.pop(job_id, None)

    def forget(self, job_id):
        """Record that a waiting job was cancelled or denied."""
        self.waiting.pop(job_id, None)
        self.pins.pop(job_id, None)
        self.held.discard(job_id)

    def held_by(self, user):
        """Return the GPUs that a user's running jobs hold, leaving out cards that have gone."""
        total = 0
        for bookings in self.bookings.values():
            for booking in bookings:
                if booking.job.user_name == user:
                    present = self.cards.get(booking.host, ())
                    total += sum(share.fraction for share in booking.shares if share.card in present)
        return total

    def fits(self, job, without=()):
        """Return whether there is room for a job once the running jobs with the ids `without` are gone."""
        remaining = {job_id: bookings for job_id, bookings in self.bookings.items() if job_id not in without}
        rooms = [self._room(host, job, self._bookings_on(host, remaining)) for host in self.cards]
        if job.request.spread:
            return sum(rooms) >= job.request.min_count
        hosts_with_room = sum(room >= job.request.need.slots for room in rooms)
        return hosts_with_room >= job.request.min_count

    def earliest(self, job, without=()):
        """Return when the running jobs make room for a job, by reaching their time limits or by being preempted.

        The result is a time and a number. Jobs with no end are taken to end last, in the order of their submission. If
        one of them has to, the time is infinite and the number is that job's.
        """
        gone = set(without)
        ends = sorted((self._gives_way_at(running, job), int(running.id)) for running in self.running.values())
        for end, number in ends:
            gone.add(str(number))
            if self.fits(job, gone):
                return end, number if end == inf else 0
        return inf, inf

    def _gives_way_at(self, running, job):
        """Return when a waiting job is sure to get what a running one holds. A preempted job is due to end at once."""
        if running.id in self.preempted:
            return 0
        end = running.end or inf
        if running.preemptible_after is None or priority_of(running) >= priority_of(job):
            return end
        safe_for = running.preemptible_after
        if running.start - running.submitted > MAX_WAIT:
            safe_for = inf if running.end else max(safe_for, MAX_WAIT)
        return min(end, running.start + safe_for)

    def _overtook(self, job, other, now):
        """Return whether a running job went ahead of another by waiting past MAX_WAIT, and may still keep its place."""
        went_ahead = job.start - job.submitted > MAX_WAIT and job.submitted < other.submitted <= job.start
        return went_ahead and (job.end or now < job.start + MAX_WAIT)

    def _bookings_on(self, host, bookings_by_job):
        return [booking for bookings in bookings_by_job.values() for booking in bookings if booking.host == host]

    def _shares_on(self, card, bookings):
        return [share for booking in bookings for share in booking.shares if share.card == card]

    def _shares_of(self, grant):
        """Yield a grant's GPUs as shares of cards."""
        for share in grant.shares:
            card = self.cards[grant.host][share.id]
            fraction = Fraction(share.sessions, self.limit(card)) if share.sessions else 1
            yield Share(card, share.sessions or 0, share.memory or 0, fraction)

    def _sessions(self, need, card):
        """Return the sessions that one task takes of a card."""
        return ceil(Fraction(need.fraction, 10**6) * self.limit(card)) if need.fraction else need.sessions

    def _check_booking(self, booking, tasks, others, pin):
        """Check a new booking for some tasks against the request, the pin, and the other bookings on its host."""
        task_need = booking.job.request.need.resized(1)
        assert booking.host not in self.drained | self.down, "a job started on a node that is out"
        assert not pin or booking.host == pin.host, "a pin was ignored"
        assert len(booking.cores) == tasks * task_need.cores, "not what was asked for"
        assert not any(booking.cores & other.cores for other in others), "a core was given twice"
        assert self._disk([booking, *others]) <= DISK, "a limit was passed"
        gpus_of_tasks = 0  # a card counts once for each task that shares it
        for share in booking.shares:
            card = share.card
            on_card = [share, *self._shares_on(card, others)]
            assert card not in self.drained | self.unhealthy, "a job started on a GPU that is out"
            assert not (pin and pin.cards) or card in pin.cards, "a pin was ignored"
            assert len(on_card) == 1 or all(held.sessions for held in on_card), "a GPU was given twice"
            assert sum(held.sessions for held in on_card) <= self.limit(card), "a limit was passed"
            assert sum(held.memory for held in on_card) <= GPU_MEMORY, "a limit was passed"
            assert not task_need.models or self.models[card] in task_need.models, "not what was asked for"
            gpus_of_tasks += Fraction(share.sessions, self._sessions(task_need, card)) if task_need.sessions else 1
        assert gpus_of_tasks == tasks * task_need.gpus, "not what was asked for"

    def _disk(self, bookings):
        return sum(dict(booking.job.request.need.resources).get("disk", 0) for booking in bookings)

    def _room(self, host, job, others):
        """Return how many of a job's tasks a host has room for, beside the bookings `others`."""
        task_need = job.request.need.resized(1)
        pin = self.pins.get(job.id)
        if host in self.drained | self.down or (pin and host != pin.host):
            return 0
        if self._disk([Booking(job, host, frozenset(), ()), *others]) > DISK:
            return 0
        cards = set(self.cards[host])
        if pin and pin.cards:
            cards &= set(pin.cards)
        tasks_by_card = Counter()
        for card in cards:
            if card in self.drained | self.unhealthy:
                continue
            if task_need.models and self.models[card] not in task_need.models:
                continue
            shares = self._shares_on(card, others)
            if not task_need.sessions:
                tasks_by_card[card] = 0 if shares else 1
            elif all(share.sessions for share in shares):
                free_sessions = self.limit(card) - sum(share.sessions for share in shares)
                free_memory = GPU_MEMORY - sum(share.memory for share in shares)
                by_sessions = free_sessions // self._sessions(task_need, card)
                by_memory = free_memory // (task_need.gpu_memory or 1)
                tasks_by_card[card] = max(min(by_sessions, by_memory), 0)
        # Start from what the cores allow. A task needs distinct cards, so a card serves each task at most once.
        room = (CORES - sum(len(other.cores) for other in others)) // task_need.cores
        while sum(min(tasks, room) for tasks in tasks_by_card.values()) < room * task_need.gpus:
            room -= 1
        return room
