"""A display card, or a processor's own graphics, gets no line in gres.conf, and no job's mask selects it."""

import json

import pytest
from slurm_support import dgx_station_xml, do_as_told, held_gpus, replace_dump, ryzen_xml, submit
from support import RVERIFY, codes, reported, rverify, write

from rverify import Card

MACHINES = {
    "dgx-station": dgx_station_xml(),
    "ryzen-and-nvidia": ryzen_xml(Card()),
    "ryzen-and-radeons": ryzen_xml(Card(0, "amd"), Card(0, "amd")),
}


def listed_gpus(path, *flags):
    return [line.split()[-1] for line in reported("slurm", "gres-conf", path, *flags)["gres_conf"] if "=gpu" in line]


def test_a_display_card_is_listed_only_if_the_policy_enables_it(tmp_path):
    node = write(tmp_path / "n.xml", dgx_station_xml())
    assert listed_gpus(node) == listed_gpus(node, "--max-sessions", 2) == ["0", "1", "2", "4"]
    policy = write(tmp_path / "policy.yaml", {"nodes": [{"gpus": [{"ids": 3, "enabled": True}]}]})
    assert "3" in listed_gpus(node, "--policy", policy)


@pytest.mark.stress
@pytest.mark.parametrize("machine", MACHINES)
def test_lint_asks_for_the_hooks_only_where_the_masks_need_them(tmp_path, machine):
    node = write(tmp_path / "n.xml", MACHINES[machine])
    do_as_told(tmp_path, rverify("slurm", "gres-conf", node, "--output-dir", tmp_path).stdout)
    lint = ("slurm", "lint", tmp_path, "--topology", node, "--mode", "load")
    found = [finding["code"] for finding in reported(*lint)["findings"]]
    assert found == ([] if machine == "ryzen-and-nvidia" else ["gpu-skipped"])
    if machine.endswith("nvidia"):
        assert reported("slurm", "lint", tmp_path)["findings"] == []
    rverify("slurm", "install", tmp_path)
    assert reported(*lint)["findings"] == []


@pytest.mark.parametrize("constrain", [False, True])
@pytest.mark.parametrize(
    ("machine", "variable", "gpus", "display"),
    [
        ("dgx-station", "CUDA_VISIBLE_DEVICES", [0, 1, 2, 4], 3),
        ("ryzen-and-radeons", "ROCR_VISIBLE_DEVICES", [1, 2], 0),
    ],
)
def test_each_job_sees_the_card_that_slurm_booked(slurm_cluster, tmp_path, machine, variable, gpus, display, constrain):
    node = write(tmp_path / "node.xml", MACHINES[machine])
    cluster = slurm_cluster(node, nodes=1, hooks=True, constrain_devices=constrain)
    assert cluster.out("srun", f"--gres=gpu:{len(gpus)}", "printenv", variable) == ",".join(map(str, gpus))
    for gpu in gpus:
        job = submit(cluster, "--gres=gpu:1", script=f"echo ${variable} > new; mv new mask{gpu}; sleep 600")
        cluster.wait_until((cluster.folder / f"mask{gpu}").exists, "the job")
        assert held_gpus(cluster, job) == str(gpu)
        # Under the cgroup, only the job's card and the display card open.
        expected = str(sorted([gpu, display]).index(gpu) if constrain else gpu)
        assert (cluster.folder / f"mask{gpu}").read_text().strip() == expected
        assert cluster.out("srun", f"--jobid={job}", "printenv", variable) == expected
    check = cluster.run("srun", f"--jobid={job}", RVERIFY, "check", "--topology", node, "--json", check=False).stdout
    assert json.loads(check)["findings"] == []
    assert json.loads(cluster.out(RVERIFY, "slurm", "audit", "--json"))["findings"] == []
    assert not (cluster.folder / "hooks.log").exists()


@pytest.mark.parametrize("constrain", [False, True])
def test_without_the_hooks_check_finds_the_wrong_mask_and_run_corrects_it(slurm_cluster, tmp_path, constrain):
    node = write(tmp_path / "node.xml", dgx_station_xml())
    cluster = slurm_cluster(node, nodes=1, constrain_devices=constrain)
    submit(cluster, "--gres=gpu:3", wait=True)
    step = ("srun", "--gres=gpu:1", "env", f"HWLOC_XMLFILE={node}", RVERIFY)
    assert codes(json.loads(cluster.run(*step, "check", "--json", check=False).stdout))
    mask = cluster.out(*step, "run", "--state-dir", tmp_path / "state", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert mask == ("1" if constrain else "4")


def test_a_display_card_that_goes_drains_nothing(slurm_cluster, tmp_path):
    cluster = slurm_cluster(write(tmp_path / "node.xml", ryzen_xml(Card())), nodes=1, hooks=True)
    without = cluster.out(RVERIFY, "restrict", cluster.node_xml("node0"), "--cores", "0-7", "--gpus", "1")
    replace_dump(cluster, "node0", without)
    assert cluster.out("srun", "--gres=gpu:1", "printenv", "CUDA_VISIBLE_DEVICES") == "0"
    assert not (cluster.folder / "hooks.log").exists()
