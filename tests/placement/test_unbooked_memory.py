"""GPU memory that nobody booked, whether outsiders hold it or a job that has outgrown its booking."""

import random
from dataclasses import replace

import pytest
from placement_support import GIB
from support import node

from rverify import InputError, parse_policy
from rverify.placement.model.conditions import bookings_by_rank, condition_of
from rverify.placement.model.job import Job
from rverify.placement.model.node import Inherited, Measured, Node, Offer
from rverify.placement.model.policy import MODES
from rverify.placement.model.request import Request
from rverify.placement.report.status import Reporter
from rverify.placement.schedule.commands import Cancel, Finish, Schedule, SetConditions, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.scheduling import GpuShare
from rverify.topology.drivers.usage import GpuProcess


class Card:
    """An engine for one GPU of 4 sessions, with a driver whose readings the test makes up."""

    def __init__(self, total=24, offer=None, **settings):
        machine = node("two-socket")
        machine = replace(machine, gpus=(replace(machine.gpus[0], memory=total * GIB, peers=()),))
        policy = parse_policy({"nodes": [{"gpus": [{"max_sessions": 4, **settings}]}]})
        self.engine = Engine(Snapshot([Node(0, "n0", machine, offer or Offer())], policy))
        self.now = 0

    def apply(self, command):
        self.now += 1
        return self.engine.apply(command, self.now)

    def submit(self, name, gib=None, sessions=1, **fields):
        request = Request.of(gpus=1, sessions=sessions, gpu_memory=gib and gib * GIB)
        self.apply(Submit(Job(name, request, submitted=self.now, **fields)))
        self.apply(Schedule())

    def measure(self, outsider=0, untraced=0, **by_job):
        tenants = [GpuProcess(1, int(gib * GIB), "train", (job,)) for job, gib in by_job.items()]
        tenants += [GpuProcess(2, int(outsider * GIB), "notebook")] if outsider else []
        measured = Measured(sum(tenant.memory for tenant in tenants) + untraced * GIB)
        booked = bookings_by_rank(self.engine.running.values(), [0]).get(0, {}).get(0, {})
        self.apply(SetConditions(0, {0: condition_of(None, measured, tenants, booked)}))
        self.apply(Schedule())

    def report(self):
        return Reporter(self.engine.snapshot(), self.now)

    def verdict(self, gib=None, sessions=1):
        """Return `starts` or the reason code for one more job, and take that job away again."""
        self.submit("probe", gib, sessions)
        if "probe" in self.engine.running:
            self.apply(Finish("probe"))
            return "starts"
        code = self.report().status().jobs[-1].reason.code
        self.apply(Cancel("probe"))
        return code


def test_a_card_that_outsiders_have_filled_takes_only_jobs_whose_stated_memory_fits():
    card = Card()
    card.measure(outsider=14)
    assert [card.verdict(), card.verdict(sessions=None), card.verdict(11)] == ["gpu-foreign-use"] * 3
    assert [card.verdict(10), card.verdict(10, sessions=None)] == ["starts"] * 2


def test_a_waiting_job_starts_when_the_outsider_leaves():
    card = Card()
    card.measure(outsider=23)
    card.submit("waits")
    assert "processes of no job hold 23G" in card.report().status().jobs[0].reason.message
    card.submit("fits", 1)
    assert list(card.engine.running) == ["fits"]
    card.measure()
    assert not card.engine.waiting


@pytest.mark.parametrize(
    ("total", "limit", "outsider", "verdict"),
    [
        (24, None, 6, "starts"),
        (24, None, 6.2, "gpu-foreign-use"),
        (2, None, 0.7, "starts"),  # a desktop
        (24, "50%", 11, "starts"),
        (24, 0.5, 13, "gpu-foreign-use"),
        (24, "100%", 24, "starts"),
        (24, "2G", 3, "gpu-foreign-use"),
        (24, 0, 0.5, "gpu-foreign-use"),
    ],
)
def test_where_the_line_is(total, limit, outsider, verdict):
    card = Card(total, **({} if limit is None else {"max_foreign_memory": limit}))
    card.measure(outsider=outsider)
    assert card.verdict() == verdict


@pytest.mark.parametrize("limit", [25, "150%", "half"])
def test_a_line_that_makes_no_sense_is_refused(limit):
    with pytest.raises(InputError, match="max_foreign_memory"):
        Card(max_foreign_memory=limit)


