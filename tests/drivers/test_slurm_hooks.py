"""Slurm's health check, over a stand-in driver. It only logs here, so it needs no controller."""

import subprocess
import sys

import pytest
from driver_support import VERSION_MISMATCH, NvidiaCard, pci, uuid
from support import rverify, write


@pytest.fixture
def health_check(hardware, tmp_path):
    """Installs the hooks with these flags. Their script would clear the variables that lead to the stand-in."""
    write(tmp_path / "slurm.conf", "GresTypes=gpu\nNodeName=n Gres=gpu:3\n")
    files = [write(tmp_path / f"nvidia{NvidiaCard(card).minor}", "") for card in range(3)]
    write(tmp_path / "gres.conf", "".join(f"Name=gpu File={file}\n" for file in files))
    hardware.nvidia(3)

    def installed(*flags):
        places = ("--state-dir", tmp_path / "tables", "--log", tmp_path / "log")
        rverify("slurm", "install", tmp_path, "--warn-only", *places, *flags)
        command = [sys.executable, "-m", "rverify.plugins.slurm.hooks", tmp_path / "rverify/hooks.json", "n"]
        return lambda: subprocess.run(command, capture_output=True, text=True, check=True).stderr

    return installed


def test_the_live_driver_overrules_the_nodes_own_dump(hardware, health_check, tmp_path):
    hardware.nvidia(3, gpu0={"ecc": 1})
    said = health_check("--topology", write(tmp_path / "n.xml", rverify("dump").stdout))
    hardware.nvidia(3)
    assert said() == ""
    hardware.nvidia(3, gpu2={"ecc": 1})
    assert "gpu-unhealthy: GPU 2" in said()
    hardware.nvml_says("crash")
    assert "neither drained nor resumed" in said()


def test_the_card_that_is_gone_is_named_at_every_check(hardware, health_check):
    said = health_check()
    assert said() == ""
    hardware.without_the_first_of(3)
    for _ in range(2):
        assert f"rverify: gpu-missing: Stand-in A at {pci(0)} ({uuid(0)}), which was GPU 0, is gone." in said()


def test_under_warn_only_a_broken_driver_is_logged_and_its_job_starts(hardware, health_check, tmp_path):
    health_check()
    hardware.nvml_says(f"refuse {VERSION_MISMATCH}")
    prolog = [sys.executable, "-m", "rverify.plugins.slurm.hooks", tmp_path / "rverify/hooks.json", "n", "7", "0"]
    said = subprocess.run(prolog, capture_output=True, text=True, check=True).stderr
    assert said.startswith("n: rverify: driver-failed: the nvidia driver refused to start")
    assert said.count("\n") == 1  # no drain was tried
