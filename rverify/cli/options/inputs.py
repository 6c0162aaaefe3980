"""The files that a command is given, or the live machine in their place."""

from __future__ import annotations

import os
from collections.abc import Mapping

from rverify.base.errors import InputError
from rverify.cli.render.terminal import warn
from rverify.topology.model import Topology
from rverify.topology.reader import TopologyDirectory, load_topology


def one_stdin(*paths: str | None) -> None:
    if paths.count("-") > 1:
        raise InputError("only one file can be read from standard input")


def topology_or_live(path: str | None) -> Topology:
    if path is not None:
        return load_topology(path)
    from rverify.topology.live import live_topology

    topology = live_topology()
    warn(doubt for doubt in topology.doubts if doubt.code == "driver-failed")
    return topology


def xml_or_live(path: str | None) -> tuple[str, str]:
    """The XML, and what to call it in a message."""
    from rverify.base.files import source_name
    from rverify.topology.live import live_source, live_xml
    from rverify.topology.reader import read_xml

    return (live_xml(), live_source()) if path is None else (read_xml(path), source_name(path))


def topologies_or_live(path: str | None) -> Topology | Mapping[str, Topology]:
    return TopologyDirectory(path) if path and os.path.isdir(path) else topology_or_live(path)
