"""Build the table that the Prolog and the health check leave for the TaskProlog: a node's GPUs, NICs and vendor rules.

The table is JSON. `../task_prolog.py` reads it, and `table_format.py` describes its keys.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rverify.binding import fabrics
from rverify.binding.nics import NicChooser
from rverify.binding.runtimes import node_rules, required_uuids, uuid_entry
from rverify.plugins.slurm.conf.gres_lines import VENDOR_FLAGS
from rverify.plugins.slurm.hooks.nic_choice import NicChoice
from rverify.plugins.slurm.jobs.step import gpu_files, with_slurms_intel_tiles
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.slurmd.numbering import RENUMBERED_VARIABLE, mask_to_renumber
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu, Topology

VERSION = 2  # must equal TABLE_VERSION in task_prolog.py


def task_table(config: NodeConfig, choice: NicChoice) -> dict[str, object]:
    """Return the table of a node whose topology is known, ready for `json.dumps`."""
    assert config.topology is not None
    topology = with_slurms_intel_tiles(config, config.topology)
    files = gpu_files(config)
    rows = [
        {
            "vendor": gpu.vendor,
            "index": gpu.index,
            "uuid": uuid_entry(gpu),
            "file": str(files[gpu.id]) if gpu.id in files else None,
            "nics": _entries_by_fabric(topology, nic_names),
            "cpu_rings": [_cpu_mask(topology.pus_of(cores)) for cores in topology.cores_by_distance(gpu.id)],
            "kind": _kind(config, gpu),
        }
        for gpu, nic_names in zip(topology.gpus, _nics_of_each_gpu(topology, choice))
    ]
    rules = node_rules(topology).to_dict()
    return {"version": VERSION, "rules": rules, "gpus": rows, "numbering": _numbering(config, topology)}


def _cpu_mask(cpus: IdSet) -> str:
    """Return CPUs as a hexadecimal mask, the form in which Slurm gives those of a task."""
    return hex(sum(1 << cpu for cpu in cpus))


def _kind(config: NodeConfig, gpu: Gpu) -> str | None:
    """Return a text that is equal for GPUs that a task could have in each other's place, or None if it must stay.

    CUDA uses only the first MIG instance of a mask. And a mask that Flags= keeps Slurm from setting is the user's own.
    """
    flags = config.registration.env_flags
    if gpu.is_mig or (flags and VENDOR_FLAGS.get(gpu.vendor) not in flags):
        return None
    # Like cards can differ in memory by a few MiB, as after a retired page.
    memory_gib = round((gpu.memory or 0) / 2**30)
    return f"{gpu.vendor} {gpu.model} {gpu.profile} {memory_gib}G"


def _nics_of_each_gpu(topology: Topology, choice: NicChoice) -> Iterator[Sequence[str]]:
    """Yield the names of the NICs to export for each GPU in turn."""
    chooser = NicChooser(topology, choice.allowed)
    is_unrestricted = choice.max_hca == "inf" and choice.allowed is None
    times_chosen = Counter[str]()
    # With a fixed number of NICs for each GPU, prefer those chosen least so far among NICs that are equally close.
    load = times_chosen if isinstance(choice.max_hca, int) else None
    for gpu in topology.gpus:
        names = () if is_unrestricted else chooser.choose([gpu.id], choice.max_hca, load)
        times_chosen.update(names)
        yield names


def _entries_by_fabric(topology: Topology, nic_names: Sequence[str]) -> dict[str, list[str]]:
    """Group NICs by their kind of fabric, each written as that fabric's variables want it."""
    entries: dict[str, list[str]] = {}
    for nic in map(topology.nic, nic_names):
        entries.setdefault(fabrics.kind_of(nic), []).append(fabrics.nic_entry(nic))
    return entries


def _numbering(config: NodeConfig, topology: Topology) -> dict[str, object] | None:
    """Return the table's `numbering`, which is Slurm's order of the GPUs, or None if masks need no renumbering."""
    mask = mask_to_renumber(config)
    if mask is None:
        return None
    rows: list[int] = []
    for match in config.matches:
        # Lines of gres.conf that share one device file, as Intel's tiles do, take that card's GPUs in turn.
        candidates = [row for row, gpu in enumerate(topology.gpus) if gpu.id in match.ids]
        rows.append(next((row for row in candidates if row not in rows), candidates[0]))
    uuids = required_uuids(topology)
    return {
        "mask": mask,
        "copy": RENUMBERED_VARIABLE,
        "rows": rows,
        "uuids": {str(row): uuids[gpu.id] for row, gpu in enumerate(topology.gpus) if gpu.id in uuids},
        "counts_from_zero": config.conf.denies_other_gpus,
    }
