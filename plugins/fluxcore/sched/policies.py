"""Which policy is in force: the configured one, else the enclosing instance's, else the default."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from rverify.placement.model.policy import Policy
from rverify.plugins.fluxcore.config import read_config, validated_policy


class PolicySource:
    """A change that fails leaves everything as it was."""

    def __init__(self, flux_config: Mapping[str, Any], inherited: Mapping[str, Any] | None) -> None:
        self._inherited = inherited or {}
        self.config = read_config({})
        self.policy = Policy.from_dict(self._inherited)
        self._stamp: object = None
        self.reconfigure(flux_config)

    def reconfigure(self, flux_config: Mapping[str, Any]) -> None:
        config = read_config(flux_config)
        if config.policy_file or config[2:4] != self.config[2:4]:
            stamp, data = _stamp(config.policy_file), validated_policy(config)
            self.policy, self._stamp = Policy.from_dict(self._inherited if data is None else data), stamp
        self.config = config

    def reread_if_changed(self) -> None:
        """Flux tells modules nothing when only a file that its config names has changed."""
        stamp = _stamp(self.config.policy_file)
        if stamp != self._stamp:
            self._stamp = stamp
            self.policy = Policy.from_dict(validated_policy(self.config) or {})


def for_children(policy: Policy) -> dict[str, Any]:
    """An operator who schedules this instance by hand does not schedule the instances in its jobs."""
    queue = {key: value for key, value in policy.data.get("queue", {}).items() if key != "scheduling"}
    return {**policy.data, "queue": queue}


def _stamp(path: str | None) -> object:
    try:
        info = os.stat(path) if path else None
    except OSError:
        return "absent"
    return info and (info.st_ino, info.st_mtime_ns, info.st_size)
