"""Read and write rverify's record under `R.scheduling`: the details of an allocation that `R_lite` cannot express.

    "scheduling": {"writer": "fluxion:jgf_shorthand", "rverify": {
        "version": 1,
        "type": "pc2", "affinity": "sector-7", "resource": "nvidia.com/gpu", "max_hca_per_gpu": "closest",
        "hosts": {"node3": [{
            "gpus": [{"id": 2, "sessions": 1, "max_sessions": 18, "memory": 6442450944, "nics": ["mlx5_1"],
                      "pci": "0000:af:00.0", "uuid": "GPU-5e1f...", "model": "Tesla T4", "local": true}],
            "resources": {"scratch": 483183820800}}]}}}

Flux rejects a GPU that is in two jobs' `R_lite`, so a shared GPU (one with `sessions`) is listed only here. A whole GPU
is listed in both. Keys without a value are left out, and so is the whole record when a job holds only cores.
Flux's job manager removes `scheduling` from the R that it passes on, so only the R in the KVS has the record.

If a job has a node whole but some of its GPUs are out of service, the node's entry also has
`"missing": [{"id": 1, "reason": "drained: ECC errors"}]`.

The record is added to the site's own `R.scheduling`. Fluxion refuses to start on a `writer` that it does not know, and
expects a `graph` if there is no `writer`. So where the site gives neither, the writer is "fluxion:jgf_shorthand", which
makes Fluxion read `R_lite`. Records that name `rverify` as their writer are read too.

Nesting renumbers ranks but keeps their order, so nodes are keyed by hostname. A host can run several brokers: its list
has one entry for each time that it appears in the job's nodelist, in that order. GPU ids are those of the instance's R.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted

VERSION = 1
KEY = "rverify"
_NO_GRAPH_WRITER = "fluxion:jgf_shorthand"


class GpuShare(NamedTuple):
    """A job's part of one GPU. `sessions` is None when the job has all of it."""

    id: int
    sessions: int | None = None
    max_sessions: int | None = None
    memory: int | None = None  # bytes
    nics: tuple[str, ...] = ()  # empty when the job may use all
    variable: str | None = None  # the environment variable that selects this GPU, if the policy names one
    caps_threads: bool = False  # MPS limits the job to its fraction of the GPU's threads
    slots: int = 1  # the job's slots on this GPU; `sessions` and `memory` are totals over them


class GpuRecord(NamedTuple):
    """The identity of a job's GPU, which outlasts a renumbering, and whether one of the job's cores was next to it."""

    pci: str | None = None
    partition: int | None = None
    uuid: str | None = None
    model: str | None = None
    local: bool | None = None


class MissingGpu(NamedTuple):
    """A GPU that a job did not get, although it has the node whole."""

    id: int
    reason: str


class NodeShare(NamedTuple):
    """A job's GPUs and counted resources on one broker rank."""

    host: str
    gpus: tuple[GpuShare, ...] = ()
    resources: Mapping[str, int] = {}
    records: Mapping[int, GpuRecord] = {}  # by GPU id
    missing: tuple[MissingGpu, ...] = ()


