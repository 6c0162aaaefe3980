"""Enumerate one vendor's GPUs on the whole node, from its driver's report and the GPUs that a topology records.

A runtime lists only the GPUs that it can open, and counts those from 0. To keep every GPU at its node-wide index, the
cards that it left out are put back. If a topology records the cards A, B and C, and NVML lists A and C because a device
cgroup hides B, the result is A, B (hidden), C, so that C keeps the index 2.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from rverify.topology.drivers.confinement import Confinement, own_confinement
from rverify.topology.drivers.kernel import address_order
from rverify.topology.drivers.report import Device, DriverReport, is_placeholder, placeholder_address
from rverify.topology.drivers.states import HIDDEN, LOST, OK

if TYPE_CHECKING:
    from rverify.topology.model import Gpu

_REMOVED = "it is no longer on the PCI bus"
_AFTER_EVERY_ADDRESS = (99, "")  # sorts after any result of `address_order`

UnlistedCards = dict[str, list[Device]]
"""The cards that the runtime does not list, by PCI address, each with its partitions."""


class VendorQuirks(NamedTuple):
    """The ways in which the vendors' reports must be read differently."""

    counts_by_address: bool  # the runtime's order is PCI order, so a card's address gives its index
    bus_has_only_gpus: bool  # a card in the report's `bus` is a GPU unless the report has it as unused
    unmentioned: Device  # the template for a card that is expected, and that the report does not mention


_QUIRKS = {
    "nvidia": VendorQuirks(
        counts_by_address=True,
        bus_has_only_gpus=False,
        unmentioned=Device(None, HIDDEN, inferred=True),
    ),
    "amd": VendorQuirks(
        counts_by_address=False,
        bus_has_only_gpus=True,
        unmentioned=Device(None, LOST, "it is on the bus, and the driver does not list it"),
    ),
    "intel": VendorQuirks(
        counts_by_address=False,
        bus_has_only_gpus=False,
        unmentioned=Device(None, OK),
    ),
}


def enumerate_devices(report: DriverReport, recorded: Sequence[Gpu]) -> list[Device]:
    """Return all of the vendor's devices in index order, each with its PCI address.

    A recorded card that has left the bus is there too, as lost.
    """
    quirks = _QUIRKS[report.vendor]
    recorded_cards = _by_card(recorded, report.vendor)
    unlisted = _unlisted_cards(report, recorded_cards, quirks)
    devices = _identify_listed(report.listed, unlisted, quirks)
    for pci in sorted(unlisted, key=address_order):
        position = _position_by_address(devices, pci) if quirks.counts_by_address else len(devices)
        devices[position:position] = unlisted[pci]

    confinement = own_confinement()
    completed = []
    for pci, partitions in groupby(devices, key=lambda device: device.pci or ""):
        on_record = recorded_cards.get(pci, ())
        of_card = _completed_from_record(report.vendor, list(partitions), on_record)
        completed += _within_confinement(of_card, on_record, confinement) if confinement else of_card
    return completed


def has_a_card_in_common(report: DriverReport, recorded: Sequence[Gpu]) -> bool:
    """Return whether the report has a card at the PCI address of one of these GPUs."""
    has_gpu_off_the_bus = any(is_placeholder(each.pci) or (each.state == OK and not each.pci) for each in report.listed)
    if has_gpu_off_the_bus and not any(gpu.pci for gpu in recorded):
        return True  # hwloc cannot see such a GPU
    recorded_addresses = set(_by_card(recorded, report.vendor))
    reported_addresses = {device.pci for device in (*report.listed, *report.unlisted)}
    reported_addresses.update(card.pci for card in report.unused)
    if reported_addresses == {None}:  # no card could give its address, so compare only their number
        return len(report.listed) == len(recorded_addresses)
    return bool(recorded_addresses & reported_addresses)


def address_in_reports(gpu: Gpu) -> str | None:
    """Return the GPU's `Device.pci`, or None if it cannot be matched to a report."""
    if gpu.pci or not gpu.from_driver:
        return gpu.pci
    return placeholder_address(gpu.index)


def _by_card(recorded: Sequence[Gpu], vendor: str) -> Mapping[str, Sequence[Gpu]]:
    cards: dict[str, list[Gpu]] = {}
    for gpu in recorded:
        address = address_in_reports(gpu)
        if gpu.vendor == vendor and address:
            cards.setdefault(address, []).append(gpu)
    return cards


def _unlisted_cards(report: DriverReport, recorded_cards: Mapping[str, object], quirks: VendorQuirks) -> UnlistedCards:
    """Return the cards that the report has as unlisted, and those that it should mention and does not."""
    unlisted: UnlistedCards = {}
    for device in report.unlisted:
        unlisted.setdefault(device.pci or "", []).append(device)
    expected = set(recorded_cards)
    if quirks.bus_has_only_gpus:
        expected.update(report.bus)
    mentioned = {device.pci for device in report.listed} | {card.pci for card in report.unused}
    is_bus_visible = bool(mentioned & set(report.bus))  # a container's sysfs may show no card
    for pci in expected - mentioned - set(unlisted):
        if is_bus_visible and pci not in report.bus:
            unlisted[pci] = [Device(pci, LOST, _REMOVED)]
        else:
            unlisted[pci] = [quirks.unmentioned._replace(pci=pci)]
    return unlisted


def _position_by_address(devices: Sequence[Device], pci: str) -> int:
    """Return the position of the first device with a higher address, or else the end of the list."""
    for position, device in enumerate(devices):
        if address_order(device.pci or "") > address_order(pci):
            return position
    return len(devices)


