"""Why a request can never fit in a pool, and why it does not fit now."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rverify.base.text import named_ids, plural, quoted, shortened, suggestion
from rverify.placement.allocate.fit import bit_count
from rverify.placement.allocate.obstacles import obstacle, progress
from rverify.placement.allocate.pool import Pool, room_for
from rverify.placement.model.request import ANY, Reason, Request
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet


def why_never(pool: Pool, request: Request, within: int = ANY) -> Reason | None:
    """Why the request would not fit even on empty nodes."""
    declared, name = pool.policy.job_types, request.need.type
    if declared and name and name not in declared:
        known = f"{plural(len(declared), 'job type')}{suggestion(name, declared)}"
        return Reason("job-type", f"the job type {quoted(name)} is not among the policy's {known}")
    nodes = pool.allowed(request) & within
    capacity = pool.capacity_when_empty(request, nodes)
    if capacity >= request.least:
        return None
    if not nodes:
        return _wants(request, "constraint", f"0 of {plural(len(pool.nodes), 'node')} meet its constraints")
    if capacity:
        return _wants(request, "too-few-nodes", f"there is room for {capacity:,} even when all nodes are empty")
    found = ((obstacle(kind.empty, request.need), kind.members & nodes) for kind in pool.index.kinds)
    reason, members = max(((r, m) for r, m in found if r and m), key=lambda pair: progress(pair[0]))
    return _wants(request, reason.code, f"even when empty, {_first_host(pool, members)} {reason.message}")


def why_not_now(pool: Pool, request: Request, within: int = ANY) -> Reason | None:
    """Why the request does not fit at the moment, from the first node that could take it."""
    nodes = pool.allowed(request) & within
    capacity = pool.capacity(request, nodes & pool.open)
    if capacity >= request.least:
        return None
    never = why_never(pool, request, within)
    if never:
        return never
    able = sum(kind.members for kind in pool.index.kinds if room_for(kind.empty, request) or kind.assumed) & nodes
    if pool.capacity_when_empty(request, able & pool.open) < request.least:
        closed = f"{bit_count(able & ~pool.open):,} of {plural(bit_count(able), 'node')} that could run it"
        return _wants(request, "drained", f"down or drained: {closed} ({_hosts(pool, able & ~pool.open)})")
    full = able & pool.open & ~pool.index.ranking(request.need).fitting
    rank = _lowest(
        full or next(s.members & able for s in pool.index.occupied if s.members & able and s is not s.kind.empty)
    )
    state = pool.state(rank)
    reason = obstacle(state, request.need.times(room_for(state, request) + 1)) or Reason("node-busy", "is in use")
    text = f"{pool.nodes[rank].host} {reason.message}"
    if request.least > 1:
        text = f"{capacity:,} can start now; {text}"
    others = bit_count(full) - 1
    return _wants(
        request, reason.code, text + (f" ({plural(others, 'other node')}: no room either)" if others > 0 else "")
    )


def node_classes(pool: Pool, request: Request, within: int = ANY) -> list[dict[str, Any]]:
    """All nodes, in classes by what rules them out, each with one example in numbers."""
    nodes, everyone = pool.allowed(request) & within, pool.everyone
    classes: dict[object, tuple[int, Reason]] = {
        "constraint": (everyone & ~pool.allowed(request), Reason("constraint", "does not meet its constraints")),
        "within": (pool.allowed(request) & ~within, Reason("elsewhere", "is outside its pin or required affinity")),
        "closed": (nodes & ~pool.open, Reason("drained", "is down or drained")),
    }
    for state in sorted(pool.index.occupied, key=lambda state: -_lowest(state.members)):
        members = state.members & nodes & pool.open
        if members:
            never = obstacle(state.kind.empty, request.need)
            reason = never or obstacle(state, request.need) or Reason("fits", "has room")
            key = (id(state.kind) if never else None, reason.code)
            classes[key] = (classes.get(key, (0,))[0] | members, reason)
    return [
        {
            "hosts": _hosts(pool, mask),
            "count": bit_count(mask),
            "code": code,
            "message": f"{_first_host(pool, mask)} {text}",
        }
        for mask, (code, text) in sorted(classes.values(), key=lambda entry: _lowest(entry[0]))
        if mask
    ]


def unmatched_rules(pool: Pool) -> Iterator[str]:
    """Each part of the policy that applies to nothing in the pool, which is most often a typing mistake."""
    kinds, policy = pool.index.kinds, pool.policy
    if any(kind.assumed for kind in kinds):
        return
    gpus = [gpu for kind in kinds for gpu in kind.topology.gpus]
    ids = IdSet(gpu.id for gpu in gpus)
    for at, rule in enumerate(policy.nodes):
        ruled = [kind for kind in kinds if rule.applies_to(_first_host(pool, kind.members))]
        if not ruled:
            yield f"nodes[{at}]: hosts {rule.hosts} matches no host; the nodes are {_hosts(pool, pool.everyone)}"
        present = [gpu for kind in ruled for gpu in kind.topology.gpus]
        for gpu_at, match in enumerate(each.match for each in rule.gpus if ruled):
            absent = (match.ids or IdSet()) - IdSet(gpu.id for gpu in present)
            if any(part is not None for part in vars(match).values()) and not any(map(match.matches, present)):
                wanted = ", ".join(f"{key} {value}" for key, value in vars(match).items() if value is not None)
                models = ", ".join(sorted({gpu.model or gpu.vendor for gpu in present})) or "none"
                yield f"nodes[{at}].gpus[{gpu_at}]: {wanted} matches no GPU; the models are {models}"
            elif absent:
                yield f"nodes[{at}].gpus[{gpu_at}]: ids {absent} matches no GPU"
    for name, job_type in policy.job_types.items():
        absent = (IdSet(job_type.gpu_preference) | (job_type.gpus or IdSet())) - ids
        if absent:
            yield f"job_types.{name}: {named_ids('id', absent)} matches no GPU"
    for name, resource in policy.gpu_resources.items():
        if not any(map(resource.match.matches, gpus)):
            yield f"gpu_resources.{name}: matches no GPU"


def _wants(request: Request, code: str, text: str) -> Reason:
    return Reason(code, f"wants {request.describe()}; {text}.")


def _lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def _first_host(pool: Pool, mask: int) -> str:
    return pool.nodes[_lowest(mask)].host


def _hosts(pool: Pool, mask: int) -> str:
    return shortened(str(Hostlist(pool.nodes[rank].host for rank in IdSet.from_mask(mask))), 200)
