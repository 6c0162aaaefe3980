"""Write hwloc XML for a machine that is only described.

xml = synthesize(Machine(packages=2, cores=8, cards=(Card(at=0), Card(at=1, vendor="amd"))))
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.limits import MAX_CORES, MAX_DEVICE_ID, MAX_GPUS
from rverify.base.text import quoted
from rverify.topology import driver_stamps, mig
from rverify.topology.xml_tree import Element, write_xml

_GIB = 1 << 30
_MIG_SLICES = 7


class _Vendor(NamedTuple):
    pci_type: str
    backend: str
    subtype: str
    osdev_type: str
    model_key: str
    memory_key: str
    matrix: str


VENDORS = {
    "nvidia": _Vendor("0302 [10de:20b0]", "nvml", "NVML", "1", "GPUModel", "", "NVLinkBandwidth"),
    "amd": _Vendor("0380 [1002:7408]", "rsmi", "RSMI", "1", "GPUModel", "RSMIVRAMSize", "XGMIBandwidth"),
    "intel": _Vendor(
        "0380 [8086:0bd6]", "ze", "LevelZero", "5", "LevelZeroModel", "LevelZeroHBMSize", "XeLinkBandwidth"
    ),
}


class Card(NamedTuple):
    """A GPU card. `at` is the package, or the L3 cache if the machine has them, that it hangs under."""

    at: int = 0
    vendor: str = "nvidia"
    model: str = "Synthetic GPU"
    memory: int = 16 * _GIB
    partitions: int = 1
    bare: bool = False  # a PCI device that no runtime lists
    link: int | None = None  # cards with the same number are peers
    nic: str | None = None  # a NIC on its PCI switch; hsnN is Slingshot
    mig: Sequence[str] = ()  # the profile of each MIG instance, such as 1g.5gb


class Machine(NamedTuple):
    """Each vendor's cards are numbered, and given PCI addresses, in the order listed. `cores` is per package."""

    packages: int = 2
    cores: int = 8
    threads: int = 1
    caches: int = 0  # L3 caches in each package
    cards: Sequence[Card] = ()
    host: str = "synthetic"
    shared_memory: bool = False  # one NUMA node for the machine, so that restriction removes whole packages
    interleaved: bool = False  # CPU numbers alternate between packages
    version: int = 2


def synthesize(machine: Machine) -> str:
    """hwloc XML of version 1 or 2 that libhwloc loads."""
    places = machine.packages * (machine.caches or 1)
    if min(machine.packages, machine.cores, machine.threads) < 1 or machine.cores % (machine.caches or 1):
        raise InputError("a machine needs a package, a core and a thread, and its caches must divide its cores evenly")
    cores = machine.packages * machine.cores
    if (
        cores > MAX_CORES
        or cores * machine.threads > MAX_DEVICE_ID
        or sum(len(c.mig) or c.partitions for c in machine.cards) > MAX_GPUS
    ):
        raise InputError(f"the limits are {MAX_CORES:,} cores, {MAX_DEVICE_ID:,} CPUs and {MAX_GPUS:,} GPUs")
    if any(not 0 <= card.at < places or card.vendor not in VENDORS for card in machine.cards):
        raise InputError(f"each card needs a place from 0 to {places - 1}, and one of the vendors {', '.join(VENDORS)}")
    for card in machine.cards:
        _check_mig(card)
    return _Writer(machine).xml()


def _check_mig(card: Card) -> None:
    if card.mig and (card.vendor != "nvidia" or card.partitions > 1 or card.bare):
        raise InputError("only an NVIDIA card that is neither bare nor partitioned can have MIG instances")
    slices = 0
    for profile in card.mig:
        size = mig.profile_size(profile)
        if size is None:
            raise InputError(f"{quoted(profile)} is not a MIG profile, such as 1g.5gb or 3g.20gb")
        slices += size[0]
    if slices > _MIG_SLICES:
        raise InputError(f"the MIG instances take {slices} slices, and a card has {_MIG_SLICES}")