def _identify_listed(listed: Sequence[Device], unlisted: UnlistedCards, quirks: VendorQuirks) -> list[Device]:
    """Return the listed devices, each with a PCI address.

    A device that has none is taken to be the likeliest of the `unlisted` cards, which is removed from that dict.
    """
    devices: list[Device] = []
    for position, device in enumerate(listed):
        if device.pci:
            devices.append(device)
        elif unlisted:
            remaining = listed[position:]
            candidates = _candidate_cards(devices, remaining, unlisted, quirks)
            unidentified_count = sum(not later.pci for later in remaining)
            is_a_guess = len(candidates) > unidentified_count or not quirks.counts_by_address
            partitions = unlisted.pop(candidates[0])
            if device.state == OK:  # the driver has read all of it but its address
                partitions = [device._replace(pci=candidates[0])]
            for partition in partitions:
                devices.append(partition._replace(state=device.state, problem=device.problem, inferred=is_a_guess))
        elif device.state == OK:
            devices.append(device._replace(pci=placeholder_address(len(devices))))
        elif device.state == HIDDEN and devices:
            # No card is left for it, so it is taken for another partition of the card before it.
            devices.append(device._replace(pci=devices[-1].pci, inferred=True))
    return devices


def _candidate_cards(
    before: Sequence[Device], remaining: Sequence[Device], unlisted: UnlistedCards, quirks: VendorQuirks
) -> list[str]:
    """Return the addresses of the unlisted cards that `remaining[0]` is most likely to be, in PCI order.

    `before` are the devices that precede it in the runtime's list.
    """
    candidates = sorted(unlisted, key=address_order)
    if quirks.counts_by_address:
        # Its address should lie between those of its neighbours in the list.
        previous_address = before[-1].pci if before else None
        low = address_order(previous_address or "")
        high = next((address_order(later.pci) for later in remaining if later.pci), _AFTER_EVERY_ADDRESS)
        candidates = [pci for pci in candidates if low < address_order(pci) < high] or candidates
    # A card that the kernel finds in the same state is the likelier one.
    state = remaining[0].state
    same_state = []
    for pci in candidates:
        card = unlisted[pci][0]
        if card.state == state and card.problem != _REMOVED:
            same_state.append(pci)
    return same_state or candidates


def _completed_from_record(vendor: str, partitions: list[Device], recorded: Sequence[Gpu]) -> list[Device]:
    """Return one card's devices, with what the driver cannot tell filled in from the GPUs recorded for that card."""
    first = partitions[0]
    if vendor == "intel" and len(partitions) > 1 and _level_zero_counts_whole_cards(recorded):
        memory = sum(tile.memory or 0 for tile in partitions)
        return [first._replace(partition=None, memory=memory or None)]
    is_unreadable = len(partitions) == 1 and first.state != OK and first.partition is None and first.memory is None
    if is_unreadable and recorded:  # the driver cannot tell how the card is divided
        partitions = [first._replace(partition=gpu.partition) for gpu in recorded]
    by_partition = {gpu.partition: gpu for gpu in recorded}
    devices = []
    for device in partitions:
        gpu = by_partition.get(device.partition)
        devices.append(_with_recorded_facts(device, gpu) if gpu and device.state != OK else device)
    return devices


def _within_confinement(of_card: list[Device], recorded: Sequence[Gpu], confinement: Confinement) -> list[Device]:
    """Return one card's devices, with each GPU that the caller's job cannot open as it was recorded, and hidden.

    A driver misjudges such a GPU. It may miscount an Intel card's tiles, or leave out a MIG instance as if it had gone.
    """
    is_described = all(gpu.from_driver for gpu in recorded)
    if not is_described or all(map(confinement.allows, recorded)):
        return of_card
    devices = []
    for gpu in recorded:
        if confinement.allows(gpu):
            same = (each for each in of_card if _is_partition(each, gpu))
            if device := next(same, None):
                devices.append(device._replace(partition=gpu.partition))
                continue
        hidden = Device(of_card[0].pci, HIDDEN, partition=gpu.partition, alias=gpu.alias)
        devices.append(_with_recorded_facts(hidden, gpu))
    return devices


def _is_partition(device: Device, gpu: Gpu) -> bool:
    """Return whether one of a card's devices is this GPU. NVML numbers only the MIG instances that it can open."""
    if gpu.is_mig and gpu.uuid:
        return device.uuid == gpu.uuid
    return device.partition == gpu.partition


def _level_zero_counts_whole_cards(recorded: Sequence[Gpu]) -> bool:
    """Return whether Level Zero offers whole cards and not tiles, going by hwloc's record or else the environment."""
    if recorded and recorded[0].backend == "ze":
        return recorded[0].partition is None
    return os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"


def _with_recorded_facts(device: Device, gpu: Gpu) -> Device:
    """Return a hidden or broken device, with the fields that its driver could not read copied from the recorded GPU."""
    if gpu.partition is not None and device.memory is None:
        # The driver could not read this partition, so any UUID and files that it gave may be the whole card's.
        uuid = gpu.uuid
        device_files = gpu.device_files or device.device_files
    else:
        uuid = device.uuid or gpu.uuid
        device_files = device.device_files or gpu.device_files
    return device._replace(
        model=device.model or gpu.model,
        memory=device.memory or gpu.memory,
        uuid=uuid,
        profile=device.profile or gpu.profile,
        device_files=device_files,
    )
