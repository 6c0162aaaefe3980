"""From what a policy offers of one node to its lines in gres.conf and slurm.conf."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.plugins.slurm.config.cpu_layout import Sockets
from rverify.plugins.slurm.config.identity import ID_COMMENT
from rverify.plugins.slurm.config.offer import NodeOffer, OfferedGpu
from rverify.plugins.slurm.config.shortfalls import shortfalls
from rverify.plugins.slurm.config.units import sharing_a_file
from rverify.rspec.idset import IdSet
from rverify.topology import mig
from rverify.topology.model import Gpu, Topology

CGROUP_CONF = ("ConstrainDevices=yes",)
_FLAGS = {"nvidia": "nvidia_gpu_env", "amd": "amd_gpu_env", "intel": "intel_gpu_env"}
_FIRST_RENDER_NODE = 128

Files = Mapping[int, Sequence[str]]


class NodeText(NamedTuple):
    """One node's part of the files, without its name."""

    gres_lines: tuple[str, ...]
    node_words: tuple[str, ...]
    has_shards: bool
    warnings: tuple[str, ...]


class GresConf(NamedTuple):
    """The lines of three files, and the warnings."""

    gres_conf: list[str]
    slurm_conf: list[str]
    cgroup_conf: list[str]
    warnings: list[str]

    def text(self) -> str:
        notes = [("slurm.conf", self.slurm_conf), ("cgroup.conf", self.cgroup_conf)]
        comments = [line for name, lines in notes for line in (f"# {name} needs:", *(f"#   {each}" for each in lines))]
        return "".join(f"{line}\n" for line in (*comments, *self.gres_conf))


def gres_conf(offer: NodeOffer, hosts: str | None, *, numa_as_socket: bool = False) -> GresConf:
    """For one kind of node."""
    topology = offer.topology
    if not offer.gpus:
        raise InputError("there is no GPU to list" + "; the topology has no I/O devices" * (not topology.has_io))
    node = node_text(offer, numa_as_socket)
    name = hosts or re.sub(r"[^A-Za-z0-9._-]", "_", topology.host or "HOSTS")
    slurm = [
        gres_types(node.has_shards),
        *settings(offer.policy.mode, node.has_shards, numa_as_socket),
        " ".join([f"NodeName={name}", *node.node_words]),
    ]
    lines = [f"NodeName={hosts} {line}" if hosts else line for line in node.gres_lines]
    return GresConf(lines, slurm, list(CGROUP_CONF), list(node.warnings))


def gres_types(has_shards: bool) -> str:
    return "GresTypes=gpu,shard" if has_shards else "GresTypes=gpu"


def settings(mode: str, has_shards: bool, numa_as_socket: bool) -> list[str]:
    return [
        "SelectType=select/cons_tres",
        *["SelectTypeParameters=CR_Core,LL_SHARED_GRES"] * (has_shards and mode == "load"),
        "TaskPlugin=task/cgroup,task/affinity",
        *["SlurmdParameters=numa_node_as_socket"] * numa_as_socket,
    ]


def node_text(offer: NodeOffer, numa_as_socket: bool = False, files: Files | None = None) -> NodeText:
    """`files`, by GPU id, go before those that the topology records."""
    sockets = Sockets(offer.topology, "numa" if numa_as_socket else "package")
    known = {gpu.id: gpu.device_files for gpu in offer.topology.gpus if gpu.device_files} | dict(files or {})
    paths = {each.gpu.id: known.get(each.gpu.id) or _usual_files(each.gpu, offer.topology) for each in offer.gpus}
    lines = [_gpu_line(each, offer.gpus, paths[each.gpu.id], sockets.near(each.gpu)) for each in offer.gpus]
    shards = {each.gpu.id: count for each in offer.gpus if (count := offer.shards(each))}
    if any(len(paths[id_]) > 1 for id_ in shards):
        lines.append(f"Name=shard Count={sum(shards.values())}")
    else:
        lines += [f"Name=shard File={paths[id_][0]} Count={count}" for id_, count in shards.items()]
    gres = [f"gpu:{name}:{count}" for name, count in Counter(each.type for each in offer.gpus).items()]
    gres += [f"shard:{sum(shards.values())}"] * bool(shards)
    words = [
        *sockets.shape(),
        *[f"Gres={','.join(gres)}"] * bool(gres),
        *[f"Weight={offer.weight}"] * bool(offer.weight),
    ]
    guessed = IdSet(id_ for id_ in paths if id_ not in known)
    return NodeText(tuple(lines), tuple(words), bool(shards), tuple(shortfalls(offer, sockets, guessed)))


def _gpu_line(own: OfferedGpu, gpus: Sequence[OfferedGpu], files: Sequence[str], cores: IdSet) -> str:
    for file in files:
        if not re.fullmatch(r"/[\w/.+@:-]+", file, re.ASCII):
            raise InputError(f"gres.conf cannot hold the device file {file!r} of {own.gpu.describe()}")
    words = ["Name=gpu", f"Type={own.type}", f"{'MultipleFiles' if len(files) > 1 else 'File'}={','.join(files)}"]
    words += [f"Cores={cores}"] * bool(cores)
    if any(other.ids & each.gpu.peers for each in gpus for other in gpus if other is not each):
        words.append(
            "Links=" + ",".join("-1" if each is own else str(int(bool(each.ids & own.gpu.peers))) for each in gpus)
        )
    # Slurm's default sets every vendor's mask, and AMD's then stack. It also wants the same flags on every line.
    if flags := sorted({_FLAGS[each.gpu.vendor] for each in gpus if each.gpu.vendor in _FLAGS}):
        words.append(f"Flags={','.join(flags)}")
    return f"{' '.join(words)}  # {ID_COMMENT} {own.ids}"


def _usual_files(gpu: Gpu, topology: Topology) -> tuple[str, ...]:
    if gpu.vendor == "nvidia":
        cards = list(dict.fromkeys(each.pci for each in topology.gpus if each.vendor == "nvidia"))
        minor = cards.index(gpu.pci) if any(each.is_mig for each in topology.gpus) else gpu.index
        return mig.device_files(minor, mig.usual_minors(minor, 1 + (gpu.partition or 0), 0) if gpu.is_mig else ())
    first = next((each.render_node for each in topology.gpus if each.pci == gpu.pci and each.render_node), None)
    if first and gpu.pci:
        number = int(first.removeprefix("renderD")) + (gpu.partition or 0)
    else:
        before = (unit for unit in sharing_a_file(topology.gpus) if unit[0].id < gpu.id)
        number = _FIRST_RENDER_NODE + gpu.id - sum(len(unit) - 1 for unit in before)
    return (f"/dev/dri/renderD{number}",)
