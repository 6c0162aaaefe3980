"""sched-rverify under load: whether a report holds up submissions, and whether its memory levels off.

The peer is an earlier release, whose `rverify` command RVERIFY_RELEASED names.
"""

from __future__ import annotations

import contextlib
import os
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.flux_speed import NODES, inside
from benchmarks.measure import NODE, RVERIFY, Row, at_most, duration, print_goals, print_table
from rverify import FluxInstance

_RELEASED = os.environ.get("RVERIFY_RELEASED")
_REPORTS = ("status", "why JOB", "status --prometheus")
_ROUNDS = 3
_JOBS, _JOBS_BETWEEN_READINGS, _JOBS_AT_ONCE = 50_000, 5000, 1000
_SHARED_GPUS = {"nodes": [{"gpus": [{"max_sessions": 4}]}]}


def run_reports() -> None:
    if missing := FluxInstance.missing():
        print(f"not run: {missing}")
    else:
        print_goals(_waits())


def run_memory() -> None:
    if missing := FluxInstance.missing():
        print(f"not run: {missing}")
    else:
        print_table(("Jobs that have ended", "Resident memory of the module"), memory_readings(RVERIFY, _JOBS))


def memory_readings(command: str | Path, jobs: int) -> Iterator[Row]:
    with _instance(command, nodes=100, policy=_SHARED_GPUS) as flux:
        for ended in range(0, jobs + 1, _JOBS_AT_ONCE):
            if ended:
                inside(flux, "mixed_jobs", _JOBS_AT_ONCE, ended)
                flux.run("flux", "job", "purge", "--force", "--num-limit=0")
            if ended % _JOBS_BETWEEN_READINGS == 0:
                yield (f"{ended:,}", f"{_module_megabytes(flux):.0f} MB")


def _waits() -> Iterator[Row]:
    with contextlib.ExitStack() as running:
        commands = [str(RVERIFY), *filter(None, [_RELEASED])]
        instances = {command: running.enter_context(_instance(command, NODES)) for command in commands}
        wide = {command: inside(flux, "fill", NODES) for command, flux in instances.items()}
        for flux in instances.values():
            inside(flux, "longest_wait", "true")  # Flux starts its validator for the first job
        for report in _REPORTS:
            waits: dict[str, list[float]] = {command: [] for command in commands}
            for command in commands * _ROUNDS:
                words = report.replace("JOB", wide[command]).split()
                waits[command].append(inside(instances[command], "longest_wait", command, *words))
            ours, *released = map(statistics.median, waits.values())
            what = f"Longest wait for a submission during `{report}`, against the release"
            yield at_most(what, ours, *released, 0.05) if released else (what, duration(ours), "not given", "", "")


def _instance(command: str | Path, nodes: int, policy: Mapping[str, Any] | None = None) -> FluxInstance:
    """With the plugins of that `rverify`."""
    launcher = ["sh", "-c", 'eval "$("$0" flux env)"; exec "$@"', str(command)]
    return FluxInstance(NODE, nodes=nodes, policy=policy, plugins=False, launcher=launcher)


def _module_megabytes(flux: FluxInstance) -> float:
    broker = flux.out("flux", "getattr", "broker.pid")
    children = (
        pid for task in Path("/proc", broker, "task").iterdir() for pid in (task / "children").read_text().split()
    )
    (module,) = (pid for pid in children if b"sched-rverify" in Path("/proc", pid, "cmdline").read_bytes())
    return int(Path("/proc", module, "status").read_text().partition("VmRSS:")[2].split()[0]) / 1024
