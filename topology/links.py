"""Which GPUs reach one another over NVLink, XGMI or Xe Link."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rverify.rspec.idset import IdSet
from rverify.topology.numbering import FoundGpu
from rverify.topology.xml_tree import Element

_MATRICES = ("NVLinkBandwidth", "XGMIBandwidth", "XeLinkBandwidth")


def find_peers(root: Element, gpus: Sequence[FoundGpu]) -> dict[int, IdSet]:
    """The peers of each GPU, by id. GPUs on one NVSwitch are all peers."""
    listed = [(element, gpu.id) for gpu in gpus for top in gpu.listings for element in (top, *top.objects())]
    owners = {element.attrs["gp_index"]: id_ for element, id_ in listed if "gp_index" in element.attrs}
    peers = {gpu.id: 0 for gpu in gpus}
    switched = 0
    for one, other in _links(root):
        index, other_index = one.rpartition(":")[2], other.rpartition(":")[2]
        if index in owners and other_index in owners:
            peers[owners[index]] |= 1 << owners[other_index]
        elif index in owners and other.startswith("PCIDev:"):
            # hwloc lists each switch port as a device of its own, and the switches of one node form one fabric.
            switched |= 1 << owners[index]
    for id_ in IdSet.from_mask(switched):
        peers[id_] |= switched
    if not any(peers.values()):
        by_name = {element.attrs.get("name"): id_ for element, id_ in listed}
        for element, id_ in listed:
            names = (element.info("XGMIPeers") or "").split()
            peers[id_] |= sum({1 << by_name[name] for name in names if name in by_name})
    return {id_: IdSet.from_mask(mask & ~(1 << id_)) for id_, mask in peers.items()}


def _links(root: Element) -> Iterator[tuple[str, str]]:
    for matrix in root.children:
        if matrix.tag.startswith("distances2") and matrix.attrs.get("name") in _MATRICES:
            ends, values = (
                " ".join(child.text for child in matrix.children if child.tag == tag).split()
                for tag in ("indexes", "u64values")
            )
            if len(values) == len(ends) ** 2:
                linked = (divmod(position, len(ends)) for position, value in enumerate(values) if value != "0")
                yield from ((ends[row], ends[column]) for row, column in linked if row != column)
