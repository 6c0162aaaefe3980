"""A real Slurm of unlike nodes, under the hooks."""

import json
import os
import shutil

import pytest
from slurm_support import cancel_all, held_gpus, hybrid_xml, replace_dump, submit, with_driver_facts
from support import RVERIFY, codes, limits, write, xml

from rverify import Card, Machine, SlurmCluster, synthesize
from rverify.local.store.locations import default_state_dir
from rverify.topology.driver_info import DriverInfo
from rverify.topology.presets import PRESETS

# Only cgroup v1 lets a test cluster constrain devices. Elsewhere the fleet runs without.
CONSTRAINED = SlurmCluster.missing(constrain_devices=True) is None
# The MIG node's types are interleaved, so without the cgroup only its first instance has the right mask.
UNSAFE_ORDER = {} if CONSTRAINED else {"gpu-order-unsafe": "0-7"}
MIG_GRES, MIG_GPU = ("gpu:2g.10gb:1", "1") if CONSTRAINED else ("gpu:3g.20gb:1", "0")
EVERY_SECOND = {"HealthCheckInterval": "1"}
POLICY = {
    "nodes": [
        {"gpus": [{"vendor": "amd", "type_name": "mi"}]},
        {"hosts": "n[1-2]", "weight": 5, "gpus": [{"type_name": "fast"}]},
    ]
}


@pytest.fixture(scope="module")
def shared_fleet(module_slurm_cluster, tmp_path_factory):
    dumps = tmp_path_factory.mktemp("dumps")
    for host, machine in {"n1": "two-socket", "n2": "two-socket", "mig": "mig", "cpx": "partitions"}.items():
        shutil.copy(xml(machine), dumps / f"{host}.xml")
    write(dumps / "hybrid.xml", hybrid_xml())
    write(dumps / "cpu.xml", synthesize(Machine(1, 4)))
    return module_slurm_cluster(dumps, policy=POLICY, hooks=True, constrain_devices=CONSTRAINED)


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    cancel_all(shared_fleet)


def reason(cluster, host):
    return cluster.out("sinfo", "-h", f"-n{host}", "-o%E")


def after_health_checks(cluster, host):
    """Each check writes the node's table anew, and does so before it asks the controller."""
    for _ in range(3):
        (table := cluster.folder / f"tables/{host}.json").unlink(missing_ok=True)
        cluster.wait_until(table.exists, "a health check")


def health_check(cluster, *hosts):
    """From a job, which sees the device files. Six nodes that checked every second would starve a small machine."""
    checks = (f"SLURMD_NODENAME={host} {cluster.folder}/rverify/health-check" for host in hosts)
    cluster.run("srun", "-wcpu", "sh", "-c", ";".join(checks))


def audit(cluster):
    return json.loads(cluster.run(RVERIFY, "slurm", "audit", "--json", check=False).stdout)


def test_every_kind_of_node_comes_up_and_stays_up(fleet):
    health_check(fleet, *fleet.hosts)
    fleet.wait_until(lambda: fleet.node_states() == ["idle"] * 6, "idle nodes")
    assert not (fleet.folder / "hooks.log").exists()
    for gres, host in {"gpu:mi:6": "cpx", "gpu:1g.5gb:2": "mig", "gpu:1": "n1"}.items():
        assert fleet.out("srun", f"--gres={gres}", "printenv", "SLURMD_NODENAME") == host


def test_mig_jobs_hold_their_own_instances(fleet):
    jobs = [submit(fleet, "-wmig", f"--gres=gpu:{name}:1", wait=True) for name in ["3g.20gb"] * 3 + ["1g.5gb"] * 2]
    assert sorted(held_gpus(fleet, job) for job in jobs) == ["0", "2", "3", "5", "6"]
    assert codes(audit(fleet)) == UNSAFE_ORDER


@pytest.mark.parametrize(
    ("host", "gres", "gpus"), [("mig", MIG_GRES, MIG_GPU), ("cpx", "gpu:2", "0-1"), ("hybrid", "gpu:1", "0")]
)
def test_check_in_a_step_takes_a_folder_of_dumps(fleet, host, gres, gpus):
    check = (RVERIFY, "check", "--topology", fleet.folder / "xml", "--json")
    report = json.loads(fleet.run("srun", f"-w{host}", f"--gres={gres}", *check, check=False).stdout)
    assert (codes(report), report["allocation"][0]["gpus"]) == ({}, gpus), report


def test_a_mig_node_stays_up_where_hwloc_shows_only_its_cards(slurm_cluster):
    cluster = slurm_cluster(xml("mig"), nodes=1, hooks=True, constrain_devices=CONSTRAINED, settings=EVERY_SECOND)
    cards = PRESETS["mig"]._replace(cards=[card._replace(mig=()) for card in PRESETS["mig"].cards])
    replace_dump(cluster, "node0", synthesize(cards))
    after_health_checks(cluster, "node0")
    check = (RVERIFY, "check", "--topology", cluster.node_xml("node0"), "--json")
    report = json.loads(cluster.run("srun", f"--gres={MIG_GRES}", *check, check=False).stdout)
    assert (codes(report), report["allocation"][0]["gpus"]) == ({}, MIG_GPU), report
    assert (reason(cluster, "node0"), (cluster.folder / "hooks.log").exists()) == ("none", False)


