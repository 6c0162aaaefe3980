"""Reading Slurm's configuration, finding its traps, and writing gres.conf."""

import json
from pathlib import Path

import pytest
from slurm_support import rverify_slurm, slurm_json
from support import EVERY_XML, codes, limits, write, xml

from rverify import InputError, formats, load_topology, parse_policy
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.generate.cluster_conf import ClusterConf, Options
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.lint.checks import lint

HEAD = "SelectType=select/cons_tres\nGresTypes=gpu,shard\n"
NODE = "NodeName=n[1-2] Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 Gres=gpu:4"
GPUS = "Name=gpu File=/dev/nvidia[0-1] Cores=0-7\nName=gpu File=/dev/nvidia[2-3] Cores=8-15\n"
SWAPPED = "".join(reversed(GPUS.splitlines(keepends=True)))
SHARDS = "".join(f"Name=shard File=/dev/nvidia{gpu} Count={n}\n" for gpu, n in enumerate((1, 2, 3, 4)))
CONSTRAINED = {"cgroup": "ConstrainDevices=yes", "more": "TaskPlugin=task/cgroup"}


def configured(folder, gres=GPUS, node=NODE, more="", cgroup="", head=HEAD):
    write(folder / "gres.conf", gres)
    write(folder / "cgroup.conf", cgroup)
    return str(write(folder / "slurm.conf", f"{head}{more}\n{node}\n"))


def found(conf, machine="two-socket", policy=None, version=None):
    """Return the codes of lint's findings. Those of warnings end in a question mark."""
    report = lint(SlurmConf(conf), machine and load_topology(xml(machine)), policy and parse_policy(policy), version)
    return {f"{finding.code}?" if finding.severity == "warning" else finding.code for finding in report.findings}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, ""),
        ({"head": ""}, "gres-type-missing"),
        ({"node": NODE.replace("gpu:4", "gpu:5")}, "gres-count-mismatch"),
        ({"node": NODE.replace("gpu:4", "gpu:a100:4")}, "gres-type-mismatch"),
        ({"gres": GPUS + SHARDS, "node": NODE + ",shard:10"}, ""),
        ({"gres": GPUS + SHARDS, "node": NODE + ",shard:t:10"}, "shard-counts-ignored gres-type-mismatch"),
        (
            {"gres": "Name=gpu File=/dev/nvidia[0-3]\n" + SHARDS, "node": NODE + ",shard:10"},
            "shard-counts-ignored cores-not-given?",
        ),
        ({"gres": GPUS + "Name=shard File=/dev/nvidia9 Count=1", "node": NODE + ",shard:1"}, "shard-without-gpu"),
        ({"head": "SelectType=select/linear\nGresTypes=gpu,shard\n", "node": NODE + ",shard:8"}, "needs-cons-tres"),
        ({"gres": "Name=gpu Count=4"}, "gpu-without-file"),
        ({"gres": GPUS.replace("[2-3]", "[1-2]")}, "file-listed-twice"),
        ({"gres": GPUS.replace("0-7", "0-3")}, "cores-split-socket"),
        ({"gres": GPUS.replace("8-15", "8-15,24-31")}, "cores-out-of-range"),
        ({"gres": GPUS.replace("8-15", "0-7")}, "cores-not-local"),
        ({"gres": SWAPPED}, "gpu-order-unsafe gpu-order-ignored?"),
        ({"gres": SWAPPED, **CONSTRAINED}, "gpu-order-ignored?"),
        ({"gres": "AutoDetect=nvml\n" + SWAPPED}, "gpu-order-ignored?"),
        ({"cgroup": "constraindevices=YES", "more": "TaskPlugin=task/none"}, "devices-not-constrained?"),
        ({"gres": GPUS.replace("[2-3]", "[2-4]"), "node": NODE.replace("gpu:4", "gpu:5")}, "gpu-missing"),
        ({"node": NODE.replace("Sockets=2", "Sockets=4")}, "core-missing"),
        ({"node": ""}, "no-nodes?"),
    ],
)
def test_traps(tmp_path, files, expected):
    assert found(configured(tmp_path, **files)) == set(expected.split())


def test_a_split_socket_is_an_error_only_from_24_11(tmp_path):
    conf = configured(tmp_path, GPUS.replace("0-7", "0-3"))
    assert (found(conf, version=(22, 5)), found(conf, version=(24, 11))) == (
        {"cores-split-socket?"},
        {"cores-split-socket"},
    )


def test_amd_masks_stack_and_l3_caches_can_be_sockets(tmp_path):
    node, gres = "NodeName=n CoresPerSocket=64 Gres=gpu:1", "Name=gpu File=/dev/dri/renderD128 Cores=48-55"
    assert found(configured(tmp_path, gres, node), "l3-scrambled") == {
        "cores-split-socket",
        "masks-stack?",
        "gpu-extra?",
    }
    repaired = configured(tmp_path, gres + " Flags=amd_gpu_env", node, "SlurmdParameters=l3cache_as_socket")
    assert found(repaired, "l3-scrambled", version=(24, 11)) == {"gpu-extra?", "cores-split-socket"}
    write(
        tmp_path / "slurm.conf", Path(repaired).read_text().replace("CoresPerSocket=64", "Sockets=8 CoresPerSocket=8")
    )
    assert found(repaired, "l3-scrambled") == {"gpu-extra?"}


