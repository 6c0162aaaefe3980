"""The rows of `make test-gpu` that test how a job's use of its GPU is seen, and enforced.

In each the job is hold.py, which takes more memory than it has booked and then runs no kernel.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from commands import RVERIFY, FailedError, SkippedError, run_for_json, run_in_background

from rverify.base.text import plural
from rverify.base.units import format_size
from rverify.placement.model.conditions import is_busy
from rverify.topology.drivers.query import query_drivers
from rverify.topology.drivers.readings import read_gpus

HELD_BYTES = 256 << 20
IDLE_SECONDS = 2  # the policy's `enforce.idle`

_SECONDS_TO_BE_TOLD = 30
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first namespace this fixed number
_ENDED_BY_SIGTERM = 143


@contextlib.contextmanager
def holding_memory(gpu, launch):
    """Run hold.py as a job during the block, and yield its `Background`."""
    words = [*launch.prefix, sys.executable, Path(__file__).with_name("hold.py"), gpu.vendor, HELD_BYTES]
    with run_in_background(words, launch.env) as holder:
        yield holder


def status(machine, gpu, launch):
    """Require that `status` measures a job's memory, and traces its process to it."""
    with holding_memory(gpu, launch) as holder:
        pid = holder.printed["pid"]
        why_untraceable = _why_untraceable(gpu, _use_of(machine, gpu), pid)
        deadline = time.monotonic() + launch.status_lag
        row = _status_of(gpu, launch)
        while _traced_bytes(row) < HELD_BYTES and not why_untraceable and time.monotonic() < deadline:
            time.sleep(1)
            row = _status_of(gpu, launch)
    if len(row["jobs"]) != 1:
        raise FailedError(f"it shows {plural(len(row['jobs']), 'job')} on the GPU, where one runs")
    if pid in row["foreign_pids"]:
        raise FailedError("it takes the job's process for an outsider")
    traced = _traced_bytes(row)
    if traced >= HELD_BYTES:
        return f"{format_size(traced)} traced to the job's process"
    if why_untraceable:
        measured = (row["measured"] or {}).get("memory")
        raise SkippedError(f"{why_untraceable}; {format_size(measured) if measured else 'nothing'} is measured")
    raise FailedError(f"the job holds {format_size(HELD_BYTES)}, and {format_size(traced)} is traced to it")


def stray_use(machine, gpu, launch):
    """Require that a job that uses a GPU without holding it is named in `status`, and is told."""
    with holding_memory(gpu, launch) as holder:
        _skip_if_untraceable(machine, gpu, holder)
        used = sum(entry["used"] for entry in _status_of(gpu, launch)["stray_use"])
        if used < HELD_BYTES:
            raise FailedError(f"the job takes {format_size(HELD_BYTES)}, and `status` has {format_size(used)}")
        _require_message(holder, "gpu-stray-use", launch)
    return f"the job is named with {format_size(used)}, and is told"


def over_memory(machine, gpu, launch):
    """Require that a job that stays over its booking is warned, told why, and ended, and that its peak is on record."""
    with holding_memory(gpu, launch) as holder:
        _skip_if_untraceable(machine, gpu, holder)
        _require_message(holder, "gpu-overuse", launch)
        _require_message(holder, "(enforce.gpu_memory)", launch)
        _require_end(holder)
    deadline = time.monotonic() + launch.status_lag
    while (peak := _peak_on_record(launch)) < HELD_BYTES and time.monotonic() < deadline:
        time.sleep(1)
    if peak < HELD_BYTES:
        raise FailedError(f"the job held {format_size(HELD_BYTES)}, and `usage` has a peak of {format_size(peak)}")
    return f"the job is warned and ended; its peak is {format_size(peak)}"


def idle(machine, gpu, launch):
    """Require that an idle job is warned, and is then told why and preempted for a job that waits."""
    with holding_memory(gpu, launch) as holder:
        time.sleep(IDLE_SECONDS)  # the driver's figure covers the last second, in which the job filled its memory
        use = _use_of(machine, gpu)
        busy = is_busy(use.utilization, use.video_utilization) if use else None
        if busy is None:
            raise SkippedError("the driver does not tell whether the GPU is busy")
        if busy:
            raise SkippedError("another program keeps the GPU busy")
        _require_message(holder, "gpu-idle", launch)
        run_for_json([*launch.waiting_prefix, "echo", "{}"], launch.env)
        _require_message(holder, "(enforce.idle)", launch)
        _require_end(holder)
    return "the job is warned, and gives way to one that waits"


def _require_message(holder, text, launch):
    if not holder.wait_for_message(text, _SECONDS_TO_BE_TOLD + launch.status_lag):
        raise FailedError(f"the job's output has no `{text}`")


def _require_end(holder):
    exit_status = holder.wait_for_end()
    if exit_status is None:
        raise FailedError("the job is told that it is ended, and runs on")
    if exit_status != _ENDED_BY_SIGTERM:
        raise FailedError(f"the job ended with the exit status {exit_status}, and not by SIGTERM")


def _peak_on_record(launch):
    usage = run_for_json([RVERIFY, "usage", "--by", "job", "--json", *launch.status_options], launch.env)
    return max((row["peak_gpu_memory"] or 0 for row in usage["rows"]), default=0)


def _status_of(gpu, launch):
    report = run_for_json([RVERIFY, "status", "--json", *launch.status_options], launch.env)
    return next(row for row in report["gpus"] if row["id"] == gpu.id)


def _traced_bytes(row):
    return sum(entry["used"] for entry in row["overuse"] if entry["job"] in row["jobs"])


def _use_of(machine, gpu):
    """Return what the driver measures on a GPU now, or None if it measures nothing."""
    device = read_gpus(machine.node, query_drivers()).get(gpu.id)
    return device.use if device else None


def _skip_if_untraceable(machine, gpu, holder):
    if why := _why_untraceable(gpu, _use_of(machine, gpu), holder.printed["pid"]):
        raise SkippedError(why)


def _why_untraceable(gpu, use, pid):
    """Return why the driver's report `use` lets nobody trace memory to this process, or None if it should."""
    if gpu.vendor == "intel":
        return "Intel's driver lists no processes"
    if not gpu.memory or use is None:
        return "the driver measures no memory"
    memory_by_pid = dict(use.processes)
    if memory_by_pid.get(pid, 0) is None:
        return "the driver gives no figure for a process"
    if memory_by_pid and pid not in memory_by_pid and os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE:
        return "the driver gives the host's pids, and this is a container"
    return None
