"""Job constraints (Flux RFC 31), evaluated for all ranks at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from operator import and_
from typing import Any

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEPTH, TOO_DEEP
from rverify.base.text import quoted
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet


def matching_ranks(
    constraint: Any, ranks: IdSet, properties: Mapping[str, IdSet], ranks_of: Callable[[Hostlist], IdSet]
) -> IdSet:
    """Those of `ranks` that satisfy the constraint."""

    def match(node: Any, depth: int) -> IdSet:
        if depth > MAX_DEPTH:
            raise InputError(f"the constraint is {TOO_DEEP}")
        if not isinstance(node, Mapping):
            raise InputError(f"a constraint is an object such as {{properties: [gpu]}}, not {quoted(node)}")
        return reduce(and_, (apply(name, values, depth) for name, values in node.items()), ranks)

    def apply(name: str, values: Any, depth: int) -> IdSet:
        if not isinstance(values, list):
            raise InputError(f"the constraint {quoted(name)} takes a list")
        if name in ("and", "or", "not"):
            parts = [match(value, depth + 1) for value in values]
            if name == "or":
                return IdSet.union(parts) if parts else ranks
            every = reduce(and_, parts, ranks)
            return every if name == "and" else ranks - every
        if not all(isinstance(value, str) for value in values):
            raise InputError(f"the constraint {quoted(name)} takes a list of strings")
        if name == "properties":
            return reduce(and_, map(having, values), ranks)
        if name == "hostlist":
            return ranks_of(Hostlist.parse(values))
        if name == "ranks":
            return IdSet.coerce(values)
        raise InputError(f"unknown constraint operator {quoted(name)}")

    def having(name: str) -> IdSet:
        holders = properties.get(name.removeprefix("^"), IdSet())
        return ranks - holders if name.startswith("^") else holders

    return match(constraint, 0)
