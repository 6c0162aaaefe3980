"""What a broker leaves beside its socket for the job shells and the `rverify check` of its own node."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from rverify.base.errors import InputError
from rverify.binding import fabrics, intel
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

VERSION = 1


def note_path(uri: str, rank: int, suffix: str) -> str:
    return os.path.join(os.path.dirname(uri.removeprefix("local://")), f"rverify-{rank}.{suffix}")


def read_note(uri: str, rank: int) -> dict[str, Any]:
    """Empty if the instance runs without the plugin."""
    try:
        with open(note_path(uri, rank, "json"), encoding="utf-8") as file:
            note: dict[str, Any] = json.load(file)
    except FileNotFoundError:
        return {}
    if note["version"] > VERSION:
        raise InputError("this instance was started by a newer rverify; upgrade to check it")
    return note


def launch_table(view: Topology, accessible: IdSet | None, *, simulated: bool, constrained: bool) -> str:
    """The node's devices, as a Lua chunk for the shell plugin."""
    gpus = [
        {
            **{key: getattr(gpu, key) for key in ("id", "vendor", "index", "uuid")},
            "mig": gpu.uuid if gpu.uuid and gpu.uuid.startswith("MIG-") else None,
            "cores": dict.fromkeys(gpu.cores, True),
            "closest": gpu.nics,
            "nics": [name for name, _ in gpu.nic_distances],
        }
        for gpu in view.gpus
    ]
    nics = {nic.name: {"kind": nic.kind, "device": fabrics.nic_entry(nic)} for nic in view.nics}
    table = {
        "version": VERSION,
        "simulated": simulated,
        "constrained": constrained,
        "accessible": None if accessible is None else list(accessible),
        "intel_hierarchy": intel.hierarchy(view),
        "vendors": view.vendors,
        "gpus": gpus,
        "nics": nics,
    }
    return f"return {_lua(table)}\n"


def _lua(value: object) -> str:
    if isinstance(value, str):
        return '"' + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03d}" for b in value.encode()) + '"'
    if isinstance(value, Mapping):
        return "{" + ",".join(f"[{_lua(key)}]={_lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "{" + ",".join(map(_lua, value)) + "}"
    return "nil" if value is None else json.dumps(value)
