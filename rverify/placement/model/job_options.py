"""Read and check the options under a jobspec's `attributes.system.rverify`.

Every `flux run` that uses one imports this module, so keep its imports light.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rverify.base.errors import InputError
from rverify.base.text import quoted, suggestion
from rverify.base.units import (
    HOST_MEMORY,
    BareNumber,
    memory_to_write,
    parse_amount,
    parse_memory,
    parse_size,
    require_memory_unit,
)
from rverify.binding.nics import parse_max_hca
from rverify.placement.model.gpu_requests import parse_fraction, parse_models

ATTRIBUTE = "rverify"
_OPTIONS_THAT_NEED_A_GPU = ("sessions", "fraction", "exclusive", "shared", "memory", "model", "resource")


def _parse_count(value: object) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 8 and int(text) > 0):
        raise InputError(f"expected a positive whole number, not {quoted(value)}")
    return int(text)


def _parse_name(value: object) -> str:
    text = str(value).strip()
    is_text = isinstance(value, str) or type(value) is int  # `-S` turns 1.10 into 1.1, and true into True
    if not is_text or not 0 < len(text) <= 255 or not text.isprintable():
        raise InputError(f"expected a name of 1 to 255 printable characters, not {quoted(value)}")
    return text


def _parse_flag(value: object) -> bool:
    if value not in (True, False):
        raise InputError(f"expected true or false, not {quoted(value)}")
    return bool(value)


def parse_amounts(value: object) -> dict[str, int]:
    """Read counted resources that a person gave, as a mapping or as `scratch=450G,licence=1`."""
    amounts = _parse_stored_amounts(value)
    try:
        require_memory_unit(amounts.get(HOST_MEMORY, 0))
    except InputError as error:
        raise InputError(f"{HOST_MEMORY}: {error.message}") from None
    return amounts


def _parse_stored_amounts(value: object) -> dict[str, int]:
    """Read counted resources as `parse_amounts` does, but accept host memory without a unit."""
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        pairs = []
        for word in str(value).split(","):
            name, _, amount = word.partition("=")
            pairs.append((name, amount))
    amounts = {}
    for typed_name, amount in pairs:
        if amount == "":
            raise InputError(f"expected NAME=AMOUNT, such as scratch=450G, not {quoted(value)}")
        name = _parse_name(typed_name)
        if name in amounts:
            raise InputError(f"{quoted(name)} is given twice; give one amount for it")
        amounts[name] = parse_amount(amount)
    return amounts


def amounts_to_write(amounts: Mapping[str, int]) -> dict[str, int | str]:
    """Return the result of `parse_amounts` for a jobspec or a policy. A small size that had a unit keeps one."""
    return {
        name: amount if isinstance(amount, BareNumber) else memory_to_write(amount) for name, amount in amounts.items()
    }


PARSERS: dict[str, Callable[[object], Any]] = {
    "sessions": _parse_count,
    "fraction": parse_fraction,
    "exclusive": _parse_flag,
    "shared": _parse_flag,
    "memory": parse_memory,
    "model": lambda value: list(parse_models(value)),
    "resource": _parse_name,
    "job_type": _parse_name,
    "affinity_key": _parse_name,
    "affinity_required": _parse_flag,
    "max_hca": parse_max_hca,
    "resources": parse_amounts,
}
# A job that is already queued may give a size of memory without a unit, and must still be read.
_STORED_PARSERS = {**PARSERS, "memory": parse_size, "resources": _parse_stored_amounts}


def flag_of(option: str) -> str:
    """Return the flag of `flux run` that sets an option, such as `--gpu-job-type` for `job_type`."""
    return "--gpu-needs" if option == "resources" else f"--gpu-{option.replace('_', '-')}"


def read_options(data: object, has_gpus: bool) -> dict[str, Any]:
    """Check the options of a job that is being submitted, and return them in the form that its jobspec should have."""
    options = _parse_options(data, has_gpus, PARSERS)
    if "memory" in options:
        options["memory"] = memory_to_write(options["memory"])
    if "resources" in options:
        options["resources"] = amounts_to_write(options["resources"])
    return options


def read_stored_options(data: object, has_gpus: bool) -> dict[str, Any]:
    """Read the options of a job that Flux already has, with sizes in bytes. An earlier release may have accepted it."""
    return _parse_options(data, has_gpus, _STORED_PARSERS)


def _parse_options(data: object, has_gpus: bool, parsers: Mapping[str, Callable[[object], Any]]) -> dict[str, Any]:
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise InputError(f"attributes.system.{ATTRIBUTE} must be an object, not {quoted(data)}")
    options = {}
    for key, value in data.items():
        if key not in PARSERS:
            raise InputError(f"attributes.system.{ATTRIBUTE}: unknown key {quoted(key)}{suggestion(key, PARSERS)}")
        if key in _OPTIONS_THAT_NEED_A_GPU and not has_gpus:
            raise InputError(f"{flag_of(key)} needs a GPU; ask for one with -g1")
        try:
            options[key] = parsers[key](value)
        except InputError as error:
            raise InputError(f"{flag_of(key)}: {error.message}") from None
    if "sessions" in options and "fraction" in options:
        raise InputError("--gpu-fraction is a number of sessions; give it or --gpu-sessions, not both")
    for key in ("sessions", "fraction", "shared"):
        if options.get(key) and options.get("exclusive"):
            raise InputError(f"--gpu-exclusive takes whole GPUs; give it or {flag_of(key)}, not both")
    return options
