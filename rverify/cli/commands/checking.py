"""What `rverify check` does. Jobs run it as they start, so its plain forms do without the slow import of click."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NoReturn

from rverify.base.errors import InputError
from rverify.cli.options.inputs import one_stdin, topologies_or_live
from rverify.cli.render.terminal import finish_with_report
from rverify.rspec.resource_set import load_resource_set
from rverify.topology.reader import load_topology
from rverify.verify.check import check
from rverify.verify.findings import Report


def plain_options(words: Sequence[str]) -> dict[str, Any] | None:
    """The arguments of `run_check`, if the words are only [R] [--topology FILE] [--seen FILE] [--json]."""
    options: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        name, value = (word[2:], next(rest, "-")) if word in ("--topology", "--seen") else ("r_file", word)
        if word == "--json":
            options["as_json"] = True
        elif name in options or value.startswith("-"):
            return None
        else:
            options[name] = value
    return options


def run_check(
    r_file: str | None = None,
    topology: str | None = None,
    seen: str | None = None,
    parents: Sequence[str] = (),
    rank: int | None = None,
    relative_gpus: bool = False,
    env_file: str | None = None,
    as_json: bool = False,
) -> NoReturn:
    one_stdin(r_file, topology, seen, env_file, *parents)
    if r_file is None:
        if seen or parents or env_file or relative_gpus or rank is not None:
            raise InputError("give the R to check; without one, only --topology and --json apply")
        report = _current_job(topology)
    else:
        report = check(
            load_resource_set(r_file),
            None if seen and topology is None else topologies_or_live(topology),
            seen=load_topology(seen) if seen else None,
            parents=[load_resource_set(parent) for parent in parents],
            rank=rank,
            relative_gpus=relative_gpus,
            env=_saved_environment(env_file) if env_file else None,
        )
    finish_with_report(report, as_json)


def _current_job(topology: str | None) -> Report:
    from rverify.plugins.current_job import check_current_job

    return check_current_job(os.environ, load_topology(topology) if topology else None)


def _saved_environment(path: str) -> dict[str, str]:
    from rverify.verify.saved_env import load_environment

    return load_environment(path)
