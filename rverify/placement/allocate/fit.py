"""The best cores and GPUs for a need on one node, and how good they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rverify.placement.allocate.constraints import Obstacle, admit, node_room
from rverify.placement.allocate.cores import LOCAL, cores_near, locality, spare_cores
from rverify.placement.allocate.masks import bit_count
from rverify.placement.allocate.states import State
from rverify.placement.model.request import Need
from rverify.rspec.scheduling import GpuShare

_MOST_SEEDS = 32
_MOST_REMEMBERED = 64

GpuKey = tuple[float, ...]  # how the mode ranks one GPU; lower is better


class Score(NamedTuple):
    """Lower is better, and an earlier field outweighs all later ones."""

    gpus: tuple[GpuKey, ...]  # the worst first
    locality: int  # for a job without GPUs, 1 if it takes cores that a GPU with room could want
    opens_a_node: bool
    lightness: int  # the node's weight, negated


class Fit(NamedTuple):
    score: Score
    cores: int
    shares: tuple[GpuShare, ...]


def best_fit(state: State, need: Need) -> Fit | None:
    if need not in state.fits:
        if len(state.fits) >= _MOST_REMEMBERED:
            state.fits.clear()
        state.fits[need] = _fit(state, need)
    fit: Fit | None = state.fits[need]
    return fit


def most_slots(state: State, need: Need, wanted: int) -> int:
    """How many times, up to `wanted`, the need fits on the node."""
    if wanted == 1 and need in state.fits:
        return int(state.fits[need] is not None)
    indexes = admit(state, need)
    if isinstance(indexes, Obstacle):
        return 0
    limits = [wanted]
    if need.cores:
        limits.append(bit_count(state.free & need.core_mask) // need.cores)
    if need.gpus:
        whole_cards = [index for index in indexes if not state.kind.gpus[index].gpu.is_mig]
        limits.append(max(min(len(whole_cards), node_room(state, need)) // need.gpus, 1))
    return min(limits)


def _fit(state: State, need: Need) -> Fit | None:
    indexes = admit(state, need)
    if isinstance(indexes, Obstacle):
        return None
    kind, free = state.kind, state.free & need.core_mask
    takes_all_gpus = need.exclusive and not need.sessions
    if not need.gpus and not takes_all_gpus:
        cores, crowds_a_gpu = (free, False) if need.exclusive else spare_cores(state, free, need.cores)
        return Fit(Score((), LOCAL + crowds_a_gpu, False, -kind.weight), cores, ())
    keys = _mode_keys(state, need, indexes)
    count = min(len(indexes), node_room(state, need)) if takes_all_gpus else need.gpus
    chosen = _choose_gpus(state, keys, count, free, need.cores)
    gpus = [kind.gpus[index] for index in chosen]
    cores = free if need.exclusive else cores_near(state, gpus, free, need.cores)
    mode = tuple(sorted(keys[index] for index in chosen)[: need.gpus][::-1])
    score = Score(mode, locality(gpus, free, need.cores), not need.sessions and state.is_idle, -kind.weight)
    return Fit(score, cores, tuple(each.share_for(need) for each in gpus))


def _mode_keys(state: State, need: Need, indexes: Sequence[int]) -> dict[int, GpuKey]:
    gpus, policy = state.kind.gpus, state.kind.policy
    job_type = policy.job_type(need.type)
    mode, preference = job_type.mode or policy.mode, job_type.gpu_preference
    not_idle = 0 if need.sessions else state.outside.in_foreign_use
    keys: dict[int, GpuKey] = {}
    for index in indexes:
        each, busy = gpus[index], not_idle >> index & 1
        load, rank = state.sessions[index] / each.limit, -each.priority
        if preference:
            rank = preference.index(each.gpu.id) if each.gpu.id in preference else len(preference)
        keys[index] = (busy, rank, load) if mode == "priority" else (busy, -load if mode == "pack" else load, rank)
    return keys


def _choose_gpus(state: State, keys: dict[int, GpuKey], count: int, free: int, cores: int) -> list[int]:
    """The mode decides. Among GPUs that it holds equal, the tightest set wins, then free local cores, then low ids."""
    if count in (0, len(keys)):
        return list(keys)[:count]
    gpus = state.kind.gpus
    worst = sorted(keys.values())[count - 1]
    forced = [index for index, key in keys.items() if key < worst]
    ties = [index for index, key in keys.items() if key == worst]
    if len(ties) > 1 and cores:
        share = -(-cores // count)
        ties.sort(key=lambda index: -min(bit_count(free & gpus[index].near), share))
    if count == 1:
        return ties[:1]
    distances = state.kind.distances
    starts = [forced] if forced else [[seed] for seed in ties[:_MOST_SEEDS]]
    return min(
        (_grown(start, ties, count, distances) for start in starts),
        key=lambda chosen: (
            sum(distances[one][other] for one in chosen for other in chosen),
            locality([gpus[index] for index in chosen], free, cores),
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
