"""Say whether `enforce.devices` can be kept on this machine, for `init` and `doctor`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from rverify.base.errors import RverifyError
from rverify.base.text import named_ids
from rverify.local.client.confinement import stored_policy
from rverify.local.confine.namespaces import why_sysctls_forbid
from rverify.local.confine.plan import why_files_are_unknown, why_no_namespaces
from rverify.local.ledger.ledger import Ledger
from rverify.local.store.directory import StateDirectory
from rverify.placement.allocate.node.node_types import NodeType
from rverify.rspec.idset import IdSet
from rverify.topology.model import OK
from rverify.verify.diagnosis import CheckResult
from rverify.verify.findings import ERROR, Fault


def check_confinement(state_dir: Path) -> CheckResult | None:
    """Return `doctor`'s line on confinement, or None if the state directory's policy does not ask for it."""
    try:
        ledger = Ledger(StateDirectory(state_dir))
        if not stored_policy(ledger.directory).enforce.devices:
            return None
    except (RverifyError, OSError):
        return None
    faults = confinement_faults(ledger)
    return CheckResult("Confinement", "does not work" if faults else "works", faults)


def confinement_faults(ledger: Ledger) -> Sequence[Fault]:
    """Return what would keep jobs of this ledger from being confined, and so from starting."""
    cause = why_no_namespaces()
    if cause is None and ledger.directory.layout.is_shared and os.geteuid() == 0:
        cause = why_sysctls_forbid()  # root needs no user namespace, but the members do
    if cause:
        return [_fault("no job", IdSet(), cause)]
    node = ledger.stored_node()
    if node is None:
        return []
    health = ledger.health
    health.refresh(node.topology)
    topology = health.live_topology(node.topology)
    offered = NodeType.of(node.node, stored_policy(ledger.directory)).gpus
    enabled = {each.gpu.id for each in offered if each.enabled}
    gpus = [gpu for gpu in topology.gpus if gpu.id in enabled and gpu.state == OK]
    causes = why_files_are_unknown(gpus, is_this_machine=health.recognizes(topology))
    if not causes:
        return []
    ids = IdSet(causes)
    return [_fault(f"no job on {named_ids('GPU', ids)}", ids, causes[ids.first])]


def _fault(jobs: str, ids: IdSet, cause: str) -> Fault:
    return Fault("confinement-failed", ERROR, ids, f"under enforce.devices {jobs} can start, because {cause}.")
