"""Parse and match the ways in which people ask for GPUs: by model, and by fraction."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from functools import lru_cache

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.base.units import number_text
from rverify.topology.mig import card_in
from rverify.topology.model import Gpu

ALL_OF_A_GPU = 1_000_000  # fractions are whole millionths, so that a tenth of 30 sessions is exactly 3

_FRACTION = re.compile(r"(?=[.,]?[0-9])(?P<whole>[0-9]{0,9})(?:[.,](?P<decimals>[0-9]{0,24}))? ?(?P<percent>%?)")
_WORD = re.compile(r"[^\W_]+(?:[.+][^\W_]+)*")  # a MIG profile such as 1g.10gb+me is one word
_MAX_MODELS = 64


def parse_fraction(value: object) -> float:
    """Read a fraction of a GPU, such as `0.25` or `25%`."""
    # A small float would otherwise be written with an exponent.
    text = f"{value:.12f}" if isinstance(value, float) else number_text(value)
    fraction = 0.0
    if match := _FRACTION.fullmatch(text):
        fraction = float(f"{match['whole'] or 0}.{match['decimals'] or 0}")
        if match["percent"]:
            fraction /= 100
    if not 0 < fraction <= 1:
        raise InputError(f"expected a part of a GPU above 0 and up to 1, such as 0.25 or 25%, not {quoted(value)}")
    return fraction


def in_millionths(fraction: float) -> int:
    """Return a fraction in whole millionths, and at least one.

    It is rounded down, so that two thirds of 3 sessions is still 2 when sessions are rounded up.
    """
    millionths = round(fraction * ALL_OF_A_GPU, 3)  # so that a float just below a whole number does not lose one
    return max(int(millionths), 1)


def parse_models(value: object) -> tuple[str, ...]:
    """Read names of GPU models from a list, or from a string with commas, semicolons or bars between them."""
    items = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(item, str) or type(item) is int for item in items):
        raise InputError(f"expected a GPU model such as A100, or a list of them, not {quoted(value)}")
    names: dict[str, None] = {}  # a set that keeps its order
    for item in items:
        for part in re.split("[,;|]", str(item)):
            name = " ".join(part.split())
            if name:
                names[name] = None
    if not 0 < len(names) <= _MAX_MODELS or not all(len(name) <= 255 and name.isprintable() for name in names):
        raise InputError(f"expected 1 to {_MAX_MODELS} GPU models such as A100, not {quoted(value)}")
    return tuple(names)


def model_of(gpu: Gpu) -> str:
    """Return the description of a GPU that `is_of_model` matches: its model or else its vendor, and any MIG profile."""
    return f"{gpu.model or gpu.vendor} {gpu.profile or ''}".strip()


@lru_cache(maxsize=4096)  # each new list of models is checked against every layout
def is_of_model(description: str, name: str) -> bool:
    """Return whether the name that a user gave means a GPU with this description. Case does not matter.

    Only whole words match, so that A10 does not select an A100:

    >>> [is_of_model("NVIDIA A100-SXM4-40GB", name) for name in ("a100", "A100 40GB", "A1*", "A10")]
    [True, True, True, False]

    A card's name does not select its MIG instances, which are much smaller. A profile or a `*` does:

    >>> [is_of_model("NVIDIA A100 MIG 1g.5gb", name) for name in ("a100", "a100_1g.5gb", "1g.5gb", "A100*")]
    [False, True, True, True]
    """
    card = card_in(description)
    names_only_the_card = card and "*" not in name and matches_model(card, name)
    return not names_only_the_card and matches_model(description, name)


def matches_model(description: str, name: str) -> bool:
    """Return whether a name is made of words of a description, or is a wildcard pattern that fits some of them."""
    description = description.casefold()
    name = name.casefold()
    words = list(_WORD.finditer(description))
    phrases = []  # every run of consecutive words
    for position, first in enumerate(words):
        for last in words[position:]:
            phrases.append(description[first.start() : last.end()])

    has_wildcards = "*" in name or "?" in name
    wanted_words = [] if has_wildcards else _WORD.findall(name)
    if wanted_words:
        # Its words may come in any order, or be run together, as in rtx4090.
        if {word[0] for word in words}.issuperset(wanted_words):
            return True
        if any("".join(_WORD.findall(phrase)) == "".join(wanted_words) for phrase in phrases):
            return True
    return any(fnmatchcase(text, name) for text in (description, *phrases))
