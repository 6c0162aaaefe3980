"""Describe the use that a driver measures on a GPU, in the same words for `status` and for its SVG."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.text import shortened
from rverify.base.units import format_size
from rverify.placement.report.records import GpuStatus
from rverify.placement.report.use_findings import OVERUSE, STRAY_USE


class UseWarning(NamedTuple):
    """A use of a GPU that was not booked. `code` is that of the finding, such as `gpu-overuse`."""

    code: str
    text: str


def measured_text(gpu: GpuStatus) -> str | None:
    """Return a GPU's memory in use and its utilization, as in `6G, 40%`, or None if it was not measured."""
    if gpu.measured is None:
        return None
    parts = []
    if gpu.measured.memory is not None:
        parts.append(format_size(gpu.measured.memory))
    if gpu.measured.utilization is not None:
        parts.append(f"{gpu.measured.utilization}%")
    return ", ".join(parts)


def use_warnings(gpu: GpuStatus) -> Iterator[UseWarning]:
    """Yield a warning for any use of a GPU outside of jobs, and one for each job that uses what it did not book."""
    for stray in gpu.stray_use:
        amount = f"{format_size(stray.used)} of it" if stray.used else "it"
        yield UseWarning(STRAY_USE, f"job {stray.job} uses {amount}, and does not hold it")
    if gpu.foreign_memory or gpu.foreign_pids:
        amount = format_size(gpu.foreign_memory) if gpu.foreign_memory else "some use"
        pids = f" (pid {shortened(', '.join(map(str, gpu.foreign_pids)))})" if gpu.foreign_pids else ""
        yield UseWarning("gpu-foreign-use", f"no job accounts for {amount}{pids}")
    for overuse in gpu.overuse:
        text = f"job {overuse.job} uses {format_size(overuse.used)}, and booked {format_size(overuse.booked)}"
        yield UseWarning(OVERUSE, text)
