"""`gres-conf` writes Links= only where Slurm then takes linked GPUs, and lint warns where it does not."""

import re

import pytest
from slurm_support import cancel_all, held_gpus, rverify_slurm, slurm_json, submit
from support import RVERIFY, write, xml

from rverify import Card, Machine, synthesize
from rverify.plugins.slurm.conf import releases

PAIRS = ("-1,1,0,0", "1,-1,0,0", "0,0,-1,1", "0,0,1,-1")
ALL_LINKED = ("-1,2,2,2", "2,-1,2,2", "2,2,-1,2", "2,2,2,-1")


def gres_lines(links, types="aaaa", folder="/dev"):
    lines = (f"Name=gpu Type={types[n]} File={folder}/nvidia{n} Links={links[n]}\n" for n in range(4))
    return "".join(lines)


def link_findings(folder, gres, declared, *flags):
    """Return the findings of lint that are about links, by code."""
    settings = "SelectType=select/cons_tres\nTaskPlugin=task/cgroup\nGresTypes=gpu\n"
    write(folder / "slurm.conf", f"{settings}NodeName=n1 CPUs=4 Gres={declared}\n")
    write(folder / "cgroup.conf", "ConstrainDevices=yes\n")
    write(folder / "gres.conf", gres)
    findings = slurm_json("lint", folder, *flags)["findings"]
    return {finding["code"]: finding for finding in findings if "link" in finding["code"]}


@pytest.mark.parametrize(
    ("release", "mode", "expected"),
    [
        ("22.05", "load", PAIRS),
        ("23.11", "load", PAIRS),
        ("23.11", "priority", ()),
        ("24.05", "load", ()),
        ("25.11", "load", ()),
    ],
)
def test_gres_conf_writes_links_only_where_they_help(release, mode, expected):
    flags = ("--slurm-version", release, "--mode", mode, "--gpu-preference", "0,1,2,3")
    lines = rverify_slurm("gres-conf", xml("two-socket"), *flags).stdout
    assert tuple(re.findall(r"^Name=gpu .*Links=(\S+)", lines, re.MULTILINE)) == expected


@pytest.mark.parametrize(
    ("links", "release", "expected"),
    [(PAIRS, "23.11", []), (PAIRS, "24.05", ["unlinked-gpus-preferred"]), (ALL_LINKED, "24.05", [])],
)
def test_lint_warns_where_slurm_would_choose_unlinked_gpus(tmp_path, links, release, expected):
    assert list(link_findings(tmp_path, gres_lines(links), "gpu:a:4", "--slurm-version", release)) == expected


def test_lint_warns_of_links_that_count_lines_where_slurm_counts_by_type(tmp_path):
    release = ("--slurm-version", "23.11")
    assert link_findings(tmp_path, gres_lines(PAIRS, "aabb"), "gpu:a:2,gpu:b:2", *release) == {}

    finding = link_findings(tmp_path, gres_lines(PAIRS, "aabb"), "gpu:b:2,gpu:a:2", *release)["links-invalid"]
    assert finding["severity"] == "warning"
    assert "gres.conf:3: this GPU has Slurm's index 0, and Links= has its -1 at index 2" in finding["message"]


@pytest.mark.slurm
@pytest.mark.parametrize("request_", ["--gres=gpu:2", "--gpus=2", "--gpus-per-node=2", "-n1 --gpus-per-task=2"])
def test_a_job_of_two_gpus_gets_a_linked_pair(cluster_of_pairs, request_):
    job = submit(cluster_of_pairs, *request_.split(), wait=True)
    held = held_gpus(cluster_of_pairs, job)
    cancel_all(cluster_of_pairs)
    assert held == "0-1"


@pytest.mark.slurm
def test_lint_warns_exactly_when_the_installed_slurm_splits_a_pair(slurm_cluster, pairs_on_one_socket):
    node = {"Gres": "gpu:a:4"}
    cluster = slurm_cluster(pairs_on_one_socket, nodes=1, node=node, gres=gres_lines(PAIRS, folder="{dev}"))
    held = held_gpus(cluster, submit(cluster, "--gres=gpu:2", wait=True))
    warned = "unlinked-gpus-preferred" in cluster.run(RVERIFY, "slurm", "lint", check=False).stdout
    has_the_bug = cluster.version >= releases.LEAST_LINKED_GPUS_FIRST
    assert (held, warned) == (("0,2", True) if has_the_bug else ("0-1", False))


@pytest.fixture(scope="module")
def pairs_on_one_socket(tmp_path_factory):
    machine = Machine(1, 8, cards=[Card(link=pair) for pair in (0, 0, 1, 1)])
    return write(tmp_path_factory.mktemp("dumps") / "pairs.xml", synthesize(machine))


@pytest.fixture(scope="module")
def cluster_of_pairs(module_slurm_cluster, pairs_on_one_socket):
    return module_slurm_cluster(pairs_on_one_socket, nodes=1)
