"""Tasks, models, fractions and host memory: in an instance, after its scheduler is reloaded, and in its children."""

from pathlib import Path

import pytest
from flux_support import child_of
from support import RVERIFY, limits, node

from rverify import IdSet

PER_TASK = ("-o", "gpu-affinity=per-task")
MASK, THREADS, MEMORY = "CUDA_VISIBLE_DEVICES", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


def tasks_see(flux, options, *variables):
    """Each task's values, joined by spaces."""
    values = " ".join(f"${{{name}:--}}" for name in variables)
    lines = flux.flux("run", "-l", *options.split(), "sh", "-c", f"echo {values}").splitlines()
    return [line.partition(": ")[2] for line in sorted(lines, key=lambda line: int(line.partition(":")[0]))]


def with_memory(gigabytes, slots=1):
    return f"--resources-shape=slot={slots}/[core;memory={gigabytes}{{unit:GB}}]"


def reload_unchanged(flux):
    def held():
        status = flux.ask("status")
        return status["nodes"], status["gpus"], [(job["id"], job.get("nodes")) for job in status["jobs"]]

    before = held()
    flux.flux("module", "reload", "sched-rverify")
    assert held() == before


def refusal(flux, *options):
    done = flux.run("flux", "run", *options, "true", check=False)
    assert done.returncode
    return done.stderr


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize(
    ("machine", "child", "busy", "jobs"),
    [
        ("two-socket", "-c14 -g4", "-c3", ["-n2 -c5 -g1", "-n2 -c4 -g2", "-n4 -c2 -g1", "-n3 -g1"]),
        ("l3-scrambled", "-c48 -g6", "-c3", ["-n4 -c8 -g1", "-n6 -c4 -g1", "-n2 -c12 -g2", "-n5 -g1"]),
        ("interleaved", "-c7 -g4", "-c1", ["-n2 -c3 -g1", "-n4 -g1"]),
    ],
)
def test_each_task_has_gpus_of_its_own_beside_the_cores_that_flux_deals_it(start, depth, machine, child, busy, jobs):
    flux, topology = start(machine), node(machine)
    flux = child_of(flux, "-n1", *child.split()) if depth else flux
    flux.start("-n1", busy)
    reload_unchanged(flux)
    for options in jobs:
        words = (*options.split(), "-o", "cpu-affinity=dry-run,per-task", *PER_TASK)
        done = flux.run("flux", "run", "-l", *words, "printenv", "RVERIFY_TASK_GPUS")
        cpus = dict(line.partition("task ")[2].split(": cpus: ") for line in done.stderr.splitlines() if "task" in line)
        gpus = {task: IdSet.coerce(ids) for task, ids in (line.split(": ") for line in done.stdout.splitlines())}
        every = [gpu for own in gpus.values() for gpu in own]
        assert len(every) == len(set(every)) == int(words[0][2:]) * int(options[-1])
        for task, own in gpus.items():
            cores = topology.cores_of(IdSet.parse(cpus[task]))
            assert all(topology.gpu(gpu).cores & cores for gpu in own), (options, task, cores, own)


def test_tasks_share_gpus_as_they_were_booked(start):
    flux = start("two-socket", policy=limits(3, mode="pack"))
    shared = "-g1 --gpu-sessions=1 -o gpu-affinity=per-task"
    assert tasks_see(flux, f"-n3 {shared}", MASK) == ["0"] * 3
    assert sorted(tasks_see(flux, f"-n4 {shared}", MASK)) == ["0", "0", "0", "1"]
    assert sorted(tasks_see(flux, f"-n12 {shared}", MASK)) == sorted("0123" * 3)
    assert tasks_see(flux, "-n3 -g2 --gpu-sessions=1 -o gpu-affinity=per-task", MASK) == ["0,1"] * 3
    flux.flux("run", "-n4", *shared.split(), RVERIFY, "check")

    flux.start("-n5", "-g1", "--gpu-sessions=1")
    assert sorted(flux.sessions()) == [0, 0, 2, 3]
    reload_unchanged(flux)
    masks = tasks_see(flux, f"-n7 {shared}", MASK)
    assert [held + masks.count(str(gpu)) for gpu, held in enumerate(flux.sessions())] == [3] * 4
    flux.reason(flux.submit("-n8", "-g1", "--gpu-sessions=1"), "session-limit")


