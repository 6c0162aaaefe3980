"""Verify one broker's rank, and drain it if it lacks what R gives it."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from rverify.plugins.fluxcore import stored
from rverify.plugins.fluxcore.broker.origins import Origin
from rverify.plugins.fluxcore.broker.settings import Settings
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import RankGroup, ResourceSet
from rverify.topology.drivers.states import FAULT_CODES
from rverify.topology.model import Topology
from rverify.verify.check import check
from rverify.verify.findings import ERROR, Finding
from rverify.verify.health import gone_since


def verify_rank(context: Any, settings: Settings, r: ResourceSet, view: Topology, parent: Origin | None) -> None:
    """Call it before this start's topology is published. An unsound GPU is taken out alone, and drains no rank."""
    rank = IdSet([context.rank])
    r, parents_own = r.only(rank), tuple[Finding, ...]()
    if not r:
        return
    if parent:
        r = replace(r, groups=(RankGroup(rank, *parent.held),))
        findings = check(r, parent.outer, seen=view).findings
        # What the parent's own topology lacks, the parent has chosen to schedule all the same.
        parents_own = () if settings.is_verify_asked_for else check(r, parent.outer).findings
    else:
        lacks_gpus = bool(r.holding(context.rank).gpus - view.gpu_ids)
        findings = check(r, view, recorded=_record(context, view) if lacks_gpus else None).findings
    errors = [found for found in findings if found.severity == ERROR and _kind(found) not in settings.unverified]
    errors = [error for error in errors if error.code not in FAULT_CODES.values()]
    if not errors:
        return
    reason = "rverify: " + " ".join(f"{error.code}: {' '.join(error.message.split())}" for error in errors)
    print(reason, file=sys.stderr)
    if settings.verify == "drain" and any(error not in parents_own for error in errors):
        context.rpc("resource.drain", {"targets": str(rank), "reason": reason, "mode": "update"}, nodeid=0).get()


def _record(context: Any, view: Topology) -> Topology | None:
    """The node as it was at an earlier start, before a card went. It is kept, since this start publishes over it."""
    key = stored.record_key(context.rank)
    earlier = stored.published_topology(context.handle, context.rank)
    if earlier and gone_since(earlier, view):
        stored.put(context.handle, {key: earlier.to_dict()})
        return earlier
    kept = stored.get(context.handle, key)
    return Topology.from_dict(kept) if kept else None


def _kind(finding: Finding) -> str:
    return "core" if finding.code.startswith("core-") else "gpu"
