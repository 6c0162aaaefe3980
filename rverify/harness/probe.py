"""The job that tests locality for each task: one task for each set of cores that has GPUs beside it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology


class Probe(NamedTuple):
    """Each task asks for one GPU. There is a way to give all of them one that is next to their own cores."""

    tasks: int
    cores: int

    def deal(self, cores: IdSet) -> list[IdSet]:
        """In order, as Flux does."""
        return [cores.select(IdSet(range(at * self.cores, (at + 1) * self.cores))) for at in range(self.tasks)]


class Task(NamedTuple):
    """`cores` count within the allocation that the probe ran in."""

    cores: IdSet
    env: Mapping[str, str]


def probe_for(view: Topology) -> Probe | None:
    """None where a job cannot go wrong in this way, or could not have just any of the GPUs together."""
    if len({gpu.vendor for gpu in view.gpus}) > 1 or any(gpu.is_mig for gpu in view.gpus):
        return None
    regions = {gpu.cores for gpu in view.gpus if gpu.cores}
    smallest = [region for region in regions if not any(other != region and other <= region for other in regions)]
    return Probe(len(smallest), min(map(len, smallest))) if len(smallest) > 1 else None
