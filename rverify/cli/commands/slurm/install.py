"""`rverify slurm install`."""

from __future__ import annotations

import os

import click

from rverify.binding.nics import MaxHca
from rverify.cli.commands.installing import install_options, put_files
from rverify.cli.commands.slurm.options import conf_path
from rverify.cli.options.common import PATH
from rverify.cli.options.inputs import topologies_or_live
from rverify.cli.options.policy import MAX_HCA, PolicyFlags
from rverify.plugins.slurm.config.conf import SlurmConf
from rverify.plugins.slurm.hooks.install import hook_files, require_hooks_can_import
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.hooks.wiring import INCLUDE_FILE, is_included

_DEFAULTS = HookSettings()


@click.command("install")
@click.argument("slurm_conf", type=PATH, required=False)
@click.option("--topology", type=PATH, metavar="XML|DIR", help="Have the hooks read this, not the live node.")
@click.option("--policy", type=PATH, metavar="FILE", help="Have the hooks take max_hca_per_gpu and nics from this.")
@click.option("--max-hca-per-gpu", type=MAX_HCA, help="The NICs that the TaskProlog exports. Default: closest.")
@click.option("--warn-only", is_flag=True, help="Log findings, and drain nothing.")
@click.option("--timeout", type=click.IntRange(1), default=_DEFAULTS.timeout, metavar="SECONDS", help="Default: 30.")
@click.option(
    "--state-dir", type=PATH, default=_DEFAULTS.state_dir, metavar="DIR", show_default=True, help="On each node."
)
@click.option("--log", type=PATH, default=_DEFAULTS.log, metavar="FILE", show_default=True, help="On each node.")
@click.option("--include", is_flag=True, help=f"Name the hooks in {INCLUDE_FILE}, and leave slurm.conf alone.")
@install_options
def install_command(
    slurm_conf: str | None,
    topology: str | None,
    policy: str | None,
    max_hca_per_gpu: MaxHca | None,
    warn_only: bool,
    timeout: int,
    state_dir: str,
    log: str,
    include: bool,
    dry_run: bool,
    uninstall: bool,
    as_json: bool,
) -> None:
    """Put the health check, the Prolog, the TaskProlog and the Epilog in place.

    Scripts that slurm.conf already names keep running.

    \b
    Examples:
      rverify slurm install /etc/slurm/slurm.conf --dry-run
      rverify slurm install /etc/slurm/slurm.conf --include
    """
    if topology:
        topologies_or_live(topology)
    if policy:
        PolicyFlags(policy, None, None, None, None, None).resolve([])
    settings = HookSettings(
        state_dir=os.path.abspath(state_dir),
        log=os.path.abspath(log),
        topology=topology and os.path.abspath(topology),
        policy=policy and os.path.abspath(policy),
        max_hca_per_gpu=max_hca_per_gpu,
        drain=not warn_only,
        timeout=timeout,
    )
    if not uninstall:
        require_hooks_can_import()
    path = conf_path(slurm_conf)
    files = hook_files(path, None if uninstall else settings, include=include)
    advice = "Copy these files to every node, and then run: scontrol reconfigure"
    if include and not uninstall and not is_included(SlurmConf(path, may_lack=[INCLUDE_FILE])):
        advice = f"End slurm.conf with: Include {INCLUDE_FILE}\n{advice}"
    put_files(files, dry_run, as_json, advice)
