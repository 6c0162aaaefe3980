"""A confined job can open only its own GPUs' device files, and its masks count only those."""

import json
import os

import pytest
from confinement_support import (
    CONTROL_FILES,
    REPORT_LINE,
    as_both,
    gpu_files,
    hold,
)
from driver_support import Instance, NvidiaCard, pci, uuid
from runtime_support import amd_cards, intel_cards, mps_daemon
from support import RVERIFY, codes, write

from rverify import Card, Machine, synthesize

stress = pytest.mark.stress


def add_drm_nodes(host, hardware, card, number):
    for name in (f"card{number}", f"renderD{128 + number}"):
        hardware.write(f"sys/bus/pci/devices/{pci(card)}/drm/{name}/dev")
        host.add_devices(f"dri/{name}")


@as_both
def test_nvidia(nvidia, hardware):
    for card in range(3):
        add_drm_nodes(nvidia, hardware, card, card)
        nvidia.add_link(f"dri/by-path/pci-{pci(card)}-render", f"../renderD{128 + card}")
        nvidia.add_link(f"char/195:{7 - card}", f"../nvidia{7 - card}")
    nvidia.add_devices("nvidia0", "dri/card9")  # cards that the topology does not have
    nvidia.add_devices("video/first", same_as="nvidia7")
    nvidia.add_devices("video/second", same_as="nvidia6")
    nvidia.add_devices("infiniband/uverbs0", "fuse")
    listed, report = nvidia.shell(f"ls /dev/dri/by-path; {REPORT_LINE}", "--gpus", 1).splitlines()
    assert listed == f"pci-{pci(1)}-render"
    report = json.loads(report)
    own = ["char/195:6", f"dri/by-path/{listed}", "dri/card1", "dri/renderD129", "nvidia6", "video/second"]
    assert report["opens"] == sorted([*own, *CONTROL_FILES, "infiniband/uverbs0", "fuse"])
    assert report["env"] == {"CUDA_VISIBLE_DEVICES": "0", "NVIDIA_VISIBLE_DEVICES": uuid(1)}


