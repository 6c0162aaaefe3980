"""Read and write the comments at the end of rverify-nodes.conf, which record for each host what came from rverify.

    #rverify: {"version": 1, "hosts": "gpu[1-2]", "chosen": {"realmemory": "128450"}, "gres": ["gpu:a100"]}

A later run may change a value that rverify chose, and keeps all others. `install` reads the policy's NICs and the
memory of a shard from here.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import read_bytes
from rverify.base.limits import MAX_XML_BYTES
from rverify.plugins.slurm.conf.hostnames import compress, expand

NODES_FILE = "rverify-nodes.conf"
RECORD_MARK = "#rverify: "
_VERSION = 1


class GpuMemory(NamedTuple):
    """The memory of a GPU that has shards, and that of one shard. Each is in bytes, or None if it is not known."""

    id: int
    memory: int | None
    session_memory: int | None


class HostRecord(NamedTuple):
    """What rverify chose for one host, and what `install` needs of the policy. Field names are stored keys."""

    chosen: Mapping[str, str]  # values of the NodeName line, by key in lower case
    gres: tuple[str, ...]  # entries of its Gres=, without their counts
    nics: tuple[str, ...] | None = None
    max_hca_per_gpu: str | int | None = None
    gpu_memory: tuple[GpuMemory, ...] | None = None  # only for a host that has a session_memory

    def to_json(self) -> dict[str, object]:
        """Return the fields as they are stored, without those that are None."""
        return {key: value for key, value in self._asdict().items() if value is not None}


def read_records(path: str) -> dict[str, HostRecord]:
    """Return each host's record. There are none if the file is absent, or from a version of rverify without them."""
    data = read_bytes(path, MAX_XML_BYTES) if os.path.exists(path) else b""
    records: dict[str, HostRecord] = {}
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        if not line.startswith(RECORD_MARK):
            continue
        try:
            stored = json.loads(line.removeprefix(RECORD_MARK))
            is_newer = stored["version"] > _VERSION
            if not is_newer:
                records.update(dict.fromkeys(expand(stored["hosts"]), _from_json(stored)))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError("this record is damaged; delete the line and run gres-conf again", path, number) from None
        if is_newer:
            raise InputError("a newer rverify wrote this record; upgrade this one", path, number)
    return records


def record_lines(records: Mapping[str, HostRecord]) -> Iterator[str]:
    """Yield one comment for each group of hosts that have the same record."""
    hosts_by_record: dict[str, list[str]] = {}
    for host, record in records.items():
        hosts_by_record.setdefault(json.dumps(record.to_json(), sort_keys=True), []).append(host)
    hostlists = {compress(hosts): record for record, hosts in hosts_by_record.items()}
    for hosts, record_text in sorted(hostlists.items()):
        yield RECORD_MARK + json.dumps({"version": _VERSION, "hosts": hosts, **json.loads(record_text)})


def _from_json(stored: Mapping[str, Any]) -> HostRecord:
    nics = _names(stored["nics"]) if "nics" in stored else None
    gpu_memory = tuple(map(_gpu_memory, stored["gpu_memory"])) if "gpu_memory" in stored else None
    return HostRecord(dict(stored["chosen"]), _names(stored["gres"]), nics, stored.get("max_hca_per_gpu"), gpu_memory)


def _gpu_memory(stored: Any) -> GpuMemory:
    gpu = GpuMemory(*stored)
    if gpu.id is None or not all(number is None or (type(number) is int and number >= 0) for number in gpu):
        raise TypeError("expected an id and two sizes")
    return gpu


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise TypeError("expected a list of names")
    return tuple(value)
