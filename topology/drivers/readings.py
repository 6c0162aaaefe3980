"""Apply the drivers' present reports to a topology that was taken earlier. Its GPUs keep their ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rverify.topology import display
from rverify.topology.drivers import kernel
from rverify.topology.drivers.enumeration import address_in_reports, enumerate_devices, has_a_card_in_common
from rverify.topology.drivers.report import Device, DriverReport
from rverify.topology.drivers.states import HIDDEN, LOST, OK
from rverify.topology.model import Gpu, Nic, Topology

_PORT_ACTIVE = "4:"  # sysfs gives a port's state as `4: ACTIVE`


def complete_reports(node: Topology, reports: Sequence[DriverReport]) -> tuple[DriverReport, ...]:
    """Return the reports with every GPU of the node listed in its place, so that they apply to any part of the node."""
    return tuple(report if report.failure else _complete_report(node, report) for report in reports)


def read_gpus(topology: Topology, reports: Sequence[DriverReport]) -> dict[int, Device]:
    """Return what the drivers report of each GPU, by id. A GPU whose driver is absent or failed is left out."""
    devices = {}
    for report in reports:
        if report.failure:
            continue
        all_devices = enumerate_devices(report, topology.gpus)
        why_unused = {card.pci: card.why for card in report.unused}
        for gpu in topology.gpus:
            address = address_in_reports(gpu)
            if gpu.vendor == report.vendor and address:
                on_card = [device for device in all_devices if device.pci == address]
                devices[gpu.id] = _device_of(gpu, on_card, why_unused.get(address))
    return devices


def with_health(topology: Topology, reports: Sequence[DriverReport]) -> Topology:
    """Return the topology with each GPU's present state, and with `uuid_only` set where indexes have shifted.

    The reports must come from `complete_reports`.
    """
    devices = read_gpus(topology, reports)
    shifted_vendors = {report.vendor for report in reports if report.uuid_only}

    def updated(gpu: Gpu) -> Gpu:
        device = devices.get(gpu.id)
        if device is None:
            return gpu
        uuid_only = gpu.uuid_only or gpu.vendor in shifted_vendors
        gpu = replace(gpu, uuid_only=uuid_only, exclusive_process=device.exclusive_process)
        if device.state == OK and device.device_files and device.partition == gpu.partition:
            gpu = replace(gpu, device_files=device.device_files)  # a dump's may be those of an earlier boot
        return replace(gpu, state=device.state, problem=device.problem)

    return replace(topology, gpus=tuple(map(updated, topology.gpus)))


def without_health(topology: Topology) -> Topology:
    """Return the topology with every GPU in the state `ok`, for a stored one whose states are out of date."""
    return replace(topology, gpus=tuple(replace(gpu, state=OK, problem=None) for gpu in topology.gpus))


def with_live_ports(topology: Topology) -> Topology:
    """Return the topology with its NICs' present link state. It must be this machine's."""
    return replace(topology, nics=tuple(map(_with_live_port, topology.nics)))


def is_identifiable(topology: Topology) -> bool:
    """Return whether `is_this_machine` could be true of the topology. If not, no driver need be queried."""
    return any(gpu.uuid or gpu.from_driver for gpu in topology.gpus)


def is_this_machine(topology: Topology, reports: Sequence[DriverReport]) -> bool:
    """Return whether the topology describes the machine that gave these reports."""
    return any(_is_same_machine(topology, report) for report in reports)


def is_outdated(topology: Topology, reports: Sequence[DriverReport]) -> bool:
    """Return whether the whole node now has other GPUs, or numbers them otherwise. A change of health is not enough."""
    for report in reports:
        if report.failure:
            continue
        recorded = [gpu for gpu in topology.gpus if gpu.vendor == report.vendor]
        devices = enumerate_devices(report, recorded)
        if len(devices) != len(recorded) or not all(map(_is_same_gpu, recorded, devices)):
            return True
        if _overlooks_graphics(topology, report):
            return True
    return False


def _is_same_machine(topology: Topology, report: DriverReport) -> bool:
    """Return whether one driver's report is of the topology's machine, going by UUIDs or else by PCI addresses."""
    gpus = [gpu for gpu in topology.gpus if gpu.vendor == report.vendor]
    address_by_uuid = {device.uuid: device.pci for device in (*report.listed, *report.unlisted) if device.uuid}
    # When MIG is turned on, a card's UUID remains only in its instances' aliases.
    card_uuids = {(device.alias or "").partition("/")[0].removeprefix("MIG-") for device in report.listed}
    if any(gpu.uuid in address_by_uuid or gpu.uuid in card_uuids for gpu in gpus):
        return True
    # Nodes of one type have the same addresses. So equal addresses count only if no UUID contradicts them, and only
    # for a topology that a driver described.
    has_other_uuid = any(gpu.uuid and not gpu.is_mig and gpu.pci in address_by_uuid.values() for gpu in gpus)
    return not has_other_uuid and any(gpu.from_driver for gpu in gpus) and has_a_card_in_common(report, gpus)


def _overlooks_graphics(topology: Topology, report: DriverReport) -> bool:
    """Return whether the driver reports a processor's graphics that the topology does not know as such."""
    if report.vendor == "intel":
        return bool(report.graphics) and topology.intel_graphics is None
    graphics_ids = {gpu.id for gpu in topology.gpus if gpu.pci in report.graphics}
    return bool(graphics_ids) and display.with_display_marks(topology.gpus, graphics_ids) != list(topology.gpus)


