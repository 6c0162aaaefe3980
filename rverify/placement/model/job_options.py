"""The options under a jobspec's `attributes.system.rverify`. Every `flux run` that uses one imports this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rverify.base.errors import InputError
from rverify.base.text import quoted, suggestion
from rverify.base.units import parse_size
from rverify.binding.nics import parse_max_hca
from rverify.placement.model.gpu_requests import parse_fraction, parse_models

ATTRIBUTE = "rverify"
_NEED_A_GPU = ("sessions", "fraction", "memory", "model", "resource")


def _count(value: object) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 8 and int(text) > 0):
        raise InputError(f"expected a positive whole number, not {quoted(value)}")
    return int(text)


def _name(value: object) -> str:
    text = str(value).strip()
    if not isinstance(value, (str, int)) or not 0 < len(text) <= 255 or not text.isprintable():
        raise InputError(f"expected a name of 1 to 255 printable characters, not {quoted(value)}")
    return text


def _flag(value: object) -> bool:
    if value not in (True, False):
        raise InputError(f"expected true or false, not {quoted(value)}")
    return bool(value)


def parse_amounts(value: object) -> dict[str, int]:
    """Counted resources, from a mapping or from `scratch=450G,licence=1`."""
    pairs = value.items() if isinstance(value, dict) else [word.partition("=")[::2] for word in str(value).split(",")]
    if any(amount == "" for _, amount in pairs):
        raise InputError(f"expected NAME=AMOUNT, such as scratch=450G, not {quoted(value)}")
    return {_name(name): parse_size(amount) for name, amount in pairs}


PARSERS: dict[str, Callable[[object], Any]] = {
    "sessions": _count,
    "fraction": parse_fraction,
    "memory": parse_size,
    "model": lambda value: list(parse_models(value)),
    "resource": _name,
    "job_type": _name,
    "affinity_key": _name,
    "affinity_required": _flag,
    "max_hca": parse_max_hca,
    "resources": parse_amounts,
}


def flag_of(option: str) -> str:
    return "--gpu-needs" if option == "resources" else f"--gpu-{option.replace('_', '-')}"


def read_options(data: object, has_gpus: bool) -> dict[str, Any]:
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise InputError(f"attributes.system.{ATTRIBUTE} must be an object, not {quoted(data)}")
    options = {}
    for key, value in data.items():
        if key not in PARSERS:
            raise InputError(f"attributes.system.{ATTRIBUTE}: unknown key {quoted(key)}{suggestion(key, PARSERS)}")
        if key in _NEED_A_GPU and not has_gpus:
            raise InputError(f"{flag_of(key)} needs a GPU; ask for one with -g1")
        try:
            options[key] = PARSERS[key](value)
        except InputError as error:
            raise InputError(f"{flag_of(key)}: {error.message}") from None
    if "sessions" in options and "fraction" in options:
        raise InputError("--gpu-fraction is a number of sessions; give it or --gpu-sessions, not both")
    return options
