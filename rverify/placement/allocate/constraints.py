"""All that can keep a need off a node. Each constraint is written once, and both rules the node out and says why.

A constraint returns None, or an `Obstacle` whose words are put together only if someone asks for them. Those on GPUs
return the GPUs that remain instead of None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

from rverify.base.text import named_ids, plural
from rverify.base.units import format_size
from rverify.placement.allocate.masks import bit_count
from rverify.placement.allocate.states import State
from rverify.placement.model.request import ANY, Need
from rverify.rspec.idset import IdSet

_LISTED = 8
_MOST_REMEMBERED = 1024


class Obstacle(NamedTuple):
    """`words` gives the rest of a sentence that starts with the host's name."""

    code: str
    words: Callable[[], str]


Remaining = Union[Sequence[int], Obstacle]  # indexes into the kind's GPUs


def admit(state: State, need: Need) -> Remaining:
    """The GPUs that have room for the need, or the first constraint that it fails."""
    obstacle = _job_type(state, need) or _whole_node(state, need) or _counted_resources(state, need)
    if obstacle:
        return obstacle
    gpus: Remaining = ()
    if need.gpus or need.exclusive:
        gpus = _ever_usable(state, need)
        for narrow in (_undrained, _with_sessions, _with_memory, _within_type_limit, _within_node_limit):
            if isinstance(gpus, Obstacle):
                return gpus
            gpus = narrow(state, need, gpus)
    return gpus if isinstance(gpus, Obstacle) else _cores(state, need) or gpus


def node_room(state: State, need: Need) -> int:
    """How many more GPUs the node's own session limit lets this job have."""
    limit = state.kind.max_sessions
    return len(state.sessions) if limit is None else max(limit - sum(state.sessions), 0) // (need.sessions or 1)


def _job_type(state: State, need: Need) -> Obstacle | None:
    taken = state.kind.job_types
    if taken is not None and need.type not in taken:
        return Obstacle(
            "job-type", lambda: f"takes only {plural(len(taken), 'job type')}: {', '.join(sorted(taken)) or 'none'}"
        )
    limit = need.type and state.kind.policy.job_type(need.type).max_per_node
    if limit and (running := state.used("jobs", need.type or "")) >= int(limit):
        return Obstacle("job-type", lambda: f"runs {running}/{limit} {need.type} jobs")
    return None


def _whole_node(state: State, need: Need) -> Obstacle | None:
    if state.exclusive:
        return Obstacle("node-busy", lambda: "is held whole by 1 job")
    if need.exclusive and not state.is_idle:
        cores, sessions = bit_count(state.kind.cores & ~state.free), sum(state.sessions)
        return Obstacle("node-busy", lambda: f"has {plural(cores, 'core')} and {plural(sessions, 'session')} in use")
    return None


def _counted_resources(state: State, need: Need) -> Obstacle | None:
    for name, amount in need.resources:
        if amount > state.free_amount(name):
            break
    else:
        return None
    free, total = max(state.free_amount(name), 0), state.kind.resources.get(name, 0)
    return Obstacle("resources", lambda: f"has {format_size(free)} of {format_size(total)} {name} free")


def _cores(state: State, need: Need) -> Obstacle | None:
    free = bit_count(state.free & need.core_mask)
    if free >= need.cores:
        return None
    total = bit_count(state.kind.cores & need.core_mask)
    if total < need.cores:
        return Obstacle("too-few-cores", lambda: f"has {plural(total, 'core')}")
    return Obstacle("cores-busy", lambda: f"has {free} of {plural(total, 'core')} free")


def _ever_usable(state: State, need: Need) -> Remaining:
    """What holds in every state of a kind is worked out once."""
    key = (need.gpus, need.resource, need.gpu_mask, need.type)
    if key not in state.usable:
        if len(state.usable) >= _MOST_REMEMBERED:
            state.usable.clear()
        gpus: Remaining = range(len(state.kind.gpus))
        for narrow in (_offered, _permitted, _usable_together):
            gpus = gpus if isinstance(gpus, Obstacle) else narrow(state, need, gpus)
        state.usable[key] = gpus
    found: Remaining = state.usable[key]
    return found


