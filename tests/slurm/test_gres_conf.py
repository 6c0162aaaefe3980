"""`slurm gres-conf` for a cluster, and for nodes that are not one plain kind."""

import re
import shutil

import pytest
from slurm_support import hybrid_xml, rverify_slurm, slurm_json
from support import codes, limits, rverify, write, xml

from rverify import Card, Gpu, Machine, Topology, parse_policy, synthesize
from rverify.plugins.slurm.slurmd.offer import NodeOffer, default_type


def generated(path, *flags):
    return slurm_json("gres-conf", path, *flags)


def of_machine(tmp_path, machine, *flags):
    return generated(write(tmp_path / "node.xml", synthesize(machine)), *flags)


@pytest.fixture
def dumps(tmp_path):
    folder = tmp_path / "dumps"
    folder.mkdir()
    for host, machine in {"a9": "two-socket", "a10": "two-socket", "a11": "two-socket", "m1": "mig"}.items():
        shutil.copy(xml(machine), folder / f"{host}.xml")
    write(folder / "c1.xml", synthesize(Machine(1, 4)))
    return folder


def test_a_cluster_passes_its_own_lint_and_a_second_run_changes_nothing(dumps, tmp_path):
    policy = {
        "nodes": [{"gpus": [{"type_name": "a100"}]}, {"hosts": "a11", "weight": 9, "gpus": [{"max_sessions": 2}]}]
    }
    flags = ("--policy", write(tmp_path / "policy.yaml", policy), "--slurm-version", "24.11")
    etc = tmp_path / "etc"
    rverify("slurm", "gres-conf", dumps, *flags, "--output-dir", etc)
    shape = "Sockets=2 CoresPerSocket=8"
    assert re.sub(" RealMemory=[0-9]+", "", (etc / "rverify-nodes.conf").read_text()).splitlines()[1:6] == [
        "GresTypes=gpu,shard",
        f"NodeName=a[9-10] {shape} ThreadsPerCore=2 Gres=gpu:a100:4 Weight=10",
        f"NodeName=a11 {shape} ThreadsPerCore=2 Gres=gpu:a100:4,shard:8 Weight=1",
        "NodeName=c1 Sockets=1 CoresPerSocket=4 ThreadsPerCore=1 Weight=10",
        f"NodeName=m1 {shape} ThreadsPerCore=1 Gres=gpu:a100_3g.20gb:3,gpu:a100_2g.10gb:1,gpu:a100_1g.5gb:2,gpu:a100:2 Weight=10",  # noqa: E501
    ]
    needs = re.findall("^#   (.*)", (etc / "gres.conf").read_text(), re.M)
    write(etc / "slurm.conf", "\n".join(needs[:-1]))
    write(etc / "cgroup.conf", needs[-1])
    report = slurm_json("lint", etc, "--topology", dumps, *flags)
    assert set(codes(report, "warning")) == {"shards-split-gpu", "task-prolog-missing"}
    assert {file["action"] for file in generated(dumps, *flags, "--output-dir", etc)["files"]} == {"keep"}


def test_hosts_that_differ_in_memory_get_lines_of_their_own(dumps):
    text = xml("two-socket").read_text()
    for host, change in (("a10", lambda size: size - (1 << 20)), ("a11", lambda size: size * 2)):
        write(dumps / f"{host}.xml", re.sub(r'(?<=local_memory=")\d+', lambda n, f=change: str(f(int(n[0]))), text))
    memory = dict(re.findall(r"NodeName=(a\S+) .*RealMemory=(\d+)", "\n".join(generated(dumps)["slurm_conf"])))
    total = sum(map(int, re.findall(r'local_memory="(\d+)', text))) >> 20
    assert memory == {"a[9-10]": str((total - 2) * 98 // 100), "a11": str(total * 2 * 98 // 100)}


def test_a_file_name_cannot_add_a_setting(dumps):
    shutil.copy(xml("two-socket"), dumps / "x Gres=y.xml")
    assert "cannot be the name of a Slurm node" in rverify_slurm("gres-conf", dumps, status=2).stderr


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("deon Instinct MI50 32GB", "instinct_mi50_32gb"),
        ("Intel(R) Data Center GPU Max 1550", "intel_data_center_gpu_max_1550"),
        ("NVIDIA A100-SXM4-40GB", "nvidia_a100_sxm4_40gb"),
        ("gfx90a", "gfx90a"),
        (None, "amd"),
    ],
)
def test_default_types(model, expected):
    assert default_type(Gpu(0, 0, "amd", model)) == expected


def test_mig_instances_list_all_their_files_and_share_shards_evenly(tmp_path):
    recent = ("--slurm-version", "23.11")
    lines = generated(xml("mig"), "--max-sessions", 2, *recent)["gres_conf"]
    files = "/dev/nvidia0,/dev/nvidia-caps/nvidia-cap12,/dev/nvidia-caps/nvidia-cap13"
    assert (f"Type=3g.20gb MultipleFiles={files} " in lines[0], lines[-1]) == (True, "Name=shard Count=16")
    unequal = generated(xml("mig"), "--policy", write(tmp_path / "policy", limits(2, 1, 1, 1, 3)), *recent)
    assert unequal["gres_conf"][-2:] == ["Name=shard File=/dev/nvidia1 Count=3", "Name=shard File=/dev/nvidia3 Count=1"]
    assert any(warning.startswith("no shards on GPU 0:") for warning in unequal["warnings"])


@pytest.mark.parametrize(("vendor", "gpus"), [("amd", ["0", "1", "2", "3"]), ("intel", ["0-1", "2-3"])])
def test_amds_partitions_have_files_of_their_own_and_intels_tiles_do_not(tmp_path, vendor, gpus):
    lines = of_machine(tmp_path, Machine(cards=[Card(n, vendor, partitions=2) for n in (0, 1)]))["gres_conf"]
    found = [re.search(r"renderD(\d+).* GPU (\S+)", line).groups() for line in lines]
    assert found == [(str(128 + at), ids) for at, ids in enumerate(gpus)]


def test_efficiency_cores_are_left_out(tmp_path):
    result = generated(write(tmp_path / "node.xml", hybrid_xml()))
    assert "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2" in result["slurm_conf"][-1]
    assert " Cores=0-3 " in result["gres_conf"][0]


def test_a_hint_where_numa_nodes_are_nearer_than_sockets(tmp_path):
    def hints(text, *flags):
        return [each for each in generated(write(tmp_path / "n.xml", text), *flags)["warnings"] if "--numa" in each]

    plain = xml("two-socket").read_text()
    one_socket = plain.replace('type="Package"', 'type="Group"')
    assert hints(one_socket) == ["--numa-as-socket would give jobs the 8 cores next to their GPU, and not any of 16"]
    assert hints(plain) == hints(one_socket, "--numa-as-socket") == []


@pytest.mark.parametrize(("name", "expected"), [("a100", "a100_1g.5gb"), ("small", "small")])
def test_a_cards_name_is_not_the_type_of_its_mig_instances(name, expected):
    instance = Gpu(0, 0, "nvidia", "NVIDIA A100-SXM4-40GB", partition=0, profile="1g.5gb")
    policy = parse_policy({"nodes": [{"gpus": [{"type_name": name}]}]})
    assert NodeOffer(Topology(None, (), (instance,)), policy, "n").gpus[0].type == expected