def _complete_report(node: Topology, report: DriverReport) -> DriverReport:
    """Return the report with all of the vendor's GPUs in `listed`.

    A GPU whose index has changed is marked as lost, unless a mask can name it by UUID.
    """
    devices = enumerate_devices(report, node.gpus)
    recorded_indexes = {} if node.stamped else {gpu.identity: gpu.index for gpu in node.gpus if gpu.from_driver}
    has_shifted = any(device.state == LOST for device in devices)
    for index, device in enumerate(devices):
        recorded_index = recorded_indexes.get((device.pci or "", device.partition), index)
        if device.state == OK and recorded_index != index:
            has_shifted = True
            if not _is_selectable_by_uuid(report.vendor, device):
                problem = "other GPUs came or went, so its index has changed"
                devices[index] = device._replace(state=LOST, problem=problem)
    return report._replace(listed=tuple(devices), unlisted=(), uuid_only=report.uuid_only or has_shifted)


def _is_selectable_by_uuid(vendor: str, device: Device) -> bool:
    """Return whether a mask can name the device by UUID. AMD's partitions share one, and Level Zero takes none."""
    return bool(device.uuid) and (vendor == "nvidia" or (vendor == "amd" and device.partition is None))


def _is_same_gpu(gpu: Gpu, device: Device) -> bool:
    """Return whether the device is at the GPU's address, and nothing that is known of it contradicts the record."""
    return (
        device.pci == address_in_reports(gpu)
        and device.partition == gpu.partition
        and (not device.uuid or device.uuid == gpu.uuid)
        and (not device.memory or device.memory == gpu.memory)
        and (not device.profile or device.profile == gpu.profile)
        and device.shares_host_memory in (None, gpu.shares_host_memory)
    )


def _device_of(gpu: Gpu, on_card: Sequence[Device], why_unused: str | None) -> Device:
    """Return the present counterpart of a recorded GPU among the devices at its address, or a stand-in if none is."""
    if not on_card:
        return Device(gpu.pci, LOST, why_unused or "the driver no longer lists it")
    if gpu.is_mig and gpu.uuid:
        device = next((device for device in on_card if device.uuid == gpu.uuid), None)
    else:
        device = next((device for device in on_card if device.partition == gpu.partition), None)
    if device:
        # A card that was swapped is as good as the old one, unless the masks name the old one's UUID.
        is_swapped = gpu.uuid and device.uuid and device.uuid != gpu.uuid
        if not (is_swapped and gpu.uuid_only):
            return device

    # It has no counterpart. If the card is broken or partly hidden, that is the reason.
    not_ok = [device for device in on_card if device.state != OK]
    if len(not_ok) == len(on_card) or any(device.state == HIDDEN for device in on_card):
        return not_ok[0]._replace(use=None)
    if not gpu.from_driver:  # hwloc cannot see how a card is divided, so only the card's health counts
        return Device(gpu.pci)
    return Device(gpu.pci, LOST, "its card has been partitioned anew or replaced")


def _with_live_port(nic: Nic) -> Nic:
    states = kernel.read_ports(nic.name, "state") if nic.kind == "openfabrics" else {}
    if not states:
        return nic
    active_ports = [port for port, state in states.items() if state.startswith(_PORT_ACTIVE)]
    return nic._replace(port=min(active_ports, default=1), up=bool(active_ports))
