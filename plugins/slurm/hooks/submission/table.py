"""Make the table from which the submission plugin knows each node's GPUs, and the memory that their shards stand for.

The GPUs and shards are those of Slurm's files, since those are what jobs get. Their memory is what `gres-conf` recorded
when it cut the shards. For a host without that record, it comes from the policy and the host's dump.
"""

from __future__ import annotations

import hashlib
import os
import string
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import shortened, split_names
from rverify.base.units import format_size
from rverify.placement.model.policy import GpuRule, Policy, settings_of_gpu
from rverify.plugins.slurm.conf.gres_lines import SHARED_GRES
from rverify.plugins.slurm.conf.hostnames import compress
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.generate.site.records import GpuMemory
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.jobs.to_r import by_host
from rverify.plugins.slurm.lint.policy_match import placeholder_topology
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.verify.check import Topologies

VRAM = "vram"
_VERSION = 1
_CHECKSUM_MODULUS = 2147483647


class TableGpu(NamedTuple):
    """A GPU that Slurm gives out. The field names are the Lua keys."""

    type: str | None
    shard: int  # how many it has
    mps: int
    has_typed_shards: bool  # whether Gres= gives its shards its type
    memory: int | None = None  # bytes; None unless it has shards, and it is known what they stand for
    shard_memory: int | None = None


class NodeGroup(NamedTuple):
    """What is the same for a group of hosts."""

    gres: str  # the value of Gres= in lower case, by which the plugin notices a change
    features: tuple[str, ...]
    gpus: tuple[TableGpu, ...]


def read_site(conf_path: str) -> SiteConf:
    """Read a site's files as they will be once the edits that `gres-conf` has asked for are made."""
    site = SiteConf(os.path.abspath(conf_path))
    site.nodes.update({host: node for host, node in site.duplicate_nodes.items() if node.line.path == site.nodes_path})
    return site


def spreads_shares(conf: SlurmConf) -> bool:
    """Tell whether Slurm may take a job's shards or MPS shares from several GPUs of a node."""
    return conf.has("selecttypeparameters", "multiple_sharing_gres_pj")


def shows_all_gpus(config: NodeConfig) -> bool:
    """Tell whether these files show each of a node's GPUs. They do not if the node has a gres.conf of its own."""
    return len(config.gpus) == config.node.total("gpu")


def session_sizes(policy: Policy) -> set[int]:
    """Return every `session_memory` that a policy sets."""
    sizes = (gpu_rule.settings.session_memory for rule in policy.nodes for gpu_rule in rule.gpus)
    return {size for size in sizes if size}


def describe_sizes(sizes: set[int]) -> str:
    """Write values of `session_memory` for a message."""
    return ", ".join(map(format_size, sorted(sizes))) or "none"


def sizes_agree(in_plugin: set[int], policy: Policy) -> bool:
    """Tell whether a plugin could have been made from a policy, some of whose rules may apply to no GPU."""
    in_policy = session_sizes(policy)
    return in_plugin <= in_policy and bool(in_plugin) == bool(in_policy)


def has_real_vram(conf: SlurmConf) -> bool:
    """Tell whether the site gives any node a GRES with the name vram."""
    in_gres_conf = any(line.record and line.record.name == VRAM for line in conf.gres_lines)
    return in_gres_conf or any(entry.name == VRAM for node in conf.nodes.values() for entry in node.gres)


def gres_checksum(conf: SlurmConf) -> int:
    """Return a checksum of gres.conf without its comments and spaces. lua/changes.lua computes it too."""
    text = "".join(gres_line.line.text for gres_line in conf.gres_lines).encode(errors="surrogateescape")
    checksum = 0
    for byte in text.translate(None, string.whitespace.encode()):
        checksum = (checksum * 257 + byte) % _CHECKSUM_MODULUS
    return checksum


def site_digest(site: SiteConf) -> str:
    """Return a digest of all that the table takes from the site's files."""
    gres = sorted((host, _gres_text(site, host)) for host in site.nodes)
    memory = sorted((host, record.gpu_memory) for host, record in site.records.items() if record.gpu_memory)
    facts = (gres, memory, gres_checksum(site), spreads_shares(site))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


