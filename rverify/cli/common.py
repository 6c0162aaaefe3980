"""Parameter types and options that several commands share."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.topology.reader import TopologyDirectory, load_topology

Command = TypeVar("Command", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in later clicks
    """A value that one of rverify's own parsers reads."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


IDS = Parsed("ids", lambda text: IdSet.coerce(text, MAX_DEVICE_ID))
PATH = click.Path(allow_dash=True, readable=False)  # the readers say what is wrong with a file

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
output_option = click.option("-o", "--output", type=PATH, metavar="FILE", help="Write here, whole or not at all.")


def options(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def write_output(text: str, path: str | None) -> None:
    from rverify.base.files import write_atomic

    if path in (None, "-"):
        click.echo(text, nl=False)
    else:
        write_atomic(str(path), text)


def one_stdin(*paths: str | None) -> None:
    if paths.count("-") > 1:
        raise click.UsageError("only one file can be read from standard input")


def topology_or_live(path: str | None) -> Topology:
    if path is not None:
        return load_topology(path)
    from rverify.topology.live import live_topology

    return live_topology()


def xml_or_live(path: str | None) -> tuple[str, str]:
    """The XML, and what to call it in a message."""
    from rverify.base.files import source_name
    from rverify.topology.live import live_source, live_xml
    from rverify.topology.reader import read_xml

    return (live_xml(), live_source()) if path is None else (read_xml(path), source_name(path))


def topologies_or_live(path: str | None) -> Topology | Mapping[str, Topology]:
    return TopologyDirectory(path) if path and os.path.isdir(path) else topology_or_live(path)
