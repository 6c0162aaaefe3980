"""Write one node's lines for gres.conf, and the values for its NodeName line, from a `NodeOffer`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.gres_lines import OWN_LINK, VENDOR_FLAGS
from rverify.plugins.slurm.conf.node_lines import GresEntry
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.generate.node_warnings import node_warnings
from rverify.plugins.slurm.generate.site.records import GpuMemory
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout, Sockets, core_ids_to_indexes
from rverify.plugins.slurm.slurmd.divided_cards import group_by_device_file
from rverify.plugins.slurm.slurmd.identity import ID_COMMENT, NEAR_COMMENT
from rverify.plugins.slurm.slurmd.offer import NodeOffer, OfferedGpu
from rverify.rspec.idset import IdSet
from rverify.topology import mig
from rverify.topology.model import Gpu, Topology

_FIRST_RENDER_NODE = 128
_SAFE_PATH = re.compile(r"/[\w/.+@:-]+", re.ASCII)  # has nothing that could end the value or the line

DeviceFiles = Mapping[int, Sequence[str]]  # by GPU id


class GeneratedNode(NamedTuple):
    """One node's part of the configuration, without its name, so that identical hosts can share it."""

    gres_lines: tuple[str, ...]
    shareable_files: frozenset[str]  # the files that a line of shards can name: those of the GPUs that have just one
    layout: CpuLayout | None  # None if the dump has no cores
    gres: tuple[GresEntry, ...]
    weight: int | None
    policy_sets_shards: bool  # whether the policy gives any GPU a max_sessions, even one of 1
    needs_cons_tres: bool
    is_strictly_ordered: bool  # as for `NodeOffer`
    gpu_memory: tuple[GpuMemory, ...] | None
    warnings: tuple[str, ...]
    changes_order: bool = False  # whether the site has the GPUs in another order now

    @property
    def has_autodetect(self) -> bool:
        """Return whether the lines turn AutoDetect on."""
        return any(line.startswith("AutoDetect=") for line in self.gres_lines)

    @property
    def has_shards(self) -> bool:
        """Return whether the node's Gres= has shards."""
        return any(entry.name == "shard" for entry in self.gres)


class GresConf(NamedTuple):
    """The lines that `gres-conf` prints for three files, and its warnings. The field names are the keys of `--json`."""

    gres_conf: list[str]
    slurm_conf: list[str]
    cgroup_conf: list[str]
    warnings: list[str]

    def comments(self) -> list[str]:
        """Return comments for gres.conf that say what the other two files need."""
        comments = []
        for name, lines in (("slurm.conf", self.slurm_conf), ("cgroup.conf", self.cgroup_conf)):
            comments.append(f"# {name} needs:")
            comments += (f"#   {line}" for line in lines)
        return comments

    def text(self) -> str:
        """Return a whole gres.conf: the comments, and then the lines."""
        return "".join(f"{line}\n" for line in (*self.comments(), *self.gres_conf))


