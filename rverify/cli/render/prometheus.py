"""Write `status` as Prometheus metrics. Only a job with a warning is named, since each one makes a new series."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rverify.base.text import printable
from rverify.placement.model.node import Measured
from rverify.placement.report.overview import StatusMetrics


class _Sample(NamedTuple):
    labels: Sequence[object]
    value: float | None


def metrics(status_metrics: StatusMetrics) -> str:
    """Return the metrics as gauges named `rverify_*`, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Collector(status_metrics))
    return generate_latest(registry).decode().rstrip("\n")


class _Collector(Collector):
    def __init__(self, status_metrics: StatusMetrics) -> None:
        self._metrics = status_metrics

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield every gauge. prometheus_client calls this."""
        yield from self._gpu_gauges()
        yield from self._node_gauges()
        yield from self._job_gauges()
        yield from self._warning_gauges()

    def _gpu_gauges(self) -> Iterator[GaugeMetricFamily]:
        gpus = self._metrics.status.gpus

        def gauge(name: str, description: str, values: Iterable[float | None]) -> GaugeMetricFamily:
            samples = (_Sample((gpu.host, gpu.rank, gpu.id), value) for gpu, value in zip(gpus, values))
            return _gauge(f"gpu_{name}", description, ("host", "rank", "gpu"), samples)

        yield gauge("sessions", "Sessions held; its whole limit if one job has it all.", (gpu.sessions for gpu in gpus))
        yield gauge("max_sessions", "A GPU's session limit.", (gpu.max_sessions for gpu in gpus))
        yield gauge("memory_booked_bytes", "GPU memory that jobs have asked for.", (gpu.memory_used for gpu in gpus))
        yield gauge("memory_bytes", "A GPU's memory.", (gpu.memory for gpu in gpus))

        # A GPU that its driver has not measured gets no sample in these six, since a 0 would say that it is idle.
        measurements = [gpu.measured or Measured() for gpu in gpus]
        memory_in_use = (measured.memory for measured in measurements)
        yield gauge("memory_measured_bytes", "GPU memory in use, as its driver measures it.", memory_in_use)
        busy = (None if measured.utilization is None else measured.utilization / 100 for measured in measurements)
        yield gauge("utilization_ratio", "The part of the time that a GPU is busy, as its driver measures it.", busy)
        foreign_memory = (gpu.foreign_memory if gpu.measured else None for gpu in gpus)
        yield gauge("memory_foreign_bytes", "GPU memory that no job accounts for.", foreign_memory)
        foreign_processes = (len(gpu.foreign_pids) if gpu.measured else None for gpu in gpus)
        yield gauge("foreign_processes", "Processes on a GPU that no job accounts for.", foreign_processes)
        overuse = (sum(job.used - job.booked for job in gpu.overuse) if gpu.measured else None for gpu in gpus)
        yield gauge("overuse_bytes", "GPU memory that jobs use beyond what they have booked.", overuse)
        stray = (sum(job.used for job in gpu.stray_use) if gpu.measured else None for gpu in gpus)
        yield gauge("stray_bytes", "GPU memory of jobs that do not hold the GPU.", stray)

        yield gauge("up", "1 if a GPU takes new jobs.", (gpu.state == "up" for gpu in gpus))

    def _node_gauges(self) -> Iterator[GaugeMetricFamily]:
        nodes = self._metrics.status.nodes

        def gauge(name: str, description: str, values: Iterable[float]) -> GaugeMetricFamily:
            samples = (_Sample((node.host, node.rank), value) for node, value in zip(nodes, values))
            return _gauge(f"node_{name}", description, ("host", "rank"), samples)

        yield gauge("up", "1 if a node takes new jobs.", (node.state == "up" for node in nodes))
        yield gauge("cores", "A node's cores.", (node.cores for node in nodes))
        yield gauge("free_cores", "A node's cores that no job holds.", (node.free_cores for node in nodes))

        used = []
        capacities = []
        for node in nodes:
            for name, amounts in node.resources.items():
                used.append(_Sample((node.host, node.rank, name), amounts.used))
                capacities.append(_Sample((node.host, node.rank, name), amounts.total))
        labels = ("host", "rank", "resource")
        yield _gauge("node_resource_used", "How much of a counted resource is held.", labels, used)
        yield _gauge("node_resource_capacity", "How much of a counted resource a node has.", labels, capacities)

    def _job_gauges(self) -> Iterator[GaugeMetricFamily]:
        status = self._metrics.status
        counts = (_Sample((count.state, count.type), count.jobs) for count in self._metrics.jobs)
        yield _gauge("jobs", "Jobs by state and type.", ("state", "type"), counts)
        reasons = (_Sample((code,), jobs) for code, jobs in self._metrics.waiting_by_reason.items())
        yield _gauge("jobs_waiting", "Waiting jobs by reason.", ("reason",), reasons)

        def gauge(name: str, description: str, value: float) -> GaugeMetricFamily:
            return _gauge(name, description, (), [_Sample((), value)])

        yield gauge("jobs_far", "Running jobs with a GPU far from their cores.", self._metrics.far_jobs)
        longest_wait = round(self._metrics.longest_wait, 3)
        yield gauge("longest_wait_seconds", "How long the oldest waiting job has waited.", longest_wait)
        yield gauge("queue_paused", "1 if the queue is paused.", status.queue.paused)
        yield gauge("policy_refused", "1 if the latest policy was refused.", bool(status.policy_error))

    def _warning_gauges(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges that name jobs. Their label is `job_id`, since Prometheus sets `job` itself."""
        stray = []
        overuse = []
        for gpu in self._metrics.status.gpus:
            place = (gpu.host, gpu.rank, gpu.id)
            stray += [_Sample((use.job, *place), use.used) for use in gpu.stray_use]
            overuse += [_Sample((use.job, *place), use.used - use.booked) for use in gpu.overuse]
        labels = ("job_id", "host", "rank", "gpu")
        yield _gauge("job_stray_bytes", "A job's memory on a GPU that it does not hold.", labels, stray)
        yield _gauge("job_overuse_bytes", "A job's GPU memory beyond what it has booked.", labels, overuse)
        idle = (_Sample((job_id,), seconds) for job_id, seconds in self._metrics.idle_jobs.items())
        yield _gauge("job_idle_seconds", "How long an idle job's GPUs have been idle.", ("job_id",), idle)


def _gauge(name: str, description: str, labels: Sequence[str], samples: Iterable[_Sample]) -> GaugeMetricFamily:
    """Return the gauge `rverify_NAME`, leaving out the samples whose value is None."""
    family = GaugeMetricFamily(f"rverify_{name}", description, labels=labels)
    for sample in samples:
        if sample.value is not None:
            family.add_metric([printable(str(label)) for label in sample.labels], sample.value)
    return family
