"""The TaskProlog: export the NICs next to a task's GPUs, and clear masks that would stack. It never changes the GPUs.

It runs before every task, as a plain script, so it does without rverify's modules. The GPUs and their vendors' rules
are in the table that the Prolog and the health check leave for the node.

    python -I -S task_prolog.py TABLE
"""

from __future__ import annotations

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import TypedDict

    class VendorRules(TypedDict):
        vendor: str
        mask: str
        settings: dict[str, str]
        borrowed: str | None

    class FabricRules(TypedDict):
        kind: str
        variable: str
        prefix: str

    class NodeRules(TypedDict):
        vendors: list[VendorRules]
        fabrics: list[FabricRules]
        stale: list[str]

    class Gpu(TypedDict):
        vendor: str
        index: int
        uuid: str | None
        file: str | None
        nics: dict[str, list[str]]


def instructions(rules: NodeRules, gpus: list[Gpu], env: Mapping[str, str]) -> Iterator[str]:
    """Lines for slurmstepd."""
    for vendor in (vendor for vendor in rules["vendors"] if vendor["mask"] in env):
        if len(rules["vendors"]) == 1:
            yield from (f"unset {name}" for name in rules["stale"] if name in env and name != vendor["mask"])
        yield from (f"export {name}={value}" for name, value in vendor["settings"].items() if name not in env)
    selected = _selected(rules, gpus, env)
    for fabric in rules["fabrics"]:
        name = fabric["variable"]
        # A step inherits what was exported for the batch script. The copy tells that from the user's own choice.
        copy = f"RVERIFY_{name}"
        if name in env and env[name] != env.get(copy):
            continue
        devices = dict.fromkeys(device for gpu in selected for device in gpu["nics"].get(fabric["kind"], ()))
        value = fabric["prefix"] + ",".join(devices)
        if devices and value.isprintable():
            yield from (f"export {name}={value}", f"export {copy}={value}")
        elif name in env:
            yield from (f"unset {name}", f"unset {copy}")


def _selected(rules: NodeRules, gpus: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    opening = [gpu for gpu in gpus if _opens(gpu["file"])]
    selected = []
    for vendor in rules["vendors"]:
        entries = env.get(vendor["mask"], env.get(vendor["borrowed"] or "", "")).split(",")
        for position, gpu in enumerate(gpu for gpu in opening if gpu["vendor"] == vendor["vendor"]):
            # Under a device cgroup, the runtime counts only the GPUs that open.
            if str(position if len(opening) < len(gpus) else gpu["index"]) in entries or gpu["uuid"] in entries:
                selected.append(gpu)
    return selected


def _opens(path: str | None) -> bool:
    """`access` consults the device cgroup, and unlike `open` it does not wake the driver, which can take seconds."""
    return path is None or os.access(path, os.R_OK)


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        table = json.load(file)
    if table["version"] == 1:  # from before an upgrade; the next Prolog or health check replaces it
        sys.path.append(os.path.abspath(os.path.join(__file__, "..", "..", "..", "..")))
        from rverify.plugins.slurm.hooks.task_table import from_version_1

        table = from_version_1(table)
    if table["version"] == 2:
        print("\n".join(instructions(table["rules"], table["gpus"], os.environ)))
