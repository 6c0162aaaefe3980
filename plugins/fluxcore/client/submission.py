"""Put the --gpu-* options into a jobspec, and refuse at submission a job that could never run.

load/cli/rverify_gpu.py declares the options and calls this module. `jobspec` is a `flux.job.Jobspec` throughout.
"""

from __future__ import annotations

import errno
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import flux

from rverify.base.errors import InputError
from rverify.placement.model.job_options import ATTRIBUTE, flag_of, read_options

# The shell plugin applies the first. Other schedulers give whole GPUs, which meets the other two.
_OPTIONS_FOR_ANY_SCHEDULER = {"max_hca", "exclusive", "shared"}
_per_thread = threading.local()  # Flux's validator has several threads, and a handle must not be shared


def apply_options(given: Mapping[str, Any], jobspec: Any) -> None:
    """Check the options that the user gave, and set them under `attributes.system.rverify`."""
    options = dict(given)
    if "needs" in options:  # the one option whose key has another name
        options["resources"] = options.pop("needs")
    for name, value in read_options(options, has_gpus=_has_gpus(jobspec.resources)).items():
        jobspec.setattr(f"system.{ATTRIBUTE}.{name}", value)


def validate(jobspec: Any) -> None:
    """Raise InputError if the job's rverify attributes are wrong, or if sched-rverify is absent or would deny it.

    This runs in Flux's job validator, so it also covers jobs that were not submitted from the command line.
    """
    options = read_options(jobspec.attributes["system"][ATTRIBUTE], has_gpus=_has_gpus(jobspec.resources))
    for_the_scheduler = set(options) - _OPTIONS_FOR_ANY_SCHEDULER
    if not for_the_scheduler:
        return
    if not hasattr(_per_thread, "handle"):
        _per_thread.handle = flux.Flux()
    try:
        _per_thread.handle.rpc("sched-rverify.check", {"jobspec": jobspec.jobspec}, nodeid=0).get()
    except OSError as error:
        if error.errno == errno.ENOSYS:
            flag = flag_of(min(for_the_scheduler))
            raise InputError(f"{flag} needs the sched-rverify scheduler, which is not loaded") from None
        raise InputError(str(error.strerror)) from None


def _has_gpus(resources: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether a resource tree has a GPU. Any shape passes, since the scheduler may be Fluxion."""
    return any(vertex["type"] == "gpu" or _has_gpus(vertex.get("with", ())) for vertex in resources)
