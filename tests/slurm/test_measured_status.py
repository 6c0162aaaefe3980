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
    """This machine, node0, among too many GPUs to list. Slurm's order, by minors, is the reverse of the cards'."""
    hardware.nvidia(CARDS)
    dump = write(tmp_path / "node.xml", rverify("dump").stdout)
    others = {"NodeName": f"other[1-40] NodeAddr=127.0.0.1 Port=[7101-7140] Gres=gpu:{CARDS} State=DOWN"}
    gres = "Name=gpu File={dev}/nvidia[5-7]\n"
    return slurm_cluster(dump, nodes=1, gres=gres, node={"Gres": f"gpu:{CARDS}"}, settings=others)


def status_of(cluster):
    return json.loads(cluster.out(RVERIFY, "status", "--slurm", "--json"))


def own_gpus(cluster):
    """Return the GPUs of node0, after asserting that no other is measured."""
    gpus = status_of(cluster)["gpus"]
    assert {gpu["host"] for gpu in gpus if gpu["measured"]} == {"node0"}
    return [gpu for gpu in gpus if gpu["host"] == "node0"]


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

    assert [(gpu["jobs"], gpu["measured"], gpu["foreign_pids"]) for gpu in own_gpus(cluster)] == [
        ([], {"memory": 2 * G, "utilization": 7}, [os.getpid()]),
        ([], {"memory": 0, "utilization": 0}, []),
        ([job], {"memory": 6 * G, "utilization": 40}, []),
    ]
    (line,) = (line for line in cluster.out(RVERIFY, "status", "--slurm").splitlines() if "6G, 40%" in line)
    assert line.split()[-1] == job

    # A suspended job keeps its GPU, although Slurm no longer lists it as running.
    cluster.run("scontrol", "suspend", job)
    del cluster.env["HWLOC_XMLFILE"]  # from here on, only the driver knows the cards
    gpus = own_gpus(cluster)
    assert (gpus[2]["measured"]["memory"], gpus[2]["foreign_memory"]) == (6 * G, 0)

    hardware.nvml_says("crash")
    status = status_of(cluster)
    assert {gpu["measured"] for gpu in status["gpus"]} == {None}
    assert "not measured: the nvidia driver crashed" in status["warnings"][0]
