"""A policy: limits, priorities and names for the GPUs of a cluster.

Each key of a policy file is one field below, from which its schema and its parser follow. `Policy.from_dict` takes data
that `policy_file` has validated, and needs neither jsonschema nor PyYAML.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rverify.base import keys
from rverify.base.errors import InputError
from rverify.base.keys import (
    AMOUNTS,
    DURATION,
    FLAG,
    MEMORY,
    NAME,
    inline,
    key,
    list_of,
    mapping_of,
    not_blank,
    one_of,
    record,
    whole,
)
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.base.text import quoted, split_names
from rverify.base.units import parse_duration, parse_memory
from rverify.binding.nics import MaxHca, parse_max_hca
from rverify.placement.model.foreign_use import ForeignMemoryLimit, parse_foreign_memory_limit
from rverify.placement.model.users import USER_NAMES, User, UserRule
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu

MODES = ("load", "priority", "pack", "dense")
ORDERS = ("priority", "backlog", "latest-stage", "fair")
SCHEDULING = ("automatic", "semi-automatic", "manual")
_MAX_LIMIT = 1_000_000
_MIN_SESSION_MEMORY = 1 << 20
_NOT_A_HOSTLIST = re.compile(r"[;|*?{}]|[\w\]]\s+\w")


def resource_name(word: str) -> str:
    """Return a GPU resource name in full and in lower case: `AMD` is `amd.com/gpu`."""
    name = word.strip().lower()
    return name if "/" in name else f"{name}.com/gpu"


def parse_ids(value: object) -> IdSet:
    """Read a set of GPU ids from a number, a list, or a string such as `0-1,3`."""
    return IdSet.coerce(value, MAX_DEVICE_ID)


def parse_id_list(value: object) -> tuple[int, ...]:
    """Read GPU ids and keep the order in which they were typed: `2,0-1` is 2, 0, 1."""
    if len(parse_ids(value)) > MAX_GPUS:
        raise InputError(f"lists more than the limit of {MAX_GPUS:,} GPUs")
    text = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    words = re.findall(r"[0-9]+(?:\s*[-\u2013]\s*[0-9]+)?", text)
    ids = tuple(id_ for word in words for id_ in parse_ids(word))
    if len(set(ids)) < len(ids):
        repeated = next(id_ for id_ in ids if ids.count(id_) > 1)
        raise InputError(f"GPU {repeated} is listed twice")
    return ids


def parse_hosts(value: object) -> Hostlist:
    """Read a hostlist, or a list of them. An empty one is refused."""
    hosts = Hostlist.parse(map(str, value) if isinstance(value, list) else str(value))
    if not hosts:
        raise InputError("names no host; leave it out to mean all hosts")
    return hosts


def _check_hosts(value: object) -> None:
    """Refuse text that was meant as several hosts, but that Flux would read as one name: `a;b`, `gpu*`, `gpu{1..4}`."""
    for text in map(str, value if isinstance(value, list) else [value]):
        if _NOT_A_HOSTLIST.search(text):
            raise InputError(f"{quoted(text)} is not a hostlist; write one such as gpu1,gpu2 or gpu[1-4]")
    parse_hosts(value)


def _parse_session_memory(value: object) -> int:
    size = parse_memory(value)
    if size < _MIN_SESSION_MEMORY:
        raise InputError(f"expected a size of at least 1M, such as 1G, not {quoted(value)}")
    return size


def _parse_idle_time(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:  # some would mean "never" by it, and others "at once"
        raise InputError("expected a time above 0, such as 2h. To preempt no idle job, leave the key out")
    return seconds


def _split_entries(entries: Iterable[str]) -> tuple[str, ...]:
    """Return the names in a list, where one entry may hold several."""
    return tuple(name for entry in entries for name in split_names(entry))


# The kinds of value that a policy's keys have. See `base.keys`.
ID_LIST = keys.parsed("ids", parse_id_list, 'GPU ids: 2, "0-1" or [0, 1]', ("integer", "string", "array"))
IDS = not_blank(ID_LIST._replace(parse=parse_ids))
_HOSTLIST = keys.parsed("hosts", parse_hosts, "A hostlist such as gpu[1-4]", ("string", "integer", "array"))
HOSTS = not_blank(keys.checked(_HOSTLIST, "hosts", _check_hosts))
MAX_HCA = keys.parsed("max-hca", parse_max_hca, "inf, closest, or a number of NICs")
LIMIT = not_blank(whole(1, _MAX_LIMIT).described("A limit"))
PRIORITY = whole(-1_000_000_000, 1_000_000_000).described("Higher goes first")
NAME_SET = not_blank(list_of(NAME).then(frozenset))
_NICS = not_blank(list_of(NAME).then(_split_entries).described("Names or patterns of the NICs that jobs may use"))
_FOREIGN_MEMORY = keys.parsed(
    "foreign-memory", parse_foreign_memory_limit, "What other programs may hold of the GPU: 8G or 50%"
)
_SESSION_MEMORY = keys.parsed("session-memory", _parse_session_memory, "The GPU memory of one session, such as 1G")
_IDLE_TIME = not_blank(
    keys.parsed("idle-time", _parse_idle_time, "Preempt a job whose GPUs have been idle this long, such as 2h")
)
_AFFINITY = one_of(("prefer", "require"))
_VARIABLE = keys.matching("^[A-Za-z_][A-Za-z0-9_]*$", "the name of an environment variable")
_TYPE_NAME = keys.matching(r"^(?![0-9]+$)[A-Za-z0-9][A-Za-z0-9._+-]{0,59}$", "a short name such as a100 or rtx4090")
_RESOURCE = keys.matching("^[A-Za-z0-9][A-Za-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9._-]*$", "a name of the form domain/name")


@dataclass(frozen=True)
class GpuMatch:
    """A selection of GPUs by id, model and vendor. A key that is left out matches every GPU."""

    ids: IdSet | None = key(IDS)
    model: str | None = key(not_blank(NAME))
    vendor: str | None = key(not_blank(NAME))

    def matches(self, gpu: Gpu) -> bool:
        """Return whether a GPU meets every key that is given."""
        return (
            (self.ids is None or gpu.id in self.ids)
            and (self.vendor is None or resource_name(self.vendor) == gpu.resource)
            and (self.model is None or _model_matches((gpu.model or "").lower(), self.model.lower()))
        )


@dataclass(frozen=True)
class GpuSettings:
    """The settings that a rule gives GPUs. A field is None if the rule leaves it to an earlier rule or the default."""

    enabled: bool | None = key(not_blank(FLAG))
    max_sessions: int | None = key(LIMIT)
    priority: int | None = key(PRIORITY)
    memory: int | None = key(not_blank(MEMORY))
    job_types: frozenset[str] | None = key(NAME_SET)
    type_name: str | None = key(_TYPE_NAME.described("The GPU's Type= in Slurm"))
    max_foreign_memory: ForeignMemoryLimit | None = key(_FOREIGN_MEMORY)
    session_memory: int | None = key(not_blank(_SESSION_MEMORY))


@dataclass(frozen=True)
class GpuRule:
    """An entry under a node rule's `gpus`: a selection of GPUs, and their settings."""

    match: GpuMatch = inline(GpuMatch)
    settings: GpuSettings = inline(GpuSettings)


