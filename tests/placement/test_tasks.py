"""Each task's GPUs lie next to its own cores, wherever that can be done."""

import random
from collections import Counter
from itertools import combinations, permutations

import pytest
from support import seeds

from rverify import Card, Machine, parse_policy, parse_topology, synthesize
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.request import Grant, Need, Request
from rverify.rspec.scheduling import GpuShare


def machine(cores, *packages):
    return parse_topology(synthesize(Machine(max(packages) + 1, cores, cards=[Card(at) for at in packages])))


def dealt(cores, tasks):
    cores = sorted(cores)
    each = len(cores) // tasks
    return [set(cores[task * each : (task + 1) * each]) for task in range(tasks)]


def is_local(topology, cores, seats, tasks, wholly=False):
    """Whether the GPUs can be handed out so that each is beside its task."""
    shares = dealt(cores, tasks)
    each = len(seats) // tasks
    near = {gpu.id: set(gpu.cores) for gpu in topology.gpus}

    def suits(share, own):
        covered = not wholly or share <= set().union(*map(near.get, own))
        return covered and len(set(own)) == each and all(share & near[gpu] for gpu in own)

    return any(
        all(suits(share, order[at * each : (at + 1) * each]) for at, share in enumerate(shares))
        for order in set(permutations(seats))
    )


@seeds(300, quick=30)
def test_tasks_are_local_whenever_any_choice_makes_them_so(seed):
    rng = random.Random(seed)
    topology = rng.choice([machine(5, 0, 0, 1, 1), machine(3, 0, 1, 2, 3), machine(4, 0, 0, 0, 1, 2, 2)])
    busy_cores = {core.id for core in topology.cores if rng.random() < 0.2}
    busy_gpus = {gpu.id for gpu in topology.gpus if rng.random() < 0.15}
    pool = Pool.of(topology)
    pool.take([Grant(0, "", Need(), sum(1 << core for core in busy_cores), tuple(map(GpuShare, busy_gpus)))])
    tasks, gpus = rng.choice([(2, 1), (2, 1), (3, 1), (4, 1), (2, 2)])
    cores = rng.randint(1, 10 // tasks)
    free_cores = set(topology.core_ids) - busy_cores
    free_gpus = set(topology.gpu_ids) - busy_gpus
    grants = pool.allocate(Request.of(tasks=tasks, cores=cores, gpus=gpus))
    assert bool(grants) == (len(free_cores) >= tasks * cores and len(free_gpus) >= tasks * gpus)
    for grant in grants or ():
        assert (len(free_cores & {*grant.cores}), len(grant.cores)) == (tasks * cores,) * 2
        assert (len(free_gpus & {*grant.gpus}), len(grant.gpus)) == (tasks * gpus,) * 2
        for wholly in (False, True) if gpus == 1 else (False,):
            assert is_local(topology, grant.cores, grant.gpus, tasks, wholly) or not any(
                is_local(topology, some_cores, some_gpus, tasks, wholly)
                for some_cores in combinations(free_cores, tasks * cores)
                for some_gpus in combinations(free_gpus, tasks * gpus)
            )


def test_one_rank_for_each_socket():
    (grant,) = Pool.of(machine(22, 0, 0, 1, 1)).allocate(Request.of(tasks=2, cores=22, gpus=1))
    assert grant.gpus == (0, 2)


def test_the_tightest_set_decides_among_local_choices():
    (grant,) = Pool.of(machine(22, 0, 0, 1, 1)).allocate(Request.of(tasks=2, cores=11, gpus=1))
    assert (grant.gpus, str(grant.cores)) == ((0, 1), "0-21")


def test_a_task_keeps_its_gpus_on_one_socket():
    (grant,) = Pool.of(machine(8, 0, 0, 0, 1, 1, 1)).allocate(Request.of(tasks=2, cores=4, gpus=2))
    assert sorted(Counter(gpu // 3 for gpu in grant.gpus).values()) == [2, 2]


@pytest.mark.parametrize(("mode", "sessions"), [("load", [2, 2, 1, 1]), ("pack", [3, 3])])
def test_tasks_that_ask_for_sessions_share_gpus_as_the_mode_says(mode, sessions):
    topology = machine(6, 0, 0, 1, 1)
    policy = parse_policy({"mode": mode, "nodes": [{"gpus": [{"max_sessions": 3}]}]})
    (grant,) = Pool.of(topology, 1, policy).allocate(Request.of(tasks=6, gpus=1, sessions=1))
    assert sorted(grant.to_dict()["sessions"], reverse=True) == sessions
    seats = [share.id for share in grant.shares for _ in range(share.sessions)]
    assert is_local(topology, grant.cores, seats, 6, wholly=True)


def test_tasks_are_spread_evenly_on_the_nodes_that_a_job_names():
    grants = Pool.of(machine(4, 0, 0, 1, 1), 4).allocate(Request.of(nodes=3, tasks=7, cores=2, gpus=1))
    assert [(len(grant.gpus), len(grant.cores)) for grant in grants] == [(3, 6), (2, 4), (2, 4)]
