"""Time the short-lived processes: `check`, `run` with and without confinement, and Slurm's TaskProlog."""

from __future__ import annotations

import compileall
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import (
    FIXTURES,
    REAL,
    ROOT,
    RVERIFY,
    Row,
    at_most,
    command,
    cpu_seconds,
    in_turns,
    memory,
    peak_megabytes,
    print_goals,
)
from rverify import Card, Machine, synthesize
from rverify.local.confine.plan import why_no_namespaces


def run() -> None:
    """Print the time of each, against that of starting Python."""
    with tempfile.TemporaryDirectory() as folder:
        python = installed_python(Path(folder, "venv"))
        rows = [*_check(python, Path(folder)), _run(python, Path(folder)), *_confined_run(python, Path(folder))]
        print_goals([*rows, *_task_prolog(python, Path(folder))])


def installed_python(venv: Path) -> Path:
    """A Python with rverify as a wheel leaves it. An editable install would slow down `python -c pass` as well."""
    command(sys.executable, "-m", "venv", "--without-pip", venv)()
    (packages,) = venv.glob("lib/python*/site-packages")
    shutil.copytree(ROOT / "rverify", packages / "rverify")
    compileall.compile_dir(packages, quiet=1)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return venv / "bin/python"


def _check(python: Path, folder: Path) -> Iterator[Row]:
    """The allocation of flux-core issue 3375, on Sierra's topology if that is at hand."""
    node = next(REAL.glob("*sierra*.xml"), FIXTURES / "l3-scrambled.xml")

    def check(ranks: int) -> list[str]:
        lite = [{"rank": f"0-{ranks - 1}", "children": {"core": "0-19", "gpu": "0-2"}}]
        r = {"version": 1, "execution": {"R_lite": lite, "nodelist": [f"node[1-{ranks}]"]}}
        (folder / f"R{ranks}").write_text(json.dumps(r))
        return ["check", str(folder / f"R{ranks}"), "--topology", str(node)]

    bare = command(python, "-c", "pass")
    one, many = (command(python, RVERIFY, *check(ranks)) for ranks in (1, 10_000))
    seconds = in_turns({"bare": bare, "one": one, "many": many}, 41)
    yield at_most(f"`check` on {node.stem}, against `python -c pass`", seconds["one"], seconds["bare"], 8)
    yield at_most("`check` of 10,000 ranks, against 1 rank", seconds["many"], seconds["one"], 2)
    code = f"sys.argv[1:] = {check(10_000)}; from rverify.cli.main import main; main()"
    yield memory("`check` of 10,000 ranks", peak_megabytes(code), 100)


def _run(python: Path, folder: Path) -> Row:
    """Time a job that starts at once, in a state directory that has a standing policy."""
    state = ("--state-dir", folder / "state")
    command(python, RVERIFY, "init", *state, "--topology", FIXTURES / "two-socket.xml")()
    work = {"bare": command(python, "-c", "pass"), "ours": command(python, RVERIFY, "run", *state, "--", "true")}
    seconds = in_turns(work, 41)
    return at_most("`run -- true`, against `python -c pass`", seconds["ours"], seconds["bare"], 12)


def _confined_run(python: Path, folder: Path) -> list[Row]:
    """Time a job under `enforce.devices`, against the same job without. It copies this machine's real /dev.

    Root also measures it as a user, who needs a user namespace too.
    """
    if cause := why_no_namespaces():
        print(f"Confinement is not measured: {cause}")
        return []
    rows = _confined_run_as([], "root" if os.geteuid() == 0 else "a user", python, folder / "own")
    if os.geteuid() == 0:
        # This makes root an ordinary user of a user namespace, who can still read the checkout.
        as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
        rows += _confined_run_as(as_user, "a user", python, folder / "user")
    return rows


def _confined_run_as(prefix: list[str], who: str, python: Path, folder: Path) -> list[Row]:
    env = _machine_with_gpus(folder)
    work = {}
    for name, is_confined in (("free", False), ("confined", True)):
        policy = folder / f"{name}.yaml"
        policy.write_text(json.dumps({"enforce": {"devices": is_confined}}))
        state = ("--state-dir", folder / name)
        command(*prefix, python, RVERIFY, "init", policy, *state, env=env)()
        run = (*prefix, python, RVERIFY, "run", *state, "--gpus", 0, "--")
        other_gpu = folder / "dev/dri/renderD129"
        command(*run, "test", *(["!"] if is_confined else []), "-e", other_gpu, env=env)()
        work[name] = command(*run, "true", env=env)
    rows = []
    for what, clock in (("", time.perf_counter), (", CPU time", cpu_seconds)):
        seconds = in_turns(work, 61, clock)
        title = f"Confined `run -- true` as {who}{what}, against unconfined"
        rows.append(at_most(title, seconds["confined"], seconds["free"], 1.2))
    return rows


def _machine_with_gpus(folder: Path) -> dict[str, str]:
    """Make up the kernel's files of a machine with eight AMD cards, and return the environment that uses them."""
    xml = synthesize(Machine(2, 4, cards=[Card(card // 4, "amd", "MI210", bare=True) for card in range(8)]))
    files = {"hwloc.xml": xml}
    for card in range(8):
        minor = 128 + card
        properties = f"simd_count 8\ndomain {card + 1}\nlocation_id 256\ndrm_render_minor {minor}\n"
        files[f"sys/class/kfd/kfd/topology/nodes/{card}/properties"] = properties
        files[f"dev/dri/renderD{minor}"] = ""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {**os.environ, "HWLOC_XMLFILE": str(folder / "hwloc.xml"), "RVERIFY_SYSROOT": str(folder)}


def _task_prolog(python: Path, folder: Path) -> list[Row]:
    (folder / "slurm.conf").write_text("NodeName=n Gres=gpu:4\n")
    places = ("--state-dir", folder / "tables", "--log", folder / "log")
    command(python, RVERIFY, "slurm", "install", folder, "--topology", FIXTURES / "two-socket.xml", *places)()
    env = {"SLURMD_NODENAME": "n", "CUDA_VISIBLE_DEVICES": "1"}
    command(folder / "rverify/health-check", env=env)()
    assert (folder / "tables/n.json").exists(), "without its table the TaskProlog would do nothing"
    of_bound_task = {
        "SLURMD_NODENAME": "n",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "SLURM_GPUS_ON_NODE": "4",
        "SLURM_GTIDS": "0,1,2,3",
        "SLURM_LOCALID": "1",
        "SLURM_CPU_BIND_TYPE": "mask_cpu:",
        "SLURM_CPU_BIND_LIST": "0x1,0x100,0x2,0x200",
    }
    script = folder / "rverify/task-prolog"
    assert b"=0,2,1,3" in subprocess.check_output([script], env=of_bound_task), "it must have the mask to order"
    work = {
        "bare": command(python, "-c", "pass"),
        "alone": command(script, env=env),
        "bound": command(script, env=of_bound_task),
    }
    seconds = in_turns(work, 41)
    return [
        at_most("TaskProlog, against `python -c pass`", seconds["alone"], seconds["bare"], 4),
        at_most("TaskProlog that orders a mask, against the same", seconds["bound"], seconds["bare"], 4),
    ]
