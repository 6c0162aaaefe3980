"""The TaskProlog: give a task the GPUs and NICs next to its CPUs, and the variables that must go with Slurm's mask.

    python -I -S task_prolog.py TABLE

slurmstepd runs this before every task, and applies the `export NAME=VALUE` and `unset NAME` lines that it prints. A
"mask" is a variable that selects GPUs, such as CUDA_VISIBLE_DEVICES. The script never changes which GPUs a step has on
the node. It may change their order in a mask that all tasks share, or which task has which under --gpus-per-task. And
where a runtime such as CUDA numbers them differently from Slurm, it rewrites the mask in the runtime's numbers.

To start quickly, it is a plain script that imports none of rverify's modules, except for several bound tasks and under
NVIDIA's MPS. The GPUs and their vendors' rules are in TABLE, which the Prolog and the health check write for the node
(see hooks/table_format.py). A "row" is a position in the table's list of GPUs.
"""

from __future__ import annotations

import json
import os
import sys

TABLE_VERSION = 2
_REBUILD_SECONDS = 30
_MPS_PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"  # these two are as in topology/drivers/mps_daemon.py
_MPS_DEFAULT_PIPE_DIRECTORY = "/tmp/nvidia-mps"

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from rverify.plugins.slurm.hooks.bound_step import BoundStep
    from rverify.plugins.slurm.hooks.table_format import FabricRules, Gpu, NodeRules, Numbering, Table, VendorRules


def main(path: str) -> None:
    """Print the lines for slurmstepd, from the table in the file `path`."""
    with open(path, encoding="utf-8") as file:
        table: Table = json.load(file)
    stem = path.removesuffix(".json")
    if table["version"] != TABLE_VERSION:
        table = _rebuilt_table(host=os.path.basename(stem))
    lines = instructions(table["rules"], table["gpus"], os.environ, table.get("numbering"), f"{stem}.jobs")
    print("\n".join(lines))


def _rebuilt_table(host: str) -> Table:
    """Build the table afresh, in place of one that another release of rverify left on the node.

    Only new steps of jobs that were running at an upgrade pay for this, since the next Prolog or health check replaces
    the file. If it fails, this script prints nothing, and the task starts with the environment that Slurm gave it.
    """
    import subprocess

    # The task's own variables, such as its mask or HWLOC_XMLFILE, must not change the picture of the node.
    env = {"PATH": "/usr/bin:/bin", "SLURM_CONF": os.environ.get("SLURM_CONF", "")}
    command = [sys.executable, "-I", "-m", "rverify.plugins.slurm.hooks.print_table", host]
    table: Table = json.loads(subprocess.check_output(command, env=env, cwd="/", timeout=_REBUILD_SECONDS))
    return table


def instructions(
    rules: NodeRules,
    gpus: list[Gpu],
    slurms_env: Mapping[str, str],
    numbering: Numbering | None = None,
    jobs_file: str | None = None,
) -> Iterator[str]:
    """Yield the lines for slurmstepd. `jobs_file` is the Prolog's record of the GPUs that each job was given."""
    step = _bound_step(slurms_env)
    env = dict(slurms_env)
    if step:
        openable = {number: gpus[row] for number, row in _rows_by_slurm_number(numbering, gpus).items()}
        is_confined = not all(_can_open(gpu["file"]) for gpu in gpus)
        env.update(step.choose_gpus(rules, openable, None if is_confined else jobs_file))

    renumbered = _renumbered_masks(numbering, gpus, env) if numbering else {}
    if numbering and renumbered:
        slurms_mask = env[numbering["mask"]]
        env.update(_mask_variables(rules, renumbered, slurms_mask, env))
        env[numbering["copy"]] = slurms_mask

    own_gpus = _selected_gpus(rules, gpus, env)
    if step:
        masks, own_gpus = step.order_mask(rules, own_gpus, env)
        env.update(masks)
    yield from (f"export {name}={value}" for name, value in env.items() if slurms_env.get(name) != value)

    for vendor in rules["vendors"]:
        if renumbered and vendor["vendor"] not in renumbered:
            continue
        if vendor["mask"] in env:
            yield from _runtime_lines(rules, vendor, env)
        elif vendor["shield"]:  # as in a step with --gres=none, which inherits from the batch script
            yield from _unset_if_ours(vendor["shield"], env)

    yield from _mps_lines(rules, gpus, env)

    for fabric in rules["fabrics"]:
        yield from _nic_lines(fabric, own_gpus, env)


