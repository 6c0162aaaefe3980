"""Requests that several of the plugins make of Flux."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_DECODED_AND_CURRENT = 3  # with updates, such as a new time limit, applied


def look_up(handle: Any, job_id: int, keys: Sequence[str]) -> Any:
    """Returns the future."""
    return handle.rpc("job-info.lookup", {"id": int(job_id), "keys": list(keys), "flags": _DECODED_AND_CURRENT})


def current_r(handle: Any, job_id: int) -> Any:
    return look_up(handle, job_id, ["R"]).get()["R"]


def attribute(handle: Any, name: str) -> str | None:
    try:
        value: str = handle.attr_get(name)
    except FileNotFoundError:
        return None
    return value