def settings_of_gpu(gpu: Gpu, rules: Iterable[GpuRule]) -> GpuSettings:
    """Return what these rules set for a GPU. Later rules override earlier ones.

    A `session_memory` sets `max_sessions` too, unless the same or a later rule does, or the memory is not known.
    """
    layers = [rule.settings for rule in rules if rule.match.matches(gpu)]
    settings = keys.last_wins(GpuSettings, layers)
    memory = gpu.memory if settings.memory is None else settings.memory
    if not (settings.session_memory and memory):
        return settings
    deciding = next(layer for layer in reversed(layers) if layer.max_sessions or layer.session_memory)
    if deciding.max_sessions:
        return settings
    sessions = max(memory // settings.session_memory, 1)
    return replace(settings, max_sessions=min(sessions, _MAX_LIMIT))


@dataclass(frozen=True)
class NodeSettings:
    """The settings that a rule gives nodes. A field is None if the rule leaves it to an earlier rule or the default."""

    weight: int | None = key(PRIORITY)
    group: str | None = key(NAME)
    max_sessions: int | None = key(LIMIT)
    job_types: frozenset[str] | None = key(NAME_SET)
    nics: tuple[str, ...] | None = key(_NICS)


@dataclass(frozen=True)
class NodeRule:
    """An entry under the policy's `nodes`. Without `hosts`, it applies to every node."""

    hosts: Hostlist | None = key(HOSTS)
    settings: NodeSettings = inline(NodeSettings)
    resources: Mapping[str, int] = key(AMOUNTS, {})
    gpus: tuple[GpuRule, ...] = key(list_of(record(GpuRule)), ())

    def applies_to(self, host: str) -> bool:
        """Return whether the rule is for this host. `gpu1` also names the host gpu1.example.org."""
        return self.hosts is None or host in self.hosts or host.partition(".")[0] in self.hosts


@dataclass(frozen=True)
class JobType:
    """An entry under the policy's `job_types`: the limits and preferences for jobs of one type."""

    stage: int = -1  # its position among the policy's job types; the order `latest-stage` sorts by it
    max_per_node: int | None = key(LIMIT)
    max_sessions: int | None = key(LIMIT.described("On each GPU"))
    gpus: IdSet | None = key(IDS)
    gpu_preference: tuple[int, ...] = key(ID_LIST, ())
    mode: str | None = key(one_of(MODES))
    priority: int = key(PRIORITY, 0)
    affinity: str | None = key(_AFFINITY)
    users: frozenset[str] | None = key(USER_NAMES)

    def is_open_to(self, user: User) -> bool:
        """Return whether this user may submit jobs of the type."""
        return self.users is None or not self.users.isdisjoint(user.spellings)


@dataclass(frozen=True)
class GpuResource:
    """An entry under the policy's `gpu_resources`: the GPUs that a job gets if it asks for that name."""

    match: GpuMatch = inline(GpuMatch)
    variable: str | None = key(_VARIABLE)
    memory_resource: str | None = key(_RESOURCE)


@dataclass(frozen=True)
class Enforcement:
    """The policy's `enforce`: what is done to hold jobs to what they booked. All of it is off unless it is set."""

    devices: bool = key(not_blank(FLAG.described("A job of `run` can open only its own GPUs")), False)
    gpu_memory: bool = key(not_blank(FLAG.described("End a job that stays over its booking")), False)
    idle: float | None = key(_IDLE_TIME)


def _number_the_stages(types: Mapping[str, JobType]) -> dict[str, JobType]:
    return {name: replace(job_type, stage=stage) for stage, (name, job_type) in enumerate(types.items())}


_UNTYPED = JobType()
_JOB_TYPES = mapping_of(record(JobType)).then(_number_the_stages).described("In stage order")


@dataclass(frozen=True)
class Policy:
    """The limits and preferences under which jobs are placed.

    Build one with `load_policy` or `parse_policy`. `Policy()` is the default, with one session on each GPU.
    """

    mode: str = key(one_of(MODES), "load")
    max_hca_per_gpu: MaxHca = key(MAX_HCA, "inf")
    nodes: tuple[NodeRule, ...] = key(list_of(record(NodeRule)), ())
    job_types: Mapping[str, JobType] = key(_JOB_TYPES, {})
    gpu_resources: Mapping[str, GpuResource] = key(mapping_of(record(GpuResource), _RESOURCE.then(str.lower)), {})
    order: str = key(one_of(ORDERS), "priority", under="queue")
    scheduling: str = key(one_of(SCHEDULING), "automatic", under="queue")
    affinity: str = key(_AFFINITY, "prefer", under="queue")
    max_wait: float = key(DURATION, 86400, under="queue")
    backfill_depth: int = key(whole(0, 1_000_000).described("Blocked requests to look past"), 1000, under="queue")
    # The keys and values from which it was built. This is the form in which a policy is stored and merged.
    data: Mapping[str, Any] = field(default_factory=lambda: {"version": 1}, compare=False, repr=False)
    # New keys go below, since callers may give the fields above by position.
    mps_threads: bool = key(FLAG.described("Cap a shared job's MPS threads at its sessions over the limit"), False)
    users: tuple[UserRule, ...] = key(list_of(record(UserRule)).described("Later rules override earlier ones"), ())
    default_sessions: int | None = key(LIMIT.described("On each GPU, for a job that names no share of its own"))
    enforce: Enforcement = key(record(Enforcement), Enforcement())

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Policy:
        """Build a policy from data that has been validated already, such as a stored policy's `data`."""
        if data.get("version", 1) != 1:
            raise InputError(f"the stored policy has version {data['version']!r}; upgrade rverify to read it")
        policy: Policy = record(Policy).parse(data)
        return replace(policy, data={"version": 1, **data})

    def overlaid(self, overlay: Mapping[str, Any]) -> Policy:
        """Return this policy overridden by `overlay`, which holds flags or live settings written as a policy."""
        return Policy.from_dict(merged(self.data, overlay)) if overlay else self

    @property
    def has_session_memory(self) -> bool:
        """Return whether any rule sets a `session_memory`."""
        return any(gpu_rule.settings.session_memory for rule in self.nodes for gpu_rule in rule.gpus)

    def job_type(self, name: str | None) -> JobType:
        """Return the settings of a job type, or the defaults for None or a name that the policy does not have."""
        return self.job_types.get(name, _UNTYPED) if name else _UNTYPED


def merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data of policy `base`, overridden by `overlay`.

    Mappings are merged key by key. The overlay's rules for nodes and users go after those of `base`, so that they win.
    Any other value is replaced.
    """
    result = dict(base)
    for name, value in overlay.items():
        if isinstance(value, Mapping):
            result[name] = merged(base.get(name, {}), value)
        elif name in ("nodes", "users"):
            result[name] = [*base.get(name, ()), *value]
        else:
            result[name] = value
    return result


def _model_matches(model: str, pattern: str) -> bool:
    # PCI names have brackets in them, so a pasted name must match as it stands.
    return model == pattern or fnmatch.fnmatchcase(model, pattern)
