"""CSV as spreadsheets save it: any usual delimiter, a title above the header, empty rows and local number formats."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from rverify.base.documents import Document
from rverify.base.errors import InputError
from rverify.base.keys import JsonSchema
from rverify.base.text import plural, quoted, suggestion

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 30
_YAML_OR_JSON = re.compile(r"^\W*\w+\W?: |^[-\[{]")
_FOR_PEOPLE = re.compile(r"#.*|(?:note|comment|remark|description)s?", re.I | re.S)
_TOTAL = re.compile(r"(?:grand )?(?:total|sum)s?:?", re.I)
_EXPONENT = re.compile(r"\d(?:[.,]\d{1,20})?[eE][-+]?\d\d?")
_NO_VALUE = frozenset({"", "-", "n/a", "null", "none", "nan", "na"})
_GROUPED = re.compile(r"[1-9]\d{0,2}([ ',.\u2019\xa0\u202f])\d{3}(\1\d{3})*")
_DECIMAL_COMMA = re.compile(r"\d*,\d+\s*[A-Za-z%]*")


class Table(Document):
    """A list of mappings, one for each row. An empty cell is left out."""

    def __init__(self, rows: list[dict[str, Any]], source: str, lines: Sequence[int]) -> None:
        super().__init__(rows, source)
        self._lines = lines

    def line_of(self, key_path: Sequence[str | int]) -> int | None:
        return self._lines[key_path[0]] if key_path and isinstance(key_path[0], int) else None


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Column(NamedTuple):
    """`member` is set for a column such as `resources.scratch`, which fills one name of a mapping."""

    key: str
    member: str | None
    schema: JsonSchema


def read_table(text: str, source: str, keys: Mapping[str, JsonSchema]) -> Table | None:
    """The rows under a header that names these keys, or None if the text has no such header."""
    found = _find_header(text, source, keys)
    if found is None:
        return None
    header, delimiter = found
    columns = _columns(header, source, keys)
    rows = [row for row in _rows(text, source, delimiter, strict=True) if row.line > header.line]
    if len(rows) > 1 and _TOTAL.fullmatch(next(filter(None, rows[-1].cells))):
        raise InputError("the last row looks like a total; delete it, or give it another name", source, rows[-1].line)
    records, lines = [], []
    for row in rows:
        if row.cells != header.cells and any(cell.strip("-=") for cell in row.cells):
            try:
                records.append(_record(row.cells, columns, delimiter))
            except InputError as error:
                raise InputError(error.message, source, row.line) from None
            lines.append(row.line)
    return Table(records, source, lines)


def _rows(text: str, source: str, delimiter: str, *, strict: bool) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            is_comment = bool(cells) and stripped[0].startswith(("#", "```")) and not any(stripped[1:])
            if any(stripped) and not is_comment:
                yield _Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"bad CSV: {error}; is a quote left open?", source, line) from None


def _key_of(heading: str) -> str:
    return re.sub(r"[-\s]+", "_", heading.partition(".")[0].lower())


def _find_header(text: str, source: str, keys: Collection[str]) -> tuple[_Row, str] | None:
    """The row near the top that names the most keys, under whichever delimiter."""
    best, most = None, 0
    for delimiter in _DELIMITERS:
        for row in islice(_rows(text[: 1 << 16], source, delimiter, strict=False), _MOST_TITLE_ROWS):
            known = sum(_key_of(cell) in keys for cell in row.cells)
            if known > most and not _YAML_OR_JSON.search(delimiter.join(row.cells)):
                best, most = (row, delimiter), known
    return best


def _columns(header: _Row, source: str, keys: Mapping[str, JsonSchema]) -> dict[int, _Column | None]:
    """By position. A column of notes, or one whose heading starts with #, is None."""
    columns: dict[int, _Column | None] = {}
    for at, heading in enumerate(header.cells):
        if _FOR_PEOPLE.fullmatch(heading):
            columns[at] = None
        elif heading:
            name, member = _key_of(heading), heading.partition(".")[2].strip() or None
            if name not in keys or (member and keys[name].get("type") != "object"):
                cause = f"unknown column {quoted(heading)} (put # before a heading to skip it){suggestion(name, keys)}"
                raise InputError(cause, source, header.line)
            column = _Column(name, member, keys[name])
            if column in columns.values():
                raise InputError(f"the column {quoted(heading)} is given twice", source, header.line)
            columns[at] = column
    return columns


def _record(cells: Sequence[str], columns: Mapping[int, _Column | None], delimiter: str) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for at, cell in enumerate(cells):
        if cell and at not in columns:
            raise InputError(
                f"{quoted(cell)} is in column {at + 1}, which has no heading; the header has "
                f"{plural(len(columns), 'column')}. Put a value that holds {delimiter!r} in quotes"
            )
        column = columns.get(at)
        if column is None or not cell:
            continue
        kind = column.schema.get("type")
        if kind in ("string", "array"):
            record[column.key] = cell
        elif cell.lower() in _NO_VALUE:
            continue
        elif kind == "boolean":
            record[column.key] = {"1": True, "0": False}.get(cell, cell)
        elif kind == "object":
            amounts = {column.member: _number(cell, delimiter)} if column.member else _pairs(cell)
            record.setdefault(column.key, {}).update(amounts)
        else:
            record[column.key] = _number(cell, delimiter)
    return record


def _pairs(cell: str) -> dict[str, str]:
    pairs = [re.split(r"\s*[=:]\s*", part.strip()) for part in re.split(r"[,;]|\s(?=\S+=)", cell) if part.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"expected names and amounts such as scratch=450G, not {quoted(cell)}")
    return {pair[0]: pair[1] for pair in pairs}


def _number(cell: str, delimiter: str) -> str:
    """Without thousands separators, and with a decimal point. Only where commas part the cells is the locale known."""
    if _EXPONENT.fullmatch(cell):
        return f"{Decimal(cell.replace(',', '.')):f}"
    if grouped := _GROUPED.fullmatch(cell):
        mark = grouped[1]
        if mark in ",." and not grouped[2] and delimiter != ",":
            plain = f"{cell.replace(mark, '')} or {float(cell.replace(mark, '.')):g}"
            raise InputError(f"{quoted(cell)} could mean {plain}; save it with no thousands separator, or with a unit")
        return cell if mark == "." and not grouped[2] else cell.replace(mark, "")
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
