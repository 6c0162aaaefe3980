"""Tables, findings and progress for a terminal. Text from outside is made printable here."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NoReturn

import click

from rverify.base.text import plural, printable

if TYPE_CHECKING:
    from click._termui_impl import ProgressBar

    from rverify.verify.findings import Fault, Report

_BOLD, _RED, _GREEN, _YELLOW = "1", "1;31", "1;32", "1;33"
_STYLES = {
    "error": _RED,
    "denied": _RED,
    "FAIL": _RED,
    "warning": _YELLOW,
    "pending": _YELLOW,
    "preempted": _YELLOW,
    "ok": _GREEN,
}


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


def warn(faults: Iterable[Fault]) -> None:
    """On standard error, one line each, for a command whose output is something else."""
    for fault in faults:
        print(f"rverify: warning: {printable(fault.line)}", file=sys.stderr)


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


@contextmanager
def progress_bar(noun: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). The bar shows only on a terminal, once the work has taken a moment."""
    due = time.monotonic() + 0.3 if sys.stderr.isatty() else float("inf")
    bars: list[ProgressBar[int]] = []

    def advance(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due or (bars and done == total):
            due = time.monotonic() + 0.1
            if not bars:
                bar = click.progressbar(length=total, label=noun, show_pos=True, file=sys.stderr)
                bars.append(stack.enter_context(bar))
            bars[0].update(done - bars[0].pos)

    with ExitStack() as stack:
        yield advance