class _Writer:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._gp_index = count(1)
        self._root = Element("topology", {"version": "2.0"} if machine.version == 2 else {})

    def xml(self) -> str:
        machine = self._machine
        every_numa = 1 if machine.shared_memory else (1 << machine.packages) - 1
        top = self._cpu_object(self._root, "Machine", 0, range(machine.packages * machine.cores), every_numa)
        top.attrs.update(allowed_cpuset=top.attrs["cpuset"], allowed_nodeset=top.attrs["nodeset"])
        top.infos.append(("HostName", machine.host))
        holder = self._with_memory(top, 0, range(machine.packages * machine.cores)) if machine.shared_memory else top
        places = [place for package in range(machine.packages) for place in self._package(holder, package)]
        self._cards(places)
        return write_xml(self._root)

    def _package(self, holder: Element, index: int) -> list[Element]:
        machine = self._machine
        cores = range(index * machine.cores, (index + 1) * machine.cores)
        numa = 1 if machine.shared_memory else 1 << index
        if machine.version == 1 and not machine.shared_memory:
            holder = self._with_memory(holder, index, cores)
        package = self._cpu_object(holder, "Package", index, cores, numa)
        if machine.version == 2 and not machine.shared_memory:
            self._with_memory(package, index, cores)
        size, places = machine.cores // (machine.caches or 1), []
        for first in range(0, machine.cores, size):
            place = package
            if machine.caches:
                place = self._cpu_object(
                    package, "L3Cache" if machine.version == 2 else "Cache", None, cores[first:][:size], numa
                )
                place.attrs.update(cache_size=str(32 << 20), depth="3", cache_linesize="64", cache_type="0")
            for core in cores[first:][:size]:
                element = self._cpu_object(place, "Core", core, [core], numa)
                for pu in self._pus(core):
                    self._object(element, "PU", os_index=str(pu), **self._sets(1 << pu, numa))
            places.append(holder if machine.version == 1 and not (machine.caches or machine.shared_memory) else place)
        return places

    def _with_memory(self, holder: Element, index: int, cores: Sequence[int]) -> Element:
        """What the CPUs go under: in version 1 the NUMA node is their parent, and later their sibling."""
        numa = self._cpu_object(holder, "NUMANode", index, cores, 1 << index)
        numa.attrs["local_memory"] = str(64 * _GIB)
        return numa if self._machine.version == 1 else holder

    def _cards(self, places: Sequence[Element]) -> None:
        numbers = {vendor: count() for vendor in VENDORS}
        minors, has_mig = count(), any(card.mig for card in self._machine.cards)
        linked: dict[str, list[tuple[Element, int | None]]] = {}
        for position, card in enumerate(self._machine.cards):
            vendor, domain = VENDORS[card.vendor], f"{position + 1:04x}"
            bridge = self._object(
                places[card.at], "Bridge", bridge_type="0-1", depth="0", bridge_pci=f"{domain}:[00-0f]"
            )
            device = self._pci(bridge, f"{domain}:01:00.0", vendor.pci_type)
            device.infos.append(("PCIDevice", card.model))
            minor = next(minors) if card.vendor == "nvidia" else None
            for partition in range(len(card.mig)):
                self._mig_listing(device, card, next(numbers[card.vendor]), minor or 0, partition)
            for _ in range(0 if card.bare or card.mig else card.partitions):
                listing = self._listing(device, card, next(numbers[card.vendor]))
                if has_mig and minor is not None:  # only the driver tells of MIG, and it tells of every card
                    driver_stamps.write(listing, driver_stamps.DriverStamp(device_files=mig.device_files(minor)))
                linked.setdefault(vendor.matrix, []).append((listing, card.link))
            if card.nic:
                slingshot = card.nic.startswith("hsn")
                nic = self._pci(bridge, f"{domain}:02:00.0", "0200 [17db:0501]" if slingshot else "0207 [15b3:101b]")
                self._object(nic, "OSDev", name=card.nic, osdev_type="2" if slingshot else "3")
        for name, ends in linked.items():
            if self._machine.version == 2 and len(ends) > 1 and any(link is not None for _, link in ends):
                self._matrix(name, ends)

    def _listing(self, device: Element, card: Card, number: int) -> Element:
        vendor, kib = VENDORS[card.vendor], str(card.memory // card.partitions // 1024)
        listing = self._object(device, "OSDev", name=f"{vendor.backend}{number}", osdev_type=vendor.osdev_type)
        listing.infos += [("Backend", vendor.subtype), (vendor.model_key, card.model)]
        if vendor.memory_key:
            listing.infos.append((vendor.memory_key, kib))
        else:  # NVML gives the UUID, and CUDA the memory
            listing.infos.append(("NVIDIAUUID", f"GPU-{number + 1:08x}-0000-4000-8000-00000000cafe"))
            cuda = self._object(device, "OSDev", name=f"cuda{number}", osdev_type="5")
            cuda.infos += [("Backend", "CUDA"), ("GPUModel", card.model), ("CUDAGlobalMemorySize", kib)]
        return listing

    def _mig_listing(self, device: Element, card: Card, number: int, minor: int, partition: int) -> None:
        listing = self._object(device, "OSDev", name=f"nvml{number}", osdev_type="1")
        uuid, profile = f"MIG-{number + 1:08x}-0000-5000-8000-00000000cafe", card.mig[partition]
        listing.infos += [("Backend", "NVML"), ("GPUModel", card.model), ("NVIDIAUUID", uuid)]
        _, memory = mig.profile_size(profile) or (0, None)
        files = mig.device_files(minor, mig.usual_minors(minor, partition + 1, 0))
        driver_stamps.write(listing, driver_stamps.DriverStamp(memory, profile, partition, files))

    def _matrix(self, name: str, ends: Sequence[tuple[Element, int | None]]) -> None:
        attrs = {"type": "OSDev", "nbobjs": str(len(ends)), "kind": "9", "name": name, "indexing": "gp"}
        matrix = self._root.add("distances2", attrs)
        rows = [("indexes", [end.attrs["gp_index"] for end, _ in ends])]
        rows += [
            ("u64values", ["50000" if link is not None and link == other else "0" for _, other in ends])
            for _, link in ends
        ]
        for tag, words in rows:
            text = " ".join(words) + " "
            matrix.add(tag, {"length": str(len(text))}).text = text

    def _pus(self, core: int) -> list[int]:
        machine = self._machine
        package, within = divmod(core, machine.cores)
        first = within * machine.packages + package if machine.interleaved else core
        return [first + thread * machine.packages * machine.cores for thread in range(machine.threads)]

    def _cpu_object(self, parent: Element, kind: str, index: int | None, cores: Sequence[int], numa: int) -> Element:
        pus = sum(1 << pu for core in cores for pu in self._pus(core))
        return self._object(
            parent, kind, **({} if index is None else {"os_index": str(index)}), **self._sets(pus, numa)
        )

    def _sets(self, pus: int, numa: int) -> dict[str, str]:
        names = ("", "complete_", "allowed_") if self._machine.version == 1 else ("", "complete_")
        sets = {f"{name}{kind}": _bitmap(mask) for kind, mask in (("cpuset", pus), ("nodeset", numa)) for name in names}
        return {**sets, **({"online_cpuset": _bitmap(pus)} if self._machine.version == 1 else {})}

    def _pci(self, bridge: Element, address: str, pci_type: str) -> Element:
        return self._object(bridge, "PCIDev", pci_busid=address, pci_type=f"{pci_type} [0000:0000] 00")

    def _object(self, parent: Element, kind: str, **attrs: str) -> Element:
        numbered = {"gp_index": str(next(self._gp_index))} if self._machine.version == 2 else {}
        return parent.add("object", {"type": kind, **attrs, **numbered})


def _bitmap(mask: int) -> str:
    return ",".join(f"0x{mask >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, mask.bit_length(), 32)))
