"""Small helpers for text that people read."""

from __future__ import annotations

import re


def printable(text: str) -> str:
    r"""Spell out control characters, so that `\x1b[2J` in a job's name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for an error message, cut short if it is long."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def natural_key(name: str) -> tuple[tuple[str, int, str], ...]:
    """A sort key that puts mlx5_2 before mlx5_10."""
    runs = ((text, digits.lstrip("0")) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name))
    return tuple((text, len(digits), digits) for text, digits in runs)


def plural(count: int, noun: str) -> str:
    """`1 core`, `2 cores`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
