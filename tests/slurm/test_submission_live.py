"""The submission plugin in a real slurmctld, sbatch, salloc and srun."""

import contextlib
import json
import os
import random
import re
import time

import pytest
from slurm_support import cancel_all, held_gpus, submit
from support import RVERIFY, write

from rverify import Card, Machine, synthesize

GIB = 1 << 30
# small: two 16G cards in 16 shards. mixed: one of those, and an 80G card in 20 shards of 4G.
POLICY = {
    "nodes": [
        {
            "gpus": [
                {"model": "Small", "session_memory": "1G", "type_name": "small"},
                {"model": "Big", "session_memory": "4G", "type_name": "big"},
            ]
        }
    ]
}
SMALL = Card(model="Small", memory=16 * GIB)
BIG = Card(model="Big", memory=80 * GIB)
SHOW = ["sh", "-c", "echo $SLURM_SHARDS_ON_NODE of $CUDA_VISIBLE_DEVICES"]

SITE_JOB_SUBMIT = """\
function slurm_job_submit(job, partitions, uid)
    if job.name == "banned" then
        slurm.log_user("the site says no")
        return slurm.ESLURM_ACCESS_DENIED
    end
    if job.name == "routed" then job.partition = "small" end
    job.comment = "saw " .. tostring(job.tres_per_node)
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
return slurm.SUCCESS
"""
SITE_CLI_FILTER = """\
function slurm_cli_pre_submit(options) return options["job-name"] == "filtered" and slurm.ERROR or slurm.SUCCESS end
"""


@pytest.fixture(scope="module")
def running_cluster(module_slurm_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    cards_by_host = {"small1": [SMALL, SMALL], "mixed1": [SMALL, BIG]}
    dumps = {
        host: write(folder / host, synthesize(Machine(1, 8, cards=cards))) for host, cards in cards_by_host.items()
    }
    cluster = module_slurm_cluster(dumps, policy=POLICY, job_submit=True)
    cluster.run("scontrol", "create", "PartitionName=small", "Nodes=small1")
    # The site writes its scripts where the files say, and Slurm loads them again once they are newer.
    for name, script in (("job_submit.lua", SITE_JOB_SUBMIT), ("cli_filter.lua", SITE_CLI_FILTER)):
        path = cluster.folder / name
        path.write_text(path.read_text().replace("the site's script begins\n", f"the site's script begins\n{script}"))
        os.utime(path, (time.time() + 5, time.time() + 5))
    return cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    cancel_all(running_cluster)
    assert "the submission plugin failed" not in running_cluster.log()


def gres_of(cluster, job):
    """Return the GRES of a job, or of each of its components, without Slurm's prefix."""
    lists = re.findall(r"TresPerNode=(\S+)", cluster.out("scontrol", "show", "job", job))
    return [re.sub("gres[:/]", "", listed) for listed in lists]


def refusal(cluster, *words):
    done = cluster.run(*words, check=False)
    assert done.returncode, done.stdout
    return done.stderr


@pytest.mark.parametrize(
    ("options", "gres"),
    [
        ("--gres=vram:8G", "shard:8"),
        ("--gres=vram:1.5G", "shard:2"),
        ("--gres=vram:20G", "shard:big:5"),
        ("--gres=vram:big:8G", "shard:big:2"),
        ("--gres=vram:8G -N2", "shard:8"),
        ("--gres=vram:8G --array=1-3", "shard:8"),
        ("--gres=shard:17", "shard:17"),
        ("--gres=gpu:2", "gpu:2"),
    ],
)
def test_vram_becomes_shards(cluster, options, gres):
    assert gres_of(cluster, submit(cluster, "--hold", *options.split())) == [gres]


def test_jobs_fill_the_card_that_has_the_memory(cluster):
    script = write(cluster.folder / "job.sh", "#!/bin/sh\n#SBATCH --gres=vram:30G\nsleep 600\n")
    jobs = [cluster.out("sbatch", "--parsable", "-o/dev/null", script) for _ in range(3)]
    cluster.wait_until(lambda: cluster.out("squeue", "-ho%T", "-Si").split() == ["RUNNING", "RUNNING", "PENDING"])
    assert [held_gpus(cluster, job) for job in jobs[:2]] == ["1", "1"]
    why = json.loads(cluster.out(RVERIFY, "why", jobs[2], "--slurm", "--json"))
    assert "never" not in why["reason"]["message"]


def test_each_component_of_a_heterogeneous_job_is_converted(cluster):
    job = submit(cluster, "--hold", "--gres=vram:20G", ":", "--hold", "--gres=vram:3G")
    assert gres_of(cluster, job) == ["shard:big:5", "shard:3"]
    assert "no shared GPU" in refusal(cluster, "sbatch", "--gres=vram:3G", ":", "--gres=vram:81G", "--wrap=true")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("srun --gres=vram:20G", "5 of 1"),
        ("srun --gres=vram:big:20G", "5 of 1"),
        ("srun -wsmall1 --gres=vram:8G", "8 of 0"),
        ("salloc --gres=vram:20G srun", "5 of 1"),
        ("salloc --gres=vram:40G srun --gres=vram:20G", "5 of 1"),
        ("salloc -psmall --gres=vram:8G srun --gres=vram:8G", "8 of 0"),
        ("salloc -psmall --gres=vram:8G srun --gres=vram:3G", "3 of 0"),
    ],
)
def test_srun_and_salloc(cluster, command, shown):
    assert cluster.out(*command.split(), *SHOW) == shown


