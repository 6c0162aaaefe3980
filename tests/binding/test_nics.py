import json
import re

import pytest
from support import rverify, write

from rverify import Card, Machine, parse_topology, restrict_xml, synthesize
from rverify.binding.nics import NicChooser

IB, ETHERNET, EFA = "0207 [15b3:101b]", "0200 [15b3:1015]", "0200 [1d0f:efa0]"


def machine(*types, down=()):
    """A GPU for each type, beside a NIC of that type. None is no NIC. Each is in a package of its own."""
    cards = [Card(n, nic=f"nic{n}" if kind else None) for n, kind in enumerate(types)]
    kinds = iter(filter(None, types))
    text = re.sub(re.escape(IB), lambda _: next(kinds), synthesize(Machine(len(types), 1, cards=cards)))
    for n in down:
        text = re.sub(f'(name="nic{n}"[^>]*)/>', r'\1><info name="Port1State" value="1"/></object>', text)
    return text


def closest(text, named=None):
    topology = parse_topology(text)
    return [",".join(NicChooser(topology, named).choose([gpu], "closest")) for gpu in topology.gpu_ids]


@pytest.mark.parametrize(
    ("types", "down", "expected"),
    [
        ((IB, IB), [1], ["nic0", "nic0"]),
        ((IB, IB), [0, 1], ["", ""]),
        ((ETHERNET, IB), [], ["nic1", "nic1"]),
        ((ETHERNET, ETHERNET, IB), [], ["nic2"] * 3),
        ((ETHERNET, IB), [1], ["", ""]),  # the other nodes are on InfiniBand
        ((ETHERNET, ETHERNET), [], ["nic0", "nic1"]),
        ((ETHERNET, None), [], ["nic0", "nic0"]),
    ],
)
def test_only_ports_that_are_up_on_one_fabric(types, down, expected):
    assert closest(machine(*types, down=down)) == expected


def test_roce_beside_every_gpu_beats_one_storage_port():
    text = synthesize(Machine(2, 1, cards=[Card(n, nic=f"nic{n}") for n in (0, 1)])).replace(IB, ETHERNET)
    storage = f'<object type="PCIDev" pci_busid="0001:03:00.0" pci_type="{IB}"><object type="OSDev" name="ib" osdev_type="3"/></object>'  # noqa: E501
    assert closest(text.replace('<object type="PCIDev"', f'{storage}<object type="PCIDev"', 1)) == ["nic0", "nic1"]


def test_a_nested_view_keeps_the_nodes_fabric():
    assert closest(restrict_xml(restrict_xml(machine(ETHERNET, IB), "0", "0"), "0")) == ["nic1"]


def test_names_override_the_fabric():
    assert closest(machine(ETHERNET, IB), ["nic0"]) == ["nic0", "nic0"]
    assert closest(machine(ETHERNET, IB, IB, down=[1]), ["nic[12]:1"]) == ["nic2"] * 3


def env(tmp_path, text, *flags):
    done = rverify("env", write(tmp_path / "n.xml", text), "--gpus", 0, "--max-hca-per-gpu", 1, "--json", *flags)
    return {name: value for name, value in json.loads(done.stdout)["set"].items() if "CUDA" not in name}, done.stderr


def test_where_no_port_qualifies_nothing_is_set_and_it_warns(tmp_path):
    for text, flags, said in ((machine(IB, down=[0]), (), "No port is up"), (machine(IB), ("--nic", "x*"), "no NIC")):
        variables, warnings = env(tmp_path, text, *flags)
        assert (variables, said in warnings) == ({}, True)


def test_efa_is_never_named_to_ucx(tmp_path):
    assert env(tmp_path, machine(EFA)) == ({"FI_EFA_IFACE": "nic0"}, "")
