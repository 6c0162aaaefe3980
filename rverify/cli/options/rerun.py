"""Keep the options of a `run` as they were typed, so that `rerun` can give them again. A new option needs no change."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rverify.base.files import current_umask
from rverify.local.client.lookup import directory_of_job
from rverify.local.store.directory import StateDirectory
from rverify.local.store.saved_run import RerunOf, SavedRun

_TYPED_OPTIONS = "rverify.typed_options"  # a key of click's `Context.meta`


class RerunnableCommand(click.Command):
    """A command that notes the text of each option before it is converted."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Note the options, and then parse the arguments as usual."""
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        typed = {}
        for param in self.params:
            if isinstance(param, click.Option) and param.name in given:
                value = given[param.name]
                values = value if param.multiple else [value]
                typed[max(param.opts, key=len)] = [] if param.is_flag else values
        ctx.meta[_TYPED_OPTIONS] = typed
        return super().parse_args(ctx, args)


def rerun_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a RerunnableCommand the arguments `saved_run` and `rerun_of`. Only `rerun` passes the hidden --rerun-of."""

    @click.option("--rerun-of", "old_id", hidden=True, help="The job that this one replaces.")
    @functools.wraps(command)
    def with_saved_run(old_id: str | None, **arguments: Any) -> None:
        typed = click.get_current_context().meta[_TYPED_OPTIONS]
        saved_run = SavedRun(typed, list(arguments["command"]), dict(os.environ), current_umask())
        rerun_of = None
        if old_id and arguments["state_dir"]:
            directory = directory_of_job(StateDirectory(Path(arguments["state_dir"])), old_id)
            rerun_of = RerunOf(old_id, directory.job_files)
        command(saved_run=saved_run, rerun_of=rerun_of, **arguments)

    return with_saved_run
