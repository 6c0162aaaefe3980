"""Slurm's spelling of an amount of a GRES: 4, 2K, 10GiB."""

from __future__ import annotations

import re

_COUNT = re.compile(r"\+?([0-9]{1,18})(?:([kmgtp])(ib|b)?)?", re.IGNORECASE)


def parse_count(text: str) -> int | None:
    found = _COUNT.fullmatch(text)
    if not found:
        return None
    base = 1000 if (found[3] or "").lower() == "b" else 1024
    return int(found[1]) * int(base ** " kmgtp".index((found[2] or " ").lower()))
