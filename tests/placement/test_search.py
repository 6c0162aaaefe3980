"""A search by columns finds what a look at every node finds."""

import random

import pytest
from placement_support import GIB, random_cluster, random_request
from support import seeds

from rverify import parse_policy
from rverify.placement.allocate.index import node_index as index
from rverify.placement.allocate.node.constraints import Obstacle, admit
from rverify.placement.allocate.node.fit import best_fit
from rverify.placement.allocate.node.slots import max_slots
from rverify.placement.allocate.node.states import GpuRestrictions
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.node_table import NodeTable


def churn(seed, steps):
    """A pool of many unlike nodes, and the request that comes next."""
    rng = random.Random(seed)
    nodes, policy = random_cluster(rng, 40)
    pool = Pool(NodeTable(nodes), parse_policy(policy))
    running = []
    request = random_request(rng)
    for _ in range(steps):
        if rng.random() < 0.5:  # otherwise, a burst
            request = random_request(rng)
            request = request._replace(need=request.need._replace(exclusive=rng.random() < 0.08))
        if running and rng.random() < 0.3:
            pool.free(running.pop(rng.randrange(len(running))))
        if rng.random() < 0.1:
            foreign = tuple(rng.choice([0, 7 * GIB]) for _ in range(4))
            outside = GpuRestrictions(
                rng.randrange(4), rng.randrange(16), foreign, rng.randrange(16), rng.randrange(16)
            )
            exclusive = rng.randrange(16)
            outside = outside._replace(exclusive_process=exclusive, locked_by_outsiders=exclusive & rng.randrange(4))
            pool.set_restrictions(rng.randrange(40), outside)
        yield pool, request
        if grants := pool.allocate(request):
            running.append(grants)


@seeds(12, quick=2)
def test_the_same_nodes_fit_in_the_same_order(seed, monkeypatch):
    monkeypatch.setattr(index, "MAX_LOCALITY_MISSES", 1000)
    for step, (pool, request) in enumerate(churn(seed, 150)):
        need = request.need
        states = pool.index.states
        scored = sorted((fit.score, rank) for rank, state in states.items() if (fit := best_fit(state, need)))
        found = pool.index.best_first(need, pool.all_nodes)
        assert next(found, [None])[0] == (scored[0][1] if scored else None)
        if step % 3 == 0:
            assert [rank for rank, _ in found] == [rank for _, rank in scored[1:]]


@seeds(12, quick=1)
def test_slots_are_counted_as_the_constraints_admit_them(seed, monkeypatch):
    monkeypatch.setattr(index, "_FEW_TO_COUNT", [0, 12, 64][seed % 3])  # by the columns, both ways, and by states
    for step, (pool, request) in enumerate(churn(seed, 150)):
        if step % 3:
            continue
        need = request.need
        states = pool.index.states
        rooms = pool.index.nodes_by_capacity(need, 5, pool.all_nodes)
        for rank, state in states.items():
            admitted = [times for times in range(1, 6) if not isinstance(admit(state, need.times(times)), Obstacle)]
            assert max_slots(state, need, 5) == len(admitted)
            assert sum(room for room, nodes in rooms.items() if nodes >> rank & 1) == len(admitted)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(4))
def test_the_choice_does_not_depend_on_what_was_asked_before(seed, monkeypatch):
    monkeypatch.setattr(index, "MAX_LOCALITY_MISSES", 3)
    for pool, request in churn(seed, 150):
        remembered = next(pool.index.best_first(request.need, pool.all_nodes), None)
        fresh = index.NodeIndex(pool.catalogue)
        for rank, state in pool.index.states.items():
            fresh.move(rank, state)
        assert next(fresh.best_first(request.need, pool.all_nodes), None) == remembered
