"""Who used the GPUs: a history added up by user, by GPU or by job type."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import fsum, inf
from typing import NamedTuple, Optional

from rverify.placement.report.history import HeldGpu, History, MeanUse, PastJob, Window

GROUPINGS = ("user", "gpu", "type")


class GpuName(NamedTuple):
    """Where a GPU was when it was last used, and what it was called then."""

    host: Optional[str]
    id: Optional[int]
    pci: Optional[str]
    partition: Optional[int]
    uuid: Optional[str]
    model: Optional[str]


class UsageRow(NamedTuple):
    """Each field is a key of the JSON. A figure for which the records give nothing is None."""

    key: Optional[str]
    jobs: int
    gpu_seconds: float
    mean_wait: Optional[float]
    median_wait: Optional[float]
    max_wait: Optional[float]
    local_share: Optional[float]
    preempted: int
    measured_gpu_seconds: float  # the part of `gpu_seconds` for which a driver gave figures
    mean_utilization: Optional[float]
    mean_memory: Optional[float]
    gpu: Optional[GpuName] = None


class Usage(NamedTuple):
    version: int
    by: str
    since: Optional[float]
    until: Optional[float]
    rows: Sequence[UsageRow]  # the most GPU time first
    notes: Sequence[str]


class Holding(NamedTuple):
    """What one job adds to one row: these GPUs, for the part of its run that is in the window."""

    job: PastJob
    gpus: Sequence[HeldGpu]
    start: float
    end: float

    @property
    def amount(self) -> float:
        return sum(gpu.amount for gpu in self.gpus)


def usage_of(history: History, by: str, window: Window) -> Usage:
    rows = [_row(key, held, by == "gpu") for key, held in holdings_by(history, by, window).items()]
    rows.sort(key=lambda row: (-row.gpu_seconds, row.key or ""))
    return Usage(1, by, window.since, window.until, rows, history.notes)


def holdings_by(history: History, by: str, window: Window) -> dict[Optional[str], list[Holding]]:
    since, until = -inf if window.since is None else window.since, inf if window.until is None else window.until
    name_of = _gpu_namer(history.jobs) if by == "gpu" else None
    rows: dict[Optional[str], list[Holding]] = defaultdict(list)
    for job in history.jobs:
        start = max(job.start, since)
        end = max(min(history.time if job.end is None else job.end, until), start)
        if name_of is None:
            rows[job.user if by == "user" else job.type].append(Holding(job, job.gpus, start, end))
            continue
        alike: dict[Optional[str], list[HeldGpu]] = defaultdict(list)
        for gpu in job.gpus:
            alike[name_of(gpu)].append(gpu)
        for name, gpus in alike.items():
            rows[name].append(Holding(job, gpus, start, end))
    return rows


def _gpu_namer(jobs: Iterable[PastJob]) -> Callable[[HeldGpu], Optional[str]]:
    """A record without a UUID, as from a day on which the driver failed, is of the one card that its slot has had."""
    cards_in_slot: dict[str, set[str]] = defaultdict(set)
    for gpu in (gpu for job in jobs for gpu in job.gpus if gpu.uuid and gpu.pci):
        cards_in_slot[_slot(gpu)].add(_card(gpu))

    def name_of(gpu: HeldGpu) -> Optional[str]:
        if gpu.uuid:
            return _card(gpu)
        if gpu.pci:
            cards = cards_in_slot.get(_slot(gpu), ())
            return next(iter(cards)) if len(cards) == 1 else _slot(gpu)
        return gpu.model if gpu.id is None else f"{gpu.host}/gpu{gpu.id}"

    return name_of


def _card(gpu: HeldGpu) -> str:
    return f"{gpu.uuid}{_partition(gpu)}"


def _slot(gpu: HeldGpu) -> str:
    return f"{gpu.host}/{gpu.pci}{_partition(gpu)}"


def _partition(gpu: HeldGpu) -> str:
    return "" if gpu.partition is None else f"/{gpu.partition}"


def _row(key: Optional[str], held: Sequence[Holding], is_a_gpu: bool) -> UsageRow:
    waits = [max(each.job.start - each.job.submitted, 0) for each in held if each.job.submitted is not None]
    verdicts = ([gpu.local for gpu in each.gpus if gpu.local is not None] for each in held)
    local = [all(known) for known in verdicts if known]
    measured = list(_measured(held))
    last = max(held, key=lambda each: (each.job.start, each.job.id)).gpus[0] if is_a_gpu else None
    return UsageRow(
        key,
        len(held),
        round(fsum((each.end - each.start) * each.amount for each in held), 3),
        round(fsum(waits) / len(waits), 3) if waits else None,
        round(statistics.median(waits), 3) if waits else None,
        round(max(waits), 3) if waits else None,
        round(sum(local) / len(local), 4) if local else None,
        sum(each.job.preempted for each in held),
        round(fsum(use.seconds for use in measured), 3),
        _mean([(use.seconds, use.utilization) for use in measured if use.utilization is not None]),
        _mean([(use.seconds, use.memory) for use in measured if use.memory is not None]),
        GpuName(last.host, last.id, last.pci, last.partition, last.uuid, last.model) if last else None,
    )


def _measured(held: Iterable[Holding]) -> Iterator[MeanUse]:
    """With `seconds` turned into GPU seconds within the window."""
    for each in held:
        for gpu in each.gpus:
            if gpu.measured:
                whole_run = (each.job.end or each.end) - each.job.start
                covered = min(gpu.measured.seconds / whole_run, 1) if whole_run > 0 else 0
                yield gpu.measured._replace(seconds=covered * (each.end - each.start) * gpu.amount)


def _mean(weighted: Sequence[tuple[float, float]]) -> Optional[float]:
    total = fsum(weight for weight, _ in weighted)
    return round(fsum(weight * value for weight, value in weighted) / total, 1) if total else None
