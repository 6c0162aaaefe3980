"""Work out the configuration that Slurm needs for some hosts, from their dumps, a policy and the site's own files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import natural_key, quoted, shortened
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.gres_lines import SHARED_GRES
from rverify.plugins.slurm.conf.hostnames import compress
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import socket_unit
from rverify.plugins.slurm.generate.autodetect_form import AutoDetectForm
from rverify.plugins.slurm.generate.gres_conf import DeviceFiles, GeneratedNode, GresConf, generate_node
from rverify.plugins.slurm.generate.locality_advice import locality_advice
from rverify.plugins.slurm.generate.site.gres_file import GresFile, HostGres, lines_with_hostlists
from rverify.plugins.slurm.generate.site.node_line import MergedNodeLine
from rverify.plugins.slurm.generate.site.nodes_file import HostLine, grouped_lines, nodes_file_text
from rverify.plugins.slurm.generate.site.records import NODES_FILE, HostRecord
from rverify.plugins.slurm.generate.site.settings import MergedSettings, Requirements, merged_gres_types
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.generate.site.site_gpus import (
    order_change,
    require_complete_dump,
    require_shares_fit,
    site_gpus,
)
from rverify.plugins.slurm.generate.site.steps import CONSTRAIN_DEVICES, AdminSteps, admin_steps
from rverify.plugins.slurm.slurmd.cpu_layout import Sockets
from rverify.plugins.slurm.slurmd.line_order import LineOrder, safe_order
from rverify.plugins.slurm.slurmd.offer import NodeOffer, nic_rules
from rverify.topology.model import Topology

_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_MEGABYTE = 1 << 20
# Slurm marks a node INVAL if it has less than its RealMemory, and what the kernel leaves free varies a little.
_REAL_MEMORY_PERCENT = 98
_SAME_MEMORY_RATIO = 1.03  # hosts whose memory is within this factor share a NodeName line
_MIXED_TYPE = "mixed"
_NO_SHARDS_POLICY = {"nodes": [{"gpus": [{"max_sessions": 1}]}]}


class Options(NamedTuple):
    """The choices for `ClusterConf` that are not a part of the policy."""

    release: Release | None = None  # the Slurm to write for; None if it is not known
    numa_as_socket: bool = False
    sets_real_memory: bool = True  # whether the NodeName lines get RealMemory=
    files_of: Callable[[Topology], DeviceFiles] | None = None  # gives device files that override a topology's
    order: LineOrder | None = None  # by default, what the site's files make safe
    autodetect: bool | None = None  # whether to leave AutoDetect on; by default, as in an earlier run


class SiteChanges(NamedTuple):
    """The result for `gres-conf --output-dir`: the new text of each file, and the edits that are left to the admin."""

    files: dict[Path, str]
    steps: AdminSteps
    warnings: list[str]


class ClusterConf:
    """The configuration of the given hosts, with one set of lines for each group of identical hosts.

    `gres_types`, `settings` and `node_lines` are for slurm.conf, and already merged with the site's values. The
    constructor raises InputError if one of the site's settings cannot be kept. Nothing here writes a file.
    """

    def __init__(self, nodes: Mapping[str, Topology], policy: Policy, site: SiteConf, options: Options) -> None:
        self._topologies = {host: nodes[host] for host in sorted(nodes, key=natural_key)}
        self._site = site
        self._options = options
        self._hosts_by_warning: dict[str, list[str]] = {}
        self._policy = self._policy_for_release(policy)

        # Each host's lines for gres.conf, and its NodeName line.
        self._generated = self._generate_nodes()
        real_memory = self._advised_real_memory() if options.sets_real_memory else {}
        self._host_lines = {host: self._host_line(host, real_memory.get(host)) for host in self._topologies}
        self.node_lines = grouped_lines(self._host_lines)

        # The settings of the whole cluster that those lines need.
        has_shards = any(node.has_shards for node in self._generated.values())
        self.gres_types = merged_gres_types(site, ["gpu", "shard"] if has_shards else ["gpu"])
        has_shared_gres = any(name in SHARED_GRES for name in self.gres_types.entries)
        requirements = Requirements(
            cons_tres=has_shared_gres or any(node.needs_cons_tres for node in self._generated.values()),
            least_loaded=has_shards and policy.mode == "load",
            in_line_order=any(node.has_shards and node.is_strictly_ordered for node in self._generated.values()),
            numa_as_socket=options.numa_as_socket,
        )
        merged = MergedSettings(site, requirements, options.release)
        self.settings = merged.settings
        self.warnings = [*self._host_warnings(), *merged.warnings, *self._cluster_warnings()]

    def printed(self, *, with_node_names: bool = True) -> GresConf:
        """Return the lines to print: those of the given hosts, without the rest of the site's files.

        Without `with_node_names`, the lines of gres.conf have no NodeName=, so all hosts must be alike.
        """
        lines_by_host = {host: node.gres_lines for host, node in self._generated.items()}
        if with_node_names:
            gres_lines = lines_with_hostlists(lines_by_host)
        else:
            first_host = next(iter(lines_by_host))
            gres_lines = list(lines_by_host[first_host])
        slurm_lines = [str(self.gres_types), *map(str, self.settings), *self.node_lines]
        return GresConf(gres_lines, slurm_lines, [CONSTRAIN_DEVICES], self.warnings)

    def merge_into_site_files(self) -> SiteChanges:
        """Return the text of the site's files with these hosts' lines in them. Nothing is written yet."""
        site = self._site
        hosts = {
            host: HostGres(
                node.gres_lines,
                self._replaced_gres(host),
                has_gpus=bool(self._topologies[host].gpus),
                has_autodetect=node.has_autodetect,
            )
            for host, node in self._generated.items()
        }
        gres_file = GresFile(site, hosts)
        slurm_lines = [*map(str, self.settings), f"Include {NODES_FILE}"]
        needs = GresConf(gres_conf=[], slurm_conf=slurm_lines, cgroup_conf=[CONSTRAIN_DEVICES], warnings=[])
        files = gres_file.new_texts(needs.comments())
        files[Path(site.nodes_path)] = nodes_file_text(site, self._host_lines, self.gres_types)
        warnings = [*self.warnings, *gres_file.warnings]
        new_hosts = [host for host in self._topologies if host not in site.nodes]
        if new_hosts and site.site_pairs:
            warnings.append(
                f"{shortened(compress(new_hosts))}: new to slurm.conf, so check that each is in a partition"
            )
        reordered = [host for host, node in self._generated.items() if node.changes_order]
        return SiteChanges(files, admin_steps(site, self._topologies, self.settings, reordered), warnings)

    def _policy_for_release(self, policy: Policy) -> Policy:
        """Return the policy, with sharing turned off if shards would make this release split each MIG instance.

        Raise InputError if the dumps have MIG instances and the site itself uses shards or MPS on such a release.
        """
        release = self._options.release
        fixed_in = releases.SHARDS_ON_MULTIPLE_FILES
        if release is None or release >= fixed_in:
            return policy
        has_mig = any(gpu.is_mig for topology in self._topologies.values() for gpu in topology.gpus)
        site_shared = [name for name in merged_gres_types(self._site, []).entries if name in SHARED_GRES]
        name = site_shared[0] if site_shared else "shard"
        cause = f"Slurm {release} cannot have both MIG instances and {name} in one cluster"
        if has_mig and site_shared:
            raise InputError(f"{cause}. Upgrade to {fixed_in}, or take {name} out of GresTypes and of all nodes")
        if site_shared or not (has_mig or self._other_hosts_have_mig()):
            return policy
        hosts = [host for host, topology in self._topologies.items() if NodeOffer(topology, policy, host).has_shards]
        if hosts:
            self._hosts_by_warning[f"no shards: {cause}. That needs {fixed_in}"] = hosts
        return policy.overlaid(_NO_SHARDS_POLICY)

    def _other_hosts_have_mig(self) -> bool:
        """Return whether a host that has no dump has a GPU with MultipleFiles= in gres.conf."""
        other_hosts = (host for host in self._site.nodes if host not in self._topologies)
        records = (record for host in other_hosts for record in self._site.gres_records_of(host))
        return any(record.name == "gpu" and record.is_one_device for record in records)

    def _generate_nodes(self) -> dict[str, GeneratedNode]:
        """Write each host's lines, once for all hosts that have the same hardware, policy rules and old lines."""
        site = self._site
        by_host = {}
        by_node_type: dict[object, GeneratedNode] = {}
        for host, topology in self._topologies.items():
            if not _HOST_NAME.fullmatch(host) or host.upper() in ("ALL", "DEFAULT"):
                raise InputError(f"{quoted(host)} cannot be the name of a Slurm node; name each dump HOST.xml")
            matching_rules = tuple(rule.applies_to(host) for rule in self._policy.nodes)
            old_lines = (id(site.nodes.get(host)), site.gres_line_indexes(host), tuple(site.site_gres(host)))
            node_type = (id(topology.cores), topology.gpus, topology.has_io, matching_rules, old_lines)
            if node_type not in by_node_type:
                by_node_type[node_type] = self._generate_node(host, topology)
            by_host[host] = by_node_type[node_type]
        return by_host

    def _generate_node(self, host: str, topology: Topology) -> GeneratedNode:
        site = self._site
        require_complete_dump(site, host, topology)
        release = self._options.release
        # The types are chosen for the GPUs on offer, and they then change its order, so a draft comes first.
        draft = NodeOffer(topology, self._policy, host)
        from_site = site_gpus(site, draft)
        counts_all_cores = site.has("slurmdparameters", "allow_ecores")
        sockets = Sockets(draft.topology, self._socket_unit(host), all_cores=counts_all_cores)
        autodetect = AutoDetectForm(site, draft, sockets, release, self._options.autodetect)
        if autodetect.plugin:
            offer = autodetect.offer(from_site.types)
        else:
            offer = self._ordered_offer(host, topology, from_site.types)

        given_files = self._options.files_of(topology) if self._options.files_of else {}
        node = generate_node(offer, sockets, {**from_site.files, **given_files}, autodetect.plugin, release)
        kept_shared_gres = ["mps"] if node.policy_sets_shards else SHARED_GRES
        gpu_types = {offered.type for offered in offer.gpus}
        require_shares_fit(site, host, kept_shared_gres, node.shareable_files, gpu_types)
        advice = locality_advice(offer, sockets, site, release, node.has_autodetect)
        warnings = [*node.warnings, *autodetect.warnings, *advice]
        if change := order_change(site, offer, release):
            warnings.append(f"{change}. Let the jobs end before Slurm reads the new files")
        return node._replace(warnings=tuple(warnings), changes_order=bool(change))

    def _ordered_offer(self, host: str, topology: Topology, site_types: Mapping[int, str]) -> NodeOffer:
        """Return a host's GPUs in the order of its lines.

        Slurm keeps the GPUs of one type together. Where that would break the order of mode priority, they all get one
        type, unless jobs may be asking for their own: a MIG profile, or a type that the policy or slurm.conf names.
        """
        order = self._options.order or safe_order(self._site, host)
        offer = NodeOffer(topology, self._policy, host, site_types, order)
        if offer.follows_priorities or not offer.is_strictly_ordered:
            return offer
        declared = {entry.type for entry in self._site.nodes[host].gres} if host in self._site.nodes else set()
        if site_types or any(gpu.is_named_by_policy or gpu.gpu.is_mig or gpu.type in declared for gpu in offer.gpus):
            return offer
        return NodeOffer(topology, self._policy, host, dict.fromkeys(topology.gpu_ids, _MIXED_TYPE), order)

    def _socket_unit(self, host: str) -> str:
        unit = socket_unit(self._site, self._site.nodes.get(host))
        if unit == "l3" and self._options.numa_as_socket:
            raise InputError("l3cache_as_socket is set, which rules out --numa-as-socket. Drop one", self._site.path)
        return "numa" if self._options.numa_as_socket else unit

    def _replaced_gres(self, host: str) -> tuple[str, ...]:
        """Return the GRES whose old lines are replaced. The site's shards stay until a policy sets max_sessions."""
        has_site_shards = any(entry.name == "shard" for entry in self._site.site_gres(host))
        keeps_shards = has_site_shards and not self._generated[host].policy_sets_shards
        return ("gpu",) if keeps_shards else ("gpu", "shard")

    def _host_line(self, host: str, real_memory: int | None) -> HostLine:
        """Merge a host's NodeName line with the site's, and note its warnings. `real_memory` is in megabytes."""
        node = self._generated[host]
        site_gres = self._site.site_gres(host)
        gres = list(node.gres)
        if "shard" not in self._replaced_gres(host):
            gres += (entry for entry in site_gres if entry.name == "shard")

        line = MergedNodeLine(self._site, host)
        line.add_layout(node.layout)
        line.add_gres(gres, self._site.other_gres_as_written(host))
        line.add_weight(node.weight)
        if real_memory is not None:
            line.add_memory(real_memory, present=(self._topologies[host].memory or 0) // _MEGABYTE)
        line.add_remaining()

        warnings = [*node.warnings, *line.warnings]
        if node.has_shards and any(entry.name == "mps" for entry in site_gres):
            warnings.append("the site's mps is kept, and Slurm does not keep its jobs and those of shards apart")
        for warning in warnings:
            self._hosts_by_warning.setdefault(warning, []).append(host)

        # A type that the site gave to its GPUs stays the site's, so that a later run keeps it too.
        site_types = {entry.name_and_type for entry in site_gres if entry.name == "gpu"}
        chosen_gres = tuple(entry.name_and_type for entry in node.gres if entry.name_and_type not in site_types)
        nics = nic_rules(self._policy, host)
        record = HostRecord(line.chosen, chosen_gres, nics.nics, nics.max_hca_per_gpu, node.gpu_memory)
        return HostLine(line.pairs, line.comment, record)

    def _advised_real_memory(self) -> dict[str, int]:
        """Return each host's RealMemory. Hosts that differ only a little in memory all get the smallest one's."""
        memory_by_host = {host: topology.memory or 0 for host, topology in self._topologies.items()}
        advised = {}
        smallest_by_node_type: dict[object, int] = {}
        for host in sorted(memory_by_host, key=memory_by_host.__getitem__):
            memory = memory_by_host[host]
            node = self._generated[host]
            node_type = (node.layout, node.gres, node.weight)
            smallest = smallest_by_node_type.get(node_type)
            if smallest is None or memory > smallest * _SAME_MEMORY_RATIO:
                smallest = memory  # this host starts a new group
                smallest_by_node_type[node_type] = smallest
            advised[host] = smallest // _MEGABYTE * _REAL_MEMORY_PERCENT // 100
        return advised

    def _host_warnings(self) -> Iterator[str]:
        """Yield each warning once, prefixed with its hosts unless it is about all of them."""
        for warning, hosts in self._hosts_by_warning.items():
            yield warning if len(hosts) == len(self._topologies) else f"{shortened(compress(hosts))}: {warning}"

    def _cluster_warnings(self) -> Iterator[str]:
        site = self._site
        has_mig = any("MultipleFiles=" in line for node in self._generated.values() for line in node.gres_lines)
        if has_mig and "shard" in self.gres_types.entries and self._options.release is None:
            yield f"shards and MIG instances in one cluster need Slurm {releases.SHARDS_ON_MULTIPLE_FILES} or later"
        changes_sockets = self._options.numa_as_socket and not site.has("slurmdparameters", "numa_node_as_socket")
        if changes_sockets and any(host not in self._topologies for host in site.nodes):
            yield "numa_node_as_socket also holds for the other hosts, whose Sockets= must then count NUMA nodes"
        if not site.exists:
            yield "no slurm.conf was read. If yours already has one of the needed settings, add to its value"
