"""Match each GPU in slurmd's list with a GPU of the node's topology.

Device files decide, where the topology records them. Elsewhere the match is a guess: from the comment that `gres-conf`
wrote on the line, else from the number in the file's name, else from the order of the files.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rverify.base.limits import MAX_DEVICE_ID
from rverify.base.text import natural_key
from rverify.plugins.slurm.slurmd.devices import Device
from rverify.plugins.slurm.slurmd.divided_cards import group_by_device_file, is_from_driver
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu, Topology

ID_COMMENT = "rverify GPU"  # `gres-conf` ends each GPU's line with `# rverify GPU 2`
NEAR_COMMENT = "near cores"  # and adds `near cores 16-23` where the line's Cores= does not say that
_ID_COMMENT_PATTERN = re.compile(rf"{ID_COMMENT} ([0-9]{{1,4}}(?:[-,][0-9]{{1,4}})*)\b")

# The values of `Match.basis`.
RECORDED = "recorded"  # the topology has the device file, or AutoDetect found the card
GUESSED = "guessed"  # from the line's comment or the file's name
BY_ORDER = "by order"  # a weaker guess, for when the numbers of the /dev/nvidiaN files do not fit the node
MISSING = "missing"  # the node has no GPU that this one could be


class Match(NamedTuple):
    """The GPU of the topology that one of Slurm's GPUs is, and how that is known."""

    ids: IdSet  # several for a card whose tiles share its file; for a missing GPU, the id that it would have had
    basis: str


def identify(devices: Sequence[Device], topology: Topology | None) -> list[Match]:
    """Return a match for each device, in their order. Without a topology, every match is a guess."""
    if topology is None or len(devices) <= len(topology.gpus):
        return _match_devices(devices, topology)
    # Lines that repeat a file are the tiles of one card, which the topology may have as one GPU. They get one match.
    card_keys = [device.own_file or index for index, device in enumerate(devices)]
    cards = dict(zip(card_keys, devices))
    matches = dict(zip(cards, _match_devices(list(cards.values()), topology)))
    return [matches[key] for key in card_keys]


def with_mig_instances(topology: Topology, devices: Sequence[Device]) -> Topology:
    """Return the topology with the MIG instances of gres.conf in the place of their cards.

    hwloc alone shows only the cards. A topology that would have shown the instances is returned as it is.
    """
    instances = [device for device in devices if device.is_mig and device.card_minor is not None]
    shows_instances = any(gpu.is_mig or is_from_driver(gpu) for gpu in topology.gpus if gpu.vendor == "nvidia")
    if not instances or shows_instances:
        return topology
    minor_by_id = _card_minors(topology, devices)
    instances.sort(key=lambda device: natural_key(device.own_file))
    gpus: list[Gpu] = []
    for card in topology.gpus:
        on_this_card = [device for device in instances if device.card_minor == minor_by_id.get(card.id)]
        partitions = [_as_instance(card, number, device) for number, device in enumerate(on_this_card)]
        for gpu in partitions or [card]:
            index_within_vendor = sum(other.vendor == gpu.vendor for other in gpus)
            gpus.append(replace(gpu, id=len(gpus), index=index_within_vendor, peers=IdSet()))
    return replace(topology, gpus=tuple(gpus))


def _card_minors(topology: Topology, devices: Sequence[Device]) -> dict[int, int]:
    """Return the N of /dev/nvidiaN for each card that gres.conf uses, by the card's id."""
    cards = {}
    for device in devices:
        if device.card_minor is not None:
            line = device.line._replace(comment="")  # the id in the comment counts instances, not cards
            cards[device.card_minor] = Device(line, None, (f"/dev/nvidia{device.card_minor}",))
    matches = identify(list(cards.values()), topology)
    return {match.ids.first: minor for minor, match in zip(cards, matches) if match.basis != MISSING}


def _as_instance(card: Gpu, number: int, device: Device) -> Gpu:
    profile = device.type or "MIG"
    return replace(card, partition=number, profile=profile, uuid=None, memory=None, device_files=device.files)


