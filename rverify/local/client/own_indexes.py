"""Work out the index by which this very process reaches each of a job's GPUs.

A runtime counts from 0 what the process's masks and its device cgroup leave. Under CUDA_VISIBLE_DEVICES=3,1, GPU 1 is
`cuda:1` and GPU 3 is `cuda:0`. That follows from the masks, except where the runtime has an order of its own, as CUDA
has for unlike cards. There the runtime is asked, in a child process.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

from rverify.base.errors import UnavailableError
from rverify.binding import intel
from rverify.binding.mask_reader import MaskReader
from rverify.binding.runtimes import MASK_VARIABLES, RUNTIMES, gpus_by_index, required_uuids
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.mps_daemon import find_daemon
from rverify.topology.model import Gpu, Topology
from rverify.topology.probe.answer import FAILED, HUNG, RUNTIME_NAMES, Answer
from rverify.topology.probe.ask import ask_runtime
from rverify.verify.runtime_devices import could_be


def own_indexes(
    topology: Topology, gpu_ids: Sequence[int], env: Mapping[str, str], accessible: IdSet | None
) -> tuple[int, ...]:
    """Return each GPU's index in its vendor's runtime, for a process with this environment and device cgroup.

    Raises UnavailableError if that process cannot reach one of them.
    """
    gpus = {gpu.id: gpu for gpu in topology.gpus}
    index_of: dict[int, int] = {}
    for vendor in {gpus[gpu_id].vendor for gpu_id in gpu_ids} & RUNTIMES.keys():
        from_masks = _from_masks(topology, vendor, env, accessible)
        offered = [] if _follows_from_masks(topology, vendor, env) else _offered_gpus(topology, vendor, env)
        index_of.update(_from_runtime(offered, from_masks) if any(offered) else from_masks)
    for gpu_id in gpu_ids:
        if gpu_id not in index_of:
            masks = "".join(f" under {name}={env[name]}" for name in MASK_VARIABLES if name in env)
            raise UnavailableError(
                f"GPU {gpu_id} has no index in this process{masks}. Use it from a child that has the lease's `env`"
            )
    return tuple(index_of[gpu_id] for gpu_id in gpu_ids)


def _follows_from_masks(topology: Topology, vendor: str, env: Mapping[str, str]) -> bool:
    """Return whether the runtime is known to count this vendor's GPUs as the topology does."""
    gpus = [gpu for gpu in topology.gpus if gpu.vendor == vendor]
    if any(gpu.id in required_uuids(topology) for gpu in gpus):  # MIG, or a lost card
        return False
    if vendor == "nvidia":
        if find_daemon(env):  # MPS renumbers its clients' devices
            return False
        if len({(gpu.model, gpu.display_only) for gpu in gpus}) == 1:  # then "fastest first" is the order of PCI
            return True
    return RUNTIMES[vendor].rules(topology).settings.items() <= env.items()


def _from_masks(topology: Topology, vendor: str, env: Mapping[str, str], accessible: IdSet | None) -> dict[int, int]:
    """Return the indexes by GPU id, as the vendor's masks give them."""
    devices = gpus_by_index(topology, vendor, accessible)
    reader = MaskReader(topology, env)
    visible = RUNTIMES[vendor].visible_gpus(reader, devices)
    by_index: Mapping[int, Gpu | None] = dict(enumerate(visible)) if reader.variables else devices
    if vendor == "intel" and env.get(intel.HIERARCHY) == "COMPOSITE" and intel.hierarchy(topology) == "FLAT":
        cards = list(dict.fromkeys(gpu.pci for gpu in visible if gpu))  # a tile is reached through its card
        return {gpu.id: cards.index(gpu.pci) for gpu in visible if gpu}
    return {gpu.id: index for index, gpu in by_index.items() if gpu}


def _from_runtime(offered: Sequence[Sequence[Gpu]], unmasked: Container[int]) -> dict[int, int]:
    """Return the indexes by GPU id, as the runtime gives them. `unmasked` are the GPUs that the masks leave."""
    index_of: dict[int, int] = {}
    for index, gpus in enumerate(offered):
        if len(gpus) > 1 and gpus[0].is_mig:
            # An older driver gives all instances their card's UUID. Then only a mask can tell which one this is.
            gpus = [gpu for gpu in gpus if gpu.id in unmasked]
            if len(gpus) > 1:
                continue
        for gpu in gpus:
            index_of.setdefault(gpu.id, index)
    return index_of


def _offered_gpus(topology: Topology, vendor: str, env: Mapping[str, str]) -> list[list[Gpu]]:
    """Return the GPUs that each of the runtime's devices could be. It has no devices if it is absent."""
    answer = _ask_once(vendor, frozenset(env.items()))
    if answer.outcome in (FAILED, HUNG):
        _ask_once.cache_clear()
        raise UnavailableError(
            f"the indexes of the GPUs are not known, because {RUNTIME_NAMES[vendor]} {answer.detail}"
        )
    gpus = [gpu for gpu in topology.gpus if gpu.vendor == vendor]
    return [[gpu for gpu in gpus if could_be(device, gpu)] for device in answer.devices]


@lru_cache(maxsize=8)
def _ask_once(vendor: str, env: frozenset[tuple[str, str]]) -> Answer:
    return ask_runtime(vendor, dict(env))
