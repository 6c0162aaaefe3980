"""Query NVIDIA's driver: take the GPUs that NVML lists, and complete them from the kernel module's files.

NVML lists only the cards that this process may open, and counts those from 0. The kernel module knows every card, so
its files show whether a missing one is hidden by a device cgroup or is lost.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Container, Sequence

from rverify.topology import mig
from rverify.topology.drivers import jetson, kernel, mps_daemon, nvidia_kernel
from rverify.topology.drivers.kernel import PciCard
from rverify.topology.drivers.report import Device, DriverReport, UnusedCard
from rverify.topology.drivers.states import FOR_A_GUEST, HIDDEN, LOST, NO_DRIVER, OFF_THE_BUS

_LIBRARY = "libnvidia-ml.so.1"
PCI_VENDOR = "0x10de"


def uses_library() -> bool:
    """Return whether `query` will import nvidia-ml-py. The import is slow, so it is skipped unless NVML loads."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    return True


def query() -> DriverReport | None:
    """Return the report of NVIDIA's GPUs, or None if the driver is not installed or not loaded."""
    return jetson.with_on_chip_gpu(_query_cards())


def _query_cards() -> DriverReport | None:
    if not uses_library():
        return None
    from rverify.topology.drivers import nvml

    report = nvml.query()
    if report is None or report.failure:
        return report

    # Account for each card that NVML did not mention: it is unused, hidden or lost.
    cards = kernel.gpu_cards(PCI_VENDOR)
    mentioned = {device.pci for device in report.listed} | {card.pci for card in report.unused}
    unused = _unused_cards(cards, mentioned)
    in_module = nvidia_kernel.card_addresses()
    unbound = [card.pci for card in cards if card.driver is None]
    unmentioned = {*in_module, *unbound} - mentioned - {card.pci for card in unused}
    unlisted = []
    for pci in sorted(unmentioned, key=kernel.address_order):
        unlisted += _unlisted_devices(pci, is_in_module=pci in in_module)

    listed = _shared_through_mps(report.listed, unlisted)

    # Add the faults that only the kernel shows.
    off_the_bus = {card.pci for card in cards if card.driver == "nvidia" and kernel.is_off_the_bus(card)}
    return report._replace(
        listed=tuple(_lost_if_off_the_bus(device, off_the_bus) for device in listed),
        unlisted=tuple(_lost_if_off_the_bus(device, off_the_bus) for device in unlisted),
        unused=(*report.unused, *unused),
        bus=tuple(card.pci for card in cards),
    )


def _shared_through_mps(listed: Sequence[Device], unlisted: Sequence[Device]) -> Sequence[Device]:
    """Lift exclusive-process mode from the devices that an MPS daemon serves: its server is their one process."""
    daemon = mps_daemon.find_daemon(os.environ) if any(device.exclusive_process for device in listed) else None
    if daemon is None:
        return listed
    addresses = sorted({device.pci for device in (*listed, *unlisted) if device.pci}, key=kernel.address_order)
    devices = []
    for device in listed:
        is_served = device.pci is not None and daemon.serves(addresses.index(device.pci), device.uuid)
        devices.append(device._replace(exclusive_process=False) if is_served else device)
    return devices


def _unused_cards(cards: Sequence[PciCard], mentioned: Container[str | None]) -> list[UnusedCard]:
    """Return the cards that NVML is not expected to list: those of another driver, excluded ones and display cards."""
    driven_models = {card.device_id for card in cards if card.driver == "nvidia"}
    unused = []
    for card in cards:
        if card.pci in mentioned:
            continue
        if card.driver not in (None, "nvidia"):
            unused.append(UnusedCard(card.pci, f"it is bound to {card.driver}"))
        elif card.is_virtual_function:
            unused.append(UnusedCard(card.pci, FOR_A_GUEST))
        elif nvidia_kernel.card_info(card.pci, "GPU Excluded") == "Yes":
            unused.append(UnusedCard(card.pci, "the driver is told to exclude it"))
        elif card.is_vga and card.driver is None and card.device_id not in driven_models:
            unused.append(UnusedCard(card.pci, "it is a display card that the driver did not take"))
    return unused


def _unlisted_devices(pci: str, is_in_module: bool) -> list[Device]:
    """Describe a card that NVML does not list, or its MIG instances. `is_in_module`: the kernel module has the card."""
    minor = nvidia_kernel.card_minor(pci)
    files = () if minor is None else mig.device_files(minor)
    model = nvidia_kernel.card_info(pci, "Model")
    card = Device(pci, HIDDEN, model=model, uuid=nvidia_kernel.card_info(pci, "GPU UUID"), device_files=files)
    if not is_in_module:
        card = card._replace(state=LOST, problem=NO_DRIVER)
    elif files and kernel.can_open(files[0]):  # so no device cgroup hides it
        card = card._replace(state=LOST, problem="the kernel has it, and the driver cannot start it")
    if minor is None:
        return [card]
    instances = [
        card._replace(partition=partition, uuid=None, device_files=nvidia_kernel.instance_files(minor, ids))
        for partition, ids in enumerate(nvidia_kernel.mig_instances(minor))
    ]
    return instances or [card]


def _lost_if_off_the_bus(device: Device, off_the_bus: Container[str | None]) -> Device:
    """Mark the device as lost if its card has left the bus. The driver itself notices only at its next access."""
    if device.pci in off_the_bus and device.state != LOST:
        return device._replace(state=LOST, problem=OFF_THE_BUS, use=None)
    return device
