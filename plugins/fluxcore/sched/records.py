"""Between the scheduler's jobs and Flux's R. No Flux is needed here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rverify.base.errors import InputError
from rverify.placement.allocate.launch import granted_slots, selector_of
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.request import Grant, Need, Request
from rverify.placement.schedule.queue import Job
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import RankGroup, ResourceSet
from rverify.rspec.scheduling import KEY, GpuShare, JobShare, NodeShare, read_share

_NOT_GRANTED = 1 << 30
_Held = tuple[IdSet, tuple[int, ...]]  # cores and GPUs


def job_r(pool: Pool, job: Job) -> ResourceSet:
    """A shared GPU stands only under `scheduling`: Flux refuses one that is in the R_lite of two jobs."""
    grants, need = job.grants, job.request.need
    groups = tuple(
        RankGroup(IdSet(ranks), cores, IdSet(gpus))
        for (cores, gpus), ranks in _ranks_by_holding(grants, with_gpus=not need.sessions).items()
    )
    ranks = IdSet(grant.rank for grant in grants) if pool.properties else IdSet()
    properties = {name: held & ranks for name, held in pool.properties.items() if held & ranks}
    nodes = tuple(_node_share(pool, job.request, grant) for grant in grants)
    share = JobShare(nodes, need.type, job.affinity, need.resource, job.request.max_hca)
    plain = not (need.type or job.affinity or any(node.gpus or node.resources for node in nodes))
    return ResourceSet(
        groups,
        Hostlist(grant.host for grant in grants),
        properties,
        job.start or 0,
        job.end or 0,
        None if plain else {"writer": KEY, KEY: share.to_dict()},
        job.slots_per_node * sum(grant.slots for grant in grants),
    )


def running_job(pool: Pool, job_id: str, r: ResourceSet, jobspec: Any, released: IdSet) -> Job:
    """A job that holds `r`, but for the ranks that it has released. Any scheduler may have written the R."""
    share = read_share(r.scheduling, r.hosts) or JobShare(tuple(map(NodeShare, r.hosts)))
    grants = []
    for rank, node in zip(r.ranks, share.nodes):
        cores, whole = r.holding(rank)
        gpus = tuple(whole | IdSet(gpu.id for gpu in node.gpus if gpu.sessions))
        first = node.gpus[0] if node.gpus else GpuShare(0)
        amounts = tuple(sorted(node.resources.items()))
        need = Need(len(cores), len(gpus), first.sessions or 0, first.memory or 0, share.resource, amounts, share.type)
        nics = tuple(dict.fromkeys(name for gpu in node.gpus for name in gpu.nics))
        grants.append(Grant(rank, node.host, need, cores.mask, gpus, nics or _all_nics(pool, rank, gpus)))
    try:
        job = job_from_jobspec(job_id, jobspec)
    except InputError:  # another scheduler may have accepted what this one would not
        job = Job(job_id, Request(grants[0].need, len(grants)))
    kept = [grant for grant in grants if grant.rank not in released]
    return replace(job, grants=kept, affinity=share.affinity, start=r.starttime, end=r.expiration or None)


def summary(job: Job) -> str:
    """For `flux jobs`, in Flux's own short form."""
    return " ".join(
        f"{_named('rank', ranks)}/{_cores_and_gpus(*held)}"
        for held, ranks in _ranks_by_holding(job.grants, with_gpus=True).items()
    )


def _ranks_by_holding(grants: Sequence[Grant], with_gpus: bool) -> dict[_Held, list[int]]:
    alike: dict[_Held, list[int]] = {}
    for grant in grants:
        alike.setdefault((grant.cores, grant.gpus if with_gpus else ()), []).append(grant.rank)
    return alike


@lru_cache(maxsize=4096)
def _cores_and_gpus(cores: IdSet, gpus: tuple[int, ...]) -> str:
    return _named("core", list(cores)) + (f",{_named('gpu', gpus)}" if gpus else "")


def _named(noun: str, ids: Sequence[int]) -> str:
    return f"{noun}{ids[0]}" if len(ids) == 1 else f"{noun}[{IdSet(ids)}]"


def _all_nics(pool: Pool, rank: int, gpus: Sequence[int]) -> tuple[str, ...]:
    """R names no NIC for a job that may use all of them."""
    kind = pool.state(rank).kind if rank in pool.nodes else None
    return kind.nics.choose([gpu for gpu in gpus if gpu in kind.index_of], "inf") if kind else ()


def _node_share(pool: Pool, request: Request, grant: Grant) -> NodeShare:
    need, kind = grant.need, pool.state(grant.rank).kind
    gpus = tuple(
        GpuShare(
            slot.gpu.id,
            need.sessions or None,
            slot.device_limit if need.sessions else None,
            need.gpu_memory or None,
            nics,
            selector_of(pool, slot.gpu),
        )
        for slot, nics in zip(granted_slots(pool, grant), _nics_by_gpu(pool, request, grant))
    )
    # An instance that has the node to itself can hand out all of its counted resources.
    return NodeShare(grant.host, gpus, kind.resources if need.exclusive else dict(need.resources))


def _nics_by_gpu(pool: Pool, request: Request, grant: Grant) -> Iterator[tuple[str, ...]]:
    limit, kind = request.max_hca or pool.policy.max_hca_per_gpu, pool.state(grant.rank).kind
    if limit == "inf" or len(grant.gpus) == 1:
        yield from [() if limit == "inf" else grant.nics] * len(grant.gpus)
        return
    use = Counter({nic.name: 0 if nic.name in grant.nics else _NOT_GRANTED for nic in kind.topology.nics})
    for gpu in grant.gpus:
        nics = kind.nics.choose([gpu], limit, use)
        use.update(nics)
        yield nics
