"""The `[rverify]` table of Flux's configuration.

[rverify]
verify = "drain"          # or "warn", or "off"
restrict = true
health-period = 5         # seconds between questions to the GPU drivers; 0 asks none
policy-file = "/etc/flux/gpus.yaml"   # or an [rverify.policy] table
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from rverify.base.errors import InputError, RverifyError, UnavailableError
from rverify.base.text import quoted, suggestion

PYTHON_VARIABLE = "RVERIFY_PYTHON"
VERIFY = ("drain", "warn", "off")
_KINDS: Mapping[str, type | tuple[type, ...]] = {
    "verify": str,
    "restrict": bool,
    "policy": dict,
    "policy-file": str,
    "health-period": (int, float),
}
_WANTED = {
    "verify": "drain, warn or off",
    "restrict": "true or false",
    "policy": "a table",
    "policy-file": "a path",
    "health-period": "a number of seconds, or 0",
}
_SECONDS = 30


class Config(NamedTuple):
    verify: str | None = None  # None where the table does not say
    restrict: bool | None = None
    policy: Mapping[str, Any] | None = None
    policy_file: str | None = None
    health_period: float | None = None
    constrained: bool = False  # jobs run in device cgroups


def read_config(flux_config: Mapping[str, Any]) -> Config:
    table = flux_config.get("rverify", {})
    if not isinstance(table, dict):
        raise InputError("rverify must be a table", "Flux's config")
    for key, value in table.items():
        if key not in _KINDS:
            raise InputError(f"unknown key rverify.{key}{suggestion(key, _KINDS)}", "Flux's config")
        if (
            not isinstance(value, _KINDS[key])
            or (key == "verify" and value not in VERIFY)
            or (key == "health-period" and table[key] < 0)
        ):
            raise InputError(f"rverify.{key} must be {_WANTED[key]}, not {quoted(value)}", "Flux's config")
    if "policy" in table and "policy-file" in table:
        raise InputError("give rverify.policy or rverify.policy-file, not both", "Flux's config")
    return Config(
        **{key.replace("-", "_"): value for key, value in table.items()}, constrained=has_cgroups(flux_config)
    )


def has_cgroups(flux_config: Mapping[str, Any]) -> bool:
    return bool(flux_config.get("exec", {}).get("sdexec-constrain-resources"))


def validated_policy(config: Config) -> dict[str, Any] | None:
    """The configured policy, if any. rverify's own Python validates it: Flux's may lack jsonschema and PyYAML."""
    if config.policy is None and config.policy_file is None:
        return None
    python = os.environ.get(PYTHON_VARIABLE, sys.executable)
    request = json.dumps({"file": config.policy_file and os.path.abspath(config.policy_file), "table": config.policy})
    try:
        done = subprocess.run(
            [python, "-m", __name__], cwd="/", input=request, capture_output=True, text=True, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"cannot validate the policy with {python} ({PYTHON_VARIABLE}): {error}") from None
    if done.returncode:
        raise InputError(done.stderr.strip().rpartition("\n")[2])
    policy: dict[str, Any] = json.loads(done.stdout)
    return policy


if __name__ == "__main__":
    from rverify.formats.policy_file import load_policy, parse_policy

    source = json.load(sys.stdin)
    try:
        valid = load_policy(source["file"]) if source["file"] else parse_policy(source["table"], "rverify.policy")
    except RverifyError as problem:
        sys.exit(str(problem))
    json.dump(valid.data, sys.stdout)
