"""The message in which a node tells the scheduler the health and use of its GPUs.

broker/health.py sends it, and sched/gpu_readings.py receives it. It is a request to `sched-rverify.gpu-report` that
gets no response. A node also stores its report in the KVS whenever a GPU's health changes, for a scheduler that is
loaded later, and for the drain service (drains/). The field names are the JSON keys.
"""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

from rverify.rspec.idset import IdSet
from rverify.topology.drivers.usage import GpuProcess

TOPIC = "gpu-report"
RESEND_EVENT = "rverify.resend-gpu-reports"  # published by a scheduler that has just started
UNDRAIN_EVENT = "rverify.undrain"  # see `announce_undrain`


class GpuReport(NamedTuple):
    """The state of one GPU. A measurement that the driver does not give is None."""

    id: int  # in R's numbering
    finding: Optional[str] = None  # why no job may start on it; None if it is healthy
    memory: Optional[int] = None  # bytes in use
    utilization: Optional[int] = None  # percent
    tenants: Sequence[GpuProcess] = ()  # the processes on it, each with the Flux jobs that it belongs to
    exclusive_process: bool = False  # as in `Gpu`
    compute_pids: Sequence[int] = ()  # in that mode, the process that has the GPU's one context
    video_utilization: Optional[int] = None  # percent


class NodeReport(NamedTuple):
    """The state of all GPUs of one broker rank."""

    rank: int
    gpus: Sequence[GpuReport]
    version: int = 1
    period: Optional[float] = None  # the most seconds until the next report; None if this one is no new reading


def announce_undrain(handle: Any, ranks: IdSet, gpu_ids: Optional[IdSet]) -> None:
    """Tell these ranks that an admin has undrained these GPUs, in R's numbering, or all of them if that is None.

    Their Xids and error counts so far then count no longer. A node on which that changes anything sends a new report.
    """
    handle.event_send(UNDRAIN_EVENT, {"ranks": str(ranks), "gpus": None if gpu_ids is None else str(gpu_ids)})
