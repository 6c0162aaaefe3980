"""Define --uri, for the commands of the queue. Put it beside `state_dir_option`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource


def uri_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add --uri to a command. It is never taken from the environment, and goes before $RVERIFY_STATE_DIR."""

    @click.option("--uri", metavar="URI", help="Use the queue of this Flux instance, in place of this machine's.")
    @functools.wraps(command)
    def with_uri(uri: str | None, **arguments: Any) -> None:
        if uri == "":
            raise click.UsageError("--uri is empty. If that was $FLUX_URI, this shell is not in a Flux instance")
        if uri and click.get_current_context().get_parameter_source("state_dir") is ParameterSource.COMMANDLINE:
            raise click.UsageError("give --state-dir or --uri, not both")
        command(uri=uri, **arguments)

    return with_uri
