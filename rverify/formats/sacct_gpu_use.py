"""Work out how much a job used its GPUs, from `gres/gpuutil` and `gres/gpumem` of its steps.

slurmstepd samples each task's own processes, summed over all GPUs, and keeps the highest sample. TRESUsageInTot adds
those peaks up over the step's tasks, and TRESUsageInAve divides that by the tasks, not by the GPUs. So a step is taken
to stay at its peak while it runs, which gives an upper bound. Steps that run at once add up: no process is in two.

For example, a job holds 2 GPUs for 4 hours, and a step with a total of 160 runs for one of them. That is 80% of the
GPUs for a quarter of the time, or 20%.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

from rverify.formats.sacct import SacctJob, SacctStep
from rverify.formats.sacct_values import NO_PEAKS, GpuPeaks, Tres
from rverify.placement.report.history import MeanUse

_EXTERN = "extern"  # the step that only holds the allocation, and any ssh session
_SCRIPT_STEPS = ("batch", "interactive")  # each has one task, and lasts as long as the job


class _Span(NamedTuple):
    """A step, placed within its job."""

    start: float  # seconds after the job's start
    end: float
    step: SacctStep
    gpus: int
    peaks: GpuPeaks  # of all of its tasks together


class _Mean(NamedTuple):
    """One figure, for each GPU."""

    value: float | None
    seconds: float  # for which it is known; time in which that holds for half of the GPUs counts half


def mean_use(job: SacctJob) -> MeanUse | None:
    """Return the mean use of each GPU that a job held or had shares of, or None if Slurm measured none of it."""
    if not job.has_gpus:
        return None
    gpus = gpus_touched(job.held)
    spans = list(_spans(job, gpus))
    utilization = _mean(spans, [span.peaks.utilization for span in spans], job.elapsed, gpus, limit=100)
    memory = _mean(spans, [span.peaks.memory for span in spans], job.elapsed, gpus, limit=float("inf"))
    seconds = utilization.seconds or memory.seconds
    return MeanUse(seconds, utilization.value, memory.value) if seconds else None


def gpus_touched(held: Tres) -> int:
    """Return the number of GPUs that are held, whole or in part. Shares are taken to be of one GPU on each node."""
    return max(held.nodes, 1) if held.shards or held.mps else held.gpus


def lacks_task_count(step: SacctStep) -> bool:
    """Return whether a step's total use has to be estimated, since the file has only the use of each task."""
    is_used = bool(step.per_task.utilization or step.per_task.memory)
    return is_used and step.total == NO_PEAKS and not step.tasks and step.name not in _SCRIPT_STEPS


def _spans(job: SacctJob, job_gpus: int) -> Iterator[_Span]:
    """Yield a job's steps. Without Start, those of srun are laid end to end for as long as they fit in the job."""
    # Under rsmi, a step that opens no GPU has no GPU figures. Another step's show that they were being gathered.
    is_gathered = any(has_figures(step) for step in job.steps if step.name != _EXTERN)
    next_start = 0.0
    for step in job.steps:
        elapsed = job.elapsed if step.elapsed is None else step.elapsed
        if step.start and job.start:
            start = step.start - job.start
        elif step.name in (_EXTERN, *_SCRIPT_STEPS):
            start = 0
        else:
            start = next_start if next_start + elapsed <= job.elapsed else 0
            next_start = start + elapsed
        gpus = job_gpus if step.held is None else gpus_touched(step.held)
        opened_no_gpu = is_gathered and step.is_sampled and not has_figures(step)
        peaks = GpuPeaks(0, 0) if opened_no_gpu else _total_peaks(step, gpus or job_gpus)
        span = _Span(max(start, 0), min(start + elapsed, job.elapsed), step, gpus, peaks)
        if span.start < span.end:
            yield span


def has_figures(step: SacctStep) -> bool:
    """Return whether Slurm recorded a step's use of GPUs."""
    return step.total != NO_PEAKS or step.per_task != NO_PEAKS


def _total_peaks(step: SacctStep, gpus: int) -> GpuPeaks:
    """Return a step's TRESUsageInTot, or what that must have been."""
    if step.total != NO_PEAKS:
        return step.total
    utilization, memory = step.per_task
    tasks = step.tasks or 1
    if lacks_task_count(step):  # assume a task for each GPU, unless one task's figure shows that it had several
        gpus_per_task = max(ceil(min(utilization or 0, 100 * gpus) / 100), 1)
        tasks = max(gpus // gpus_per_task, 1)
    return GpuPeaks(None if utilization is None else utilization * tasks, None if memory is None else memory * tasks)


def _mean(spans: Sequence[_Span], values: Sequence[float | None], elapsed: float, gpus: int, limit: float) -> _Mean:
    """Average one figure over a job's time and GPUs. `values` has it for each span, and `limit` is its most on a GPU.

    A GPU that no step uses is idle. One in a step without the figure, such as a step that still runs, is left out.
    """
    if all(value is None for value in values):
        return _Mean(None, 0)
    # Each step changes the three sums below at its start, and changes them back at its end.
    changes = [(span.start, 1, index) for index, span in enumerate(spans)]
    changes += [(span.end, -1, index) for index, span in enumerate(spans)]
    total = 0.0  # of the figure, over the steps that run
    measured_gpus = 0  # in the steps of srun that have the figure
    unmeasured_gpus = 0

    integral = 0.0
    gpu_seconds = 0.0
    previous_time = 0.0
    for time, sign, index in [*sorted(changes), (elapsed, 0, 0)]:
        known_gpus = min(max(gpus - unmeasured_gpus, measured_gpus), gpus)
        if known_gpus:
            integral += min(total, limit * known_gpus) * (time - previous_time)
            gpu_seconds += known_gpus * (time - previous_time)
        previous_time = time

        span = spans[index]
        value = values[index]
        if value is not None:
            total += sign * value
            if span.step.name not in (_EXTERN, *_SCRIPT_STEPS):
                measured_gpus += sign * span.gpus
        elif span.step.name in _SCRIPT_STEPS:
            unmeasured_gpus += sign * gpus
        elif span.step.name != _EXTERN:
            unmeasured_gpus += sign * span.gpus
    return _Mean(integral / gpu_seconds if gpu_seconds else None, gpu_seconds / gpus)
