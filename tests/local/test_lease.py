"""`rverify.lease`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import RVERIFY, wait_until, write, xml

import rverify
from rverify.local.ledger import job_changes

POOL = """
import fcntl, multiprocessing, os, sys, time, rverify
from concurrent.futures import ThreadPoolExecutor

def work(n):
    with rverify.lease(state_dir=sys.argv[1]) as held, open(f"{sys.argv[1]}.{held.gpus[0]}", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
        fcntl.flock(lock, fcntl.LOCK_UN)
        return held.id

if __name__ == "__main__":
    with ThreadPoolExecutor(6) as threads:
        ids = threads.map(work, range(40))
        with multiprocessing.get_context(sys.argv[2]).Pool(3, maxtasksperchild=4) as pool:  # forks among the threads
            ids = [*pool.map(work, range(20), 1), *ids]
    print(len(set(ids)))
"""


@pytest.fixture
def lease(box):
    box.init("--gpus", "0,1")
    return partial(rverify.lease, state_dir=box.state)


def open_descriptors():
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]


@pytest.mark.stress
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_threads_and_workers_pass_no_limit(box, lease, method):
    words = [sys.executable, write(box.folder / "pool.py", POOL), box.state, method]
    assert subprocess.check_output(words, text=True, timeout=200) == "60\n"
    assert (box.ask("status")["jobs"], [row["jobs"] for row in box.ask("usage")["rows"]]) == ([], [60])


def test_a_fork_neither_ends_a_lease_nor_keeps_it(box, lease):
    with lease(gpu_count=2):
        sleeper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100], daemon=True)
        sleeper.start()
    assert not box.is_full()
    sleeper.kill()
    script = f"""import os, subprocess, rverify
with rverify.lease(state_dir="{box.state}", gpu_count=2):
    if not os.fork():
        raise SystemExit
    os.wait()
    print(subprocess.call(["{RVERIFY}", "run", "--state-dir", "{box.state}", "--no-wait", "--", "true"]))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "75\n"


def test_a_child_between_fork_and_exec_does_not_bring_an_ended_lease_back(box, lease):
    with lease(gpu_count=2):
        # Like any child until its exec, this one has every descriptor, and no handler of Python's has run in it.
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=open_descriptors())
    with child, lease(gpu_count=2, no_wait=True):
        assert [job["id"] for job in box.ask("status")["jobs"]] == ["2"]
    assert box.ask("status")["jobs"] == []
    assert [row["jobs"] for row in box.ask("usage")["rows"]] == [2]


def test_a_lease_is_counted_once_if_another_caller_misses_its_socket(box, lease, monkeypatch):
    """The kernel's list of sockets can lack one, if others come and go while it is read."""
    sync = job_changes.sync

    def sync_after_another_caller(*args, **options):
        box.ask("status")
        return sync(*args, **options)

    monkeypatch.setattr("rverify.local.liveness.check.list_sockets", list)
    with lease():
        monkeypatch.setattr(job_changes, "sync", sync_after_another_caller)
    assert [row["jobs"] for row in box.ask("usage")["rows"]] == [1]


def test_an_error_ends_the_lease_and_leaves_nothing_open(box, lease):
    with lease():
        pass
    descriptors, cpus = len(os.listdir("/proc/self/fd")), os.sched_getaffinity(0)
    with pytest.raises(KeyError), lease(gpu_count=2, cores=1):
        raise KeyError(os.sched_getaffinity(0))
    with lease(gpu_count=2, no_wait=True), pytest.raises(rverify.NotPlacedError) as refusal, lease(no_wait=True):
        pass
    assert (refusal.value.status, refusal.value.reason.code) == (75, "session-limit")
    assert (len(os.listdir("/proc/self/fd")), os.sched_getaffinity(0)) == (descriptors, cpus)
    assert box.ask("why", 2)["state"] == "failed"


@pytest.mark.parametrize(
    "options",
    [
        {"gpu_memory": "much"},
        {"gpu_memory": 8000},
        {"memory": "64"},
        {"gpu_count": "2"},
        {"gpu_count": -1},
        {"sessions": 0},
        {"mode": "pak"},
        {"gpus": [9]},
    ],
    ids=str,
)
def test_bad_options(lease, options):
    with pytest.raises(rverify.InputError), lease(**options):
        pass


def test_it_takes_every_option_of_run():
    import inspect

    from rverify.cli.commands.run import run_command

    flags = {param.opts[-1].lstrip("-").replace("-", "_") for param in run_command.params}
    of_a_command = {"detach", "each", "command", "retries", "requeue", "rerun_of"}  # a block cannot be started again
    assert flags - of_a_command - {"uri"} == set(inspect.signature(rverify.lease).parameters)


def test_a_worker_that_exports_a_lease_is_not_narrowed_by_it_later(lease, monkeypatch):
    for gpu in (0, 1, 0):
        with lease(gpus=gpu) as held:
            for name, value in held.env.items():
                monkeypatch.setenv(name, value)
            inner = subprocess.check_output([RVERIFY, "run", "--", "printenv", "CUDA_VISIBLE_DEVICES"], timeout=30)
            assert (held.gpus, int(inner)) == ((gpu,), gpu)


def test_a_lease_can_be_cancelled(box, lease):
    script = f"import rverify, time\nwith rverify.lease(state_dir='{box.state}', gpu_count=2, name='h'): time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", script]) as holder, ThreadPoolExecutor() as threads:
        wait_until(lambda: box.job("h"))
        waiter = threads.submit(lease(name="w").__enter__)
        box.do("cancel", wait_until(lambda: box.job("w"))["id"])
        assert waiter.exception(30).status == 143
        box.do("cancel", 1)
    assert (holder.returncode, box.ask("why", 1)["state"]) == (-signal.SIGTERM, "cancelled")


def test_a_lease_can_start_a_ledger(tmp_path):
    with rverify.lease(
        state_dir=tmp_path / "s",
        topology=xml("unequal"),
        max_sessions=[18, 15, 22],
        gpu_fraction="50%",
        gpu_model="24GB",
    ) as held:
        assert (held.gpus, held.env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"], held.env["PATH"]) == (
            (2,),
            "50",
            os.environ["PATH"],
        )
