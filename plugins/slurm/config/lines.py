"""Slurm's configuration files, read as Slurm reads them: comments, continued lines, any letter case, and Include."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import read_bytes, source_name, typed_text
from rverify.base.limits import MAX_XML_BYTES
from rverify.base.text import quoted
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR, Fault

_PAIR = re.compile(r'\s*([A-Za-z0-9_.]+)\s*[-*+/]?=(?:[ \t]*"([^"]*)"|(?:[ \t]+(?![A-Za-z0-9_.]+\s*=))?(\S*))')
_COMMENT = re.compile(r"(?<!\\)#")
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.IGNORECASE)
_MOST_FILES = 1000


class Line(NamedTuple):
    """Keys are in lower case, in the order written. `flaw` says why Slurm would not read the line as it was meant."""

    path: str
    number: int
    values: dict[str, str]
    comment: str = ""
    flaw: str | None = None

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}"

    @property
    def first_key(self) -> str:
        return next(iter(self.values), "")

    def error(self, message: str) -> InputError:
        return InputError(message, self.path, self.number)

    def fault(self, code: str, text: str, severity: str = ERROR, ids: IdSet | None = None) -> Fault:
        return Fault(code, severity, ids or IdSet(), f"{self.place}: {text}")


class Reader:
    """Reads one file and those that it includes, whose paths it keeps in `included`.

    lenient: a line that cannot be read is kept, with a flaw and no values, and is no error.
    may_lack: included files that need not exist yet.
    """

    def __init__(self, path: str, *, lenient: bool = False, may_lack: Container[str] = ()) -> None:
        self.included: list[str] = []
        self._path, self._lenient, self._may_lack, self._cluster = path, lenient, may_lack, ""

    def read(self) -> list[Line]:
        return self._read(self._path, ())

    def _read(self, path: str, including: tuple[str, ...]) -> list[Line]:
        name, data = source_name(path), read_bytes(path, MAX_XML_BYTES)
        flaw = _flaw_of_file(data)
        lines = [Line(name, 1, {}, flaw=flaw)] if flaw else []
        for number, text, comment in _logical_lines(_text_of(data, name)):
            line, include = Line(name, number, {}, comment), _INCLUDE.fullmatch(text)
            try:
                if include:
                    if text[0].isspace():
                        lines.append(line._replace(flaw="Slurm knows Include only at the start of a line. Move it"))
                    lines += self._include(include[1], line, including)
                else:
                    lines.append(_with_pairs(line, text))
                    self._cluster = lines[-1].values.get("clustername", self._cluster).lower()
            except InputError as error:
                if not self._lenient:
                    raise
                lines.append(line._replace(flaw=error.message))
        return lines

    def _include(self, written: str, line: Line, including: tuple[str, ...]) -> list[Line]:
        target = os.path.join(os.path.dirname(self._path), written.replace("%c", self._cluster))
        self.included.append(target)
        if os.path.realpath(target) in including or len(self.included) > _MOST_FILES or len(including) > 50:
            raise line.error(f"Include {written} includes itself, or too many files")
        if os.path.isfile(target):
            return self._read(target, (*including, os.path.realpath(target)))
        if os.path.basename(target) in self._may_lack:
            return []
        raise line.error(f"Include {written}: there is no file {target}" + "; Slurm expands no *" * ("*" in written))


def _flaw_of_file(data: bytes) -> str | None:
    if json.detect_encoding(data) != "utf-8":
        return "Slurm reads neither UTF-16 nor a byte order mark. Save the file as plain UTF-8"
    if b"\r" in data.strip() and b"\n" not in data:
        return "the lines end in carriage returns, so Slurm reads the file as one line. Save it with Unix line ends"
    return None


def _with_pairs(line: Line, text: str) -> Line:
    values, rest = _leading_pairs(text)
    if rest and not values:
        raise line.error(_not_a_pair(rest))
    empty = next((key for key, value in values.items() if not value and '""' not in text), None)
    flaw = empty and f"{empty}= has no value, so Slurm refuses the line or takes the next word for one. Give it one"
    if rest:
        flaw = f"{_not_a_pair(rest)}, so Slurm refuses the file. A value has no spaces, and a comment starts with #"
    return line._replace(values=values, flaw=flaw)


def _text_of(data: bytes, source: str) -> str:
    """Slurm takes bytes, so a running cluster's files need no library, which Flux's Python would lack."""
    if json.detect_encoding(data) == "utf-8" and b"\0" not in data:
        return "\n".join(line.decode(errors="replace") for line in data.splitlines())
    return typed_text(data, source)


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
    values, rest = _leading_pairs(text)
    if rest:
        raise InputError(_not_a_pair(rest), source, number)
    return values


def _leading_pairs(text: str) -> tuple[dict[str, str], str]:
    values, position = {}, 0
    while match := _PAIR.match(text, position):
        values[match[1].lower()], position = match[2] or match[3] or "", match.end()
    return values, text[position:].strip()


def _not_a_pair(text: str) -> str:
    return f"expected Key=Value, not {quoted(text, 40)}"
