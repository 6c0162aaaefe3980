"""The `[rverify]` table of Flux's configuration, and the validation of the policy that it names.

    [rverify]
    verify = "drain"                      # or "warn", or "off"
    restrict = true
    health-period = 5                     # seconds between queries to the GPU drivers; 0 for none
    policy-file = "/etc/flux/gpus.yaml"   # or an [rverify.policy] table

Flux's Python may lack jsonschema and PyYAML. So `validated_policy` runs this module as a program in rverify's own
Python, which RVERIFY_PYTHON names.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from rverify.base.errors import InputError, RverifyError, UnavailableError
from rverify.base.text import quoted, suggestion

PYTHON_VARIABLE = "RVERIFY_PYTHON"
VERIFY = ("drain", "warn", "off")  # the values of the key `verify`
VALIDATION_TIMEOUT_SECONDS = 30

_SOURCE = "Flux's config"
_BROKER_ONLY_KEYS = ("verify", "restrict", "health-period")
# Each key of the table, with how an error message describes its valid values.
_EXPECTED_VALUES = {
    "verify": "drain, warn or off",
    "restrict": "true or false",
    "policy": "a table",
    "policy-file": "a path",
    "health-period": "a number of seconds, or 0",
}


class Config(NamedTuple):
    """The `[rverify]` table. A field is None where the table does not set its key."""

    verify: str | None = None
    restrict: bool | None = None
    policy: Mapping[str, Any] | None = None
    policy_file: str | None = None
    health_period: float | None = None
    constrained: bool = False  # jobs run in device cgroups. This comes from Flux's own [exec] table


def read_config(flux_config: Mapping[str, Any]) -> Config:
    """Read the table from Flux's whole configuration. Raise InputError for an unknown key or a wrong value."""
    table = flux_config.get("rverify", {})
    if not isinstance(table, dict):
        raise InputError("rverify must be a table", _SOURCE)
    for key, value in table.items():
        if key not in _EXPECTED_VALUES:
            raise InputError(f"unknown key rverify.{key}{suggestion(key, _EXPECTED_VALUES)}", _SOURCE)
        if not _is_valid(key, value):
            raise InputError(f"rverify.{key} must be {_EXPECTED_VALUES[key]}, not {quoted(value)}", _SOURCE)
    if "policy" in table and "policy-file" in table:
        raise InputError("give rverify.policy or rverify.policy-file, not both", _SOURCE)
    fields = {key.replace("-", "_"): value for key, value in table.items()}
    return Config(**fields, constrained=uses_device_cgroups(flux_config))


def read_policy_config(flux_config: Mapping[str, Any]) -> Config:
    """Read only the keys that name the policy, so that a mistake in a broker's key does not hold up GPU jobs.

    An unknown key is still an error: it may be a misspelt `policy-file`.
    """
    table = flux_config.get("rverify", {})
    if isinstance(table, dict):
        table = {key: value for key, value in table.items() if key not in _BROKER_ONLY_KEYS}
    return read_config({**flux_config, "rverify": table})


def _is_valid(key: str, value: Any) -> bool:
    if key == "verify":
        return value in VERIFY
    if key == "health-period":
        return type(value) in (int, float) and 0 <= value < math.inf  # isinstance would let true and false pass
    if key == "policy-file":
        return isinstance(value, str) and value.strip() != "" and "\0" not in value
    if key == "policy":
        return isinstance(value, dict)
    return isinstance(value, bool)


def has_policy(flux_config: Mapping[str, Any]) -> bool:
    """Return whether the configuration names a policy, valid or not."""
    table = flux_config.get("rverify")
    return isinstance(table, dict) and ("policy" in table or "policy-file" in table)


def uses_device_cgroups(flux_config: Mapping[str, Any]) -> bool:
    """Return whether Flux confines each job to its own devices. Under any other service, 0.88 ignores the setting."""
    table = flux_config.get("exec", {})
    return bool(table.get("sdexec-constrain-resources")) and table.get("service") == "sdexec"


def validated_policy(config: Config, timeout: float = VALIDATION_TIMEOUT_SECONDS) -> dict[str, Any] | None:
    """Return the configured policy as validated data, or None if none is configured.

    Raise InputError if the policy is wrong or unreadable, and UnavailableError if the validation cannot start or takes
    over `timeout` seconds.
    """
    if config.policy is None and config.policy_file is None:
        return None
    python = os.environ.get(PYTHON_VARIABLE, sys.executable)
    path = os.path.abspath(config.policy_file) if config.policy_file else None
    request = json.dumps({"file": path, "table": config.policy})
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen([python, "-m", __name__], cwd="/", stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    except OSError as error:
        raise UnavailableError(f"cannot validate the policy with {python} ({PYTHON_VARIABLE}): {error}") from None
    try:
        output, errors = process.communicate(request, timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()  # and do not wait: a process on a hung mount may not die
        source = config.policy_file or "rverify.policy"
        raise UnavailableError(f"{source}: reading it took over {timeout:g} s. Its file system may be hung") from None
    if process.returncode:
        last_line = errors.strip().rpartition("\n")[2]
        raise InputError(last_line or f"{python} failed to validate the policy")
    policy: dict[str, Any] = json.loads(output)
    return policy


def _validate_for_flux() -> None:
    """Serve `validated_policy`: read its request from stdin, and print the policy, or exit with the error."""
    from rverify.formats.policy_file import load_policy, parse_policy

    request = json.load(sys.stdin)
    try:
        policy = load_policy(request["file"]) if request["file"] else parse_policy(request["table"], "rverify.policy")
    except RverifyError as error:
        sys.exit(str(error))
    json.dump(policy.data, sys.stdout)


if __name__ == "__main__":
    _validate_for_flux()
