"""Convert a Slurm allocation to Flux's R: threads to logical cores, GPU indexes to ids, and shards to sessions.

Slurm's index of a GPU is its position in gres.conf, which need not be its id in the node's topology.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf, find_conf
from rverify.plugins.slurm.jobs import via_pyslurm
from rverify.plugins.slurm.jobs.cores import core_ids
from rverify.plugins.slurm.jobs.nodes import SlurmNode, parse_nodes
from rverify.plugins.slurm.jobs.records import JobRecord, NodeRecord, Shard, parse_job_records
from rverify.plugins.slurm.jobs.scontrol import DEFAULT_TIMEOUT, checked_job_id, scontrol
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout, counted_cores
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, ResourceSet, group_ranks
from rverify.rspec.scheduling import KEY, GpuShare, JobShare, NodeShare
from rverify.topology.model import Topology
from rverify.verify.check import SLURM_CPUS_PROPERTY, Topologies

VIA = ("auto", "scontrol", "pyslurm")  # the ways to ask for a job


class Site(NamedTuple):
    """The facts about a cluster that turn Slurm's numbers into ids. Each mapping is by a node's name in Slurm.

    Only `threads` must have every node. Without `conf`, a GPU's id is taken to be Slurm's index.
    """

    threads: Mapping[str, int]  # per core
    conf: SlurmConf | None = None
    topologies: Mapping[str, Topology] = {}
    releases: Mapping[str, Release | None] = {}
    layouts: Mapping[str, CpuLayout] = {}  # as the controller has them, which goes before slurm.conf

    @classmethod
    def of_nodes(
        cls, nodes: Mapping[str, SlurmNode], conf: SlurmConf | None, topologies: Mapping[str, Topology]
    ) -> Site:
        """Take each node's CPUs and release from what the controller says of it."""
        threads = {host: node.threads for host, node in nodes.items()}
        releases = {host: node.release for host, node in nodes.items()}
        layouts = {host: CpuLayout(node.sockets, node.cores_per_socket, node.threads) for host, node in nodes.items()}
        return cls(threads, conf, topologies, releases, layouts)

    def layout(self, host: str) -> CpuLayout | None:
        """Return the sockets, cores and threads that Slurm takes a node to have, or None if they are not known."""
        line = self.conf.nodes.get(host) if self.conf else None
        configured = CpuLayout(line.sockets, line.cores_per_socket, line.threads) if line else None
        return self.layouts.get(host, configured)


class NodeAllocation(NamedTuple):
    """A job's cores and GPUs on one node, by id."""

    cores: IdSet
    whole_gpus: IdSet
    shares: list[GpuShare]  # on the GPUs of which it has shards

    @property
    def gpus(self) -> IdSet:
        """Every GPU that the job uses, whole or shared."""
        return self.whole_gpus | IdSet(share.id for share in self.shares)


def by_host(topology: Topologies) -> Mapping[str, Topology]:
    """Return a mapping from host to topology. A single topology stands for every host."""
    if isinstance(topology, Topology):
        return _SameForEveryHost(topology)
    return {} if topology is None else topology


class _SameForEveryHost(UserDict[str, Topology]):
    """A mapping that gives one topology for any host, but lists no hosts."""

    def __init__(self, topology: Topology) -> None:
        super().__init__()
        self._topology = topology

    def __contains__(self, host: object) -> bool:
        return True

    def __missing__(self, host: str) -> Topology:
        return self._topology