def test_neighbours_on_a_gpu_that_an_enclosing_manager_shares_out_are_no_outsiders():
    card = Card(offer=Offer(inherited=Inherited((GpuShare(0, 2, 8, 4 * GIB),))))
    card.measure(outsider=18)
    assert [card.verdict(), card.verdict(4)] == ["starts", "starts"]
    card.measure(outsider=22)
    assert [card.verdict(2), card.verdict(3)] == ["starts", "gpu-memory"]


@pytest.mark.parametrize("booked", [2, None])
def test_a_job_counts_with_the_larger_of_booked_and_measured(booked):
    card = Card()
    card.submit("greedy", booked)
    card.measure(greedy=22)
    assert [card.verdict(3), card.verdict(2)] == ["gpu-memory", "starts"]
    assert card.report().status().gpus[0].memory_used == (booked or 0) * GIB
    card.measure(greedy=1)
    assert [card.verdict(22), card.verdict(24)] == ["starts", "gpu-memory"]
    card.measure(greedy=22)
    card.apply(Finish("greedy"))
    assert card.verdict(24) == "starts"


def test_memory_that_cannot_be_traced_counts_for_the_job_that_booked_none():
    card = Card()
    card.submit("in-a-container")
    card.measure(untraced=22)
    assert [card.verdict(3), card.verdict()] == ["gpu-memory", "starts"]


@pytest.mark.parametrize(("used", "verdict"), [(10, "starts"), (22, "gpu-memory")])
def test_a_job_that_states_no_memory_stays_off_a_card_that_an_overrun_has_nearly_filled(used, verdict):
    card = Card()
    card.submit("greedy", 2)
    card.measure(greedy=used)
    assert card.verdict() == verdict


def test_a_large_job_has_a_reservation_on_memory_that_others_only_use():
    card = Card()
    for name in ("a", "b", "c"):
        card.submit(name, duration=100)
    card.measure(a=7, b=7, c=7)
    card.submit("large", 20, sessions=4)
    card.submit("later", duration=500)
    assert [reserved.job.id for reserved in card.engine.reservations()] == ["large"]
    assert "later" in card.engine.waiting


def test_a_job_beyond_its_booking_can_be_preempted_for_what_it_holds():
    card = Card()
    card.submit("greedy", 2, priority=1, preemptible_after=0)
    card.measure(greedy=22)
    card.submit("urgent", 20)
    assert card.engine.running["greedy"].preempted_for == "urgent"
    assert card.engine.running["greedy"].grants[0].shares[0].memory == 2 * GIB
    card.apply(Finish("greedy"))
    card.apply(Schedule())
    assert list(card.engine.running) == ["urgent"]


@pytest.mark.stress
@pytest.mark.parametrize("mode", MODES)
def test_under_changing_readings_a_restored_engine_agrees_and_nothing_leaks(mode):
    rng = random.Random(0)
    machine = node("two-socket")
    policy = parse_policy({"mode": mode, "nodes": [{"gpus": [{"max_sessions": 3}]}]})
    engine = Engine(Snapshot([Node(rank, f"n{rank}", machine) for rank in range(2)], policy))
    total = machine.gpus[0].memory
    decided = 0
    for now in range(250):
        request = Request.of(gpus=1, sessions=rng.choice([1, 1, None]), gpu_memory=rng.choice([None, total // 4]))
        fields = {"priority": rng.choice([8, 16]), "preemptible_after": rng.choice([None, 0]), "duration": 50}
        if len(engine.waiting) < 8:
            engine.apply(Submit(Job(str(now), request, submitted=now, **fields)), now)
        if engine.running and rng.random() < 0.6:
            engine.apply(Finish(rng.choice(list(engine.running))), now)
        if rng.random() < 0.3:
            rank = rng.randrange(2)
            conditions = {}
            for gpu in range(4):
                booked = bookings_by_rank(engine.running.values(), [rank]).get(rank, {}).get(gpu, {})
                tenants = [GpuProcess(1, rng.randrange(total // 2), "train", (job,)) for job in (*booked, "outsider")]
                measured = Measured(sum(tenant.memory for tenant in tenants))
                conditions[gpu] = condition_of(None, measured, tenants, booked)
            engine.apply(SetConditions(rank, conditions), now)
        twin = Engine(engine.snapshot())
        made = engine.apply(Schedule(), now)
        assert made == twin.apply(Schedule(), now)
        decided += len(made)
    for job in list(engine.waiting):
        engine.apply(Cancel(job), 250)
    for job in list(engine.running):
        engine.apply(Finish(job), 250)
    assert decided > 100
    assert [engine.state_of(rank).memory for rank in range(2)] == [(0,) * 4] * 2
