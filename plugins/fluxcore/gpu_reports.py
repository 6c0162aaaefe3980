"""What a node tells the scheduler of its GPUs."""

# Annotations here are read at run time, which Python 3.9 cannot do with `X | None`.
from collections.abc import Sequence
from typing import NamedTuple, Optional

from rverify.topology.drivers.usage import Tenant

TOPIC = "gpu-report"
RESEND_EVENT = "rverify.resend-gpu-reports"  # a scheduler that has just started publishes it


class GpuReport(NamedTuple):
    id: int  # as R counts it
    finding: Optional[str] = None  # why no job may start on it
    memory: Optional[int] = None
    utilization: Optional[int] = None
    tenants: Sequence[Tenant] = ()


class NodeReport(NamedTuple):
    rank: int
    gpus: Sequence[GpuReport]
    version: int = 1


def report_key(rank: int) -> str:
    """Holds the rank's report as of its last change of health, for a scheduler that starts later."""
    return f"rverify.health.{rank}"