def test_a_fraction_is_of_each_gpus_own_limit_and_caps_each_task(start):
    flux = start("unequal", policy=limits(20, 4, 1))
    flux.rverify("drain", "--gpus", 2)
    flux.start("-n3", "-g1", "--gpu-fraction=25%")
    booked = flux.sessions()
    assert booked in ([10, 1, 0], [5, 2, 0])
    reload_unchanged(flux)
    seen = tasks_see(
        flux, "-n5 -g1 --gpu-fraction=0.25 --gpu-memory=1G -o gpu-affinity=per-task", MASK, THREADS, MEMORY
    )
    assert sorted(seen) == ["0 25 0=1024M"] * (4 - booked[0] // 5) + ["1 25 0=1024M"] * (4 - booked[1])
    assert "5 can start now" in flux.reason(flux.submit("-n6", "-g1", "--gpu-fraction=0.25"))


def test_a_child_has_what_all_of_its_slots_booked(start):
    top = start("two-socket", policy=limits(8, mode="pack"))
    child = child_of(top, "-n3", "-g1", "--gpu-fraction=0.25", "--gpu-memory=2G")
    assert top.sessions() == [6, 0, 0, 0]
    assert [(gpu["id"], gpu["max_sessions"]) for gpu in child.ask("status")["gpus"]] == [(0, 6)]
    brokers = Path("/proc", child.flux("getattr", "broker.pid"), "environ").read_text().split("\0")
    assert {f"{THREADS}=75", f"{MEMORY}=0=6144M"} <= set(brokers)
    options = "-n3 -g1 --gpu-fraction=0.25 --gpu-memory=2G -o gpu-affinity=per-task"
    assert tasks_see(child, options, MASK, THREADS, MEMORY) == ["0 25 0=2048M"] * 3
    assert "session-limit" in refusal(child, "-g1", "--gpu-fraction=0.8")
    child.start("-n2", "-g1", "--gpu-fraction=0.25")
    for flux in (top, child):
        reload_unchanged(flux)
    child.reason(child.submit("-g1", "--gpu-fraction=0.5"), "session-limit")


def test_a_model_selects_gpus_at_any_depth(start):
    top = start("unequal", policy=limits(2))
    assert tasks_see(top, "-g1 --gpu-model=24gb", MASK) == ["2"]
    assert tasks_see(top, "-n2 -g1 --gpu-model=8GB,24GB -o gpu-affinity=per-task", MASK) == ["1", "2"]
    assert "its GPUs are Synthetic 16GB, Synthetic 24GB, Synthetic 8GB" in refusal(top, "-g1", "--gpu-model=A100")
    assert "--gpu-model" in refusal(top, "-g1", "--gpu-resource=24GB")

    child = child_of(top, "-n1", "-c4", "-g2", "--gpu-model=8GB,24GB")
    waiting = top.submit("-g1", "--gpu-model=8GB")
    top.reason(waiting, "gpus-busy")
    reload_unchanged(top)
    top.reason(waiting, "gpus-busy")
    assert tasks_see(child, "-n2 -g1 --gpu-model=*24* --gpu-sessions=1", MASK) == ["2", "2"]
    assert "gpu-model" in refusal(child, "-g1", "--gpu-model=16GB")


def test_a_mig_profile_is_a_model(start):
    flux, gpu = start("mig"), next(gpu for gpu in reversed(node("mig").gpus) if gpu.profile)
    uuids = {each.uuid for each in node("mig").gpus if each.profile == gpu.profile}
    assert tasks_see(flux, f"-g1 --gpu-model={gpu.profile}", MASK)[0] in uuids


@pytest.mark.parametrize(("policy", "total"), [(None, 128), ({"nodes": [{"resources": {"memory": "64G"}}]}, 64)])
def test_host_memory_is_booked_and_bounds_a_child(start, policy, total):
    top = start("two-socket", policy=policy)
    assert f"of {total}G memory free" in refusal(top, with_memory(total + 20))
    child = child_of(top, with_memory(total // 4, slots=3))
    waiting = top.submit(with_memory(total // 2))
    top.reason(waiting, "resources")
    reload_unchanged(top)
    top.reason(waiting, "resources")
    top.start("-n1")

    assert "memory free" in refusal(child, with_memory(total))
    first = child.start(with_memory(total // 2))
    reload_unchanged(child)
    second = child.submit(with_memory(total // 2))
    child.reason(second, "resources")
    child.end(first)
    child.started(second)
    top.flux("cancel", child.flux("getattr", "jobid"))
    top.started(waiting)
