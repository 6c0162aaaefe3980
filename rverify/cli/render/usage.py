"""Write `usage` as a table, or draw it as an SVG plot of the GPUs held over time."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import ceil, floor, log10
from typing import NamedTuple

from rverify.base.text import plural, shortened
from rverify.base.units import format_duration, format_size
from rverify.cli.render.canvas import FAINT, JOB_COLOURS, Canvas, Point
from rverify.cli.render.terminal import table
from rverify.placement.report.usage import Holding, Usage, UsageRow

_LABEL_FOR_MISSING_KEY = {"user": "(unknown)", "account": "(no account)", "type": "(no type)", "gpu": "(any GPU)"}

# The image, and the edges of the plot within it, in pixels. The legend is to the right of the plot.
_WIDTH = 980
_HEIGHT = 420
_LEFT = 60
_RIGHT = 660
_TOP = 70
_BOTTOM = 380

_STEPS = 150  # the time axis is cut into this many equal steps
_GRID_COLOUR = "#e4e7eb"
_OTHERS_COLOUR = "#9aa5b1"


class _Band(NamedTuple):
    """One layer of the stacked plot: one row of the report, or all of its smallest rows together."""

    label: str
    colour: str
    rows: Sequence[UsageRow]


def usage_text(usage: Usage) -> str:
    """Return the report as a table. The columns for hosts and for measurements appear only if some row has them."""
    if not usage.rows:
        subject = "No job with GPUs" if usage.by in ("gpu", "job") else "No job"
        return f"{subject} ran in that time." if usage.since or usage.until else f"{subject} has run."
    total_gpu_seconds = sum(row.gpu_seconds for row in usage.rows)
    has_hosts = any(row.gpu and row.gpu.host for row in usage.rows)
    has_accounts = any(row.job and row.job.account for row in usage.rows)
    has_measurements = any(row.measured_gpu_seconds for row in usage.rows)
    has_peaks = any(row.peak_gpu_memory for row in usage.rows)

    header = [usage.by.upper()]
    if has_hosts:
        header += ["HOST", "ID", "MODEL"]
    if usage.by == "job":
        header += ["USER", "ACCOUNT"] if has_accounts else ["USER"]
    header.append("RUNS" if usage.by == "job" else "JOBS")
    header += ["GPU-TIME", "SHARE", "MEAN-WAIT", "MAX-WAIT", "LOCAL", "PREEMPTED"]
    if has_measurements:
        header += ["BUSY", "MEMORY", "IDLE", "MEASURED"]
    if has_peaks:
        header += ["PEAK", "BOOKED"]

    rows = []
    for row in usage.rows:
        cells: list[object] = [row.key or _LABEL_FOR_MISSING_KEY[usage.by]]
        if has_hosts:
            cells += [row.gpu.host, row.gpu.id, row.gpu.model] if row.gpu else [None, None, None]
        if row.job:
            cells += [row.job.user, row.job.account] if has_accounts else [row.job.user]
        cells += [
            f"{row.jobs:,}",
            _format_gpu_time(row.gpu_seconds),
            f"{row.gpu_seconds / total_gpu_seconds:.0%}" if total_gpu_seconds else None,
            None if row.mean_wait is None else format_duration(row.mean_wait),
            None if row.max_wait is None else format_duration(row.max_wait),
            None if row.local_share is None else f"{row.local_share:.0%}",
            f"{row.preempted:,}",
        ]
        if has_measurements:
            cells.append(None if row.mean_utilization is None else f"{row.mean_utilization:.0f}%")
            cells.append(None if row.mean_memory is None else format_size(round(row.mean_memory)))
            cells.append(None if row.idle_gpu_seconds is None else _format_gpu_time(row.idle_gpu_seconds))
            cells.append(f"{row.measured_gpu_seconds / row.gpu_seconds:.0%}" if row.gpu_seconds else None)
        if has_peaks:
            cells += [format_size(size) if size else None for size in (row.peak_gpu_memory, row.booked_gpu_memory)]
        rows.append(cells)
    return table(header, rows)


def draw_usage(usage: Usage, holdings: Mapping[str | None, Sequence[Holding]]) -> str:
    """Return an SVG plot with a stacked band for each of the largest rows, and one for the rest.

    `holdings` has the jobs behind each row of `usage`, by the row's key.
    """
    all_holdings = [holding for row_holdings in holdings.values() for holding in row_holdings]
    start = min((holding.start for holding in all_holdings), default=0)
    end = max((holding.end for holding in all_holdings), default=0)
    step_seconds = max(end - start, 1) / _STEPS

    # Band i lies between edges[i] and edges[i + 1]. An edge has a number of GPUs for each step of time.
    bands = _bands_of(usage)
    edges = [[0.0] * _STEPS]
    for band in bands:
        band_holdings = (holding for row in band.rows for holding in holdings[row.key])
        heights = _mean_gpus_held(band_holdings, start, step_seconds)
        edges.append([below + height for below, height in zip(edges[-1], heights)])

    peak = max(edges[-1])
    gpus_per_tick = _round_up_to_1_2_5(peak / 5)
    tick_count = max(ceil(peak / gpus_per_tick - 1e-9), 1)  # a rounding error must not add a tick
    axis_top = gpus_per_tick * tick_count

    canvas = Canvas()
    title = f"GPUs held, by {'GPU' if usage.by == 'gpu' else usage.by}"
    period = f"{_format_time(start)} to {_format_time(end)}" if all_holdings else "No job has run"
    canvas.text(20, 32, title, size=20, bold=True)
    canvas.text(20, 52, period, colour=FAINT)
    for tick in range(tick_count + 1):
        gpus = gpus_per_tick * tick
        y = _y_of(gpus, axis_top)
        canvas.horizontal_line(_LEFT, _RIGHT, y, _GRID_COLOUR)
        canvas.text(_LEFT - 8, y + 4, f"{gpus:,g}", colour=FAINT, anchor="end")
    if all_holdings:
        _draw_time_axis(canvas, start, step_seconds * _STEPS)
    for index, band in enumerate(bands):
        upper_edge = _staircase(edges[index + 1], axis_top)
        lower_edge = _staircase(edges[index], axis_top)
        canvas.polygon([*upper_edge, *reversed(lower_edge)], band.colour)
        legend_y = _TOP + 24 * index
        gpu_time = _format_gpu_time(sum(row.gpu_seconds for row in band.rows))
        canvas.rect(_RIGHT + 20, legend_y, 12, 12, band.colour, radius=0)
        canvas.text(_RIGHT + 38, legend_y + 11, f"{band.label}: {gpu_time}")
    return canvas.to_svg(title, _WIDTH, _HEIGHT)


def _bands_of(usage: Usage) -> list[_Band]:
    """Give each row a band while the colours last, and put the other rows in one. The largest rows come first."""
    bands = []
    for row, colour in zip(usage.rows, JOB_COLOURS):
        label = shortened(row.key or _LABEL_FOR_MISSING_KEY[usage.by], 30)
        bands.append(_Band(label, colour, [row]))
    other_rows = usage.rows[len(JOB_COLOURS) :]
    if other_rows:
        bands.append(_Band(plural(len(other_rows), "other"), _OTHERS_COLOUR, other_rows))
    return bands


def _mean_gpus_held(holdings: Iterable[Holding], start: float, step_seconds: float) -> list[float]:
    """Return the mean number of GPUs held in each step of time.

    A job that takes 2 GPUs a quarter of the way through step 3 adds 2 to step 3 and all later steps. Step 3 alone is
    then corrected by -0.5, for the quarter before the job began. The job's end is the same with the opposite sign.
    """
    changes = [0.0] * (_STEPS + 1)
    corrections = [0.0] * (_STEPS + 1)
    for holding in holdings:
        for moment, change in ((holding.start, holding.amount), (holding.end, -holding.amount)):
            step, fraction_of_step = divmod((moment - start) / step_seconds, 1)
            changes[int(step)] += change
            corrections[int(step)] -= change * fraction_of_step
    return [max(level + correction, 0) for level, correction in zip(accumulate(changes), corrections[:_STEPS])]


def _draw_time_axis(canvas: Canvas, start: float, seconds: float) -> None:
    layout = "%b %d %H:%M" if seconds > 12 * 3600 else "%H:%M:%S"
    for fraction in (0, 0.25, 0.5, 0.75, 1):
        x = _LEFT + (_RIGHT - _LEFT) * fraction
        canvas.text(x, _BOTTOM + 20, _format_time(start + seconds * fraction, layout), colour=FAINT, anchor="middle")


def _staircase(gpus_by_step: Sequence[float], axis_top: float) -> list[Point]:
    """Return the points of a band's edge from left to right, with a level line for each step."""
    step_width = (_RIGHT - _LEFT) / _STEPS
    points = []
    for step, gpus in enumerate(gpus_by_step):
        y = _y_of(gpus, axis_top)
        points.append(Point(_LEFT + step_width * step, y))
        points.append(Point(_LEFT + step_width * (step + 1), y))
    return points


def _y_of(gpus: float, axis_top: float) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * gpus / axis_top


def _round_up_to_1_2_5(value: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten: 0.3 becomes 0.5, and 12 becomes 20."""
    power: float = 10 ** floor(log10(max(value, 0.01)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= value)


def _format_gpu_time(seconds: float) -> str:
    return f"{seconds / 3600:,.1f}h" if seconds >= 3600 else format_duration(seconds)


def _format_time(seconds: float, layout: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(layout, time.localtime(seconds))
