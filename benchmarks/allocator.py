"""The allocator and the queue, in process."""

from __future__ import annotations

import itertools
import random
import subprocess
from collections.abc import Callable, Iterator

from benchmarks.measure import (
    NODE,
    PEERS,
    Row,
    at_least,
    at_most,
    duration,
    in_turns,
    memory,
    peak_megabytes,
    print_goals,
)
from rverify import FluxInstance, Policy, load_topology
from rverify.placement.pool import Pool, nodes_of
from rverify.placement.queue import Job
from rverify.placement.request import Request
from rverify.placement.scheduler import Scheduler

_REPEATS = 200
_JOB = Request.of(cores=8, gpus=1)
_SHAPES = [Request.of(cores=cores, gpus=gpus) for cores in (1, 3, 8, 11) for gpus in (0, 1, 2)]


def run() -> None:
    print_goals(_rows())


def fragmented(nodes: int) -> Callable[[], None]:
    """A cluster that is nearly full of jobs of twelve shapes. In each cycle a random job ends and another starts."""
    pool, rng = Pool.of(load_topology(NODE), nodes), random.Random(1)
    running = list(filter(None, (pool.allocate(rng.choice(_SHAPES)) for _ in range(14 * nodes))))

    def end_one() -> None:
        at = rng.randrange(len(running))
        running[at], running[-1] = running[-1], running[at]
        pool.free(running.pop())

    def work() -> None:
        for _ in range(_REPEATS):
            while not (grants := pool.allocate(rng.choice(_SHAPES))):
                continue
            running.append(grants)
            end_one()

    for _ in range(len(running) // 10):
        end_one()
    return work


def _cycles(pool: Pool) -> Callable[[], None]:
    def work() -> None:
        for _ in range(_REPEATS):
            grants = pool.allocate(_JOB)
            assert grants
            pool.free(grants)

    return work


def _passes(pending: int) -> Callable[[], None]:
    """Each pass follows the end of a job, and starts what then fits. New jobs keep the queue at its length."""
    scheduler, rng = Scheduler(nodes_of(load_topology(NODE), 100), Policy()), random.Random(1)
    ids = map(str, itertools.count())

    def refill() -> None:
        while len(scheduler.waiting) < pending:
            scheduler.submit(Job(next(ids), rng.choice(_SHAPES), duration=rng.choice([60, 600, 3600])), 0)

    def work() -> None:
        for _ in range(_REPEATS):
            first = next(scheduler.ending())
            scheduler.finish(first.id, first.end or 0)
            scheduler.schedule(first.end or 0)
            refill()

    for _ in range(3):
        refill()
        scheduler.schedule(0)
    return work


def _rows() -> Iterator[Row]:
    work = {f"empty{n}": _cycles(Pool.of(load_topology(NODE), n)) for n in (100, 1000, 10_000)}
    work.update({f"fragmented{n}": fragmented(n) for n in (100, 10_000)})
    work.update({f"pass{n}": _passes(n) for n in (1000, 100_000)})
    each = {name: seconds / _REPEATS for name, seconds in in_turns(work, 41).items()}
    for state in ("empty", "fragmented"):
        yield at_most(
            f"Allocate and free, {state}: 10,000 nodes against 100", each[f"{state}10000"], each[f"{state}100"], 2
        )
    for nodes, goal in ((1000, 50), (10_000, 500)):
        what, ours = f"Allocate and free at {nodes:,} nodes: times faster than TreePool", each[f"empty{nodes}"]
        if missing := FluxInstance.missing():
            yield (what, duration(ours), f"not run: {missing}", "", "")
            continue
        peer = float(subprocess.check_output(["flux", "python", PEERS / "treepool.py", NODE, str(nodes)]))
        yield at_least(what, duration(ours), duration(peer), peer / ours, goal)
    megabytes = peak_megabytes("from benchmarks.allocator import fragmented; fragmented(10_000)()")
    yield memory("10,000 fragmented nodes", megabytes, 200)
    yield at_most("One scheduling pass: 100,000 jobs pending against 1,000", each["pass100000"], each["pass1000"], 2)