def test_a_lost_gpu_drains_and_the_node_resumes_but_never_from_anothers_drain(fleet):
    sound = fleet.node_xml("n1").read_text()
    lost = with_driver_facts(PRESETS["two-socket"], nvml2=DriverInfo(state="lost", problem="it fell off the bus"))
    fleet.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=new cables")
    job = submit(fleet, "-wn1", "--gres=gpu:4", wait=True)
    fleet.run("srun", f"--jobid={job}", "true")  # its Prolog has run
    for host in ("n1", "n2"):
        replace_dump(fleet, host, lost)
    health_check(fleet, "n1", "n2")
    assert reason(fleet, "n1").startswith("rverify: gpu-lost: GPU 2")
    report = audit(fleet)
    assert codes(report) == {"gpu-lost": "2", "gpu-missing": "2", "node-drained": "", **UNSAFE_ORDER}
    assert f"job {job} holds GPU 2" in json.dumps(report)
    for host in ("n1", "n2"):
        replace_dump(fleet, host, sound)
    health_check(fleet, "n1", "n2")
    assert ("DRAIN" in fleet.out("scontrol", "show", "node", "n1"), reason(fleet, "n2")) == (False, "new cables")
    assert (codes(audit(fleet)), "node-closed" in codes(audit(fleet), "warning")) == (UNSAFE_ORDER, True)
    fleet.run("scontrol", "update", "NodeName=n2", "State=RESUME")


def test_slurmds_own_health_checks_drain_and_resume_but_not_from_slurms_next_drain(slurm_cluster):
    cluster = slurm_cluster(xml("two-socket"), nodes=1, hooks=True, settings={**EVERY_SECOND, "Epilog": "/bin/false"})
    job = submit(cluster, wait=True)  # before the drain, since a new job would clear the node's reason
    cluster.run("srun", f"--jobid={job}", "true")
    replace_dump(cluster, "node0", xml("unequal").read_text())
    cluster.wait_until(lambda: cluster.node_states() == ["draining"], "the drain")
    replace_dump(cluster, "node0", xml("two-socket").read_text())
    cluster.wait_until(lambda: cluster.node_states() == ["mixed"], "the node to resume")
    cluster.run("scancel", job)
    cluster.wait_until(lambda: cluster.node_states() == ["drained"], "the Epilog to fail")
    after_health_checks(cluster, "node0")
    assert cluster.node_states() == ["drained"]


