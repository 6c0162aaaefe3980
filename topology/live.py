"""Discover the machine that this process runs on: hwloc's view, joined with what the GPU drivers report.

As in hwloc's own tools, a file named by `HWLOC_XMLFILE` stands in for hwloc's view.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from rverify.topology import driver_info
from rverify.topology.drivers.enumeration import has_a_card_in_common
from rverify.topology.drivers.query import query_drivers
from rverify.topology.drivers.report import DriverReport
from rverify.topology.model import Topology
from rverify.topology.reader import ParsedTopology, parse_with_tree, read_tree, read_xml
from rverify.topology.reliability import driver_failure_warning
from rverify.topology.variables import XML_VARIABLE
from rverify.topology.xml_tree import write_xml


def live_xml() -> str:
    """Return this machine as hwloc XML, with the drivers' facts in it."""
    reports = query_drivers()
    return add_driver_info(_hwloc_view(reports), live_source(), reports, is_a_file=_uses_xml_file())


def live_source() -> str:
    """Return what to call the live topology in a message."""
    return os.environ.get(XML_VARIABLE) or "this machine"


def live_topology(*, whole_node: bool = False) -> Topology:
    """Return the topology of this machine. Cores that a cgroup denies count only with `whole_node`."""
    return live_topology_from(query_drivers(), whole_node=whole_node)


def live_topology_from(reports: Sequence[DriverReport], *, whole_node: bool = False) -> Topology:
    """Return what `live_topology` does, for a caller that has queried the drivers already."""
    parsed = parse_with_tree(_hwloc_view(reports), live_source(), include_disallowed=whole_node)
    if _join_reports(parsed, reports, _uses_xml_file()):
        parsed = read_tree(parsed.root, live_source(), include_disallowed=whole_node)
    return parsed.topology


def add_driver_info(
    xml: str, source: str, reports: Sequence[DriverReport] | None = None, *, is_a_file: bool = True
) -> str:
    """Return the XML with the drivers' facts in it. The drivers are queried unless their reports are given.

    is_a_file: the XML was not discovered just now, so it may be another machine's. Another machine's gains only
        a record of the drivers that failed.
    """
    if reports is None:
        reports = query_drivers()
    if not reports:
        return xml
    parsed = parse_with_tree(xml, source)
    is_changed = _join_reports(parsed, reports, is_a_file)
    return write_xml(parsed.root) if is_changed else xml


def with_live_state(stored: Topology, reports: Sequence[DriverReport]) -> Topology:
    """Return a whole node's stored topology, with present GPU health and link state if it describes this machine.

    A driver that has failed adds a warning in either case. The stored health, which may be long out of date, does
    not stand in for its answer.
    """
    from rverify.topology.drivers import readings

    failed = _failed_reports(reports, stored)
    failures = [driver_failure_warning(f"the {report.vendor} driver {report.failure}") for report in failed]
    topology = stored
    if readings.is_this_machine(stored, reports):
        topology = readings.with_health(stored, readings.complete_reports(stored, reports))
        topology = readings.with_live_ports(topology)
    elif failed:
        topology = readings.without_health(stored)
    return replace(topology, doubts=(*stored.doubts, *failures))


def _uses_xml_file() -> bool:
    return bool(os.environ.get(XML_VARIABLE))


def _hwloc_view(reports: Sequence[DriverReport]) -> str:
    """Return hwloc's own XML of this machine, without the drivers' facts."""
    if _uses_xml_file():
        return read_xml(os.environ[XML_VARIABLE])
    from rverify.topology import libhwloc

    # hwloc's GPU backends would hang or crash in a driver that has just failed.
    return libhwloc.discover(gpu_backends=not any(report.failure for report in reports))


def _failed_reports(reports: Sequence[DriverReport], topology: Topology) -> list[DriverReport]:
    """Return the reports of the drivers that failed, for the vendors whose GPUs this topology has."""
    return [report for report in reports if report.failure and report.vendor in topology.vendors]


def _join_reports(parsed: ParsedTopology, reports: Sequence[DriverReport], is_a_file: bool) -> bool:
    """Write the reports into the tree if they describe the same machine. Return whether the tree was edited."""
    topology = parsed.topology
    if topology.stamped:  # a view that rverify restricted is an allocation, which must gain no GPU
        return False
    if is_a_file and not any(has_a_card_in_common(report, topology.gpus) for report in reports):
        # Either the file is another machine's, or a driver has failed and so names no card. Keep only the failures.
        reports = _failed_reports(reports, topology)
    if not reports:
        return False
    from rverify.topology.drivers.join import join

    driver_info.clear_failures(parsed.machine)
    join(parsed, reports)
    return True
