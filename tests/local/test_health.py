"""`run` and `status`, over a stand-in driver."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from driver_support import GPU_IS_LOST, G, Instance, NvidiaCard, uuid
from support import RVERIFY, reported, rverify, wait_until, write, xml

from rverify import Card, Machine, synthesize

MASK = ("--", "printenv", "CUDA_VISIBLE_DEVICES")
LOST = {"error": GPU_IS_LOST}


def mask(*flags, **options):
    return rverify("run", "--no-wait", *flags, *MASK, **options).stdout.strip()


def gpus(key):
    return [gpu[key] for gpu in reported("status")["gpus"]]


@contextmanager
def started(*words):
    with subprocess.Popen([RVERIFY, "run", *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.terminate()


def holding(*flags):
    """A job that prints its process id, and ends with its standard input."""
    return started(*flags, "--", "sh", "-c", "echo $$; exec cat")


def test_a_lost_gpu_is_left_alone_until_it_is_back(hardware):
    hardware.nvidia(2)
    assert mask() == "0"
    hardware.nvidia(2, gpu0=LOST)
    assert mask() == uuid(1)
    assert gpus("reason")[0].startswith("gpu-lost: GPU 0 (Stand-in A, 0001:01:00.0) is lost")
    hardware.nvidia(2)
    assert mask() == "0"
    assert rverify("events").stdout.count("gpu-lost") == 1


def test_a_gpu_that_was_lost_from_the_start_returns_with_its_facts(hardware):
    hardware.nvidia(2, gpu0=LOST)
    assert mask() == uuid(1)
    hardware.nvidia(2)
    assert (mask("--gpu-memory", "1G"), gpus("uuid")) == ("0", [uuid(0), uuid(1)])


def test_the_first_run_without_a_card_names_it(hardware):
    hardware.nvidia(3)
    assert mask() == "0"
    hardware.without_the_first_of(3)
    assert [f"({uuid(0)}), which was GPU 0, is gone" in rverify("run", *MASK).stderr for _ in "12"] == [True, False]


def test_a_card_that_is_out_from_the_start_is_one_event(hardware):
    hardware.nvidia(2, gpu0={"ecc": 1})
    assert mask() == "1"
    assert rverify("events").stdout.count("gpu-out") == 1


def test_an_operators_drain_never_returns(hardware):
    hardware.nvidia(2, gpu0={"ecc": 1})
    assert mask() == "1"
    rverify("drain", "--gpus", 0)
    hardware.nvidia(2)
    assert mask() == "1"


def test_a_failing_driver_leaves_each_gpu_as_it_was_last_found(hardware):
    hardware.nvidia(2, gpu0={"ecc": 1})
    assert mask() == "1"
    hardware.nvml_says("hang")
    done = rverify("run", *MASK, env={"RVERIFY_DRIVER_TIMEOUT": "1"}, timeout=30)
    assert (done.stdout, done.stderr.count("did not answer")) == ("1\n", 1)


def test_while_the_driver_hangs_beside_a_lost_card_masks_still_name_uuids(hardware):
    hardware.nvidia(2)
    assert mask() == "0"
    hardware.nvidia(2, gpu0=LOST)
    assert mask() == uuid(1)
    hardware.nvml_says("crash")
    assert mask() == uuid(1)


def test_a_failing_driver_does_not_bring_back_a_finding_that_was_cleared(hardware):
    hardware.nvidia(2, gpu0={"ecc": 1})
    assert mask() == "1"
    hardware.nvidia(2)
    assert mask() == "0"
    hardware.nvml_says("crash")
    assert mask() == "0"


def test_a_waiter_does_not_follow_a_job_onto_the_gpu_that_failed_under_it(hardware):
    hardware.nvidia(1)
    with holding() as first:
        first.stdout.readline()
        with started(*MASK) as second:
            wait_until(lambda: len(reported("status")["jobs"]) == 2)
            hardware.nvidia(1, gpu0={"ecc": 1})
            first.stdin.close()
            first.wait()
            assert [job["state"] for job in reported("status")["jobs"]] == ["pending"]
            hardware.nvidia(1)
            assert second.communicate(timeout=30)[0] == "0\n"  # with nobody else to ask the driver


def test_new_partitions_are_taken_up_once_no_job_runs(hardware):
    hardware.nvidia(3)
    instance = Instance(1, "7g.40gb")
    with holding() as job:
        job.stdout.readline()
        hardware.nvidia(3, gpu1={"mig": (instance,)})
        assert mask() == uuid(2)
        job.stdin.close()
        job.wait()
    assert mask("--pin", 1) == instance.uuid(1)


def test_a_given_file_is_watched_only_if_it_is_this_machines(hardware, tmp_path):
    hardware.nvidia(4)
    dump = write(tmp_path / "dump.xml", rverify("dump").stdout)
    hardware.nvidia(4, gpu0={"ecc": 1})
    assert [mask("--topology", path) for path in (dump, xml("two-socket"))] == ["1", "0"]


def test_a_dump_replays_a_lost_gpu(hardware, tmp_path):
    hardware.nvidia(2, gpu0=LOST)
    dump = write(tmp_path / "dump.xml", rverify("dump").stdout)
    assert mask("--topology", dump, env={"LD_LIBRARY_PATH": ""}) == uuid(1)


def test_under_a_device_cgroup_only_what_opens_is_offered(hardware):
    hardware.hwloc_sees(3)
    hardware.nvml_says(NvidiaCard(2, "Unlike"))
    assert mask() == "0"
    hardware.nvidia(3)
    assert mask("--pin", 2) == "2"


def test_outsiders_memory_is_not_offered_and_an_idle_card_is_preferred(hardware):
    hardware.nvidia(2, gpu0={"used": 12 * G, "busy": 90, "processes": [(os.getpid(), 12 * G)]})
    assert [mask(), mask("--exclusive"), mask("--gpu-memory", "3G", "--pin", 0)] == ["1", "1", "0"]
    assert mask("--gpu-memory", "6G", "--max-sessions", 4) == "1"
    assert gpus("measured") == [{"memory": 12 * G, "utilization": 90}, {"memory": 0, "utilization": 0}]
    assert gpus("foreign_pids") == [[os.getpid()], []]


def test_a_job_that_uses_more_than_it_booked_is_reported(hardware):
    hardware.nvidia(1)
    with holding("--gpu-memory", "2G") as job:
        hardware.nvidia(1, gpu0={"used": 6 * G, "busy": 40, "processes": [(int(job.stdout.readline()), 5 * G), (1, G)]})
        assert (gpus("overuse"), gpus("foreign_memory")) == ([[{"job": "1", "booked": 2 * G, "used": 5 * G}]], [G])
        text = rverify("status").stdout
        assert all(words in text for words in ("6G, 40%", "job 1 uses 5G", "no job accounts for 1G"))
        metrics = rverify("status", "--prometheus").stdout
        for name, value in (("memory_measured_bytes", 6 * G), ("utilization_ratio", 0.4), ("overuse_bytes", 3 * G)):
            (line,) = (line for line in metrics.splitlines() if line.startswith(f"rverify_gpu_{name}"))
            assert float(line.split()[-1]) == value
        assert "6G, 40%" in rverify("status", "--svg").stdout


@pytest.mark.parametrize(("leases", "overuse"), [(1, [{"job": "1", "booked": 4 * G, "used": 5 * G}]), (2, [])])
def test_what_a_lease_uses_is_its_own(hardware, leases, overuse):
    hardware.nvidia(1)
    blocks = ", ".join(["rverify.lease(gpu_memory='4G', max_sessions=4)"] * leases)
    program = f"import rverify, sys\nwith {blocks}: print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        hardware.nvidia(1, gpu0={"used": 5 * G, "processes": [(holder.pid, 5 * G)]})
        assert (gpus("foreign_memory"), gpus("overuse")) == ([0], [overuse])
        findings = reported("doctor", "--hardware-only")["findings"]
        assert [finding["code"] for finding in findings] == ["gpu-overuse"] * len(overuse)


def test_a_job_of_another_state_directory_is_no_outsider(hardware, tmp_path):
    hardware.nvidia(1)
    other = ("--max-sessions", "2", "--state-dir", tmp_path / "other")
    with holding("--max-sessions", "2", "--gpu-memory", "2G") as ours, holding(*other) as theirs:
        pids = [int(job.stdout.readline()) for job in (ours, theirs)]
        hardware.nvidia(1, gpu0={"used": 6 * G, "processes": zip(pids, (G, 5 * G))})
        assert (gpus("overuse"), gpus("foreign_pids")) == ([[]], [[]])


def test_a_list_of_commands_and_a_detached_job_keep_off_an_unsound_gpu(hardware, tmp_path):
    hardware.nvidia(2, gpu0={"ecc": 1})
    lines = write(tmp_path / "lines", f"printenv CUDA_VISIBLE_DEVICES >> {tmp_path}/masks\n" * 2)
    rverify("run", "--each", lines)
    rverify("wait", rverify("run", "--detach", "--", "sh", lines).stdout.strip())
    assert (tmp_path / "masks").read_text().split() == ["1"] * 4


def test_a_run_within_a_job_keeps_off_a_gpu_that_has_failed_since(hardware):
    hardware.nvidia(2)
    with started("-g", "2", "--", "sh", "-c", f"echo; read go; {RVERIFY} run {' '.join(MASK)}") as job:
        job.stdout.readline()
        hardware.nvidia(2, gpu0={"ecc": 1})
        assert job.communicate("\n", timeout=60)[0] == "1\n"


def test_tasks_never_share_out_mig_instances_in_one_mask(hardware):
    instances = (Instance(1, "3g.20gb"), Instance(2, "3g.20gb"))
    hardware.nvidia(3, gpu0={"mig": instances})
    assert [mask("--tasks", 2), mask("-g", 2)] == [f"{uuid(1)},{uuid(2)}"] * 2
    assert mask("--gpu-model", "3g.20gb") == instances[0].uuid(0)
    assert "MIG instance" in rverify("run", "--tasks", 3, *MASK, status=1).stderr


@pytest.mark.parametrize("inherited", ["", "GPU-ffffffff", "7"])
def test_a_mask_that_leaves_nothing_is_named(hardware, inherited):
    hardware.nvidia(2)
    refusal = rverify("run", *MASK, env={"CUDA_VISIBLE_DEVICES": inherited}, status=1).stderr
    assert f"CUDA_VISIBLE_DEVICES={inherited} leaves this process no GPUs" in refusal


def test_a_port_that_goes_down_is_no_longer_exported(hardware):
    hardware.nvidia(1)
    hardware.hwloc_sees(1, nic="mlx5_0")
    for state, is_exported in (("4: ACTIVE", True), ("1: DOWN", False)):
        hardware.write("sys/class/infiniband/mlx5_0/ports/1/state", state)
        done = rverify("run", "--max-hca-per-gpu", "closest", "--", "env")
        assert ("UCX_NET_DEVICES" in done.stdout, "nic-down" in done.stderr) == (is_exported, not is_exported)


def test_the_next_nearest_port_stands_in_for_one_that_goes_down(hardware):
    hardware.nvidia(2)
    cards = [Card(n, "nvidia", bare=True, nic=f"mlx5_{n}") for n in range(2)]
    write(hardware.folder / "hwloc.xml", synthesize(Machine(2, 1, cards=cards, shared_memory=True)))
    for state, port in (("4: ACTIVE", "mlx5_0:1"), ("1: DOWN", "mlx5_1:1"), ("4: ACTIVE", "mlx5_0:1")):
        hardware.write("sys/class/infiniband/mlx5_0/ports/1/state", state)
        done = rverify("run", "--max-hca-per-gpu", "closest", "--pin", 0, "--", "printenv", "UCX_NET_DEVICES")
        assert done.stdout.strip() == port


def test_the_history_has_the_use_that_was_measured_while_a_job_ran(hardware):
    hardware.nvidia(1)
    with holding() as job:
        job.stdout.readline()
        hardware.nvidia(1, gpu0={"used": 6 * G, "busy": 40})
        time.sleep(6)
        job.stdin.close()
        job.wait()
    (row,) = reported("usage", "--by", "gpu")["rows"]
    assert (row["mean_utilization"], row["mean_memory"]) == (40, 6 * G)
