"""Do the work of `rverify run --uri`: refuse the options that are for one box, and submit Flux jobs."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence

import click

from rverify.cli.render.each import ListReport
from rverify.formats.list_progress import ListProgress
from rverify.local.command_list import CommandList, read_list
from rverify.local.run import command_line_of
from rverify.local.supervise.background import Background
from rverify.local.supervise.spawn import Exit, find_command
from rverify.plugins.fluxcore.queue.catalog import Catalog, id_to_depend_on
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.flux_jobs import Outcome
from rverify.plugins.fluxcore.queue.instance import read_abilities
from rverify.plugins.fluxcore.queue.lists import ListRun
from rverify.plugins.fluxcore.queue.one_job import OneJob
from rverify.plugins.fluxcore.queue.records import encode_word
from rverify.plugins.fluxcore.queue.request import FluxRequest, template_of
from rverify.plugins.fluxcore.queue.signals import catch_signals
from rverify.plugins.fluxcore.queue.submitter import Submitter
from rverify.run_options import RunOptions, request_of

_FROM_THE_POLICY = "the instance's policy decides that for all jobs. Its owner can change it with `rverify set`"

Say = Callable[[str], None]


def run_on_flux(
    uri: str,
    options: RunOptions,
    argv: Sequence[str],
    each: str | None,
    name: str | None,
    *,
    detach: bool,
    warn: Say,
    on_wait: Say,
) -> Exit:
    """Run a command, or each line of the file `each`, and return how it ended. With `detach`, only print its id."""
    _refuse_options_for_one_box(options)
    request_of(options)  # for its checks, whose messages name the options of `run`
    if each is not None:
        return _run_list(uri, options, read_list(each, name, detach=detach), detach, warn)

    find_command(argv[0])  # a misspelt name fails now, and not after the wait
    submitter = _open_submitter(uri, options, command_line_of(argv, name).name, detach)
    with catch_signals() as signals:
        job = OneJob(submitter, [encode_word(word) for word in argv])
        if options.no_wait:
            job.require_start()
        if detach:
            click.echo(job.id)
            return Exit(0)
        outcome = job.attach(signals, warn, on_wait)
    return _exit_of(outcome, signals.has_had_sigint)


def _refuse_options_for_one_box(options: RunOptions) -> None:
    """Raise UsageError for an option that has no meaning on Flux."""
    flags = options.flags
    for flag, value, reason in (
        ("--policy", flags.policy_file, "the instance has its own policy, in [rverify] of its configuration"),
        ("--max-sessions", flags.max_sessions, _FROM_THE_POLICY),
        ("--gpu-preference", flags.gpu_preference, _FROM_THE_POLICY),
        ("--mode", flags.mode, _FROM_THE_POLICY),
        ("--gpus", flags.gpus, "those are the GPUs of one node. Choose with --gpu-model or --resource"),
        ("--pin", options.pin, "those are the GPUs of one node. The instance's owner can use `rverify pin`"),
        ("--topology", options.topology, "the instance knows its own nodes"),
        ("--duration", options.duration, "Flux ends a job when its time is up. For that, give --time-limit"),
    ):
        if value is not None:
            raise click.UsageError(f"{flag} has no meaning with --uri: {reason}")


def _run_list(uri: str, options: RunOptions, commands: CommandList, detach: bool, warn: Say) -> Exit:
    report = ListReport(["--uri", uri])
    if commands.is_empty and detach:
        raise click.UsageError(f"{commands.path} lists no command, so there is no job to detach")
    if commands.is_empty:
        report.show_summary(ListProgress(total=0), list_id=None)
        return Exit(0)

    reader = commands.reader
    # Only a process on this host can read the rest of a pipe.
    background = Background() if detach and reader and not reader.is_at_end else None
    submitter = _open_submitter(uri, options, commands.name, detach)
    with catch_signals() as signals:
        run = ListRun(submitter, ["--each", encode_word(commands.path)], commands.lines, reader)
        if background:
            click.echo(run.id)
            background.release_caller(os.open(os.devnull, os.O_WRONLY))
        outcome = run.run(signals, (lambda _: None) if detach else report.show_progress)

    if reader and reader.error:
        warn(f"the rest of the list is not read: {reader.error}")
    if run.refusal:
        warn(f"the rest of the list cannot run: {run.refusal}")
    if cause := run.failed_dependency():
        warn(f"job {run.id} ended in the state cancelled ({cause})")
    if detach and not run.was_signalled:
        click.echo(run.id)
        return Exit(1 if run.refusal else 0)
    assert outcome is not None
    report.show_summary(run.progress, run.id)
    return _exit_of(outcome, signals.has_had_sigint)


def _open_submitter(uri: str, options: RunOptions, name: str, detach: bool) -> Submitter:
    """Check the options against the instance, and return what submits jobs with them."""
    connection = Connection(uri)
    catalog = Catalog(connection)
    after = [id_to_depend_on(catalog.find(job_id)) for job_id in options.batch.after]
    gpu_options = {
        "sessions": options.sessions if options.gpu_count else None,
        "fraction": options.gpu_fraction,
        "exclusive": True if options.exclusive and options.gpu_count else None,
        "memory": None if options.gpu_memory is None else f"{options.gpu_memory}B",
        "model": options.gpu_model,
        "resource": options.resource,
        "job_type": options.job_type,
        "resources": options.needs,
        "max_hca": options.flags.max_hca_per_gpu,
    }
    request = FluxRequest(
        gpus=options.gpu_count,
        cores=options.cores,
        tasks=options.tasks or 1,
        memory=options.memory,
        gpu_options={key: value for key, value in gpu_options.items() if value is not None},
        priority=options.priority,
        preemptible_after=options.preemptible_after,
        batch=options.batch._replace(after=list(dict.fromkeys(after))),
    )
    submitter = Submitter(connection, template_of(request, name, read_abilities(connection)), detached=detach)
    submitter.require_feasible()
    return submitter


def _exit_of(outcome: Outcome, has_had_sigint: bool) -> Exit:
    status = outcome.status_to_exit_with
    return Exit(status, interrupted=has_had_sigint and status == 128 + signal.SIGINT)
