"""A Slurm allocation as R: logical cores, node-wide GPU ids, and shards as sessions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.plugins.slurm.config.conf import SlurmConf, find_conf, gpu_ids
from rverify.plugins.slurm.jobs import via_pyslurm
from rverify.plugins.slurm.jobs.records import JobRecord, NodeRecord, parse_job_records, threads_per_core
from rverify.plugins.slurm.jobs.scontrol import DEFAULT_TIMEOUT, checked_job_id, scontrol
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, ResourceSet, grouped
from rverify.rspec.scheduling import KEY, GpuShare, JobShare, NodeShare
from rverify.topology.model import Topology

VIA = ("auto", "scontrol", "pyslurm")


class Site(NamedTuple):
    """What turns Slurm's numbers into ours. `live` is this node's topology, by its Slurm name."""

    threads: Mapping[str, int]
    conf: SlurmConf | None = None
    live: Mapping[str, Topology] = {}


def live_r(
    job_id: str,
    env: Mapping[str, str],
    *,
    via: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    own_record: bool = False,
    live: Mapping[str, Topology] | None = None,
) -> ResourceSet:
    """`own_record`: the id is a record's own, as in SLURM_JOB_ID, not that of a whole array or heterogeneous job."""
    records = select(_records(checked_job_id(job_id), env, via, timeout), job_id if own_record else None)
    hosts = Hostlist(
        host for record in records if not record.counts_cores for node in record.nodes for host in node.hosts
    )
    threads = threads_per_core(scontrol(["show", "node", str(hosts)], env, timeout)) if hosts else {}
    path = find_conf(env)
    return records_as_r(records, Site(threads, SlurmConf(path) if path else None, live or {}))


def select(records: Sequence[JobRecord], job_id: str | None) -> list[JobRecord]:
    """One job, one array task, or all components of one heterogeneous job."""
    chosen = [record for record in records if job_id in (None, record.id, record.label)]
    if not chosen:
        raise InputError(f"there is no job {job_id}, only {', '.join(record.label for record in records[:10])}")
    if len(chosen) > 1 and not all(
        record.label.startswith(chosen[0].label.partition("+")[0] + "+") for record in chosen
    ):
        raise InputError(f"that is {len(chosen)} jobs; name one, such as {chosen[-1].label}")
    for record in chosen:
        if not record.nodes:
            cure = "; was -d left out of `scontrol show job -d`?" * (record.state == "RUNNING")
            raise InputError(f"job {record.label} is {record.state} and lists no allocation{cure}")
    return chosen


def records_as_r(records: Sequence[JobRecord], site: Site) -> ResourceSet:
    """Components that share a node become one rank."""
    held: dict[str, Holding] = {}
    shares: dict[str, dict[int, GpuShare]] = {}
    known: dict[object, tuple[Holding, list[GpuShare]]] = {}
    for record in records:
        for node in record.nodes:
            for host in node.hosts:
                threads = 1 if record.counts_cores else site.threads[host]
                key = (id(node), threads, site.conf and site.conf.gres_key(host), host in site.live and host)
                if key not in known:
                    known[key] = _translated(node, host, threads, site)
                (cores, gpus), shared = known[key]
                before, mine = held.get(host, Holding()), shares.setdefault(host, {})
                held[host] = Holding(before.cores | cores, before.gpus | gpus)
                for share in shared:
                    earlier = mine[share.id].sessions if share.id in mine else 0
                    mine[share.id] = share._replace(sessions=(share.sessions or 0) + (earlier or 0))
    nodes = tuple(NodeShare(host, tuple(sorted(gpus.values()))) for host, gpus in shares.items())
    scheduling = {"writer": KEY, KEY: JobShare(nodes).to_dict()} if any(shares.values()) else None
    groups = grouped((IdSet([rank]), holding) for rank, holding in enumerate(held.values()))
    start = min(record.start for record in records)
    end = min((record.end for record in records if record.end), default=0)
    return ResourceSet(groups, Hostlist(held), {}, start, end, scheduling)


def _translated(node: NodeRecord, host: str, threads: int, site: Site) -> tuple[Holding, list[GpuShare]]:
    conf = site.conf
    # With AutoDetect, Slurm sorts the GPUs into the driver's order whatever gres.conf says.
    devices = [gpu for gpu in conf.devices(host, "gpu") if gpu.file] if conf and not conf.autodetect(host) else []
    ids = dict(enumerate(gpu_ids(devices, site.live.get(host))))
    counts = {shards.file: shards.amount for shards in conf.devices(host, "shard")} if conf else {}
    limits = {line: counts.get(device.file) for line, device in enumerate(devices)}
    cores = IdSet.from_spans((first // threads, last // threads) for first, last in node.cpus.spans)
    shared = [
        GpuShare(ids.get(line, line), sessions, limit or limits.get(line)) for line, sessions, limit in node.shards
    ]
    return Holding(cores, IdSet(ids.get(line, line) for line in node.gpus)), shared


def _records(job_id: str, env: Mapping[str, str], via: str, timeout: float) -> list[JobRecord]:
    if via != "scontrol":
        try:
            return [via_pyslurm.load_record(job_id, env, timeout)]
        except via_pyslurm.CannotAnswerError:
            if via == "pyslurm":
                raise
    return parse_job_records(scontrol(["show", "job", job_id, "-d"], env, timeout), "scontrol")
