"""The options that choose which state directory, Flux instance or Slurm cluster a command acts on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from rverify.cli.options.common import PATH, json_option, options
from rverify.control import Control, connect


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --state-dir, --uri, --slurm and --json to a command, which receives `control` and `as_json`."""

    @functools.wraps(command)
    def with_control(open_control: Callable[[], Control], **arguments: Any) -> None:
        command(control=open_control(), **arguments)

    return deferred_target_options(with_control)


def deferred_target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the same options to a command that may need no queue. It receives `open_control`, which connects."""

    @options(
        click.option("--state-dir", type=PATH, metavar="DIR", help="Act on this state directory of `rverify run`."),
        click.option("--uri", metavar="URI", help="Act on this Flux instance. Default: the enclosing one."),
        click.option("--slurm", is_flag=True, help="Read from the Slurm cluster. rverify cannot change its queue."),
        json_option,
    )
    @functools.wraps(command)
    def with_target(state_dir: str | None, uri: str | None, slurm: bool, **arguments: Any) -> None:
        if state_dir and uri:
            raise click.UsageError("give --state-dir or --uri, not both")
        if slurm and (state_dir or uri):
            raise click.UsageError("--slurm takes neither --state-dir nor --uri")
        command(open_control=lambda: connect(state_dir=state_dir, uri=uri, slurm=slurm), **arguments)

    return with_target
