"""A real Slurm places jobs as the policy says. These back the table in docs/slurm-placement.md."""

import json
import re

import pytest
from accounted_cluster import cluster_that_records_gpu_use
from slurm_support import OPENING, cancel_all, held_gpus, slurm_json, submit
from support import REAL, RVERIFY, codes, write, xml

from rverify import Card, Machine, SlurmCluster, load_topology, synthesize
from rverify.harness.slurm_binding import binding_cluster
from rverify.plugins.slurm.conf import releases

pytestmark = pytest.mark.slurm


def preferring(*ids, **settings):
    """Return the rules for GPUs that are preferred in this order."""
    return [{"ids": gpu, "priority": -place, **settings} for place, gpu in enumerate(ids)]


def allocate(cluster, *options):
    """Return the id of a new job. It has its resources at once, where a batch job would wait for the scheduler."""
    return re.search(r"allocation (\d+)", cluster.run("salloc", "--no-shell", "--immediate=20", *options).stderr)[1]


def gpus_of_jobs(cluster, count, *options):
    """Start jobs one after the other, and return the GPUs that each was given. Then end them."""
    jobs = [allocate(cluster, *options) for _ in range(count)]
    gpus = [held_gpus(cluster, job) for job in jobs]
    cancel_all(cluster)
    return gpus


@pytest.fixture(scope="module")
def cluster(module_slurm_cluster, tmp_path_factory):
    """Three nodes in mode priority. `like` has two sockets, each with a pair of linked GPUs."""
    cards = [Card(socket, model=model) for socket in (0, 1) for model in ("Big", "Small")]
    unlike = write(tmp_path_factory.mktemp("dumps") / "unlike.xml", synthesize(Machine(2, 8, cards=cards)))
    named = [
        {"model": "Big", "type_name": "big"},
        {"model": "Small", "type_name": "small"},
        {"ids": 0, "enabled": False},
    ]
    policy = {
        "mode": "priority",
        "nodes": [
            {"hosts": "like", "gpus": [*preferring(3, 0, 2, 1, max_sessions=1), {"ids": 3, "max_sessions": 2}]},
            {"hosts": "unlike", "weight": -1, "gpus": preferring(3, 0, 1, 2)},
            {"hosts": "named", "weight": 1, "gpus": [*preferring(3, 2, 1), *named]},
        ],
    }
    dumps = {"like": xml("two-socket"), "unlike": unlike, "named": unlike}
    return module_slurm_cluster(dumps, policy=policy, constrain_devices=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gres=gpu:1", ["3", "0", "2", "1"]),
        ("--gpus=1 -c4", ["3", "0", "2", "1"]),
        ("--gres=gpu:2", ["0,3", "1-2"]),
        ("--gpus=2", ["0,3"]),
        ("-n2 --gpus-per-task=1", ["0,3"]),
        ("--gres=shard:1", ["3", "3", "0", "2", "1"]),
    ],
)
def test_mode_priority_goes_before_sockets_and_links(cluster, options, expected):
    assert gpus_of_jobs(cluster, len(expected), "-wlike", *options.split()) == expected


def test_a_job_opens_the_preferred_gpu(cluster):
    assert cluster.out("srun", "-wlike", "--gres=gpu:1", "sh", "-c", OPENING) == "3"


def test_mode_priority_interleaves_models_that_nobody_has_named(cluster):
    assert gpus_of_jobs(cluster, 4, "-wunlike", "--gres=gpu:1") == ["3", "0", "1", "2"]


def test_named_types_can_be_asked_for_and_stay_together_and_a_disabled_gpu_gets_no_job(cluster):
    assert gpus_of_jobs(cluster, 1, "--gres=gpu:big:1") == ["2"]
    assert gpus_of_jobs(cluster, 3, "-wnamed", "--gres=gpu:1") == ["3", "1", "2"]
    assert cluster.run("sbatch", "--test-only", "-wnamed", "--gres=gpu:4", "--wrap=true", check=False).returncode


def test_nodes_fill_by_weight(cluster):
    jobs = [allocate(cluster, "--gres=gpu:3") for _ in range(3)]
    hosts = [cluster.out("squeue", "-ho%N", "-j", job) for job in jobs]
    cancel_all(cluster)
    assert hosts == ["named", "like", "unlike"]


