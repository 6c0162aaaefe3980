"""Measure the CPU time that the `run`s of many jobs spend on watching them, against that of one job's `run`.

The driver is the tests' stand-in for NVML. It lists a process for each job, and the policy turns on all that watching
can enforce. The time is that of each `run` and of the processes that it starts to ask the drivers.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.measure import ROOT, RVERIFY, at_most, command, print_goals

_CARDS = 8
_MANY_JOBS = 50
_SECONDS_TO_SETTLE = 25  # a young job is read more often
_SECONDS_MEASURED = 60
_TURNS = 3
_MEGABYTE = 1 << 20
_POLICY = {"enforce": {"gpu_memory": True, "idle": "2h"}, "nodes": [{"gpus": [{"max_sessions": 8}]}]}


def run() -> None:
    """Print the CPU time of a minute's watch on 50 jobs, against that on one."""
    if not shutil.which("cc"):
        print("Skipped: there is no C compiler to build the stand-in for NVML.")
        return
    sys.path.insert(0, str(ROOT / "tests"))
    one = []
    many = []
    for _ in range(_TURNS):
        one.append(_cpu_seconds_of_watching(1))
        many.append(_cpu_seconds_of_watching(_MANY_JOBS))
    title = f"CPU time of watching {_MANY_JOBS} jobs for a minute, against one"
    print_goals([at_most(title, median(many), median(one), 3)])


def _cpu_seconds_of_watching(count: int) -> float:
    from driver_support import Hardware, NvidiaCard, build_nvml

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hardware = Hardware(folder, build_nvml(folder))
        hardware.nvidia(_CARDS)
        env = {**os.environ, **hardware.env}
        (folder / "policy.json").write_text(json.dumps(_POLICY))
        command(RVERIFY, "init", folder / "policy.json", env=env)()

        def running_jobs() -> list[dict]:
            status = json.loads(subprocess.check_output([RVERIFY, "status", "--json"], env=env))
            return [job for job in status["jobs"] if job["state"] == "running"]

        runs = []
        try:
            for _ in range(count):
                words = [RVERIFY, "run", "--gpu-memory", "1G", "--", "sh", "-c", "echo; exec cat"]
                runs.append(subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                runs[-1].stdout.readline()
            jobs = running_jobs()
            cards = []
            for card in range(_CARDS):
                processes = [(job["pid"], 512 * _MEGABYTE) for job in jobs if job["nodes"][0]["gpus"] == [card]]
                cards.append(NvidiaCard(card, used=len(processes) * 512 * _MEGABYTE, busy=50, processes=processes))
            hardware.nvml_says(*cards)

            time.sleep(_SECONDS_TO_SETTLE)
            before = sum(_cpu_seconds_of(each.pid) for each in runs)
            time.sleep(_SECONDS_MEASURED)
            seconds = sum(_cpu_seconds_of(each.pid) for each in runs) - before

            records = json.loads((folder / "state/use.json").read_text())["jobs"].values()
            watched = [use for use in records if use["held"][0]["peak"] and time.time() - use["read_at"] < 15]
            assert len(watched) == count, "not every job was being watched"
        finally:
            for each in runs:
                each.communicate()  # `cat` ends with its input
    return seconds


def _cpu_seconds_of(pid: int) -> float:
    """Return the CPU time of a process, and of the children that it has waited for."""
    own_nanoseconds = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])  # finer than the ticks of `stat`
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children_ticks = int(fields[13]) + int(fields[14])
    return own_nanoseconds / 1e9 + children_ticks / os.sysconf("SC_CLK_TCK")
