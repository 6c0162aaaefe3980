"""The file in which a broker's sdexec-mapper module says whether it opens shared GPUs.

broker/mapper_module.py keeps `SOCKET.rverify-mapper` up to date for as long as it runs. So there is no file where the
module is Flux's own. The scheduler, the shell plugin and `rverify doctor` read it. It is not JSON, which Lua lacks:

    constrained=true
    problem=the mapper class site.Mapper does not derive from flux.sdexec.map.HwlocMapper
"""

from __future__ import annotations

from typing import NamedTuple

from rverify.base.atomic import discard_file, replace_file

NOT_OUR_MODULE = "the sdexec-mapper module runs without rverify (see flux dmesg, and flux module list -l)"


class MapperState(NamedTuple):
    """What the mapper module has made of Flux's present configuration."""

    constrained: bool  # jobs run in device cgroups
    problem: str | None = None  # why a job's device cgroup would deny it a shared GPU


def mapper_state_path(uri: str) -> str:
    """Return the path of the file for the broker with this local URI."""
    return f"{uri.removeprefix('local://')}.rverify-mapper"


def write_mapper_state(uri: str, state: MapperState) -> None:
    """Write a broker's file, readable by every user, since any user's job shell reads it."""
    text = f"constrained={str(state.constrained).lower()}\n"
    if state.problem:
        one_line = " ".join(state.problem.split())
        text += f"problem={one_line}\n"
    replace_file(mapper_state_path(uri), text.encode(), 0o644, durable=False)


def read_mapper_state(uri: str) -> MapperState | None:
    """Read a broker's file. Return None if there is none."""
    try:
        with open(mapper_state_path(uri), encoding="utf-8") as file:
            lines = file.read().splitlines()
    except FileNotFoundError:
        return None
    values = dict(line.split("=", 1) for line in lines)
    return MapperState(values["constrained"] == "true", values.get("problem"))


def remove_mapper_state(uri: str) -> None:
    """Remove a broker's file, if it has one."""
    discard_file(mapper_state_path(uri))
