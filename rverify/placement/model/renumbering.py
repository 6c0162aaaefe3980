"""Keep a running job on the cards that it was given, when a node's GPUs are numbered anew."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rverify.placement.model.identity import Card
from rverify.placement.model.job import Job
from rverify.placement.model.node import Node
from rverify.placement.model.request import Grant
from rverify.rspec.scheduling import GpuShare


def following_their_cards(jobs: Iterable[Job], before: Mapping[int, Node], nodes: Iterable[Node]) -> Iterator[Job]:
    """Of a node whose hardware was only assumed, the ids are all that was known."""
    known = ((before[node.rank], node) for node in nodes if node.rank in before and node is not before[node.rank])
    changed = {
        new.rank: (old.cards, new.cards)
        for old, new in known
        if not (old.offer.assumed or new.offer.assumed) and old.cards != new.cards
    }

    def followed(grant: Grant) -> Grant:
        if grant.rank not in changed:
            return grant
        return grant._replace(shares=tuple(_shares_now(grant.shares, *changed[grant.rank])))

    return (job._replace(grants=tuple(map(followed, job.grants))) if changed else job for job in jobs)


def _shares_now(shares: Iterable[GpuShare], was: Sequence[Card], now: Sequence[Card]) -> Iterator[GpuShare]:
    """A share of a card that is gone keeps its id, in case that is the card under a new name, unless another has it."""
    ids = {card.id: card.ids_among(now) for card in was}
    taken = {id_ for each in ids.values() for id_ in each}
    for share in shares:
        yield from (share._replace(id=id_) for id_ in ids.get(share.id) or {share.id} - taken)
