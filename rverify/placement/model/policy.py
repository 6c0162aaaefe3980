"""A policy: limits, priorities and names for the GPUs of a cluster.

`Policy.from_dict` takes data that `policy_file` has validated, and needs neither jsonschema nor PyYAML.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.base.units import parse_duration, parse_size
from rverify.binding.nics import MaxHca, parse_max_hca
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu

MODES = ("load", "priority", "pack")
ORDERS = ("priority", "backlog", "latest-stage")
SCHEDULING = ("automatic", "semi-automatic", "manual")

_T = TypeVar("_T")


class GpuMatch(NamedTuple):
    """Which GPUs a rule is about. What is left out matches all."""

    ids: IdSet | None = None
    model: str | None = None
    vendor: str | None = None

    def matches(self, gpu: Gpu) -> bool:
        return (
            (self.ids is None or gpu.id in self.ids)
            and (self.vendor is None or resource_name(self.vendor) == gpu.resource)
            and (self.model is None or _model_matches((gpu.model or "").lower(), self.model.lower()))
        )


class GpuRule(NamedTuple):
    match: GpuMatch
    settings: Mapping[str, Any]  # enabled, max_sessions, priority, memory, job_types


class NodeRule(NamedTuple):
    hosts: Hostlist | None
    settings: Mapping[str, Any]  # weight, group, max_sessions, job_types
    resources: Mapping[str, int]
    gpus: tuple[GpuRule, ...]

    def applies_to(self, host: str) -> bool:
        return self.hosts is None or host in self.hosts or host.partition(".")[0] in self.hosts


class JobType(NamedTuple):
    stage: int = -1
    max_per_node: int | None = None
    max_sessions: int | None = None  # on each GPU
    gpus: IdSet | None = None
    gpu_preference: tuple[int, ...] = ()
    mode: str | None = None
    priority: int = 0
    affinity: str | None = None


class GpuResource(NamedTuple):
    """A name that a policy declares for some GPUs."""

    match: GpuMatch
    variable: str | None = None
    memory_resource: str | None = None


_UNTYPED = JobType()


@dataclass(frozen=True)
class Policy:
    """Build one with `load_policy` or `parse_policy`. `Policy()` is the default: one session on each GPU."""

    mode: str = "load"
    max_hca_per_gpu: MaxHca = "inf"
    nodes: tuple[NodeRule, ...] = ()
    job_types: Mapping[str, JobType] = field(default_factory=dict)
    gpu_resources: Mapping[str, GpuResource] = field(default_factory=dict)
    order: str = "priority"
    scheduling: str = "automatic"
    affinity: str = "prefer"
    max_wait: float = 86400
    backfill_depth: int = 1000
    data: Mapping[str, Any] = field(default_factory=lambda: {"version": 1}, compare=False, repr=False)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Policy:
        if data.get("version", 1) != 1:
            raise InputError(f"the stored policy has version {data['version']!r}; upgrade rverify to read it")
        top = {key: data[key] for key in ("mode", "max_hca_per_gpu") if key in data}
        types = enumerate(data.get("job_types", {}).items())
        return cls(
            **_parsed({**top, **data.get("queue", {})}),
            nodes=tuple(map(_node_rule, data.get("nodes", ()))),
            job_types={name: JobType(stage, **_parsed(settings)) for stage, (name, settings) in types},
            gpu_resources={
                name.lower(): GpuResource(_match(declared), declared.get("variable"), declared.get("memory_resource"))
                for name, declared in data.get("gpu_resources", {}).items()
            },
            data={"version": 1, **data},
        )

    def overlaid(self, overlay: Mapping[str, Any]) -> Policy:
        """With flags or live settings, written as a policy, on top."""
        return Policy.from_dict(merged(self.data, overlay)) if overlay else self

    def job_type(self, name: str | None) -> JobType:
        return self.job_types.get(name, _UNTYPED) if name else _UNTYPED


def merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge, and the overlay's node rules come last, so that they win."""
    result = dict(base)
    for key, value in overlay.items():
        if isinstance(value, Mapping):
            result[key] = merged(base.get(key, {}), value)
        else:
            result[key] = [*base.get(key, ()), *value] if key == "nodes" else value
    return result


def resource_name(word: str) -> str:
    """A bare vendor word means that vendor's resource name."""
    name = word.strip().lower()
    return name if "/" in name else f"{name}.com/gpu"


def parse_ids(value: object) -> IdSet:
    return IdSet.coerce(value, MAX_DEVICE_ID)


def parse_id_list(value: object) -> tuple[int, ...]:
    """Ids in the order in which they were typed: `2,0-1` is 2, 0, 1."""
    if len(parse_ids(value)) > MAX_GPUS:
        raise InputError(f"lists more than the limit of {MAX_GPUS:,} GPUs")
    text = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    words = re.findall(r"[0-9]+(?:\s*[-\u2013]\s*[0-9]+)?", text)
    ids = tuple(id_ for word in words for id_ in parse_ids(word))
    if len(set(ids)) < len(ids):
        raise InputError(f"GPU {next(id_ for id_ in ids if ids.count(id_) > 1)} is listed twice")
    return ids


def parse_hosts(value: object) -> Hostlist:
    hosts = Hostlist.parse(map(str, value) if isinstance(value, list) else str(value))
    if not hosts:
        raise InputError("names no host; leave it out to mean all hosts")
    return hosts


_PARSERS: dict[str, Callable[[Any], object]] = {
    "max_hca_per_gpu": parse_max_hca,
    "max_wait": parse_duration,
    "memory": parse_size,
    "job_types": frozenset,
    "gpus": parse_ids,
    "gpu_preference": parse_id_list,
}


def _parsed(settings: Mapping[str, Any], without: Sequence[str] = ()) -> dict[str, Any]:
    return {key: _PARSERS[key](v) if key in _PARSERS else v for key, v in settings.items() if key not in without}


def _optional(parse: Callable[[Any], _T], value: object) -> _T | None:
    return None if value is None else parse(value)


def _match(rule: Mapping[str, Any]) -> GpuMatch:
    return GpuMatch(_optional(parse_ids, rule.get("ids")), rule.get("model"), rule.get("vendor"))


def _node_rule(rule: Mapping[str, Any]) -> NodeRule:
    return NodeRule(
        _optional(parse_hosts, rule.get("hosts")),
        _parsed(rule, ("hosts", "resources", "gpus")),
        {name: parse_size(amount) for name, amount in rule.get("resources", {}).items()},
        tuple(GpuRule(_match(gpu), _parsed(gpu, GpuMatch._fields)) for gpu in rule.get("gpus", ())),
    )


def _model_matches(model: str, pattern: str) -> bool:
    # PCI names have brackets in them, so a pasted name must match as it stands.
    return model == pattern or fnmatch.fnmatchcase(model, pattern)
