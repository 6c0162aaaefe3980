"""Query AMD's driver through sysfs: the topology of KFD, the kernel's compute driver, and each card's DRM files.

KFD has a numbered "node" for each CPU, and for each GPU or partition. In this file, "node" means that, and not a host.
ROCr, AMD's runtime, counts the GPU nodes in numeric order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rverify.base.text import natural_key, plural
from rverify.topology.display import RYZEN_GRAPHICS
from rverify.topology.drivers import kernel
from rverify.topology.drivers.kernel import PciCard
from rverify.topology.drivers.report import CardError, Device, DriverReport, GpuUsage, Process, UnusedCard
from rverify.topology.drivers.states import FOR_A_GUEST, HIDDEN, LOST, OFF_THE_BUS, OK, with_cure
from rverify.topology.shared_memory import MI300A_DEVICE_ID

_KFD = "/sys/class/kfd/kfd"
_NODES = f"{_KFD}/topology/nodes"
_PCI_VENDOR = "0x1002"
_PROCESSOR_PCI_VENDOR = "0x1022"  # of a Ryzen's security and USB controllers; a card's own functions have 0x1002
_XGMI_LINK_TYPE = 11
_VRAM_HEAP_TYPES = (1, 2)
_DRIVER_MEMORY = 512 << 20  # the most that the driver holds for itself; an idle MI300X shows 283 MiB in use
_RAS_BLOCKS = ("umc", "gfx", "sdma", "mmhub")  # memory and compute; an error on a link can be another card's


class _KfdNode(NamedTuple):
    """KFD's node for a GPU or a partition."""

    name: str  # its number
    properties: Mapping[str, int]  # empty if a device cgroup denies the GPU
    pci: str | None  # its card's address; None if the GPU is denied
    partition: int  # from the function bits of its `location_id`; 0 for a whole card

    @property
    def folder(self) -> str:
        """Return the directory of the node in sysfs."""
        return f"{_NODES}/{self.name}"


def uses_library() -> bool:
    """Return False: `query` needs only the standard library."""
    return False


def query() -> DriverReport | None:
    """Return the report of AMD's GPUs, or None if KFD has none."""
    if not kernel.exists(_NODES):
        return None
    cards = {card.pci: card for card in kernel.gpu_cards(_PCI_VENDOR)}
    nodes = list(_gpu_nodes(cards))
    if not nodes:
        return None
    listed = _identify_hidden([_device(node, nodes, cards) for node in nodes], list(cards.values()))
    listed_addresses = {device.pci for device in listed}
    graphics = (card.pci for card in cards.values() if card.pci in listed_addresses and _is_processor_graphics(card))
    reachable = (card for card in cards.values() if card.pci in listed_addresses and not kernel.is_off_the_bus(card))
    return DriverReport(
        "amd",
        tuple(listed),
        unused=tuple(_unused_cards(list(cards.values()), listed_addresses)),
        bus=tuple(cards),
        version=kernel.read_text("/sys/module/amdgpu/version"),
        graphics=tuple(graphics),
        errors=tuple(error for card in reachable for error in _errors(card)),
    )


def _unused_cards(cards: Sequence[PciCard], listed_addresses: set[str | None]) -> Iterator[UnusedCard]:
    """Yield the cards that are not expected to have a KFD node: those of another driver, and display cards."""
    listed_models = {card.device_id for card in cards if card.pci in listed_addresses}
    is_every_node_identified = None not in listed_addresses
    for card in cards:
        if card.pci in listed_addresses:
            continue
        if card.driver not in (None, "amdgpu"):
            yield UnusedCard(card.pci, f"it is bound to {card.driver}")
        elif card.is_virtual_function:
            yield UnusedCard(card.pci, FOR_A_GUEST)
        elif card.is_vga and card.device_id not in listed_models and is_every_node_identified:
            yield UnusedCard(card.pci, "ROCm does not offer this display card")


def _is_processor_graphics(card: PciCard) -> bool:
    """Return whether the card is a Ryzen's graphics.

    A model whose id is not listed is recognized by the processor's other functions in the same PCI slot.
    """
    if card.device_id.removeprefix("0x") in RYZEN_GRAPHICS:
        return True
    is_display = (kernel.read_text(card.file("class")) or "").startswith("0x03")  # an MI300A is an accelerator
    return is_display and _PROCESSOR_PCI_VENDOR in kernel.vendors_in_slot(card.pci)


