"""Make jobs from Flux jobspecs, with the options that `--gpu-*` puts under `attributes.system.rverify`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rverify.base.errors import InputError
from rverify.base.units import parse_duration
from rverify.placement.model.job import Job
from rverify.placement.model.job_options import ATTRIBUTE, read_options, read_stored_options
from rverify.placement.model.request import Request, encode_constraint
from rverify.rspec.jobspec import Jobspec, read_jobspec, starts_an_instance


def require_memory_units(data: Any) -> None:
    """Refuse a new jobspec in which a size of memory lacks its unit, in rverify's options or a `memory` resource."""
    spec = read_jobspec(data, flatten_levels=True)
    read_options(spec.system.get(ATTRIBUTE), has_gpus=spec.gpus > 0)
    if spec.memory_error:
        raise InputError(spec.memory_error)


def job_from_jobspec(job_id: str, data: Any, flatten_levels: bool = False) -> Job:
    """Make a job from a jobspec. Sizes may lack their units here, so check a new one with `require_memory_units`."""
    spec = read_jobspec(data, flatten_levels=flatten_levels)
    options = read_stored_options(spec.system.get(ATTRIBUTE), has_gpus=spec.gpus > 0)
    # A jobspec counts either nodes with slots on each, or slots on any nodes.
    count = spec.nodes or spec.slots
    slots_per_node = spec.slots.min_count if spec.nodes else 1
    request = Request.of(
        nodes=count.min_count,
        cores=spec.cores,
        gpus=spec.gpus,
        sessions=options.get("sessions"),
        gpu_memory=options.get("memory"),
        resource=options.get("resource"),
        resources=options.get("resources"),
        type=options.get("job_type"),
        exclusive=spec.exclusive,
        max_hca_per_gpu=options.get("max_hca"),
        tasks=count.min_count * slots_per_node,
        gpu_model=options.get("model"),
        gpu_fraction=options.get("fraction"),
        memory=spec.memory,
        gpu_exclusive=_wants_whole_gpus(data, spec, options),
        fallback_sessions=1 if options.get("shared") else 0,
    )
    request = request._replace(
        need=request.need._replace(memory=request.need.memory + spec.node_memory),
        # As in sched-simple, exclusive slots are whole nodes.
        spread=spec.nodes is None and not spec.exclusive and count.max_count > 1,
        max_count=count.max_count if count.max_count > count.min_count else 0,
        constraint=encode_constraint(spec.system.get("constraints")),
    )
    return Job(
        job_id,
        request,
        spec.name[:255],
        duration=spec.duration,
        affinity=options.get("affinity_key"),
        affinity_required=options.get("affinity_required", False),
        slots_per_node=slots_per_node,
        preemptible_after=_preemptible_after(spec.system.get("preemptible-after")),
    )


def _wants_whole_gpus(data: Any, spec: Jobspec, options: Mapping[str, Any]) -> bool:
    """Return whether a job takes whole GPUs, whatever share the policy gives by default.

    A job that starts a Flux instance does, unless it says how much it needs. The instance shares the GPUs out itself,
    and could run only one job on a GPU of which it had one session.
    """
    if "exclusive" in options:
        return bool(options["exclusive"])
    if not spec.gpus or options.keys() & {"sessions", "fraction", "memory"}:
        return False
    return starts_an_instance(data)


def _preemptible_after(value: object) -> float | None:
    """Read `preemptible-after`, which is in seconds (RFC 14), or return None for a job that cannot be preempted.

    `-S preemptible-after=5m` arrives as text, which flux-accounting reads too.
    """
    if value is None or str(value).lower() in ("inf", "infinity"):
        return None
    try:
        return parse_duration(f"{value:f}" if isinstance(value, float) else value)
    except InputError as error:
        raise InputError(f"preemptible-after: {error.message}") from None
