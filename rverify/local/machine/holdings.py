"""Describe what a running job holds, in terms that any state directory on the machine understands."""

from __future__ import annotations

import os
import zlib
from typing import NamedTuple

from rverify.placement.model.identity import Card
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu


class Location(NamedTuple):
    """The machine that a job runs on, and the jobs around it."""

    machine: str  # see `identity.machine_key`
    allocation: str | None  # the Slurm or Flux job that it runs in
    parent: int | None  # the mark of the `run` job that it runs in


class GpuPart(NamedTuple):
    """A job's part of one GPU."""

    card: Card  # its UUID is cut down to a checksum
    sessions: int  # 0 for the whole GPU
    limit: int = 1  # the GPU's limit of sessions when the job started


class Holding(NamedTuple):
    """A running job and all that it holds, as its socket says. A job on a made-up node has no `location`."""

    directory_key: str
    uid: int
    job_id: str
    submitted: float
    start: float
    gpus: tuple[GpuPart, ...]
    gpu_memory: int  # on each of them
    cores: IdSet
    memory: int
    resources: tuple[tuple[str, int], ...]
    job_type: str | None
    location: Location | None = None
    mark: int = 0
    pid: int = 0  # of its `run`, or of the process that has the lease; 0 if that is in another PID namespace

    @property
    def parent(self) -> int | None:
        """Return the mark of the `run` job that it runs in, if any."""
        return self.location.parent if self.location else None

    def has_card(self, card: Card) -> bool:
        """Return whether it holds some of this GPU."""
        return any(cards_overlap(part.card, card) for part in self.gpus)


def card_of(gpu: Gpu) -> Card:
    """Return a GPU's identity, short enough for a socket's name."""
    checksum = f"{zlib.crc32(os.fsencode(gpu.uuid)):x}" if gpu.uuid else None
    return Card(gpu.id, gpu.pci, gpu.partition, checksum)


def cards_overlap(one: Card, other: Card) -> bool:
    """Return whether these are the same GPU, or a card and one of its partitions."""
    return bool(one.ids_among([other]) or other.ids_among([one]))
