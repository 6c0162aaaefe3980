"""GPU use and the queue over time, for one simulated run or several. Only this file needs matplotlib."""

from __future__ import annotations

import io
import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle
from typing import Any

from rverify.base.errors import InputError, UnavailableError
from rverify.base.text import plural, printable, shortened
from rverify.base.units import format_duration
from rverify.placement.simulate.simulator import Run

FORMATS = ("png", "svg", "pdf")
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))
_MOST_STEPS = 300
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


def check_plot_file(path: str) -> str:
    """The format that the name asks for. Call it first, so that a long run is not lost to a slip."""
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
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

    first = next(iter(runs.values())).timeline
    end = max(run.timeline.moments[-1].time for run in runs.values()) or 1
    unit, scale = next(((unit, scale) for unit, scale in _UNITS if end >= 3 * scale), ("seconds", 1))
    with rc_context(_STYLE):
        figure = Figure(figsize=(10, 6.5), dpi=130, layout="constrained")
        use = figure.add_subplot(2, 1, 1)
        queue = figure.add_subplot(2, 1, 2, sharex=use)
        scale = 1 if first.is_instant else scale
        # Each line is thinner than the one under it, so that runs which come out alike all show.
        widths = (1.3 + 2.1 * below / len(runs) for below in reversed(range(len(runs))))
        pens = ({"color": colour, "linewidth": width} for colour, width in zip(cycle(_COLOURS), widths))
        lines = [_draw_run(use, queue, run, end, scale, pen) for run, pen in zip(runs.values(), pens)]
        figure.suptitle(printable(title), x=0.01, ha="left", fontweight="bold")
        use.set(title="GPU capacity allocated", ylim=(0, 1.03), xlim=(0, 1.01 * end / scale))
        use.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        use.tick_params(labelbottom=False)
        queue.set(title="Jobs waiting", ylim=(0, max(queue.get_ylim()[1], 1.05)))
        queue.set_xlabel("Jobs considered, in the order listed" if first.is_instant else f"Time in {unit}")
        queue.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        queue.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        queue.xaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))
        queue.xaxis.set_major_formatter(StrMethodFormatter("{x:,.9g}"))
        labels = [_label(name, run) for name, run in runs.items()]
        figure.legend(lines, labels, loc="outside lower left", frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format=image_format)
    return image.getvalue()


def _draw_run(use: Any, queue: Any, run: Run, end: float, scale: float, pen: Mapping[str, object]) -> Any:
    timeline = run.timeline
    times = [moment.time for moment in timeline.moments]
    allocated = [moment.held_gpus / (timeline.gpus or 1) for moment in timeline.moments]
    for axes, values in ((use, allocated), (queue, [moment.waiting_jobs for moment in timeline.moments])):
        if len(times) > _MOST_STEPS and not timeline.is_instant:
            middles, means = _averaged(times, values, end)
            (line,) = axes.plot([time / scale for time in middles], means, **pen)
        else:
            edges = [time / scale for time in (*times, 1.01 * end)]
            (line,) = axes.step(edges, [*values, values[-1]], where="post", **pen)
    return line


def _averaged(times: Sequence[float], values: Sequence[float], end: float) -> tuple[list[float], list[float]]:
    """The middles of equal spans of time, and the mean over each. Thousands of steps would be a smear."""
    areas = [0.0, *accumulate(value * (later - time) for time, later, value in zip(times, times[1:], values))]

    def area_until(time: float) -> float:
        at = bisect_right(times, time) - 1
        return areas[at] + values[at] * (time - times[at])

    span = end / _MOST_STEPS
    starts = [step * span for step in range(_MOST_STEPS)]
    return [start + span / 2 for start in starts], [(area_until(at + span) - area_until(at)) / span for at in starts]


def _label(name: str, run: Run) -> str:
    summary, facts = run.placement.summary, []
    if summary["allocation_ratio"] is not None:
        facts.append(f"{summary['allocation_ratio']:.1%} allocated, {summary['stranded_ratio']:.1%} stranded")
    if summary["max_wait"]:
        facts.append(f"mean wait {format_duration(summary['mean_wait'])}")
    if unplaced := summary["pending"] + summary["denied"]:
        facts.append(f"{plural(unplaced, 'job')} not placed")
    return f"{shortened(printable(name), 40)}:  {', '.join(facts)}"
