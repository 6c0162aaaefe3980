"""Find where one node's Slurm configuration disagrees with its hardware."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rverify.base.text import named_ids, plural
from rverify.plugins.slurm.slurmd.acceptance import socket_faults
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout, core_ids_to_indexes, counted_cores
from rverify.plugins.slurm.slurmd.identity import BY_ORDER, MISSING, RECORDED
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR, WARNING, Fault
from rverify.topology.model import LOST, UNHEALTHY, Core, Gpu, Topology, cores_of_threads
from rverify.verify.health import health_faults

_AMD_MODELS_WITH_PARTITIONS = re.compile("MI[3-9][0-9]{2}|Aqua Vanjaram", re.IGNORECASE)
_DUMP_ADVICE = "To be sure, dump the node with: rverify dump"


def hardware_faults(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Yield every fault that a topology shows in a node's configuration. One that rests on a guess is a warning."""
    yield from missing_hardware(config, topology)
    yield from _efficiency_core_faults(config, topology)
    if topology.has_io:
        yield from _unlisted_gpus(config, topology)
        yield from _files_on_node_without_gpus(config, topology)
        yield from _guessed_files(config, topology)
        yield from _shards_on_exclusive_gpus(config, topology)
        yield from _remote_cores(config, topology)
        yield from _cores_not_given(config, topology)
        yield from _autodetected_core_faults(config, topology)


