import pytest

from rverify import InputError
from rverify.rspec.jobspec import read_jobspec


def vertex(kind, count=1, *inner, **more):
    return {"type": kind, "count": count, **({"with": list(inner)} if inner else {}), **more}


def read(*resources, **options):
    return read_jobspec({"resources": list(resources)}, **options)


CORE = vertex("core")


@pytest.mark.parametrize(
    ("count", "unit", "expected"),
    [
        (4, "GB", 4 << 30),
        (512, "MiB", 512 << 20),
        ({"min": 2}, "G", 2 << 30),
        (1 << 40, None, 1 << 40),
        (2, "pages", 0),
    ],
)
def test_memory_in_a_slot(count, unit, expected):
    spec = read(vertex("slot", 2, CORE, vertex("memory", count, unit=unit)))
    assert (spec.memory, spec.node_memory) == (expected, 0)


def test_memory_beside_the_slots_is_for_each_node():
    spec = read(vertex("node", 2, vertex("slot", 4, CORE), vertex("memory", 8, unit="GB")))
    assert (spec.memory, spec.node_memory) == (0, 8 << 30)


def test_other_kinds_are_passed_over():
    spec = read(vertex("slot", 2, CORE, vertex("ssd", 9, vertex("lane", 2))), vertex("licence", 3))
    assert (spec.slots, spec.cores, spec.gpus) == ((2, 2), 1, 0)


@pytest.mark.parametrize(
    ("resources", "level"),
    [
        (vertex("slot", 1, vertex("socket", 2, vertex("core", 3))), "socket"),
        (vertex("slot", 1, vertex("socket", 1, CORE, vertex("gpu"))), "socket"),
        (vertex("node", 1, vertex("numa", 1, vertex("slot", 2, CORE))), "numa"),
        (vertex("rack", 2, vertex("node", 1, vertex("slot", 1, CORE))), "rack"),
    ],
)
def test_a_level_is_refused_by_name(resources, level):
    with pytest.raises(InputError, match=f"groups resources by '{level}'"):
        read(resources)


def test_a_level_that_any_placement_keeps_to_is_accepted():
    spec = read(vertex("rack", 1, vertex("node", 1, vertex("slot", 4, vertex("socket", 1, CORE)))))
    assert (spec.nodes, spec.slots, spec.cores) == ((1, 1), (4, 4), 1)


def test_a_flattened_level_multiplies():
    slot = vertex("slot", 1, vertex("socket", 2, vertex("core", 3)))
    spec = read(vertex("node", {"min": 2, "max": 4}, slot), flatten_levels=True)
    assert (spec.nodes, spec.cores) == ((2, 4), 6)


@pytest.mark.parametrize("count", ["2-8:2:*", "2,5", {"min": 2, "max": 8, "operator": "*", "operand": 2}])
def test_as_in_sched_simple_cores_may_be_counted_in_steps_and_slots_may_not(count):
    assert read(vertex("slot", 1, vertex("core", count))).cores == 2
    with pytest.raises(InputError, match="count of 'slot'"):
        read(vertex("slot", count, CORE))


@pytest.mark.parametrize("count", ["2-8", "[2-8]", "2-8:1:+", {"min": 2, "max": 8, "operator": "+", "operand": 1}])
def test_plain_ranges(count):
    assert read(vertex("slot", count, CORE)).slots == (2, 8)


def test_a_total_of_tasks():
    data = {"resources": [vertex("node", 2, vertex("slot", 2, CORE))], "tasks": [{"count": {"total": 3}}]}
    assert read_jobspec(data).total_tasks == 3
