"""The best cores and GPUs for a need on one node, and how good they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rverify.placement.allocate.nodes import Slot, State
from rverify.placement.model.request import Need

_LOCAL, _PARTLY_LOCAL, _REMOTE = 0, 1, 2
_MOST_SEEDS = 32
_MOST_REMEMBERED = 64


class Fit(NamedTuple):
    score: tuple[Any, ...]  # lower is better; comparable between nodes
    cores: int
    gpus: tuple[int, ...]


def bit_count(mask: int) -> int:
    return bin(mask).count("1")


def best_fit(state: State, need: Need) -> Fit | None:
    if need not in state.fits:
        if len(state.fits) >= _MOST_REMEMBERED:
            state.fits.clear()
        state.fits[need] = _fit(state, need)
    fit: Fit | None = state.fits[need]
    return fit


def most_slots(state: State, need: Need, wanted: int) -> int:
    """How many times, up to `wanted`, the need fits on the node."""
    if not best_fit(state, need):
        return 0
    if wanted == 1:
        return 1
    limits = [wanted]
    if need.cores:
        limits.append(bit_count(state.free & need.core_mask) // need.cores)
    if need.gpus:
        limits.append(min(len(gpus_with_room(state, need)), _node_room(state, need)) // need.gpus)
    return min(limits)


def gpus_with_room(state: State, need: Need) -> list[int]:
    slots, sessions, closed = state.kind.slots, state.sessions, state.whole | state.drained
    indexes = [index for index in state.kind.permitted(need) if not closed >> index & 1]
    if not need.sessions:
        indexes = [index for index in indexes if not sessions[index]]
    else:
        indexes = [index for index in indexes if sessions[index] + need.sessions <= slots[index].limit]
    if need.gpu_memory:
        indexes = [index for index in indexes if has_memory(state, index, need)]
    if need.type:
        indexes = [index for index in indexes if within_type_limit(state, index, need)]
    return indexes


def has_memory(state: State, index: int, need: Need) -> bool:
    return state.memory[index] + need.gpu_memory <= (state.kind.slots[index].memory or 0)


def within_type_limit(state: State, index: int, need: Need) -> bool:
    limit = state.kind.policy.job_type(need.type).max_sessions
    return not limit or state.used("sessions", need.type or "", index) + (need.sessions or 1) <= limit


def _node_room(state: State, need: Need) -> int:
    """How many more GPUs the node's own session limit lets this job have."""
    limit = state.kind.max_sessions
    return len(state.sessions) if limit is None else (limit - sum(state.sessions)) // (need.sessions or 1)


def _admits(state: State, need: Need) -> bool:
    kind = state.kind
    if state.exclusive or (need.exclusive and not state.is_idle):
        return False
    if kind.job_types is not None and need.type not in kind.job_types:
        return False
    per_node = kind.policy.job_type(need.type).max_per_node
    if per_node and state.used("jobs", need.type or "") >= per_node:
        return False
    return all(state.used("resource", name) + amount <= kind.resources.get(name, 0) for name, amount in need.resources)


def _fit(state: State, need: Need) -> Fit | None:
    kind, free = state.kind, state.free & need.core_mask
    if bit_count(free) < need.cores or not _admits(state, need):
        return None
    takes_all_gpus = need.exclusive and not need.sessions
    if not need.gpus and not takes_all_gpus:
        cores, crowds_a_gpu = (free, False) if need.exclusive else _spare_cores(state, free, need.cores)
        return Fit(((), crowds_a_gpu, False, -kind.weight), cores, ())
    indexes = gpus_with_room(state, need)
    room = max(min(len(indexes), _node_room(state, need)), 0)
    if room < need.gpus:
        return None
    keys = _mode_keys(state, need, indexes)
    chosen = _choose_gpus(state, keys, room if takes_all_gpus else need.gpus, free, need.cores)
    slots = [kind.slots[index] for index in chosen]
    cores = free if need.exclusive else _cores_near(state, slots, free, need.cores)
    mode = tuple(sorted(keys[index] for index in chosen)[: need.gpus][::-1])
    opens_a_node = not need.sessions and state.is_idle
    score = (mode, _locality(slots, free, need.cores), opens_a_node, -kind.weight)
    return Fit(score, cores, tuple(slot.gpu.id for slot in slots))


