"""The environment that the shell plugin gives a task."""

import json

import pytest
from flux_support import starter
from support import RVERIFY, limits, node, r_dict

from rverify import IdSet, job_environment
from rverify.binding.nics import NicChooser
from rverify.rspec.scheduling import GpuShare, JobShare, NodeShare, with_share

FLUX_OWN = ("FLUX_", "PMI_", "I_MPI_", "OMPI_", "TMPDIR=", "LD_LIBRARY_PATH=")


@pytest.fixture(scope="module")
def flux(module_flux_instance):
    return starter(module_flux_instance)("two-socket", policy=limits(4))


def masks(flux, *options, variable="CUDA_VISIBLE_DEVICES"):
    lines = flux.flux("run", "--label-io", *options, "printenv", variable).split("\n")
    return [line.partition(": ")[2] for line in sorted(lines)]


INHERITED = {
    "HIP_VISIBLE_DEVICES": "7",
    "ZE_AFFINITY_MASK": "5",
    "CUDA_DEVICE_ORDER": "FASTEST_FIRST",
    "CUDA_VISIBLE_DEVICES": "1,0",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "30",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=512M,1=2G,GPU-a0=1M",
}


def run_on(flux, gpus, *command, shares=()):
    """Run a job under an R that the test writes, so that no scheduler has a say in what to expect."""
    r = r_dict(("0", "0", str(IdSet([] if shares else gpus))), hosts=flux.flux("getattr", "hostlist"))
    r["scheduling"] = with_share(None, JobShare((NodeShare(r["execution"]["nodelist"][0], shares),)).to_dict())
    return flux.run("flux", "run", f"--setattr=alloc-bypass.R={json.dumps(r)}", *command, check=False)


@pytest.mark.parametrize("machine", ["two-socket", "mixed-vendor", "partitions", "mig", "bare-pci"])
def test_the_shell_plugin_sets_what_rverify_env_does(start, machine):
    topology, flux = node(machine), start(machine)
    flux.flux("jobtap", "load", "alloc-bypass.so")
    ids = list(topology.gpu_ids)
    for gpus, share, hca, inherited in (
        ([], None, "inf", INHERITED),
        (ids[-1:], None, "closest", {}),
        (ids[:2], GpuShare(0, 1, 4, 1 << 30, caps_threads=True), "inf", INHERITED),
        (ids[1:], None, "closest", INHERITED),
        (ids, GpuShare(0, 3, 4, 1 << 30, caps_threads=True), "inf", INHERITED),
        (ids[:1], GpuShare(0, 1, 18, None, caps_threads=False), "inf", {}),
    ):
        gpus = [gpu for gpu in gpus if not topology.gpu(gpu).is_mig] or gpus[:1]
        held = tuple(share._replace(id=gpu, variable="VGPU" if gpu == 1 else None) for gpu in gpus if share)
        options = ["--env=-*", *(f"--env={name}={value}" for name, value in inherited.items())]
        said = run_on(flux, gpus, *options, f"-Srverify.max_hca={hca}", "/usr/bin/env", shares=held).stdout
        got = dict(line.split("=", 1) for line in said.splitlines() if not line.startswith(FLUX_OWN))
        nics = () if hca == "inf" else NicChooser(topology).choose(gpus, hca)
        shares, selectors = (dict.fromkeys(gpus, share), {1: "VGPU"}) if share else (None, None)
        wanted = job_environment(topology, gpus, nics, shares=shares, selectors=selectors)
        assert got == wanted.apply({"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **inherited})


def test_on_a_mig_node_that_a_job_holds_whole_each_task_gets_what_cuda_can_use_together(start):
    flux, ids = start("mig"), {gpu.uuid: gpu.id for gpu in node("mig").gpus}
    for options, expected in (
        ("-N1 -x", [[4, 7]]),
        ("-N1 -x -n2 -o gpu-affinity=per-task", [[0], [4, 7]]),
        ("-N1 -x -n2 -g1", [[4, 7]] * 2),
        ("-n2 -g1 -o gpu-affinity=per-task", [[4], [7]]),
    ):
        assert [[ids[entry] for entry in mask.split(",")] for mask in masks(flux, *options.split())] == expected
    assert json.loads(flux.flux("run", "-N1", "-x", RVERIFY, "check", "--json"))["findings"] == []
    assert "MIG instance" in flux.run("flux", "run", "-n3", "-g1", "true", check=False).stderr
    assert flux.flux("alloc", "-N1", "printenv", "CUDA_VISIBLE_DEVICES") == ",".join(ids)
    flux.rverify("drain", "--gpus", "4,7")
    assert [ids[mask] for mask in masks(flux, "-N1", "-x", "-n3")] == [0, 1, 5]  # 5 is on the last task's socket


def test_each_task_gets_the_gpu_next_to_its_cores(start):
    flux = start("l3-scrambled")
    assert masks(flux, "-n8", "-c8", "-g1", "-o", "gpu-affinity=per-task", variable="ROCR_VISIBLE_DEVICES") == list(
        "45236701"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-n2 -g2", ["0,1,2,3"] * 2),
        ("-n2 -c8 -g2 -o gpu-affinity=per-task", ["0,1", "2,3"]),
        ("-n2 -g1 --gpu-sessions=1 -o gpu-affinity=per-task", ["0", "1"]),
        ("-N1 --tasks-per-node=3 -o gpu-affinity=per-task", ["0,1", "3", "2"]),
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
    assert masks(flux, "-g1", "--gpu-sessions=1") == ["0"]