def test_mode_priority_takes_the_node_with_the_preferred_gpus_whatever_its_weight(slurm_cluster):
    rules = [{"hosts": "node0", "weight": 5}, {"hosts": "node1", "gpus": [{"priority": 1}]}]
    cluster = slurm_cluster(xml("two-socket"), policy={"mode": "priority", "nodes": rules})
    assert cluster.out("srun", "--gres=gpu:1", "printenv", "SLURMD_NODENAME") == "node1"


def test_mode_priority_orders_mig_instances(slurm_cluster):
    policy = {"mode": "priority", "nodes": [{"gpus": preferring(6, 0, 5, 3, 2, 7, 4, 1)}]}
    cluster = slurm_cluster(xml("mig"), nodes=1, policy=policy, constrain_devices=True)
    assert gpus_of_jobs(cluster, 4, "--gres=gpu:1") == ["6", "0", "5", "3"]


@pytest.mark.parametrize(("hooks", "first"), [(True, "3"), (False, "0")])
def test_without_a_device_cgroup_the_mask_names_the_gpu_that_was_booked(slurm_cluster, hooks, first):
    policy = {"mode": "priority", "nodes": [{"gpus": preferring(3, 2, 1, 0)}]}
    cluster = slurm_cluster(xml("two-socket"), nodes=1, policy=policy, hooks=hooks)
    job = submit(cluster, "--gres=gpu:1", script="printenv CUDA_VISIBLE_DEVICES > mask; sleep 600", wait=True)
    of_step = cluster.out("srun", f"--jobid={job}", "--gres=gpu:1", "printenv", "CUDA_VISIBLE_DEVICES")
    mask = cluster.folder / "mask"
    cluster.wait_until(lambda: mask.exists() and mask.read_text(), "the batch script")
    assert (held_gpus(cluster, job), mask.read_text().strip(), of_step) == (first, first, first)


@pytest.mark.parametrize(
    ("machine", "is_reversed", "expected"),
    [
        ("lassen-v100-v2", False, [4, 4, 4, 4]),
        ("lassen-v100-v2", True, [0, 2, 0, 4]),
        ("tioga-mi250x-v2", False, [8, 8, 8, 8]),
        ("tioga-mi250x-v2", True, [0, 0, 0, 8]),
    ],
)
def test_what_a_preference_costs_in_locality(machine, is_reversed, expected):
    """The manual's table: jobs of one GPU, tasks with --gpus-per-task, those in blocks, and tasks that see all."""
    dump = REAL / f"{machine}.xml"
    if reason := SlurmCluster.missing(constrain_devices=True) or (not dump.exists() and f"there is no {dump}"):
        pytest.skip(reason)
    count = len(load_topology(dump).gpus)
    rules = preferring(*reversed(range(count))) if is_reversed else []
    policy = {"mode": "priority", "nodes": [{"gpus": rules}]}
    with binding_cluster(dump, constrain_devices=True, hooks=True, policy=policy) as bound:
        one_gpu = ("--gres=gpu:1", *bound.task_options(1))
        jobs = [allocate(bound.cluster, *one_gpu) for _ in range(count)]
        steps = [bound.run_step(f"--jobid={job}", *one_gpu) for job in jobs]
        cancel_all(bound.cluster)
        for options in ("--gpus-per-task=1", "--gpus-per-task=1 -mblock:block", f"--gres=gpu:{count}"):
            steps.append(bound.run_step(*bound.task_options(count), *options.split()))
        kinds = [[task for (task,) in steps[:count]], *steps[count:]]
        near = [sum(task.cores <= bound.node.gpu(task.gpu).cores for task in tasks) for tasks in kinds]
        deals_by_line = bound.cluster.version < releases.NEAREST_GPU_FOR_EACH_TASK
    if machine.startswith("lassen") and deals_by_line:
        expected = [expected[0], 2, *expected[2:]]
    assert near == expected


