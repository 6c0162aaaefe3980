"""One vendor's GPUs on the whole node, in order, from what its driver says and the cards that are on record."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from rverify.topology.drivers.answer import Answer, Device
from rverify.topology.drivers.kernel import address_order
from rverify.topology.drivers.states import HIDDEN, LOST, OK

if TYPE_CHECKING:
    from rverify.topology.model import Gpu

GONE = "it is no longer on the PCI bus"


class Habits(NamedTuple):
    backend: str  # hwloc's name for the runtime's devices
    counts_by_address: bool
    unmentioned: Device  # what a card is that the driver says nothing of


HABITS = {
    "nvidia": Habits("nvml", True, Device(None, HIDDEN, inferred=True)),
    "amd": Habits("rsmi", False, Device(None, LOST, "it is on the bus, and the driver does not list it")),
    "intel": Habits("ze", False, Device(None, OK)),
}


def line_up(answer: Answer, recorded: Sequence[Gpu]) -> list[Device]:
    """Every device has its PCI address. A recorded card that has left the bus is there too, as lost."""
    habits, on_record = HABITS[answer.vendor], _by_card(recorded, answer.vendor)
    others: dict[str, list[Device]] = {}
    for device in answer.unlisted:
        others.setdefault(device.pci or "", []).append(device)
    accounted = {device.pci for device in answer.listed} | {card.pci for card in answer.unused}
    sees_the_bus = bool(accounted & set(answer.bus))
    for pci in {*on_record, *(answer.bus if answer.vendor == "amd" else ())} - accounted - set(others):
        is_gone = sees_the_bus and pci not in answer.bus
        others[pci] = [Device(pci, LOST, GONE) if is_gone else habits.unmentioned._replace(pci=pci)]
    devices = _with_addresses(answer.listed, others, habits)
    for pci in sorted(others, key=address_order):
        later = (at for at, device in enumerate(devices) if address_order(device.pci or "") > address_order(pci))
        place = next(later, len(devices)) if habits.counts_by_address else len(devices)
        devices[place:place] = others[pci]
    cards = ((pci or "", list(parts)) for pci, parts in groupby(devices, key=lambda device: device.pci))
    return [device for pci, parts in cards for device in _as_recorded(answer.vendor, parts, on_record.get(pci, ()))]


def has_a_card_in_common(answer: Answer, recorded: Sequence[Gpu]) -> bool:
    cards = set(_by_card(recorded, answer.vendor))
    known = {each.pci for each in (*answer.listed, *answer.unlisted)} | {card.pci for card in answer.unused}
    if known == {None}:  # every card has failed, so only their number tells
        return len(answer.listed) == len(cards)
    return bool(cards & known)


def _by_card(recorded: Sequence[Gpu], vendor: str) -> Mapping[str, Sequence[Gpu]]:
    cards: dict[str, list[Gpu]] = {}
    for gpu in recorded:
        if gpu.vendor == vendor and gpu.pci:
            cards.setdefault(gpu.pci, []).append(gpu)
    return cards


def _with_addresses(listed: Sequence[Device], others: dict[str, list[Device]], habits: Habits) -> list[Device]:
    """Give each device that could not say which card it is one of the `others`, which loses it."""
    devices: list[Device] = []
    for position, device in enumerate(listed):
        if device.pci:
            devices.append(device)
            continue
        fitting = sorted(others, key=address_order)
        if habits.counts_by_address:
            low = address_order(devices[-1].pci or "" if devices else "")
            high = next((address_order(later.pci) for later in listed[position:] if later.pci), (99, ""))
            fitting = [pci for pci in fitting if low < address_order(pci) < high] or fitting
        # A card that the kernel finds in the same state is the likelier one.
        alike = [pci for pci in fitting if others[pci][0].state == device.state and others[pci][0].problem != GONE]
        if not fitting:
            devices += (
                [device._replace(pci=devices[-1].pci, inferred=True)] if device.state == HIDDEN and devices else []
            )
            continue
        is_a_guess = len(alike or fitting) > sum(not later.pci for later in listed[position:])
        is_a_guess |= not habits.counts_by_address
        parts = others.pop((alike or fitting)[0])
        devices += [part._replace(state=device.state, problem=device.problem, inferred=is_a_guess) for part in parts]
    return devices


def _as_recorded(vendor: str, parts: list[Device], recorded: Sequence[Gpu]) -> list[Device]:
    """One card's devices. Where the driver cannot tell how the card is divided, the record does."""
    first = parts[0]
    if vendor == "intel" and len(parts) > 1 and _counts_whole_cards(recorded):
        return [first._replace(partition=None, memory=sum(part.memory or 0 for part in parts) or None)]
    if len(parts) == 1 and first.partition is None and first.memory is None and first.state != OK and recorded:
        parts = [first._replace(partition=gpu.partition) for gpu in recorded]
    known = {gpu.partition: gpu for gpu in recorded}
    return [_named(part, known.get(part.partition)) if part.state != OK else part for part in parts]


def _counts_whole_cards(recorded: Sequence[Gpu]) -> bool:
    """Level Zero offers each tile as a device, unless it is told otherwise or hwloc saw it do otherwise."""
    if recorded and recorded[0].backend == "ze":
        return recorded[0].partition is None
    return os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"


def _named(device: Device, gpu: Gpu | None) -> Device:
    """A GPU that cannot speak for itself is called what it was called before."""
    if gpu is None:
        return device
    is_recorded_part = gpu.partition is not None and device.memory is None
    return device._replace(
        model=device.model or gpu.model,
        memory=device.memory or gpu.memory,
        uuid=gpu.uuid if is_recorded_part else device.uuid or gpu.uuid,
        profile=device.profile or gpu.profile,
        device_files=(gpu.device_files if is_recorded_part else ()) or device.device_files or gpu.device_files,
    )
