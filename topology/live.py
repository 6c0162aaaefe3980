"""The machine that this process runs on: hwloc's view, joined with what the GPU drivers say.

As in hwloc's own tools, `HWLOC_XMLFILE` stands in for hwloc's view.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from rverify.topology import driver_stamps
from rverify.topology.doubts import failure_doubt
from rverify.topology.drivers.answer import Answer
from rverify.topology.drivers.asking import ask_drivers
from rverify.topology.drivers.lineup import has_a_card_in_common
from rverify.topology.model import Topology
from rverify.topology.reader import ParsedTopology, parse_with_tree, read_tree, read_xml
from rverify.topology.xml_tree import write_xml

XML_VARIABLE = "HWLOC_XMLFILE"


def live_xml() -> str:
    answers = ask_drivers()
    return with_drivers(_hwloc_view(answers), live_source(), answers, is_a_file=_is_a_file())


def live_source() -> str:
    return os.environ.get(XML_VARIABLE) or "this machine"


def live_topology(*, whole_node: bool = False) -> Topology:
    """This machine. Cores that a cgroup denies count only with `whole_node`."""
    return joined_topology(ask_drivers(), whole_node=whole_node)


def joined_topology(answers: Sequence[Answer], *, whole_node: bool = False) -> Topology:
    parsed = parse_with_tree(_hwloc_view(answers), live_source(), include_disallowed=whole_node)
    if _join(parsed, answers, _is_a_file()):
        parsed = read_tree(parsed.root, live_source(), include_disallowed=whole_node)
    return parsed.topology


def with_drivers(xml: str, source: str, answers: Sequence[Answer] | None = None, *, is_a_file: bool = True) -> str:
    """XML that stands in for hwloc's view, with the drivers' facts. Another machine's is returned as it is."""
    answers = ask_drivers() if answers is None else answers
    if not answers:
        return xml
    parsed = parse_with_tree(xml, source)
    return write_xml(parsed.root) if _join(parsed, answers, is_a_file) else xml


def as_it_is_now(stored: Topology) -> Topology:
    """A whole node's file, with the present health and link state if it is this very machine's."""
    from rverify.topology.drivers import readings

    answers = ask_drivers() if readings.can_be_recognized(stored) else ()
    failed = (answer for answer in answers if answer.failure and answer.vendor in stored.vendors)
    doubts = (*stored.doubts, *(failure_doubt(f"the {each.vendor} driver {each.failure}") for each in failed))
    if readings.is_this_machine(stored, answers):
        stored = readings.with_live_ports(readings.with_health(stored, readings.for_whole_node(stored, answers)))
    return replace(stored, doubts=doubts)


def _is_a_file() -> bool:
    return bool(os.environ.get(XML_VARIABLE))


def _hwloc_view(answers: Sequence[Answer]) -> str:
    if _is_a_file():
        return read_xml(os.environ[XML_VARIABLE])
    from rverify.topology import libhwloc

    return libhwloc.discover(gpu_backends=not any(answer.failure for answer in answers))


def _join(parsed: ParsedTopology, answers: Sequence[Answer], is_a_file: bool) -> bool:
    """Whether the tree has changed. A view that rverify restricted is an allocation, which gains no GPU."""
    gpus = parsed.topology.gpus
    if is_a_file and not any(has_a_card_in_common(answer, gpus) for answer in answers):
        answers = [answer for answer in answers if answer.failure and answer.vendor in parsed.topology.vendors]
    if not answers or parsed.topology.stamped:
        return False
    from rverify.topology.drivers.join import join

    driver_stamps.forget_failures(parsed.machine)
    join(parsed, answers)
    return True
