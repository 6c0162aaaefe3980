"""What a Flux jobspec (RFC 14 and 25) asks for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEPTH, MAX_ID, TOO_DEEP
from rverify.base.text import quoted

_COUNT = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10})|(\+))?")
_KNOWN_TYPES = ("node", "slot", "core", "gpu")


class Count(NamedTuple):
    least: int
    most: int


class Jobspec(NamedTuple):
    """`slots` is per node if `nodes` is given, else in all. `cores` and `gpus` are per slot."""

    nodes: Count | None
    slots: Count
    cores: int
    gpus: int
    exclusive: bool
    duration: float | None
    name: str
    system: Mapping[str, Any]


def is_jobspec(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("resources"), list)


def read_jobspec(data: Any) -> Jobspec:
    if not is_jobspec(data) or not data["resources"]:
        raise InputError("the jobspec has no resources")
    found: dict[str, Count] = {}
    exclusive = _collect(data["resources"], found, 1, 0)
    if "slot" not in found or "core" not in found:
        raise InputError("the jobspec needs a slot with cores in it")
    system = _mapping(_mapping(data, "attributes"), "system")
    duration = system.get("duration") or 0
    if not isinstance(duration, (int, float)) or not 0 <= duration < 1e18:
        raise InputError(f"the jobspec's duration must be a number of seconds, not {quoted(duration)}")
    gpus = found["gpu"].least if "gpu" in found else 0
    name = _mapping(system, "job").get("name") or _command(data)
    return Jobspec(
        found.get("node"), found["slot"], found["core"].least, gpus, exclusive, duration or None, str(name), system
    )


def _collect(resources: Any, found: dict[str, Count], times: int, depth: int) -> bool:
    """Note the count of each type, and return whether whole nodes are asked for."""
    if depth > MAX_DEPTH:
        raise InputError(f"the jobspec's resources are {TOO_DEEP}")
    if not isinstance(resources, list) or not all(isinstance(vertex, dict) for vertex in resources):
        raise InputError("the jobspec's resources must be a list of objects")
    exclusive = False
    for vertex in resources:
        kind, inner = vertex.get("type"), vertex.get("with") or []
        count = _count(vertex.get("count", 1), kind)
        if kind in _KNOWN_TYPES:
            if kind in found:
                raise InputError(f"the jobspec asks for {kind} twice; unlike slots are not supported")
            found[kind] = Count(count.least * times, min(count.most * times, MAX_ID))
        elif not inner:
            raise InputError(f"the jobspec asks for {quoted(kind)}; only node, slot, core and gpu can be allocated")
        if kind == "node" and "slot" in found:  # slots of whole nodes
            slots, found["slot"] = found["slot"], Count(1, 1)
            found["node"] = Count(slots.least * count.least, min(slots.most * count.most, MAX_ID))
        exclusive |= kind in ("node", "slot") and vertex.get("exclusive") is True
        # A level that is not scheduled, such as a socket, multiplies what is in it.
        exclusive |= _collect(inner, found, 1 if kind in _KNOWN_TYPES else times * count.least, depth + 1)
    return exclusive


def _count(value: Any, kind: object) -> Count:
    if type(value) is int and 0 < value <= MAX_ID:
        return Count(value, value)
    if isinstance(value, dict) and value.get("operator", "+") == "+" and value.get("operand", 1) == 1:
        text = f"{value.get('min')}-{value['max']}" if "max" in value else f"{value.get('min')}+"
    else:
        text = str(value).strip("[]")
    match = _COUNT.fullmatch(text)
    count = Count(int(match[1]), MAX_ID if match[3] else int(match[2] or match[1])) if match else None
    if count is None or not (0 if kind == "gpu" else 1) <= count.least <= count.most <= MAX_ID:
        raise InputError(f"the count of {quoted(kind)} must be a positive number or a plain range, not {quoted(value)}")
    return count


def _mapping(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = holder.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"the jobspec's {key} must be an object")
    return value


def _command(data: Mapping[str, Any]) -> str:
    try:
        command = data["tasks"][0]["command"]
        return str(command if isinstance(command, str) else command[0]).rpartition("/")[2]
    except (KeyError, IndexError, TypeError):
        return "job"
