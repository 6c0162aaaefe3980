"""Let a `run` within a job that has no GPUs see the machine as that job's own `run` saw it.

Such a job gets masks that hide every GPU, and may be bound to cores. So it also gets a variable that says what it was
before. A `run` within the job undoes both, and so keeps to any mask that the job itself was submitted under.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.rspec.idset import IdSet

OUTER_VARIABLE = "RVERIFY_OUTER_ENVIRONMENT"


class OuterEnvironment(NamedTuple):
    """The environment and the CPUs that a job without GPUs was submitted with."""

    env: Mapping[str, str]
    cpus: IdSet | None = None  # None unless the job was then bound to some of them


def describe_outer(before: Mapping[str, str], after: Mapping[str, str], cpus: IdSet | None) -> str:
    """Return the value of OUTER_VARIABLE for a job whose environment was changed from `before` to `after`."""
    changed = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    variables = {name: [before.get(name), after.get(name)] for name in changed}
    return json.dumps({"variables": variables, "cpus": str(cpus) if cpus else None}, separators=(",", ":"))


def outer_environment(env: Mapping[str, str]) -> OuterEnvironment:
    """Undo what a job without GPUs has changed. A variable that its command has set since then is kept."""
    if OUTER_VARIABLE not in env:
        return OuterEnvironment(env)
    restored = dict(env)
    try:
        described = json.loads(restored.pop(OUTER_VARIABLE))
        for name, (before, after) in described["variables"].items():
            if env.get(name) != after:
                continue
            if before is None:
                restored.pop(name, None)
            else:
                restored[name] = os.fspath(before)
        return OuterEnvironment(restored, IdSet.coerce(described["cpus"]) if described["cpus"] else None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, InputError):
        raise InputError(
            f"{OUTER_VARIABLE} is not as `rverify run` set it. Pass it on unchanged, or unset it"
        ) from None