def test_audit_asks_the_controller_twice_however_many_jobs_run(fleet, tmp_path):
    for _ in range(8):
        submit(fleet, "--gres=gpu:1", wait=True)
    real = shutil.which("scontrol", path=fleet.env["PATH"])
    write(tmp_path / "scontrol", f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec {real} "$@"\n').chmod(0o755)
    counting = {"PATH": f"{tmp_path}:{fleet.env['PATH']}"}
    said = fleet.run(RVERIFY, "slurm", "audit", env=counting, check=False).stdout
    assert said.startswith("checked 6 nodes and 8 running jobs\n")
    assert len((tmp_path / "calls").read_text().splitlines()) == 2


def test_audit_finds_files_that_the_controller_has_not_read_and_a_gpu_given_twice(slurm_cluster):
    gres = "".join(f"Name=gpu File={{dev}}/nvidia{gpu} # rverify GPU {gpu}\n" for gpu in range(3))
    cluster = slurm_cluster(xml("unequal"), nodes=1, gres=gres, node={"Gres": "gpu:3"})
    for _ in range(3):
        job = submit(cluster, "--gres=gpu:1", script="touch started.$SLURM_JOB_ID; sleep 600")
        cluster.wait_until((cluster.folder / f"started.{job}").exists, "the job")  # its launch reads the files
    write(cluster.conf, cluster.conf.read_text().replace("gpu:3", "gpu:2"))
    write(cluster.folder / "gres.conf", gres.format(dev=cluster.folder / "dev").partition("\n")[2])
    assert codes(audit(cluster)) == {"config-stale": "", "gpu-given-twice": "2"}


def test_audit_names_a_node_that_slurm_refused(slurm_cluster):
    cluster = slurm_cluster(xml("two-socket"), nodes=1, node={"Gres": "gpu:5"})
    assert set(codes(audit(cluster))) == {"node-invalid", "gres-count-mismatch"}


@pytest.mark.parametrize("constrain", [False, True])
def test_each_vendor_of_a_mixed_node_gets_a_mask_of_its_own(slurm_cluster, tmp_path, constrain):
    node = write(tmp_path / "node.xml", synthesize(Machine(cards=[Card(0), Card(0, "amd", model="Other")])))
    cluster = slurm_cluster(node, nodes=1, hooks=True, constrain_devices=constrain)
    for type_, gpu in {"synthetic_gpu": "0", "other": "1"}.items():
        done = cluster.run("srun", f"--gres=gpu:{type_}:1", RVERIFY, "check", "--topology", node, "--json", check=False)
        report = json.loads(done.stdout)
        assert report["findings"] == []
        assert report["allocation"][0]["gpus"] == gpu
    masks = "echo $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES"
    for gres, expected in {"gpu:2": "0 0 0", "gpu:other:1": "-1 0 0", "gpu:synthetic_gpu:1": "0 -1 -1"}.items():
        assert cluster.out("srun", f"--gres={gres}", "sh", "-c", masks) == expected


def test_the_order_of_the_types_in_gres_is_the_order_of_the_gpus(slurm_cluster):
    gres = "Name=gpu Type=a File={dev}/nvidia[0-1]\nName=gpu Type=b File={dev}/nvidia2\n"
    cluster = slurm_cluster(xml("unequal"), nodes=1, gres=gres, node={"Gres": "gpu:b:1,gpu:a:2"})
    job = submit(cluster, "--gres=gpu:b:1", wait=True)
    mask = cluster.out("srun", f"--jobid={job}", "printenv", "CUDA_VISIBLE_DEVICES")
    assert (held_gpus(cluster, job), mask, set(codes(audit(cluster)))) == ("2", "0", {"gpu-order-unsafe"})


def test_the_sites_prolog_runs_once_beside_the_included_hooks(slurm_cluster, tmp_path):
    script = write(tmp_path / "site", f"#!/bin/sh\necho ran >> {tmp_path}/runs\n")
    script.chmod(0o755)
    cluster = slurm_cluster(xml("two-socket"), nodes=1, settings={"Prolog": str(script)})
    places = ("--state-dir", cluster.folder / "tables", "--log", tmp_path / "log", "--topology", xml("two-socket"))
    cluster.run(RVERIFY, "slurm", "install", "--include", *places)
    write(cluster.conf, f"{cluster.conf.read_text()}Include rverify-hooks.conf\n")
    cluster.run("scontrol", "reconfigure")
    cluster.wait_until(lambda: "mlx5" in cluster.run("srun", "--gres=gpu:1", "env", check=False).stdout, "the hooks")
    (tmp_path / "runs").unlink()
    cluster.run("srun", "true")
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_the_state_directory_of_run_goes_with_the_job(fleet):
    run = f"HWLOC_XMLFILE={xml('two-socket')} {RVERIFY} run -- true && touch ran && sleep 600"
    job = submit(fleet, "-wn1", "--gres=gpu:1", script=run)
    fleet.wait_until((fleet.folder / "ran").exists, "the run")
    # In the cluster, this folder is mounted over the parent of the job's state directory.
    state = fleet.folder / "job-state" / default_state_dir({"SLURM_JOB_ID": job}).name
    assert os.listdir(state)
    cancel_all(fleet)
    assert not state.exists()


def test_run_stays_within_the_shards_of_its_job(slurm_cluster):
    cluster = slurm_cluster(xml("two-socket"), nodes=1, policy=limits(8))

    def run(sessions):
        inner = (RVERIFY, "run", "--max-sessions", 8, "--sessions", sessions, "--", "true")
        return cluster.run("srun", "--gres=shard:3", "env", f"HWLOC_XMLFILE={xml('two-socket')}", *inner, check=False)

    within, beyond = run(3), run(4)
    assert (within.returncode, beyond.returncode) == (0, 1)
    assert "has 0/3" in beyond.stderr


def test_an_mps_node_stays_up_and_its_jobs_hold_a_part_of_one_gpu(slurm_cluster):
    gres = "Name=gpu File={dev}/nvidia[0-1] Cores=0-7\nName=gpu File={dev}/nvidia[2-3] Cores=8-15\nName=mps Count=400\n"
    options = {"settings": {"GresTypes": "gpu,mps"}, "node": {"Gres": "gpu:4,mps:400"}}
    cluster = slurm_cluster(xml("two-socket"), nodes=1, hooks=True, gres=gres, **options)
    submit(cluster, "--gres=gpu:3", wait=True)
    job = submit(cluster, "--gres=mps:25", wait=True)
    check = cluster.out("srun", f"--jobid={job}", RVERIFY, "check", "--topology", xml("two-socket"), "--json")
    shares = json.loads(cluster.out(RVERIFY, "slurm", "to-r", job))["scheduling"]["rverify"]["hosts"]["node0"]
    mask = cluster.out("srun", f"--jobid={job}", "printenv", "CUDA_VISIBLE_DEVICES")
    assert shares == [{"gpus": [{"id": int(mask), "sessions": 25, "max_sessions": 100}]}]
    assert (json.loads(check)["findings"], codes(audit(cluster)), reason(cluster, "node0")) == ([], {}, "none")
