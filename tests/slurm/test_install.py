"""`slurm install`, and the scripts that it writes, run by hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, reported, rverify, write, xml


@pytest.fixture
def site(tmp_path):
    """A configuration whose own hooks leave a trace."""
    for name in ("prolog-1", "prolog-2", "task"):
        write(tmp_path / name, f"#!/bin/sh\necho {name}\n").chmod(0o755)
    for gpu in range(4):
        (tmp_path / f"nvidia{gpu}").touch()
    write(tmp_path / "gres.conf", f"Name=gpu File={tmp_path}/nvidia[0-3]\n")
    write(tmp_path / "hooks.conf", f"taskprolog={tmp_path}/task  # ours\r\n")
    write(tmp_path / "slurm.conf", f"Prolog={tmp_path}/prolog-*\nInclude hooks.conf\nNodeName=n Gres=gpu:4")
    return tmp_path


def install(site, *flags, machine="two-socket"):
    places = ("--state-dir", site / "tables", "--log", site / "log")
    return reported("slurm", "install", site, "--topology", xml(machine), *places, *flags)["files"]


def hook(site, name, **env):
    env = {"PATH": "/usr/bin:/bin", "SLURMD_NODENAME": "n", **env}
    return subprocess.run([site / "rverify" / name], env=env, capture_output=True, text=True)


def contents(site):
    return {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}


def test_a_dry_run_changes_nothing_and_uninstall_restores_every_byte(site):
    before = contents(site)
    assert len(install(site, "--dry-run")) == 6
    assert contents(site) == before
    install(site)
    assert {file["action"] for file in install(site)} == {"keep"}
    install(site, "--uninstall")
    assert contents(site) == before


def test_the_sites_scripts_keep_running_and_keep_their_say(site):
    install(site)
    assert hook(site, "prolog").stdout == "prolog-2\nprolog-1\n"
    said = hook(site, "task-prolog", CUDA_VISIBLE_DEVICES="2").stdout.splitlines()
    assert ("export UCX_NET_DEVICES=mlx5_2:1" in said, said[-1]) == (True, "task")
    write(site / "prolog-1", "#!/bin/sh\nexit 3\n")
    assert hook(site, "prolog").returncode == 3


def test_the_task_prolog_keeps_the_users_nics_and_never_sets_a_mask(site):
    install(site, machine="l3-scrambled")
    hook(site, "health-check")
    said = hook(site, "task-prolog", ROCR_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES="1").stdout
    assert said.split("\n")[:2] == ["unset CUDA_VISIBLE_DEVICES", "export FI_CXI_DEVICE_NAME=cxi1"]
    assert hook(site, "task-prolog", ROCR_VISIBLE_DEVICES="1", FI_CXI_DEVICE_NAME="mine").stdout.split() == ["task"]


def test_the_task_prolog_reads_a_table_of_version_1(site):
    install(site)
    nics = {"UCX_NET_DEVICES": "mlx5_0:1,mlx5_1:1", "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1"}
    gpus = [{"vendor": "amd", "index": n, "uuid": None, "file": None, "nics": nics if n else {}} for n in (0, 1)]
    (site / "tables").mkdir()
    write(site / "tables/n.json", {"version": 1, "gpus": gpus})
    said = hook(site, "task-prolog", ROCR_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES="1").stdout.splitlines()
    assert said[0] == "unset CUDA_VISIBLE_DEVICES"
    assert {f"export {name}={value}" for name, value in nics.items()} <= set(said)


def test_root_hooks_take_nothing_from_the_jobs_environment(site):
    install(site)
    write(site / "json.py", f"open('{site}/loaded', 'w')")
    hostile = {"PYTHONPATH": str(site), "HWLOC_XMLFILE": str(xml("unequal")), "SLURM_JOB_GPUS": f"$(touch {site}/ran)"}
    assert hook(site, "prolog", **hostile).returncode == 0
    assert len(json.loads((site / "tables/n.json").read_text())["gpus"]) == 4
    assert not {"loaded", "ran", "log"} & {path.name for path in site.iterdir()}


def test_our_own_failure_is_logged_and_fails_nothing(site):
    policy = write(site / "policy.yaml", "mode: pack")
    install(site, "--policy", policy, "--timeout", 1)
    write(policy, "mode: [")
    assert hook(site, "prolog").returncode == 0
    assert "drains nothing" in (site / "log").read_text()
    policy.unlink()
    subprocess.run(["mkfifo", policy], check=True)  # reading it never ends
    assert hook(site, "prolog").returncode == 0
    assert "timed out after 1 s" in (site / "log").read_text()


def test_warn_only_logs_a_missing_gpu(site):
    install(site, "--warn-only", machine="unequal")
    assert hook(site, "prolog", SLURM_JOB_ID="1", SLURM_JOB_GPUS="3").returncode == 0
    assert "gpu-missing: Slurm offers GPU 3" in (site / "log").read_text()


def test_a_hook_that_shares_its_line_is_refused(site):
    write(site / "slurm.conf", "Prolog=/a Epilog=/b\n")
    assert "slurm.conf:1: put Prolog on a line of its own" in rverify("slurm", "install", site, status=2).stderr


@pytest.mark.skipif("RVERIFY_RELEASED" not in os.environ, reason="RVERIFY_RELEASED does not name the last release")
def test_hooks_that_the_release_installed_run_after_an_upgrade(site):
    released, before = Path(os.environ["RVERIFY_RELEASED"]), contents(site)
    flags = ("--topology", xml("unequal"), "--state-dir", site / "tables", "--log", site / "log", "--warn-only")
    subprocess.run([released, "slurm", "install", site, *flags], check=True, capture_output=True)
    for script in (site / "rverify").iterdir():  # as if this version had been installed over it
        text = re.sub(r"\S+/bin/python\S*", sys.executable, script.read_text())
        script.write_text(re.sub(r"\S+(?=/plugins/slurm/task_prolog.py)", str(ROOT / "rverify"), text))
    assert hook(site, "health-check").returncode == 0
    assert "gpu-missing: Slurm offers GPU 3" in (site / "log").read_text()
    assert "export CUDA_DEVICE_ORDER=PCI_BUS_ID" in hook(site, "task-prolog", CUDA_VISIBLE_DEVICES="1").stdout
    install(site, "--uninstall")
    assert before.items() <= contents(site).items()
