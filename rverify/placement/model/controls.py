"""What an operator has changed by hand. It outlives the scheduler, as versioned JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rverify.base.errors import InputError

_VERSION = 1


@dataclass
class Controls:
    """Nodes are named by host, and GPUs by their id as text, so that this is plain JSON."""

    paused: bool = False
    drained_nodes: dict[str, str] = field(default_factory=dict)  # host: reason
    drained_gpus: dict[str, dict[str, str]] = field(default_factory=dict)  # host: {id: reason}
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)  # id: {held, released, pin: {hosts, gpus}}
    settings: dict[str, Any] = field(default_factory=dict)  # written as a policy, and laid over the configured one

    def to_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Controls:
        if data.get("version") != _VERSION:
            raise InputError(f"the stored controls have version {data.get('version')!r}; upgrade rverify to read them")
        return cls(**{key: value for key, value in data.items() if key != "version"})
