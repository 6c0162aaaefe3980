"""Memory that a GPU shares with the host, or with other MIG compute instances, is booked once."""

import random
from dataclasses import replace

import pytest
from placement_support import GIB, random_cluster, random_request
from support import node, seeds

from rverify import Card, IdSet, Machine, parse_policy, parse_topology, synthesize
from rverify.placement.allocate.node.fit import best_fit
from rverify.placement.allocate.node.states import GpuRestrictions
from rverify.placement.allocate.pool import Pool
from rverify.placement.allocate.reasons import why_never, why_not_now
from rverify.placement.model.job import Job
from rverify.placement.model.node import GpuCondition, Inherited, Node, Offer
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.request import Request
from rverify.placement.schedule.commands import Schedule, SetConditions, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.scheduling import GpuShare
from rverify.topology.model import Topology

SHARED = {"nodes": [{"gpus": [{"max_sessions": 8}]}]}


def sharing_host_memory(topology, ids):
    gpus = tuple(replace(gpu, shares_host_memory=gpu.id in ids) for gpu in topology.gpus)
    return replace(topology, gpus=gpus)


def unified(count=1):
    """Return a node with 120G, all of which each of its GPUs can allocate."""
    topology = node("two-cpu")
    gpus = tuple(replace(gpu, memory=120 * GIB, shares_host_memory=True) for gpu in topology.gpus[:count])
    return replace(topology, gpus=gpus, memory=120 * GIB)


def divided(*profiles):
    return parse_topology(synthesize(Machine(1, 8, cards=[Card(0, mig=profiles)])))


def wanting(gpu_memory=0, memory=0, gpus=1, **more):
    on_gpus = {"gpus": gpus, "sessions": 1, "gpu_memory": gpu_memory * GIB} if gpu_memory else {}
    return Request.of(cores=0, memory=memory * GIB, **on_gpus, **more)


def test_gpu_memory_and_host_memory_come_from_one_total():
    pool = Pool.of(unified(), policy=parse_policy(SHARED))
    on_gpu = pool.allocate(wanting(gpu_memory=50))
    assert pool.allocate(wanting(memory=50))
    assert "GPU 0 has 20G of 120G free (shared with the host)" in why_not_now(pool, wanting(gpu_memory=21)).message
    assert "has 20G of 120G memory free (shared with its GPUs)" in why_not_now(pool, wanting(memory=21)).message
    assert "the job needs 21G of that" in why_not_now(pool, wanting(gpu_memory=11, memory=10)).message
    assert pool.choose(wanting(gpu_memory=10, memory=10))
    pool.free(on_gpu)
    assert pool.allocate(wanting(memory=70))


@pytest.mark.parametrize("count", [{"gpus": 4}, {"tasks": 4}])
def test_all_of_a_jobs_gpus_and_tasks_count(count):
    pool = Pool.of(unified(4), policy=parse_policy(SHARED))
    assert pool.choose(wanting(gpu_memory=30, **count))
    assert why_never(pool, wanting(gpu_memory=31, **count))


def test_a_card_beside_it_keeps_its_own_memory():
    topology = sharing_host_memory(unified(2), ids=[0])
    pool = Pool.of(topology, policy=parse_policy(SHARED))
    (grant,) = pool.allocate(wanting(gpu_memory=100, memory=100))
    assert grant.gpus == (1,)
    assert pool.allocate(wanting(memory=20))


@pytest.mark.parametrize(("on_offer", "free"), [(120, 90), (100, 90), (80, 80)])
def test_outsiders_fill_first_what_the_policy_does_not_offer(on_offer, free):
    pool = Pool.of(unified(), policy=parse_policy({"nodes": [{"resources": {"memory": f"{on_offer}G"}}]}))
    pool.set_restrictions(0, GpuRestrictions(foreign_memory=(30 * GIB,)))
    assert pool.choose(wanting(memory=free))
    assert not pool.choose(wanting(memory=free + 1))


def test_an_allocation_can_give_out_all_that_it_booked():
    inherited = Inherited((GpuShare(0, 4, 8, 50 * GIB),), (("memory", 10 * GIB),))
    pool = Pool(NodeTable([Node(0, "n0", unified(), Offer(gpus=IdSet([0]), inherited=inherited))]))
    assert pool.allocate(wanting(gpu_memory=50, memory=10))
    assert not pool.allocate(wanting(memory=1))


