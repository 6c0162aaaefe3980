"""Say why a pending job could not run even if every node were up and empty.

The rules for GPUs and shards are those of the submission plugin, in hooks/submission/lua/fit.lua. They go by the least
that a job must have, since a job that could run must not be said never to.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rverify.base.text import plural
from rverify.placement.model.request import Reason
from rverify.plugins.slurm.conf.hostnames import expand
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.submission.table import shows_all_gpus, spreads_shares
from rverify.plugins.slurm.jobs.nodes import SlurmNode
from rverify.plugins.slurm.jobs.requests import GresNeed, JobRequest
from rverify.plugins.slurm.slurmd.node_config import NodeConfig

_NOUNS = {"gpu": "GPU", "shard": "shard", "mps": "MPS share"}


class _Pool(NamedTuple):
    """Nodes within which a job could run."""

    place: str  # the words for it in a message, such as "partition gpu"
    hosts: list[str]
    required: list[str]  # the hosts that the job must have


class NodeLimits:
    """What each node could give one job. Without `conf`, all of a node's shards may be on one GPU."""

    def __init__(self, nodes: Mapping[str, SlurmNode], conf: SlurmConf | None) -> None:
        self._nodes = nodes
        self._conf = conf
        self._needs_one_gpu = conf is not None and not spreads_shares(conf)
        self._capacities: dict[object, int] = {}

    def why_never(self, request: JobRequest) -> Reason | None:
        """Return why a request fits in none of its partitions, or None if it fits in one."""
        reasons = []
        for pool in self._pools(request):
            reason = self._why_not_in(pool, request)
            if reason is None:
                return None
            reasons.append(reason)
        return Reason(reasons[0].code, "; ".join(reason.message for reason in reasons)) if reasons else None

    def capacity(self, host: str, name: str, gpu_type: str | None) -> int:
        """Return how many GPUs, shards or MPS shares of a type one job can have on a node."""
        node = self._nodes[host]
        conf = self._conf
        lines = (id(conf.nodes.get(host)), conf.gres_line_indexes(host)) if conf else None
        key = (node.gres, lines, name, gpu_type)
        if key not in self._capacities:
            self._capacities[key] = self._capacity(node, name, gpu_type)
        return self._capacities[key]

    def _capacity(self, node: SlurmNode, name: str, gpu_type: str | None) -> int:
        entries = (entry for entry in node.gres if entry.name == name and _may_have_type(entry.type, gpu_type))
        total = sum(entry.amount for entry in entries)
        if name == "gpu" or self._conf is None or node.host not in self._conf.nodes:
            return total
        # Only the files tell how the shares lie on the GPUs, and only while the controller agrees with them.
        config = NodeConfig(self._conf, node.host, None, node.release)
        if not shows_all_gpus(config) or any(
            config.node.total(each) != node.gres_count(each) for each in ("gpu", name)
        ):
            return total
        counts = [count for gpu, count in zip(config.gpus, config.shares(name)) if _may_have_type(gpu.type, gpu_type)]
        return max(counts, default=0) if self._needs_one_gpu else sum(counts)

    def _pools(self, request: JobRequest) -> list[_Pool]:
        named = [host for host in expand(request.hosts or "") if host in self._nodes]
        if len(named) > request.nodes:  # Slurm chooses among them
            return [_Pool(f"the node list {request.hosts}", named, required=[])]
        excluded = set(expand(request.excluded_hosts or ""))
        pools = []
        for partition in request.partitions:
            members = [host for host, node in self._nodes.items() if partition in node.partitions]
            if not members:  # its nodes may be hidden from the caller, or join later
                return []
            hosts = [host for host in members if host not in excluded]
            without = " without the excluded nodes" if len(hosts) < len(members) else ""
            pools.append(_Pool(f"partition {partition}{without}", hosts, named))
        return pools

    def _why_not_in(self, pool: _Pool, request: JobRequest) -> Reason | None:
        for need in request.needs:
            if reason := self._why_too_little(pool, need, request.nodes):
                return reason
        if len(pool.hosts) < request.nodes:
            found = f"{pool.place} has {len(pool.hosts)}"
            return Reason("too-few-nodes", f"it wants {plural(request.nodes, 'node')}, and {found}")
        return None

    def _why_too_little(self, pool: _Pool, need: GresNeed, node_count: int) -> Reason | None:
        code = "too-few-gpus" if need.name == "gpu" else "too-few-shards"
        noun = f"{need.type} {_NOUNS[need.name]}" if need.type else _NOUNS[need.name]
        holder = "GPU" if need.name != "gpu" and self._needs_one_gpu else "node"
        each = plural(need.each, noun)
        capacities = [self.capacity(host, need.name, need.type) for host in pool.hosts]
        fitting = [capacity for capacity in capacities if capacity >= need.each]

        if not any(capacities):
            return Reason(code, f"it wants {each}, and {pool.place} has none")
        if not fitting:
            found = f"no {holder} in {pool.place} has more than {max(capacities)}"
            return Reason(code, f"it wants {each} on one {holder}, and {found}")
        for host in pool.required:
            capacity = self.capacity(host, need.name, need.type)
            if capacity < need.each:
                return Reason(code, f"it wants {each} on one {holder} of {host}, which can give {capacity}")
        if len(fitting) < node_count:
            wanted = f"{plural(node_count, 'node')} with {each}{' on one GPU' if holder == 'GPU' else ''}"
            return Reason("too-few-nodes", f"it wants {wanted}, and {pool.place} has {len(fitting)}")
        if sum(fitting) < need.total:
            return Reason(code, f"it wants {plural(need.total, noun)} in all, and {pool.place} can give {sum(fitting)}")
        return None


def _may_have_type(actual: str | None, wanted: str | None) -> bool:
    """Tell whether a GRES could serve a request for a type. One without a type may get one from AutoDetect."""
    return not (actual and wanted) or actual.lower() == wanted.lower()
