"""The constraints that can keep a job off a node. Each is written once, and both rules the node out and says why.

`admit` applies them in order. They come in two forms:

- A *check* of the node returns None if it passes.
- A *filter* of GPUs takes the GPUs that are still candidates, and returns those that remain.

Either returns an `Obstacle` if the job cannot run on the node. `index.search` asks the same questions of all nodes at
once, so a new constraint must be added there too, and to `only_amounts_matter`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import NamedTuple, Union

from rverify.base.text import named_ids, plural
from rverify.base.units import format_size
from rverify.placement.allocate.bitsets import GpuMask, bit_count
from rverify.placement.allocate.node.states import GpuRestrictions, NodeState
from rverify.placement.model.gpu_requests import is_of_model, model_of
from rverify.placement.model.policy import resource_name
from rverify.placement.model.request import ANY, HOST_MEMORY, Need
from rverify.placement.model.users import total_gpu_parts
from rverify.rspec.idset import IdSet

_MAX_GPUS_LISTED = 8  # in one message
_CACHE_SIZE = 1024  # results of `usable_gpus` for each layout
_NO_RESTRICTIONS = GpuRestrictions()


class Obstacle(NamedTuple):
    """The reason why a need does not fit on a node.

    `describe` returns the rest of a sentence that starts with the host's name, such as "has 2 of 16 cores free". It is
    a function because most obstacles are never shown.
    """

    code: str
    describe: Callable[[], str]


SlotsByGpu = Mapping[int, int]
"""Candidate GPUs by index, each with the number of the need's slots that it has room for.

The number is 1 unless several tasks of the job can share the GPU.
"""

GpusOrObstacle = Union[SlotsByGpu, Obstacle]


def admit(state: NodeState, need: Need) -> GpusOrObstacle:
    """Return the GPUs that have room for the need, or the first constraint that it fails on this node."""
    obstacle = _check_job_type(state, need) or _check_exclusive(state, need) or _check_counted_resources(state, need)
    if obstacle:
        return obstacle
    candidates: GpusOrObstacle = {}
    if need.gpus or need.exclusive:
        candidates = usable_gpus(state, need)
        for gpu_filter in _FILTERS_BY_USE:
            if isinstance(candidates, Obstacle):
                return candidates
            candidates = gpu_filter(state, need, candidates)
    if isinstance(candidates, Obstacle):
        return candidates
    return _check_cores(state, need) or candidates


def only_amounts_matter(state: NodeState, need: Need) -> bool:
    """Return whether a need fits as often as its cores, host memory and GPUs or shares go into those that are free.

    This must be false wherever any other constraint could apply.
    """
    node_type = state.node_type
    if not node_type.is_unrestricted or state.exclusive or state.restrictions != _NO_RESTRICTIONS:
        return False
    if need.exclusive or need.resources or need.core_mask != ANY:
        return False
    if need.type:
        job_type = node_type.policy.job_type(need.type)
        if job_type.max_per_node or job_type.max_sessions:
            return False
    if not need.gpus:
        return True
    # A slot's several shares must be on different GPUs, and a whole GPU may have too little memory.
    if (need.sessions and need.min_distinct_gpus > 1) or (need.gpu_memory and not need.sessions):
        return False
    usable = usable_gpus(state, need)
    return not isinstance(usable, Obstacle) and len(usable) == len(node_type.gpus)


def usable_gpus(state: NodeState, need: Need) -> GpusOrObstacle:
    """Return the GPUs that the need may use, whether or not they are free. The result is cached for each layout."""
    key = usable_gpus_key(need)
    cache: dict[object, GpusOrObstacle] = state.node_type.layout.usable_gpus_cache
    if key not in cache:
        if len(cache) >= _CACHE_SIZE:
            cache.clear()
        candidates: GpusOrObstacle = dict.fromkeys(range(len(state.node_type.gpus)), 1)
        for gpu_filter in _FILTERS_BY_LAYOUT:
            if isinstance(candidates, Obstacle):
                break
            candidates = gpu_filter(state, need, candidates)
        cache[key] = candidates
    return cache[key]


def usable_gpus_key(need: Need) -> object:
    """Return a cache key that holds all that `usable_gpus` reads of a need."""
    user_limit = None
    if need.most_part:
        by_policy = (need.fallback_sessions, need.default_sessions, need.gpu_memory) if need.sessions_vary else None
        user_limit = (need.most_part, need.sessions, need.fraction, by_policy)
    return need.gpus > 1, need.min_distinct_gpus, need.resource, need.models, need.gpu_mask, need.type, user_limit


def sessions_left(state: NodeState) -> int | None:
    """Return the sessions that are left under the node's own limit, or None if it has no such limit."""
    limit = state.node_type.max_sessions
    return None if limit is None else max(limit - sum(state.sessions), 0)


