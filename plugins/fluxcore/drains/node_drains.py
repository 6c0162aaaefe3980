"""Drain and undrain whole nodes for the sake of their GPUs, and leave every other drain as it is.

Our drains are recognized by their reasons. Flux shows only a rank's first reason, so who else has drained or undrained
a rank is read from the resource eventlog.
"""

from __future__ import annotations

import json
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.rpc import drain_reasons, in_flight_together
from rverify.rspec.idset import IdSet

# Flux keeps these texts over a restart, so they must not change. A description of the GPUs follows each prefix.
TAKEOVER_PREFIX = "sched-rverify is not loaded, and another scheduler would give out "
SITE_PREFIX = "rverify: the scheduler would give out "  # where sched-rverify has never been loaded
_UNDRAIN_REASON = "rverify: no GPU here needs protecting any longer"


class DrainHistory(NamedTuple):
    """The drains and undrains that others have made, as far as they bear on ours."""

    undrained_at: dict[int, float]  # when someone else last lifted our drain of a rank
    other_reasons: dict[int, str]  # the ranks that someone else has drained, perhaps on top of our drain


def is_ours(reason: str) -> bool:
    """Return whether a drain with this reason is one of ours."""
    return reason.startswith((TAKEOVER_PREFIX, SITE_PREFIX))


def current_drains(handle: Any) -> dict[int, str]:
    """Return the reason of each drained rank."""
    try:
        return drain_reasons(handle)
    except FileNotFoundError:  # Flux is still discovering R
        return {}


def drain(handle: Any, reasons: Mapping[int, str], mode: str) -> None:
    """Drain these ranks, with one request for each distinct reason. Only the mode "overwrite" replaces a reason."""
    ranks_by_reason: dict[str, list[int]] = {}
    for rank, reason in reasons.items():
        ranks_by_reason.setdefault(reason, []).append(rank)
    requests = (
        handle.rpc("resource.drain", {"targets": str(IdSet(ranks)), "reason": reason, "mode": mode})
        for reason, ranks in ranks_by_reason.items()
    )
    for future in in_flight_together(requests):
        future.get()


def lift_drains(handle: Any) -> IdSet:
    """Undrain the ranks that only we have drained, and return them."""
    ranks = prepare_undrain(handle, keep=())
    if ranks:
        send_undrain(handle, ranks).get()
    return ranks


def prepare_undrain(handle: Any, keep: Container[int]) -> IdSet:
    """Give up our drains, except of the ranks in `keep`, and return the ranks that are then to be undrained.

    A rank that someone else has drained too stays drained, and gets their reason in place of ours.
    """
    drains = current_drains(handle)
    ours = IdSet(rank for rank in drains if is_ours(drains[rank]) and rank not in keep)
    if not ours:
        return ours
    other_reasons = {rank: reason for rank, reason in drain_history(handle).other_reasons.items() if rank in ours}
    drain(handle, other_reasons, mode="overwrite")
    return ours - IdSet(other_reasons)


def send_undrain(handle: Any, ranks: IdSet) -> Any:
    """Request the undrain of these ranks, with the reason that marks it as ours, and return the future."""
    return handle.rpc("resource.undrain", {"targets": str(ranks), "reason": _UNDRAIN_REASON, "mode": "update"})


def drain_history(handle: Any) -> DrainHistory:
    """Replay the drains and undrains in the resource eventlog."""
    history = DrainHistory(undrained_at={}, other_reasons={})
    drained_by_us: set[int] = set()
    try:
        eventlog = kvs.get_bytes(handle, "resource.eventlog")
    except FileNotFoundError:  # Flux has stored no event yet
        return history
    for line in eventlog.splitlines():
        event = json.loads(line)
        if event["name"] not in ("drain", "undrain"):
            continue
        context = event["context"]
        ranks = set(IdSet.parse(context["idset"]))
        reason = context.get("reason") or ""
        if event["name"] == "undrain":
            if reason != _UNDRAIN_REASON:
                history.undrained_at.update(dict.fromkeys(ranks & drained_by_us, event["timestamp"]))
            drained_by_us -= ranks
        elif is_ours(reason):
            drained_by_us |= ranks
        else:
            history.other_reasons.update(dict.fromkeys(ranks, reason))
            if context.get("overwrite"):  # their drain replaces ours, so an undrain no longer overrules us
                drained_by_us -= ranks
        # We overwrite another's reason only when `rverify undrain` ends their drain of a node that needs ours.
        if event["name"] == "undrain" or (is_ours(reason) and context.get("overwrite")):
            for rank in ranks:
                history.other_reasons.pop(rank, None)
    return history