def test_several_gpus_and_none(nvidia):
    report = nvidia.report("-g", 2, "--gpus", "0,2")
    assert (gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"]) == (["nvidia5", "nvidia7"], "0,1")
    report = nvidia.report("-g", 0)
    assert (gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"]) == ([], "-1")


@stress
def test_indexes_keep_the_order_of_the_tasks(host, hardware):
    amd_cards(hardware, 4)
    hardware.kfd_has((2, 0), (3, 0), (0, 0), (1, 0))  # ROCr counts the second socket's cards first
    host.rverify("init")
    flags = ("--tasks", 2, "--cores", 1, "--gpus", "1,3")
    assert host.report(*flags)["env"]["ROCR_VISIBLE_DEVICES"] == "3,1"
    host.init()
    assert host.report(*flags)["env"]["ROCR_VISIBLE_DEVICES"] == "1,0"


@stress
def test_jobs_that_share_a_gpu_and_a_gpu_that_is_disabled(nvidia):
    nvidia.init(nodes=[{"gpus": [{"enabled": False}, {"ids": 2, "enabled": True, "max_sessions": 2}]}])
    with hold(nvidia):
        report = nvidia.report("--gpu-memory", "1G")
    assert gpu_files(report) == ["nvidia5"]
    assert report["env"]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=1024M"


def test_mig(host, hardware):
    instances = (Instance(1, "1g.5gb"), Instance(2, "1g.5gb"))
    hardware.nvidia(2, gpu0={"mig": instances})
    add_drm_nodes(host, hardware, 0, 0)
    host.add_devices("nvidia7", "nvidia6", *(f"nvidia-caps/nvidia-cap{minor}" for minor in (1, 2, 957, 958, 966, 967)))
    host.init()
    # As the real one does, NVML lists only the instance that the job can open.
    own_view = write(host.folder / "own-view", "\n".join(NvidiaCard(0, mig=instances[1:]).lines()) + "\n")
    inside = f"export STAND_IN_NVML={own_view}; {REPORT_LINE}; {RVERIFY} check --json; {RVERIFY} status >/dev/null"
    report, checked = host.shell(inside, "--gpus", 1).split("\n", 1)
    report = json.loads(report)
    assert report["opens"] == ["nvidia-caps/nvidia-cap966", "nvidia-caps/nvidia-cap967", "nvidia7"]
    assert report["env"]["CUDA_VISIBLE_DEVICES"] == instances[1].uuid(0)
    assert codes(json.loads(checked)) == {}
    assert "gpu-lost" not in host.rverify("events").stdout


def test_amd_partitions(host, hardware):
    amd_cards(hardware, 2, partitions=2)
    for number in range(4):
        host.add_devices(f"dri/card{number}", f"dri/renderD{128 + number}")
        hardware.write(f"sys/class/drm/renderD{128 + number}/device/drm/card{number}/dev")
    host.add_devices("kfd")
    host.init()
    report, checked = host.shell(f"{REPORT_LINE}; {RVERIFY} check --json", "--gpus", 3).split("\n", 1)
    report = json.loads(report)
    assert report["opens"] == ["dri/card3", "dri/renderD131", "kfd"]
    assert report["env"] == {"ROCR_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0", "AMD_VISIBLE_DEVICES": "3"}
    assert codes(json.loads(checked)) == {}


def test_intels_tiles_share_a_file(host, hardware):
    intel_cards(hardware, 2, tiles=2)
    for card in range(2):
        add_drm_nodes(host, hardware, card, card)
    host.init()
    report, checked = host.shell(f"{REPORT_LINE}; {RVERIFY} check --json", "--gpus", 3).split("\n", 1)
    report = json.loads(report)
    assert (report["opens"], report["env"]) == (["dri/card1", "dri/renderD129"], {"ZE_AFFINITY_MASK": "1"})
    assert codes(json.loads(checked)) == {}


@stress
def test_mixed_vendors(host, hardware):
    cards = [Card(0, vendor, "Bare", bare=True) for vendor in ("nvidia", "amd", "amd")]
    write(hardware.folder / "hwloc.xml", synthesize(Machine(1, 2, cards=cards)))
    hardware.nvml_says(NvidiaCard(0))
    hardware.kfd_has((1, 0), (2, 0))
    for card in (1, 2):
        hardware.on_bus(card, "0x1002", "amdgpu")
        add_drm_nodes(host, hardware, card, card - 1)
    host.add_devices("nvidia7")
    host.init()
    assert gpu_files(host.report("--resource", "nvidia")) == ["nvidia7"]
    (last_amd,) = (gpu["id"] for gpu in host.ask("show")["gpus"] if gpu["pci"] == pci(2))
    report = host.report("--gpus", last_amd)
    assert gpu_files(report) == ["dri/card1", "dri/renderD129"]
    assert (report["env"]["ROCR_VISIBLE_DEVICES"], report["env"]["CUDA_VISIBLE_DEVICES"]) == ("0", "-1")


@stress
def test_a_jetson(host, hardware):
    hardware.hwloc_sees(0)
    hardware.write("dev/nvgpu/igpu0/ctrl")
    files = ["dri/renderD128", "nvgpu/igpu0/as", "nvgpu/igpu0/ctrl", "nvhost-gpu"]
    host.add_devices(*files, "nvmap")
    host.init()
    assert host.report()["opens"] == [*files, "nvmap"]
    assert host.report("-g", 0)["opens"] == ["nvmap"]


@stress
def test_the_minor_of_this_boot_counts_and_not_a_dumps(nvidia, hardware):
    dump = write(nvidia.folder / "dump.xml", nvidia.rverify("dump").stdout.replace("/dev/nvidia6", "/dev/nvidia5"))
    nvidia.init("--topology", dump)
    assert gpu_files(nvidia.report("--gpus", 1)) == ["nvidia6"]


@stress
@pytest.mark.parametrize(("served", "is_client"), [(None, True), ("1,2", True), ("0", False)])
def test_under_an_mps_daemon(nvidia, monkeypatch, served, is_client):
    nvidia.prefix = ()  # a user in a namespace could not read the daemon's mask
    with mps_daemon(nvidia.folder / "mps", served) as variables:
        monkeypatch.setenv(*variables.popitem())
        env = nvidia.report("--gpus", 1)["env"]
    assert env["CUDA_VISIBLE_DEVICES"] == uuid(1)
    assert (env["CUDA_MPS_PIPE_DIRECTORY"] != "/nonexistent") == is_client


@stress
def test_within_a_job_a_daemons_mask_still_counts_the_whole_node(nvidia, monkeypatch):
    nvidia.prefix = ()
    with mps_daemon(nvidia.folder / "mps", "2") as variables:
        monkeypatch.setenv(*variables.popitem())
        env = nvidia.report("--gpus", 2, "--", RVERIFY, "run")["env"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_MPS_PIPE_DIRECTORY"]) == (uuid(2), str(nvidia.folder / "mps"))


@stress
def test_nvidia_uvm_is_made_before_the_job_starts(nvidia, monkeypatch):
    os.unlink(f"{nvidia.dev}/nvidia-uvm")
    write(nvidia.folder / "nvidia-modprobe", '#!/bin/sh\necho "$@" > /dev/nvidia-uvm').chmod(0o755)
    monkeypatch.setenv("PATH", str(nvidia.folder), prepend=":")
    assert nvidia.shell("cat /dev/nvidia-uvm") == "-u -c 0\n"