# Checks of the node


def _check_job_type(state: NodeState, need: Need) -> Obstacle | None:
    accepted = state.node_type.job_types
    if accepted is not None and need.type not in accepted:
        return Obstacle(
            "job-type",
            lambda: f"takes only {plural(len(accepted), 'job type')}: {', '.join(sorted(accepted)) or 'none'}",
        )
    if not need.type:
        return None
    limit = state.node_type.policy.job_type(need.type).max_per_node
    if not limit:
        return None
    running = state.used("jobs", need.type)
    if running < limit:
        return None
    return Obstacle("job-type", lambda: f"runs {running}/{limit} {need.type} jobs")


def _check_exclusive(state: NodeState, need: Need) -> Obstacle | None:
    if state.exclusive:
        return Obstacle("node-busy", lambda: "is held whole by 1 job")
    if need.exclusive and not state.is_idle:
        cores = bit_count(state.node_type.cores & ~state.free_cores)
        sessions = sum(state.sessions)
        return Obstacle("node-busy", lambda: f"has {plural(cores, 'core')} and {plural(sessions, 'session')} in use")
    return None


def _check_counted_resources(state: NodeState, need: Need) -> Obstacle | None:
    for name, amount in state.node_type.amounts_needed(need):
        if amount > state.free_amount(name):
            return _resource_obstacle(state, name)
    return None


def _check_cores(state: NodeState, need: Need) -> Obstacle | None:
    free = bit_count(state.free_cores & need.core_mask)
    if free >= need.cores:
        return None
    total = bit_count(state.node_type.cores & need.core_mask)
    if total < need.cores:
        return Obstacle("too-few-cores", lambda: f"has {plural(total, 'core')}")
    return Obstacle("cores-busy", lambda: f"has {free} of {plural(total, 'core')} free")


# Filters that depend only on the node's layout, and not on what is in use


