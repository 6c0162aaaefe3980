"""Random policies and requests, held against a plain model of what is allowed."""

import random

from placement_support import ReferenceModel, random_cluster, random_request
from support import seeds

from rverify import parse_policy
from rverify.placement.allocate.pool import Pool
from rverify.placement.allocate.reasons import node_classes, why_never, why_not_now
from rverify.placement.model.job import Job
from rverify.placement.model.node_table import NodeTable
from rverify.placement.report.explain import Explainer
from rverify.placement.report.forecast import finish_due
from rverify.placement.schedule.commands import Schedule, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot


@seeds(150, quick=10)
def test_allocate_and_free(seed):
    rng = random.Random(seed)
    nodes, policy = random_cluster(rng)
    pool = Pool(NodeTable(nodes), parse_policy(policy))
    reference = ReferenceModel(nodes, policy)
    running = []
    for _ in range(60):
        if running and rng.random() < 0.3:
            pool.free(running.pop(rng.randrange(len(running))))
        request = random_request(rng)
        held = [grant for grants in running for grant in grants]
        reason = why_not_now(pool, request)
        grants = pool.allocate(request)
        assert (grants is not None) == (reason is None) == reference.could_place(request, held)
        assert (why_never(pool, request) is None) == reference.could_place(request, [])
        assert sum(row.count for row in node_classes(pool, request)) == len(nodes)
        if grants:
            assert sum(grant.slots for grant in grants) == request.min_count
            assert sum(grant.need.slots for grant in grants) == request.tasks
            running.append(grants)
            reference.check(held + grants)
        else:
            assert any(char.isdigit() for char in reason.message.partition(";")[2])
    for grants in running:
        pool.free(grants)
    assert all(pool.state(each.rank) in pool.empty_states.values() for each in nodes)


def random_queue(seed, durations):
    rng = random.Random(seed)
    nodes, policy = random_cluster(rng)
    engine = Engine(Snapshot(nodes, parse_policy(policy), endless=True))
    for number in range(40):
        engine.apply(Submit(Job(str(number), random_request(rng), duration=rng.choice(durations))), 0)
    return engine, ReferenceModel(nodes, policy)


@seeds(100, quick=15)
def test_no_job_is_left_pending_that_could_be_placed(seed):
    engine, reference = random_queue(seed, [None])
    engine.apply(Schedule(), 0)
    held = [grant for job in engine.running.values() for grant in job.grants]
    assert not any(reference.could_place(job.request, held) for job in engine.waiting.values())


@seeds(150, quick=15)
def test_backfill_never_delays_the_first_blocked_job(seed):
    engine, reference = random_queue(seed, [5, 10, 30, 100])
    now = 0
    promised = {}
    while engine.waiting:
        for job, _ in engine.apply(Schedule(), now):
            assert now <= promised.get(job.id, now)
        reference.check([grant for job in engine.running.values() for grant in job.grants])
        if engine.waiting:
            first = engine.reservations()[0]
            assert first.job is next(engine.in_order())
            promised.setdefault(first.job.id, first.time)
            # A job that fits may wait only if it would still run when a reservation is due.
            for job in engine.waiting.values():
                if Explainer(engine, now).reason(job).code == "reserved":
                    assert now + job.duration > min(each.time for each in engine.reservations())
            now = engine.next_to_end().end
            finish_due(engine, now)
