"""Put the --gpu-* options into a jobspec, and refuse at submission what could never run."""

from __future__ import annotations

import errno
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import flux

from rverify.base.errors import InputError
from rverify.placement.model.job_options import ATTRIBUTE, flag_of, read_options

_WORKS_WITH_ANY_SCHEDULER = {"max_hca"}
_per_thread = threading.local()


def apply_options(given: Mapping[str, Any], jobspec: Any) -> None:
    options = {"resources" if name == "needs" else name: value for name, value in given.items()}
    for name, value in read_options(options, has_gpus=_has_gpus(jobspec.resources)).items():
        jobspec.setattr(f"system.{ATTRIBUTE}.{name}", value)


def validate(jobspec: Any) -> None:
    """Runs in Flux's job validator, so it also covers jobs that were not made by the commands."""
    given = read_options(jobspec.attributes["system"][ATTRIBUTE], has_gpus=_has_gpus(jobspec.resources))
    options = set(given) - _WORKS_WITH_ANY_SCHEDULER
    if not options:
        return
    if not hasattr(_per_thread, "handle"):
        _per_thread.handle = flux.Flux()
    try:
        _per_thread.handle.rpc("sched-rverify.check", {"jobspec": jobspec.jobspec}, nodeid=0).get()
    except OSError as error:
        absent = f"{flag_of(min(options))} needs the sched-rverify scheduler, which is not loaded"
        raise InputError(absent if error.errno == errno.ENOSYS else str(error.strerror)) from None


def _has_gpus(resources: Sequence[Mapping[str, Any]]) -> bool:
    """In a jobspec of any shape: which shapes can run is for the scheduler to say, and that may be Fluxion."""
    return any(vertex["type"] == "gpu" or _has_gpus(vertex.get("with", ())) for vertex in resources)
