"""Each task's GPUs follow the cores that Flux binds it to."""

import json
import re

import pytest
from flux_support import needs_two_cpus, starter
from support import RVERIFY, codes, limits, node

from rverify import IdSet

PER_TASK = ("-o", "gpu-affinity=per-task")


@pytest.fixture(scope="module")
def flux(module_flux_instance):
    """GPU order here has nothing to do with core order."""
    return starter(module_flux_instance)("l3-scrambled", brokers=2, policy=limits(4))


def bindings(flux, affinity, *options):
    """Each task's CPUs, as Flux reports them, and its GPUs."""
    dry_run = f"cpu-affinity=dry-run,{affinity}"
    done = flux.run("flux", "run", "-l", "-o", dry_run, *PER_TASK, *options, "printenv", "ROCR_VISIBLE_DEVICES")
    cpus = dict(re.findall(r"task (\d+): cpus: (\S+)", done.stderr))
    masks = dict(line.split(": ") for line in done.stdout.splitlines())
    assert masks.keys() == cpus.keys()
    return [(IdSet.parse(cpus[task]), IdSet.coerce(masks[task])) for task in masks]


@pytest.mark.parametrize(
    ("affinity", "options", "each"),
    [
        ("per-task", "-N2 -n16 -c8 -g1", 1),
        ("per-task", "-N2 -n16 -c8 -g1 --taskmap=cyclic", 1),
        ("per-task", "-N2 -n8 -x --taskmap=manual:[[0,1,7,1],[1,1,1,1]]", None),
        ("per-task", "-N1 --tasks-per-node=4", 2),
        ("per-task", "-N1 --tasks-per-node=16", 1),
        ("per-task", "-N2 -n3 -c8 -g1", 1),
        ("map:56;0-7;17;9-10;33;41;25;49", "-N1 --tasks-per-node=8", 1),
        ("map:0xff00000000000000;0xff;0x00000100,0x0;0x0000ff00", "-N1 --tasks-per-node=4", 2),
        ("map:0-15;0", "-N1 --tasks-per-node=2", 4),
    ],
)
def test_every_task_has_a_gpu_next_to_its_own_cores(flux, affinity, options, each):
    machine = node("l3-scrambled")
    for cpus, gpus in bindings(flux, affinity, *options.split()):
        assert any(machine.gpu(gpu).cores & machine.cores_of(cpus) for gpu in gpus), (cpus, gpus)
        assert each in (None, len(gpus))


def test_a_spare_slot_takes_the_gpu_that_is_far_from_the_cores_that_are_left(flux):
    script = f"{RVERIFY} check >&2 && printenv ROCR_VISIBLE_DEVICES"
    job = flux.flux("submit", "-N2", "-n3", "-c8", "-g1", "sh", "-c", script)
    alone = flux.flux("job", "attach", "-l", job).partition("2: ")[2].split()[0]
    first_core = IdSet.parse(flux.r(job)["execution"]["R_lite"][-1]["children"]["core"]).first
    assert first_core in node("l3-scrambled").gpu(int(alone)).cores


def test_a_spare_slot_of_a_shared_job_goes_to_no_task(flux):
    masks = flux.flux("run", "-N2", "-n3", "-g1", "--gpu-sessions=1", *PER_TASK, "printenv", "ROCR_VISIBLE_DEVICES")
    assert [len(IdSet.coerce(mask)) for mask in masks.split()] == [1, 1, 1]


def test_a_pty_with_a_taskmap(flux):
    options = ("-N2", "-n4", "-o", "pty", "--taskmap=cyclic")
    assert flux.run("flux", "run", *options, "echo", "ran", timeout=60).stdout.split() == ["ran"] * 4


@needs_two_cpus
def test_check_warns_a_task_whose_gpu_is_far_from_its_own_cores(start):
    flux = start("two-cpu")

    def remote(*options):
        flux.flux("run", "-n2", "-g2", "--output={{task.id}}.json", *options, RVERIFY, "check", "--json")
        reports = [json.loads((flux.instance.folder / f"{task}.json").read_text()) for task in (0, 1)]
        return [codes(report, "warning").get("gpu-remote") for report in reports]

    assert remote("-o", "cpu-affinity=map:1;0", "-o", "gpu-affinity=map:0;2") == ["0", "2"]
    assert remote("-o", "cpu-affinity=map:1;0", *PER_TASK) == [None, None]
    assert remote("-o", "cpu-affinity=per-task") == [None, None]