class Translator:
    """Translates Slurm's CPU and GPU indexes into core and GPU ids. Identical nodes share one `NodeConfig`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._config_by_host: dict[str, NodeConfig] = {}
        self._config_by_node_type: dict[object, NodeConfig] = {}

    def config(self, host: str) -> NodeConfig | None:
        """Return what Slurm's files say of a node, or None if there is no slurm.conf."""
        conf = self._site.conf
        if conf and host not in self._config_by_host:
            topology = self._site.topologies.get(host)
            release = self._site.releases.get(host)
            # Nodes are alike if they have the same NodeName line, lines of gres.conf, topology and release.
            node_type = (id(conf.nodes.get(host)), conf.gres_line_indexes(host), id(topology), release)
            if node_type not in self._config_by_node_type:
                self._config_by_node_type[node_type] = NodeConfig(conf, host, topology, release)
            self._config_by_host[host] = self._config_by_node_type[node_type]
        return self._config_by_host.get(host)

    def allocation(self, job: JobRecord, node: NodeRecord, host: str) -> NodeAllocation:
        """Return what a job holds on `host`, which is one of the hosts of its details line `node`."""
        cores = self._core_ids(self.core_indexes(job, node, host), host)
        config = self.config(host)
        if config is None:
            shares = [GpuShare(shard.gpu_index, shard.sessions, shard.limit) for shard in node.shards]
            return NodeAllocation(cores, node.gpus, shares)
        shares = _shares_by_id(node.shards, config) if node.shards else []
        return NodeAllocation(cores, config.ids_at(node.gpus), shares)

    def core_indexes(self, job: JobRecord, node: NodeRecord, host: str) -> IdSet:
        """Return a job's cores on `host` as Slurm counts them."""
        threads = 1 if job.counts_cores else self._site.threads[host]
        return IdSet.from_spans((first // threads, last // threads) for first, last in node.cpus.spans)

    def _core_ids(self, indexes: IdSet, host: str) -> IdSet:
        """Return the ids of these cores in the node's topology. Without one, they stay as Slurm counts them."""
        topology = self._site.topologies.get(host)
        layout = self._site.layout(host)
        if topology is None or layout is None:
            return indexes
        if layout.cores <= len(topology.cores) and not topology.efficiency_cores:  # the usual case, kept quick
            return indexes
        config = self.config(host)
        counted = counted_cores(config, topology) if config else topology.cores
        return core_ids(indexes, layout, counted, self._site.releases.get(host))


def _shares_by_id(shards: Sequence[Shard], config: NodeConfig) -> list[GpuShare]:
    """Turn shards into sessions on GPU ids. A limit that Slurm did not print comes from gres.conf."""
    configured = map(max, config.shares("shard"), config.shares("mps"))
    limit_by_index = dict(enumerate(configured))
    shares = []
    for shard in shards:
        limit = shard.limit or limit_by_index.get(shard.gpu_index) or None
        shares += [GpuShare(gpu_id, shard.sessions, limit) for gpu_id in config.ids_at([shard.gpu_index])]
    return shares


def live_r(
    job_id: str,
    env: Mapping[str, str],
    *,
    via: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    own_record: bool = False,
    topologies: Mapping[str, Topology] | None = None,
) -> ResourceSet:
    """Ask the controller for a job's allocation, and return it as R.

    Args:
        job_id: such as 123, 123_4 or 123+1.
        env: the environment in which to find Slurm's commands and slurm.conf.
        via: one of VIA.
        timeout: the seconds to wait for each answer.
        own_record: the id is one record's own, as in SLURM_JOB_ID, not that of a whole array or heterogeneous job.
        topologies: the nodes' hardware by host, from which GPUs get their ids.
    """
    listed = _query_job(checked_job_id(job_id), env, via, timeout)
    records = select_job(listed, job_id if own_record else None)
    # The nodes are looked up for their threads per core, which a record that counts cores does not need.
    hosts = Hostlist(host for record in records if not record.counts_cores for host in record.hosts)
    nodes = parse_nodes(scontrol(["show", "node", str(hosts)], env, timeout)) if hosts else {}
    conf_path = find_conf(env)
    conf = SlurmConf(conf_path) if conf_path else None
    return records_as_r(records, Site.of_nodes(nodes, conf, {} if topologies is None else topologies))


def select_job(records: Sequence[JobRecord], job_id: str | None) -> list[JobRecord]:
    """Return the records of one job, one array task, or all components of one heterogeneous job.

    With no `job_id`, all `records` must be of one job. Raises `InputError` otherwise, or if it has no allocation.
    """
    chosen = [record for record in records if job_id in (None, record.id, record.label)]
    if not chosen:
        raise InputError(f"there is no job {job_id}, only {', '.join(record.label for record in records[:10])}")
    leader = chosen[0].label.partition("+")[0]
    are_components = all(record.label.startswith(f"{leader}+") for record in chosen)
    if len(chosen) > 1 and not are_components:
        raise InputError(f"that is {len(chosen)} jobs; name one, such as {chosen[-1].label}")
    for record in chosen:
        if not record.nodes:
            hint = "; was -d left out of `scontrol show job -d`?" if record.state == "RUNNING" else ""
            raise InputError(f"job {record.label} is {record.state} and lists no allocation{hint}")
    return chosen


def records_as_r(records: Sequence[JobRecord], site: Site) -> ResourceSet:
    """Return the allocation of a job's records as one R. Components that share a node become one rank."""
    translator = Translator(site)
    held_by_host: dict[str, Holding] = {}
    shares_by_host: dict[str, dict[int, GpuShare]] = {}
    for record in records:
        for node in record.nodes:
            for host in node.hosts:
                allocation = translator.allocation(record, node, host)
                earlier = held_by_host.get(host, Holding())
                held_by_host[host] = Holding(earlier.cores | allocation.cores, earlier.gpus | allocation.whole_gpus)
                _add_shares(shares_by_host.setdefault(host, {}), allocation.shares)

    scheduling = None
    if any(shares_by_host.values()):
        nodes = tuple(NodeShare(host, tuple(sorted(shares.values()))) for host, shares in shares_by_host.items())
        scheduling = {"writer": KEY, KEY: JobShare(nodes).to_dict()}
    return ResourceSet(
        groups=group_ranks((IdSet([rank]), held) for rank, held in enumerate(held_by_host.values())),
        hosts=Hostlist(held_by_host),
        properties=_cpu_properties(list(held_by_host), site),
        starttime=min(record.start for record in records),
        expiration=min((record.end for record in records if record.end), default=0),
        scheduling=scheduling,
    )


def _cpu_properties(hosts: Sequence[str], site: Site) -> dict[str, IdSet]:
    """Mark the ranks whose cores may be threads, since their line has only CPUs= and there is no topology to tell."""
    ranks_by_property: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        layout = site.layout(host)
        if layout and layout.has_only_cpus and host not in site.topologies:
            ranks_by_property.setdefault(f"{SLURM_CPUS_PROPERTY}{layout.cpus}", []).append(rank)
    return {name: IdSet(ranks) for name, ranks in ranks_by_property.items()}


def _add_shares(share_by_gpu: dict[int, GpuShare], shares: Sequence[GpuShare]) -> None:
    """Add one component's sessions to those that earlier components have on the same GPUs."""
    for share in shares:
        sessions = share.sessions or 0
        if share.id in share_by_gpu:
            sessions += share_by_gpu[share.id].sessions or 0
        share_by_gpu[share.id] = share._replace(sessions=sessions)


def _query_job(job_id: str, env: Mapping[str, str], via: str, timeout: float) -> list[JobRecord]:
    """Ask the controller for a job's records. Under `auto`, try pyslurm first, and fall back to scontrol."""
    if via != "scontrol":
        try:
            return [via_pyslurm.load_record(job_id, env, timeout)]
        except via_pyslurm.CannotAnswerError:
            if via == "pyslurm":
                raise
    return parse_job_records(scontrol(["show", "job", job_id, "-d"], env, timeout), "scontrol")