def test_the_job_of_a_bare_srun_has_enough_of_the_card_that_it_gets(cluster):
    assert cluster.out("srun", "-psmall", "--gres=vram:8G", "squeue", "-ho%b").endswith("shard:8")


def test_vram_for_each_task(cluster):
    if cluster.version < (23, 11):
        pytest.skip("--tres-per-task needs Slurm 23.11")
    options = ["-psmall", "-n2", "--tres-per-task=gres/vram:4G"]
    for command in (["srun", *options], ["salloc", *options, "srun"]):
        assert cluster.out(*command, "squeue", "-htR", "-Otres-per-task:40").split()[0].endswith(("shard:4", "shard=4"))
        cancel_all(cluster)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--gres=shard:21", "it wants 21 shards on one GPU, and no GPU in partition all has more than 20"),
        ("--gres=shard:17 -psmall", "it wants 17 shards on one GPU, and no GPU in partition small has more than 16"),
        ("--gres=shard:17 -N2", "it wants 2 nodes with 17 shards on one GPU, and partition all has 1"),
        ("--gres=shard:17 -wsmall1", "no GPU in the node list small1 has more than 16"),
        ("--gres=shard:17 -xmixed1", "no GPU in partition all without the excluded nodes has more than 16"),
        ("--gres=gpu:1 -N3", "it wants 3 nodes with 1 GPU, and partition all has 2"),
        ("--gpus=5", "it wants 5 GPUs in all, and partition all can give 4"),
        ("--gres=vram:81G", "it wants 81G of one GPU's memory, and no shared GPU in partition all has more than 80G"),
        ("--gres=vram:20G -psmall", "no shared GPU in partition small has more than 16G"),
        ("--gres=vram:20G -Jrouted", "no shared GPU in partition small has more than 16G"),
        ("--gres=vram:20", "vram:20 needs a size with its unit"),
    ],
)
def test_a_job_that_could_never_run_is_refused(cluster, options, reason):
    assert reason in refusal(cluster, "sbatch", *options.split(), "--wrap=true")


def test_srun_and_salloc_are_refused_too(cluster):
    for command in ("srun", "salloc"):
        assert "it wants 81G of one GPU's memory" in refusal(cluster, command, "--gres=vram:81G", "true")


def test_a_job_needs_only_one_of_its_partitions(cluster):
    submit(cluster, "--gres=vram:20G", "-psmall,all", wait=True)


def test_the_count_suits_the_nodes_of_a_reservation(cluster):
    cluster.run("scontrol", "create", "ReservationName=r", "Nodes=small1", "Users=root", "Start=now", "Duration=5")
    try:
        assert cluster.out("srun", "--reservation=r", "--gres=vram:16G", "squeue", "-ho%b").endswith("shard:16")
    finally:
        cancel_all(cluster)
        cluster.run("scontrol", "delete", "ReservationName=r")


def test_scontrol_update(cluster):
    job = submit(cluster, "--hold", "--gres=vram:2G")
    cluster.run("scontrol", "update", f"JobId={job}", "Gres=vram:12G")
    assert gres_of(cluster, job) == ["shard:12"]
    cluster.run("scontrol", "update", f"JobId={job}", "Gres=vram:40G")
    assert gres_of(cluster, job) == ["shard:big:10" if cluster.version >= (23, 11) else "shard:17"]

    job = submit(cluster, "--hold", "--gres=vram:20G")
    cluster.run("scontrol", "update", f"JobId={job}", "Gres=vram:40G")
    assert gres_of(cluster, job) == ["shard:big:10"]
    for change in ("Gres=shard:21", "Partition=small", "NumNodes=2"):
        assert "Invalid generic resource" in refusal(cluster, "scontrol", "update", f"JobId={job}", change)
    assert gres_of(cluster, job) == ["shard:big:10"]


def test_the_sites_scripts_still_have_their_say(cluster):
    assert "the site says no" in refusal(cluster, "sbatch", "-Jbanned", "--gres=vram:1G", "--wrap=true")
    assert "cli_filter plugin terminated" in refusal(cluster, "srun", "-Jfiltered", "true")
    job = submit(cluster, "--hold", "--gres=vram:3G")
    assert re.fullmatch("saw gres[:/]shard:3", cluster.out("squeue", "-ho%k", "-j", job))


