"""The machine that this process runs on. As in hwloc's own tools, `HWLOC_XMLFILE` stands in for it."""

from __future__ import annotations

import os

from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology, read_xml


def live_xml() -> str:
    if os.environ.get("HWLOC_XMLFILE"):
        return read_xml(os.environ["HWLOC_XMLFILE"])
    from rverify.topology import libhwloc

    return libhwloc.discover()


def live_source() -> str:
    return os.environ.get("HWLOC_XMLFILE") or "this machine"


def live_topology(*, whole_node: bool = False) -> Topology:
    """This machine. Cores that a cgroup denies count only with `whole_node`."""
    return parse_topology(live_xml(), live_source(), include_disallowed=whole_node)