def test_backfill_keeps_host_memory_for_a_job_that_wants_it_as_gpu_memory():
    engine = Engine(Snapshot([Node(0, "n0", unified())], parse_policy(SHARED), endless=True))
    requests = {
        "running": wanting(memory=60),
        "reserved": wanting(gpu_memory=100),
        "too large": wanting(memory=21),
        "beside": wanting(memory=20),
    }
    for name, request in requests.items():
        engine.apply(Submit(Job(name, request, duration=10 if name == "running" else 100)), 0)
    engine.apply(Schedule(), 0)
    assert set(engine.running) == {"running", "beside"}


def test_compute_instances_share_the_memory_of_their_gpu_instance():
    pool = Pool.of(divided("1c.3g.20gb", "2c.3g.20gb", "1c.3g.20gb", "1c.3g.20gb"))
    assert [pool.allocate(wanting(gpu_memory=15))[0].gpus for _ in range(2)] == [(0,), (2,)]
    assert "GPU 1 has 5G of 20G free (shared among GPUs 0-1)" in why_not_now(pool, wanting(gpu_memory=6)).message
    assert pool.allocate(wanting(gpu_memory=5))


def test_an_outsider_on_one_compute_instance_takes_the_others_too():
    engine = Engine(Snapshot([Node(0, "n0", divided("1c.2g.10gb", "1c.2g.10gb", "1g.5gb"))], parse_policy({})))
    engine.apply(SetConditions(0, {0: GpuCondition(foreign_memory=8 * GIB)}), 0)
    for name in ("first", "second"):
        engine.apply(Submit(Job(name, Request.of(gpus=1))), 0)
    engine.apply(Schedule(), 0)
    assert [job.grants[0].gpus for job in engine.running.values()] == [(2,)]


def test_a_topology_of_version_3_gains_the_marks():
    gb10 = parse_topology(synthesize(Machine(1, 2, cards=[Card(0, model="NVIDIA GB10", bare=True)])))
    assert (gb10.gpus[0].shares_host_memory, gb10.gpus[0].memory) == (True, gb10.memory)
    for topology in (gb10, divided("1c.2g.10gb", "1c.2g.10gb")):
        stored = {**topology.to_dict(), "version": 3}
        for gpu in stored["gpus"]:
            if gpu.pop("shares_host_memory"):
                gpu["memory"] = None
            del gpu["gpu_instance"]
        assert Topology.from_dict(stored) == topology


@seeds(12, quick=1)
def test_the_index_agrees_with_the_constraints_and_no_node_is_overbooked(seed):
    rng = random.Random(seed)
    nodes, policy = random_cluster(rng, 40)
    for rank, each in enumerate(nodes):
        topology = sharing_host_memory(each.topology, rng.choice([[], [0], range(4), range(4)]))
        nodes[rank] = each._replace(topology=replace(topology, memory=rng.choice([20, 40]) * GIB))
    pool = Pool(NodeTable(nodes), parse_policy(policy))
    running = []
    for _ in range(150):
        if running and rng.random() < 0.3:
            pool.free(running.pop(rng.randrange(len(running))))
        if rng.random() < 0.1:
            pool.set_restrictions(rng.randrange(40), GpuRestrictions(foreign_memory=(7 * GIB, 0, 0, 0)))
        request = random_request(rng)
        if request.need.gpus:
            request = request._replace(need=request.need._replace(gpu_memory=rng.choice([4, 7, 10]) * GIB))
        fitting = IdSet(rank for rank, state in pool.index.states.items() if best_fit(state, request.need))
        assert pool.index.search(request.need, pool.all_nodes).nodes == fitting.mask
        running.append(pool.allocate(request) or [])

        booked = [0] * len(nodes)
        for grant in (grant for grants in running for grant in grants):
            topology = nodes[grant.rank].topology
            booked[grant.rank] += grant.need.memory
            booked[grant.rank] += sum(each.memory for each in grant.shares if topology.gpu(each.id).shares_host_memory)
        assert all(amount <= each.topology.memory for amount, each in zip(booked, nodes))
