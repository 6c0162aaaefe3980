"""`usage` as a table, and as a plot of the GPUs held over time."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import accumulate
from math import ceil, floor, log10

from rverify.base.text import plural, printable, shortened
from rverify.base.units import format_duration, format_size
from rverify.cli.render.svg import JOB_COLOURS
from rverify.cli.render.terminal import table
from rverify.placement.report.usage import Holding, Usage, UsageRow

_NONE = {"user": "(unknown)", "type": "(no type)", "gpu": "(any GPU)"}
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 980, 420, 60, 660, 70, 380
_STEPS = 150
_FAINT, _GRID, _OTHERS = "#616e7c", "#e4e7eb", "#9aa5b1"


def usage_text(usage: Usage) -> str:
    if not usage.rows:
        return "No job ran in that time." if usage.since or usage.until else "No job has run."
    total = sum(row.gpu_seconds for row in usage.rows)
    is_measured = any(row.measured_gpu_seconds for row in usage.rows)
    has_places = any(row.gpu and row.gpu.host for row in usage.rows)
    header = [usage.by.upper(), *["HOST", "ID", "MODEL"] * has_places, "JOBS", "GPU-TIME", "SHARE"]
    header += ["MEAN-WAIT", "MAX-WAIT", "LOCAL", "PREEMPTED", *["BUSY", "MEMORY"] * is_measured]

    def cells(row: UsageRow) -> Iterator[object]:
        yield row.key or _NONE[usage.by]
        if has_places and row.gpu:
            yield from (row.gpu.host, row.gpu.id, shortened(row.gpu.model or "", 28))
        yield from (f"{row.jobs:,}", _gpu_time(row.gpu_seconds), f"{row.gpu_seconds / total:.0%}" if total else None)
        yield from (None if wait is None else format_duration(wait) for wait in (row.mean_wait, row.max_wait))
        yield from (None if row.local_share is None else f"{row.local_share:.0%}", f"{row.preempted:,}")
        if is_measured:
            yield None if row.mean_utilization is None else f"{row.mean_utilization:.0f}%"
            yield None if row.mean_memory is None else format_size(round(row.mean_memory))

    return table(header, (list(cells(row)) for row in usage.rows))


def draw_usage(usage: Usage, holdings: Mapping[str | None, Sequence[Holding]]) -> str:
    """One band for each of the largest rows, stacked, and one for the rest."""
    every = [each for held in holdings.values() for each in held]
    first, last = min((each.start for each in every), default=0), max((each.end for each in every), default=0)
    step = max(last - first, 1) / _STEPS
    named, rest = usage.rows[: len(JOB_COLOURS)], usage.rows[len(JOB_COLOURS) :]
    bands = [(shortened(row.key or _NONE[usage.by], 30), [row]) for row in named]
    bands += [(plural(len(rest), "other"), list(rest))] if rest else []
    levels = [_mean_held((each for row in rows for each in holdings[row.key]), first, step) for _, rows in bands]
    tops = list(accumulate(levels, lambda below, band: [a + b for a, b in zip(below, band)], initial=[0.0] * _STEPS))
    tick = _round_step(max(tops[-1]) / 5)
    ticks = max(ceil(max(tops[-1]) / tick - 1e-9), 1)

    def y_of(gpus: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * gpus / (tick * ticks)

    def stairs(level: Sequence[float]) -> list[str]:
        across = (_RIGHT - _LEFT) / _STEPS
        return [f"{_LEFT + across * x:.1f},{y_of(gpus):.1f}" for at, gpus in enumerate(level) for x in (at, at + 1)]

    title = f"GPUs held, by {'GPU' if usage.by == 'gpu' else usage.by}"
    span = f"{_moment(first, '%Y-%m-%d %H:%M')} to {_moment(last, '%Y-%m-%d %H:%M')}" if every else "No job has run"
    parts = [_text(20, 32, title, 'font-size="20" font-weight="bold"'), _text(20, 52, span, f'fill="{_FAINT}"')]
    for gpus in (tick * at for at in range(ticks + 1)):
        parts.append(f'<path d="M{_LEFT} {y_of(gpus):.1f}H{_RIGHT}" stroke="{_GRID}"/>')
        parts.append(_text(_LEFT - 8, y_of(gpus) + 4, f"{gpus:,g}", f'text-anchor="end" fill="{_FAINT}"'))
    layout = "%b %d %H:%M" if last - first > 43200 else "%H:%M:%S"
    for part in (at / 4 for at in range(5) if every):
        x, moment = _LEFT + (_RIGHT - _LEFT) * part, _moment(first + step * _STEPS * part, layout)
        parts.append(_text(x, _BOTTOM + 20, moment, f'text-anchor="middle" fill="{_FAINT}"'))
    for at, ((label, rows), colour) in enumerate(zip(bands, (*JOB_COLOURS, _OTHERS))):
        outline, y = [*stairs(tops[at + 1]), *reversed(stairs(tops[at]))], _TOP + 24 * at
        parts.append(f'<polygon points="{" ".join(outline)}" fill="{colour}"/>')
        parts.append(f'<rect x="{_RIGHT + 20}" y="{y}" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(_RIGHT + 38, y + 11, f"{label}: {_gpu_time(sum(row.gpu_seconds for row in rows))}"))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    font = 'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}><title>{title}</title>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#ffffff"/>', *parts, "</svg>"])


def _mean_held(held: Iterable[Holding], first: float, step: float) -> list[float]:
    """The mean number of GPUs held in each step of time."""
    from_here_on, only_here = [0.0] * (_STEPS + 1), [0.0] * (_STEPS + 1)
    for each in held:
        for moment, change in ((each.start, each.amount), (each.end, -each.amount)):
            at, into = divmod((moment - first) / step, 1)
            from_here_on[int(at)] += change
            only_here[int(at)] -= change * into
    return [max(level + part, 0) for level, part in zip(accumulate(from_here_on), only_here[:_STEPS])]


def _round_step(least: float) -> float:
    power: float = 10 ** floor(log10(max(least, 0.01)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)


def _gpu_time(seconds: float) -> str:
    return f"{seconds / 3600:,.1f}h" if seconds >= 3600 else format_duration(seconds)


def _moment(seconds: float, layout: str) -> str:
    return time.strftime(layout, time.localtime(seconds))


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable(text))}</text>'
