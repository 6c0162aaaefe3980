"""JSON or YAML documents that remember where each value was written.

JSON is tried first and needs neither PyYAML nor charset-normalizer, which are slow to import and may be absent
from a manager's interpreter.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from rverify.base.errors import InputError
from rverify.base.files import FilePath, read_bytes, source_name, typed_text
from rverify.base.limits import MAX_DEPTH, TOO_DEEP
from rverify.base.text import quoted


class Document:
    """Parsed data, with the name and the text that it came from."""

    def __init__(self, data: Any, source: str, text: str | bytes = "") -> None:
        self.data = data
        self.source = source
        self._text = text

    def line_of(self, key_path: Sequence[str | int]) -> int | None:
        """The line of `["nodes", 0, "weight"]`, or of as much of that path as exists. Slow: for errors only."""
        from rverify.base.yaml_documents import find_line

        text = self._text if isinstance(self._text, str) else typed_text(self._text, self.source)
        return find_line(text, key_path)

    def with_data(self, data: Any) -> Document:
        """The same file, for checking a part of its data."""
        return Document(data, self.source, self._text)

    def error(self, message: str, key_path: Sequence[str | int] = ()) -> InputError:
        """An error that points at one value."""
        return InputError(message, self.source, self.line_of(key_path) if key_path else None)


def load_document(path: FilePath) -> Document:
    return decode_document(read_bytes(path), source_name(path))


def decode_document(data: bytes, source: str) -> Document:
    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
        if (parsed := _parse_json(data, source)) is not None:
            return Document(parsed, source, data)
    return parse_document(typed_text(data, source), source)


def parse_document(text: str, source: str) -> Document:
    start = text.lstrip()[:1]
    if not start:
        raise InputError("the file is empty", source)
    if start == "<":
        raise InputError("this is XML, where JSON or YAML was expected; are the arguments swapped?", source)
    json_error = None
    if start in "[{":
        try:
            return Document(_parse_json(text, source), source, text)
        except json.JSONDecodeError as error:
            if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated string"):
                raise InputError("the JSON ends too early; is the file truncated?", source, error.lineno) from None
            cause = "JSON has no comments" if text.startswith(("//", "/*"), error.pos) else error.msg
            json_error = InputError(f"bad JSON at column {error.colno}: {cause}", source, error.lineno)

    from rverify.base.yaml_documents import parse_yaml

    try:
        return Document(parse_yaml(text, source), source, text)
    except InputError:
        # Quoted keys say that JSON was meant, so JSON's complaint is the more useful.
        if json_error and re.match(r'[\s\[]*\{\s*"', text):
            raise json_error from None
        raise


def _parse_json(text: str | bytes, source: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise InputError(f"the key {quoted(key)} is given twice", source)
            mapping[key] = value
        return mapping

    def bounded_int(digits: str) -> int:
        if len(digits) > 100:
            raise InputError(f"the number {quoted(digits, 20)} is too long", source)
        return int(digits)

    try:
        data = json.loads(text, object_pairs_hook=without_duplicates, parse_int=bounded_int)
    except RecursionError:
        raise InputError(TOO_DEEP, source) from None
    level = [data] if isinstance(data, (dict, list)) else []
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in members for child in children if isinstance(child, (dict, list))]
        if not level:
            return data
    raise InputError(TOO_DEEP, source)
