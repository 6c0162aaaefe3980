"""Add up a history of jobs by user, account, job, GPU or job type, for `rverify usage`."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import fsum, inf
from typing import NamedTuple, Optional

from rverify.placement.report.history import HeldGpu, History, MeanUse, PastJob, Window

GROUPINGS = ("user", "account", "job", "gpu", "type")


class GpuName(NamedTuple):
    """The host, id and identity of a GPU, as of the last job that used it."""

    host: Optional[str]
    id: Optional[int]
    pci: Optional[str]
    partition: Optional[int]
    uuid: Optional[str]
    model: Optional[str]


class JobOwner(NamedTuple):
    """Whose job a row is."""

    user: Optional[str]
    account: Optional[str]


class UsageRow(NamedTuple):
    """The figures for one user, account, job, GPU or job type.

    A figure is None if the records do not give it. Each field name is a key of the JSON.
    """

    key: Optional[str]  # what the row is of; None where that is unknown
    jobs: int  # each run counts
    gpu_seconds: float
    mean_wait: Optional[float]
    median_wait: Optional[float]
    max_wait: Optional[float]
    local_share: Optional[float]  # of the jobs whose locality is known, the fraction with all GPUs local
    preempted: int
    measured_gpu_seconds: float  # the part of `gpu_seconds` for which a GPU driver gave readings
    mean_utilization: Optional[float]  # percent
    mean_memory: Optional[float]  # bytes
    gpu: Optional[GpuName] = None  # only in rows by GPU
    idle_gpu_seconds: Optional[float] = None  # the part of `measured_gpu_seconds` that was not used
    job: Optional[JobOwner] = None  # only in rows by job
    peak_gpu_memory: Optional[int] = None  # the most bytes that one job's processes held on one GPU
    booked_gpu_memory: Optional[int] = None  # what that job had booked there; without a peak, the largest booking


class Usage(NamedTuple):
    """The answer to `rverify usage`. Each field name is a key of the JSON."""

    version: int  # of this format
    by: str  # one of `GROUPINGS`
    since: Optional[float]
    until: Optional[float]
    rows: Sequence[UsageRow]  # the most GPU time first
    notes: Sequence[str]


class Holding(NamedTuple):
    """One job's contribution to one row: some of its GPUs, for the part of its run that is in the window."""

    job: PastJob
    gpus: Sequence[HeldGpu]
    start: float
    end: float

    @property
    def amount(self) -> float:
        """The number of GPUs, in which a share counts as its fraction."""
        return sum(gpu.amount for gpu in self.gpus)


def usage_of(history: History, by: str, window: Window) -> Usage:
    """Return the usage within a window, with a row for each user, account or whatever else `by` says."""
    rows = []
    for key, holdings in holdings_by(history, by, window).items():
        row = _usage_row(key, holdings)
        if by == "gpu":
            row = row._replace(gpu=_latest_name(holdings))
        elif by == "job":
            job = holdings[0].job
            row = row._replace(job=JobOwner(job.user, job.account))
        rows.append(row)
    rows.sort(key=lambda row: (-row.gpu_seconds, row.key or ""))
    return Usage(1, by, window.since, window.until, rows, history.notes)


def most_idle_first(usage: Usage) -> Usage:
    """Return a report with its rows sorted by idle GPU time. Those that were not measured come last."""
    rows = sorted(usage.rows, key=lambda row: (row.idle_gpu_seconds is None, -(row.idle_gpu_seconds or 0)))
    return usage._replace(rows=rows)


def holdings_by(history: History, by: str, window: Window) -> dict[Optional[str], list[Holding]]:
    """Return the holdings within a window, by the key of their row. By GPU, a job has one for each of its GPUs."""
    since = -inf if window.since is None else window.since
    until = inf if window.until is None else window.until
    gpu_keys = _GpuKeys(history.jobs) if by == "gpu" else None
    holdings: dict[Optional[str], list[Holding]] = defaultdict(list)
    for job in history.jobs:
        if by == "job" and not job.gpus:
            continue
        job_end = history.time if job.end is None else job.end
        start = max(job.start, since)
        end = max(min(job_end, until), start)
        if gpu_keys is None:
            key = {"user": job.user, "account": job.account, "job": job.id, "type": job.type}[by]
            holdings[key].append(Holding(job, job.gpus, start, end))
            continue
        gpus_by_key: dict[Optional[str], list[HeldGpu]] = defaultdict(list)
        for gpu in job.gpus:
            gpus_by_key[gpu_keys.key_of(gpu)].append(gpu)
        for key, gpus in gpus_by_key.items():
            holdings[key].append(Holding(job, gpus, start, end))
    return holdings


