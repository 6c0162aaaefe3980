"""`rverify slurm install`: install or uninstall the health check, the Prolog, the TaskProlog and the Epilog."""

from __future__ import annotations

import os
from collections.abc import Iterator

import click

from rverify.base.errors import InputError
from rverify.base.text import shortened
from rverify.binding.nics import MaxHca
from rverify.cli.commands.installing import install_files, install_options
from rverify.cli.commands.slurm.options import conf_path
from rverify.cli.options.common import PATH
from rverify.cli.options.inputs import topologies_or_live
from rverify.cli.options.policy import MAX_HCA, warn
from rverify.formats.policy_file import load_policy
from rverify.plugins.slurm.conf.hostnames import compress
from rverify.plugins.slurm.conf.slurm_conf import HOOKS_FILE, SlurmConf
from rverify.plugins.slurm.hooks.install import hook_files, policy_copy, require_hooks_can_import, unedited_texts
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.hooks.submission.install import PluginFiles, PluginOptions, has_traces
from rverify.plugins.slurm.hooks.submission.state import state_path
from rverify.plugins.slurm.hooks.wiring import is_included, settings_path
from rverify.plugins.slurm.slurmd.numbering import hosts_with_other_numbers

_DEFAULTS = HookSettings()


@click.command("install")
@click.argument("slurm_conf", type=PATH, required=False)
@click.option(
    "--topology",
    type=PATH,
    metavar="XML|DIR",
    help="Have the hooks read the hardware from this file, or directory of HOST.xml, and not from the live node.",
)
@click.option(
    "--policy",
    type=PATH,
    metavar="FILE",
    help="Take max_hca_per_gpu, nics and session_memory from this policy. Default: the one that gres-conf was given.",
)
@click.option(
    "--max-hca-per-gpu", type=MAX_HCA, help="How many NICs the TaskProlog exports for each GPU. Default: closest."
)
@click.option("--warn-only", is_flag=True, help="Log findings, and drain nothing.")
@click.option(
    "--timeout",
    type=click.IntRange(1),
    default=_DEFAULTS.timeout,
    metavar="SECONDS",
    help="Give up on checking a node after this long, and drain nothing. A driver gets a third of it, and two thirds "
    f"after a time-out. Default: {_DEFAULTS.timeout}.",
)
@click.option(
    "--state-dir",
    type=PATH,
    default=_DEFAULTS.state_dir,
    metavar="DIR",
    show_default=True,
    help="Where the hooks keep their state on each node.",
)
@click.option(
    "--log",
    type=PATH,
    default=_DEFAULTS.log,
    metavar="FILE",
    show_default=True,
    help="Where the hooks write their log on each node.",
)
@click.option(
    "--job-submit",
    is_flag=True,
    help="Also install the submission plugin, which turns --gres=vram:20G into shards and refuses jobs that never fit.",
)
@click.option(
    "--no-cli-filter",
    is_flag=True,
    help="With --job-submit, leave out cli_filter.lua, which every login node would need. srun's steps then lack vram.",
)
@click.option("--include", is_flag=True, help=f"Name the hooks in {HOOKS_FILE}, and leave slurm.conf alone.")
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
    job_submit: bool,
    no_cli_filter: bool,
    include: bool,
    dry_run: bool,
    uninstall: bool,
    as_json: bool,
) -> None:
    """Install the health check, the Prolog, the TaskProlog and the Epilog.

    They drain a node that has lost a GPU, and give each task the NICs next to its GPUs. Scripts that slurm.conf already
    names keep running.

    \b
    Examples:
      rverify slurm install /etc/slurm/slurm.conf --dry-run
      rverify slurm install /etc/slurm/slurm.conf --include
      rverify slurm install /etc/slurm/slurm.conf --policy policy.yaml --job-submit
    """
    if no_cli_filter and not job_submit:
        raise click.UsageError("--no-cli-filter goes with --job-submit")
    # Read these here, so that a fault in them shows now, and not later on every node.
    topologies = topologies_or_live(topology) if topology else None
    given_policy = load_policy(policy) if policy else None
    settings = HookSettings(
        state_dir=os.path.abspath(state_dir),
        log=os.path.abspath(log),
        topology=topology and os.path.abspath(topology),
        policy=policy and os.path.abspath(policy),
        max_hca_per_gpu=max_hca_per_gpu,
        drain=not warn_only,
        timeout=timeout,
        policy_copy=policy_copy(given_policy) if given_policy else None,
    )
    if not uninstall:
        require_hooks_can_import()
    path = conf_path(slurm_conf)
    files = hook_files(path, None if uninstall else settings, include=include)
    unedited = unedited_texts(path)
    advice = "Copy these files to every node, and then run: scontrol reconfigure"
    conf = SlurmConf(path, may_lack=[HOOKS_FILE])
    if job_submit or has_traces(conf):
        plugin = PluginFiles(path, files, unedited)
        if job_submit and not uninstall:
            plugin.install(PluginOptions(given_policy, topologies, has_cli_filter=not no_cli_filter), os.environ)
        else:
            plugin.uninstall()
        warn(plugin.warnings)
        files = plugin.files
        unedited = plugin.unedited
        advice = plugin.advice
    if uninstall:
        warn(_lost_renumbering(conf))
    else:
        warn(_dropped_flags(conf, settings))
        if not job_submit and state_path(conf).exists():
            warn(["the hooks were installed with --job-submit. Give it again to keep it"])
        if include and not is_included(conf):
            advice = f"End slurm.conf with: Include {HOOKS_FILE}\n{advice}"
    install_files(files, dry_run, as_json, advice, unedited)


def _lost_renumbering(conf: SlurmConf) -> Iterator[str]:
    """Yield a warning if some hosts' jobs get the GPUs that Slurm booked only because the TaskProlog sees to it."""
    if conf.runs_our_task_prolog and (hosts := hosts_with_other_numbers(conf)):
        effect = "Slurm's masks name other GPUs than it booked, so a job can land on another's"
        fix = "Let the jobs there end before you copy the files, and follow what `rverify slurm lint` then says"
        yield f"{shortened(compress(hosts))}: without the TaskProlog, {effect}. {fix}"


def _dropped_flags(conf: SlurmConf, settings: HookSettings) -> Iterator[str]:
    """Yield a warning for each flag that the last installation was given and this one is not."""
    try:
        before = HookSettings.load(str(settings_path(conf)))
    except InputError:
        return
    for field in ("topology", "policy", "max_hca_per_gpu", "drain", "timeout", "state_dir", "log"):
        old = getattr(before, field)
        default = getattr(_DEFAULTS, field)
        if old != default and getattr(settings, field) == default:
            flag = "--warn-only" if field == "drain" else f"--{field.replace('_', '-')} {old}"
            yield f"the hooks were installed with {flag}. Give it again to keep it"
