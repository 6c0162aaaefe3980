"""What `slurm install` tells the hooks, in `hooks.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError

JOB_MUST_NOT_RUN = 42  # the Prolog's script turns this status, and no other, into a failure
_VERSION = 1


class HookSettings(NamedTuple):
    state_dir: str = "/run/rverify"
    log: str = "/var/log/rverify-slurm.log"
    topology: str | None = None
    policy: str | None = None
    max_hca_per_gpu: str | int | None = None
    drain: bool = True
    timeout: int = 30
    conf: str = ""  # slurm.conf
    path: str = ""  # where to look for scontrol

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **self._asdict()}, indent=2) + "\n"

    @classmethod
    def load(cls, path: str) -> HookSettings:
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored.pop("version") <= _VERSION:
                return cls(**stored)
            cause = "written by a newer rverify"
        except (ValueError, TypeError, KeyError, AttributeError):
            cause = "it is damaged"
        raise InputError(f"{cause}; run `rverify slurm install` again", path)
