"""Leases, and rverify's commands, Flux and Slurm within a confined job or around one."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from confinement_support import (
    CONFINING,
    REPORT_LINE,
    REPORTER,
    as_both,
    gpu_files,
)
from driver_support import NvidiaCard
from flux_support import Flux
from support import RVERIFY, codes, write

stress = pytest.mark.stress


LEASE = """
import json, os, subprocess, sys, rverify
with rverify.lease(gpus=int(sys.argv[1])) as held:
    print(json.dumps(held.gpus), flush=True)
    subprocess.run(sys.argv[2:], env=held.env, check=True)
"""


def lease_report(output):
    """Return a lease's GPUs, the GPUs' files that its child opens, and that child's mask."""
    held, report = map(json.loads, output.splitlines())
    return (held, gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"])


@stress
def test_a_lease_is_not_confined(nvidia):
    said = nvidia.run(sys.executable, "-c", LEASE, 1, *REPORTER).stdout
    assert lease_report(said) == ([1], ["nvidia5", "nvidia6", "nvidia7"], "1")


@as_both
def test_a_run_within_a_job(nvidia):
    inner = (RVERIFY, "run", "--gpus", 2, "--", "sh", "-ec", f"{REPORT_LINE}; {RVERIFY} check --json")
    report, checked = nvidia.rverify("run", "-g", 2, "--gpus", "1,2", "--", *inner).stdout.split("\n", 1)
    report = json.loads(report)
    assert (report["job"], gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"]) == ("1.1", ["nvidia5"], "0")
    checked = json.loads(checked)
    assert (checked["findings"], checked["allocation"][0]["gpus"], len(checked["chain"])) == ([], "2", 2)


@as_both
def test_the_children_of_a_job_without_gpus_take_their_own(nvidia, hardware):
    hardware.nvml_says(NvidiaCard(0, ecc=2), NvidiaCard(1, used=15 << 30), NvidiaCard(2))
    child = f"{RVERIFY} run -- sh -ec {shlex.quote(f'{REPORT_LINE}; test ! -c /dev/.rverify/outer/nvidia7')}"
    script = f"{RVERIFY} run -g 0 -- {child}; {REPORT_LINE}"
    of_child, of_driver = map(json.loads, nvidia.shell(script, "-g", 0).splitlines())
    assert (of_child["job"], gpu_files(of_child), of_child["env"]["CUDA_VISIBLE_DEVICES"]) == ("3", ["nvidia5"], "0")
    assert gpu_files(of_driver) == []


@stress
def test_leases_within_a_job(nvidia):
    leasing = ("--", sys.executable, "-c", LEASE, 2, *REPORTER)
    said = nvidia.rverify("run", "-g", 2, "--gpus", "1,2", *leasing).stdout
    assert lease_report(said) == ([2], ["nvidia5", "nvidia6"], "1")
    said = nvidia.rverify("run", "-g", 0, *leasing).stdout
    assert lease_report(said) == ([2], ["nvidia5", "nvidia6", "nvidia7"], "2")
    with_thread = "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()" + LEASE
    done = subprocess.run(nvidia.words("run", "-g", 0, "--", sys.executable, "-c", with_thread, 2), capture_output=True)
    assert b"Take the first lease before any thread starts" in done.stderr


@stress
@pytest.mark.parametrize("gpu_count", [0, 1])
def test_commands_within_a_job_leave_the_shared_state_alone(nvidia, hardware, gpu_count):
    for card in range(3):
        hardware.nvidia_kernel_has(card)
    hardware.nvml_says(NvidiaCard(0, ecc=2), NvidiaCard(1), NvidiaCard(2))
    nvidia.init()
    files = [hardware.folder / "state" / name for name in ("node.json", "health.json")]
    before = [file.read_text() for file in files]
    own_view = write(nvidia.folder / "own-view", "\n".join(NvidiaCard(1).lines()) + "\n" if gpu_count else "")
    script = f"""
        export STAND_IN_NVML={own_view}
        {RVERIFY} check; {RVERIFY} status; {RVERIFY} doctor --hardware-only --forget-removed
        {RVERIFY} init {nvidia.folder}/policy.yaml
    """
    said = nvidia.shell(script, "-g", gpu_count, "--gpus", 1)
    assert "the confinement of job 1 (enforce.devices)" in said
    assert "gpu-lost" not in said + nvidia.rverify("events").stdout
    assert [file.read_text() for file in files] == before


@stress
def test_check_names_a_mask_that_was_overwritten(nvidia):
    said = nvidia.shell(f"CUDA_VISIBLE_DEVICES=1 {RVERIFY} check --json", "--gpus", 1, status=1)
    assert "env-mismatch" in codes(json.loads(said))


@pytest.mark.flux
def test_flux_within_a_job(nvidia):
    task = f"{REPORT_LINE}; {RVERIFY} check --json"
    start = (RVERIFY, "flux", "start", "--", "flux", "run", "-n1", "-g2", "sh", "-ec", task)
    report, checked = nvidia.rverify("run", "-g", 2, "--gpus", "1,2", "--", *start).stdout.split("\n", 1)
    assert json.loads(report)["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    checked = json.loads(checked)
    assert (codes(checked), checked["allocation"][0]["gpus"]) == ({}, "1-2")


def check_under_manager(host, launch):
    """Return a confined job's report and its `check`, where `launch` runs a command in a job with three GPUs."""
    policy = write(host.folder / "on.yaml", CONFINING)
    variables = [f"{name}={os.environ[name]}" for name in ("LD_LIBRARY_PATH", "STAND_IN_NVML", "HWLOC_XMLFILE")]
    task = f"{REPORT_LINE}; {RVERIFY} check --json; {RVERIFY} run -- {REPORT_LINE} >&2"
    run = host.words(
        "run", "--state-dir", host.folder / "inner", "--policy", policy, "--gpus", 2, "--", "sh", "-ec", task
    )
    done = launch("env", *variables, f"RVERIFY_STATE_DIR={host.folder}/inner", *run)
    report, checked = done.stdout.split("\n", 1)
    for each in map(json.loads, (report, done.stderr.splitlines()[-1])):
        assert (gpu_files(each), each["env"]["CUDA_VISIBLE_DEVICES"]) == (["nvidia5"], "0")
    checked = json.loads(checked)
    assert (codes(checked), checked["allocation"][0]["gpus"]) == ({}, "2")
    return [label.split()[0] for label in checked["chain"]]


def test_within_a_job_of_flux(nvidia, flux_instance):
    flux = Flux(flux_instance(write(nvidia.folder / "dump.xml", nvidia.rverify("dump").stdout)))
    nvidia.prefix = ("setpriv", "--bounding-set=-sys_admin")  # Flux knows only root, and this needs a user namespace
    assert check_under_manager(nvidia, lambda *words: flux.run("flux", "run", "-n1", "-g3", *words)) == ["Flux", "job"]


def test_within_a_job_of_slurm(nvidia, slurm_cluster):
    cluster = slurm_cluster(write(nvidia.folder / "dump.xml", nvidia.rverify("dump").stdout), nodes=1)
    nvidia.prefix = ("setpriv", "--bounding-set=-sys_admin")
    nvidia.enter = nvidia.words_to_enter_a_copy()  # the cluster's own namespaces do not show the host's
    assert check_under_manager(nvidia, lambda *words: cluster.run("srun", "--gres=gpu:3", *words)) == ["Slurm", "job"]
