"""`Lease.indexes` are those by which the lease's own process reaches its GPUs."""

import os
import pickle
import sys

import pytest
from driver_support import Instance, NvidiaCard, uuid
from runtime_support import cuda_device, intel_cards, level_zero_device, mps_daemon
from support import node, rverify, write, xml

from rverify import UnavailableError, lease
from rverify.local.client.own_indexes import own_indexes
from rverify.topology.reader import parse_topology

UUIDS = [gpu.uuid for gpu in node("two-socket").gpus]
CUDA, ROCR, HIP, LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


def set_env(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("machine", "env", "gpus", "indexes"),
    [
        ("two-socket", {}, (1, 3), (1, 3)),
        ("two-socket", {CUDA: "2,3"}, (3,), (1,)),
        ("two-socket", {CUDA: "3,0,1"}, (1, 3), (2, 0)),
        ("two-socket", {CUDA: f"{UUIDS[2]},{UUIDS[1]}"}, (1,), (1,)),
        ("two-socket", {"RVERIFY_ACCESSIBLE_GPUS": "1,3"}, (3,), (1,)),
        ("two-socket", {"RVERIFY_ACCESSIBLE_GPUS": "1-3", CUDA: "2,0"}, (3,), (0,)),
        ("partitions", {ROCR: "5,2,3"}, (2,), (1,)),
        ("partitions", {ROCR: "5,2,3", HIP: "2,0"}, (3, 5), (0, 1)),
        ("partitions", {CUDA: "4,1"}, (1,), (1,)),
        ("mixed-vendor", {}, (2,), (1,)),
        ("mixed-vendor", {}, (3,), (0,)),
    ],
    ids=str,
)
def test_under_a_mask(tmp_path, monkeypatch, machine, env, gpus, indexes):
    set_env(monkeypatch, env)
    with lease(topology=xml(machine), state_dir=tmp_path / "state", gpus=gpus, gpu_count=len(gpus)) as held:
        assert (held.gpus, held.indexes) == (gpus, indexes)


def test_they_follow_a_mask_that_the_process_takes_over(tmp_path, monkeypatch):
    with lease(topology=xml("two-socket"), state_dir=tmp_path / "state", gpus=3) as held:
        copy = pickle.loads(pickle.dumps(held))
        assert (copy.id, copy.gpus, held.indexes) == ("1", (3,), (3,))
        monkeypatch.setenv(CUDA, copy.env[CUDA])
        assert held.indexes == (0,)
        monkeypatch.setenv(CUDA, "-1")
        with pytest.raises(UnavailableError, match=f"GPU 3 has no index in this process under {CUDA}=-1"):
            print(held.indexes)


def test_within_a_job_of_run(tmp_path):
    script = "import rverify\nwith rverify.lease(gpus=3) as held: print(held.id, held.gpus, held.indexes)"
    words = ["--topology", xml("two-socket"), "--state-dir", tmp_path / "state", "--gpus", "1,3", "-g", 2]
    assert rverify("run", *words, "--", sys.executable, "-c", script).stdout == "1.1 (3,) (1,)\n"


def test_the_runtime_is_asked_where_it_has_an_order_of_its_own(runtimes, hardware, tmp_path, monkeypatch):
    hardware.nvidia(3)
    alike = rverify("dump").stdout
    model = parse_topology(alike).gpus[0].model
    unlike = write(tmp_path / "unlike.xml", alike.replace(model, "Slow card", 1))
    runtimes.offer(*map(cuda_device, (1, 2, 0)))  # the fastest first
    with lease(topology=unlike, state_dir=tmp_path / "state", gpus=0) as held:
        assert runtimes.events() == []
        assert (held.indexes, held.indexes, runtimes.events()) == ((2,), (2,), ["nvidia"])
        monkeypatch.setenv(CUDA, f"{uuid(2)},{uuid(0)}")
        assert held.indexes == (1,)
        monkeypatch.delenv(CUDA)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
        runtimes.offer("error 999")
        with pytest.raises(UnavailableError, match="not known, because CUDA"):
            print(held.indexes)
        runtimes.events()
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        assert (held.indexes, runtimes.events()) == ((0,), [])


@pytest.mark.parametrize("driver", [[], ["old"]], ids=["new", "old"])
def test_a_mig_instance_has_an_index_only_if_cuda_offers_it(runtimes, hardware, tmp_path, monkeypatch, driver):
    split = (Instance(2, "3g.20gb"), Instance(9, "1g.5gb"))
    hardware.hwloc_sees(1)
    hardware.nvml_says(NvidiaCard(0, mig=split))
    machine = write(tmp_path / "mig.xml", rverify("dump").stdout)
    first, second = (cuda_device(0, instance.uuid(0)) for instance in split)
    with lease(topology=machine, state_dir=tmp_path / "state", gpus=1) as held:
        assert held.env[CUDA] == split[1].uuid(0)
        runtimes.offer(*driver, first)  # with no mask, CUDA offers only a card's first instance
        with pytest.raises(UnavailableError, match="GPU 1 has no index in this process"):
            print(held.indexes)
        runtimes.offer(*driver, first, second)
        monkeypatch.setenv(CUDA, split[0].uuid(0))
        with pytest.raises(UnavailableError, match="GPU 1 has no index in this process"):
            print(held.indexes)
        monkeypatch.setenv(CUDA, held.env[CUDA])
        assert held.indexes == (0,)


def test_under_an_mps_daemon_that_has_only_some_cards(runtimes, hardware, tmp_path):
    hardware.nvidia(3)
    topology = parse_topology(rverify("dump").stdout)
    runtimes.offer(*map(cuda_device, range(3)))
    with mps_daemon(tmp_path / "mps", "1,2") as env:
        assert own_indexes(topology, [2], {**os.environ, **env}, None) == (1,)
        with pytest.raises(UnavailableError, match="GPU 0 has no index"):
            own_indexes(topology, [0], {**os.environ, **env}, None)


@pytest.mark.parametrize(("has_runtime", "mask"), [(True, "1,2,5"), (False, "5,1,2")])
def test_level_zero_counts_in_ascending_order_and_may_count_cards(runtimes, hardware, has_runtime, mask):
    intel_cards(hardware, 3, tiles=2)
    topology = parse_topology(rverify("dump").stdout)
    if has_runtime:
        runtimes.offer(*(level_zero_device(card, tile) for card in range(3) for tile in range(2)))
    assert own_indexes(topology, [2, 5], {**os.environ, LEVEL_ZERO: mask}, None) == (1, 2)
    by_card = {**os.environ, LEVEL_ZERO: "1,2", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}
    assert own_indexes(topology, [3, 4, 5], by_card, None) == (0, 1, 1)
