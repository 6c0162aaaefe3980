"""`rverify slurm`."""

from __future__ import annotations

import click

from rverify.cli.commands.slurm.generate import gres_conf_command
from rverify.cli.commands.slurm.install import install_command
from rverify.cli.commands.slurm.jobs import to_r_command
from rverify.cli.commands.slurm.verify import audit_command, lint_command


@click.group("slurm", commands=[gres_conf_command, lint_command, install_command, audit_command, to_r_command])
def slurm_command() -> None:
    """Configure and verify Slurm, and put the hooks in place."""
