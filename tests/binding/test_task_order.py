"""The TaskProlog's choice of each task's GPUs, for steps and nodes that the live tests do not cover."""

import itertools
import json
import random

import pytest
from support import xml

from rverify import Card, IdSet, Machine, load_topology, parse_topology, synthesize
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.given_gpus import note_job
from rverify.plugins.slurm.hooks.nic_choice import NicChoice
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.plugins.slurm.hooks.task_order import arrange
from rverify.plugins.slurm.hooks.task_table import task_table
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.task_prolog import instructions

CUDA = "CUDA_VISIBLE_DEVICES"
CYCLIC = (0, 8, 1, 9)  # the core of each task, on two sockets of 8 cores


class Node:
    """A node without a device cgroup, whose gres.conf has these GPUs in this order."""

    def __init__(self, folder, topology, lines=None, flags=""):
        lines = lines or list(topology.gpu_ids)
        (folder / "slurm.conf").write_text(f"GresTypes=gpu\nNodeName=n Gres=gpu:{len(lines)}\n")
        for gpu in topology.gpu_ids:
            (folder / f"nvidia{gpu}").touch()
        text = "".join(f"Name=gpu File={folder}/nvidia{gpu} {flags} # rverify GPU {gpu}\n" for gpu in lines)
        (folder / "gres.conf").write_text(text)
        config = NodeConfig(SlurmConf(str(folder / "slurm.conf")), "n", topology)
        self.table = json.loads(json.dumps(task_table(config, NicChoice("closest"))))
        self.topology = topology
        self.files = NodeFiles(str(folder / "tables"), "n")

    def step(self, cores, gpus, mask=CUDA, per_task=0, **extra):
        """Return each task's mask after the TaskProlog. Slurm has dealt `gpus`, which are its numbers, in order."""
        cpus = [hex(sum(1 << cpu for cpu in self.topology.cores[core].pus)) for core in cores]
        masks = []
        for rank in range(len(cores)):
            own = ",".join(gpus[rank * per_task :][:per_task] if per_task else gpus)
            env = {
                mask: own,
                "SLURM_STEP_GPUS": own,
                "SLURM_JOB_ID": "7",
                "SLURM_LOCALID": str(rank),
                "SLURM_GTIDS": ",".join(map(str, range(len(cores)))),
                "SLURM_GPUS_ON_NODE": str(len(gpus)),
                "SLURM_CPU_BIND_TYPE": "mask_cpu:",
                "SLURM_CPU_BIND_LIST": ",".join(cpus),
                "SLURMD_TRES_BIND": f"gres/gpu:per_task:{per_task}" if per_task else "",
                **extra,
            }
            table = self.table
            lines = instructions(table["rules"], table["gpus"], env, table["numbering"], self.files.path("jobs"))
            env.update(line.removeprefix("export ").split("=", 1) for line in lines if line.startswith("export"))
            masks.append(env[mask])
        return masks


@pytest.fixture
def two_sockets(tmp_path):
    return Node(tmp_path, load_topology(xml("two-socket")))


def machine(*cards):
    return parse_topology(synthesize(Machine(2, 8, cards=cards)), "made up")


@pytest.mark.parametrize(
    ("cores", "mask"),
    [
        (CYCLIC, "0,2,1,3"),
        ((0, 1, 8, 9), "0,1,2,3"),
        ((8, 0), "2,3,0,1"),  # two GPUs each
        ((8, 0, 9), "2,1,3,0"),  # one is left over
        ((8, 9, 10, 11, 0, 1, 2, 3), "2,3,0,1"),  # neighbours share
        ((0, 8, 1, 9, 2, 10, 3, 11), "0,2,1,3"),  # the rank modulo 4
        ((8, 8), "0,1,2,3"),  # not bound apart
    ],
)
def test_all_tasks_get_one_mask_in_their_order(two_sockets, cores, mask):
    assert two_sockets.step(cores, "0123") == [mask] * len(cores)


