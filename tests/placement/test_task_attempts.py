"""Jobs with tasks are counted before they are placed. That takes few attempts, and changes no placement."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from support import seeds

from rverify import Card, Machine, parse_jobs, parse_policy, parse_topology, place, synthesize
from rverify.placement.allocate.pool import Pool
from rverify.placement.schedule.backfill import attempt, domains, reservation, room
from rverify.placement.schedule.backfill.attempt import PlacementAttempt
from rverify.placement.schedule.cache import oversized
from rverify.placement.schedule.cache.blocked_classes import BlockedClasses
from rverify.placement.schedule.search import JobSearch

SHARED = {"nodes": [{"gpus": [{"max_sessions": 4}]}]}


def machine(cores, gpus, model):
    cards = [Card(number * 2 // gpus, model=model, memory=16 << 30) for number in range(gpus)]
    return replace(parse_topology(synthesize(Machine(2, cores // 2, cards=cards))), memory=64 << 30)


NODE = machine(32, 4, "Big")
SMALL_NODE = machine(16, 2, "Small")


def tasks(rng, **keys):
    return {"tasks": rng.randint(1, 16), "cores": rng.randint(1, 8), "gpus": 1, **keys}


SHAPES = {
    "whole GPUs": tasks,
    "some that share": lambda rng: tasks(rng, **rng.choice([{}, {"gpu_fraction": 0.25}])),
    "GPU memory": lambda rng: tasks(rng, sessions=1, gpu_memory=f"{rng.randint(1, 9)}G"),
    "host memory": lambda rng: tasks(rng, memory=f"{rng.randint(1, 30)}G"),
    "two GPUs each": lambda rng: tasks(rng, gpus=rng.randint(1, 2)),
    "no GPUs": lambda rng: tasks(rng, gpus=0, tasks=rng.randint(1, 32)),
}
MORE_SHAPES = [
    lambda rng: tasks(rng, nodes=rng.randint(2, 4), tasks=rng.randint(4, 8), sessions=rng.choice([1, 2])),
    lambda rng: tasks(rng, tasks=rng.randint(1, 8), gpu_model=rng.choice(["Big", "Small", "Big,Small"])),
    lambda rng: {"gpus": rng.randint(1, 4), "cores": rng.randint(1, 16)},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_deep_queue_takes_few_attempts_for_each_job(shape, monkeypatch):
    calls = Counter()

    def count_calls(owner, name):
        original = getattr(owner, name)

        def counted(*arguments):
            calls[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count_calls(PlacementAttempt, "place")
    count_calls(Pool, "choose")
    rng = random.Random(1)
    jobs = parse_jobs([{**SHAPES[shape](rng), "duration": rng.randint(60, 7200)} for _ in range(150)])
    assert place(jobs, NODE, parse_policy(SHARED), nodes=10).ok
    assert calls["place"] < 7 * len(jobs)
    assert calls["choose"] < 2 * len(jobs)  # cores and GPUs are seldom chosen for a job that cannot start


def test_a_node_takes_as_many_tasks_as_a_reservation_leaves_it():
    jobs = [
        {"name": "running", "nodes": 2, "cores": 20, "duration": 100},
        {"name": "reserved", "nodes": 2, "cores": 20, "gpus": 2, "duration": 100},
        # Each node has 4 idle GPUs, of which 2 are kept for the reserved job.
        {"name": "long", "tasks": 4, "gpus": 1, "duration": 1000},
    ]
    _, reserved, long = place(parse_jobs(jobs), NODE, nodes=2).jobs
    assert (reserved.start, long.start) == (100, 0)
    assert [grant.slots for grant in long.nodes] == [2, 2]


def random_workload(rng):
    """Return jobs, nodes and a policy with a bit of everything that a count must allow for."""
    nodes = {f"n{number}": rng.choice([NODE, SMALL_NODE]) if number > 3 else NODE for number in range(8)}
    rules = [*SHARED["nodes"], {"hosts": "n[0-1]", "gpus": [{"max_sessions": rng.choice([3, 4])}]}]
    if rng.random() < 0.3:
        rules.append({"hosts": "n[2-4]", "group": "rack", "max_sessions": 6})
    policy = {"mode": rng.choice(["load", "pack"]), "nodes": rules}
    shapes = rng.sample([*SHAPES.values(), *MORE_SHAPES], 3)
    preempts = rng.random() < 0.3
    jobs = []
    for _ in range(60):
        job = {**rng.choice(shapes)(rng), "duration": rng.choice([100, rng.randint(10, 900)])}
        job.update(rng.choice([{}] * 8 + [{"exclusive": True}, {"submit": rng.randint(1, 2000)}]))
        if preempts and rng.random() < 0.3:
            job.update(priority=1, preemptible_after=rng.choice([0, 50]))
        jobs.append(job)
    return parse_jobs(jobs), nodes, parse_policy(policy)


@seeds(24, quick=4)
def test_the_jobs_that_are_passed_over_would_have_failed(seed, monkeypatch):
    check_placements_without_counts(seed, monkeypatch)


def test_a_start_behind_a_wide_reservation_can_make_an_oversized_class_fit(monkeypatch):
    check_placements_without_counts(207, monkeypatch)


def check_placements_without_counts(seed, monkeypatch):
    workload = random_workload(random.Random(seed))
    monkeypatch.setattr(oversized, "_FEW_CLASSES", 0)
    if seed % 2:  # so that a small cluster takes the code paths that are meant for a large one
        monkeypatch.setattr(room, "_LITTLE_SLACK", 0)
    if seed % 4 == 3:
        for module in (attempt, reservation):
            monkeypatch.setattr(module, "FEW_NODES", 2)
        monkeypatch.setattr(domains, "_MAX_NARROW_NODES", 2)
    with_counts = place(*workload)

    monkeypatch.setattr(PlacementAttempt, "_has_enough_room_beside_reservations", lambda *_: True)
    monkeypatch.setattr(JobSearch, "_classes_failing_alike", lambda *_: 0)
    monkeypatch.setattr(BlockedClasses, "block", lambda *_, no_room: None)
    assert with_counts.jobs == place(*workload).jobs
