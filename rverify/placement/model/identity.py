"""Know a GPU again after the node's GPUs have been renumbered."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Optional


class Card(NamedTuple):
    """A GPU's identity, with the id that it had when this was noted."""

    id: int
    pci: Optional[str] = None
    partition: Optional[int] = None
    uuid: Optional[str] = None

    def is_same(self, other: "Card") -> bool:
        """A UUID follows a card to another slot, and tells it from its replacement. Partitions may share one."""
        if self.uuid and other.uuid:
            return self.uuid == other.uuid and (self.partition or 0) == (other.partition or 0)
        if self.pci and other.pci:
            return self.pci == other.pci and (self.partition or 0) == (other.partition or 0)
        return self.id == other.id

    def ids_among(self, present: Iterable["Card"]) -> list[int]:
        """The ids that this card has now: none if it is gone, several if it has been partitioned."""
        return [card.id for card in present if self.is_same(card) or self._is_whole_of(card)]

    def _is_whole_of(self, other: "Card") -> bool:
        """What was said of a whole card holds for each part that it was later split into."""
        return bool(self.pci) and self.pci == other.pci and self.partition is None and other.partition is not None


CardsByHost = Mapping[str, tuple[Card, ...]]
"""The cards that an operator's GPU ids meant, on each host, when the command was given."""


def renumbered(ids: Iterable[int], noted: Sequence[Card], present: Sequence[Card]) -> list[int]:
    """What `ids` have become, in their order. An id of which no card was noted stays as it is."""
    by_id = {card.id: card for card in noted}
    return [now for id_ in ids for now in (by_id[id_].ids_among(present) if id_ in by_id else [id_])]
