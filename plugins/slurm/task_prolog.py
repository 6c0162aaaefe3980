"""The TaskProlog: export the NICs next to a task's GPUs, and clear masks that would stack. It never changes the GPUs.

It runs before every task, as a plain script, so it imports nothing from rverify. It reads the table that the Prolog and
the health check leave for the node.

    python -I -S task_prolog.py TABLE
"""

from __future__ import annotations

import json
import os
import sys

_MASKS = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES", "intel": "ZE_AFFINITY_MASK"}
_STACKED = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_NIC_VARIABLES = ("UCX_NET_DEVICES", "NCCL_IB_HCA", "FI_CXI_DEVICE_NAME")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any


def instructions(gpus: list[dict[str, Any]], env: Mapping[str, str]) -> Iterator[str]:
    """Lines for slurmstepd."""
    vendors = {gpu["vendor"] for gpu in gpus}
    if vendors == {"amd"} and _MASKS["amd"] in env:
        yield from (f"unset {name}" for name in _STACKED if name in env)
    if "nvidia" in vendors and _MASKS["nvidia"] in env and "CUDA_DEVICE_ORDER" not in env:
        yield "export CUDA_DEVICE_ORDER=PCI_BUS_ID"
    selected = _selected(gpus, env)
    for name in _NIC_VARIABLES:
        # A step inherits what was exported for the batch script. The copy tells that from the user's own choice.
        copy = f"RVERIFY_{name}"
        if name in env and env[name] != env.get(copy):
            continue
        values = [gpu["nics"][name] for gpu in selected if name in gpu["nics"]]
        devices = dict.fromkeys(device for value in values for device in value.lstrip("=").split(","))
        value = "=" * (name == "NCCL_IB_HCA") + ",".join(devices)
        if devices and value.isprintable():
            yield from (f"export {name}={value}", f"export {copy}={value}")
        elif name in env:
            yield from (f"unset {name}", f"unset {copy}")


def _selected(gpus: list[dict[str, Any]], env: Mapping[str, str]) -> list[dict[str, Any]]:
    opening = [gpu for gpu in gpus if _opens(gpu["file"])]
    selected = []
    for vendor, variable in _MASKS.items():
        entries = env.get(variable, env.get(_MASKS["nvidia"], "") if vendor == "amd" else "").split(",")
        for position, gpu in enumerate(gpu for gpu in opening if gpu["vendor"] == vendor):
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
    if table["version"] == 1:
        print("\n".join(instructions(table["gpus"], os.environ)))