def test_disagreement_with_the_policy(tmp_path):
    conf = configured(tmp_path, GPUS + SHARDS, NODE + ",shard:10")
    assert found(conf, policy=limits(1, 2, 3, 4, mode="priority")) == set()
    report = slurm_json("lint", conf, "--max-sessions", "1,2,3,9", "--mode", "priority", status=1)
    assert codes(report) == {"policy-mismatch": "3"}
    assert "prefers 3, 0, 1, 2" in rverify_slurm("lint", conf, "--gpu-preference", 3, status=1).stdout


def test_the_files_are_read_as_slurm_reads_them(tmp_path):
    write(
        tmp_path / "nodes.c1",
        "nodename=default sockets=2 \\\n  corespersocket=8 # two\\\nNODENAME=r[1-2]n[01-02] gres=gpu:4",
    )
    conf = SlurmConf(configured(tmp_path, "NodeName=r1n[01-02] " + GPUS, "INCLUDE nodes.%c", "ClusterName=C1"))
    assert {host: (node.sockets, node.cores_per_socket) for host, node in conf.nodes.items()} == dict.fromkeys(
        ("r1n01", "r1n02", "r2n01", "r2n02"), (2, 8)
    )
    reordered, lacking = lint(conf).errors
    assert reordered.message.startswith("r1n[01-02]: gres.conf:2: Slurm lists the GPUs as 2, 3, 0, 1")
    assert lacking.message.startswith("r2n[01-02]: nodes.c1:3 has gpu:4, and gres.conf has 2")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Include slurm.conf", "slurm.conf:4: Include slurm.conf includes itself"),
        ("Include absent", "there is no file"),
        ("NodeName=a Sockets=two", "slurm.conf:4: sockets must be a positive number"),
        ("NodeName=a[1-", "brackets do not match"),
        ("NodeName=a[1-9999]b[1-9999]", "limit of 100,000"),
        ('NodeName="a Sockets=2"', "NodeName must name hosts"),
        ("just words", "expected Key=Value"),
    ],
)
def test_bad_config(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        SlurmConf(configured(tmp_path, node=text))


@pytest.mark.parametrize("path", EVERY_XML, ids=lambda path: path.stem)
def test_what_gres_conf_writes_passes_lint(tmp_path, path):
    topology = load_topology(path)
    if not topology.gpus or not topology.cores:
        pytest.skip("has no GPUs or no cores")
    policy = parse_policy(limits(3, mode="priority", nodes=[{"gpus": [{"ids": topology.gpu_ids.last, "priority": 1}]}]))
    written = ClusterConf({"n": topology}, policy, SiteConf(), Options()).printed()
    conf = configured(tmp_path, written.text(), "\n".join(written.slurm_conf), cgroup=written.cgroup_conf[0], head="")
    left_out = any("left out" in warning for warning in written.warnings)
    assert lint(SlurmConf(conf), topology, None if left_out else policy).errors == ()


def test_gres_conf_names_what_slurm_cannot_honour(tmp_path):
    gpu = {"memory": "8G", "max_foreign_memory": "1G", "job_types": ["a"]}
    node = {"group": "rack1", "max_sessions": 3, "job_types": ["a"], "resources": {"scratch": "1T"}, "gpus": [gpu]}
    policy = {
        "mode": "dense",
        "job_types": {"a": {}},
        "gpu_resources": {"example.com/gpu": {}},
        "queue": {"order": "priority"},
        "mps_threads": True,
        "users": [{"max_gpus": 1}],
        "default_sessions": 1,
        "enforce": {"idle": "2h"},
        "nodes": [node],
    }
    flags = ("--policy", write(tmp_path / "p", policy), "--slurm-version", "23.11")
    done = rverify_slurm("gres-conf", xml("two-socket"), *flags)
    refused = "\n".join(line for line in done.stderr.splitlines() if "Slurm cannot honour" in line)
    assert [key for key in (*policy, *node, *gpu) if key not in refused] == ["nodes", "gpus"]
    assert "Name=gpu Type=synthetic_gpu File=/dev/nvidia2 Cores=8-15 Links=0,0,-1,1 Flags=nvidia_gpu_env" in done.stdout

    # Every other key has a row in docs/slurm-placement.md, or only selects what a rule is for.
    honoured = {"max_hca_per_gpu", "weight", "nics", "enabled", "priority", "type_name", "session_memory"}
    schema = Path(formats.__file__).with_name("schemas").joinpath("policy.schema.json").read_text()
    top = json.loads(schema)["properties"]
    of_nodes = top["nodes"]["items"]["properties"]
    keys = {*top, *of_nodes, *of_nodes["gpus"]["items"]["properties"]}
    assert keys - {*policy, *node, *gpu} == {*honoured, "version", "hosts", "ids", "model", "vendor"}


def test_a_model_name_cannot_add_a_line(tmp_path):
    hostile = write(tmp_path / "n.xml", xml("two-cpu").read_text().replace("Synthetic GPU", "x&#10;Name=evil File=/ #"))
    assert "Name=evil" not in rverify_slurm("gres-conf", hostile).stdout


@pytest.mark.parametrize(
    ("value", "version", "is_refused"),
    [
        ("CR_Core,LL_SHARED_GRES", (23, 2), True),
        ("cr_core,ll_shared_gres", (23, 11), False),
        ("CR_Core_Memory,ENFORCE_BINDING_GRES", (22, 5), True),
        ("CR_Socket,CR_ALLOCATE_FULL_SOCKET", (23, 2), True),
        ("CR_Core_Memroy", None, True),
        ("CR_Core,CR_Memory", None, True),
        ("CR_CPU,CR_ONE_TASK_PER_CORE", None, True),
        ("LL_SHARED_GRES", None, True),
    ],
)
def test_select_parameters_that_stop_slurm(tmp_path, value, version, is_refused):
    conf = configured(tmp_path, more=f"SelectTypeParameters={value}")
    assert found(conf, version=version) == ({"select-parameter-invalid"} if is_refused else set())


@pytest.mark.parametrize(
    ("key", "first", "second", "expected"),
    [
        ("SelectTypeParameters", "CR_Core_Memory", "CR_Core,LL_SHARED_GRES", "setting-overridden"),
        ("SelectTypeParameters", "CR_Core,CR_LLN", "CR_Core", "setting-overridden"),
        ("SelectTypeParameters", "CR_CPU_Memory", "CR_Core_Memory", "setting-overridden?"),
        ("SelectTypeParameters", "CR_Core_Memory", "cr_core_memory,LL_SHARED_GRES", ""),
        ("GresTypes", "gpu,shard,nvme", "gpu,shard", "setting-overridden"),
        ("TaskPlugin", "task/affinity", "task/cgroup", "setting-overridden"),
        ("TaskPlugin", "affinity", "task/cgroup,task/affinity", "task-prolog-missing?"),
        ("SlurmdParameters", "config_overrides", "numa_node_as_socket", "setting-overridden"),
    ],
)
def test_a_later_line_that_drops_a_value(tmp_path, key, first, second, expected):
    write(tmp_path / "later.conf", f"{key}={second}\n")
    assert found(configured(tmp_path, more=f"{key}={first}\nInclude later.conf")) == set(expected.split())


def test_mode_load_is_not_asked_of_a_release_that_dies_of_it(tmp_path):
    conf = configured(tmp_path, GPUS + SHARDS, NODE + ",shard:10")
    assert found(conf, policy=limits(1, 2, 3, 4), version=(22, 5)) == set()
    assert found(conf, policy=limits(1, 2, 3, 4), version=(23, 11)) == {"policy-mismatch?"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"more": "TaskPlugin=task/cgroup\u00a0"}, "bad-syntax"),
        ({"gres": GPUS.replace(" Cores=0-7", "\u00a0Cores=0-7")}, "bad-syntax"),
        ({"cgroup": "ConstrainDevices=on"}, "bad-syntax"),
        ({"cgroup": "ConstrainDevices: yes"}, "bad-syntax"),
        (
            {"gres": SWAPPED, "cgroup": "ConstrainDevices=yes"},
            "gpu-order-unsafe gpu-order-ignored? devices-not-constrained?",
        ),
    ],
)
def test_what_slurm_reads_in_another_way_than_it_looks(tmp_path, files, expected):
    assert found(configured(tmp_path, **files)) == set(expected.split())


def test_a_lone_carriage_return_does_not_end_a_comment(tmp_path):
    conf = SlurmConf(configured(tmp_path, cgroup="# pasted\rConstrainDevices=yes\n"))
    assert not conf.constrains_devices


def test_lines_are_counted_by_their_line_feeds(tmp_path):
    conf = SlurmConf(configured(tmp_path, head=HEAD.replace("\n", "\r\r\n")))
    assert conf.lines_of("grestypes")[0].place == "slurm.conf:2"


def test_numbers_and_hostlists_are_read_as_slurm_reads_them(tmp_path):
    conf = SlurmConf(configured(tmp_path, node="NodeName=n[01-02,5] Sockets=0x2 CoresPerSocket=010"))
    assert {host: node.cores for host, node in conf.nodes.items()} == {"n01": 16, "n02": 16, "n5": 16}


@pytest.mark.parametrize("version", ["2024.11", "24.1", "24.115", "24"])
def test_a_release_that_is_none_is_refused(tmp_path, version):
    said = rverify_slurm("lint", configured(tmp_path), "--slurm-version", version, status=2).stderr
    assert "expected a release such as 24.11" in said