class _GpuKeys:
    """Gives each physical GPU one row key, although its records may identify it in different ways."""

    def __init__(self, jobs: Iterable[PastJob]) -> None:
        self._uuid_keys_by_pci_key: dict[str, set[str]] = defaultdict(set)
        for job in jobs:
            for gpu in job.gpus:
                if gpu.uuid and gpu.pci:
                    self._uuid_keys_by_pci_key[_pci_key(gpu)].add(_uuid_key(gpu))

    def key_of(self, gpu: HeldGpu) -> Optional[str]:
        """Return the most exact identity in a record: the GPU's UUID, its PCI address, its id, or else its model."""
        if gpu.uuid:
            return _uuid_key(gpu)
        if gpu.pci:
            # A record lacks the UUID if the GPU driver was failing. If its slot has had only one card, use that UUID.
            uuid_keys = self._uuid_keys_by_pci_key.get(_pci_key(gpu), ())
            return next(iter(uuid_keys)) if len(uuid_keys) == 1 else _pci_key(gpu)
        if gpu.id is not None:
            return f"{gpu.host}/gpu{gpu.id}"
        return gpu.model


def _uuid_key(gpu: HeldGpu) -> str:
    return f"{gpu.uuid}{_partition_suffix(gpu)}"


def _pci_key(gpu: HeldGpu) -> str:
    return f"{gpu.host}/{gpu.pci}{_partition_suffix(gpu)}"


def _partition_suffix(gpu: HeldGpu) -> str:
    return "" if gpu.partition is None else f"/{gpu.partition}"


def _latest_name(holdings: Sequence[Holding]) -> GpuName:
    """Return the name that one GPU had in the last job that held it."""
    latest = max(holdings, key=lambda holding: (holding.job.start, holding.job.id))
    gpu = latest.gpus[0]
    return GpuName(gpu.host, gpu.id, gpu.pci, gpu.partition, gpu.uuid, gpu.model)


def _usage_row(key: Optional[str], holdings: Sequence[Holding]) -> UsageRow:
    waits = []
    all_local = []  # for each job whose locality is known
    for holding in holdings:
        job = holding.job
        if job.submitted is not None:
            waits.append(max(job.start - job.submitted, 0))
        known_locality = [gpu.local for gpu in holding.gpus if gpu.local is not None]
        if known_locality:
            all_local.append(all(known_locality))
    measured = list(_measured_use(holdings))
    utilizations = [(use.seconds, use.utilization) for use in measured if use.utilization is not None]
    memories = [(use.seconds, use.memory) for use in measured if use.memory is not None]
    idle_seconds = fsum(seconds * (1 - utilization / 100) for seconds, utilization in utilizations)
    gpus = (gpu for holding in holdings for gpu in holding.gpus)
    fullest = max(gpus, key=lambda gpu: (gpu.peak_memory or 0, gpu.booked_memory or 0), default=HeldGpu(0))
    return UsageRow(
        key=key,
        jobs=len(holdings),
        gpu_seconds=round(fsum((holding.end - holding.start) * holding.amount for holding in holdings), 3),
        mean_wait=round(fsum(waits) / len(waits), 3) if waits else None,
        median_wait=round(statistics.median(waits), 3) if waits else None,
        max_wait=round(max(waits), 3) if waits else None,
        local_share=round(sum(all_local) / len(all_local), 4) if all_local else None,
        preempted=sum(holding.job.preempted for holding in holdings),
        measured_gpu_seconds=round(fsum(use.seconds for use in measured), 3),
        mean_utilization=_weighted_mean(utilizations),
        mean_memory=_weighted_mean(memories),
        idle_gpu_seconds=round(idle_seconds, 3) if utilizations else None,
        peak_gpu_memory=fullest.peak_memory,
        booked_gpu_memory=fullest.booked_memory,
    )


def _measured_use(holdings: Iterable[Holding]) -> Iterator[MeanUse]:
    """Yield the mean use of each measured GPU, with `seconds` turned into GPU seconds within the window."""
    for holding in holdings:
        for gpu in holding.gpus:
            if not gpu.measured:
                continue
            # The records do not say which part of the run was measured, so it is taken to be spread evenly.
            run_seconds = (holding.job.end or holding.end) - holding.job.start
            measured_fraction = min(gpu.measured.seconds / run_seconds, 1) if run_seconds > 0 else 0
            yield gpu.measured._replace(seconds=measured_fraction * (holding.end - holding.start) * gpu.amount)


def _weighted_mean(weights_and_values: Sequence[tuple[float, float]]) -> Optional[float]:
    total_weight = fsum(weight for weight, _ in weights_and_values)
    if not total_weight:
        return None
    return round(fsum(weight * value for weight, value in weights_and_values) / total_weight, 1)
