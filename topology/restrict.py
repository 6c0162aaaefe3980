"""Cut a topology down to an allocation, so that exactly its GPUs remain, as themselves."""

from __future__ import annotations

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID
from rverify.rspec.idset import IdSet
from rverify.topology import devices, driver_stamps, libhwloc, stamps
from rverify.topology.model import Gpu, Topology
from rverify.topology.numbering import FoundGpu
from rverify.topology.reader import ParsedTopology, parse_with_tree
from rverify.topology.xml_tree import write_xml

_V3_HOPS, _V2_LATENCY = 32, 4


def restrict_xml(xml: str, cores: object, gpus: object = None, *, source: str = "the topology") -> str:
    """The topology with only these cores and GPUs, as hwloc 2 XML. With `gpus` left out, every GPU stays.

    Ids may be an `IdSet`, text such as `0-3`, or a list.
    """
    parsed = parse_with_tree(xml, source)
    topology = parsed.topology
    pus = _pus(parsed, cores, source)
    kept = topology.gpu_ids if gpus is None else IdSet.coerce(gpus, MAX_DEVICE_ID)
    if kept - topology.gpu_ids:
        present = f"it has GPUs {topology.gpu_ids}" if topology.gpus else "it has no GPUs"
        cause = present if topology.has_io else "it was dumped without I/O devices"
        raise InputError(f"cannot keep GPU {kept - topology.gpu_ids}: {cause}", source)

    stamps.stamp_machine(parsed.machine, topology)
    driver_stamps.forget_failures(parsed.machine)
    kept_cards = {parsed.found[gpu].card for gpu in kept}
    for gpu in topology.gpus:
        found = parsed.found[gpu.id]
        if gpu.id in kept:
            _keep(found, gpu, topology)
            continue
        for element in found.listings:
            element.detach()
        if found.card and found.card not in kept_cards:
            found.card.detach()
    return libhwloc.restrict(_for_hwloc2(parsed), pus, source)


def _keep(found: FoundGpu, gpu: Gpu, topology: Topology) -> None:
    for element in found.elements:
        stamps.forget_stamp(element)
    stamps.stamp_gpu(found.anchor, gpu, topology)
    driver_stamps.forget_state(found.anchor)
    for element in found.listings:
        if found.card and devices.card_of(element) is not found.card:  # the device that it strayed under may go
            element.move_under(found.card)


def stock_restrict_xml(xml: str, cores: object, *, source: str = "the topology") -> str:
    """The topology as unmodified Flux restricts it, which can lose GPUs."""
    parsed = parse_with_tree(xml, source)
    return libhwloc.restrict(_for_hwloc2(parsed), _pus(parsed, cores, source), source, as_flux_does=True)


def loadable_xml(xml: str, source: str) -> str:
    """The whole topology in a form that libhwloc 2 loads, however the file was saved."""
    return _for_hwloc2(parse_with_tree(xml, source))


def _pus(parsed: ParsedTopology, wanted: object, source: str) -> IdSet:
    topology, cores = parsed.topology, IdSet.coerce(wanted, MAX_DEVICE_ID)
    if not topology.cores:
        raise InputError("has no cores, so it cannot be restricted; dump it again with: lstopo --of xml", source)
    if not cores:
        raise InputError("no core was given, and a topology needs at least one", source)
    if cores - topology.core_ids:
        raise InputError(f"cannot keep core {cores - topology.core_ids}: it has cores {topology.core_ids}", source)
    return topology.pus_of(cores)


def _for_hwloc2(parsed: ParsedTopology) -> str:
    if parsed.version >= 3:
        _downgrade(parsed)
    return write_xml(parsed.root)


def _downgrade(parsed: ParsedTopology) -> None:
    """Rewrite version 3 as version 2."""
    root = parsed.root
    root.attrs["version"] = "2.0"
    parsed.machine.infos += root.infos
    root.infos = []
    root.children = [child for child in root.children if child.type or child.tag.startswith("distances2")]
    for matrix in root.children:
        kind = matrix.attrs.get("kind", "")
        if not matrix.type and kind.isascii() and kind.isdigit() and len(kind) < 9 and int(kind) & _V3_HOPS:
            matrix.attrs["kind"] = str(int(kind) & ~_V3_HOPS | _V2_LATENCY)
    for element in root.objects():
        element.attrs.pop("id", None)
        if element.type == "OSDev":
            element.attrs["osdev_type"] = devices.legacy_osdev_type(element, 3)
        elif "pci_type" in element.attrs:
            element.attrs["pci_type"] = " ".join(element.attrs["pci_type"].split()[:4])  # without the prog-if