def test_in_mode_load_a_preference_holds_within_each_socket(slurm_cluster):
    policy = {"nodes": [{"gpus": preferring(3, 2, 1, 0)}]}
    cluster = slurm_cluster(xml("two-socket"), nodes=1, policy=policy, constrain_devices=True)
    assert gpus_of_jobs(cluster, 2, "--gres=gpu:1", "-c16") in (["1", "3"], ["3", "1"])


def test_mode_load_spreads_shards_and_session_memory_gives_each_model_its_own(slurm_cluster):
    policy = {"mode": "load", "nodes": [{"gpus": [{"session_memory": "4G"}]}]}
    cluster = slurm_cluster(xml("unequal"), nodes=1, policy=policy)
    shards = re.findall(r"shard:(\w+):(\d+)", cluster.out("sinfo", "-ho%G"))
    assert shards == [("synthetic_16gb", "4"), ("synthetic_8gb", "2"), ("synthetic_24gb", "6")]
    assert gpus_of_jobs(cluster, 1, "--gres=shard:synthetic_24gb:5") == ["2"]
    spreads = cluster.version >= releases.LEAST_LOADED_SHARDS
    assert sorted(gpus_of_jobs(cluster, 3, "--gres=shard:1")) == (["0", "1", "2"] if spreads else ["0", "0", "0"])


class AutoDetectCluster(SlurmCluster):
    """A node whose site had AutoDetect=nvml, after `gres-conf --autodetect`. fake_gpus.conf stands for the driver."""

    def _write_config(self):
        super()._write_config()
        dev = self.folder / "dev"
        rows = []
        for gpu in range(4):
            links = ",".join("-1" if other == gpu else "0" for other in range(4))
            rows.append(f"synthetic_gpu|32|{'0-7' if gpu < 2 else '8-15'}|{links}|{dev}/nvidia{gpu}\n")
        write(self.folder / "fake_gpus.conf", "".join(rows))
        self.env["HWLOC_XMLFILE"] = str(self.node_xml("node0"))

        gres_conf = write(self.folder / "gres.conf", "AutoDetect=nvml\n")
        flags = ("--hosts=node0", "--max-sessions=1,2,3,4", f"--slurm-version={self.version}", "--autodetect")
        slurm_json("gres-conf", self.node_xml("node0"), *flags, "--output-dir", self.folder)
        write(gres_conf, gres_conf.read_text().replace("/dev/", f"{dev}/"))
        others = [line for line in self.conf.read_text().splitlines() if not line.startswith(("NodeName", "GresTypes"))]
        write(self.conf, "\n".join([*others, "Include rverify-nodes.conf", ""]))


def test_the_autodetect_form_gets_its_cores_from_the_driver_and_keeps_its_shards():
    if reason := SlurmCluster.missing():
        pytest.skip(reason)
    with AutoDetectCluster(xml("two-socket"), nodes=1, node={"Gres": "gpu:4"}) as cluster:
        assert cluster.node_states() == ["idle"]
        assert cluster.out("sinfo", "-ho%G").startswith("gpu:4(S:0-1),shard:10")
        assert gpus_of_jobs(cluster, 1, "--gres=shard:4") == ["3"]
        assert codes(json.loads(cluster.out(RVERIFY, "slurm", "audit", "--json"))) == {}


def test_slurm_records_the_use_of_gpus_under_the_autodetect_form(tmp_path, monkeypatch):
    dump = write(tmp_path / "node.xml", synthesize(Machine(cards=[Card(0, "amd")])))
    lines = slurm_json("gres-conf", dump, "--autodetect")["gres_conf"]
    gres = "\n".join([*lines, ""]).replace("/dev/dri/renderD128", "{dev}/nvidia0")
    with cluster_that_records_gpu_use(tmp_path, monkeypatch, dump, gres, gpu_count=1) as cluster:
        if cluster.version < releases.GPU_ACCOUNTING or cluster.lacks_rsmi():
            pytest.skip("this Slurm cannot record the use of AMD GPUs")
        job = submit(cluster, "--gres=gpu:1", script="env GPU_USE=80:1024 sleep 600", wait=True)
        command = ("sstat", "-anP", "-oTRESUsageInMax", "-j", job)
        cluster.wait_until(lambda: "gres/gpuutil=80" in cluster.run(*command, check=False).stdout, "the job's use")
