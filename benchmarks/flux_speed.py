"""The plugins in a real Flux, against Flux's other schedulers and against Flux without them."""

from __future__ import annotations

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.measure import FIXTURES, NODE, PEERS, Row, at_least, at_most, duration, in_turns, print_goals
from rverify import FluxInstance

_NODES, _JOBS = 1000, 1500
_OURS, _NO_OP = "sched-rverify", "a scheduler that decides nothing"
_SIMPLE = [f"--conf=modules.alternatives.{service}=sched-simple" for service in ("sched", "feasibility")]
_OPTIONS = {
    _OURS: [],
    "Fluxion": [],
    "TreePool": [*_SIMPLE, "--conf=fake-resources.amend-r=flux.resource.TreePool:amend"],
    _NO_OP: _SIMPLE,
}
_GOALS = {"Fluxion": 1.1, "TreePool": 3, _NO_OP: 0.85}
# Runs differ by a fifth either way, so the two that are close get the most.
_RUNS = {_OURS: 9, _NO_OP: 9, "Fluxion": 3, "TreePool": 1}
_START_QUEUE = """
import flux, time
handle = flux.Flux()
print(time.time())
handle.rpc("job-manager.queue-start", {"start": True, "all": True}).get()
"""
_LAUNCH_TIMES = f"""
import flux.job, itertools
journal = flux.job.JournalConsumer(flux.Flux(), full=True).start()
launches = (event.timestamp for event in iter(journal.poll, None) if event.name == "start")
print(*itertools.islice(launches, {_JOBS}))
"""


class Burst(NamedTuple):
    """Seconds from the start of the queue."""

    last_allocation: float
    first_launch: float
    last_launch: float


def run() -> None:
    if missing := FluxInstance.missing():
        print(f"not run: {missing}")
    else:
        print_goals([*_throughput(), *_latency()])


def burst(scheduler: str) -> Burst | None:
    """Jobs are queued while the queue is stopped. None if the scheduler is not installed."""
    with FluxInstance(NODE, nodes=_NODES, plugins=scheduler == _OURS, options=_OPTIONS[scheduler]) as flux:
        if scheduler == "Fluxion" and "fluxion" not in flux.out("flux", "module", "list"):
            return None
        flux.run("flux", "queue", "stop", "--all")
        mock = "--setattr=system.exec.test.run_duration=3600s"
        flux.run("flux", "submit", f"--cc=1-{_JOBS}", "--flags=novalidate", "--env=-*", "-c8", "-g1", mock, "true")
        if scheduler == _NO_OP:
            flux.run("flux", "module", "remove", "sched-simple")
            flux.run("flux", "module", "load", PEERS / "sched-noop.py")
        time.sleep(2)
        began = float(flux.out("flux", "python", "-c", _START_QUEUE))
        while json.loads(flux.out("flux", "job", "stats"))["job_states"]["run"] < _JOBS:
            time.sleep(1)
        last = max(map(float, flux.out("flux", "jobs", "-c0", "-no", "{t_run}").split()))
        if scheduler == "TreePool":
            assert "TreePool" in flux.out("flux", "job", "info", flux.out("flux", "job", "last"), "R")
        launches = [float(word) - began for word in flux.out("flux", "python", "-c", _LAUNCH_TIMES).split()]
        return Burst(last - began, min(launches), max(launches))


def _throughput() -> Iterator[Row]:
    turns = [name for turn in range(max(_RUNS.values())) for name, runs in _RUNS.items() if turn < runs]
    measured: dict[str, list[Burst]] = {}
    for name in turns:
        if times := burst(name):
            measured.setdefault(name, []).append(times)
    medians = {name: Burst(*map(statistics.median, zip(*runs))) for name, runs in measured.items()}
    rates = {name: _JOBS / times.last_allocation for name, times in medians.items()}
    for peer, goal in _GOALS.items():
        what, ours = f"Jobs a second at {_NODES:,} nodes, against {peer}", rates[_OURS]
        if peer in rates:
            yield at_least(what, f"{ours:.0f}", f"{rates[peer]:.0f}", ours / rates[peer], goal)
        else:
            yield (what, f"{ours:.0f}", "not installed", "", "")
    for which in ("first", "last"):
        ours, no_op = (getattr(medians[name], f"{which}_launch") for name in (_OURS, _NO_OP))
        what = f"Time to the {which} launch, against {_NO_OP}"
        yield (what, duration(ours), duration(no_op), f"{ours / no_op:.2f}", "none")


def _latency() -> Iterator[Row]:
    """Stock is flux-core alone, with sched-simple at both levels."""
    with contextlib.ExitStack() as running:
        ours = running.enter_context(FluxInstance(FIXTURES / "two-cpu.xml"))
        stock = running.enter_context(FluxInstance(FIXTURES / "two-cpu.xml", plugins=False, options=_SIMPLE))
        for verb, options, rounds, goal in (("run", [], 61, 1.1), ("alloc", _SIMPLE, 21, 1.25)):
            job = ("flux", verb, "-n1", "-g1")
            work = {
                "ours": lambda job=job: ours.run(*job, "true"),
                "stock": lambda job=job, options=options: stock.run(*job, *options, "true"),
            }
            seconds = in_turns(work, rounds)
            yield at_most(f"`flux {verb}`, against stock", seconds["ours"], seconds["stock"], goal)
