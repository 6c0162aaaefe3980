"""What a check reports, as data."""

from __future__ import annotations

from typing import Any, NamedTuple

from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR as ERROR
from rverify.topology.faults import WARNING as WARNING
from rverify.topology.faults import Fault as Fault


class Finding(NamedTuple):
    """A fault, and the ranks that have it. `code` is stable; `ids` are the cores, GPUs or ranks that it is about."""

    code: str
    severity: str
    ranks: IdSet
    ids: IdSet
    message: str

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "ranks": str(self.ranks), "ids": str(self.ids)}


class Allocation(NamedTuple):
    """What some ranks hold, in whole-node numbering. `pus` is None without the node's topology."""

    ranks: IdSet
    hosts: Hostlist
    cores: IdSet
    pus: IdSet | None
    gpus: IdSet

    def to_dict(self) -> dict[str, Any]:
        return {name: None if value is None else str(value) for name, value in self._asdict().items()}


class Report(NamedTuple):
    allocation: tuple[Allocation, ...] = ()
    findings: tuple[Finding, ...] = ()
    chain: tuple[str, ...] = ()  # the jobs that a live check went through, outermost first

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == ERROR)

    @property
    def ok(self) -> bool:
        """Whether there is no error. Warnings do not count."""
        return not self.errors

    def with_findings(self, *more: Finding) -> Report:
        """With more findings; errors come first."""
        ordered = sorted(dict.fromkeys((*self.findings, *more)), key=lambda finding: finding.severity != ERROR)
        return self._replace(findings=tuple(ordered))

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "allocation": [entry.to_dict() for entry in self.allocation],
            "findings": [finding.to_dict() for finding in self.findings],
            **({"chain": list(self.chain)} if self.chain else {}),
        }
