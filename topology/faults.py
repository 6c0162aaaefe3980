"""Something wrong on one node. Masks, drivers and checks all report this; `verify` adds the ranks."""

from __future__ import annotations

from typing import NamedTuple

from rverify.rspec.idset import IdSet

ERROR, WARNING = "error", "warning"


class Fault(NamedTuple):
    """`code` is stable, and `ids` are the cores or GPUs that it is about."""

    code: str
    severity: str
    ids: IdSet
    detail: str

    @property
    def line(self) -> str:
        return f"{self.code}: {' '.join(self.detail.split())}"
