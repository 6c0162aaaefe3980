"""Turn Slurm's core indexes into the ids of a node's topology, also where Slurm counts each thread as a core.

A NodeName line with only `CPUs=16` makes 16 sockets of one core each, whatever the hardware. If that has 8 cores of 2
threads, Slurm's core 5 is the second thread of core 2.
"""

from __future__ import annotations

from collections.abc import Sequence

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout, core_indexes_to_ids
from rverify.rspec.idset import IdSet
from rverify.topology.model import Core, cores_of_threads

_BINDS_BY_REAL_CORES = Release(23, 11)  # before, slurmd laid the line's cores over the hardware's threads, in order


def core_ids(indexes: IdSet, layout: CpuLayout, counted: Sequence[Core], release: Release | None) -> IdSet:
    """Return the cores to which slurmd binds a job that holds these core indexes.

    `counted` are the node's cores that slurmd counts. What the node lacks gets an id beyond its own, so that a check
    reports it.
    """
    thread_count = sum(len(core.pus) for core in counted)
    counts_threads = 0 < len(counted) < layout.cores and (layout.has_only_cpus or layout.cpus == thread_count)
    if not counts_threads:
        return core_indexes_to_ids(indexes, counted)
    # A current slurmd goes thread by thread only if CPUs= has them all. Otherwise it starts again at the first core.
    has_every_thread = layout.has_only_cpus and layout.cpus >= thread_count
    if has_every_thread or releases.or_assumed(release) < _BINDS_BY_REAL_CORES:
        return cores_of_threads((index * layout.threads for index in indexes), counted)
    return core_indexes_to_ids(IdSet(index % len(counted) for index in indexes), counted)
