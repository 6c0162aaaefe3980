"""A real Slurm of two nodes. RVERIFY_SLURM_PREFIX chooses the release."""

import importlib.metadata
import importlib.util
import json
import os
import time
from collections import Counter

import pytest
from slurm_support import OPENING, cancel_all, held_gpus, running, submit
from support import RVERIFY, codes, limits, xml

from rverify.base.errors import UnavailableError
from rverify.plugins.slurm.conf.releases import Release

PREFER_2_0_1 = [{"gpus": [{"ids": gpu, "priority": priority} for gpu, priority in ((2, 3), (0, 2), (1, 1))]}]
UNEQUAL = limits(18, 15, 22, mode="priority", nodes=PREFER_2_0_1)


@pytest.fixture(scope="module", params=[False, True], ids=["open", "constrained"])
def shared_cluster(request, module_slurm_cluster):
    policy = limits(2, mode="priority")
    return module_slurm_cluster(xml("two-socket"), policy=policy, hooks=True, constrain_devices=request.param)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.env["HWLOC_XMLFILE"] = str(xml("two-socket"))
    yield shared_cluster
    cancel_all(shared_cluster)


def test_both_nodes_answer_or_the_build_option_is_named(slurm_cluster):
    try:
        cluster = slurm_cluster(xml("two-socket"))
    except UnavailableError as error:
        assert "--enable-multiple-slurmd" in str(error)  # noqa: PT017 - only some builds raise
    else:
        assert sorted(cluster.out("srun", "-N2", "printenv", "SLURMD_NODENAME").split()) == ["node0", "node1"]


def test_18_15_and_22_sessions_run_in_order_of_preference_and_the_56th_waits(slurm_cluster):
    cluster = slurm_cluster(xml("unequal"), policy=UNEQUAL, constrain_devices=True)
    assert cluster.node_states() == ["idle", "idle"]
    opened = cluster.out("srun", "--gres=gpu:1", "sh", "-c", OPENING)
    jobs = [submit(cluster, "-wnode0", "--gres=shard:1") for _ in range(56)]
    cluster.wait_until(lambda: running(cluster) == 55, "55 jobs")
    assert cluster.out("squeue", "-h", "-tPENDING", "-o%i") == jobs[-1]
    assert opened == "2"
    assert [held_gpus(cluster, jobs[at]) for at in (0, 21, 22, 39, 40, 54)] == ["2", "2", "0", "0", "1", "1"]


@pytest.mark.parametrize("hook", ["health-check", "prolog"])
def test_a_missing_gpu_drains_its_node_with_our_reason(slurm_cluster, hook):
    every = {"HealthCheckInterval": "1"} if hook == "health-check" else {}
    cluster = slurm_cluster(xml("two-socket"), hooks=True, settings=every)
    cluster.wait_until(lambda: (cluster.folder / "tables/node1.json").exists(), "the first health check")
    lost = cluster.out(RVERIFY, "restrict", cluster.node_xml("node1"), "--cores", "0-15", "--gpus", "0-2")
    (cluster.folder / "lost.xml").write_text(lost)
    os.replace(cluster.folder / "lost.xml", cluster.node_xml("node1"))
    job = submit(cluster, "-wnode1", "--gres=gpu:4") if hook == "prolog" else None
    cluster.wait_until(lambda: cluster.node_states()[1].startswith("drain"), "the drain")
    if job:
        cluster.wait_until(lambda: cluster.out("squeue", "-ho%T") == "PENDING", "the job to go back")
    assert cluster.node_states()[0] == "idle"
    reason = cluster.out("sinfo", "-h", "-nnode1", "-o%E")
    assert reason.startswith("rverify: gpu-missing: Slurm offers GPU 3"), reason


def test_our_own_failure_drains_nothing(slurm_cluster):
    cluster = slurm_cluster(xml("two-socket"), hooks=True, nodes=1)
    cluster.node_xml("node0").write_text("<topology")
    cluster.run("srun", "--gres=gpu:1", "true")
    assert "drains nothing" in (cluster.folder / "hooks.log").read_text()
    assert not cluster.node_states()[0].startswith("drain")


def test_a_controller_that_does_not_answer(slurm_cluster):
    cluster = slurm_cluster(xml("two-socket"), nodes=1)
    job = submit(cluster)
    cluster.run("ip", "link", "set", "lo", "down")  # in the cluster's own network
    began = time.monotonic()
    done = cluster.run(RVERIFY, "slurm", "to-r", job, "--timeout", 1, check=False)
    assert (done.returncode, "did not answer" in done.stderr, time.monotonic() - began < 9) == (2, True, True)