def generate_node(
    offer: NodeOffer, sockets: Sockets, known_files: DeviceFiles, autodetect: str | None, release: Release | None
) -> GeneratedNode:
    """Write one node's lines. A GPU's files come from `known_files`, else from the topology, else from a guess.

    `autodetect` is the plugin that is to find the cores and links, if any. `release` is None if it is not known.
    """
    files: dict[int, Sequence[str]] = {}
    shards: dict[int, int] = {}
    lines = [f"AutoDetect={autodetect}"] if autodetect else []
    cores = cores_by_id(offer, sockets)
    has_links = not autodetect and _should_write_links(offer, release)
    for offered in offer.gpus:
        gpu = offered.gpu
        files[gpu.id] = known_files.get(gpu.id) or gpu.device_files or _guess_files(gpu, offer.topology)
        cores_on_line = IdSet() if autodetect else cores[gpu.id]
        line = _gpu_line(offered, offer.gpus, files[gpu.id], cores_on_line, has_links)
        lines.append(f"{line}  # {_comment(offered, cores_on_line, sockets)}")
        if count := offer.shards(offered):
            shards[gpu.id] = count
    gpu_memory = _gpu_memory(offer)
    shard_types = _shard_types(offer, shards, files) if gpu_memory else {}
    lines += _shard_lines(shards, files, shard_types)

    counts_by_type = Counter(offered.type for offered in offer.gpus)
    gres = [GresEntry("gpu", type_ or None, count) for type_, count in counts_by_type.items()]
    shards_by_type: Counter[str | None] = Counter()
    for id_, count in shards.items():
        shards_by_type[shard_types.get(id_)] += count
    gres += (GresEntry("shard", type_, count) for type_, count in shards_by_type.items())
    return GeneratedNode(
        gres_lines=tuple(lines),
        shareable_files=frozenset(paths[0] for paths in files.values() if len(paths) == 1),
        layout=sockets.layout(),
        gres=tuple(gres),
        weight=offer.weight,
        policy_sets_shards=any(offered.settings.max_sessions is not None for offered in offer.gpus),
        needs_cons_tres=bool(shards) or _fails_under_select_linear(offer, sockets, cores),
        is_strictly_ordered=offer.is_strictly_ordered and not autodetect,
        gpu_memory=gpu_memory,
        warnings=tuple(node_warnings(offer, sockets, has_autodetect=bool(autodetect))),
    )


def _should_write_links(offer: NodeOffer, release: Release | None) -> bool:
    """Return whether Links= would get jobs the GPUs that the policy wants for them."""
    if offer.is_strictly_ordered:
        return False  # Slurm would choose all but the first of a job's GPUs by their links
    return releases.or_assumed(release) < releases.LEAST_LINKED_GPUS_FIRST


def _gpu_memory(offer: NodeOffer) -> tuple[GpuMemory, ...] | None:
    """Return what the shards of each GPU stand for, or None if the policy gives no GPU a session_memory."""
    if not any(offered.settings.session_memory for offered in offer.gpus):
        return None
    return tuple(
        GpuMemory(offered.gpu.id, offered.settings.memory or offered.gpu.memory, offered.settings.session_memory)
        for offered in offer.gpus
        if offer.shards(offered)
    )


def cores_by_id(offer: NodeOffer, sockets: Sockets) -> dict[int, IdSet]:
    """Return each GPU's Cores=, which is empty for a line that has none."""
    cores = {offered.gpu.id: sockets.cores_near(offered.gpu) for offered in offer.gpus}
    if offer.is_strictly_ordered and offer.order.across_sockets and len(set(cores.values())) > 1:
        # Slurm chooses a job's cores first, and then takes a GPU of their socket before any earlier line.
        return dict.fromkeys(cores, IdSet())
    return cores


def _comment(offered: OfferedGpu, cores: IdSet, sockets: Sockets) -> str:
    """Return the comment by which rverify knows a line's GPU, and its local cores, where it has no dump."""
    comment = f"{ID_COMMENT} {offered.ids}"
    local_cores = core_ids_to_indexes(offered.gpu.cores, sockets.cores)
    if local_cores and local_cores != cores:
        comment += f" {NEAR_COMMENT} {local_cores}"
    return comment


def _gpu_line(
    offered: OfferedGpu, all_gpus: Sequence[OfferedGpu], files: Sequence[str], cores: IdSet, has_links: bool
) -> str:
    for file in files:
        if not _SAFE_PATH.fullmatch(file):
            raise InputError(f"gres.conf cannot hold the device file {file!r} of {offered.gpu.describe()}")
    file_key = "MultipleFiles" if len(files) > 1 else "File"
    pairs = ["Name=gpu"]
    if offered.type:
        pairs.append(f"Type={offered.type}")
    pairs.append(f"{file_key}={','.join(files)}")
    if cores:
        pairs.append(f"Cores={cores}")
    if has_links and any(_link(gpu, other) == 1 for gpu in all_gpus for other in all_gpus):
        links = [str(_link(offered, other)) for other in all_gpus]
        pairs.append(f"Links={','.join(links)}")
    # Without Flags=, Slurm sets every vendor's mask, and AMD's then stack. It also wants the same flags on every line.
    vendors = {other.gpu.vendor for other in all_gpus}
    flags = sorted(VENDOR_FLAGS[vendor] for vendor in vendors if vendor in VENDOR_FLAGS)
    if flags:
        pairs.append(f"Flags={','.join(flags)}")
    return " ".join(pairs)