class JobShare(NamedTuple):
    """The whole record of one job. `nodes` is in the order of the job's nodelist."""

    nodes: tuple[NodeShare, ...]
    type: str | None = None  # the job's type in the policy
    affinity: str | None = None  # its affinity key
    resource: str | None = None  # the named GPU resource that it asked for
    max_hca_per_gpu: str | int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `R.scheduling.rverify`."""
        hosts: dict[str, list[dict[str, Any]]] = {}
        for node in self.nodes:
            gpus = [_gpu_entry(gpu, node.records.get(gpu.id, GpuRecord())) for gpu in node.gpus]
            missing = [gpu._asdict() for gpu in node.missing]
            entry = {"gpus": gpus, "resources": dict(node.resources), "missing": missing}
            hosts.setdefault(node.host, []).append(_without_blanks(entry))
        labels = {name: getattr(self, name) for name in _LABELS}
        return {"version": VERSION, **_without_blanks(labels), "hosts": hosts}

    @classmethod
    def from_dict(cls, record: Any, nodelist: Iterable[str]) -> JobShare:
        """Read the value of `R.scheduling.rverify`, giving one `NodeShare` for each host in `nodelist`."""
        try:
            if _whole_number(record["version"], "version") > VERSION:
                raise InputError(
                    f"version {record['version']} is newer than this rverify reads ({VERSION}); upgrade rverify",
                    source=_SOURCE,
                )
            nodes = tuple(_read_nodes(record["hosts"], nodelist))
            return cls(nodes, **{name: record.get(name) for name in _LABELS})
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"malformed record ({error!r})", source=_SOURCE) from error


_LABELS = JobShare._fields[1:]  # all but `nodes`
_COUNTS = ("sessions", "max_sessions", "memory", "slots")
_SOURCE = f"R.scheduling.{KEY}"


def read_share(scheduling: Any, nodelist: Iterable[str]) -> JobShare | None:
    """Return rverify's record from the `scheduling` value of a job's R, or None when it has none."""
    if not isinstance(scheduling, Mapping) or KEY not in scheduling:
        return None
    return JobShare.from_dict(scheduling[KEY], nodelist)


def with_share(site_scheduling: Any, share_record: Mapping[str, Any] | None) -> Any:
    """Return a job's `scheduling`: the instance's, with `share_record` from `JobShare.to_dict` added if given."""
    site = without_share(site_scheduling)
    if share_record is None:
        return site
    if not isinstance(site, Mapping):
        site = {}
    default_writer = {} if "graph" in site else {"writer": _NO_GRAPH_WRITER}
    return {**default_writer, **site, KEY: share_record}


def without_share(scheduling: Any) -> Any:
    """Return what the site put in `scheduling`, or None if all of it is ours."""
    if not isinstance(scheduling, Mapping) or KEY not in scheduling:
        return scheduling
    writer_is_ours = "graph" not in scheduling and scheduling.get("writer") in (KEY, _NO_GRAPH_WRITER)
    ours = (KEY, "writer") if writer_is_ours else (KEY,)
    return {key: value for key, value in scheduling.items() if key not in ours} or None


def _read_nodes(hosts: Mapping[str, list[Any]], nodelist: Iterable[str]) -> Iterator[NodeShare]:
    """Yield a share for each host of the nodelist. A host that appears again takes its next entry."""
    remaining = {host: iter(entries) for host, entries in hosts.items()}
    for host in nodelist:
        entry: Any = next(remaining[host], {}) if host in remaining else {}
        resources = {name: _whole_number(amount, name) for name, amount in entry.get("resources", {}).items()}
        gpus = []
        records = {}
        for gpu_entry in entry.get("gpus", ()):
            gpu = _read_gpu(gpu_entry)
            gpus.append(gpu)
            record = GpuRecord(*map(gpu_entry.get, GpuRecord._fields))
            if record != GpuRecord():
                records[gpu.id] = record
        missing = [MissingGpu(_whole_number(gpu["id"], "id"), str(gpu["reason"])) for gpu in entry.get("missing", ())]
        yield NodeShare(host, tuple(gpus), resources, records, tuple(missing))


def _gpu_entry(gpu: GpuShare, record: GpuRecord) -> dict[str, Any]:
    """Return one GPU's object, which has the fields of both records. `local` is kept when it is false."""
    share = {**gpu._asdict(), "nics": list(gpu.nics), "slots": gpu.slots if gpu.slots > 1 else None}
    identity = {name: value for name, value in zip(record._fields, record) if value is not None}
    return {**_without_blanks(share), **identity}


def _read_gpu(entry: Mapping[str, Any]) -> GpuShare:
    counts = {name: _whole_number(entry[name], name) for name in _COUNTS if name in entry}
    return GpuShare(
        _whole_number(entry["id"], "id"),
        nics=tuple(entry.get("nics", ())),
        variable=entry.get("variable"),
        caps_threads=bool(entry.get("caps_threads")),
        **counts,
    )


def _whole_number(value: Any, name: str) -> int:
    """Return `value` as an integer that is not negative, or raise an error that calls it `name`."""
    try:
        if float(value).is_integer() and int(value) >= 0:
            return int(value)
    except (OverflowError, TypeError, ValueError):
        pass
    raise InputError(f"{quoted(name)} must be a whole number that is not negative, not {quoted(value)}", source=_SOURCE)


def _without_blanks(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys whose values are None, False or empty. The number 0 stays."""
    return {name: value for name, value in fields.items() if value or type(value) is int}
