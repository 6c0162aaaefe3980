"""No job starts only to be preempted."""

import random

import pytest
from support import node

from rverify import parse_jobs, parse_policy, place
from rverify.placement.model.job import Job
from rverify.placement.model.node import nodes_of
from rverify.placement.model.policy import ORDERS
from rverify.placement.model.request import Request
from rverify.placement.schedule.commands import Finish, PinJob, Schedule, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot

HOUR = 3600
STANDBY = {"gpus": 1, "priority": 1, "preemptible_after": 0}


def first_gpus(count, **policy):
    rules = [{"enabled": False}, {"ids": list(range(count)), "enabled": True}]
    return parse_policy({"nodes": [{"gpus": rules}], **policy})


def played(jobs, policy):
    outcomes = place(parse_jobs(jobs), node("two-socket"), policy).jobs
    return {job.name: (job.state, job.start) for job in outcomes}


def overdue(standby, *more):
    jobs = [
        {"name": "long", "gpus": 1, "duration": "25h"},
        {"name": "standby", **STANDBY, **standby},
        {"name": "normal", "gpus": 1, "duration": "10m", "submit": "24h30m"},
    ]
    return played([*jobs, *more], first_gpus(1))


@pytest.mark.parametrize("after", [0, "1m"])
def test_an_overdue_job_is_not_preempted_by_one_that_it_overtook(after):
    jobs = overdue({"duration": "1h", "preemptible_after": after})
    assert (jobs["standby"], jobs["normal"]) == (("placed", 25 * HOUR), ("placed", 26 * HOUR))


def test_an_overdue_job_is_still_preempted_by_one_that_comes_later():
    jobs = overdue(
        {"duration": "1h"}, {"name": "urgent", "gpus": 1, "priority": 20, "submit": "25h10m", "duration": 60}
    )
    assert (jobs["standby"], jobs["urgent"]) == (("preempted", 25 * HOUR), ("placed", 25 * HOUR + 600))


def test_an_overdue_job_without_a_time_limit_keeps_others_out_for_max_wait_only():
    jobs = overdue({})
    assert (jobs["standby"], jobs["normal"]) == (("preempted", 25 * HOUR), ("placed", 49 * HOUR))


def test_a_job_that_is_first_by_its_stage_waits_for_one_that_would_preempt_it():
    policy = first_gpus(1, job_types={"early": {}, "late": {}}, queue={"order": "latest-stage"})
    jobs = [
        {"name": "standby", **STANDBY, "type": "late", "duration": 10},
        {"name": "normal", "gpus": 1, "type": "early", "duration": 100},
    ]
    assert played(jobs, policy) == {"standby": ("placed", 100), "normal": ("placed", 0)}


class Driver:
    """An engine whose preempted jobs end only when they are told to, as real ones do."""

    def __init__(self, policy):
        self.engine = Engine(Snapshot(nodes_of(node("two-socket"), 1), policy))

    def submit(self, name, now, gpus=1, **fields):
        self.engine.apply(Submit(Job(name, Request.of(gpus=gpus), submitted=now, **fields)), now)

    def schedule(self, now, *max_decisions):
        return [(type(each).__name__, each.job.id) for each in self.engine.apply(Schedule(*max_decisions), now)]


@pytest.mark.parametrize("max_decisions", [1, 100])
def test_a_job_that_has_preempted_gives_way_to_a_higher_one_that_waits(max_decisions):
    driver = Driver(first_gpus(1, queue={"order": "fair"}))
    driver.submit("low", 0, priority=1, preemptible_after=0)
    driver.schedule(0)
    driver.submit("middle", 5, priority=8, preemptible_after=0)
    assert driver.schedule(5) == [("Preempted", "low")]
    driver.submit("high", 6, priority=16)
    assert driver.schedule(6) == []
    driver.engine.apply(Finish("low"), 10)
    assert driver.schedule(10, max_decisions) + driver.schedule(10, max_decisions) == [("Started", "high")]
    driver.engine.apply(Finish("high"), 20)
    assert driver.schedule(20) == [("Started", "middle")]


def test_a_job_that_gave_way_keeps_its_pin_and_leaves_no_affinity_behind():
    driver = Driver(first_gpus(1))
    driver.submit("standby", 0, priority=1, preemptible_after=0, affinity="sector")
    driver.submit("normal", 0)
    driver.engine.apply(PinJob("standby", "node0", "0"), 0)
    assert driver.schedule(0) == [("Started", "normal")]
    assert driver.engine.controls.jobs["standby"].pin.gpus == "0"
    assert not driver.engine.last_host_of_key


def random_jobs(rng):
    return [
        {
            "name": f"job{number}",
            "gpus": rng.choice([1, 1, 2, 3]),
            "user": rng.choice(["user1", "user2", "user3"]),
            "type": rng.choice(["early", "late"]),
            "priority": rng.choice([1, 8, 16, 24]),
            "submit": rng.randrange(0, 400, 10),
            "duration": rng.randrange(10, 200, 10),
            **rng.choice([{}, {"preemptible_after": 0}, {"preemptible_after": 0}, {"preemptible_after": 20}]),
        }
        for number in range(30)
    ]


@pytest.mark.stress
@pytest.mark.parametrize("order", ORDERS)
def test_no_job_of_a_random_list_ends_in_the_instant_of_its_start(order):
    preempted = []
    for seed in (*range(30), 102, 204, 352):  # in the last three, one instant has several passes
        queue = {"order": order, "max_wait": 200}
        types = {"early": {}, "late": {}}
        policy = parse_policy({"queue": queue, "job_types": types, "users": [{"names": ["user1"], "max_gpus": 3}]})
        jobs = place(parse_jobs(random_jobs(random.Random(seed))), node("two-socket"), policy, nodes=2).jobs
        assert {job.state for job in jobs} <= {"placed", "preempted"}
        preempted += [(seed, job.name, job.end - job.start) for job in jobs if job.state == "preempted"]
    assert len(preempted) > 50
    assert [each for each in preempted if each[-1] == 0] == []