def _shares_host_memory(card: PciCard, memory: int | None) -> bool | None:
    """Return whether ROCm allocates from the host's memory on this card, or None if the card is not an APU.

    The firmware sets memory aside for a Ryzen's graphics, which the host's does not include. KFD offers either just
    that, or a part of the host's memory in its place. Which it is depends on their sizes and on the kernel.
    """
    if card.device_id.removeprefix("0x") == MI300A_DEVICE_ID:
        return True
    if not _is_processor_graphics(card):
        return None
    return memory != kernel.read_number(card.file("mem_info_vram_total"))


def _properties(folder: str) -> dict[str, int]:
    """Read a `properties` file of KFD, which has a name and a number on each line."""
    pairs = re.findall(r"^(\w+) ([0-9]{1,20})\s*$", kernel.read_text(f"{folder}/properties") or "", re.MULTILINE)
    return {name: int(value) for name, value in pairs}


def _properties_of_each(folder: str) -> list[dict[str, int]]:
    """Read the `properties` of each directory in this one, such as those of a node's memory banks."""
    return [_properties(f"{folder}/{name}") for name in kernel.list_dir(folder)]


def _gpu_nodes(cards: Mapping[str, PciCard]) -> Iterator[_KfdNode]:
    """Yield KFD's GPU nodes in ROCr's order."""
    for name in kernel.list_dir(_NODES, "[0-9]+"):
        properties = _properties(f"{_NODES}/{name}")
        if not properties:  # a CPU's node can always be read, so this is a GPU that is denied
            yield _KfdNode(name, properties, pci=None, partition=0)
        elif properties.get("simd_count"):
            slot, function = _split_location(properties.get("domain", 0), properties.get("location_id", 0))
            if f"{slot}.{function}" in cards:
                yield _KfdNode(name, properties, f"{slot}.{function}", partition=0)
            else:  # KFD puts a partition's number in place of the function
                yield _KfdNode(name, properties, f"{slot}.0", partition=function)


def _split_location(domain: int, location_id: int) -> tuple[str, int]:
    """Return the PCI slot and function in a `location_id`, which has 8 bits of bus, 5 of device and 3 of function.

    In domain 0, 0xc102 is the slot `0000:c1:00` and the function 2.
    """
    bus = location_id >> 8 & 0xFF
    device = location_id >> 3 & 0x1F
    return f"{domain:04x}:{bus:02x}:{device:02x}", location_id & 0x7


def _device(node: _KfdNode, nodes: Sequence[_KfdNode], cards: Mapping[str, PciCard]) -> Device:
    """Describe one KFD node. All the `nodes` are needed to find its card's other partitions and its peers."""
    if node.pci is None:
        return Device(None, HIDDEN)
    card = cards.get(node.pci) or PciCard(node.pci, "amdgpu", device_id="", is_vga=False)
    nodes_of_card = [other for other in nodes if other.pci == node.pci]
    mode = kernel.read_text(card.file("current_compute_partition")) or None  # SPX is the whole card, CPX the finest
    partition = _partition(node, nodes_of_card, mode)
    memory = _memory(node, card, len(nodes_of_card))
    shares_host_memory = _shares_host_memory(card, memory)
    unique_id = node.properties.get("unique_id")
    render_minor = node.properties.get("drm_render_minor")
    state, problem = (LOST, OFF_THE_BUS) if kernel.is_off_the_bus(card) else (OK, None)
    return Device(
        node.pci,
        state,
        problem,
        partition=partition,
        model=kernel.read_text(card.file("product_name")) or None,
        memory=memory,
        uuid=f"{unique_id:x}" if unique_id else None,  # as hwloc writes it
        profile=None if mode == "UNKNOWN" else mode,
        device_files=(f"/dev/dri/renderD{render_minor}",) if render_minor else (),
        linked_cards=tuple(dict.fromkeys(peer.pci for peer in _xgmi_peers(node, nodes) if peer.pci)),
        use=None if state == LOST else _usage(node, card, partition is not None, bool(shares_host_memory)),
        shares_host_memory=shares_host_memory,
    )


def _partition(node: _KfdNode, nodes_of_card: Sequence[_KfdNode], mode: str | None) -> int | None:
    """Return the node's partition number, or None if it is a whole card."""
    if len(nodes_of_card) == 1 and node.partition == 0 and mode in (None, "SPX", "UNKNOWN"):
        return None
    # Older kernels give every partition the card's own location.
    are_distinct = len({other.partition for other in nodes_of_card}) == len(nodes_of_card)
    return node.partition if are_distinct else nodes_of_card.index(node)


def _memory(node: _KfdNode, card: PciCard, partition_count: int) -> int | None:
    """Return the bytes of VRAM in the node's memory banks, or else an equal part of the card's."""
    banks = _properties_of_each(f"{node.folder}/mem_banks")
    vram = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAP_TYPES)
    if vram:
        return vram
    card_vram = kernel.read_number(card.file("mem_info_vram_total")) or 0
    return card_vram // partition_count or None