@pytest.mark.parametrize(
    "variables",
    [
        {"RVERIFY_KEEP_GPU_ORDER": "1"},
        {"SLURMD_TRES_BIND": "gpu:mask_gpu:0xf"},
        {"SLURMD_TRES_BIND": "gres/nic:closest+gres/gpu:closest"},
        {"SLURM_SHARDS_ON_NODE": "4"},
        {"SLURM_CPU_BIND_TYPE": "map_ldom:"},
        {"SLURM_CPU_BIND_LIST": "0x1,rubbish"},
        {"SLURM_GPUS_ON_NODE": "many"},
    ],
)
def test_slurms_choice_stays(two_sockets, variables):
    assert two_sockets.step(CYCLIC, "0123", **variables) == ["0,1,2,3"] * 4
    assert two_sockets.step(CYCLIC, "0123", per_task=1, **variables) == list("0123")


def test_a_step_on_part_of_the_node_is_dealt_again_only_if_it_has_all_of_its_jobs_gpus(two_sockets):
    assert two_sockets.step((8, 0), "12", per_task=1) == ["1", "2"]  # the Prolog has left no record
    note_job(two_sockets.files, "7", IdSet([1, 2, 3]))
    assert two_sockets.step((8, 0), "12", per_task=1) == ["1", "2"]  # another step may have GPU 3
    note_job(two_sockets.files, "7", IdSet([1, 2]))  # as after a requeue
    assert two_sockets.step((8, 0), "12", per_task=1) == ["2", "1"]


def test_masks_are_in_the_runtimes_numbers_where_gres_conf_skips_a_gpu(tmp_path):
    node = Node(tmp_path, load_topology(xml("two-socket")), lines=[0, 2, 3])
    assert node.step((8, 0, 9), "012", per_task=1) == ["2", "0", "3"]
    assert node.step((8, 0, 9), "012") == ["2,0,3"] * 3


def test_unlike_cards_keep_their_places(tmp_path):
    node = Node(tmp_path, machine(Card(0), Card(1, model="Other")))
    assert (node.step((8, 0), "01"), node.step((8, 0), "01", per_task=1)) == (["0,1"] * 2, ["0", "1"])


def test_intels_gpus_are_dealt_again_but_not_reordered(tmp_path):
    node = Node(tmp_path, machine(Card(0, "intel"), Card(1, "intel")))
    assert node.step((8, 0), "01", "ZE_AFFINITY_MASK") == ["0,1"] * 2
    assert node.step((8, 0), "01", "ZE_AFFINITY_MASK", per_task=1) == ["1", "0"]


def test_a_mask_that_slurm_does_not_set_is_the_users(tmp_path):
    node = Node(tmp_path, load_topology(xml("two-socket")), flags="Flags=no_gpu_env")
    assert node.step(CYCLIC, "0123") == ["0,1,2,3"] * 4


def test_a_table_of_an_earlier_release_changes_no_gpu(two_sockets):
    for gpu in two_sockets.table["gpus"]:
        del gpu["cpu_rings"], gpu["kind"]
    assert two_sockets.step(CYCLIC, "0123") == ["0,1,2,3"] * 4
    assert two_sockets.step(CYCLIC, "0123", per_task=1) == list("0123")


def test_as_many_tasks_get_a_local_gpu_as_in_the_best_of_all_orders():
    rng = random.Random(1)
    for _ in range(200):
        gpus = [[0b11 << 2 * rng.randrange(4), 0xFF] for _ in range(5)]
        tasks = [1 << rng.randrange(8) | 1 << rng.randrange(8) for _ in range(rng.randint(2, 5))]

        def local(order, gpus=gpus, tasks=tasks):
            return sum(bool(gpus[gpu][0] & cpus) for gpu, cpus in zip(order, tasks))

        order = arrange(gpus, tasks, 1).order
        assert sorted(order) == list(range(5))
        assert local(order) == max(map(local, itertools.permutations(range(5))))
