"""Choose the NICs that go with a job's GPUs.

chooser = NicChooser(topology)                    # once per node type
chooser.choose([0, 1], parse_max_hca("closest"))  # ("mlx5_0",)
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Literal, Union

from rverify.base.errors import InputError
from rverify.base.text import natural_key

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology

MaxHca = Union[Literal["inf", "closest"], int]
"""How many NICs a GPU may use: all, those at the least distance, or a count of at least 1."""

_LONGEST_COUNT = 6
_MOST_REMEMBERED = 4096


def parse_max_hca(value: object) -> MaxHca:
    """Read max_hca_per_gpu as people type it. UCX spells "closest" `auto`, and its draft spelled it `0`."""
    text = str(value).strip().lower()
    if text in ("inf", ".inf"):
        return "inf"
    if text in ("closest", "auto"):
        return "closest"
    if text.isascii() and text.isdigit() and len(text) <= _LONGEST_COUNT:
        return int(text) or "closest"
    raise InputError(f"max_hca_per_gpu must be inf, closest or a number of NICs, not {value!r}")


class NicChooser:
    """The NICs that each GPU of one node type reaches, in tiers of equal distance.

    Link state plays no part: a topology is a snapshot, and one stands for many nodes.
    """

    def __init__(self, topology: Topology) -> None:
        self._tiers = {gpu.id: _tiers_by_distance(gpu) for gpu in topology.gpus}
        self._when_unused: dict[tuple[tuple[int, ...], MaxHca], tuple[str, ...]] = {}

    def choose(self, gpus: Iterable[int], limit: MaxHca, use: Mapping[str, int] | None = None) -> tuple[str, ...]:
        """The NICs for these GPUs, ranked by distance, then by `use` (jobs on each NIC), then by natural name."""
        if use:
            return self._choose(gpus, limit, dict(use))
        key = (tuple(gpus), limit)
        if key not in self._when_unused:
            if len(self._when_unused) > _MOST_REMEMBERED:
                self._when_unused.clear()
            self._when_unused[key] = self._choose(key[0], limit, {})
        return self._when_unused[key]

    def _choose(self, gpus: Iterable[int], limit: MaxHca, counts: dict[str, int]) -> tuple[str, ...]:
        chosen: dict[str, None] = {}
        for gpu in gpus:
            tiers = self._tiers[gpu][:1] if limit == "closest" else self._tiers[gpu]
            ranked: list[str] = []
            for tier in tiers:
                ranked += sorted(tier, key=lambda name: counts.get(name, 0)) if counts and len(tier) > 1 else tier
            if isinstance(limit, int):
                del ranked[limit:]
                # Counted at once, so that the job's next GPU takes the other of two equally near NICs.
                counts.update((name, counts.get(name, 0) + 1) for name in ranked)
            chosen.update(dict.fromkeys(ranked))
        return tuple(chosen)


def _tiers_by_distance(gpu: Gpu) -> tuple[tuple[str, ...], ...]:
    reachable = [(distance, natural_key(name), name) for name, distance in gpu.nic_distances]
    return tuple(tuple(entry[2] for entry in tier) for _, tier in groupby(sorted(reachable), key=lambda e: e[0]))
