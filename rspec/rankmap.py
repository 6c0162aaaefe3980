"""Look up what a range of ranks holds without visiting each rank."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from rverify.rspec.idset import IdSet, Span

Value = TypeVar("Value", bound=Hashable)


class RankMap(Generic[Value]):
    """A value for each of some disjoint sets of ranks."""

    def __init__(self, entries: Iterable[tuple[IdSet, Value]]) -> None:
        spans = ((first, last, value) for ranks, value in entries for first, last in ranks.spans)
        self._spans = sorted(spans, key=lambda span: span[0])
        self._firsts = [span[0] for span in self._spans]

    def get(self, rank: int) -> Value | None:
        index = bisect_right(self._firsts, rank) - 1
        return self._spans[index][2] if index >= 0 and rank <= self._spans[index][1] else None

    def split(self, ranks: IdSet) -> list[tuple[IdSet, Value | None]]:
        """Cut `ranks` into parts that have one value each. Ranks that are not in the map have None."""
        parts: dict[Value | None, list[Span]] = {}
        for low, high in ranks.spans:
            start = max(bisect_right(self._firsts, low) - 1, 0)
            for first, last, value in self._spans[start : bisect_right(self._firsts, high)]:
                if last < low:
                    continue
                if first > low:
                    parts.setdefault(None, []).append((low, first - 1))
                parts.setdefault(value, []).append((max(first, low), min(last, high)))
                low = last + 1
            if low <= high:
                parts.setdefault(None, []).append((low, high))
        return [(IdSet.from_spans(spans), value) for value, spans in parts.items()]


def merge_alike(entries: Iterable[tuple[IdSet, Value]]) -> list[tuple[IdSet, Value]]:
    """One entry for each value, in the order of their first ranks."""
    alike: dict[Value, list[IdSet]] = {}
    for ranks, value in entries:
        if ranks:
            alike.setdefault(value, []).append(ranks)
    return sorted(((IdSet.union(parts), value) for value, parts in alike.items()), key=lambda entry: entry[0].first)
