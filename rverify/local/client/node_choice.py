"""Choose the topology for a `run` or an `init` that has no --topology."""

from __future__ import annotations

from collections.abc import Sequence

from rverify.local.ledger.ledger import Ledger
from rverify.local.store.policy_file import with_implied_standing
from rverify.local.store.stored_node import StoredNode, hwloc_xml_digest
from rverify.topology.drivers.confinement import own_confinement
from rverify.topology.drivers.report import DriverReport


def choose_node(ledger: Ledger) -> StoredNode:
    """Return the stored node, or discover the machine if there is none or the machine has changed."""
    stored = None if has_leftover_node(ledger) else ledger.stored_node()
    if stored and not stored.discovered:
        return stored
    if stored and stored.is_current and own_confinement():  # from here, the machine looks smaller than it is
        return stored
    layout = ledger.directory.layout
    if layout.is_shared and not layout.is_mine:
        return _choose_for_a_member(ledger, stored)
    reports = ledger.health.refresh()
    if stored is None:
        return _discover(reports)
    if stored.is_current and not ledger.health.contradicts(stored.topology):
        return stored
    # Jobs hold GPUs by id, so an outdated node stays while any is alive, unless HWLOC_XMLFILE has come or gone.
    is_from_same_source = (stored.xml_digest is None) == (hwloc_xml_digest() is None)
    if is_from_same_source and ledger.directory.pipes.is_any_held():
        return stored
    return _discover(reports)


def has_leftover_node(ledger: Ledger) -> bool:
    """Return whether a run's --topology has left its node in the default directory, which is for this machine."""
    node, rules = ledger.directory.json_files.read_setup()
    if node is None or node.discovered or not ledger.is_default:
        return False
    return rules is None or with_implied_standing(rules, ledger.directory.layout).standing is None


def _choose_for_a_member(ledger: Ledger, stored: StoredNode | None) -> StoredNode:
    """Return the admin's node, or discover one if the drivers contradict it. A member keeps that only in memory."""
    if stored is None:
        raise ledger.directory.json_files.lost_error("node.json")
    reports = ledger.health.refresh()
    if ledger.health.contradicts(stored.topology):
        ledger.member_node = _discover(reports)
    return ledger.member_node or stored


def _discover(reports: Sequence[DriverReport]) -> StoredNode:
    from rverify.topology.live import live_topology_from  # slow to import, and most runs use the stored node

    return StoredNode.just_discovered(live_topology_from(reports, whole_node=True))
