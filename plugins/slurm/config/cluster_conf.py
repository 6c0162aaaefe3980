"""The files for a whole cluster, with one set of lines for each group of like hosts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import natural_key, quoted, shortened
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.config import releases
from rverify.plugins.slurm.config.gres_conf import (
    CGROUP_CONF,
    Files,
    GresConf,
    NodeText,
    gres_types,
    node_text,
    settings,
)
from rverify.plugins.slurm.config.offer import NodeOffer
from rverify.rspec.hostlist import Hostlist
from rverify.topology.model import Topology

NODES_FILE = "rverify-nodes.conf"
_HEAD = "# Written by `rverify slurm gres-conf`.\n"
_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
# Slurm marks a node INVAL that has less than its RealMemory, and what a kernel leaves free varies a little.
_MEMORY_PERCENT = 98
_LIKE_MEMORY = 1.03


class ClusterConf(NamedTuple):
    gres_types: str
    node_lines: list[str]
    gres_lines: list[str]
    settings: list[str]  # what slurm.conf itself needs
    warnings: list[str]

    def files(self) -> dict[str, str]:
        """By name, for the folder of slurm.conf."""
        gres = GresConf(self.gres_lines, [*self.settings, f"Include {NODES_FILE}"], list(CGROUP_CONF), [])
        nodes = "".join(f"{line}\n" for line in (self.gres_types, *self.node_lines))
        return {"gres.conf": _HEAD + gres.text(), NODES_FILE: _HEAD + nodes}

    def as_one(self) -> GresConf:
        slurm = [self.gres_types, *self.settings, *self.node_lines]
        return GresConf(self.gres_lines, slurm, list(CGROUP_CONF), self.warnings)


def cluster_conf(
    nodes: Mapping[str, Topology],
    policy: Policy,
    *,
    numa_as_socket: bool = False,
    files_of: Callable[[Topology], Files] | None = None,
) -> ClusterConf:
    """`files_of` gives device files that go before those that a topology records."""
    hosts_of: dict[NodeText, list[str]] = {}
    known: dict[object, NodeText] = {}
    for host in sorted(nodes, key=natural_key):
        if not _HOST.fullmatch(host) or host.upper() in ("ALL", "DEFAULT"):
            raise InputError(f"{quoted(host)} cannot be the name of a Slurm node; name each dump HOST.xml")
        node = nodes[host]
        key = (id(node.cores), node.gpus, node.has_io, *(rule.applies_to(host) for rule in policy.nodes))
        if key not in known:
            known[key] = node_text(NodeOffer(node, policy, host), numa_as_socket, files_of and files_of(node))
        hosts_of.setdefault(known[key], []).append(host)

    def grouped(part: Callable[[NodeText], tuple[str, ...]]) -> dict[tuple[str, ...], list[str]]:
        groups: dict[tuple[str, ...], list[str]] = {}
        for text, hosts in hosts_of.items():
            groups.setdefault(part(text), []).extend(hosts)
        return groups

    node_lines = [
        " ".join([f"NodeName={_named(alike)}", *words, *[f"RealMemory={megabytes}"] * bool(megabytes)])
        for words, hosts in grouped(lambda text: text.node_words).items()
        for megabytes, alike in _by_memory(hosts, nodes)
    ]
    gres_groups = grouped(lambda text: text.gres_lines).items()
    gres_lines = [f"NodeName={_named(hosts)} {line}" for lines, hosts in gres_groups for line in lines]
    has_shards = any(text.has_shards for text in hosts_of)
    needed = settings(policy.mode, has_shards, numa_as_socket)
    return ClusterConf(gres_types(has_shards), node_lines, gres_lines, needed, list(_warnings(hosts_of, len(nodes))))


def _named(hosts: list[str]) -> str:
    return str(Hostlist(sorted(hosts, key=natural_key)))


def _by_memory(hosts: list[str], nodes: Mapping[str, Topology]) -> Iterator[tuple[int, list[str]]]:
    groups: dict[int, list[str]] = {}
    least = -1
    for memory, host in sorted((nodes[host].memory or 0, host) for host in hosts):
        least = memory if memory > least * _LIKE_MEMORY else least
        groups.setdefault(least, []).append(host)
    return (((memory >> 20) * _MEMORY_PERCENT // 100, alike) for memory, alike in groups.items())


def _warnings(hosts_of: Mapping[NodeText, list[str]], count: int) -> Iterator[str]:
    said: dict[str, list[str]] = {}
    for text, hosts in hosts_of.items():
        for warning in text.warnings:
            said.setdefault(warning, []).extend(hosts)
    yield from (text if len(hosts) == count else f"{shortened(_named(hosts))}: {text}" for text, hosts in said.items())
    with_mig = [text for text in hosts_of if any("MultipleFiles=" in line for line in text.gres_lines)]
    if with_mig and any(text.has_shards for text in hosts_of) and not any(text.has_shards for text in with_mig):
        yield f"shards and MIG instances in one cluster need Slurm {releases.SHARDS_ON_MULTIPLE_FILES} or later"
