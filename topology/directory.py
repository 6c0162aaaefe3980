"""A directory of `HOST.xml` files. Dumps that differ only in what identifies a host are parsed once."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import FilePath
from rverify.base.text import natural_key
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology, read_xml

_MOST_KINDS = 256  # each keeps its XML in memory

# Whatever these patterns do not match is compared as it is, so an unforeseen difference only costs a parse.
_UUID = re.compile(r'(UUID" value="(?:GPU-|MIG-)?)([0-9a-f-]*[1-9a-f][0-9a-f-]*)(?=")')
_UNREAD = re.compile(
    r'<(?:info name="(?:HostName|\w*Serial\w*|\w*GUID|Port\d+GID\d+|XGMIHiveID|DMI\w+|OS\w+|LinuxCgroup)"|page_type) '
    r"[^<>]*/>"
)
_MAC_ADDRESS = re.compile(r'"Address" value="(?:[0-9a-f]{2}:){5}[0-9a-f]{2}"')
_INFINIBAND_ADDRESS = re.compile(r'"Address" value="(?:[0-9a-f]{2}:){19}[0-9a-f]{2}"')
_ASSIGNED_LID = re.compile(r'LID" value="0x[1-9a-f][0-9a-f]*"')
_HOST_MEMORY = re.compile(r'(<object type="NUMANode"(?![^<>]*GPUMemory)[^<>]* local_memory=")([0-9]{1,18})(?=")')


class _Dump(NamedTuple):
    """A dump, split into what like nodes share and what is one host's own."""

    shared: str
    uuids: list[str]
    memory: int

    @classmethod
    def of(cls, xml: str) -> _Dump:
        uuids: dict[str, int] = {}
        memory = 0

        def without_uuid(found: re.Match[str]) -> str:
            return f"{found[1]}#{uuids.setdefault(found[2], len(uuids))}"

        def without_memory(found: re.Match[str]) -> str:
            nonlocal memory
            memory += int(found[2])
            return f"{found[1]}#{int(found[2]) > 0}"

        xml = _UNREAD.sub("", xml)
        xml = _INFINIBAND_ADDRESS.sub("#infiniband", _MAC_ADDRESS.sub("#mac", _ASSIGNED_LID.sub("#lid", xml)))
        xml = _HOST_MEMORY.sub(without_memory, _UUID.sub(without_uuid, xml))
        return cls(xml, list(uuids), memory)


class _Parsed(NamedTuple):
    dump: _Dump
    topology: Topology

    def adapted_to(self, other: _Dump) -> Topology:
        """The topology of a like dump."""
        theirs, topology = dict(zip(self.dump.uuids, other.uuids)), self.topology

        def renamed(uuid: str) -> str:
            bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
            return uuid.removesuffix(bare) + theirs.get(bare, bare)

        gpus = topology.gpus
        if other.uuids != self.dump.uuids:
            gpus = tuple(replace(gpu, uuid=renamed(gpu.uuid)) if gpu.uuid else gpu for gpu in gpus)
        memory = topology.memory and topology.memory + other.memory - self.dump.memory
        return replace(topology, gpus=gpus, memory=memory)


class TopologyDirectory(Mapping[str, Topology]):
    """The topologies in a directory of `HOST.xml` files, each read when it is first asked for."""

    def __init__(self, path: FilePath) -> None:
        self.path = os.fspath(path)
        try:
            names = [name for name in os.listdir(path) if name.lower().endswith(".xml") and name[0] != "."]
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}", self.path) from None
        if not names:
            raise InputError("has no HOST.xml files; make each with: lstopo --of xml $(hostname).xml", self.path)
        self._files = {name[:-4]: os.path.join(path, name) for name in sorted(names, key=natural_key)}
        self._parsed: dict[str, _Parsed] = {}
        self._types: dict[object, Topology] = {}
        self._loaded: dict[str, Topology] = {}

    def __getitem__(self, host: str) -> Topology:
        if host not in self._loaded:
            self._loaded[host] = replace(self._read(self._files[host]), host=host)
        return self._loaded[host]

    def __contains__(self, host: object) -> bool:
        return host in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def _read(self, path: str) -> Topology:
        xml = read_xml(path)
        dump = _Dump.of(xml)
        if dump.shared in self._parsed:
            return self._parsed[dump.shared].adapted_to(dump)
        topology = parse_topology(xml, path)
        alike = self._types.setdefault(topology.node_type, topology)
        topology = replace(topology, cores=alike.cores, nics=alike.nics)
        if len(self._parsed) < _MOST_KINDS:
            self._parsed[dump.shared] = _Parsed(dump, topology)
        return topology
