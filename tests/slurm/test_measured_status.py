"""`status --slurm` on a node of a real Slurm, over a stand-in for NVML."""

import json
import os

import pytest
from driver_support import G, NvidiaCard
from slurm_support import submit
from support import RVERIFY, rverify, wait_until, write

from rverify.topology.drivers import processes

CARDS = 3


@pytest.fixture
def cluster(hardware, slurm_cluster, tmp_path):
    """Two nodes, of which node0 is this machine. Slurm's order, that of the minors, is the reverse of the cards'."""
    hardware.nvidia(CARDS)
    dump = write(tmp_path / "node.xml", rverify("dump").stdout)
    cluster = slurm_cluster(dump, gres="Name=gpu File={dev}/nvidia[5-7]\n", node={"Gres": f"gpu:{CARDS}"})
    cluster.env["SLURMD_NODENAME"] = "node0"
    return cluster


def pid_of_job(cluster, job):
    """Return the pid that a job's `sleep` has outside of the cluster's namespace, which is what a driver reports."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        variables = processes.environment(int(pid)) or {}
        is_of_job = variables.get("SLURM_JOB_ID") == job and variables.get("SLURM_CONF") == str(cluster.conf)
        if is_of_job and processes.name(int(pid)) == "sleep":
            return int(pid)
    return None


def test_readings_are_beside_the_job_that_holds_the_gpu(hardware, cluster):
    job = submit(cluster, "-wnode0", "--gres=gpu:1", wait=True)
    pid = wait_until(lambda: pid_of_job(cluster, job))
    stranger = NvidiaCard(0, used=2 * G, busy=7, processes=((os.getpid(), 2 * G),))
    hardware.nvml_says(stranger, NvidiaCard(1), NvidiaCard(2, used=6 * G, busy=40, processes=((pid, 6 * G),)))

    gpus = json.loads(cluster.out(RVERIFY, "status", "--slurm", "--json"))["gpus"]
    assert [(gpu["jobs"], gpu["measured"], gpu["foreign_pids"]) for gpu in gpus[:CARDS]] == [
        ([], {"memory": 2 * G, "utilization": 7}, [os.getpid()]),
        ([], {"memory": 0, "utilization": 0}, []),
        ([job], {"memory": 6 * G, "utilization": 40}, []),
    ]
    assert [gpu["measured"] for gpu in gpus[CARDS:]] == [None] * CARDS
    (line,) = (line for line in cluster.out(RVERIFY, "status", "--slurm").splitlines() if "6G, 40%" in line)
    assert line.split()[-1] == job

    # A suspended job keeps its GPU, although Slurm no longer lists it as running.
    cluster.run("scontrol", "suspend", job)
    gpus = json.loads(cluster.out(RVERIFY, "status", "--slurm", "--json"))["gpus"]
    assert (gpus[2]["measured"]["memory"], gpus[2]["foreign_memory"]) == (6 * G, 0)

    hardware.nvml_says("crash")
    status = json.loads(cluster.out(RVERIFY, "status", "--slurm", "--json"))
    assert [gpu["measured"] for gpu in status["gpus"]] == [None] * 2 * CARDS
    assert "not measured: the nvidia driver crashed" in status["warnings"][0]
