"""Plot GPU use and the queue over time, for one simulated run or several. Only this module needs matplotlib."""

from __future__ import annotations

import io
import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple

from rverify.base.errors import InputError, UnavailableError
from rverify.base.text import plural, printable, shortened
from rverify.base.units import format_duration
from rverify.placement.simulate.simulator import Run

FORMATS = ("png", "svg", "pdf")
# The palette of Okabe and Ito, whose colours colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_MAX_STEPS = 300  # a line with more steps is averaged, since it would be a smear
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "svg.fonttype": "none",
    "text.parse_math": False,  # a file's name stays text
}


class _TimeUnit(NamedTuple):
    name: str
    seconds: int


_SECONDS = _TimeUnit("seconds", 1)
_LARGER_UNITS = (_TimeUnit("days", 86400), _TimeUnit("hours", 3600), _TimeUnit("minutes", 60))


def check_plot_file(path: str) -> str:
    """Check that a plot can be written to `path`, and return the image format that its extension names.

    Call this before the simulation, so that a long run is not lost to a typo.
    """
    extension = os.path.splitext(path)[1][1:].lower()
    if extension not in FORMATS:
        raise InputError(f"the name of a plot must end in one of .{', .'.join(FORMATS)}", path)
    if os.path.isdir(path):
        raise InputError("cannot write it: it is a directory", path)
    if not os.path.isdir(os.path.dirname(path) or os.curdir):
        raise InputError("cannot write it: its directory does not exist", path)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UnavailableError("--plot needs matplotlib; install it with: pip install 'rverify[plot]'") from None
    return extension


def draw(runs: Mapping[str, Run], title: str, image_format: str) -> bytes:
    """Return an image with two plots, the GPUs allocated and the jobs waiting, and a line in both for each run."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

    # If all jobs arrive at once and none ends, the x axis counts jobs in place of time.
    is_instant = next(iter(runs.values())).timeline.is_instant
    end = max(run.timeline.moments[-1].time for run in runs.values()) or 1
    unit = _SECONDS if is_instant else _unit_for(end)
    with rc_context(_STYLE):
        figure = Figure(figsize=(10, 6.5), dpi=130, layout="constrained")
        use_axes = figure.add_subplot(2, 1, 1)
        queue_axes = figure.add_subplot(2, 1, 2, sharex=use_axes)
        figure.suptitle(printable(title), x=0.01, ha="left", fontweight="bold")

        lines = []
        for index, (run, colour) in enumerate(zip(runs.values(), cycle(_COLOURS))):
            # Each line is thinner than the one under it, so that runs which come out alike all show.
            lines_above = len(runs) - 1 - index
            line_style = {"color": colour, "linewidth": 1.3 + 2.1 * lines_above / len(runs)}
            lines.append(_draw_run(use_axes, queue_axes, run, end, unit.seconds, line_style))

        use_axes.set(title="GPU capacity allocated", ylim=(0, 1.03), xlim=(0, 1.01 * end / unit.seconds))
        use_axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        use_axes.tick_params(labelbottom=False)

        queue_axes.set(title="Jobs waiting", ylim=(0, max(queue_axes.get_ylim()[1], 1.05)))
        queue_axes.set_xlabel("Jobs considered, in the order listed" if is_instant else f"Time in {unit.name}")
        queue_axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        queue_axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        queue_axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))
        queue_axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.9g}"))

        # The labels are set afterwards, since matplotlib before 3.10 drops one that starts with an underscore.
        legend = figure.legend(lines, ["run"] * len(lines), loc="outside lower left", frameon=False)
        for text, (name, run) in zip(legend.get_texts(), runs.items()):
            text.set_text(_legend_label(name, run))
        image = io.BytesIO()
        figure.savefig(image, format=image_format)
    return image.getvalue()


def _unit_for(seconds: float) -> _TimeUnit:
    """Return the largest unit of which the run lasts at least three."""
    for unit in _LARGER_UNITS:
        if seconds >= 3 * unit.seconds:
            return unit
    return _SECONDS


def _draw_run(
    use_axes: Any, queue_axes: Any, run: Run, end: float, unit_seconds: float, line_style: Mapping[str, object]
) -> Any:
    """Draw one run in both plots, and return one of its lines for the legend."""
    timeline = run.timeline
    times = [moment.time for moment in timeline.moments]
    allocated = [moment.held_gpus / (timeline.gpus or 1) for moment in timeline.moments]
    waiting = [moment.waiting_jobs for moment in timeline.moments]
    for axes, values in ((use_axes, allocated), (queue_axes, waiting)):
        if len(times) > _MAX_STEPS and not timeline.is_instant:
            middles, means = _average_steps(times, values, end)
            (line,) = axes.plot([time / unit_seconds for time in middles], means, **line_style)
        else:
            # The last value is held to the right edge of the plot.
            edges = [time / unit_seconds for time in (*times, 1.01 * end)]
            (line,) = axes.step(edges, [*values, values[-1]], where="post", **line_style)
    return line


def _average_steps(times: Sequence[float], values: Sequence[float], end: float) -> tuple[list[float], list[float]]:
    """Average a step function over `_MAX_STEPS` equal spans of time. Return the spans' middles, and their means."""
    step_areas = (value * (next_time - time) for time, next_time, value in zip(times, times[1:], values))
    area_before_step = list(accumulate(step_areas, initial=0.0))

    def area_until(time: float) -> float:
        step = bisect_right(times, time) - 1
        return area_before_step[step] + values[step] * (time - times[step])

    span = end / _MAX_STEPS
    starts = [index * span for index in range(_MAX_STEPS)]
    middles = [start + span / 2 for start in starts]
    means = [(area_until(start + span) - area_until(start)) / span for start in starts]
    return middles, means


def _legend_label(name: str, run: Run) -> str:
    summary = run.placement.summary
    facts = []
    if summary["allocation_ratio"] is not None:
        facts.append(f"{summary['allocation_ratio']:.1%} allocated, {summary['stranded_ratio']:.1%} stranded")
    if summary["max_wait"]:
        facts.append(f"mean wait {format_duration(summary['mean_wait'])}")
    unplaced = summary["pending"] + summary["denied"]
    if unplaced:
        facts.append(f"{plural(unplaced, 'job')} not placed")
    return f"{shortened(printable(name), 40)}:  {', '.join(facts)}"
