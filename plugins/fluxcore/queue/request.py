"""Turn the options of `run` into the template of a job's runs, and refuse those that Flux would ignore."""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Mapping
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import current_umask
from rverify.base.text import printable
from rverify.base.units import format_duration
from rverify.binding.runtimes import MASK_VARIABLES
from rverify.formats.batch_options import DEFAULT_GRACE, BatchOptions
from rverify.placement.model.job import DEFAULT_PRIORITY
from rverify.placement.model.job_options import ATTRIBUTE, read_options
from rverify.plugins.fluxcore.queue.instance import Abilities
from rverify.plugins.fluxcore.queue.jobspecs import Template, slots
from rverify.plugins.fluxcore.queue.launch import is_utf8
from rverify.plugins.fluxcore.queue.records import Settings, encode_word

_MAX_URGENCY = 31
_SHELL_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# These describe the caller's GPUs, or the job that the caller runs in.
_CALLERS_VARIABLES = frozenset(
    [
        *MASK_VARIABLES,
        "RVERIFY_ACCESSIBLE_GPUS",
        "RVERIFY_JOB_ID",
        "RVERIFY_JOB_STATE_DIR",
        "RVERIFY_OUTER_ENVIRONMENT",
        "RVERIFY_SLURM_MASK",
        "RVERIFY_TASK_GPUS",
        "RVERIFY_WITHHELD_GPUS",
    ]
)
_INHERITED_LIMITS = ("as", "core", "cpu", "data", "fsize", "nofile", "stack")
# The keys of `attributes.system.rverify` that only sched-rverify obeys, each with its option of `run`.
_FLAGS_FOR_THE_SCHEDULER = {
    "sessions": "--sessions",
    "fraction": "--gpu-fraction",
    "memory": "--gpu-memory",
    "model": "--gpu-model",
    "resource": "--resource",
    "job_type": "--type",
    "resources": "--needs",
}


class FluxRequest(NamedTuple):
    """The options of `run` that have a meaning on Flux. Amounts are for each task, and sizes are in bytes."""

    gpus: int
    cores: int  # 0 leaves the command unbound
    tasks: int
    memory: int | None
    gpu_options: Mapping[str, Any]  # the keys of `attributes.system.rverify` that were given
    priority: int
    preemptible_after: float | None
    batch: BatchOptions


def template_of(request: FluxRequest, name: str, abilities: Abilities) -> Template:
    """Return the template for commands that run in the caller's directory and environment."""
    _refuse_what_would_be_ignored(request, abilities)
    environment, odd_variables = _environment()
    system: dict[str, Any] = {
        "duration": request.batch.time_limit or 0,
        "cwd": _working_directory(),
        "environment": environment,
        "shell": {"options": _shell_options(request)},
    }
    if options := _rverify_options(request, abilities):
        system[ATTRIBUTE] = options
    if request.preemptible_after is not None:
        system["preemptible-after"] = request.preemptible_after

    batch = request.batch
    if batch.time_limit and batch.grace is None:  # with a grace period, the limit sends SIGTERM and not SIGALRM
        batch = batch._replace(grace=min(DEFAULT_GRACE, abilities.max_grace))
    name = printable(os.fsencode(name).decode(errors="backslashreplace"))
    settings = Settings(name, request.priority, batch, current_umask(), odd_variables)
    return Template(_resources(request), system, settings)


def _refuse_what_would_be_ignored(request: FluxRequest, abilities: Abilities) -> None:
    flags = [flag for key, flag in _FLAGS_FOR_THE_SCHEDULER.items() if key in request.gpu_options]
    if request.memory:
        flags.append("--memory")
    if request.preemptible_after is not None:
        flags.append("--preemptible-after")
    if flags and abilities.scheduler != "sched-rverify":
        found = abilities.scheduler or "no scheduler"
        raise InputError(f"{flags[0]} needs the scheduler sched-rverify, and this instance runs {found}")
    if "max_hca" in request.gpu_options and not abilities.has_plugins:
        raise InputError("--max-hca-per-gpu needs rverify's plugins, and this instance runs without them")

    max_priority = _MAX_URGENCY if abilities.is_owner else DEFAULT_PRIORITY
    if not 1 <= request.priority <= max_priority:
        limits = f"from 1 to {DEFAULT_PRIORITY}, or to {_MAX_URGENCY} for the instance's owner"
        raise InputError(f"--priority is the job's urgency on Flux, which goes {limits}; got {request.priority}")
    if request.batch.grace and request.batch.grace > abilities.max_grace:
        longest = format_duration(abilities.max_grace)
        raise InputError(f"--grace can be at most {longest} in this instance. Its owner can raise exec.kill-timeout")


def _resources(request: FluxRequest) -> list[dict[str, Any]]:
    """Return the resources of the jobspec. Under Flux, each task needs a core."""
    slot = slots(request.tasks, cores=max(request.cores, 1), gpus=request.gpus, memory=request.memory or 0)
    if request.tasks == 1:
        return [slot]
    return [{"type": "node", "count": 1, "with": [slot]}]


def _shell_options(request: FluxRequest) -> dict[str, Any]:
    options: dict[str, Any] = {
        "rlimit": {
            name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0] for name in _INHERITED_LIMITS
        }
    }
    if not request.cores:
        options["cpu-affinity"] = "off"
    if request.tasks > 1:  # the command is started once, with all the slots
        options["per-resource"] = {"type": "node", "count": 1}
    return options


def _rverify_options(request: FluxRequest, abilities: Abilities) -> dict[str, Any]:
    options = dict(request.gpu_options)
    names_a_share = options.keys() & {"sessions", "fraction", "exclusive"}
    if request.gpus and not names_a_share and abilities.scheduler == "sched-rverify":
        options["shared"] = True  # a job of `run` takes one session, where `flux run` takes the whole GPU
    return read_options(options, has_gpus=request.gpus > 0)


def _environment() -> tuple[dict[str, str], list[str]]:
    """Return the caller's variables: those that a jobspec can hold and /bin/sh passes on, and the others, encoded."""
    plain = {}
    odd = []
    for name, value in os.environ.items():
        if name in _CALLERS_VARIABLES:
            continue
        data = os.fsencode(value)
        if _SHELL_VARIABLE.fullmatch(name) and is_utf8(data):
            plain[name] = data.decode()
        else:  # such as a function that bash has exported
            odd.append(encode_word(f"{name}={value}"))
    return plain, odd


def _working_directory() -> str:
    try:
        directory = os.getcwdb()
    except FileNotFoundError:
        raise InputError("the current directory has been deleted, so a Flux job cannot start in it") from None
    if not is_utf8(directory):
        raise InputError("the name of the current directory is not UTF-8, so a Flux job cannot start in it")
    return directory.decode()
