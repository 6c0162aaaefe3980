"""hwloc XML as a plain tree, read within fixed limits and written back in the form that libhwloc expects."""

from __future__ import annotations

import re
from collections.abc import Iterator
from xml.parsers import expat

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEPTH, MAX_DEVICE_ID, MAX_XML_BYTES, MAX_XML_ELEMENTS, TOO_DEEP
from rverify.base.text import quoted

_IO_TYPES = frozenset({"Bridge", "PCIDev", "OSDev"})
_ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\n": "&#10;", "\r": "&#13;", "\t": "&#9;"}
)
_NEEDS_ESCAPE = re.compile('[&<>"\n\r\t]')
_CPUSET = re.compile(r"(?:(?:0[xX])?[0-9a-fA-F]{1,8})?")
_ENDS_EARLY = {"no element found", "unclosed token", "partial character", "unclosed CDATA section"}


class Element:
    """One element. Its `<info>` children are kept apart, as name and value pairs."""

    __slots__ = ("attrs", "children", "infos", "line", "parent", "tag", "text", "type")

    def __init__(self, tag: str, attrs: dict[str, str], parent: Element | None = None, line: int = 0) -> None:
        self.tag = tag
        self.attrs = attrs
        self.parent = parent
        self.line = line
        self.type = attrs.get("type", "") if tag == "object" else ""
        self.children: list[Element] = []
        self.infos: list[tuple[str, str]] = []
        self.text = ""

    @property
    def is_io(self) -> bool:
        return self.type in _IO_TYPES

    def add(self, tag: str, attrs: dict[str, str], line: int = 0) -> Element:
        child = Element(tag, attrs, self, line)
        self.children.append(child)
        return child

    def detach(self) -> None:
        if self.parent and self in self.parent.children:
            self.parent.children.remove(self)

    def move_under(self, parent: Element) -> None:
        self.detach()
        self.parent = parent
        parent.children.append(self)

    def info(self, *names: str) -> str | None:
        """The first of these infos that has a value."""
        return next((value for name in names for key, value in self.infos if key == name and value), None)

    def ancestors(self) -> Iterator[Element]:
        """The objects above this one, nearest first."""
        element = self.parent
        while element is not None and element.type:
            yield element
            element = element.parent

    def objects(self) -> Iterator[Element]:
        """The objects below this element, in document order."""
        stack = self.children[::-1]
        while stack:
            element = stack.pop()
            if element.type:
                yield element
                stack += element.children[::-1]

    def cpuset(self, name: str = "cpuset") -> int | None:
        """A bitmap attribute as an integer. hwloc writes 32-bit words, highest first, and leaves out zeros."""
        text = self.attrs.get(name)
        if text is None:
            return None
        words = text.strip().split(",")
        infinite = words[0] == "0xf...f"
        words = words[infinite:]
        if len(words) * 32 > MAX_DEVICE_ID + 1:
            raise InputError(f"{name} has more than the limit of {MAX_DEVICE_ID + 1:,} CPUs", line=self.line)
        mask = -1 if infinite else 0
        for word in words:
            if not word:
                mask <<= 32
            elif _CPUSET.fullmatch(word):
                mask = mask << 32 | int(word, 16)
            else:
                raise InputError(f"{name}={quoted(text)} is not an hwloc bitmap", line=self.line)
        return mask & (1 << MAX_DEVICE_ID + 1) - 1 if infinite else mask


def parse_xml(text: str, source: str) -> Element:
    """The `<topology>` element."""
    body = text.lstrip("\ufeff \t\r\n").rstrip("\0 \t\r\n")
    if not body:
        raise InputError("the file is empty", source)
    if len(body) > MAX_XML_BYTES:
        raise InputError(f"larger than the limit of {MAX_XML_BYTES >> 20} MiB", source)
    if not body.startswith("<"):
        hint = "are the arguments swapped?" if body[0] in "{[" or "R_lite" in body else "make one with: lstopo --of xml"
        raise InputError(f"hwloc XML was expected, and this starts with {quoted(body[:20])}; {hint}", source)
    if body.count("<") - body.count("</") > MAX_XML_ELEMENTS:
        raise InputError(f"has more than the limit of {MAX_XML_ELEMENTS:,} elements", source)
    root = _Builder(source, text.count("\n", 0, text.index("<"))).parse(body)
    if root.tag != "topology":
        raise InputError(f"not an hwloc topology: the root element is <{root.tag[:40]}>, not <topology>", source)
    return root


class _Builder:
    def __init__(self, source: str, lines_before: int) -> None:
        self._source = source
        self._lines_before = lines_before
        self._stack = [Element("", {})]
        # The text is already decoded, whatever encoding its first line claims.
        self._parser = expat.ParserCreate("utf-8")
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.StartDoctypeDeclHandler = self._doctype

    def parse(self, text: str) -> Element:
        try:
            self._parser.Parse(text.encode(errors="replace"), True)
        except expat.ExpatError as error:
            cause = expat.ErrorString(error.code)
            cause = "the XML ends too early; is the file truncated?" if cause in _ENDS_EARLY else f"bad XML: {cause}"
            raise InputError(cause, self._source, error.lineno + self._lines_before) from None
        return self._stack[0].children[0]

    def _start(self, tag: str, attrs: dict[str, str]) -> None:
        holder = self._stack[-1]
        if len(self._stack) > MAX_DEPTH:
            raise InputError(TOO_DEEP, self._source, self._parser.CurrentLineNumber)
        if tag == "info" and holder.tag:
            holder.infos.append((attrs.get("name", ""), attrs.get("value", "")))
            self._stack.append(holder)
            return
        self._stack.append(holder.add(tag, attrs, self._parser.CurrentLineNumber + self._lines_before))
        if tag in ("indexes", "u64values", "userdata"):
            self._parser.CharacterDataHandler = self._text

    def _end(self, tag: str) -> None:
        self._stack.pop()
        if tag not in ("object", "info"):
            self._parser.CharacterDataHandler = None

    def _text(self, text: str) -> None:
        self._stack[-1].text += text

    def _doctype(self, _name: str, _system: str | None, _public: str | None, has_declarations: int) -> None:
        if has_declarations:
            cause = "declares XML entities or defaults, which hwloc never writes and which can expand without limit"
            raise InputError(cause, self._source, self._parser.CurrentLineNumber)


def write_xml(root: Element) -> str:
    dtd = "hwloc2.dtd" if "version" in root.attrs else "hwloc.dtd"
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', f'<!DOCTYPE topology SYSTEM "{dtd}">']
    _write(root, "", lines)
    return "\n".join(lines) + "\n"


def _write(element: Element, indent: str, lines: list[str]) -> None:
    opening = indent + "<" + element.tag + "".join([f' {k}="{_escaped(v)}"' for k, v in element.attrs.items()])
    if element.text:
        lines.append(f"{opening}>{_escaped(element.text)}</{element.tag}>")
    elif element.children or element.infos:
        lines.append(opening + ">")
        # libhwloc takes nothing but objects once it has met the first one.
        lines += [f'{indent}  <info name="{_escaped(k)}" value="{_escaped(v)}"/>' for k, v in element.infos]
        for child in element.children:
            _write(child, indent + "  ", lines)
        lines.append(f"{indent}</{element.tag}>")
    else:
        lines.append(opening + "/>")


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES) if _NEEDS_ESCAPE.search(text) else text
