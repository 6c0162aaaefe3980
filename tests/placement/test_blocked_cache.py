"""The engine's caches save work and change no decision: an engine that is rebuilt for each pass decides the same."""

import random

from support import node, seeds

from rverify import parse_jobs, parse_policy, place
from rverify.placement.allocate.node.states import NodeState
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.job import Job
from rverify.placement.model.node import nodes_of
from rverify.placement.model.policy import ORDERS
from rverify.placement.model.request import Request
from rverify.placement.schedule.backfill import attempt, domains, reservation
from rverify.placement.schedule.cache import blocked_classes
from rverify.placement.schedule.commands import Cancel, Finish, Schedule, SetEnd, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot

NODE = node("two-socket")
NODES = 9


def random_policy(rng):
    rules = [
        {"gpus": [{"max_sessions": 4}], "resources": {"disk": 6}},
        {"hosts": "node[0-2]", "group": "rack1", "job_types": ["a", "b"]},
        {"hosts": "node[6-8]", "job_types": ["b", "c"]},
    ]
    queue = {"order": rng.choice(ORDERS), "max_wait": rng.choice([60, 1000]), "backfill_depth": rng.choice([8, 99, 99])}
    types = {"a": {}, "b": {}, "c": {"gpus": "2-3", "priority": rng.choice([0, 5])}}
    return {"nodes": rules, "job_types": types, "queue": queue, "users": rng.choice([[], [{"max_gpus": 20}]])}


def random_job(rng, job_id, now, preempts):
    gpus = rng.choice([0, 1, 1, 2, 4])
    share = rng.choice(
        [{}, {"sessions": rng.randint(1, 3), "gpu_memory": rng.randint(1, 9) << 30}, {"gpu_fraction": 0.3}]
    )
    request = Request.of(
        cores=rng.choice([1, 2, 3, 8]),
        gpus=gpus,
        type=rng.choice("abbbc"),
        **rng.choice([{}] * 6 + [{"nodes": rng.randint(2, 6)}, {"tasks": rng.randint(2, 9)}, {"exclusive": True}]),
        **rng.choice([{}, {}, {"resources": {"disk": rng.randint(1, 4)}}]),
        **(share if gpus else {}),
    )
    return Job(
        job_id,
        request,
        priority=rng.choice([8, 16, 16, 16, 24]),
        duration=rng.choice([None, *[10, 30, 30, 100, rng.uniform(1, 200)] * 4]),
        affinity=rng.choice([None] * 9 + ["x", "y"]),
        affinity_required=True,
        submitted=now,
        user=rng.randrange(3),
        preemptible_after=rng.choice([None, 0, 20]) if preempts else None,
    )


def reservations(engine):
    return [(each.job.id, each.time, each.nodes) for each in engine.reservations()]


@seeds(16, quick=4)
def test_an_engine_with_empty_caches_decides_the_same(seed, monkeypatch):
    rng = random.Random(seed)
    now = 0
    if seed % 2:  # so that a small cluster takes the code paths that are meant for a large one
        for module in (attempt, reservation):
            monkeypatch.setattr(module, "FEW_NODES", 1)
        monkeypatch.setattr(domains, "_MAX_NARROW_NODES", 1)
        monkeypatch.setattr(blocked_classes, "_MAX_NODES_TO_CHECK", 4)
    engine = Engine(Snapshot(nodes_of(NODE, NODES), parse_policy(random_policy(rng)), endless=seed % 3 == 0))
    preempts = rng.random() < 0.5
    decided = 0
    for step in range(100):
        now += rng.choice([0, 1, 5, 10])
        for number in range(rng.randint(0, 4) if len(engine.waiting) < 40 else 0):
            engine.apply(Submit(random_job(rng, f"{step}.{number}", now, preempts)), now)
        for job in list(engine.running.values()):
            if (job.end or now + 1) <= now or rng.random() < (0.5 if job.preempted_for else 0.02):
                engine.apply(Finish(job.id), now)
            elif job.end and rng.random() < 0.005:
                engine.apply(SetEnd(job.id, job.end + 50), now)
        if engine.waiting and rng.random() < 0.1:
            engine.apply(Cancel(next(engine.in_order()).id), now)
        fresh = Engine(engine.snapshot())
        decisions = engine.apply(Schedule(), now)
        assert decisions == fresh.apply(Schedule(), now), step
        decided += len(decisions)
        if step % 10 == 0:
            assert reservations(engine) == reservations(Engine(engine.snapshot())), step
    assert decided > 40


def counting(monkeypatch, owner, name):
    """Return a list that grows by one with each call of a method."""
    calls = []
    original = getattr(owner, name)

    def counted(*arguments):
        calls.append(None)
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_ends_behind_a_wide_job_update_its_reservation_cheaply(monkeypatch):
    engine = Engine(Snapshot(nodes_of(NODE, 200)))
    rng = random.Random(1)
    for number in range(400):
        engine.apply(Submit(Job(str(number), Request.of(gpus=2), duration=rng.uniform(10, 100))), 0)
    engine.apply(Submit(Job("wide", Request.of(nodes=200, gpus=4), duration=10)), 0)
    engine.apply(Submit(Job("long", Request.of(gpus=1), duration=1000)), 0)
    engine.apply(Schedule(), 0)
    changes = counting(monkeypatch, NodeState, "changed")
    for job_id in rng.sample(list(engine.running), 50):
        engine.apply(Finish(job_id), 1)
        assert engine.apply(Schedule(), 1) == []
    assert engine.reservations()[0].time == max(job.end for job in engine.running.values())
    assert len(changes) < 400


def test_a_deep_queue_of_unlike_jobs_is_not_tried_again_after_each_end(monkeypatch):
    rng = random.Random(1)
    tries = counting(monkeypatch, Pool, "choose")
    shapes = ({"cores": rng.randint(1, 8), "gpu_memory": f"{rng.randint(500, 9000)}M"} for _ in range(400))
    jobs = parse_jobs([{**shape, "gpus": 1, "sessions": 1, "duration": rng.randint(1, 999)} for shape in shapes])
    assert place(jobs, NODE, parse_policy({"nodes": [{"gpus": [{"max_sessions": 4}]}]}), nodes=2).ok
    assert len(tries) < 5 * len(jobs)
