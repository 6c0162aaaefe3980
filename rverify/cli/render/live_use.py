"""What the drivers measure on a GPU, in the words of both the table and the picture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.text import shortened
from rverify.base.units import format_size
from rverify.placement.report.records import GpuStatus


class UseWarning(NamedTuple):
    code: str
    text: str


def measured_text(gpu: GpuStatus) -> str | None:
    """`6G, 40%`."""
    if gpu.measured is None:
        return None
    memory, busy = gpu.measured.memory, gpu.measured.utilization
    return ", ".join(
        filter(None, (None if memory is None else format_size(memory), None if busy is None else f"{busy}%"))
    )


def use_warnings(gpu: GpuStatus) -> Iterator[UseWarning]:
    if gpu.foreign_memory or gpu.foreign_pids:
        amount = format_size(gpu.foreign_memory) if gpu.foreign_memory else "some use"
        pids = f" (pid {shortened(', '.join(map(str, gpu.foreign_pids)))})" if gpu.foreign_pids else ""
        yield UseWarning("gpu-foreign-use", f"no job accounts for {amount}{pids}")
    for each in gpu.overuse:
        text = f"job {each.job} uses {format_size(each.used)}, and booked {format_size(each.booked)}"
        yield UseWarning("gpu-overuse", text)
