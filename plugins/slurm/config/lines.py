"""Slurm's configuration files, read as Slurm reads them: comments, continued lines, any letter case, and Include."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import read_bytes, source_name, typed_text
from rverify.base.limits import MAX_XML_BYTES
from rverify.base.text import quoted

_PAIR = re.compile(r'\s*([A-Za-z0-9_.]+)\s*[-*+/]?=(?:[ \t]*"([^"]*)"|(?:[ \t]+(?![A-Za-z0-9_.]+\s*=))?(\S*))')
_COMMENT = re.compile(r"(?<!\\)#")
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.IGNORECASE)
_MOST_FILES = 1000


class Line(NamedTuple):
    """Keys are in lower case, in the order written."""

    path: str
    number: int
    values: dict[str, str]
    comment: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}"

    def error(self, message: str) -> InputError:
        return InputError(message, self.path, self.number)


def read_lines(path: str, included: list[str] | None = None) -> list[Line]:
    """The path of each file that is included is added to `included`."""
    return _Reader(os.path.dirname(path), [] if included is None else included).read(path, ())


class _Reader:
    def __init__(self, folder: str, included: list[str]) -> None:
        self._folder, self._cluster, self._included = folder, "", included

    def read(self, path: str, including: tuple[str, ...]) -> list[Line]:
        lines, name = [], source_name(path)
        for number, text, comment in _logical_lines(_text_of(path)):
            include = _INCLUDE.fullmatch(text)
            if include:
                target = os.path.join(self._folder, include[1].replace("%c", self._cluster))
                self._included.append(target)
                if os.path.realpath(target) in including or len(self._included) > _MOST_FILES or len(including) > 50:
                    raise InputError(f"Include {include[1]} includes itself, or too many files", name, number)
                if not os.path.isfile(target):
                    raise InputError(f"Include {include[1]}: there is no file {target}", name, number)
                lines += self.read(target, (*including, os.path.realpath(target)))
            else:
                lines.append(Line(name, number, parse_pairs(text, name, number), comment))
                self._cluster = lines[-1].values.get("clustername", self._cluster).lower()
        return lines


def _text_of(path: str) -> str:
    """Slurm takes bytes, so a running cluster's files need no library, which Flux's Python would lack."""
    data = read_bytes(path, MAX_XML_BYTES)
    if json.detect_encoding(data) == "utf-8" and b"\0" not in data:
        return "\n".join(line.decode(errors="replace") for line in data.splitlines())
    return typed_text(data, source_name(path))


def _logical_lines(text: str) -> Iterator[tuple[int, str, str]]:
    parts: list[str] = []
    for number, physical in enumerate([*text.split("\n"), ""], 1):
        content, *comment = _COMMENT.split(physical, maxsplit=1)
        content = content.replace("\\#", "#").rstrip()
        continues = (len(content) - len(content.rstrip("\\"))) % 2
        parts.append(content[:-1] if continues else content)
        if not continues:
            if "".join(parts).strip():
                yield number - len(parts) + 1, "".join(parts), "".join(comment).strip()
            parts = []


def parse_pairs(text: str, source: str, number: int) -> dict[str, str]:
    values, position = {}, 0
    while position < len(text):
        match = _PAIR.match(text, position)
        if not match:
            raise InputError(f"expected Key=Value, not {quoted(text[position:].strip(), 40)}", source, number)
        values[match[1].lower()], position = match[2] or match[3] or "", match.end()
    return values
