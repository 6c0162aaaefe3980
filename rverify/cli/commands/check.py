"""`rverify check`."""

from __future__ import annotations

from typing import Any

import click

from rverify.cli.commands.checking import run_check
from rverify.cli.options.common import PATH, json_option


@click.command("check")
@click.argument("r_file", metavar="[R]", type=PATH, required=False)
@click.option("--topology", type=PATH, metavar="XML|DIR", help="The whole node, or a directory of HOST.xml files.")
@click.option("--seen", type=PATH, metavar="XML", help="The topology that the nested instance sees.")
@click.option("--parent", "parents", type=PATH, metavar="R", multiple=True, help="An enclosing R; outermost first.")
@click.option("--rank", type=click.IntRange(0), help="Check this rank only.")
@click.option("--relative-gpus", is_flag=True, help="GPU ids count within the parent, as under device cgroups.")
@click.option("--env", "env_file", type=PATH, metavar="FILE", help="A saved `env` listing whose masks to check.")
@json_option
def check_command(**options: Any) -> None:
    """Verify an allocation against the hardware and its parents.

    With no R, verifies the Flux or Slurm job that it runs in, up to the outermost allocation. Exits 1 on an error.

    \b
    Examples:
      rverify check R.json --topology node.xml
      rverify check R.json --topology node.xml --seen nested.xml
      rverify check inner.json --parent outer.json --topology xml-dir/ --env env.txt
      flux run -n1 -g2 rverify check
    """
    run_check(**options)
