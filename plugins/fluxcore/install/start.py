"""The command line and environment of a `flux start` that loads the plugins."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.plugins.fluxcore.install.loading import flux_command, plugin_environment, without_plugins
from rverify.plugins.fluxcore.notes import GIVEN_VARIABLE
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology
from rverify.topology.restrict import loadable_xml


class Launch(NamedTuple):
    """`xml` stands for the node. `nodes` simulates a cluster on one broker; `brokers` starts that many real ones."""

    xml: str | None = None
    source: str = "the topology"
    nodes: int | None = None
    brokers: int | None = None
    policy: Mapping[str, Any] | None = None
    verify: str | None = None
    scheduler: bool = True
    plugins: bool = True


def start_command(launch: Launch, folder: Path, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Files that the instance needs go in `folder`. The initial program is to be appended."""
    env = {**env, **plugin_environment(env, scheduler=launch.scheduler)} if launch.plugins else without_plugins(env)
    table = {key: value for key, value in (("policy", launch.policy), ("verify", launch.verify)) if value is not None}
    config: dict[str, Any] = {"rverify": table, "ingest": {"validator": {"plugins": ["jobspec", "feasibility"]}}}
    if launch.xml is not None:
        path, topology = folder / "node.xml", parse_topology(launch.xml, launch.source)
        if not topology.cores:
            raise InputError("has no cores, so Flux cannot run on it", launch.source)
        path.write_text(loadable_xml(launch.xml, launch.source), encoding="utf-8")
        env["FLUX_HWLOC_XMLFILE"] = env[GIVEN_VARIABLE] = str(path)
        if launch.nodes or not exists_here(topology):
            env["FLUX_HWLOC_XMLFILE_NOT_THISSYSTEM"] = "1"
        if launch.nodes:
            config["fake-resources"] = {"nnodes": launch.nodes, "hwloc-xml-path": str(path), "host-prefix": "node"}
    (folder / "config.json").write_text(json.dumps(config))
    command = [flux_command(), "start", f"--conf={folder / 'config.json'}"]
    if launch.brokers:
        env["FLUX_IPADDR_INTERFACE"] = "lo"  # nested instances take the made-up names for real nodes, and use TCP
        command += [f"--test-size={launch.brokers}", f"--test-hosts=node[0-{launch.brokers - 1}]"]
    return command, env


def exists_here(topology: Topology) -> bool:
    """Whether this machine has the topology's CPUs, so that tasks can be bound to them."""
    return topology.pus_of(topology.core_ids) <= IdSet(range(os.cpu_count() or 1))
