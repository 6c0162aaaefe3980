"""What a job asks for, and what it is given."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import plural
from rverify.base.units import format_size
from rverify.binding.nics import MaxHca
from rverify.placement.model.policy import Policy, resource_name
from rverify.rspec.idset import IdSet
from rverify.rspec.scheduling import GpuShare

ANY = -1  # a mask that allows every id


class Need(NamedTuple):
    """What a job needs on one node. `sessions` and `gpu_memory` are per GPU; 0 sessions means whole GPUs."""

    cores: int = 1
    gpus: int = 0
    sessions: int = 0
    gpu_memory: int = 0
    resource: str | None = None
    resources: tuple[tuple[str, int], ...] = ()
    type: str | None = None
    exclusive: bool = False
    gpu_mask: int = ANY
    core_mask: int = ANY

    def times(self, slots: int) -> Need:
        return self if slots == 1 else self._replace(cores=self.cores * slots, gpus=self.gpus * slots)

    def describe(self) -> str:
        """`1 session on each of 2 GPUs with 6G, 8 cores`."""
        gpus = plural(self.gpus, f"{self.resource} device" if self.resource else "GPU")
        if self.sessions:
            on = f" on {'each of ' * (self.gpus > 1)}{gpus}" if self.gpus > 1 or self.resource else ""
            gpus = plural(self.sessions, "session") + on
        parts = [gpus + (f" with {format_size(self.gpu_memory)}" if self.gpu_memory else "")] if self.gpus else []
        parts += [plural(self.cores, "core")] if self.cores else []
        parts += [f"{format_size(amount)} {name}" for name, amount in self.resources]
        return ", ".join([*parts, *["the whole node"] * self.exclusive]) or "nothing"


class Request(NamedTuple):
    """`least` nodes that each meet `need`; or, if `spread`, that many slots of it on any number of nodes."""

    need: Need = Need()
    least: int = 1
    spread: bool = False
    most: int = 0  # take up to this many if they are free
    constraint: str | None = None  # RFC 31, as JSON
    max_hca: MaxHca | None = None

    @classmethod
    def of(
        cls,
        *,
        nodes: int = 1,
        cores: int = 1,
        gpus: int = 0,
        sessions: int | None = None,
        gpu_memory: int | None = None,
        resource: str | None = None,
        resources: Mapping[str, int] | None = None,
        type: str | None = None,
        exclusive: bool = False,
        max_hca_per_gpu: MaxHca | None = None,
    ) -> Request:
        """From the keys of a job list. Sizes are in bytes."""
        if not gpus and (sessions or gpu_memory or resource):
            raise InputError("sessions, GPU memory and a GPU resource name need at least one GPU; none is asked for")
        if nodes < 1 or min(cores, gpus, sessions or 0, gpu_memory or 0, *(resources or {}).values()) < 0:
            raise InputError("a request needs at least one node, and no negative amount")
        amounts = tuple(sorted((name, amount) for name, amount in (resources or {}).items() if amount))
        name = resource_name(resource) if resource and resource.lower() not in ("any", "gpu") else None
        need = Need(cores, gpus, sessions or 0, gpu_memory or 0, name, amounts, type, exclusive)
        return cls(need, nodes, max_hca=max_hca_per_gpu)

    def under(self, policy: Policy) -> Request:
        """With the memory resource of a GPU name that the policy declares turned into that name and GPU memory."""
        need = self.need
        for name, declared in policy.gpu_resources.items() if need.resources else ():
            amounts = dict(need.resources)
            if declared.memory_resource in amounts:
                memory = amounts.pop(declared.memory_resource)
                need = need._replace(gpus=need.gpus or 1, gpu_memory=memory, resource=need.resource or name)
                need = need._replace(resources=tuple(amounts.items()))
        return self if need is self.need else self._replace(need=need)

    def describe(self) -> str:
        text = self.need.describe()
        if self.least > 1:
            text += f" {'in' if self.spread else 'on'} each of {plural(self.least, 'slot' if self.spread else 'node')}"
        return text + (f" as type {self.need.type}" if self.need.type else "")


class Grant(NamedTuple):
    """What a job holds on one node."""

    rank: int
    host: str
    need: Need
    core_mask: int
    shares: tuple[GpuShare, ...]
    nics: tuple[str, ...] = ()
    slots: int = 1

    @property
    def cores(self) -> IdSet:
        return _cores_of(self.core_mask)

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(share.id for share in self.shares)

    def to_dict(self) -> dict[str, Any]:
        """As `place` and `status` print it."""
        ids = {"cores": str(self.cores), "gpus": list(self.gpus), "nics": list(self.nics)}
        return {"rank": self.rank, "host": self.host, **ids}


class Reason(NamedTuple):
    """Why a job is not placed. `code` is stable."""

    code: str
    message: str


_cores_of = lru_cache(maxsize=4096)(IdSet.from_mask)  # most jobs get the cores that others had


def encode_constraint(constraint: object) -> str | None:
    return json.dumps(constraint, sort_keys=True) if constraint else None
