"""Set the variables that a confined job needs besides its masks."""

from __future__ import annotations

from collections.abc import Mapping

from rverify.base.user_namespace import OWNER_VARIABLE
from rverify.binding.devices import ACCESSIBLE_VARIABLE
from rverify.local.store.directory import StateDirectory
from rverify.rspec.idset import IdSet


def confinement_variables(directory: StateDirectory, accessible: IdSet, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a job of this directory that can open these GPUs, and otherwise gets `env`."""
    variables = {}
    if directory.layout.is_shared:
        variables[OWNER_VARIABLE] = f"{directory.layout.owner}:{directory.path}"
    if ACCESSIBLE_VARIABLE in env:  # Flux has set it for the job around this one, which can open more
        variables[ACCESSIBLE_VARIABLE] = str(accessible)
    return variables