def _mode_keys(state: State, need: Need, indexes: Sequence[int]) -> dict[int, tuple[float, float]]:
    slots, policy = state.kind.slots, state.kind.policy
    job_type = policy.job_type(need.type)
    mode, preference = job_type.mode or policy.mode, job_type.gpu_preference
    keys: dict[int, tuple[float, float]] = {}
    for index in indexes:
        slot = slots[index]
        load, rank = state.sessions[index] / slot.limit, -slot.priority
        if preference:
            rank = preference.index(slot.gpu.id) if slot.gpu.id in preference else len(preference)
        keys[index] = (rank, load) if mode == "priority" else (-load if mode == "pack" else load, rank)
    return keys


def _choose_gpus(state: State, keys: dict[int, tuple[float, float]], count: int, free: int, cores: int) -> list[int]:
    """The mode decides. Among GPUs that it holds equal, the tightest set wins, then free local cores, then low ids."""
    if count in (0, len(keys)):
        return list(keys)[:count]
    slots = state.kind.slots
    worst = sorted(keys.values())[count - 1]
    forced = [index for index, key in keys.items() if key < worst]
    ties = [index for index, key in keys.items() if key == worst]
    if len(ties) > 1 and cores:
        share = -(-cores // count)
        ties.sort(key=lambda index: -min(bit_count(free & slots[index].near), share))
    if count == 1:
        return ties[:1]
    distances = state.kind.distances
    starts = [forced] if forced else [[seed] for seed in ties[:_MOST_SEEDS]]
    return min(
        (_grown(start, ties, count, distances) for start in starts),
        key=lambda chosen: (
            sum(distances[one][other] for one in chosen for other in chosen),
            _locality([slots[index] for index in chosen], free, cores),
            chosen,
        ),
    )


def _grown(start: list[int], others: list[int], count: int, distances: list[list[int]]) -> list[int]:
    chosen = list(start)
    pull = {other: sum(distances[index][other] for index in start) for other in others if other not in start}
    while len(chosen) < count:
        nearest = min(pull, key=pull.__getitem__)
        del pull[nearest]
        chosen.append(nearest)
        for other in pull:
            pull[other] += distances[nearest][other]
    return sorted(chosen)


def _locality(slots: Sequence[Slot], free: int, cores: int) -> int:
    if not cores or not slots:
        return _LOCAL
    near = 0
    for slot in slots:
        near |= slot.near
    if bit_count(free & near) >= cores and (cores < len(slots) or all(free & slot.near for slot in slots)):
        return _LOCAL
    return _PARTLY_LOCAL if free & near else _REMOTE


def _lowest(mask: int, count: int) -> int:
    """The lowest `count` bits of a mask, or all of them."""
    rest = mask
    for _ in range(min(count, mask.bit_length())):
        rest &= rest - 1
    return mask ^ rest


def _wanted_by_gpus(state: State, but: Sequence[Slot] = ()) -> dict[int, int]:
    """The sets of cores that are local to a GPU with room, and how many such GPUs each has."""
    closed, regions = state.whole | state.drained, dict[int, int]()
    taken = {slot.gpu.id for slot in but}
    for index, slot in enumerate(state.kind.slots):
        if slot.enabled and not closed >> index & 1 and state.sessions[index] < slot.limit and slot.gpu.id not in taken:
            regions[slot.near] = regions.get(slot.near, 0) + 1
    return regions


def _cores_near(state: State, slots: Sequence[Slot], free: int, count: int) -> int:
    """An even share by each GPU, then any local core, then ever wider rings."""
    taken = 0
    for position, slot in enumerate(slots):
        share = -(-(count - bit_count(taken)) // (len(slots) - position))
        taken |= _lowest(free & ~taken & slot.near, share)
    if bit_count(taken) == count:
        return taken
    wanted = 0
    for region in _wanted_by_gpus(state, slots):
        wanted |= region
    rings = sorted({ring for slot in slots for ring in slot.rings}, key=lambda ring: (bit_count(ring), ring))
    for ring in (*(slot.near for slot in slots), *rings, free):
        for cores in (ring & ~wanted, ring):
            taken |= _lowest(free & ~taken & cores, count - bit_count(taken))
    return taken


def _spare_cores(state: State, free: int, count: int) -> tuple[int, bool]:
    """Cores for a job without GPUs, and whether some had to be taken from beside a GPU with room."""
    regions, spare = _wanted_by_gpus(state), free
    for region in regions:
        spare &= ~region
    taken = _lowest(spare, count)
    crowds = bit_count(taken) < count
    for region in sorted(regions, key=lambda near: (-bit_count(free & near) / regions[near], near)) if crowds else ():
        taken |= _lowest(free & ~taken & region, count - bit_count(taken))
    return taken, crowds
