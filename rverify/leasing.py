"""Hold a share of this machine's GPUs for the length of a `with` block.

For example:

    with rverify.lease(gpu_memory="6G") as held:
        subprocess.run(["./encode", clip], env=held.env)
"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from rverify.base.errors import InputError
from rverify.base.files import FilePath
from rverify.base.text import quoted, suggestion
from rverify.base.units import parse_duration, parse_memory
from rverify.binding.nics import parse_max_hca
from rverify.formats.batch_options import BatchOptions, parse_job_ids, parse_time_limit
from rverify.formats.policy_flags import PolicyFlags, parse_limits
from rverify.local.lease import Lease as Lease
from rverify.local.lease import hold_gpus
from rverify.placement.model.gpu_requests import parse_fraction, parse_models
from rverify.placement.model.job import DEFAULT_PRIORITY
from rverify.placement.model.job_options import PARSERS, parse_amounts
from rverify.placement.model.policy import MODES, parse_id_list, parse_ids
from rverify.run_options import RunOptions, open_client

_Value = TypeVar("_Value")


@contextlib.contextmanager
def lease(
    *,
    sessions: int | None = None,
    exclusive: bool = False,
    gpu_count: int = 1,
    tasks: int | None = None,
    cores: int = 0,
    memory: int | str | None = None,
    gpu_memory: int | str | None = None,
    gpu_model: str | Sequence[str] | None = None,
    gpu_fraction: float | str | None = None,
    resource: str | None = None,
    needs: Mapping[str, int | str] | str | None = None,
    type: str | None = None,
    priority: int = DEFAULT_PRIORITY,
    duration: float | str | None = None,
    preemptible_after: float | str | None = None,
    after: int | str | Sequence[int | str] | None = None,
    time_limit: float | str | None = None,
    grace: float | str | None = None,
    name: str | None = None,
    pin: int | str | Sequence[int] | None = None,
    no_wait: bool = False,
    state_dir: FilePath | None = None,
    topology: FilePath | None = None,
    policy: FilePath | None = None,
    gpus: int | str | Sequence[int] | None = None,
    max_sessions: int | str | Sequence[int] | None = None,
    gpu_preference: int | str | Sequence[int] | None = None,
    mode: str | None = None,
    max_hca_per_gpu: int | str | None = None,
) -> Iterator[Lease]:
    """Wait for GPUs and hold them for the block, as `rverify run` does with the options of the same names.

    Raises NotPlacedError if the request can never fit, or with `no_wait`, if it does not fit now.
    """
    flags = PolicyFlags(
        None if policy is None else os.fspath(policy),
        _parse("gpus", parse_id_list, gpus),
        _parse("max_sessions", _parse_session_limits, max_sessions),
        _parse("gpu_preference", parse_id_list, gpu_preference),
        _parse("mode", _parse_mode, mode),
        _parse("max_hca_per_gpu", parse_max_hca, max_hca_per_gpu),
    )
    options = RunOptions(
        flags,
        topology,
        state_dir,
        sessions=_parse("sessions", PARSERS["sessions"], sessions),
        exclusive=bool(exclusive),
        gpu_count=_parse("gpu_count", _parse_integer, gpu_count) or 0,
        tasks=_parse("tasks", PARSERS["sessions"], tasks),  # a count, checked as sessions are
        cores=_parse("cores", _parse_integer, cores) or 0,
        memory=_parse("memory", parse_memory, memory),
        gpu_memory=_parse("gpu_memory", parse_memory, gpu_memory),
        gpu_model=_parse("gpu_model", parse_models, gpu_model),
        gpu_fraction=_parse("gpu_fraction", parse_fraction, gpu_fraction),
        resource=_parse("resource", PARSERS["resource"], resource),
        needs=_parse("needs", parse_amounts, dict(needs) if isinstance(needs, Mapping) else needs),
        job_type=_parse("type", PARSERS["job_type"], type),
        priority=_parse("priority", _parse_integer, priority) or 0,
        duration=_parse("duration", parse_duration, duration),
        preemptible_after=_parse("preemptible_after", parse_duration, preemptible_after),
        pin=_parse("pin", parse_ids, pin),
        no_wait=bool(no_wait),
        batch=BatchOptions(
            after=_parse("after", parse_job_ids, after) or (),
            time_limit=_parse("time_limit", parse_time_limit, time_limit),
            grace=_parse("grace", parse_duration, grace),
        ),
    )
    job_name = _parse("name", PARSERS["job_type"], name)  # a name is checked as a job type is
    with hold_gpus(lambda env: open_client(options, env, _warn), job_name) as held:
        yield held


def _warn(message: str) -> None:
    # Where warnings are errors, one that is raised here would leave the job in the queue.
    with contextlib.suppress(RuntimeWarning):
        warnings.warn(f"rverify: {message}", RuntimeWarning, stacklevel=2)


def _parse(option: str, parse: Callable[[object], _Value], value: object) -> _Value | None:
    """Parse an option's value unless it is None, and name the option in any error."""
    try:
        return None if value is None else parse(value)
    except InputError as error:
        raise InputError(f"{option}: {error.message}") from None


def _parse_integer(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise InputError(f"expected a whole number, not {quoted(value)}")
    return value


def _parse_session_limits(value: object) -> tuple[int, ...]:
    return parse_limits(",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value))


def _parse_mode(value: object) -> str:
    if str(value).lower() not in MODES:
        raise InputError(f"unknown mode {quoted(value)}{suggestion(value, MODES)}")
    return str(value).lower()
