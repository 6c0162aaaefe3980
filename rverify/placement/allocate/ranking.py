"""The index that finds the best node for a need without looking at the others.

Sets of nodes are integers with one bit for each rank. For each need in use, a ranking maps every score to the nodes
that have it, and catches up lazily from a journal of the nodes that changed.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable

from rverify.placement.allocate.fit import Score, best_fit
from rverify.placement.allocate.states import State
from rverify.placement.model.request import Need

_MOST_RANKINGS = 2048


class Ranking:
    __slots__ = ("fitting", "nodes", "position", "scores")

    def __init__(self, position: int) -> None:
        self.position = position  # in the journal
        self.scores: list[Score] = []  # best first
        self.nodes: dict[Score, int] = {}
        self.fitting = 0

    def toggle(self, state: State, need: Need, nodes: int) -> None:
        """Add nodes that are in this state, or take them out again."""
        fit = best_fit(state, need)
        if fit is None:
            return
        self.fitting ^= nodes
        before = self.nodes.get(fit.score, 0)
        if before == nodes:
            del self.nodes[fit.score]
            self.scores.remove(fit.score)
            return
        if not before:
            insort(self.scores, fit.score)
        self.nodes[fit.score] = before ^ nodes


class NodeIndex:
    """The state of each node, and the rankings that follow from them."""

    def __init__(self) -> None:
        self.states: dict[int, State] = {}
        self.occupied: set[State] = set()
        self._rankings: dict[Need, Ranking] = {}
        self._journal: list[tuple[int, State]] = []  # a rank, and the state that it left
        self._trimmed = 0

    def add(self, empty: State, ranks: Iterable[int]) -> None:
        empty.members = empty.kind.members
        self.occupied.add(empty)
        self.states.update(dict.fromkeys(ranks, empty))

    def move(self, rank: int, new: State) -> None:
        old, bit = self.states[rank], 1 << rank
        if new is old:
            return
        self.states[rank] = new
        old.members ^= bit
        new.members |= bit
        self.occupied.add(new)
        if not old.members:
            self.occupied.discard(old)
        self._journal.append((rank, old))
        if len(self._journal) > 2 * len(self.states) + 8192:
            self._trim()

    def ranking(self, need: Need) -> Ranking:
        end = self._trimmed + len(self._journal)
        ranking = self._rankings.get(need)
        if ranking is None or ranking.position < self._trimmed:
            return self._built(need, end)
        if ranking.position < end:
            # Reversed, so that each rank keeps the first state that it left.
            for rank, old in dict(reversed(self._journal[ranking.position - self._trimmed :])).items():
                if self.states[rank] is not old:
                    ranking.toggle(old, need, 1 << rank)
                    ranking.toggle(self.states[rank], need, 1 << rank)
            ranking.position = end
        return ranking

    def _built(self, need: Need, position: int) -> Ranking:
        if len(self._rankings) >= _MOST_RANKINGS:
            del self._rankings[min(self._rankings, key=lambda known: self._rankings[known].position)]
        ranking = self._rankings[need] = Ranking(position)
        for state in self.occupied:
            ranking.toggle(state, need, state.members)
        return ranking

    def _trim(self) -> None:
        half = len(self._journal) // 2
        del self._journal[:half]
        self._trimmed += half
