"""Tables, findings and progress for a terminal. Text from outside is made printable here."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from rverify.base.text import plural, printable

if TYPE_CHECKING:
    from rverify.verify.findings import Report

_BOLD, _RED, _GREEN, _YELLOW = "1", "1;31", "1;32", "1;33"
_STYLES = {"error": _RED, "denied": _RED, "FAIL": _RED, "warning": _YELLOW, "pending": _YELLOW, "ok": _GREEN}


def _styled(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def echo_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([printable("-" if cell is None else str(cell) or "-") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    head, *body = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join([_styled(head, _BOLD), *body])


def verdict(word: str) -> str:
    return _styled(word, _STYLES.get(word, _BOLD))


def labelled(label: str, code: str, message: str) -> str:
    """`error  gpu-missing  ...`, with later lines indented."""
    indent = "\n" + " " * (len(label) + 2)
    return f"{verdict(label)}  {code}  {indent.join(map(printable, message.split(chr(10))))}"


def finish_with_report(report: Report, as_json: bool) -> NoReturn:
    """Print a report and exit with its status."""
    if as_json:
        echo_json(report.to_dict())
    else:
        if report.chain:
            print(printable(" > ".join(report.chain)))
        if report.allocation:
            print(table(("RANKS", "HOSTS", "CORES", "CPUS", "GPUS"), report.allocation) + "\n")
        for finding in report.findings:
            print(labelled(finding.severity, finding.code, finding.message))
        errors = len(report.errors)
        counts = f"{plural(errors, 'error')}, {plural(len(report.findings) - errors, 'warning')}"
        print(f"{verdict('ok' if report.ok else 'FAIL')}: {counts}")
    sys.exit(0 if report.ok else 1)


class Progress:
    """A line on stderr that shows only on a terminal, and only once the work has taken a moment."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._due = time.monotonic() + 0.3 if sys.stderr.isatty() else float("inf")
        self._shown = False

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due:
            self._due, self._shown = time.monotonic() + 0.1, True
            bar = "#" * (30 * done // max(total, 1))
            print(f"\r[{bar:-<30}] {done:,} of {total:,} {self._noun}", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