def _match_devices(devices: Sequence[Device], topology: Topology | None) -> list[Match]:
    """Match in three passes, from the most certain to the least. No GPU of the topology is matched twice."""
    presumed = _presumed_ids(devices)
    if topology is None or not topology.has_io:
        return [Match(ids, GUESSED) for ids in presumed]

    # A device is matched with a group of GPUs: the tiles of a card, unless Slurm has a GPU for each tile.
    free = group_by_device_file(topology.gpus)
    if len(devices) > len(free) and all(len(device.files) != 1 for device in devices):
        free = [[gpu] for gpu in topology.gpus]
    matches: dict[int, Match] = {}

    def claim(index: int, group: list[Gpu] | None, basis: str) -> None:
        if group is not None and group in free:
            free.remove(group)
            matches[index] = Match(IdSet(gpu.id for gpu in group), basis)

    # First pass: the device files that the topology records.
    for index, device in enumerate(devices):
        claim(index, next((group for group in free if _is_recorded(device, group)), None), RECORDED)

    # Second pass: the presumed ids. They are trusted if all of them fit, or if the topology is `stamped`, which means
    # that it keeps the node's ids when it is restricted. They are also used if the node has too few GPUs, since they
    # tell best which one is gone.
    unmatched = [index for index in range(len(devices)) if index not in matches]
    unmatched.sort(key=lambda index: presumed[index].first)
    guesses = {index: _first_possible(devices[index], free, presumed[index]) for index in unmatched}
    if topology.stamped or all(guesses.values()) or len(unmatched) > len(free):
        for index in unmatched:
            claim(index, guesses[index], GUESSED)

    # Third pass: the GPUs that are left, in order.
    if not topology.stamped:
        for index in unmatched:
            if index not in matches:
                basis = BY_ORDER if devices[index].card_minor is not None else GUESSED
                claim(index, _first_possible(devices[index], free), basis)

    return [matches.get(index) or Match(presumed[index], MISSING) for index in range(len(devices))]


def _is_recorded(device: Device, group: Sequence[Gpu]) -> bool:
    """Return whether AutoDetect or the topology's device files show that a device is this group of GPUs."""
    if device.detected:
        return any(gpu.id == device.detected.id for gpu in group)
    gpu = group[0]
    recorded_names = {os.path.basename(file) for file in gpu.device_files} or {gpu.render_node or ""}
    return recorded_names <= set(device.file_names) and device.is_mig == gpu.is_mig


def _first_possible(device: Device, groups: Sequence[list[Gpu]], among: IdSet | None = None) -> list[Gpu] | None:
    """Return the first group of GPUs that a device could be. With `among`, it must have one of those ids."""
    for group in groups:
        if (among is None or group[0].id in among) and _could_be(device, group[0]):
            return group
    return None


def _could_be(device: Device, gpu: Gpu) -> bool:
    """Return whether a device could be a GPU: whether nothing that the topology records rules it out."""
    if not device.files:
        return True
    if device.is_mig != gpu.is_mig:
        return False
    if device.card_minor is not None:
        if gpu.vendor == "nvidia":
            return not gpu.device_files
        # Only NVIDIA has /dev/nvidiaN. A test cluster's fake files, outside /dev, have that name for any vendor.
        return not device.own_file.startswith("/dev/")
    return not (device.has_render_node and gpu.render_node)


def _presumed_ids(devices: Sequence[Device]) -> list[IdSet]:
    """Return the ids that the devices' comments give, or else those that they have if minors follow PCI order.

    NVIDIA's GPUs come first, with MIG instances in their card's place. So if /dev/nvidia0 has three instances, they
    are GPUs 0 to 2, and /dev/nvidia1 is GPU 3.
    """
    instances_by_minor = Counter(device.card_minor for device in devices if device.is_mig)
    ids: dict[int, int] = {}
    next_id = 0
    for index in sorted(range(len(devices)), key=lambda index: _file_order(devices[index])):
        minor = devices[index].card_minor or 0
        shift = sum(count - 1 for card, count in instances_by_minor.items() if card is not None and card < minor)
        ids[index] = max(next_id, minor + shift)
        next_id = ids[index] + 1
    return [_ids_in_comment(device) or IdSet([ids[index]]) for index, device in enumerate(devices)]


def _file_order(device: Device) -> tuple[object, ...]:
    """Return a key that sorts NVIDIA's files by minor, then other files by name, then devices without files."""
    return (not device.files, device.card_minor is None, device.card_minor or 0, natural_key(device.own_file))


def _ids_in_comment(device: Device) -> IdSet | None:
    """Return the ids of a `# rverify GPU 2` comment. It counts only on a line that lists exactly one GPU."""
    values = device.line.values
    found = _ID_COMMENT_PATTERN.search(device.line.comment)
    has_one_file = "file" in values and not re.search(r"[\[,]", values["file"])
    if not found or not (has_one_file or "multiplefiles" in values):
        return None
    try:
        return IdSet.coerce(found[1], MAX_DEVICE_ID)
    except ValueError:
        return None
