"""Convert between the engine's jobs and Flux's R (RFC 20), in both directions. This module needs no Flux.

A job's cores and whole GPUs go in `R_lite`. All else that it holds goes in a record under `R.scheduling`, which
rspec/scheduling.py describes. A shared GPU is listed only there: Flux refuses a GPU in the `R_lite` of two jobs.
Under device cgroups it is named in R's properties too, for the device mapper (gpu_properties.py).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rverify.base.errors import InputError
from rverify.placement.allocate.launch import nics_are_exported
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.job import Job
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Grant, Need, Request
from rverify.placement.report.locality import locality_of
from rverify.placement.report.missing_gpus import missing_gpus
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore import gpu_properties
from rverify.plugins.fluxcore.job_shares import gpu_shares, job_share_of
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, RankGroup, ResourceSet, group_ranks
from rverify.rspec.scheduling import GpuRecord, GpuShare, JobShare, NodeShare, with_share

_UNGRANTED_NIC_LOAD = 1 << 30  # makes a NIC that the job was not granted look too busy to choose

_CoresAndGpus = tuple[IdSet, tuple[int, ...]]  # a dict key that is cheap to make for each rank


# From a job to its R.


def job_r(engine: EngineView, instance_r: ResourceSet, job: Job, constrained: bool = False) -> ResourceSet:
    """Return the R of a job that the engine has started. `constrained` says that it will run in device cgroups."""
    grants = job.grants
    need = job.request.need
    groups = []
    for (cores, gpus), ranks in _ranks_by_resources(grants, with_shared_gpus=False).items():
        groups.append(RankGroup(IdSet(ranks), cores, IdSet(gpus)))

    nodes = tuple(_node_share(engine, job.request, grant) for grant in grants)
    record = None  # a job that holds only cores needs none
    if need.type or job.affinity or any(node.gpus or node.resources or node.missing for node in nodes):
        record = JobShare(nodes, need.type, job.affinity, need.resource, job.request.max_hca).to_dict()

    properties = _job_properties(instance_r, grants)
    if constrained:
        properties.update(gpu_properties.properties_of({grant.rank: _shared_gpus(grant) for grant in grants}))

    slot_count = job.slots_per_node * sum(grant.slots for grant in grants)
    return ResourceSet(
        tuple(groups),
        Hostlist(grant.host for grant in grants),
        properties,
        job.start or 0,
        job.end or 0,
        with_share(instance_r.scheduling, record),
        slot_count,
    )


def allocated_r(engine: EngineView, instance_r: ResourceSet) -> ResourceSet:
    """Return one R with all that the running jobs hold, shared GPUs included."""
    held_by_rank: dict[int, Holding] = {}
    for job in engine.running.values():
        for grant in job.grants:
            if grant.rank in instance_r.ranks:
                held = held_by_rank.get(grant.rank, Holding())
                held_by_rank[grant.rank] = Holding(held.cores | grant.cores, held.gpus | IdSet(grant.gpus))
    groups = group_ranks((IdSet([rank]), held) for rank, held in held_by_rank.items())
    busy_nodes = instance_r.only(IdSet(held_by_rank))
    return ResourceSet(groups, busy_nodes.hosts, busy_nodes.properties)


def resource_summary(job: Job) -> str:
    """Describe what a job holds in Flux's own short form, such as `rank[0-1]/core[0-3],gpu2`."""
    parts = []
    for (cores, gpus), ranks in _ranks_by_resources(job.grants, with_shared_gpus=True).items():
        parts.append(f"{_short_form('rank', ranks)}/{_summarize_rank(cores, gpus)}")
    return " ".join(parts)


@lru_cache(maxsize=4096)
def _summarize_rank(cores: IdSet, gpus: tuple[int, ...]) -> str:
    text = _short_form("core", list(cores))
    return f"{text},{_short_form('gpu', gpus)}" if gpus else text


def _short_form(noun: str, ids: Sequence[int]) -> str:
    return f"{noun}{ids[0]}" if len(ids) == 1 else f"{noun}[{IdSet(ids)}]"


def _ranks_by_resources(grants: Sequence[Grant], with_shared_gpus: bool) -> dict[_CoresAndGpus, list[int]]:
    """Group a job's ranks by the ids of its cores and whole GPUs on each, and optionally of its shared GPUs too."""
    ranks: dict[_CoresAndGpus, list[int]] = {}
    for grant in grants:
        gpus = tuple([share.id for share in grant.shares if with_shared_gpus or _is_whole(share, grant.need)])
        ranks.setdefault((grant.cores, gpus), []).append(grant.rank)
    return ranks


def _shared_gpus(grant: Grant) -> list[int]:
    """Return the GPUs of a grant that stay out of `R_lite`."""
    return [share.id for share in grant.shares if not _is_whole(share, grant.need)]


def _is_whole(share: GpuShare, need: Need) -> bool:
    """Return whether a job has a GPU whole. One with --gpu-shared does too, if the GPU has only that one session."""
    return not share.sessions or (need.fallback_sessions == 1 and share.max_sessions == 1)


