"""Jobs keep off a card that something unbooked has filled, and nobody is locked out by their own memory."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from driver_support import G
from support import RVERIFY, reported, rverify, wait_until, write

MASK = ("--", "printenv", "CUDA_VISIBLE_DEVICES")
INIT = 1  # a process that belongs to no job


def filled_by(pid, used=15 * G):
    return {"used": used, "processes": [(pid, used)]}


@contextmanager
def talking(*words):
    with subprocess.Popen(list(map(str, words)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_a_waiter_starts_when_the_outsider_leaves(hardware):
    hardware.nvidia(1, gpu0=filled_by(INIT))
    assert "gpu-foreign-use" in rverify("run", "--no-wait", *MASK, status=75).stderr
    rverify("run", "--no-wait", "--gpu-memory", "512M", *MASK)
    with talking(RVERIFY, "run", *MASK) as waiter:
        wait_until(lambda: [job["reason"]["code"] for job in reported("status")["jobs"]] == ["gpu-foreign-use"])
        hardware.nvidia(1, gpu0=filled_by(INIT, 400 << 20))  # as a desktop does
        assert waiter.communicate(timeout=30)[0] == "0\n"


def test_a_list_keeps_off_a_card_that_is_filled_while_it_runs(hardware, tmp_path):
    hardware.nvidia(2)
    gate = tmp_path / "go"
    lines = f"echo; until [ -e {gate} ]; do sleep 0.1; done\n" * 2 + "printenv CUDA_VISIBLE_DEVICES\n" * 4
    with talking(RVERIFY, "run", "--each", write(tmp_path / "list", lines)) as sweep:
        assert [sweep.stdout.readline() for _ in "12"] == ["\n", "\n"]
        hardware.nvidia(2, gpu0=filled_by(INIT))
        wait_until(lambda: reported("status")["time"] > (tmp_path / "nvml").stat().st_mtime + 1)  # a reading's life
        gate.touch()
        assert sweep.stdout.read().split() == ["1"] * 4


def test_memory_beyond_a_booking_is_not_offered_even_if_a_daemon_took_it(hardware):
    hardware.nvidia(1)
    rverify("init", "--max-sessions", 4)
    script = f"(env -i setsid sh -c 'echo $$; exec tail --pid={os.getpid()} -f /dev/null >/dev/null' &); exec cat"
    with talking(RVERIFY, "run", "--gpu-memory", "2G", "--", "sh", "-c", script) as job:
        daemon = int(job.stdout.readline())
        hardware.nvidia(1, gpu0=filled_by(daemon, 14 * G))
        said = rverify("run", "--no-wait", "--gpu-memory", "10G", *MASK, status=75).stderr
        os.kill(daemon, signal.SIGKILL)
    assert "a job holds more than it booked" in said


def test_a_reading_is_not_used_again_once_a_process_in_it_has_ended(hardware, tmp_path, monkeypatch):
    from rverify.local.machine import health

    monkeypatch.setattr(health, "_FRESH_SECONDS", 1000)
    readings = health.Health(tmp_path)
    hardware.nvidia(1)
    program = "import sys; sys.stdin.read()"
    monkeypatch.setattr(health.query, "query_drivers", lambda _errors: [answer_with(pid)])
    with talking(sys.executable, "-c", program) as job:
        pid = job.pid
        first = readings.refresh()
        readings.expire_untraced_use()
        assert readings.refresh() is first
    assert readings.refresh() is not first
    unseen = readings.refresh()  # as from a container, /proc does not show the process
    readings.expire_untraced_use()
    assert readings.refresh() is not unseen


def answer_with(pid):
    from rverify.topology.drivers.report import Device, DriverReport, GpuUsage

    return DriverReport(
        "nvidia", listed=(Device("0001:01:00.0", use=GpuUsage(memory=15 * G, processes=((pid, 15 * G),))),)
    )


def test_a_jobs_own_memory_does_not_lock_out_the_runs_within_it(hardware, tmp_path):
    hardware.nvidia(1)
    inner = f"{RVERIFY} run --no-wait {' '.join(MASK)}"
    script = f"echo $$; read go; {inner}; RVERIFY_STATE_DIR={tmp_path}/other {inner}"
    with talking(RVERIFY, "run", "--", "sh", "-c", script) as job:
        hardware.nvidia(1, gpu0=filled_by(int(job.stdout.readline())))
        assert job.communicate("\n", timeout=60)[0] == "0\n0\n"


def test_within_a_job_memory_beyond_a_booking_counts_too(hardware):
    hardware.nvidia(1)
    run = f"{RVERIFY} run --max-sessions 4 --no-wait --gpu-memory"
    script = f"{run} 2G -- sh -c 'echo $$; exec sleep 100' & read go; {run} 10G -- true; echo $?; kill $!"
    with talking(RVERIFY, "run", "--exclusive", "--", "sh", "-c", script) as job:
        hardware.nvidia(1, gpu0=filled_by(int(job.stdout.readline()), 14 * G))
        assert job.communicate("\n", timeout=60)[0] == "75\n"


POOL = """
import multiprocessing, os, sys, rverify

def work(_):
    with rverify.lease(no_wait=True) as held:
        return held.gpus

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(os.getpid(), *(child.pid for child in multiprocessing.active_children()), flush=True)
    sys.stdin.readline()
    print(work(0), pool.apply(work, [0]))
"""


def test_a_programs_cuda_contexts_lock_out_others_but_not_its_own_leases(hardware):
    hardware.nvidia(1)
    with talking(sys.executable, "-c", POOL) as program:
        contexts = [(int(pid), 5 * G) for pid in program.stdout.readline().split()]
        hardware.nvidia(1, gpu0={"used": 15 * G, "processes": contexts})
        rverify("run", "--no-wait", *MASK, status=75)
        assert program.communicate("\n", timeout=60)[0] == "(0,) (0,)\n"


@pytest.mark.stress
def test_a_lease_passes_a_waiter_that_its_context_keeps_off(hardware):
    hardware.nvidia(1)
    script = "import sys, rverify\nsys.stdin.readline()\nwith rverify.lease() as held: print(held.gpus)"
    with talking(sys.executable, "-c", script) as program:
        hardware.nvidia(1, gpu0=filled_by(program.pid))
        rverify("init")
        with talking(RVERIFY, "run", *MASK) as waiter:
            wait_until(lambda: reported("status")["jobs"])
            assert program.communicate("\n", timeout=60)[0] == "(0,)\n"
            assert reported("status")["jobs"][0]["reason"]["code"] == "gpu-foreign-use"
            hardware.nvidia(1)
            assert waiter.communicate(timeout=30)[0] == "0\n"
