"""Parse what `scontrol show node` prints."""

from __future__ import annotations

import re
from typing import NamedTuple

from rverify.plugins.slurm.conf.node_lines import GresEntry, parse_gres_entries
from rverify.plugins.slurm.conf.releases import Release

REASON_PREFIX = "rverify: "  # starts the reason of every drain by the hooks

_RECORD_START = re.compile(r"^(?=NodeName=)", re.MULTILINE)
_FIELD = re.compile(r"(?<!\S)(\w+)=(\S*)")
_FREE_TEXT = re.compile(r"^\s+(?:Reason|Comment|Extra)=", re.MULTILINE)
_REASON = re.compile(r"^\s+Reason=(.*?)(?: \[[^\[\]\s]+@[^\[\]]+\])?$", re.MULTILINE)  # without its [user@time]
_UNAVAILABLE_STATES = frozenset({"DRAIN", "DOWN", "FAIL", "INVALID_REG", "FUTURE", "NOT_RESPONDING"})


class SlurmNode(NamedTuple):
    """A node as the controller has it."""

    host: str
    states: frozenset[str]  # the base state and its flags, such as IDLE and DRAIN
    reason: str | None
    sockets: int
    cores_per_socket: int
    threads: int  # per core
    cpus: int
    weight: int
    gres: tuple[GresEntry, ...]
    partitions: tuple[str, ...]
    release: Release | None  # of its slurmd, once that has registered
    hostname: str = ""  # NodeHostName, which is what the machine calls itself

    @property
    def cpus_per_core(self) -> int:
        """The number of Slurm's CPUs in a core: its threads, or 1 where the site has Slurm count cores."""
        return max(self.cpus // (self.sockets * self.cores_per_socket), 1)

    @property
    def is_drained_by_us(self) -> bool:
        """True if rverify's hooks have drained the node."""
        return "DRAIN" in self.states and (self.reason or "").startswith(REASON_PREFIX)

    @property
    def is_unavailable(self) -> bool:
        """True if the node takes no new job."""
        return bool(self.states & _UNAVAILABLE_STATES)

    def gres_count(self, *names: str) -> int:
        """Return the node's total count of the GRES with these names, whatever their types."""
        return sum(entry.amount for entry in self.gres if entry.name in names)


def parse_nodes(text: str) -> dict[str, SlurmNode]:
    """Return the nodes in the output of `scontrol show node`, by name."""
    records = _RECORD_START.split(text)[1:]
    return {node.host: node for node in map(_parse_node, records)}


def _parse_node(record: str) -> SlurmNode:
    # An operator's own text may look like fields, so reading stops before it, and the first field of a name wins.
    fields = dict(reversed(_FIELD.findall(_FREE_TEXT.split(record)[0])))

    def number(name: str, minimum: int = 1) -> int:
        return max(int(fields[name]), minimum) if fields.get(name, "").isdigit() else 1

    state = fields.get("State", "")
    states = set(re.findall("[A-Z_]+", state))
    if "*" in state:
        states.add("NOT_RESPONDING")
    reason = _REASON.search(record)
    version = re.match(r"([0-9]+)\.([0-9]+)", fields.get("Version", ""))
    return SlurmNode(
        host=fields["NodeName"],
        states=frozenset(states),
        reason=reason[1] if reason else None,
        sockets=number("Sockets"),
        cores_per_socket=number("CoresPerSocket"),
        threads=number("ThreadsPerCore"),
        cpus=number("CPUTot"),
        weight=number("Weight", minimum=0),
        gres=parse_gres_entries(fields.get("Gres", ""))[0],
        partitions=tuple(name for name in fields.get("Partitions", "").split(",") if name),
        release=Release(int(version[1]), int(version[2])) if version else None,
        hostname=fields.get("NodeHostName", ""),
    )
