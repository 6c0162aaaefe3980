"""What keeps a need off one node, in words and numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rverify.base.text import named_ids, plural
from rverify.base.units import format_size
from rverify.placement.allocate.fit import best_fit, bit_count, has_memory, within_type_limit
from rverify.placement.allocate.nodes import State
from rverify.placement.model.request import ANY, Need, Reason
from rverify.rspec.idset import IdSet

_LISTED = 8

# How far a need got before it was refused. The node on which it got furthest explains most.
_PROGRESS = ("job-type", "resource-name", "too-few-gpus", "too-few-cores")


def progress(reason: Reason) -> int:
    return _PROGRESS.index(reason.code) if reason.code in _PROGRESS else len(_PROGRESS)


def obstacle(state: State, need: Need) -> Reason | None:
    """Why the need does not fit, as the rest of a sentence that starts with the host's name."""
    if best_fit(state, need):
        return None
    if state.drained and best_fit(state.with_drained(0), need):
        drained = IdSet(state.kind.slots[index].gpu.id for index in IdSet.from_mask(state.drained))
        return Reason("drained", f"has {named_ids('GPU', drained)} drained, and no room on the rest")
    return _on_node(state, need) or (_on_gpus(state, need) if need.gpus else None) or _on_cores(state, need)


def _on_node(state: State, need: Need) -> Reason | None:
    kind = state.kind
    if kind.job_types is not None and need.type not in kind.job_types:
        allowed = ", ".join(sorted(kind.job_types)) or "none"
        return Reason("job-type", f"takes only {plural(len(kind.job_types), 'job type')}: {allowed}")
    limit, running = kind.policy.job_type(need.type).max_per_node, state.used("jobs", need.type or "")
    if limit and running >= limit:
        return Reason("job-type", f"runs {running}/{limit} {need.type} jobs")
    if state.exclusive:
        return Reason("node-busy", "is held whole by 1 job")
    if need.exclusive and not state.is_idle:
        cores = bit_count(kind.cores & ~state.free)
        return Reason("node-busy", f"has {plural(cores, 'core')} and {plural(sum(state.sessions), 'session')} in use")
    for name, amount in need.resources:
        total = kind.resources.get(name, 0)
        free = max(total - state.used("resource", name), 0)
        if amount > free:
            return Reason("resources", f"has {format_size(free)} of {format_size(total)} {name} free")
    return None


def _on_gpus(state: State, need: Need) -> Reason | None:
    kind, slots = state.kind, state.kind.slots
    offered = [slot for slot in slots if kind.offers(slot, need)]
    if len(offered) < need.gpus:
        names = sorted({name for slot in slots for name in slot.names})
        if need.resource and need.resource not in names:
            return Reason("resource-name", f"has 0 of {need.resource}; its GPUs are {', '.join(names) or 'none'}")
        within = "" if need.gpu_mask == ANY else f" among {named_ids('GPU', IdSet.from_mask(need.gpu_mask))}"
        return Reason("too-few-gpus", f"offers {plural(len(offered), need.resource or 'GPU')}{within}")
    permitted = kind.permitted(need)
    if len(permitted) < need.gpus:
        jobs = f"type {need.type}" if need.type else "jobs without a type"
        return Reason("job-type", f"permits {plural(len(permitted), 'GPU')} for {jobs}")

    def listing(indexes: Sequence[int], text: Callable[[int], str]) -> str:
        parts = [f"GPU {slots[i].gpu.id} {'has ' * (i == indexes[0])}{text(i)}" for i in indexes[:_LISTED]]
        return ", ".join(parts) + (f" and {len(indexes) - _LISTED} more" if len(indexes) > _LISTED else "")

    def sessions(index: int) -> str:
        return "1 job on all of it" if state.whole >> index & 1 else f"{state.sessions[index]}/{slots[index].limit}"

    def memory(index: int) -> str:
        total = slots[index].memory
        if total is None:
            return "an unknown amount (set `memory` in the policy)"
        return f"{format_size(max(total - state.memory[index], 0))} of {format_size(total)} free"

    live = [index for index in permitted if not state.drained >> index & 1]
    if len(live) < need.gpus:
        return Reason("drained", f"has {len(permitted) - len(live)} of {plural(len(permitted), 'GPU')} drained")
    left = [i for i in live if not state.whole >> i & 1 and (need.sessions or not state.sessions[i])]
    if len(left) < need.gpus:
        return Reason("gpus-busy", f"has {len(left)} of {plural(len(live), 'GPU')} free")
    left = [index for index in left if state.sessions[index] + need.sessions <= slots[index].limit]
    if len(left) < need.gpus:
        return Reason("session-limit", listing(live, sessions))
    roomy = [index for index in left if not need.gpu_memory or has_memory(state, index, need)]
    if len(roomy) < need.gpus:
        return Reason("gpu-memory", listing(left, memory))
    if sum(within_type_limit(state, index, need) for index in roomy) < need.gpus:
        name, limit = need.type or "", kind.policy.job_type(need.type).max_sessions
        return Reason("job-type", listing(roomy, lambda i: f"{state.used('sessions', name, i)}/{limit} for {name}"))
    if kind.max_sessions and sum(state.sessions) + need.gpus * (need.sessions or 1) > kind.max_sessions:
        return Reason("session-limit", f"has {sum(state.sessions)}/{kind.max_sessions} sessions, the node's limit")
    return None


def _on_cores(state: State, need: Need) -> Reason:
    total, free = bit_count(state.kind.cores & need.core_mask), bit_count(state.free & need.core_mask)
    if total < need.cores:
        return Reason("too-few-cores", f"has {plural(total, 'core')}")
    return Reason("cores-busy", f"has {free} of {plural(total, 'core')} free")
