"""Nodes whose threads Slurm counts as cores, as it does where a NodeName line has only CPUs=."""

import json
import re

import pytest
from accounted_cluster import AccountedCluster
from slurm_support import cancel_all, rverify_slurm, slurm_json, submit
from support import RVERIFY, codes, rverify_in_process, write

from rverify import Card, IdSet, Machine, load_topology, synthesize
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.jobs.cores import core_ids
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout

JOB = """JobId=7 JobName=train
   UserId=user1(1001) JobState=RUNNING TimeLimit=UNLIMITED StartTime=1772352000 EndTime=Unknown NodeList=n1 CoreSpec=*
   JOB_GRES=gpu:1
     Nodes=n1 CPU_IDs={cpus} Mem=0 GRES=gpu:1(IDX:1)
"""
ONLY_CPUS = {"Sockets": "16", "CoresPerSocket": "1", "ThreadsPerCore": "1"}  # what Slurm makes of CPUs=16


@pytest.fixture
def node_xml(tmp_path):
    """8 cores of 2 threads, and a GPU on each of the two sockets."""
    return write(tmp_path / "node.xml", synthesize(Machine(2, 4, 2, cards=[Card(0), Card(1)])))


def checked(node_xml, line, cpus, *flags):
    """Convert a job that holds these CPUs and GPU 1 to R, and check that."""
    write(node_xml.with_name("gres.conf"), "Name=gpu File=/dev/nvidia[0-1]\n")
    conf = write(node_xml.with_name("slurm.conf"), f"GresTypes=gpu\nNodeName=n1 {line} Gres=gpu:2\n")
    r = rverify_slurm("to-r", "--from", "-", "--conf", conf, *flags, stdin=JOB.format(cpus=cpus)).stdout
    return json.loads(rverify_in_process("check", "-", "--topology", node_xml, "--json", stdin=r, status=None).stdout)


@pytest.mark.parametrize("to_r_has_topology", [True, False])
@pytest.mark.parametrize(
    ("line", "cpus", "cores", "errors", "warnings"),
    [
        ("CPUs=16", "0-15", "0-7", {}, {}),
        ("CPUs=16", "9-12", "4-6", {}, {}),
        ("CPUs=16", "4-7", "2-3", {}, {"gpu-remote": "1"}),
        ("CPUs=8", "4-7", "4-7", {}, {}),
        ("CPUs=16 ThreadsPerCore=2", "8-15", "4-7", {}, {}),
        ("CPUs=20", "8-15", "4-7", {}, {}),
        ("CPUs=20", "0-19", "0-9", {"core-missing": "8-9"}, {}),
        ("Sockets=2 CoresPerSocket=5 ThreadsPerCore=1", "0-9", "0-9", {"core-missing": "8-9"}, {}),
        ("Sockets=2 CoresPerSocket=8 ThreadsPerCore=2", "0-31", "0-15", {"core-missing": "8-15"}, {}),
    ],
)
def test_only_a_core_that_the_node_lacks_is_missing(node_xml, to_r_has_topology, line, cpus, cores, errors, warnings):
    report = checked(node_xml, line, cpus, *(["--topology", node_xml] if to_r_has_topology else []))
    assert (report["allocation"][0]["cores"], codes(report), codes(report, "warning")) == (cores, errors, warnings)


@pytest.mark.parametrize("layout", [CpuLayout(14, 1, 1), CpuLayout(2, 8, 1)])
@pytest.mark.parametrize(("release", "cores"), [(Release(23, 2), "4-5"), (Release(23, 11), "0-3")])
def test_other_lines_that_count_threads_depend_on_the_release(node_xml, layout, release, cores):
    assert str(core_ids(IdSet(range(8, 12)), layout, load_topology(node_xml).cores, release)) == cores


@pytest.mark.parametrize(
    ("line", "missing"),
    [("CPUs=16", None), ("CPUs=17", "8"), ("CPUs=20", "8-9"), ("Sockets=2 CoresPerSocket=8 ThreadsPerCore=2", "8-15")],
)
def test_lint_names_the_cores_that_the_node_lacks(node_xml, line, missing):
    conf = write(node_xml.with_name("slurm.conf"), f"NodeName=n1 {line}\n")
    assert codes(slurm_json("lint", conf, "--topology", node_xml, status=None)).get("core-missing") == missing