def _xgmi_peers(node: _KfdNode, nodes: Sequence[_KfdNode]) -> list[_KfdNode]:
    """Return the nodes at the ends of this one's XGMI links or, if it lists no links, those of its XGMI hive."""
    links = _properties_of_each(f"{node.folder}/io_links")
    if not links:
        hive = node.properties.get("hive_id")
        return [other for other in nodes if hive and other.properties.get("hive_id") == hive]
    far_ends = {str(link.get("node_to")) for link in links if link.get("type") == _XGMI_LINK_TYPE}
    return [other for other in nodes if other.name in far_ends]


def _errors(card: PciCard) -> Iterator[CardError]:
    """Yield the card's RAS counts of uncorrectable errors. They only grow while the driver is loaded."""
    if kernel.is_asleep(card):
        return
    for block in _RAS_BLOCKS:
        counters = kernel.read_text(card.file(f"ras/{block}_err_count")) or ""
        if match := re.search(r"^ue: ([0-9]{1,19})", counters, re.MULTILINE):
            count = int(match[1])
            found = f"it has had {plural(count, 'uncorrectable error')} in its {block} block"
            problem = with_cure(found, "reset or repair it and undrain it, or reboot") if count else None
            yield CardError(card.pci, block, str(count), problem)


def _usage(node: _KfdNode, card: PciCard, is_partition: bool, shares_host_memory: bool) -> GpuUsage | None:
    """Return what is measured on the node, or None if the kernel gives no figure at all."""
    processes = _processes(node)
    video_busy = None
    if is_partition:  # the card's files count all of its partitions
        used = kernel.read_number(f"{node.folder}/mem_banks/0/used_memory")
        busy = None
    else:
        busy = 0
        if not kernel.is_asleep(card):
            busy = kernel.read_number(card.file("gpu_busy_percent"))
            video_busy = kernel.read_number(card.file("vcn_busy_percent"))  # only on newer kernels and cards
        # An APU's file counts the memory that is set aside for it, in which a desktop lives and no job does.
        used = None if shares_host_memory else kernel.read_number(card.file("mem_info_vram_used"))
    # The driver holds some memory for itself. If the excess over the processes' is that small, leave it out.
    held_by_processes = sum(process.memory or 0 for process in processes)
    if kernel.exists(f"{_KFD}/proc") and (used or 0) < held_by_processes + _DRIVER_MEMORY:
        used = held_by_processes
    usage = GpuUsage(used, busy, processes, video_utilization=video_busy)
    return None if usage == GpuUsage() else usage


def _processes(node: _KfdNode) -> tuple[Process, ...]:
    """Return the processes that hold VRAM on the node."""
    kfd_gpu_id = kernel.read_number(f"{node.folder}/gpu_id")
    processes = []
    for pid in kernel.list_dir(f"{_KFD}/proc", "[0-9]+"):
        if memory := kernel.read_number(f"{_KFD}/proc/{pid}/vram_{kfd_gpu_id}"):
            processes.append(Process(int(pid), memory))
    return tuple(processes)


def _identify_hidden(devices: list[Device], cards: Sequence[PciCard]) -> list[Device]:
    """Return the devices, with a PCI address for each that a device cgroup hides, if those can be worked out.

    The kernel numbers KFD nodes and DRM render nodes in the same order. So the cards' render nodes show which KFD node
    is which, provided that all cards have the same number of partitions, and that the readable nodes fit that order.
    """
    first_render_nodes = {}
    for card in cards:
        render_nodes = kernel.render_nodes(card.pci) if card.driver == "amdgpu" else []
        if render_nodes:
            first_render_nodes[card.pci] = render_nodes[0]
    if all(device.pci for device in devices) or not first_render_nodes or len(devices) % len(first_render_nodes):
        return devices

    per_card = len(devices) // len(first_render_nodes)
    expected = []
    for pci in sorted(first_render_nodes, key=lambda pci: natural_key(first_render_nodes[pci])):
        first_minor = int(first_render_nodes[pci].removeprefix("/dev/dri/renderD"))
        for position in range(per_card):
            partition = position if per_card > 1 else None
            file = f"/dev/dri/renderD{first_minor + position}"
            expected.append(Device(pci, HIDDEN, partition=partition, device_files=(file,)))
    if any(device.pci not in (None, guess.pci) for device, guess in zip(devices, expected)):
        return devices
    return [device if device.pci else guess for device, guess in zip(devices, expected)]
