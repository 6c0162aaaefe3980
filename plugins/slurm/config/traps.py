"""Faults in one kind of node's Slurm configuration that Slurm itself passes over, or reports only on the node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rverify.base.text import natural_key, plural
from rverify.plugins.slurm.config.conf import Device, SlurmConf, gpu_ids
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.verify.findings import ERROR, WARNING, Fault

STRICT_SOCKETS = (24, 11)
_NO_IDS = IdSet()


class NodeConfig:
    """One node's part of the configuration. `version` is Slurm's, if it is known."""

    def __init__(self, conf: SlurmConf, host: str, topology: Topology | None, version: tuple[int, int] | None) -> None:
        self.conf, self.host, self.topology, self.version = conf, host, topology, version
        self.node = conf.nodes[host]
        self.gpus = [gpu for gpu in conf.devices(host, "gpu") if gpu.file]
        self.shards = conf.devices(host, "shard")
        self.ids = gpu_ids(self.gpus, topology)
        self.autodetect = conf.autodetect(host)

    def ids_of(self, gpus: Sequence[Device]) -> IdSet:
        return IdSet(id_ for id_, gpu in zip(self.ids, self.gpus) if gpu in gpus)

    @property
    def is_reordered(self) -> bool:
        return self.ids != sorted(self.ids)

    @property
    def socket_unit(self) -> str:
        """The field of `Core` that Slurm takes for a socket."""
        if self.conf.has("slurmdparameters", "numa_node_as_socket"):
            return "numa"
        return "l3" if self.conf.has("slurmdparameters", "l3cache_as_socket") else "package"


def find_traps(config: NodeConfig) -> Iterator[Fault]:
    for find in (_counts, _files, _shards, _cores, _order, _masks):
        yield from find(config)


def _counts(config: NodeConfig) -> Iterator[Fault]:
    conf, node = config.conf, config.node
    for name in ("gpu", "shard"):
        declared = [(type_, count) for kind, type_, count in node.gres if kind == name]
        devices = conf.devices(config.host, name)
        total, found = sum(count for _, count in declared), sum(device.amount for device in devices)
        if (total or found) and not conf.has("grestypes", name):
            yield Fault("gres-type-missing", ERROR, _NO_IDS, f"GresTypes lacks {name}, so Slurm ignores it. Add it.")
        if total != found and (devices or name == "gpu") and not (name == "gpu" and config.autodetect):
            text = f"{node.line.place} has {name}:{total}, and gres.conf has {found}. Make them agree."
            yield Fault("gres-count-mismatch", ERROR if total > found or name == "shard" else WARNING, _NO_IDS, text)
        elif name == "gpu" and not config.autodetect:
            for type_, count in declared:
                typed = sum(device.amount for device in devices if device.type == type_)
                if type_ and typed < count:
                    text = f"{node.line.place} has gpu:{type_}:{count}, and gres.conf has {typed} of Type={type_}."
                    yield Fault("gres-type-mismatch", ERROR, _NO_IDS, text)
        if total and name == "shard" and not conf.has("selecttype", "cons_tres") and "selecttype" in conf.settings:
            yield Fault("needs-cons-tres", ERROR, _NO_IDS, "shards work only with SelectType=select/cons_tres.")


def _files(config: NodeConfig) -> Iterator[Fault]:
    for gpu in config.conf.devices(config.host, "gpu"):
        if gpu.file is None and not config.autodetect:
            yield Fault(
                "gpu-without-file", ERROR, _NO_IDS, f"{gpu.line.place} has no File=, so Slurm ignores these GPUs."
            )
    files = Counter(gpu.file for gpu in config.gpus)
    for file in (file for file, count in files.items() if count > 1):
        twice = [gpu for gpu in config.gpus if gpu.file == file]
        yield Fault("file-listed-twice", ERROR, config.ids_of(twice), f"{twice[-1].line.place} lists {file} again.")
    for shards in config.shards:
        if shards.file and shards.file not in files and not config.autodetect:
            text = f"{shards.line.place} puts shards on {shards.file}, which no Name=gpu line has."
            yield Fault("shard-without-gpu", ERROR, _NO_IDS, text)


def _shards(config: NodeConfig) -> Iterator[Fault]:
    counts = [shards.amount for shards in config.shards if shards.file]
    if len(set(counts)) < 2:
        return
    base, extra = divmod(sum(counts), len(counts))
    evened = ", ".join(str(base + (at >= len(counts) - extra)) for at in range(len(counts)))
    written = ", ".join(map(str, counts))
    effect = f"{config.shards[0].line.place}: Slurm silently turns the shard counts {written} into {evened}"
    if config.gpus and not config.autodetect and not any(gpu.cores or gpu.type for gpu in config.gpus):
        cause = "the Name=gpu lines have neither Cores= nor Type=. Add one of them"
    elif any(name == "shard" and type_ for name, type_, _ in config.node.gres) and not any(
        s.type for s in config.shards
    ):
        cause = f"{config.node.line.place} gives the shards a type and gres.conf does not. Drop the type"
    else:
        return
    yield Fault("shard-counts-ignored", ERROR, IdSet(config.ids), f"{effect}, because {cause}.")


def _cores(config: NodeConfig) -> Iterator[Fault]:
    node, unit = config.node, config.socket_unit
    size, total = node.cores_per_socket, node.sockets * node.cores_per_socket
    for line in {gpu.line.place: gpu.line for gpu in config.gpus if gpu.cores}.values():
        gpus = [gpu for gpu in config.gpus if gpu.line is line]
        cores, ids = gpus[0].cores or _NO_IDS, config.ids_of(gpus)
        if cores.last >= total:
            text = f"{line.place} has Cores={cores}, and {node.line.place} has {plural(total, 'core')}."
            yield Fault("cores-out-of-range", ERROR, ids, f"{text} Cores= takes logical core indexes, not CPU numbers.")
            continue
        whole = IdSet.from_spans((first // size * size, last // size * size + size - 1) for first, last in cores.spans)
        if unit != "package" and config.topology:
            groups = {getattr(core, unit) for core in config.topology.cores if core.id in cores}
            whole = IdSet(core.id for core in config.topology.cores if getattr(core, unit) in groups)
        elif unit != "package":
            continue  # only the topology knows where those sockets end
        if whole != cores:
            strict = config.version is None or config.version >= STRICT_SOCKETS
            cure = f"Use Cores={whole}" + ", or SlurmdParameters=numa_node_as_socket" * (unit == "package")
            text = (
                f"{line.place}: Cores={cores} splits a socket. From 24.11, Slurm marks the node INVAL for it. {cure}."
            )
            yield Fault("cores-split-socket", ERROR if strict else WARNING, ids, text)


def _order(config: NodeConfig) -> Iterator[Fault]:
    conf, ids = config.conf, IdSet(config.ids)
    binds = conf.has("taskplugin", "cgroup")
    if conf.constrains_devices and not binds and config.gpus:
        text = "ConstrainDevices=yes does nothing unless TaskPlugin has task/cgroup."
        yield Fault("devices-not-constrained", WARNING, ids, text)
    files = [gpu.file or "" for gpu in config.gpus]
    if config.autodetect:
        if files != sorted(files, key=natural_key):
            text = f"AutoDetect={config.autodetect} sorts the GPUs again, so the order of the lines is no preference."
            yield Fault("gpu-order-ignored", WARNING, ids, text)
        return
    if not config.is_reordered:
        if config.ids != list(range(len(config.ids))) and all("nvidia" in file for file in files):
            text = f"gres.conf skips a GPU, so Slurm's masks, which count its lines, do not name GPUs {ids}."
            yield Fault("gpu-skipped", WARNING, ids, f"{text} List every GPU.")
        return
    if not conf.constrains_devices or ("taskplugin" in conf.settings and not binds):
        order = ", ".join(map(str, config.ids))
        text = (
            f"{config.gpus[0].line.place}: the GPUs are listed as {order}. A mask counts lines, so a job lands on a GPU"
        )
        yield Fault(
            "gpu-order-unsafe",
            ERROR,
            ids,
            f"{text} that Slurm did not book. Set ConstrainDevices=yes, with task/cgroup.",
        )
    if len({gpu.cores for gpu in config.gpus}) > 1:
        text = "the GPUs are on different sockets, and Slurm puts a job's socket before the order of the lines."
        yield Fault("gpu-order-ignored", WARNING, ids, text)
    if config.shards and conf.has("selecttypeparameters", "ll_shared_gres"):
        yield Fault("gpu-order-ignored", WARNING, ids, "LL_SHARED_GRES picks the least loaded GPU, whatever the order.")


def _masks(config: NodeConfig) -> Iterator[Fault]:
    amd = IdSet(gpu.id for gpu in config.topology.gpus if gpu.vendor == "amd") if config.topology else None
    for gpu, id_ in zip(config.gpus, config.ids):
        flags = gpu.line.values.get("flags", "").lower()
        is_amd = "amd_gpu_env" in flags or ("renderD" in (gpu.file or "") if amd is None else id_ in amd)
        stacks = ("nvidia_gpu_env" in flags and "amd_gpu_env" in flags) or not ("_env" in flags or config.autodetect)
        if is_amd and stacks and not config.conf.constrains_devices:
            text = "Slurm sets both ROCR_ and CUDA_VISIBLE_DEVICES, which on AMD GPUs stack and hide all but GPU 0."
            cure = "Set Flags=amd_gpu_env, or install the TaskProlog"
            yield Fault("masks-stack", WARNING, IdSet(config.ids), f"{gpu.line.place}: {text} {cure}.")
            return