class ClusterTable:
    """The plugin's table for one site, and `warnings` about what it lacks.

    `sizes` has every `session_memory` that is in use. The constructor raises InputError if the policy cannot be applied
    without dumps.
    """

    def __init__(self, site: SiteConf, policy: Policy | None, topologies: Topologies) -> None:
        self._site = site
        self._policy = policy or Policy.from_dict({})
        self.sizes: set[int] = set()
        self._hosts_by_group: dict[NodeGroup, list[str]] = {}
        self._unknown_hosts: list[str] = []
        self._add_hosts(by_host(topologies))
        # Nodes that join later have the policy's sizes, even those that no node has yet.
        self._smallest_size = min(self.sizes | session_sizes(self._policy), default=None)
        self.sizes = self.sizes or session_sizes(self._policy)
        self.converts_vram = bool(self.sizes) and not has_real_vram(site)
        self.warnings = list(self._warnings(policy))

    def to_dict(self, is_last_plugin: bool) -> dict[str, object]:
        """Return the data that Lua gets from `require "rverify.table"`.

        `is_last_plugin` says whether `lua` comes last in JobSubmitPlugins.
        """
        groups = [
            {
                "hosts": compress(hosts),
                "gres": group.gres,
                "features": dict.fromkeys(group.features, True),
                "gpus": [gpu._asdict() for gpu in group.gpus],
            }
            for group, hosts in self._hosts_by_group.items()
        ]
        return {
            "version": _VERSION,
            "name": self._site.settings.get("clustername", "").lower(),
            "conf_name": os.path.basename(self._site.path),
            "gres_checksum": gres_checksum(self._site),
            "spreads_shares": spreads_shares(self._site),
            "is_last_plugin": is_last_plugin,
            "session_memory": self._smallest_size if self.converts_vram else None,
            "groups": groups,
        }

    def _add_hosts(self, topologies: Mapping[str, Topology]) -> None:
        """Put each host into its group. Hosts with the same lines, hardware and rules are worked out once."""
        site = self._site
        gpus_by_node_type: dict[object, tuple[TableGpu, ...] | None] = {}
        for host, node in site.nodes.items():
            topology = topologies.get(host) if node.total("gpu") else None
            recorded = site.records[host].gpu_memory if host in site.records else None
            matching_rules = tuple(rule.applies_to(host) for rule in self._policy.nodes)
            node_type = (id(node), site.gres_line_indexes(host), topology and topology.gpus, recorded, matching_rules)
            if node_type not in gpus_by_node_type:
                config = NodeConfig(site, host, topology)
                gpus_by_node_type[node_type] = tuple(self._gpus(config, recorded)) if shows_all_gpus(config) else None
            gpus = gpus_by_node_type[node_type]
            if gpus is None:
                self._unknown_hosts.append(host)
            else:
                features = node.line.values.get("features") or node.line.values.get("feature", "")
                group = NodeGroup(_gres_text(site, host), tuple(split_names(features)), gpus)
                self._hosts_by_group.setdefault(group, []).append(host)

    def _gpus(self, config: NodeConfig, recorded: tuple[GpuMemory, ...] | None) -> Iterator[TableGpu]:
        shard_types = {entry.type for entry in config.node.entries_by_type("shard")}
        recorded_by_id = {gpu.id: gpu for gpu in recorded or ()}
        for device, gpu_id, shards, mps in zip(config.gpus, config.ids, *map(config.shares, SHARED_GRES)):
            gpu = TableGpu(device.type, shards, mps, has_typed_shards=device.type in shard_types - {None})
            if shards:
                facts = recorded_by_id.get(gpu_id) or self._memory_by_policy(config, gpu_id)
                if facts.session_memory:
                    self.sizes.add(facts.session_memory)
                    memory = facts.memory or shards * facts.session_memory
                    gpu = gpu._replace(memory=memory, shard_memory=facts.session_memory)
                elif facts.memory:
                    gpu = gpu._replace(memory=facts.memory, shard_memory=max(facts.memory // shards, 1))
            yield gpu

    def _memory_by_policy(self, config: NodeConfig, gpu_id: int) -> GpuMemory:
        """Return what the policy and the host's dump, if there is one, say of a GPU's memory."""
        rules = [gpu_rule for rule in self._policy.nodes if rule.applies_to(config.host) for gpu_rule in rule.gpus]
        topology = config.topology
        if topology is None or gpu_id not in topology.gpu_ids:
            if any(map(_depends_on_hardware, rules)):
                cause = f"the policy sets session_memory by model or vendor, and {config.host}'s are not known"
                raise InputError(f"{cause}. Give --topology, or first run gres-conf with --output-dir and this policy")
            topology = placeholder_topology(IdSet([gpu_id]))
        gpu = topology.gpu(gpu_id)
        settings = settings_of_gpu(gpu, rules)
        return GpuMemory(gpu_id, settings.memory or gpu.memory, settings.session_memory)

    def _warnings(self, policy: Policy | None) -> Iterator[str]:
        if self._unknown_hosts:
            hosts = shortened(compress(self._unknown_hosts))
            yield f"{hosts}: gres.conf here does not list all GPUs, so no job that could go there is refused"
        if policy and not sizes_agree(self.sizes, policy):
            found = f"gres-conf cut the shards for the session_memory {describe_sizes(self.sizes)}"
            yield f"{found}, and the plugin follows that. Run gres-conf with this policy, and then install again"
        if not self.sizes:
            yield "no GPU has a session_memory, so jobs cannot ask for vram. Set it in the policy, and give --policy"
        elif not self.converts_vram:
            yield "this cluster has a GRES of its own called vram, so the plugin leaves requests for it as they are"
        else:
            yield from self._vram_warnings()

    def _vram_warnings(self) -> Iterator[str]:
        shared = [gpu for group in self._hosts_by_group for gpu in group.gpus if gpu.shard]
        if "shard" not in self._site.gres_types or (self._hosts_by_group and not shared and not self._unknown_hosts):
            yield "no node has shards yet. Write them with `rverify slurm gres-conf`, and then install again"
        if len({gpu.type for gpu in shared}) > 1 and not all(gpu.has_typed_shards for gpu in shared):
            effect = "a job for one type of GPU may get more shards than it needs, or be refused"
            yield f"Gres= gives the shards no types, so {effect}. Run gres-conf with this policy, and install again"
        if spreads_shares(self._site):
            yield "with MULTIPLE_SHARING_GRES_PJ, Slurm takes a job's vram from several GPUs if no one has enough free"


def _gres_text(conf: SlurmConf, host: str) -> str:
    return conf.nodes[host].line.values.get("gres", "").lower()


def _depends_on_hardware(rule: GpuRule) -> bool:
    return bool(rule.settings.session_memory and (rule.match.model or rule.match.vendor))
