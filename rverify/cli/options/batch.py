"""The options of `run` for dependencies, retries and time limits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from rverify.base.units import parse_duration
from rverify.cli.options.common import Parsed, options
from rverify.formats.batch_options import BatchOptions, parse_job_ids, parse_time_limit


def batch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the batch options to a command, which receives them as one `BatchOptions` argument named `batch`."""

    @options(
        click.option(
            "--after",
            type=Parsed("job", parse_job_ids),
            multiple=True,
            help="Start once this job or list has succeeded, and be cancelled if it does not. May be repeated.",
        ),
        click.option(
            "--retries", type=click.IntRange(0), metavar="N", default=0, help="Run it again if it fails, up to N times."
        ),
        click.option("--requeue", is_flag=True, help="Queue it again if it is preempted."),
        click.option(
            "--time-limit",
            type=Parsed("time", parse_time_limit),
            help="End it once it has run this long, such as 2h, and exit 124.",
        ),
        click.option(
            "--grace",
            type=Parsed("time", parse_duration),
            help="The time between SIGTERM and SIGKILL when it is ended. Default: 10s.",
        ),
    )
    @functools.wraps(command)
    def with_batch(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in BatchOptions._fields}
        job_ids = (job_id for group in given["after"] for job_id in group)
        given["after"] = tuple(dict.fromkeys(job_ids))
        command(batch=BatchOptions(**given), **arguments)

    return with_batch
