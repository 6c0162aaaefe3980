"""Which policy is in force: the configured one, else the enclosing instance's, else the default."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from rverify.base.errors import RverifyError
from rverify.placement.model.controls import PolicyData
from rverify.placement.model.policy import Policy
from rverify.plugins.fluxcore.config import Config, read_config, validated_policy
from rverify.plugins.fluxcore.sched.background import Background, Outcome

Done = Callable[["str | None"], None]
"""Is told why a change was refused, or None."""


class PolicySource:
    """A change that is refused leaves the policy as it was. `error` then says why, until the cause is mended."""

    def __init__(self, handle: Any, inherited: PolicyData | None) -> None:
        self._inherited, self._validator = inherited or {}, Background(handle)
        self.config, self.policy = Config(), Policy.from_dict(self._inherited)
        self.error: str | None = None
        flux_config = handle.conf_get()
        self.private = _is_private(flux_config)
        self._stamp: object = None
        try:
            self.config = read_config(flux_config)
            self._stamp = _stamp(self.config.policy_file)
            self._take(validated_policy(self.config))
        except RverifyError as error:  # a typing mistake must not leave Flux without a scheduler
            self.error = str(error)

    def reconfigure(self, flux_config: Mapping[str, Any], done: Done) -> None:
        self.private = _is_private(flux_config)
        try:
            config = read_config(flux_config)
        except RverifyError as error:
            done(str(error))
            return
        if config.policy_file or self.error or (config.policy, None) != (self.config.policy, self.config.policy_file):
            self._validate(config, done)
        else:
            self.config = config
            done(None)

    def reread_if_changed(self, done: Done) -> None:
        """Flux tells modules nothing when only a file that its config names has changed."""
        stamp = _stamp(self.config.policy_file)
        if stamp != self._stamp:
            self._stamp = stamp
            self._validate(self.config, done)

    def _validate(self, config: Config, done: Done) -> None:
        stamp, before = _stamp(config.policy_file), self.config

        def validated(outcome: Outcome) -> None:
            if config is before and self.config is not before:  # the config has moved on to another policy
                return
            if not outcome.errno:
                self.config, self._stamp = config, stamp
                self._take(json.loads(outcome.text))
            self.error = outcome.text if outcome.errno else None
            done(self.error)

        self._validator.run(lambda: json.dumps(validated_policy(config)), validated)

    def _take(self, data: PolicyData | None) -> None:
        self.policy = Policy.from_dict(self._inherited if data is None else data)


def for_children(policy: Policy) -> PolicyData:
    """An operator who schedules this instance by hand does not schedule the instances in its jobs.

    Nor do the rules about users pass on: an instance in a job has one user, whom this instance already holds to them.
    """
    queue = {key: value for key, value in policy.data.get("queue", {}).items() if key != "scheduling"}
    types = {name: _without_users(keys) for name, keys in policy.data.get("job_types", {}).items()}
    return {**_without_users(policy.data), "queue": queue, **({"job_types": types} if types else {})}


def _without_users(data: PolicyData) -> PolicyData:
    return {key: value for key, value in data.items() if key != "users"}


def _is_private(flux_config: Mapping[str, Any]) -> bool:
    return bool(flux_config.get("access", {}).get("private-mode"))


def _stamp(path: str | None) -> object:
    try:
        info = os.stat(path) if path else None
    except OSError:
        return "absent"
    return info and (info.st_ino, info.st_mtime_ns, info.st_size)
