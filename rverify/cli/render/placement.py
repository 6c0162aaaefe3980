"""Simulated runs as text: one in full, or several side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from rverify.base.text import plural, printable, shortened
from rverify.base.units import format_duration
from rverify.cli.render.terminal import labelled, table
from rverify.placement.simulate.simulator import Outcome, Placement
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet

_count, _percent = "{:,}".format, "{:.1%}".format
_COMPARED: dict[str, tuple[str, Callable[[Any], str]]] = {
    "placed": ("jobs placed", _count),
    "pending": ("jobs pending", _count),
    "denied": ("jobs denied", _count),
    "preempted": ("jobs preempted", _count),
    "allocation_ratio": ("GPUs allocated", _percent),
    "peak_allocation_ratio": ("at the peak", _percent),
    "stranded_ratio": ("GPUs stranded", _percent),
    "mean_wait": ("mean wait", format_duration),
    "p50_wait": ("median wait", format_duration),
    "p90_wait": ("90% wait at most", format_duration),
    "p99_wait": ("99% wait at most", format_duration),
    "max_wait": ("longest wait", format_duration),
    "makespan": ("the run takes", format_duration),
    "local_share": ("GPU jobs with local cores", _percent),
    "transfers": ("transfers", _count),
}


def comparison_text(results: Mapping[str, Placement]) -> str:
    summaries = [result.summary for result in results.values()]
    rows = (
        (label, *(None if summary[key] is None else show(summary[key]) for summary in summaries))
        for key, (label, show) in _COMPARED.items()
        if key == "placed" or any(summary[key] for summary in summaries)
    )
    hint = (
        ""
        if all(result.ok for result in results.values())
        else "\n\nWithout --compare, a run says why jobs are not placed."
    )
    return table(("", *map(printable, results)), rows) + hint


def placement_text(result: Placement, most: int | None) -> str:
    """At most `most` rows of each table."""
    placed = [(number, job) for number, job in enumerate(result.jobs, 1) if job.start is not None]
    blocks = []
    if placed:
        header = ("JOB", "NAME", "START", "HOSTS", "CORES", "GPUS", "NICS")
        blocks.append(table(header, (_row(*pair) for pair in placed[:most])) + _more(len(placed), most, "job"))
    refused = Counter((job.state, job.name, job.reason) for job in result.jobs if job.reason)
    lines = [
        labelled(state, reason.code, f"{printable(name)}{f' ({count:,} jobs)' if count > 1 else ''}: {reason.message}")
        for (state, name, reason), count in list(refused.items())[:most]
    ]
    if lines:
        blocks.append("\n".join(lines) + _more(len(refused), most, "reason"))
    return "\n\n".join([*blocks, _summary(result.summary, most)])


def _row(number: int, job: Outcome) -> tuple[object, ...]:
    def distinct(values: list[object]) -> str:
        return shortened(" ".join(dict.fromkeys(map(str, values))), 40)

    return (
        number,
        job.name,
        format_duration(job.start or 0),
        shortened(str(Hostlist(grant.host for grant in job.nodes)), 40),
        distinct([grant.cores for grant in job.nodes]),
        distinct([IdSet(grant.gpus) for grant in job.nodes]),
        distinct([",".join(grant.nics) for grant in job.nodes]),
    )


def _summary(summary: Mapping[str, Any], most: int | None) -> str:
    gpus = summary["gpus"]
    rows = [(gpu["host"], gpu["id"], gpu["max_sessions"], gpu["jobs"], f"{gpu['use']:.0%}") for gpu in gpus[:most]]
    lines = [table(("HOST", "GPU", "LIMIT", "JOBS", "USE"), rows) + _more(len(gpus), most, "GPU"), ""] if rows else []
    lines.append(", ".join(f"{summary[state]:,} {state}" for state in ("placed", "pending", "denied")))
    if summary["preempted"]:
        lines[-1] += f"; {summary['preempted']:,} of those placed ended early, by preemption"
    if summary["placed"]:
        mean, longest, makespan = (format_duration(summary[key]) for key in ("mean_wait", "max_wait", "makespan"))
        spread = "".join(f"{n}% at most {format_duration(summary[f'p{n}_wait'])}, " for n in (50, 90, 99))
        lines.append(
            f"wait: mean {mean}, {spread * bool(summary['max_wait'])}longest {longest}; the run takes {makespan}"
        )
    if gpus:
        ratios = (summary[key] for key in ("allocation_ratio", "peak_allocation_ratio", "stranded_ratio"))
        lines.append("GPU use: {:.0%} allocated, {:.0%} at the peak, {:.0%} stranded".format(*ratios))
    if summary["local_share"] is not None:
        lines.append(f"local: {summary['local_share']:.0%} of GPU jobs have cores next to each of their GPUs")
    if summary["transfers"]:
        lines.append(f"transfers: {plural(summary['transfers'], 'job')} left the node of the last stage")
    return "\n".join(lines)


def _more(total: int, most: int | None, noun: str) -> str:
    return f"\n... and {plural(total - most, f'more {noun}')} (--all lists them)" if most and total > most else ""
