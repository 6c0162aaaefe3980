"""`status` as Prometheus metrics. Job names are left out: they would make a new series for every job."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rverify.base.text import printable
from rverify.placement.model.node import Measured
from rverify.placement.report.overview import Figures


class _Sample(NamedTuple):
    labels: Sequence[object]
    value: float | None


def metrics(figures: Figures) -> str:
    registry = CollectorRegistry()
    registry.register(_Collector(figures))
    return generate_latest(registry).decode().rstrip("\n")


class _Collector(Collector):
    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._of_gpus()
        yield from self._of_nodes()
        yield from self._of_jobs()

    def _of_gpus(self) -> Iterator[GaugeMetricFamily]:
        gpus = self._figures.status.gpus

        def gauge(name: str, text: str, values: Iterable[float | None]) -> GaugeMetricFamily:
            samples = (_Sample((gpu.host, gpu.rank, gpu.id), value) for gpu, value in zip(gpus, values))
            return _gauge(f"gpu_{name}", text, ("host", "rank", "gpu"), samples)

        yield gauge("sessions", "Sessions held; its whole limit if one job has it all.", (gpu.sessions for gpu in gpus))
        yield gauge("max_sessions", "A GPU's session limit.", (gpu.max_sessions for gpu in gpus))
        yield gauge("memory_booked_bytes", "GPU memory that jobs have asked for.", (gpu.memory_used for gpu in gpus))
        yield gauge("memory_bytes", "A GPU's memory.", (gpu.memory for gpu in gpus))
        measured = [gpu.measured or Measured() for gpu in gpus]
        yield gauge("memory_measured_bytes", "GPU memory in use, by its driver.", (each.memory for each in measured))
        busy = (None if each.utilization is None else each.utilization / 100 for each in measured)
        yield gauge("utilization_ratio", "The part of the time that a GPU is busy, by its driver.", busy)
        foreign = (gpu.measured and gpu.foreign_memory for gpu in gpus)
        yield gauge("memory_foreign_bytes", "GPU memory that no job accounts for.", foreign)
        outsiders = (gpu.measured and len(gpu.foreign_pids) for gpu in gpus)
        yield gauge("foreign_processes", "Processes on a GPU that no job accounts for.", outsiders)
        excess = (gpu.measured and sum(each.used - each.booked for each in gpu.overuse) for gpu in gpus)
        yield gauge("overuse_bytes", "GPU memory that jobs use beyond what they have booked.", excess)
        yield gauge("up", "1 if a GPU takes new jobs.", (gpu.state == "up" for gpu in gpus))

    def _of_nodes(self) -> Iterator[GaugeMetricFamily]:
        nodes = self._figures.status.nodes

        def gauge(name: str, text: str, values: Iterable[float]) -> GaugeMetricFamily:
            samples = (_Sample((node.host, node.rank), value) for node, value in zip(nodes, values))
            return _gauge(f"node_{name}", text, ("host", "rank"), samples)

        yield gauge("up", "1 if a node takes new jobs.", (node.state == "up" for node in nodes))
        yield gauge("cores", "A node's cores.", (node.cores for node in nodes))
        yield gauge("free_cores", "A node's cores that no job holds.", (node.free_cores for node in nodes))
        counted = {(node.host, node.rank, name): each for node in nodes for name, each in node.resources.items()}
        labels = ("host", "rank", "resource")
        used = (_Sample(key, each.used) for key, each in counted.items())
        yield _gauge("node_resource_used", "How much of a counted resource is held.", labels, used)
        totals = (_Sample(key, each.total) for key, each in counted.items())
        yield _gauge("node_resource_capacity", "How much of it a node has.", labels, totals)

    def _of_jobs(self) -> Iterator[GaugeMetricFamily]:
        figures = self._figures
        counts = (_Sample((each.state, each.type), each.jobs) for each in figures.jobs)
        yield _gauge("jobs", "Jobs by state and type.", ("state", "type"), counts)
        reasons = (_Sample((code,), jobs) for code, jobs in figures.waiting_by_reason.items())
        yield _gauge("jobs_waiting", "Waiting jobs by reason.", ("reason",), reasons)
        for name, text, value in (
            ("jobs_far", "Running jobs with a GPU far from their cores.", figures.far_jobs),
            ("longest_wait_seconds", "How long the oldest waiting job has waited.", round(figures.longest_wait, 3)),
            ("queue_paused", "1 if the queue is paused.", figures.status.queue.paused),
            ("policy_refused", "1 if the policy as now written was refused.", bool(figures.status.policy_error)),
        ):
            yield _gauge(name, text, (), [_Sample((), value)])


def _gauge(name: str, text: str, labels: Sequence[str], samples: Iterable[_Sample]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"rverify_{name}", text, labels=labels)
    for sample in samples:
        if sample.value is not None:
            family.add_metric([printable(str(label)) for label in sample.labels], sample.value)
    return family
