"""A policy as it is given on a command line, or to `lease`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import named_ids, plural, quoted
from rverify.binding.nics import MaxHca
from rverify.placement.model.job_options import PARSERS
from rverify.placement.model.policy import Policy
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology


def parse_limits(text: str) -> tuple[int, ...]:
    limits = tuple(map(PARSERS["sessions"], text.replace(",", " ").split()))
    if not limits:
        raise InputError(f"expected a limit such as 4, or one for each GPU such as 18,15,22, not {quoted(text)}")
    return limits


class PolicyFlags(NamedTuple):
    policy_file: str | None
    gpus: tuple[int, ...] | None
    max_sessions: tuple[int, ...] | None
    gpu_preference: tuple[int, ...] | None
    mode: str | None
    max_hca_per_gpu: MaxHca | None

    @property
    def given(self) -> bool:
        return any(value is not None for value in self)

    def resolve(self, topologies: Iterable[Topology]) -> Policy:
        """The policy file with the flags laid over it."""
        policy = Policy()
        if self.policy_file is not None:
            from rverify.formats.policy_file import load_policy

            policy = load_policy(self.policy_file)
        return policy.overlaid(self.overlay(topologies))

    def overlay(self, topologies: Iterable[Topology]) -> dict[str, Any]:
        """The flags alone, written as a policy."""
        present = IdSet.union(topology.gpu_ids for topology in topologies)
        for flag, ids in (("--gpus", self.gpus), ("--gpu-preference", self.gpu_preference)):
            if IdSet(ids or ()) - present:
                absent = named_ids("GPU", IdSet(ids or ()) - present)
                raise InputError(f"{flag} names {absent}, but the topology has {named_ids('GPU', present)}")
        rules: list[dict[str, Any]] = []
        if self.gpus is not None:
            rules += [{"enabled": False}, {"ids": sorted(self.gpus), "enabled": True}]
        rules += limit_rules(self.max_sessions, self.gpus or tuple(present)) + preference_rules(self.gpu_preference)
        top = {key: value for key in ("mode", "max_hca_per_gpu") if (value := getattr(self, key)) is not None}
        return {**top, **({"nodes": [{"gpus": rules}]} if rules else {})}


def limit_rules(limits: Sequence[int] | None, gpus: Sequence[int]) -> list[dict[str, Any]]:
    if limits is None:
        return []
    if len(limits) == 1:
        return [{"max_sessions": limits[0]}]
    if len(limits) != len(gpus):
        counts = f"{plural(len(limits), 'value')} for {plural(len(gpus), 'GPU')}"
        raise InputError(f"--max-sessions has {counts}; give one for all, or one for each GPU in --gpus")
    return [{"ids": gpu, "max_sessions": limit} for gpu, limit in sorted(zip(gpus, limits))]


def preference_rules(preference: Sequence[int] | None) -> list[dict[str, Any]]:
    if preference is None:
        return []
    return [{"priority": 0}, *({"ids": gpu, "priority": len(preference) - at} for at, gpu in enumerate(preference))]