@pytest.mark.slurm
def test_a_job_list_has_real_cores_where_the_hooks_have_the_dump(node_xml):
    if missing := AccountedCluster.missing():
        pytest.skip(f"a cluster with accounting cannot start here: {missing}")
    gres = "Name=gpu File={dev}/nvidia[0-1]\n"
    node = {**ONLY_CPUS, "Gres": "gpu:2"}
    settings = {"AccountingStorageTRES": "gres/gpu"}
    with AccountedCluster(node_xml, nodes=1, hooks=True, node=node, gres=gres, settings=settings) as cluster:
        cluster.run("srun", "-c16", "--gres=gpu:2", "sleep", "1")
        cluster.wait_until(lambda: cluster.out("sacct", "-nXP", "-oState") == "COMPLETED", "the record", 120)

        def cores_and_note():
            done = cluster.run(RVERIFY, "usage", "--slurm", "--jobs")
            return json.loads(done.stdout)["jobs"][0]["cores"], "written as cores" in done.stderr

        assert cores_and_note() == (8, False)
        (cluster.folder / "rverify/hooks.json").unlink()
        assert cores_and_note() == (16, True)


def test_a_live_node_is_sound_to_check_audit_and_the_hooks(slurm_cluster, node_xml):
    gres = "Name=gpu File={dev}/nvidia[0-1]\n"
    cluster = slurm_cluster(node_xml, nodes=1, hooks=True, node={**ONLY_CPUS, "Gres": "gpu:2"}, gres=gres)
    cluster.env["HWLOC_XMLFILE"] = str(node_xml)

    def report(*words):
        return json.loads(cluster.run(*words, "--json", check=False).stdout)

    whole = report("srun", "-c16", "--gres=gpu:2", RVERIFY, "check")
    assert (whole["allocation"][0]["cores"], codes(whole)) == ("0-7", {})
    submit(cluster, "-c10", wait=True)
    part = report("srun", "-c6", "--gres=gpu:1", RVERIFY, "check")
    assert (part["allocation"][0]["cores"], codes(part)) == ("5-7", {})
    submit(cluster, "-c6", "--gres=gpu:2", wait=True)
    assert codes(report(RVERIFY, "slurm", "audit")) == {}
    (node,) = report(RVERIFY, "status", "--slurm")["nodes"]
    assert (node["state"], node["cores"], node["free_cores"]) == ("up", 16, 0)
    cancel_all(cluster)


@pytest.mark.parametrize(
    "line", [ONLY_CPUS, {**ONLY_CPUS, "Sockets": "2", "CoresPerSocket": "8"}], ids=["cpus", "cores"]
)
def test_r_has_the_cores_that_slurmd_binds_to(slurm_cluster, node_xml, monkeypatch, line):
    monkeypatch.setenv("HWLOC_XMLFILE", str(node_xml))  # slurmd takes this for its hardware
    gres = "Name=gpu File={dev}/nvidia[0-1]\n"
    settings = {"TaskPlugin": "task/affinity", "SlurmdDebug": "debug"}
    cluster = slurm_cluster(node_xml, nodes=1, node={**line, "Gres": "gpu:2"}, gres=gres, settings=settings)
    for job, cpus in enumerate((7, 3), 1):
        cluster.run("salloc", "--no-shell", f"-c{cpus}")
        # The step may fail, since this machine need not have those CPUs. slurmd has logged its mask by then.
        cluster.run("srun", f"--jobid={job}", "-n1", f"-c{cpus}", "--cpu-bind=threads", "true", check=False)
        mask = re.search(rf"_lllp_generate_cpu_bind jobid \[{job}\]: .*0x(\w+)", cluster.log())[1]
        bound = load_topology(node_xml).cores_of(IdSet.from_mask(int(mask, 16)))
        r = json.loads(cluster.out(RVERIFY, "slurm", "to-r", job, "--topology", node_xml))
        assert r["execution"]["R_lite"][0]["children"]["core"] == str(bound)
