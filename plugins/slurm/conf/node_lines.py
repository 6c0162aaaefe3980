"""Parse the NodeName lines of slurm.conf: each node's sockets, cores and CPUs, and the GRES that it declares."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.plugins.slurm.conf.counts import parse_count, parse_number
from rverify.plugins.slurm.conf.hostnames import MAX_NAMES, expand
from rverify.plugins.slurm.conf.lines import Line

_MAX_COUNT = 65535  # of sockets, cores or CPUs
_SOCKET_SUFFIX = re.compile(r"\([^()]*\)")  # as in gpu:4(S:0-1), which scontrol prints
_ONE_BEFORE_THE_TYPE = re.compile(r"gpu:1:([^:0-9][^:]*)")


class GresEntry(NamedTuple):
    """One entry of Gres=, such as gpu:a100:4. Slurm compares its name and type with their letter case."""

    name: str
    type: str | None
    amount: int

    def __str__(self) -> str:
        return f"{self.name_and_type}:{self.amount}"

    @property
    def name_and_type(self) -> str:
        """Return the entry without its count: `gpu:a100` for `gpu:a100:4`."""
        return f"{self.name}:{self.type}" if self.type else self.name


class NodeLine(NamedTuple):
    """The values of a NodeName line, with those that NodeName=DEFAULT and Slurm's own defaults fill in."""

    line: Line
    sockets: int
    cores_per_socket: int
    threads: int  # per core
    cpus: int
    gres: tuple[GresEntry, ...]
    invalid_gres: tuple[str, ...] = ()  # entries of Gres= that are not NAME[:TYPE][:COUNT]

    @property
    def gpu_with_count_first(self) -> str | None:
        """Return the entry of Gres= for the node's only GPU, if that is written like gpu:1:a100."""
        match = _only_gpu_with_count_first(self.line.values.get("gres", ""))
        return match[0] if match else None

    @property
    def cores(self) -> int:
        """Return the number of cores on all sockets together."""
        return self.sockets * self.cores_per_socket

    def entries_by_type(self, name: str) -> list[GresEntry]:
        """Return one entry for each type of a GRES, with its counts added up, in the order of Gres=."""
        amounts: dict[str | None, int] = {}
        for entry in self.gres:
            if entry.name == name:
                amounts[entry.type] = amounts.get(entry.type, 0) + entry.amount
        return [GresEntry(name, type_, amount) for type_, amount in amounts.items()]

    def total(self, name: str) -> int:
        """Return the count that Gres= declares of a GRES, over all of its types."""
        return sum(entry.amount for entry in self.gres if entry.name == name)


def read_nodes(lines: Sequence[Line]) -> Iterator[tuple[str, NodeLine]]:
    """Yield each host of the NodeName lines with its line. The hosts of one line all get the same object."""
    defaults: dict[str, str] = {}
    host_count = 0
    for line in lines:
        if line.first_key != "nodename":
            continue
        hostlist = line.values["nodename"]
        if hostlist.upper() == "DEFAULT":
            defaults.update(line.values)
            continue
        node = _parse_node(line._replace(values={**defaults, **line.values}))
        try:
            hosts = expand(hostlist, MAX_NAMES - host_count)
        except InputError as error:
            raise line.error(error.message) from None
        if not hosts or "=" in hostlist:
            raise line.error(f"NodeName must name hosts, not {quoted(hostlist)}")
        host_count += len(hosts)
        for host in hosts:
            yield host, node


def parse_gres_entries(text: str) -> tuple[tuple[GresEntry, ...], tuple[str, ...]]:
    """Return the valid entries of a Gres= value, and the text of those that Slurm would drop or misread."""
    if swapped := _only_gpu_with_count_first(text):
        text = text.replace(swapped[0], f"gpu:{swapped[1]}:1")
    valid = []
    invalid = []
    for written in _SOCKET_SUFFIX.sub("", text).split(","):
        if entry := _parse_entry(written):
            valid.append(entry)
        elif written:
            invalid.append(written)
    return tuple(valid), tuple(dict.fromkeys(invalid))


def _only_gpu_with_count_first(text: str) -> re.Match[str] | None:
    """Match an entry like gpu:1:a100, if a Gres= value has no other GPU.

    Slurm reads that as one GPU with the two types `1` and `a100`, which works. Beside other GPUs, the node is invalid.
    """
    gpu_entries = [entry for entry in text.split(",") if entry.partition(":")[0] == "gpu"]
    return _ONE_BEFORE_THE_TYPE.fullmatch(gpu_entries[0]) if len(gpu_entries) == 1 else None


def _parse_entry(text: str) -> GresEntry | None:
    """Parse NAME[:TYPE][:no_consume][:COUNT]. Return None if the text has another form."""
    name, *parts = text.split(":")
    has_count = bool(parts) and parts[-1][:1].isdigit()
    amount = parse_count(parts.pop()) if has_count else 1
    types = [part for part in parts if part.lower() != "no_consume"]
    if amount is None or len(types) > 1 or types == [""] or not name:
        return None
    return GresEntry(name, types[0] if types else None, amount)


def _parse_node(line: Line) -> NodeLine:
    cores_per_socket = _number(line, "corespersocket", default=1)
    threads = _number(line, "threadspercore", default=1)
    boards = _number(line, "boards", default=1)
    cpus = _number(line, "cpus", default=_number(line, "procs", default=0))

    # Without Sockets=, Slurm derives the sockets from CPUs= if that divides evenly, and else assumes one per board.
    cpus_per_socket = cores_per_socket * threads
    implied_sockets = cpus // cpus_per_socket if cpus and cpus % cpus_per_socket == 0 else boards
    sockets = _number(line, "sockets", default=implied_sockets)
    if "socketsperboard" in line.values:
        sockets = _number(line, "socketsperboard", default=1) * boards

    # CPUs= may count sockets or cores. Slurm replaces any other value with the number of threads.
    if cpus not in (sockets, sockets * cores_per_socket):
        cpus = sockets * cpus_per_socket

    gres, invalid_gres = parse_gres_entries(line.values.get("gres", ""))
    return NodeLine(line, sockets, cores_per_socket, threads, cpus, gres, invalid_gres)


def _number(line: Line, key: str, default: int) -> int:
    text = line.values.get(key)
    if text is None:
        return default
    number = parse_number(text)
    if number is None or number > _MAX_COUNT:
        hint = "; Slurm reads a leading 0 as octal" if text.startswith("0") else ""
        raise line.error(f"{key} must be a positive number, not {quoted(text)}{hint}")
    return max(number, 1)  # Slurm treats 0 as 1