def _make_rverify_importable() -> None:
    """Put the package on the path, which -S leaves bare. This file is rverify/plugins/slurm/task_prolog.py."""
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))


def _bound_step(env: Mapping[str, str]) -> BoundStep | None:
    """Return the task's step, if that has several tasks on this node and Slurm has bound them to CPUs."""
    if "," not in env.get("SLURM_GTIDS", "") or not env.get("SLURM_CPU_BIND_LIST"):
        return None
    _make_rverify_importable()
    from rverify.plugins.slurm.hooks.bound_step import bound_step

    return bound_step(env)


def _rows_by_slurm_number(numbering: Numbering | None, gpus: list[Gpu]) -> dict[str, int]:
    """Return the row of each GPU that this task can open, by the number that it has in Slurm's masks."""
    runtime_numbers = _runtime_numbers(gpus)
    if numbering is None:
        return {number: row for row, number in runtime_numbers.items()}
    rows = numbering["rows"]
    if numbering["counts_from_zero"]:
        rows = sorted(row for row in rows if row in runtime_numbers)
    return {str(position): row for position, row in enumerate(rows) if row in runtime_numbers}


def _renumbered_masks(numbering: Numbering, gpus: list[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """Return, by vendor, Slurm's mask in the runtime's numbers. Return {} unless each entry is a GPU that opens."""
    runtime_numbers = _runtime_numbers(gpus)
    row_by_slurm_number = _rows_by_slurm_number(numbering, gpus)
    entries_by_vendor: dict[str, list[str]] = {}
    for slurm_number in env.get(numbering["mask"], "").split(","):
        row = row_by_slurm_number.get(slurm_number)
        if row is None:
            return {}
        entry = numbering["uuids"].get(str(row), runtime_numbers[row])
        entries_by_vendor.setdefault(gpus[row]["vendor"], []).append(entry)
    return {vendor: ",".join(entries) for vendor, entries in entries_by_vendor.items()}


def _mask_variables(
    rules: NodeRules, masks: Mapping[str, str], slurms_mask: str, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that set `masks`, and that hide the GPUs of any other vendor whose mask Slurm set too."""
    variables = {}
    for vendor in rules["vendors"]:
        if vendor["vendor"] in masks:
            variables[vendor["mask"]] = masks[vendor["vendor"]]
        elif env.get(vendor["mask"]) == slurms_mask:
            variables.update(vendor["hidden"])
    return variables


def _runtime_numbers(gpus: list[Gpu]) -> dict[int, str]:
    """Return, by row, the number by which its runtime knows each GPU that this task can open."""
    accessible = [row for row, gpu in enumerate(gpus) if _can_open(gpu["file"])]
    if len(accessible) == len(gpus):
        return {row: str(gpus[row]["index"]) for row in accessible}
    # Under a device cgroup, a runtime counts only the GPUs that it can open.
    numbers = {}
    count_by_vendor: dict[str, int] = {}
    for row in sorted(accessible, key=lambda row: gpus[row]["index"]):
        vendor = gpus[row]["vendor"]
        number = count_by_vendor.get(vendor, 0)
        numbers[row] = str(number)
        count_by_vendor[vendor] = number + 1
    return numbers


def _runtime_lines(rules: NodeRules, vendor: VendorRules, env: Mapping[str, str]) -> Iterator[str]:
    """Yield the lines that make the vendor's runtime read Slurm's mask as Slurm means it."""
    if len(rules["vendors"]) == 1:
        kept = (vendor["mask"], vendor["shield"])
        yield from (f"unset {name}" for name in rules["stale"] if name in env and name not in kept)
    for name, value in vendor["settings"].items():
        # The order is forced, or the mask could select another job's GPU. The user may override the other settings.
        if name not in env or (name == vendor.get("order") and env[name] != value):
            yield f"export {name}={value}"
    if vendor["shield"]:
        # The second mask counts within the first, so 0,1,... lets all of the task's GPUs through.
        gpu_count = len(env[vendor["mask"]].split(","))
        yield from _export_as_ours(vendor["shield"], ",".join(map(str, range(gpu_count))))


def _mps_lines(rules: NodeRules, gpus: list[Gpu], env: Mapping[str, str]) -> list[str]:
    """Return the lines for a task under an MPS daemon. A failure here must not cost the task its other lines."""
    try:
        variables = _mps_variables(rules, gpus, env)
    except Exception as error:
        print(f"rverify: cannot look for an MPS daemon: {error!r}", file=sys.stderr)
        return []
    return [f"export {name}={value}" for name, value in variables.items()]


def _mps_variables(rules: NodeRules, gpus: list[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep NVIDIA's mask right under an MPS daemon, which can renumber the GPUs."""
    mask = next((env.get(vendor["mask"]) for vendor in rules["vendors"] if vendor["vendor"] == "nvidia"), None)
    has_several_cards = sum(gpu["vendor"] == "nvidia" for gpu in gpus) > 1  # a node's only card is always 0
    pipe_directory = env.get(_MPS_PIPE_VARIABLE, _MPS_DEFAULT_PIPE_DIRECTORY)
    if not (mask and has_several_cards and os.path.isdir(pipe_directory)):
        return {}
    _make_rverify_importable()  # few nodes get here, so only those pay for an import
    from rverify.topology.drivers.mps_daemon import Card, find_daemon

    daemon = find_daemon(env)
    if daemon is None:
        return {}
    cards = [
        Card(int(number), gpus[row]["index"], gpus[row]["uuid"])
        for row, number in _runtime_numbers(gpus).items()
        if gpus[row]["vendor"] == "nvidia"
    ]
    return daemon.client_variables(mask, cards)


def _nic_lines(fabric: FabricRules, selected: list[Gpu], env: Mapping[str, str]) -> list[str]:
    """Return the lines that set a fabric's variable to the NICs of the selected GPUs, unless the user has set it."""
    name = fabric["variable"]
    if name in env and not _is_ours(name, env):
        return []
    nics = dict.fromkeys(nic for gpu in selected for nic in gpu["nics"].get(fabric["kind"], ()))
    value = fabric["prefix"] + ",".join(nics)
    if nics and value.isprintable():  # a line break would start a new instruction
        return _export_as_ours(name, value)
    return _unset_if_ours(name, env)


def _export_as_ours(name: str, value: str) -> list[str]:
    """Export a variable and a copy, RVERIFY_NAME. A later step inherits both, and so can tell if the user set it."""
    return [f"export {name}={value}", f"export RVERIFY_{name}={value}"]


def _is_ours(name: str, env: Mapping[str, str]) -> bool:
    return name in env and env[name] == env.get(f"RVERIFY_{name}")


def _unset_if_ours(name: str, env: Mapping[str, str]) -> list[str]:
    return [f"unset {name}", f"unset RVERIFY_{name}"] if _is_ours(name, env) else []


def _selected_gpus(rules: NodeRules, gpus: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that the masks in `env` select, in the masks' order."""
    runtime_numbers = _runtime_numbers(gpus)
    selected = []
    for vendor in rules["vendors"]:
        borrowed_mask = env.get(vendor["borrowed"] or "", "")
        for entry in dict.fromkeys(env.get(vendor["mask"], borrowed_mask).split(",")):
            for row, number in runtime_numbers.items():
                gpu = gpus[row]
                if gpu["vendor"] == vendor["vendor"] and entry in (number, gpu["uuid"]):
                    selected.append(gpu)
    return selected


def _can_open(path: str | None) -> bool:
    """Tell whether the device cgroup allows a file. Unlike `open`, this wakes no driver, which can take seconds."""
    return path is None or os.access(path, os.R_OK)


if __name__ == "__main__":
    main(sys.argv[1])