def _offered(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    gpus = state.kind.gpus
    named = [index for index in indexes if need.resource is None or need.resource in gpus[index].names]
    if need.resource and not named:
        names = ", ".join(sorted({name for each in gpus for name in each.names})) or "none"
        return Obstacle("resource-name", lambda: f"has 0 of {need.resource}; its GPUs are {names}")
    left = [index for index in named if gpus[index].enabled and need.gpu_mask >> gpus[index].gpu.id & 1]
    if len(left) >= need.gpus:
        return left
    among = "" if need.gpu_mask == ANY else f" among {named_ids('GPU', IdSet.from_mask(need.gpu_mask))}"
    return Obstacle("too-few-gpus", lambda: f"offers {plural(len(left), need.resource or 'GPU')}{among}")


def _permitted(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    gpus, own = state.kind.gpus, state.kind.policy.job_type(need.type).gpus
    left = [index for index in indexes if (types := gpus[index].job_types) is None or need.type in types]
    left = [index for index in left if own is None or gpus[index].gpu.id in own]
    if len(left) >= need.gpus:
        return left
    jobs = f"type {need.type}" if need.type else "jobs without a type"
    return Obstacle("job-type", lambda: f"permits {plural(len(left), 'GPU')} for {jobs}")


def _usable_together(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    left = [index for index in indexes if need.gpus <= 1 or not state.kind.gpus[index].gpu.is_mig]
    if len(left) >= need.gpus:
        return left
    found = f"{plural(len(left), 'GPU')} and {plural(len(indexes) - len(left), 'MIG instance')}"
    return Obstacle("too-few-gpus", lambda: f"offers {found}; CUDA cannot use a MIG instance beside any other GPU")


def _undrained(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    drained = state.outside.drained
    left = [index for index in indexes if not drained >> index & 1] if drained else indexes
    if len(left) >= need.gpus:
        return left
    return Obstacle("drained", lambda: f"has {len(indexes) - len(left)} of {plural(len(indexes), 'GPU')} drained")


def _with_sessions(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    gpus, sessions, whole = state.kind.gpus, state.sessions, state.whole
    if need.sessions:
        unheld = [index for index in indexes if not whole >> index & 1] if whole else indexes
    else:
        unheld = [index for index in indexes if not sessions[index]]
    if len(unheld) < need.gpus:
        return Obstacle("gpus-busy", lambda: f"has {len(unheld)} of {plural(len(indexes), 'GPU')} free")
    left = [i for i in unheld if sessions[i] + need.sessions <= gpus[i].limit] if need.sessions else unheld
    if len(left) >= need.gpus:
        return left

    def held(index: int) -> str:
        return "1 job on all of it" if whole >> index & 1 else f"{sessions[index]}/{gpus[index].limit}"

    return Obstacle("session-limit", lambda: _listing(state, indexes, held))


def _with_memory(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    left = [index for index in indexes if need.gpu_memory <= state.free_memory(index)] if need.gpu_memory else indexes
    if len(left) >= need.gpus:
        return left

    def free(index: int) -> str:
        total, foreign = state.kind.gpus[index].memory, state.outside.foreign_memory
        if total is None:
            return "an unknown amount (set `memory` in the policy)"
        note = f" (processes of no job hold {format_size(foreign[index])})" if foreign and foreign[index] else ""
        return f"{format_size(max(state.free_memory(index), 0))} of {format_size(total)} free{note}"

    return Obstacle("gpu-memory", lambda: _listing(state, indexes, free))


def _within_type_limit(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    name = need.type or ""
    limit = state.kind.policy.job_type(name).max_sessions if name else None
    if not limit:
        return indexes
    left = [index for index in indexes if state.used("sessions", name, index) + (need.sessions or 1) <= limit]
    if len(left) >= need.gpus:
        return left
    return Obstacle(
        "job-type", lambda: _listing(state, indexes, lambda i: f"{state.used('sessions', name, i)}/{limit} for {name}")
    )


def _within_node_limit(state: State, need: Need, indexes: Sequence[int]) -> Remaining:
    limit = state.kind.max_sessions
    if limit is None or node_room(state, need) >= need.gpus:
        return indexes
    return Obstacle("session-limit", lambda: f"has {sum(state.sessions)}/{limit} sessions, the node's limit")


def _listing(state: State, indexes: Sequence[int], text: Callable[[int], str]) -> str:
    parts = [f"GPU {state.kind.gpus[i].gpu.id} {'has ' * (i == indexes[0])}{text(i)}" for i in indexes[:_LISTED]]
    return ", ".join(parts) + (f" and {len(indexes) - _LISTED} more" if len(indexes) > _LISTED else "")
