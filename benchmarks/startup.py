"""What a short-lived process costs: `check`, and Slurm's TaskProlog."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import (
    FIXTURES,
    REAL,
    RVERIFY,
    Row,
    at_most,
    command,
    in_turns,
    memory,
    peak_megabytes,
    print_goals,
)


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_goals([*_check(Path(folder)), _task_prolog(Path(folder))])


def _check(folder: Path) -> Iterator[Row]:
    """The allocation of flux-core issue 3375, on Sierra's topology if that is at hand."""
    node = next(REAL.glob("*sierra*.xml"), FIXTURES / "l3-scrambled.xml")

    def check(ranks: int) -> list[str]:
        lite = [{"rank": f"0-{ranks - 1}", "children": {"core": "0-19", "gpu": "0-2"}}]
        r = {"version": 1, "execution": {"R_lite": lite, "nodelist": [f"node[1-{ranks}]"]}}
        (folder / f"R{ranks}").write_text(json.dumps(r))
        return ["check", str(folder / f"R{ranks}"), "--topology", str(node)]

    bare, one, many = (
        command(sys.executable, "-c", "pass"),
        command(RVERIFY, *check(1)),
        command(RVERIFY, *check(10_000)),
    )
    seconds = in_turns({"bare": bare, "one": one, "many": many}, 41)
    yield at_most(f"`check` on {node.stem}, against `python -c pass`", seconds["one"], seconds["bare"], 6)
    yield at_most("`check` of 10,000 ranks, against 1 rank", seconds["many"], seconds["one"], 2)
    code = f"sys.argv[1:] = {check(10_000)}; from rverify.cli.main import main; main()"
    yield memory("`check` of 10,000 ranks", peak_megabytes(code), 100)


def _task_prolog(folder: Path) -> Row:
    (folder / "slurm.conf").write_text("NodeName=n Gres=gpu:4\n")
    places = ("--state-dir", folder / "tables", "--log", folder / "log")
    command(RVERIFY, "slurm", "install", folder, "--topology", FIXTURES / "two-socket.xml", *places)()
    env = {"SLURMD_NODENAME": "n", "CUDA_VISIBLE_DEVICES": "1"}
    command(folder / "rverify/health-check", env=env)()
    assert (folder / "tables/n.json").exists(), "without its table the TaskProlog would do nothing"
    work = {"bare": command(sys.executable, "-c", "pass"), "ours": command(folder / "rverify/task-prolog", env=env)}
    seconds = in_turns(work, 41)
    return at_most("TaskProlog, against `python -c pass`", seconds["ours"], seconds["bare"], 4)