@contextlib.contextmanager
def without_refusals(cluster):
    """The plugin refuses no job for its size once gres.conf has changed."""
    gres_conf = cluster.folder / "gres.conf"
    before = gres_conf.read_text()
    gres_conf.write_text(f"{before}NodeName=new1 Name=gpu File=/dev/nvidia0\n")
    try:
        yield
    finally:
        gres_conf.write_text(before)


@pytest.mark.parametrize(
    "options", ["--gres=shard:21", "--gres=shard:17 -N2", "--gres=gpu:1 -N3", "--gres=shard:17 -psmall --hold"]
)
def test_why_gives_the_plugins_reason_for_a_job_that_came_in_without_it(cluster, options):
    reason = re.search("never run: (.*)", refusal(cluster, "sbatch", *options.split(), "--wrap=true"))[1]
    with without_refusals(cluster):
        job = submit(cluster, *options.split())
    why = json.loads(cluster.out(RVERIFY, "why", job, "--slurm", "--json"))
    assert why["reason"]["message"].startswith(f"it can never run: {reason}. Slurm's reason is")


def test_why_says_that_a_failed_dependency_is_for_ever(cluster):
    first = submit(cluster, "--hold")
    second = submit(cluster, f"--dependency=afterok:{first}")
    cluster.run("scancel", first)
    cluster.wait_until(lambda: "Never" in cluster.out("squeue", "-ho%r", "-j", second))
    assert "it can never run: a job that it depends on" in cluster.out(RVERIFY, "why", second, "--slurm")


def random_request(rng):
    gpu_type = rng.choice(["", "", "small:", "big:"])
    shards = f"--gres=shard:{gpu_type}{rng.choice([1, 16, 17, 20, 21, 33])}"
    gpus = f"{rng.choice(['--gres=gpu:', '--gpus=', '--gpus-per-task='])}{gpu_type}{rng.randint(1, 4)}"
    where = rng.choice(["", "", "-psmall", "-psmall,all", "-wsmall1", "-wmixed1", "-xmixed1", "-wsmall1,mixed1"])
    return (
        f"{rng.choice([shards, gpus])} {rng.choice(['-n1', '-n2', '-N1 -n2', '-N2 -n2', '-N1-2 -n2'])} {where}".split()
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_job_is_refused_exactly_if_the_empty_cluster_does_not_start_it(cluster, seed):
    command = ["salloc", "--immediate", *random_request(random.Random(seed)), "true"]
    with without_refusals(cluster):
        starts = cluster.run(*command, check=False).returncode == 0
    cancel_all(cluster)
    with_plugin = cluster.run(*command, check=False)
    assert (with_plugin.returncode == 0) == starts, (command, with_plugin.stderr)
    if not starts:  # it must be refused, by the plugin or by Slurm, and not be left to wait
        assert cluster.run("sbatch", "-o/dev/null", *command[2:-1], "--wrap=true", check=False).returncode, command


def test_a_job_that_moves_gets_the_shards_of_its_new_node(slurm_cluster, tmp_path):
    """The two nodes have the same type of card, and one has shards of 2G."""
    dump = write(tmp_path / "node.xml", synthesize(Machine(1, 8, cards=[SMALL])))
    rules = [{"gpus": [{"session_memory": "1G"}]}, {"hosts": "node1", "gpus": [{"session_memory": "2G"}]}]
    cluster = slurm_cluster(dump, policy={"nodes": rules}, job_submit=True)
    job = submit(cluster, "--hold", "-N1", "-wnode1", "--gres=vram:8G")
    assert gres_of(cluster, job) == ["shard:4,vram:8G:0"]
    cluster.run("scontrol", "update", f"JobId={job}", "ReqNodeList=node0")
    assert gres_of(cluster, job) == ["shard:8"]
    assert cluster.out("salloc", "-wnode1", "--gres=vram:8G", "srun", *SHOW) == "4 of 0"


def test_where_slurm_spreads_shards_over_gpus_only_a_nodes_total_is_a_limit(cluster, slurm_cluster, tmp_path):
    if cluster.version < (23, 11):
        pytest.skip("MULTIPLE_SHARING_GRES_PJ needs Slurm 23.11")
    dump = write(tmp_path / "node.xml", synthesize(Machine(1, 8, cards=[SMALL, SMALL])))
    settings = {"SelectTypeParameters": "CR_Core,MULTIPLE_SHARING_GRES_PJ"}
    spreading = slurm_cluster(dump, nodes=1, policy=POLICY, settings=settings, job_submit=True)
    assert spreading.out("srun", "--gres=shard:20", *SHOW) == "20 of 0,1"
    assert "no node in partition all has more than 32" in refusal(spreading, "srun", "--gres=shard:33", "true")
    assert "more than 16G" in refusal(spreading, "srun", "--gres=vram:20G", "true")
