"""The shell plugin divides a job's GPUs among its tasks as the allocator laid them out. Needs Lua, but no Flux."""

import random
import shutil
import subprocess
from collections import Counter
from itertools import combinations

import pytest
from support import EVERY_XML, limits

from rverify import IdSet, load_topology, parse_policy
from rverify.base.lua import to_lua
from rverify.placement.model.job import Job
from rverify.placement.model.node import nodes_of
from rverify.placement.model.request import Request
from rverify.placement.schedule.commands import Cancel, Finish, Schedule, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.plugins.fluxcore.broker.shell_plugin import lua_function, node_table
from rverify.plugins.fluxcore.broker_info import BrokerInfo

SEEDS = 4
DISTRIBUTE = """
for _, job in ipairs(jobs) do
    local gpus = {}
    for _, gpu in ipairs(node.gpus) do
        local share = { slots = job.slots[gpu.id] }
        if share.slots then table.insert(gpus, { id = gpu.id, core_sets = gpu.core_sets, share = share }) end
    end
    local cores = require "rverify.task_cores" (node, job.cores, job.tasks, "per-task")
    for task, own in ipairs(require "rverify.distribute" (gpus, cores, job.each)) do
        for at, gpu in ipairs(own) do own[at] = gpu.id end
        io.write(table.concat(cores[task], ","), "/", table.concat(own, ","), " ")
    end
    print()
end
"""


def random_grants(topology, seed):
    draw = random.Random(seed)
    policy = parse_policy(limits(*(draw.choice((2, 4, 9)) for _ in topology.gpus), mode=draw.choice(("load", "pack"))))
    engine = Engine(Snapshot(nodes_of(topology, 1), policy))
    for number in range(60):
        share = draw.choice(({}, {"sessions": 1}, {"gpu_fraction": 0.25}))
        request = Request.of(
            nodes=1, tasks=draw.randint(2, 6), cores=draw.randint(1, 4), gpus=draw.randint(1, 2), **share
        )
        engine.apply(Submit(Job(str(number), request)), 0)
        engine.apply(Schedule(), 0)
        if str(number) in engine.waiting:
            engine.apply(Cancel(str(number)), 0)
        if str(number) in engine.running:
            yield engine.running[str(number)].grants[0]
        if engine.running and draw.random() < 0.6:
            engine.apply(Finish(draw.choice(list(engine.running))), 0)


def distributed(topology, grants):
    """For each grant, each task's cores and GPUs."""
    jobs = [
        {
            "cores": str(grant.cores),
            "tasks": grant.need.slots,
            "each": grant.need.gpus // grant.need.slots,
            "slots": {share.id: share.slots for share in grant.shares},
        }
        for grant in grants
    ]
    parts = ("util", "task_cores", "distribute")
    program = [f'package.preload["rverify.{part}"] = {lua_function(f"parts/{part}.lua")}' for part in parts]
    program += [f"local node, jobs = {to_lua(node_table(topology, BrokerInfo()))}, {to_lua(jobs)}", DISTRIBUTE]
    lines = subprocess.run(["lua", "-"], input="\n".join(program), text=True, capture_output=True, check=True).stdout
    return [[tuple(map(IdSet.coerce, task.split("/"))) for task in line.split()] for line in lines.splitlines()]


def can_all_be_near(topology, task_cores, seats, each):
    """By trying every way."""
    if not task_cores:
        return True
    near = [gpu for gpu, left in seats.items() if left and topology.gpu(gpu).cores & task_cores[0]]
    return any(
        can_all_be_near(topology, task_cores[1:], seats - Counter(own), each) for own in combinations(near, each)
    )


@pytest.mark.skipif(not shutil.which("lua"), reason="there is no lua on PATH")
@pytest.mark.parametrize("path", EVERY_XML, ids=lambda path: path.stem)
def test_no_gpu_gets_more_tasks_than_were_booked_and_none_is_needlessly_far(path):
    topology = load_topology(path)
    if not topology.gpus or len(topology.cores) < 2:
        pytest.skip("it cannot hold two tasks with GPUs")
    grants = [grant for seed in range(SEEDS) for grant in random_grants(topology, seed)]
    assert grants
    for grant, tasks in zip(grants, distributed(topology, grants)):
        booked, each = Counter({share.id: share.slots for share in grant.shares}), grant.need.gpus // len(tasks)
        assert [len(gpus) for _, gpus in tasks] == [each] * grant.need.slots, (grant, tasks)
        assert Counter(gpu for _, gpus in tasks for gpu in gpus) == booked, (grant, tasks)
        if not all(topology.gpu(gpu).cores & cores for cores, gpus in tasks for gpu in gpus):
            assert not can_all_be_near(topology, [cores for cores, _ in tasks], booked, each), (grant, tasks)