def _job_properties(instance_r: ResourceSet, grants: Sequence[Grant]) -> dict[str, IdSet]:
    """Return the node properties that pass to a job. One that starts with + is for this instance alone (RFC 20)."""
    if not instance_r.properties:
        return {}
    job_ranks = IdSet(grant.rank for grant in grants)
    properties = {}
    for name, ranks in instance_r.properties.items():
        common_ranks = ranks & job_ranks
        if common_ranks and not name.startswith("+"):
            properties[name] = common_ranks
    return properties


def _node_share(engine: EngineView, request: Request, grant: Grant) -> NodeShare:
    """Return one node's entry in the record under `R.scheduling`."""
    node_type = engine.state_of(grant.rank).node_type
    gpus = []
    for share, nics in zip(grant.shares, _nics_of_each_gpu(node_type, request, grant)):
        gpus.append(share._replace(nics=nics) if nics else share)
    # A child instance that has the node to itself can hand out all of its counted resources.
    resources = node_type.resources if grant.need.exclusive else dict(node_type.amounts_needed(grant.need))
    records = _gpu_records(engine, grant) if gpus else {}
    return NodeShare(grant.host, tuple(gpus), resources, records, missing_gpus(engine, grant))


def _gpu_records(engine: EngineView, grant: Grant) -> dict[int, GpuRecord]:
    """Record which card each granted GPU is, and whether it is next to the job's cores, for `rverify usage`."""
    node = engine.node_table.nodes[grant.rank]
    if node.offer.assumed:  # its topology is not known
        return {}
    is_local = locality_of(engine, grant)
    records = {}
    for gpu_id in grant.gpus:
        gpu = node.topology.gpu(gpu_id)
        records[gpu_id] = GpuRecord(gpu.pci, gpu.partition, node.card(gpu).uuid, gpu.model, is_local.get(gpu_id))
    return records


def _nics_of_each_gpu(node_type: NodeType, request: Request, grant: Grant) -> list[tuple[str, ...]]:
    """Divide a grant's NICs among its GPUs, since a task may get only some of the GPUs. No NICs means any NIC."""
    max_hca = request.max_hca or node_type.policy.max_hca_per_gpu
    if max_hca == "inf" or len(grant.shares) == 1:
        nics = grant.nics if nics_are_exported(node_type, request) else ()
        return [nics] * len(grant.shares)
    load = Counter({nic.name: 0 if nic.name in grant.nics else _UNGRANTED_NIC_LOAD for nic in node_type.topology.nics})
    nics_by_gpu = []
    for gpu_id in grant.gpus:
        nics = node_type.nics.choose([gpu_id], max_hca, load)
        load.update(nics)
        nics_by_gpu.append(nics)
    return nics_by_gpu


# From an R back to a job.


def running_job(engine: EngineView, job_id: str, r: ResourceSet, jobspec: Any, freed_ranks: IdSet) -> Job:
    """Rebuild the job that holds `r`, less the ranks that it has given back. Any scheduler may have written the R."""
    job_share = job_share_of(r)
    grants = [_rebuild_grant(engine, rank, r, node, job_share) for rank, node in zip(r.ranks, job_share.nodes)]
    try:
        job = job_from_jobspec(job_id, jobspec, flatten_levels=True)
    except InputError:  # another scheduler accepted what this one would not, so go by what the job got
        job = Job(job_id, Request(grants[0].need, len(grants)))
    return job._replace(
        request=_with_granted_share(job.request, grants),
        grants=tuple(grant for grant in grants if grant.rank not in freed_ranks),
        affinity=job_share.affinity,
        start=r.starttime,
        end=r.expiration or None,
    )


def _with_granted_share(request: Request, grants: Sequence[Grant]) -> Request:
    """Return a request that names no share with the one that the job got, which today's policy need not give."""
    need = request.need
    if need.fallback_sessions is None:
        return request
    counts = {(share.sessions or 0) // share.slots for grant in grants for share in grant.shares}
    if not any(counts):
        return request
    return request._replace(need=need._replace(sessions=max(min(counts), 1), sessions_vary=len(counts) > 1))


def _rebuild_grant(engine: EngineView, rank: int, r: ResourceSet, node: NodeShare, job_share: JobShare) -> Grant:
    cores, whole_gpus = r.holding(rank)
    shares = gpu_shares(node, whole_gpus)
    first_share = shares[0] if shares else GpuShare(0)
    need = Need(
        len(cores),
        len(shares),
        first_share.sessions or 0,
        first_share.memory or 0,
        job_share.resource,
        tuple(sorted(node.resources.items())),
        job_share.type,
    )
    nics = tuple(dict.fromkeys(name for share in shares for name in share.nics))  # each once
    if not nics:  # R names none for a job that may use all of them
        nics = _all_nics(engine, rank, shares)
    return Grant(rank, node.host, need, cores.mask, shares, nics)


def _all_nics(engine: EngineView, rank: int, shares: Sequence[GpuShare]) -> tuple[str, ...]:
    """Return the NICs that the engine grants with these GPUs when there is no limit on them."""
    if rank not in engine.node_table.nodes:
        return ()
    node_type = engine.state_of(rank).node_type
    return node_type.nics.choose([share.id for share in shares if share.id in node_type.index_of], "inf")
