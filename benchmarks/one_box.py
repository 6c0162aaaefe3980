"""Time `run --each`, against itself on a shorter list and against GNU parallel."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import FIXTURES, RVERIFY, Row, at_most, memory, print_goals
from benchmarks.startup import installed_python

_SHORT = 1000
_LONG = 10_000
_ROUNDS = 7
_SESSIONS = {1: ("--gpus", "0"), 55: ("--max-sessions", "18,15,22")}

# Runs a command and prints its `Cost`. It adopts orphans, so that it also waits for a detached list and counts it.
_MEASURE = """
import ctypes, os, resource, subprocess, sys, time
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
try:
    while True:
        assert os.wait()[1] == 0
except ChildProcessError:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


class Cost(NamedTuple):
    """The seconds that a list took, and the peak size of its largest process. `cpu` includes the jobs' own."""

    wall: float
    cpu: float
    megabytes: float


class _Lists:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._python = installed_python(folder / "venv")
        for lines in (_SHORT, _LONG):
            (folder / str(lines)).write_text("true\n" * lines)

    def each(self, lines: int, sessions: int, *, detach: bool = False) -> Callable[[], list[str]]:
        """Return a function that gives the `rverify run --each` command for a list, in a new state directory."""

        def words() -> list[str]:
            place = ("--topology", FIXTURES / "unequal.xml", "--state-dir", tempfile.mkdtemp(dir=self._folder))
            options = (*place, *_SESSIONS[sessions], *(["--detach"] if detach else []))
            return list(map(str, (self._python, RVERIFY, "run", *options, "--each", self._folder / str(lines))))

        return words

    def parallel(self, lines: int, slots: int) -> Callable[[], list[str]]:
        """Return a function that gives GNU parallel's command for the same list."""
        return lambda: ["parallel", "--will-cite", "--ungroup", f"--jobs={slots}", "::::", f"{self._folder}/{lines}"]


def run() -> None:
    """Print how the cost of a list grows with its length."""
    with tempfile.TemporaryDirectory() as folder:
        print_goals(_growth(_Lists(Path(folder))))


def run_against_parallel() -> None:
    """Print the cost of one line, against GNU parallel."""
    if not shutil.which("parallel"):
        print("skipped: GNU parallel is not installed")
        return
    with tempfile.TemporaryDirectory() as folder:
        print_goals(_against_parallel(_Lists(Path(folder))))


def _growth(lists: _Lists) -> Iterator[Row]:
    for detach, kind in ((False, "lines"), (True, "detached lines")):
        work = {"long": lists.each(_LONG, 55, detach=detach), "short": lists.each(_SHORT, 55, detach=detach)}
        costs = _in_turns(work, 2)
        yield memory(f"{_LONG:,} {kind}", costs["long"].megabytes, 100)
        yield at_most(f"CPU time: {_LONG:,} {kind} against {_SHORT:,}", costs["long"].cpu, costs["short"].cpu, 12)


def _against_parallel(lists: _Lists) -> Iterator[Row]:
    for sessions in _SESSIONS:
        work = {
            "job": lists.each(_SHORT, sessions),
            "detached job": lists.each(_SHORT, sessions, detach=True),
            "peer": lists.parallel(_SHORT, sessions),
        }
        costs = _in_turns(work, _ROUNDS)
        peer = costs.pop("peer")
        for kind, ours in costs.items():
            title = f"time of a {kind}, {sessions} at a time, against GNU parallel"
            yield at_most(f"Wall {title}", ours.wall / _SHORT, peer.wall / _SHORT, 1)
            yield at_most(f"CPU {title}", ours.cpu / _SHORT, peer.cpu / _SHORT, 1)


def _in_turns(work: Mapping[str, Callable[[], list[str]]], rounds: int) -> dict[str, Cost]:
    costs: dict[str, list[Cost]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, words in work.items():
            costs[name].append(_cost_of(words()))
    return {name: Cost(*map(statistics.median, zip(*found))) for name, found in costs.items()}


def _cost_of(words: list[str]) -> Cost:
    env = {**os.environ, "PARALLEL_SHELL": "/bin/sh"}  # the shell that `--each` uses
    command = [sys.executable, "-c", _MEASURE, *words]
    done = subprocess.run(command, env=env, check=True, stdin=subprocess.DEVNULL, capture_output=True)
    return Cost(*map(float, done.stdout.split()))
