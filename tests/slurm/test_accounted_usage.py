"""`usage` over a real slurmdbd."""

import json

import pytest
from accounted_cluster import AccountedCluster, cluster_that_records_gpu_use
from slurm_support import submit
from support import RVERIFY, limits, write, xml

from rverify import Card, Machine, synthesize
from rverify.formats.sacct_table import COLUMNS
from rverify.plugins.slurm.conf.releases import GPU_ACCOUNTING

MACHINE = Machine(2, 8, 2, cards=[Card(0, model="T4"), Card(0, model="T4"), Card(1, model="A100")])


@pytest.mark.slurm
def test_usage_is_read_from_sacct_and_replays(tmp_path):
    if missing := AccountedCluster.missing():
        pytest.skip(f"a cluster with accounting cannot start here: {missing}")
    topology = write(tmp_path / "node.xml", synthesize(MACHINE))
    with AccountedCluster(topology, policy=limits(4, 4, 4, mode="priority")) as cluster:

        def usage(*options):
            return json.loads(cluster.out(RVERIFY, "usage", "--slurm", *options))

        def elapsed():
            lines = cluster.out("sacct", "-nXP", "-oElapsedRaw,State").splitlines()
            return [int(line.partition("|")[0]) for line in lines if line.endswith("COMPLETED")]

        for gres in ("gpu:t4:2", "gpu:a100:1", "shard:2"):
            submit(cluster, f"--gres={gres}", script="sleep 2")
        cluster.wait_until(lambda: len(elapsed()) == 3, "the jobs to be recorded", 120)
        t4, a100, shards = elapsed()
        (row,) = usage("--json")["rows"]
        assert (row["key"], row["jobs"], row["gpu_seconds"]) == ("root", 3, 2 * t4 + a100 + shards / 2)
        by_gpu = {row["key"]: row["gpu_seconds"] for row in usage("--by", "gpu", "--since", "1h", "--json")["rows"]}
        assert by_gpu == {"t4": 2 * t4, "a100": a100, None: shards / 2}
        assert usage("--until", "1h", "--json")["rows"] == []
        jobs = write(tmp_path / "jobs.json", json.dumps(usage("--jobs")))
        replay = cluster.out(
            RVERIFY, "place", jobs, "--topology", topology, "--max-sessions", 4, "--nodes", 2, "--json"
        )
        assert [job["nodes"][0]["gpus"] for job in json.loads(replay)["jobs"][:2]] == [[0, 1], [2]]


@pytest.mark.slurm
def test_use_and_requeued_runs_live_and_from_a_saved_file(tmp_path, monkeypatch):
    """Slurm gathers the figures itself, from a stand-in for AMD's library. Before 23.02 it has none."""
    gres = "AutoDetect=rsmi\nName=gpu File={dev}/nvidia[0-3]\n"
    with cluster_that_records_gpu_use(tmp_path, monkeypatch, xml("two-socket"), gres, gpu_count=4) as cluster:
        if cluster.version >= GPU_ACCOUNTING and cluster.lacks_rsmi():
            pytest.skip("this Slurm was built without rsmi")

        def states():
            return cluster.out("sacct", "-DnXP", "-oState").split()

        def rows(*options):
            return json.loads(cluster.out(RVERIFY, "usage", "--json", *options))["rows"]

        spread = submit(cluster, "-N2", "-n4", "--gres=gpu:2", script="srun env GPU_USE=80:1024 sleep 4")
        brief = submit(cluster, "--gres=gpu:2", script="env GPU_USE=90:200 sleep 3; env GPU_USE=0:2 sleep 2")
        requeued = submit(cluster, "--gres=gpu:1", script='[ "$SLURM_RESTART_COUNT" ] || sleep 600', wait=True)
        cluster.run("scontrol", "requeue", requeued)
        cluster.wait_until(lambda: cluster.out("squeue", "-hj", requeued, "-o%T") == "PENDING", "the requeue")
        # slurmd refuses a job that comes back within the second in which it was ended.
        cluster.run("scontrol", "update", f"JobId={requeued}", "StartTime=now+3seconds")
        cluster.wait_until(lambda: states() == ["COMPLETED", "COMPLETED", "REQUEUED", "COMPLETED"], "the records", 120)

        live = rows("--slurm", "--by", "job")
        by_job = {row["key"]: row for row in live}
        assert (by_job[requeued]["jobs"], by_job[requeued]["mean_utilization"]) == (2, None)
        if cluster.version >= GPU_ACCOUNTING:
            # A job's use is its steps' for as long as they ran, and the peak of a step stands for all of it.
            for job, step, busy, memory in ((spread, "0", 80, 1 << 30), (brief, "batch", 45, 100 << 20)):
                seconds = int(cluster.out("sacct", "-nP", "-oElapsedRaw", "-j", f"{job}.{step}").split()[-1])
                part = seconds / int(cluster.out("sacct", "-nXP", "-oElapsedRaw", "-j", job))
                expected = pytest.approx((busy * min(part, 1), memory * min(part, 1)), rel=0.01)
                assert (by_job[job]["mean_utilization"], by_job[job]["mean_memory"]) == expected
        else:
            assert {(row["mean_utilization"], row["idle_gpu_seconds"]) for row in live} == {(None, None)}
        (account,) = rows("--slurm", "--by", "account")
        assert (account["key"], account["jobs"]) == ("root", 4)

        for delimiter, columns in (("|#", COLUMNS), (",", COLUMNS), (":", COLUMNS), (",", "ALL")):
            saved = write(tmp_path / "saved", cluster.out("sacct", "-aDP", f"--delimiter={delimiter}", "-o", columns))
            assert rows("--from", saved, "--by", "job") == live, saved.read_text()


def test_a_cluster_without_accounting_says_so(slurm_cluster):
    said = slurm_cluster(xml("two-socket")).run(RVERIFY, "usage", "--slurm", check=False)
    assert (said.returncode, "accounting storage is disabled" in said.stderr) == (2, True)