def test_each_task_gets_the_nic_next_to_its_gpu(cluster):
    submit(cluster, "-wnode0", "--gres=gpu:2", wait=True)
    script = "echo $UCX_NET_DEVICES $NCCL_IB_HCA"
    said = cluster.out("srun", "-wnode0", "-n2", "--gpus-per-task=1", "sh", "-c", script)
    assert sorted(said.split("\n")) == ["mlx5_2:1 =mlx5_2:1", "mlx5_3:1 =mlx5_3:1"]


def test_a_step_after_an_upgrade_gets_its_nic_although_the_nodes_table_is_of_another_release(cluster):
    job = submit(cluster, "-wnode0", "--gres=gpu:1", wait=True)
    step = ("srun", f"--jobid={job}", "--gres=gpu:1", "printenv", "UCX_NET_DEVICES")
    expected = cluster.out(*step)
    (cluster.folder / "tables/node0.json").write_text('{"version": 1, "gpus": []}')
    assert cluster.out(*step) == expected


@pytest.mark.parametrize("gres", ["gpu:2", "shard:1", "none"])
def test_check_in_a_job_and_in_its_step(cluster, gres):
    submit(cluster, "-wnode0", "--gres=gpu:1", wait=True)
    script = f"{RVERIFY} check --json > job.json; srun {RVERIFY} check --json > step.json; touch done; sleep 99"
    (cluster.folder / "done").unlink(missing_ok=True)
    job = submit(cluster, "-wnode0", f"--gres={gres}", script=script)
    cluster.wait_until((cluster.folder / "done").exists, "the job")
    for name, depth in (("job", 1), ("step", 2)):
        report = json.loads((cluster.folder / f"{name}.json").read_text())
        assert (codes(report), len(report["chain"])) == ({}, depth)
        assert report["allocation"][0]["gpus"] == held_gpus(cluster, job)
        assert "0" not in report["allocation"][0]["gpus"]


def test_check_finds_a_mask_that_was_rewritten(cluster):
    done = cluster.run("srun", "--gres=gpu:1", "env", "CUDA_VISIBLE_DEVICES=3", RVERIFY, "check", "--json", check=False)
    assert {"env-mismatch", "gpu-not-in-parent"} & set(codes(json.loads(done.stdout)))


def test_run_inside_a_job_uses_only_its_gpus(cluster, tmp_path):
    submit(cluster, "-wnode0", "--gres=gpu:2", wait=True)
    flags = f"--state-dir {tmp_path}/state --gpu-preference 0,3,2 --mode priority"
    inner = f"sh -c 'echo $CUDA_VISIBLE_DEVICES; {RVERIFY} status --state-dir {tmp_path}/state --json'"
    said = cluster.out("srun", "-wnode0", "--gres=gpu:2", "sh", "-c", f"{RVERIFY} run {flags} -- {inner}")
    mask, _, status = said.partition("\n")
    assert json.loads(status)["jobs"][0]["nodes"][0]["gpus"] == [3]
    assert mask == ("1" if "yes" in (cluster.folder / "cgroup.conf").read_text() else "3")


@pytest.mark.flux
def test_flux_inside_a_job_and_the_chain_up_to_slurm(cluster):
    submit(cluster, "-wnode0", "--gres=gpu:2", wait=True)
    check = f'{RVERIFY} check --json | tr -d "\\n"; echo'
    (cluster.folder / "inner.sh").write_text(f"flux run -N2 -n2 -g1 --gpu-sessions=2 sh -c '{check}'")
    start = (RVERIFY, "flux", "start", "--topology", xml("two-socket"), "--max-sessions", 3, "--gpu-preference", "3,1")
    srun = ("srun", "-N2", "-c4", "--gres=gpu:2", "--mpi=pmi2")
    said = cluster.run(*srun, *start, "--", "sh", "inner.sh", env={"FLUX_IPADDR_INTERFACE": "lo"}).stdout
    reports = [json.loads(line) for line in said.splitlines()]
    assert [(codes(report), report["chain"][0][:9]) for report in reports] == [({}, "Slurm job")] * 2
    assert Counter(report["allocation"][0]["gpus"] for report in reports) == {"3": 1, "1": 1}


@pytest.mark.skipif(not importlib.util.find_spec("pyslurm"), reason="pyslurm is not installed")
@pytest.mark.parametrize("options", ["-N2 --gres=gpu:2 -c6 -t10", "-c2", "--gres=shard:2", "-N2 -n3 --gpus=3 -c4"])
def test_pyslurm_and_scontrol_give_the_same_r(cluster, options):
    submit(cluster, "-wnode0", "--gres=gpu:1", wait=True)
    job = submit(cluster, *options.split(), wait=True)
    is_of_the_release = Release.parse(importlib.metadata.version("pyslurm")) == cluster.version
    via = "pyslurm" if is_of_the_release and "shard" not in options else "auto"  # which falls back to scontrol
    assert cluster.out(RVERIFY, "slurm", "to-r", job, "--via", via) == cluster.out(
        RVERIFY, "slurm", "to-r", job, "--via", "scontrol"
    )
