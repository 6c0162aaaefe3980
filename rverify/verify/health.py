"""What is wrong with a node's GPUs themselves, as their drivers found them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rverify.base.text import named_ids
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.states import FAULT_CODES
from rverify.topology.model import LOST, UNHEALTHY, Gpu, Topology
from rverify.verify.findings import ERROR, Fault

_CURES = {
    LOST: "Look in the kernel's log (dmesg), and reboot. If it stays away, check the card's power and seating.",
    UNHEALTHY: "Once no job uses it, reset it or reboot. If the errors return, replace it.",
}


class GoneCard(NamedTuple):
    ids: IdSet  # those that it had, which may now mean other cards
    name: str  # such as `Tesla V100 at 0004:05:00.0 (GPU-0473...)`

    def __str__(self) -> str:
        return f"{self.name}, which was {named_ids('GPU', self.ids)}, is gone"


def health_faults(gpus: Iterable[Gpu]) -> Iterator[Fault]:
    """One for each card and problem."""
    alike: dict[tuple[str, str, str | None], list[Gpu]] = {}
    for gpu in gpus:
        if gpu.state in FAULT_CODES:
            alike.setdefault((gpu.identity[0], gpu.state, gpu.problem), []).append(gpu)
    for first, *others in alike.values():
        rest = f"\nSo are GPUs {IdSet(gpu.id for gpu in others)} of the same card." if others else ""
        detail = f"{first.trouble}.{rest}\n{_CURES[first.state]}"
        yield Fault(FAULT_CODES[first.state], ERROR, IdSet(gpu.id for gpu in (first, *others)), detail)


def gone_since(recorded: Topology, node: Topology) -> list[Gpu]:
    """The GPUs of an earlier topology that the node no longer has, with the ids that they had then."""
    present = {gpu.identity for gpu in node.gpus}
    cards = {gpu.pci for gpu in node.gpus if gpu.pci}  # one that was only partitioned anew is still there
    return [gpu for gpu in recorded.gpus if gpu.identity not in present and gpu.pci not in cards]


def gone_cards(gone: Iterable[Gpu]) -> list[GoneCard]:
    """One for each card, however it was partitioned."""
    parts: dict[str, list[Gpu]] = {}
    for gpu in gone:
        parts.setdefault(gpu.identity[0], []).append(gpu)
    return [GoneCard(IdSet(gpu.id for gpu in gpus), _card_name(gpus[0])) for gpus in parts.values()]


def _card_name(gpu: Gpu) -> str:
    """A MIG instance's own UUID does not tell which card to replace, but its older name starts with the card's."""
    uuid = (gpu.alias or "").removeprefix("MIG-").partition("/")[0] or gpu.uuid
    return f"{gpu.model or gpu.vendor} at {gpu.pci or 'an unknown address'}{f' ({uuid})' if uuid else ''}"