def _filter_offered(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs that have the resource name asked for, are enabled, and are among the ids asked for."""
    gpus = state.node_type.gpus
    name = need.resource
    named = [index for index in candidates if name is None or resource_name(name) in gpus[index].names]
    if name and not named:
        present = ", ".join(sorted({other for gpu in gpus for other in gpu.names})) or "none"
        hint = "" if "/" in name else "; to ask for a model, use gpu_model or --gpu-model"
        return Obstacle("resource-name", lambda: f"has 0 of {name}; its GPUs are {present}{hint}")
    kept = {index: 1 for index in named if gpus[index].enabled and need.gpu_mask >> gpus[index].gpu.id & 1}
    if len(kept) >= need.min_distinct_gpus:
        return kept
    among = "" if need.gpu_mask in (ANY, 0) else f" among {named_ids('GPU', IdSet.from_mask(need.gpu_mask))}"
    return Obstacle("too-few-gpus", lambda: f"offers {plural(len(kept), name or 'GPU')}{among}")


def _filter_model(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs of a model that was asked for."""
    if not need.models:
        return candidates
    model_by_index = {index: model_of(state.node_type.gpus[index].gpu) for index in candidates}
    present = set(model_by_index.values())
    matching = {model for model in present if any(is_of_model(model, name) for name in need.models)}
    kept = {index: 1 for index in candidates if model_by_index[index] in matching}
    if len(kept) >= need.min_distinct_gpus:
        return kept
    found = f"offers {plural(len(kept), 'GPU')} of that model"
    if kept:
        return Obstacle("too-few-gpus", lambda: found)
    return Obstacle("gpu-model", lambda: f"{found}; its GPUs are {', '.join(sorted(present))}")


def _filter_job_type(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs that accept the job's type, and that the type may use. The policy can restrict either side."""
    ids_of_type = state.node_type.policy.job_type(need.type).gpus
    kept = {}
    for index in candidates:
        offered = state.node_type.gpus[index]
        gpu_accepts_type = offered.job_types is None or need.type in offered.job_types
        type_may_use_gpu = ids_of_type is None or offered.gpu.id in ids_of_type
        if gpu_accepts_type and type_may_use_gpu:
            kept[index] = 1
    if len(kept) >= need.min_distinct_gpus:
        return kept
    jobs = f"type {need.type}" if need.type else "jobs without a type"
    return Obstacle("job-type", lambda: f"permits {plural(len(kept), 'GPU')} for {jobs}")


def _filter_user_limit(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs on which the job stays within its user's limit. A session costs more on a GPU that has fewer."""
    if not need.most_part:
        return candidates
    gpus = state.node_type.gpus
    kept = {index: 1 for index in candidates if total_gpu_parts([gpus[index].share_for(need)]) <= need.most_part}
    if len(kept) >= need.min_distinct_gpus:
        return kept
    return Obstacle("user-limit", lambda: f"has {plural(len(kept), 'GPU')} on which that is within its user's limit")


def _filter_mig(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Drop the MIG instances, if the job wants several GPUs on the node."""
    kept = {index: 1 for index in candidates if need.gpus <= 1 or not state.node_type.gpus[index].gpu.is_mig}
    if len(kept) >= need.min_distinct_gpus:
        return kept
    found = f"{plural(len(kept), 'GPU')} and {plural(len(candidates) - len(kept), 'MIG instance')}"
    return Obstacle("too-few-gpus", lambda: f"offers {found}; CUDA cannot use a MIG instance beside any other GPU")


_FILTERS_BY_LAYOUT = (_filter_offered, _filter_model, _filter_job_type, _filter_user_limit, _filter_mig)


# Filters that depend on what is in use


def _filter_drained(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Drop the GPUs that are drained."""
    drained = state.restrictions.drained
    if not drained:
        return candidates
    kept = {index: 1 for index in candidates if not drained >> index & 1}
    if len(kept) >= need.min_distinct_gpus:
        return kept
    total = len(candidates)
    return Obstacle("drained", lambda: f"has {total - len(kept)} of {plural(total, 'GPU')} drained")


def _filter_sessions(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs that have enough sessions free, and count the slots that each has room for.

    A job that wants whole GPUs needs them idle. The later filters only lower the counts that are set here.
    """
    gpus = state.node_type.gpus
    sessions = state.sessions
    held_whole = state.whole_gpus
    if not need.sessions:
        available: SlotsByGpu = {index: 1 for index in candidates if not sessions[index]}
    elif held_whole:
        available = {index: 1 for index in candidates if not held_whole >> index & 1}
    else:
        available = candidates
    if len(available) < need.min_distinct_gpus:
        return Obstacle("gpus-busy", lambda: f"has {len(available)} of {plural(len(candidates), 'GPU')} free")
    if not need.sessions:
        return available

    slots = need.slots
    kept = {}
    for index in available:
        gpu = gpus[index]
        sessions_per_slot = gpu.sessions_for(need) if need.fraction or need.sessions_vary else need.sessions
        room = (gpu.limit - sessions[index]) // sessions_per_slot
        if room > 0:
            kept[index] = room if room < slots else slots  # quicker than min()
    if sum(kept.values()) >= need.gpus:
        return kept

    def describe_use(index: int) -> str:
        return "1 job on all of it" if held_whole >> index & 1 else f"{sessions[index]}/{gpus[index].limit}"

    return Obstacle("session-limit", lambda: _list_gpus(state, candidates, describe_use))


def _filter_exclusive(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Drop the GPUs in exclusive-process mode that are in use, and leave room for one task on the others."""
    exclusive = state.restrictions.exclusive_process
    if not exclusive:
        return candidates
    closed = state.closed_gpus
    kept = {}
    for index, slots in candidates.items():
        if not closed >> index & 1:
            kept[index] = 1 if exclusive >> index & 1 else slots
    if sum(kept.values()) >= need.gpus:
        return kept
    return _exclusive_obstacle(state, candidates)


def _filter_memory(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs that have the job's GPU memory free. If the job states none, drop only the full ones."""
    wanted = need.gpu_memory
    if not wanted:
        return _filter_full(state, need, candidates)
    free = state.free_memories
    kept = {index: 1 for index in candidates if free[index] >= wanted}
    if need.slots > 1:
        kept = {index: min(candidates[index], free[index] // wanted) for index in kept}
    if sum(kept.values()) < need.gpus:
        return _memory_obstacle(state, candidates)
    shared = state.node_type.shared_memory
    return _filter_host_memory(state, need, kept, shared.host_gpus) if shared else kept


def _filter_host_memory(
    state: NodeState, need: Need, candidates: SlotsByGpu, host_gpus: Collection[int]
) -> GpusOrObstacle:
    """Drop the GPUs that allocate from the host's memory, unless that has room for all of the job's memory together.

    As in `_filter_node_limit`, all of the job's GPUs are counted, so that any choice among the kept GPUs fits.
    """
    wanted = need.memory_in_all
    free = state.free_amount(HOST_MEMORY)
    if wanted <= free:
        return candidates
    kept = {index: slots for index, slots in candidates.items() if index not in host_gpus}
    if sum(kept.values()) >= need.gpus:
        return kept
    obstacle = _resource_obstacle(state, HOST_MEMORY)
    return Obstacle("gpu-memory", lambda: f"{obstacle.describe()}, and the job needs {format_size(wanted)} of that")


def _filter_full(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Drop the GPUs that unbooked memory has filled (see `NodeState.full_gpus`), for a job that states no memory."""
    if not (state.restrictions.taken_by_outsiders or state.restrictions.overused):
        return candidates
    full = state.full_gpus
    kept = {index: slots for index, slots in candidates.items() if not full >> index & 1}
    if sum(kept.values()) >= need.gpus:
        return kept
    obstacle = _memory_obstacle(state, [index for index in candidates if index not in kept])
    return Obstacle(obstacle.code, lambda: f"{obstacle.describe()}, and takes only jobs whose stated GPU memory fits")


def _filter_type_limit(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs on which the job stays within its type's `max_sessions`."""
    if not need.type:
        return candidates
    type_name = need.type
    limit = state.node_type.policy.job_type(type_name).max_sessions
    if not limit:
        return candidates
    kept = {}
    for index, slots in candidates.items():
        free_sessions = limit - state.used("sessions", type_name, index)
        room = free_sessions // state.node_type.gpus[index].sessions_booked(need)
        if room > 0:
            kept[index] = min(slots, room)
    if sum(kept.values()) >= need.gpus:
        return kept

    def describe_use(index: int) -> str:
        return f"{state.used('sessions', type_name, index)}/{limit} for {type_name}"

    return Obstacle("job-type", lambda: _list_gpus(state, candidates, describe_use))


def _filter_node_limit(state: NodeState, need: Need, candidates: SlotsByGpu) -> GpusOrObstacle:
    """Keep the GPUs with which the job stays within the node's `max_sessions`.

    A fraction takes more sessions of some GPUs than of others. A GPU is kept only if all of the job's shares could be
    as large as its own, so that any choice among the kept GPUs is within the limit.
    """
    free_sessions = sessions_left(state)
    if free_sessions is None:
        return candidates
    gpus = state.node_type.gpus
    kept = {
        index: slots
        for index, slots in candidates.items()
        if gpus[index].sessions_booked(need) * need.gpus <= free_sessions
    }
    if sum(kept.values()) >= need.gpus:
        return kept
    used = f"{sum(state.sessions)}/{state.node_type.max_sessions}"
    return Obstacle("session-limit", lambda: f"has {used} sessions, the node's limit")


_FILTERS_BY_USE = (
    _filter_drained,
    _filter_sessions,
    _filter_exclusive,
    _filter_memory,
    _filter_type_limit,
    _filter_node_limit,
)


# Wording


def _resource_obstacle(state: NodeState, name: str) -> Obstacle:
    """Say how much of a counted resource is free."""
    free = max(state.free_amount(name), 0)
    total = state.node_type.amounts.get(name, 0)
    shared = state.node_type.shared_memory
    remark = " (shared with its GPUs)" if name == HOST_MEMORY and shared and shared.host_gpus else ""
    return Obstacle("resources", lambda: f"has {format_size(free)} of {format_size(total)} {name} free{remark}")


def _memory_obstacle(state: NodeState, indexes: Collection[int]) -> Obstacle:
    """Say how much memory each of these GPUs has free, and who holds the rest if it was not booked."""

    def describe_memory(index: int) -> str:
        total = state.node_type.gpus[index].memory
        if total is None:
            text = "an unknown amount (set `memory` in the policy)"
        else:
            text = f"{format_size(max(state.free_memory(index), 0))} of {format_size(total)} free"
        if shared := state.node_type.shared_memory:
            text += shared.describe(index)
        foreign = state.restrictions.foreign_memory
        if foreign and foreign[index]:
            is_stray = state.restrictions.in_stray_use >> index & 1
            outsiders = "processes that have not booked it" if is_stray else "processes of no job"
            text += f" ({outsiders} hold {format_size(foreign[index])})"
        if state.restrictions.overused >> index & 1:
            text += " (a job holds more than it booked)"
        return text

    is_taken = any(state.restrictions.taken_by_outsiders >> index & 1 for index in indexes)
    code = "gpu-foreign-use" if is_taken else "gpu-memory"
    return Obstacle(code, lambda: _list_gpus(state, indexes, describe_memory))


def _exclusive_obstacle(state: NodeState, indexes: Collection[int]) -> Obstacle:
    """Say which of these GPUs are in exclusive-process mode, or which of them a process of no job has taken."""

    def ids_in(gpus: GpuMask) -> IdSet:
        return IdSet(state.node_type.gpus[index].gpu.id for index in indexes if gpus >> index & 1)

    if locked := ids_in(state.restrictions.locked_by_outsiders):
        taken = "in exclusive-process mode, and in use by a process of no job"
        return Obstacle("gpu-foreign-use", lambda: f"has {named_ids('GPU', locked)} {taken}")
    exclusive = ids_in(state.restrictions.exclusive_process)
    mode = "in exclusive-process mode, which allows one task at a time unless an MPS daemon serves the GPU"
    return Obstacle("session-limit", lambda: f"has {named_ids('GPU', exclusive)} {mode}")


def _list_gpus(state: NodeState, indexes: Collection[int], describe: Callable[[int], str]) -> str:
    """Return a list such as `GPU 0 has 18/18, GPU 1 15/15 and 6 more`."""
    entries: list[str] = []
    for index in islice(indexes, _MAX_GPUS_LISTED):
        verb = "" if entries else "has "
        entries.append(f"GPU {state.node_type.gpus[index].gpu.id} {verb}{describe(index)}")
    text = ", ".join(entries)
    if len(indexes) > _MAX_GPUS_LISTED:
        text += f" and {len(indexes) - _MAX_GPUS_LISTED} more"
    return text
