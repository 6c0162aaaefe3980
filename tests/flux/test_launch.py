"""The shell plugin, and the ways of loading the plugins."""

import json
import subprocess

import pytest
from flux_support import starter
from support import RVERIFY, limits, node, reported, rverify, xml

from rverify import FluxInstance, job_environment
from rverify.binding.environment import Share
from rverify.binding.nics import NicChooser

OURS = ("CUDA_", "ROCR_", "HIP_", "ZE_", "UCX_", "NCCL_", "FI_CXI", "VGPU")


@pytest.fixture(scope="module")
def flux(module_flux_instance):
    return starter(module_flux_instance)("two-socket", policy=limits(4))


def masks(flux, *options, variable="CUDA_VISIBLE_DEVICES"):
    lines = flux.flux("run", "--label-io", *options, "printenv", variable).split("\n")
    return [line.partition(": ")[2] for line in sorted(lines)]


@pytest.mark.parametrize("machine", ["two-socket", "mixed-vendor", "partitions"])
def test_the_shell_plugin_sets_what_rverify_env_does(start, machine):
    topology = node(machine)
    flux = start(machine, policy=limits(4, gpu_resources={"example.com/v": {"ids": 1, "variable": "VGPU"}}))
    for count, sessions, hca in (
        (0, None, "inf"),
        (1, None, "closest"),
        (2, 1, "inf"),
        (3, None, "closest"),
        (4, 3, "inf"),
    ):
        options = [f"-g{count}"] * bool(count) + [f"--gpu-sessions={sessions}", "--gpu-memory=1G"] * bool(sessions)
        job = flux.flux("submit", "--env=HIP_VISIBLE_DEVICES=7", f"--gpu-max-hca={hca}", *options, "env", "-0")
        got = dict(
            entry.split("=", 1) for entry in flux.flux("job", "attach", job).split("\0") if entry.startswith(OURS)
        )
        record = flux.r(job).get("scheduling", {}).get("rverify", {"hosts": {"": [{"gpus": []}]}})
        gpus = [gpu["id"] for gpu in next(iter(record["hosts"].values()))[0]["gpus"]]
        nics = () if hca == "inf" else NicChooser(topology).choose(gpus, hca)
        shares = dict.fromkeys(gpus, Share(sessions, 4, 1 << 30)) if sessions else None
        wanted = job_environment(topology, gpus, nics, shares=shares, selectors={1: "VGPU"})
        assert len(gpus) == count
        assert got == wanted.apply(
            {
                "HIP_VISIBLE_DEVICES": "7",
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
                "CUDA_VISIBLE_DEVICES": got.get("CUDA_VISIBLE_DEVICES", ""),
            }
        )


def test_each_task_gets_the_gpu_next_to_its_cores(start):
    flux = start("l3-scrambled")
    assert masks(flux, "-n8", "-c8", "-g1", "-o", "gpu-affinity=per-task", variable="ROCR_VISIBLE_DEVICES") == list(
        "45236701"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-n2 -g2", ["0,1,2,3"] * 2),
        ("-n2 -g2 -o gpu-affinity=per-task", ["0,1", "2,3"]),
        ("-n2 -g1 --gpu-sessions=1 -o gpu-affinity=per-task", ["0", "1"]),
        ("-N1 --tasks-per-node=3 -o gpu-affinity=per-task", ["0", "1,3", "2"]),
        ("-N1 --tasks-per-node=8 -o gpu-affinity=per-task", list("01012323")),
        ("-n2 -g1 -o gpu-affinity=map:1;0", ["1", "0"]),
        ("-n1", ["-1"]),
        ("-n1 -g1 --gpu-sessions=1 --env=-* --env=PATH", ["0"]),
        ("-n1 -g1 -o gpu-affinity=off --env=CUDA_VISIBLE_DEVICES=mine", ["mine"]),
    ],
)
def test_masks(flux, options, expected):
    assert masks(flux, *options.split()) == expected


def test_each_task_gets_its_own_nic(flux):
    options = ("-n2", "-g1", "-o", "gpu-affinity=per-task", "--gpu-max-hca=1")
    assert masks(flux, *options, variable="NCCL_IB_HCA") == ["=mlx5_0:1", "=mlx5_1:1"]


def test_a_constrained_instance_counts_within_the_allocation(start):
    """The variable is what Flux's job-exec sets after 0.88; the job shells inherit it from the broker."""
    flux = start("two-socket", policy=limits(4), env={"FLUX_EXEC_CONSTRAINED_RESOURCES": "1"})
    flux.start("-n1", "-g2")
    assert flux.flux("run", "-n1", "-g2", "sh", "-c", f"{RVERIFY} check >&2 && printenv CUDA_VISIBLE_DEVICES") == "0,1"
    nested = "flux submit -g1 --wait-event=start sleep 99 >&2; flux run -g1 printenv CUDA_VISIBLE_DEVICES"
    unset = "--env=-FLUX_EXEC_CONSTRAINED_RESOURCES"
    assert flux.flux("alloc", "-n2", "-g1", unset, "sh", "-c", nested) == "1"
    assert (
        "device cgroup would deny it" in flux.run("flux", "run", "-g1", "--gpu-sessions=1", "true", check=False).stderr
    )


needs_flux = pytest.mark.skipif(bool(FluxInstance.missing()), reason=FluxInstance.missing() or "")


@needs_flux
def test_flux_env_makes_any_flux_start_load_the_plugins():
    script = f'eval "$({RVERIFY} flux env)"; ' * 2 + "echo $FLUX_CLI_PLUGINPATH; flux start flux module list"
    said = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
    assert "sched-rverify" in said
    assert ":" not in said.partition("\n")[0]


@needs_flux
def test_flux_start_passes_on_the_exit_status():
    rverify("flux", "start", "--topology", xml("two-socket"), "--", "sh", "-c", "exit 7", status=7)


def test_flux_install(flux_instance, tmp_path):
    if FluxInstance.missing():
        pytest.skip(FluxInstance.missing())
    planned = reported("flux", "install", "--root", tmp_path, "--dry-run")["files"]
    assert (len(planned), list(tmp_path.iterdir())) == (5, [])
    rverify("flux", "install", "--root", tmp_path)
    assert {file["action"] for file in reported("flux", "install", "--root", tmp_path)["files"]} == {"keep"}

    def folder(name, up=0):
        return str(next(tmp_path.rglob(name)).parents[up])

    # A stock instance that searches the installed files, as a system instance searches its own directories.
    installed = {
        "FLUX_MODPROBE_PATH_APPEND": folder("rverify.toml", 1),
        "FLUX_MODULE_PATH_PREPEND": folder("sched-rverify.py"),
        "FLUX_CLI_PLUGINPATH": folder("rverify_gpu.py"),
        "FLUX_SHELL_RC_PATH": folder("rverify.lua"),
    }
    instance = flux_instance(xml("partitions"), policy=limits(2), plugins=False, env=installed)
    assert instance.out("flux", "run", "-g1", "--gpu-sessions=2", "printenv", "ROCR_VISIBLE_DEVICES") == "0"
    assert json.loads(instance.out(RVERIFY, "status", "--json"))["gpus"][0]["max_sessions"] == 2
    instance.stop()
    rverify("flux", "install", "--root", tmp_path, "--uninstall")
    assert not [path for path in tmp_path.rglob("*rverify*") if "__pycache__" not in path.parts]
