"""Keep a job's mask right under a daemon of NVIDIA's MPS (Multi-Process Service) that has only some of the GPUs.

Such a daemon renumbers its clients' devices. It can start or end at any time, so this is done when a job starts.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from rverify.binding import nvidia, runtimes
from rverify.topology.drivers.mps_daemon import NO_PIPE_DIRECTORY, PIPE_VARIABLE, Card, find_daemon

if TYPE_CHECKING:
    from rverify.binding.environment import Environment
    from rverify.topology.model import Gpu, Topology


def can_be_renumbered(topology: Topology) -> bool:
    """Return whether a daemon could give an NVIDIA GPU another index. A node's only one is always 0."""
    count = sum(gpu.vendor == "nvidia" for gpu in topology.gpus)
    return count > 1 or (count == 1 and topology.stamped)  # a restricted topology may lack the node's others


def adapt_to_mps_daemon(
    change: Environment,
    topology: Topology,
    accessible: Container[int] | None,
    inherited: Mapping[str, str],
    confined_to: Container[int] | None = None,
) -> Environment:
    """Return a result of `job_environment`, adapted to the daemon that a job with `inherited` would connect to.

    accessible: the GPUs that this process can open.
    confined_to: those that the job can open, if they are fewer. The mask in `change` then counts only these.
    """
    daemon = find_daemon(inherited) if can_be_renumbered(topology) else None
    if daemon is None:
        return change
    if confined_to is not None:
        change = _without_indexes(change, runtimes.gpus_by_index(topology, "nvidia", confined_to))
        if PIPE_VARIABLE in change.set:
            return change
    gpus = runtimes.gpus_by_index(topology, "nvidia", accessible)
    cards = [Card(index, gpu.index, gpu.uuid) for index, gpu in gpus.items()]
    variables = daemon.client_variables(change.set[nvidia.MASK], cards)
    return change._replace(set={**change.set, **variables})


def _without_indexes(change: Environment, gpus: Mapping[int, Gpu]) -> Environment:
    """Name a confined job's GPUs by UUID, since the daemon counts other GPUs than the job. Failing that, bypass it."""
    uuids = {str(index): gpu.uuid for index, gpu in gpus.items()}
    entries = [uuids.get(entry, entry) for entry in change.set[nvidia.MASK].split(",")]
    if all(entries):
        return change._replace(set={**change.set, nvidia.MASK: ",".join(filter(None, entries))})
    return change._replace(set={**change.set, PIPE_VARIABLE: NO_PIPE_DIRECTORY})
