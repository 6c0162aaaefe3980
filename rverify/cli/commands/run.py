"""Define `rverify run`, which queues a command for this machine's GPUs."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rverify.base.files import FilePath
from rverify.base.text import printable
from rverify.base.units import parse_duration
from rverify.cli.options.batch import batch_options
from rverify.cli.options.common import IDS, MEMORY, PATH, Parsed
from rverify.cli.options.policy import policy_options
from rverify.cli.options.rerun import RerunnableCommand, rerun_options
from rverify.cli.options.state_dir import state_dir_option
from rverify.cli.options.uri import uri_option
from rverify.cli.render.stderr import write_stderr, write_warning
from rverify.local.client.confinement import require_can_be_confined
from rverify.local.run import command_line_of, run_one
from rverify.local.store.directory import StateDirectory
from rverify.local.store.locations import STATE_DIR_VARIABLE
from rverify.local.supervise.spawn import Exit, find_command
from rverify.placement.model.gpu_requests import parse_fraction, parse_models
from rverify.placement.model.job import DEFAULT_PRIORITY
from rverify.placement.model.job_options import parse_amounts
from rverify.run_options import RunOptions, open_client

if TYPE_CHECKING:
    from rverify.formats.command_list import ListLine

_TIME = Parsed("time", parse_duration)

# The headings of --help, each with its options. An option that is not listed here goes under "Other options".
_HELP_SECTIONS = {
    "What the job needs": (
        "--gpu-count --sessions --gpu-fraction --exclusive --gpu-memory --cores --memory --tasks --needs"
    ),
    "Which GPUs and NICs it may get": "--gpus --gpu-model --resource --gpu-preference --mode --max-hca-per-gpu --pin",
    "Limits on the GPUs": "--max-sessions --policy",
    "Its place in the queue": "--priority --type --duration --preemptible-after --after --no-wait",
    "When it ends": "--time-limit --grace --retries --requeue",
    "How it is run": "--name --detach --each",
    "Other options": "--uri --state-dir --topology --help",
}


class _CommandWithSections(RerunnableCommand):
    """A command whose --help lists its options under the headings of `_HELP_SECTIONS`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options, a section at a time."""
        rows = {}
        for param in self.get_params(ctx):
            row = param.get_help_record(ctx)
            if row and isinstance(param, click.Option):
                rows[max(param.opts, key=len)] = row
        sections = {title: [rows.pop(flag) for flag in flags.split()] for title, flags in _HELP_SECTIONS.items()}
        sections["Other options"] += rows.values()
        for title, section_rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(section_rows)


@click.command("run", cls=_CommandWithSections, context_settings={"allow_interspersed_args": False})
@click.option(
    "-g", "--gpu-count", type=click.IntRange(0), metavar="N", default=1, help="Number of distinct GPUs. Default: 1."
)
@click.option(
    "--sessions",
    type=click.IntRange(1),
    metavar="N",
    help="Number of sessions on each GPU. Default: 1, or the policy's.",
)
@click.option("--gpu-fraction", type=Parsed("part", parse_fraction), help="Part of each GPU, such as 0.25 or 25%.")
@click.option("--exclusive", is_flag=True, help="Take whole GPUs, and share them with no other job.")
@click.option("--gpu-memory", type=MEMORY, help="Memory to book on each GPU, such as 6G.")
@click.option(
    "--cores", type=click.IntRange(0), metavar="N", default=0, help="Number of cores. The command is bound to them."
)
@click.option("--memory", type=MEMORY, help="Host memory to book, such as 32G.")
@click.option(
    "--tasks",
    type=click.IntRange(1, 65_535),
    metavar="N",
    help="Number of tasks. GPUs, cores and memory are booked for each. The command is started once.",
)
@click.option("--needs", type=Parsed("name=amount", parse_amounts), help="Counted resources, such as scratch=450G.")
@click.option("--gpu-model", type=Parsed("name", parse_models), help="Use only these models, such as A100,H100.")
@click.option("--resource", metavar="NAME", help="Use only GPUs of this resource name, such as amd.com/gpu or nvidia.")
@policy_options
@click.option("--pin", type=IDS, help="Run on these GPUs, ahead of the queue. Their limits still hold.")
@click.option(
    "--priority", type=int, metavar="N", default=DEFAULT_PRIORITY, help="A higher priority starts first. Default: 16."
)
@click.option("--type", "job_type", metavar="NAME", help="The job's type, as the policy defines it.")
@click.option("--duration", type=_TIME, help="Expected run time, such as 2h, for backfill. It is not enforced.")
@click.option("--preemptible-after", type=_TIME, help="Let a job of higher priority end this one after this long.")
@click.option("--no-wait", is_flag=True, help="Exit 75 if the job cannot start now.")
@batch_options
@click.option("--name", help="The job's name in `status`. Default: the command.")
@click.option("--detach", is_flag=True, help="Queue the job, print its id and return. See `wait`, `logs` and `cancel`.")
@click.option("--each", type=PATH, metavar="FILE", help="Run each line as a job, with /bin/sh. Exit 1 if any fails.")
@uri_option
@state_dir_option
@click.option(
    "--topology", type=PATH, metavar="XML", help="The machine's hwloc XML. Default: the stored one, else this machine."
)
@rerun_options
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run_command(
    command: tuple[str, ...], name: str | None, detach: bool, each: str | None, uri: str | None, **shared: Any
) -> None:
    """Run a command on this node's GPUs, within their limits.

    The command waits in a queue until there is room. `run` passes signals on to it, and exits as it does. There is no
    daemon. With --uri, the command is a job of that Flux instance, on any of its nodes.

    --max-sessions and --policy hold for every job in the queue, for as long as this one runs or waits. All other
    options hold for this job alone. Once `rverify init` has set a policy, no option can raise its limits, and each
    holds for this job alone.

    \b
    Examples:
      rverify run --gpus 0,1,2 --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority -- ./encode in.mp4
      rverify run --exclusive -g 2 --cores 16 --detach -- python train.py
      rverify run --each sweep.txt
    """
    options = RunOptions(**shared)
    if not command and each is None:
        raise click.UsageError("give a command or --each FILE")
    if command and each is not None:
        raise click.UsageError("give a command or --each FILE, not both")
    if each is not None and options.no_wait:
        raise click.UsageError("the lines of --each wait for one another, so it takes no --no-wait")
    _exit_cleanly_on_signals()
    if uri:
        from rverify.cli.commands.run_on_flux import run_on_flux  # a run on one box has no use for this

        ended = run_on_flux(
            uri, options, command, each, name, detach=detach, warn=write_warning, on_wait=_tell_terminal
        )
    elif each is None:
        find_command(command[0])  # a misspelt name fails now, and not after the wait
        client = open_client(options, dict(os.environ), write_warning)
        ended = run_one(client, command_line_of(command, name), detach=detach, on_wait=_tell_terminal)
    else:
        ended = _run_each(options, each, name, detach)
    if ended.interrupted:
        _die_of_sigint()
    raise click.exceptions.Exit(ended.status)


def _run_each(options: RunOptions, path: str, name: str | None, detach: bool) -> Exit:
    """Run each line of the file at `path` as a job, and return how the list as a whole ended."""
    # A single command has no use for these.
    from rverify.cli.render.each import ListReport
    from rverify.formats.list_progress import ListProgress
    from rverify.local.command_list import CommandList, list_name, read_list, run_list

    if options.rerun_of and options.state_dir:
        commands = CommandList(list_name(path, name), path, _lines_to_rerun(options.state_dir, options.rerun_of.job_id))
    else:
        commands = read_list(path, name, detach=detach)
    is_named_by_option = options.state_dir and options.state_dir != os.environ.get(STATE_DIR_VARIABLE)
    report = ListReport(["--state-dir", str(options.state_dir)] if is_named_by_option else [])
    if commands.is_empty and detach:
        raise click.UsageError(f"{path} lists no command, so there is no job to detach")
    if commands.is_empty:
        report.show_summary(ListProgress(total=0), list_id=None)
        return Exit(0)
    client = open_client(options, dict(os.environ), write_warning)
    require_can_be_confined(client)
    return run_list(client, commands, detach=detach, on_progress=report.show_progress, on_finish=report.show_summary)


def _lines_to_rerun(state_dir: FilePath, list_id: str) -> list[ListLine]:
    """Return the stored lines of a list that did not succeed. Its file may have changed since, or was a pipe."""
    from rverify.local.jobs import JobHandle
    from rverify.local.rerun.successors import lines_left

    directory = StateDirectory(Path(state_dir))
    return lines_left(directory, JobHandle(directory, list_id)).lines


def _exit_cleanly_on_signals() -> None:
    """Turn SIGTERM and SIGHUP into SystemExit, so that a submission that they interrupt is rolled back."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _die_of_sigint() -> None:
    """Kill this process with SIGINT. A shell breaks out of its loop only if its child died of that signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.kill(os.getpid(), signal.SIGINT)


def _tell_terminal(message: str) -> None:
    """Write a message to stderr only if that is a terminal, so that it stays out of logs."""
    if os.isatty(2):
        write_stderr(f"rverify: {printable(message)}\n")