def missing_hardware(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Yield the GPUs and CPUs that the configuration has and the node lacks, and the GPUs that are unhealthy.

    The hooks drain a node for these, so none rests on a guess.
    """
    if not topology.has_io:
        if config.gpus:
            text = "the topology has no I/O devices, so it cannot show that the GPUs exist."
            yield Fault("no-io-devices", ERROR, IdSet(config.ids), text)
    elif missing := _missing_indexes(config):
        yield _missing_gpu_fault(config, topology, missing)
    yield from health_faults(gpu for gpu in topology.gpus if gpu.id in config.offered)
    yield from _missing_cpus(config, topology, _cpu_count(topology.cores))


def unusable_indexes(config: NodeConfig, topology: Topology) -> IdSet:
    """Return Slurm's indexes of the GPUs that are missing, lost or unhealthy."""
    failed_ids = IdSet(gpu.id for gpu in topology.gpus if gpu.state in (LOST, UNHEALTHY)) & config.offered
    failed_indexes = IdSet(index for index, match in enumerate(config.matches) if match.ids & failed_ids)
    return _missing_indexes(config) | failed_indexes


def why_gpus_may_be_hidden(config: NodeConfig, topology: Topology) -> str | None:
    """Say why the node may have more GPUs than its topology shows. Return None if the topology can be trusted."""
    if any(fault.code == "driver-failed" for fault in topology.doubts):
        return "its driver did not answer"
    if _has_unchecked_mig(config):
        return "hwloc does not show MIG instances"
    if config.autodetect and len(config.gpus) <= sum(gpu.tiles for gpu in topology.gpus):
        return "Level Zero may show slurmd each tile"
    cards = [gpu for gpu in topology.gpus if _may_have_amd_partitions(gpu)]
    if cards and all(gpu.backend == "pci" for gpu in cards) and len(config.gpus) >= 2 * len(cards):
        return "hwloc alone does not show AMD's partitions"
    return None


def _may_have_amd_partitions(gpu: Gpu) -> bool:
    return gpu.vendor == "amd" and (not gpu.model or bool(_AMD_MODELS_WITH_PARTITIONS.search(gpu.model)))


def _has_unchecked_mig(config: NodeConfig) -> bool:
    return any(fault.code == "mig-unknown" for fault in config.registration.faults)


def _missing_indexes(config: NodeConfig) -> IdSet:
    """Return Slurm's indexes of the GPUs that the node lacks for certain."""
    if not config.has_missing_gpu or config.topology is None or why_gpus_may_be_hidden(config, config.topology):
        return IdSet()
    return IdSet(index for index, match in enumerate(config.matches) if match.basis == MISSING)


def _missing_gpu_fault(config: NodeConfig, topology: Topology, missing_indexes: IdSet) -> Fault:
    ids = config.ids_at(missing_indexes)
    offered = named_ids("GPU", ids)
    present = named_ids("GPU", topology.gpu_ids)
    missing_files = [config.gpus[index].own_file for index in missing_indexes if config.gpus[index].own_file]
    present_files = dict.fromkeys(gpu.device_files[-1] for gpu in topology.gpus if gpu.device_files)
    if missing_files:
        offered += f" ({', '.join(missing_files)})"
        if present_files:
            present += f" ({', '.join(present_files)})"
    return Fault("gpu-missing", ERROR, ids, f"Slurm offers {offered}, but the node has {present}.")


def _cpu_count(cores: Iterable[Core]) -> int:
    return sum(len(core.pus) for core in cores)


def _missing_cpus(config: NodeConfig, topology: Topology, present_cpus: int) -> Iterator[Fault]:
    """Compare the number of CPUs. Like Slurm, compare only the total, since a line may count threads as cores."""
    node = config.node
    if 0 < present_cpus < node.cpus:
        if CpuLayout(node.sockets, node.cores_per_socket, node.threads).has_only_cpus:
            ids = cores_of_threads(range(_cpu_count(topology.cores), node.cpus), topology.cores)
        else:
            ids = IdSet(range(len(topology.cores), node.cores))
        text = f"{node.line.place} has {plural(node.cpus, 'CPU')}, but the node has {present_cpus}."
        severity = WARNING if config.conf.has("slurmdparameters", "config_overrides") else ERROR
        yield Fault("core-missing", severity, ids, text)


def _efficiency_core_faults(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Find a node that has its declared CPUs only together with efficiency cores, which slurmd does not count."""
    if config.node.cpus <= _cpu_count(topology.cores):
        cause = "Slurm leaves out efficiency cores, unless SlurmdParameters has allow_ecores."
        for fault in _missing_cpus(config, topology, _cpu_count(counted_cores(config, topology))):
            yield fault._replace(detail=f"{fault.detail} {cause}")


def _unlisted_gpus(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Find compute GPUs that Slurm does not have, unless another fault already accounts for them."""
    unlisted = IdSet(gpu.id for gpu in topology.gpus if not gpu.display_only) - config.offered
    has_count_mismatch = config.node.total("gpu") > len(config.gpus)
    is_in_other_fault = any(fault.ids & unlisted for fault in config.registration.faults)
    if unlisted and not has_count_mismatch and not is_in_other_fault:
        text = f"Slurm is not told of {named_ids('GPU', unlisted)}, which any job can open."
        yield Fault("gpu-extra", WARNING, unlisted, text)


def _files_on_node_without_gpus(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    if config.gpus or topology.gpus:
        return
    record = next((record for record in config.registration.gres["gpu"].listed if record.files), None)
    if record:
        text = f"the node has no GPU, so slurmd finds no {record.files[0]} and stops."
        yield record.line.fault("gpu-missing", f"{text} Start the line with NodeName= and the nodes that have one.")


def _guessed_files(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Warn where the topology cannot confirm which GPU a device file is, or that it exists."""
    if config.has_missing_gpu and not _has_unchecked_mig(config):
        reason = why_gpus_may_be_hidden(config, topology)
        if reason:
            counts = f"Slurm offers {plural(len(config.gpus), 'GPU')} and the topology has {len(topology.gpus)}"
            yield Fault("gpu-file-guessed", WARNING, IdSet(), f"{counts}, but {reason}. {_DUMP_ADVICE}")
    guessed = [gpu for gpu, match in zip(config.gpus, config.matches) if match.basis == BY_ORDER]
    if guessed:
        ids = config.ids_of(guessed)
        files = ", ".join(gpu.own_file for gpu in guessed)
        text = f"the topology records no device minors, so it is a guess that {files} means {named_ids('GPU', ids)}."
        yield guessed[0].line.fault("gpu-file-guessed", f"{text} {_DUMP_ADVICE}", WARNING, ids)


def _shards_on_exclusive_gpus(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Warn of GPUs that Slurm would give to several jobs, and that only one process can use."""
    shared = IdSet(id_ for id_, shards in zip(config.ids, config.shares()) if shards > 1)
    if ids := IdSet(gpu.id for gpu in topology.gpus if gpu.exclusive_process) & shared:
        text = (
            f"Slurm shares {named_ids('GPU', ids)}, in exclusive-process mode with no MPS daemon: a second job fails."
        )
        advice = "Start an MPS daemon, set the mode (nvidia-smi -c DEFAULT), or remove the shards."
        yield Fault("gpu-exclusive-shared", WARNING, ids, f"{text} {advice}")


def _remote_cores(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Find GPUs whose Cores= has none of their local cores."""
    counted = counted_cores(config, topology)
    if config.node.cores > len(counted):
        return  # the NodeName line counts threads as cores, so its indexes are not the topology's
    local_cores_by_id = {gpu.id: core_ids_to_indexes(gpu.cores, counted) for gpu in topology.gpus}
    gpu_count_by_cores = Counter(device.cores for device in config.gpus)
    for device, match in zip(config.gpus, config.matches):
        local_cores = local_cores_by_id.get(match.ids.first)
        if match.basis == MISSING or not local_cores or not device.cores or device.cores & local_cores:
            continue
        # Minors need not follow PCI order. So after a guessed match, the line is certainly wrong only if no order would
        # make it right: if gres.conf gives these cores to more GPUs than are local to them.
        local_gpu_count = sum(1 for cores in local_cores_by_id.values() if cores & device.cores)
        is_certain = match.basis == RECORDED or gpu_count_by_cores[device.cores] > local_gpu_count
        gpu = topology.gpu(match.ids.first)
        text = f"this line has Cores={device.cores}, but {gpu.describe()} is next to cores {local_cores}."
        if not is_certain:
            text += f" That {device.own_file} is this GPU is a guess; `rverify dump` records it."
        yield device.line.fault("cores-not-local", text, ERROR if is_certain else WARNING, match.ids)


def _cores_not_given(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Warn of GPUs without Cores=, if one of them is local to only some of the node's cores."""
    if config.autodetect or config.is_generated:  # `gres-conf` leaves it out for mode priority
        return
    ids = config.ids_of([gpu for gpu in config.gpus if not gpu.cores]) & config.offered
    if any(topology.gpu(id_).cores not in (topology.core_ids, IdSet()) for id_ in ids):
        text = "without Cores=, Slurm pairs jobs with GPUs far from their cores."
        yield Fault("cores-not-given", WARNING, ids, text)


def _autodetected_core_faults(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """Warn once if AutoDetect would find cores that split a socket, assuming that the driver agrees with hwloc."""
    counted = counted_cores(config, topology)
    if not config.autodetect or config.node.cores != len(counted):
        return
    for device in config.gpus:
        cores = core_ids_to_indexes(device.detected.cores, counted) if device.detected else None
        if not cores:
            continue
        fault = next(socket_faults(config, cores, f"{config.autodetect} likely finds cores {cores}, which"), None)
        if fault:
            yield fault._replace(severity=WARNING, ids=config.offered)
            return