def _link(offered: OfferedGpu, other: OfferedGpu) -> int:
    """Return the entry for `other` in a GPU's Links=: -1 for the GPU itself, 1 for a directly linked one, else 0."""
    if other is offered:
        return OWN_LINK
    return 1 if other.ids & offered.gpu.peers else 0


def _shard_types(offer: NodeOffer, shards: Mapping[int, int], files: DeviceFiles) -> dict[int, str]:
    """Return the type of each GPU's shards, by which a job can ask for the memory of one model.

    Return none unless every GPU has a type and a line of shards, since Slurm wants types for all or for none.
    """
    types = {offered.gpu.id: offered.type for offered in offer.gpus}
    are_all_possible = all(type_ and id_ in shards and len(files[id_]) == 1 for id_, type_ in types.items())
    return types if are_all_possible else {}


def _shard_lines(shards: Mapping[int, int], files: DeviceFiles, types: Mapping[int, str]) -> list[str]:
    """Write a line for each GPU's shards. File= cannot name a MIG instance, so a node with one gets a single count."""
    if any(len(files[id_]) > 1 for id_ in shards):
        return [f"Name=shard Count={sum(shards.values())}"]
    lines = []
    for id_, count in shards.items():
        name = f"Name=shard Type={types[id_]}" if types else "Name=shard"
        lines.append(f"{name} File={files[id_][0]} Count={count}")
    return lines


def _fails_under_select_linear(offer: NodeOffer, sockets: Sockets, cores_of_lines: Mapping[int, IdSet]) -> bool:
    """Return whether there is a type whose GPUs, taken together, are local to only some of the cores.

    select/linear gives a job all cores, so no job could get a GPU of that type.
    """
    all_cores = IdSet(range(len(sockets.cores)))
    cores_by_type: dict[str, IdSet] = {}
    for offered in offer.gpus:
        cores = cores_of_lines[offered.gpu.id] or all_cores
        cores_by_type[offered.type] = cores_by_type.get(offered.type, IdSet()) | cores
    return any(cores != all_cores for cores in cores_by_type.values())


def _guess_files(gpu: Gpu, topology: Topology) -> tuple[str, ...]:
    """Return the device files that a GPU has if its driver numbers them in PCI order."""
    if gpu.vendor == "nvidia":
        return _guess_nvidia_files(gpu, topology)
    return (f"/dev/dri/renderD{_guess_render_node(gpu, topology)}",)


def _guess_nvidia_files(gpu: Gpu, topology: Topology) -> tuple[str, ...]:
    minor = gpu.index
    if any(other.is_mig for other in topology.gpus):  # `index` then counts instances, and a minor counts cards
        card_addresses = list(dict.fromkeys(other.pci for other in topology.gpus if other.vendor == "nvidia"))
        minor = card_addresses.index(gpu.pci)
    capability_minors: tuple[int, ...] = ()
    if gpu.is_mig:
        capability_minors = mig.usual_minors(minor, gpu_instance=1 + (gpu.partition or 0), compute_instance=0)
    return mig.device_files(minor, capability_minors)


def _guess_render_node(gpu: Gpu, topology: Topology) -> int:
    """Return the N of /dev/dri/renderDN. The render nodes of a card's partitions follow that of its first."""
    known_on_card = [other.render_node for other in topology.gpus if other.pci == gpu.pci and other.render_node]
    if known_on_card and gpu.pci:
        return int(known_on_card[0].removeprefix("renderD")) + (gpu.partition or 0)
    # Each earlier GPU takes one render node, except for the tiles that share their card's.
    earlier_cards = [tiles for tiles in group_by_device_file(topology.gpus) if tiles[0].id < gpu.id]
    extra_tiles = sum(len(tiles) - 1 for tiles in earlier_cards)
    return _FIRST_RENDER_NODE + gpu.id - extra_tiles
