"""Tables, findings and progress for a terminal. Text from outside is made printable here."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from rverify.base.text import plural, printable
from rverify.cli.common import echo_json

if TYPE_CHECKING:
    from rverify.verify.findings import Report

_COLOURS = {"error": "red", "denied": "red", "FAIL": "red", "warning": "yellow", "pending": "yellow", "ok": "green"}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([printable("-" if cell is None else str(cell) or "-") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    head, *body = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join([click.style(head, bold=True), *body])


def verdict(word: str) -> str:
    return click.style(word, fg=_COLOURS.get(word), bold=True)


def labelled(label: str, code: str, message: str) -> str:
    """`error  gpu-missing  ...`, with later lines indented."""
    indent = "\n" + " " * (len(label) + 2)
    return f"{verdict(label)}  {code}  {indent.join(map(printable, message.split(chr(10))))}"


def finish_with_report(report: Report, as_json: bool) -> None:
    """Print a report and exit with its status."""
    if as_json:
        echo_json(report.to_dict())
    else:
        if report.chain:
            click.echo(printable(" > ".join(report.chain)))
        if report.allocation:
            click.echo(table(("RANKS", "HOSTS", "CORES", "CPUS", "GPUS"), report.allocation) + "\n")
        for finding in report.findings:
            click.echo(labelled(finding.severity, finding.code, finding.message))
        errors = len(report.errors)
        counts = f"{plural(errors, 'error')}, {plural(len(report.findings) - errors, 'warning')}"
        click.echo(f"{verdict('ok' if report.ok else 'FAIL')}: {counts}")
    raise click.exceptions.Exit(0 if report.ok else 1)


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
            click.echo(f"\r[{bar:-<30}] {done:,} of {total:,} {self._noun}", err=True, nl=False)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            click.echo("\r\x1b[K", err=True, nl=False)
