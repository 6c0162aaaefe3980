"""Define `rverify jobs`, `wait`, `logs`, `cancel` and `rerun`, which act on the jobs of `run`."""

from __future__ import annotations

import sys
import time

import click

from rverify.base.errors import RverifyError
from rverify.base.text import printable, quoted
from rverify.cli.options.common import Parsed, json_option
from rverify.cli.options.state_dir import state_dir_option
from rverify.cli.options.uri import uri_option
from rverify.cli.render.jobs import end_verb, jobs_json, jobs_table
from rverify.formats.batch_options import EXIT_NOT_KNOWN
from rverify.job_queue import JobQueue
from rverify.local.job_queue import LocalJobQueue
from rverify.placement.report.job_rows import ACTIVE_STATES, STATES, JobFilter, parse_states


@click.command("jobs")
@click.option("-a", "--all", "show_all", is_flag=True, help="List the jobs that have ended too.")
@click.option(
    "--state",
    "state_lists",
    type=Parsed("state", parse_states),
    multiple=True,
    help=f"List only jobs in these states: {', '.join(STATES)}.",
)
@click.option("--name", metavar="PATTERN", help="List only jobs whose name matches, such as 'train-*'.")
@uri_option
@state_dir_option
@json_option
def jobs_command(
    show_all: bool,
    state_lists: tuple[tuple[str, ...], ...],
    name: str | None,
    uri: str | None,
    state_dir: str | None,
    as_json: bool,
) -> None:
    """List the jobs of `run` that wait or run.

    Shows each job's state, exit status, GPUs, directory and command, the oldest first.

    \b
    Examples:
      rverify jobs --all --name 'sweep*'
      rverify jobs --state failed,timed-out --json
    """
    named_states = [state for states in state_lists for state in states]
    default_states = STATES if show_all else ACTIVE_STATES
    jobs = _open_queue(uri, state_dir).jobs(JobFilter(named_states or default_states, name))
    print(jobs_json(jobs) if as_json else jobs_table(jobs, time.time()))


@click.command("wait")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@uri_option
@state_dir_option
def wait_command(jobs: tuple[str, ...], uri: str | None, state_dir: str | None) -> None:
    """Wait for jobs of `run`, and exit as the first that failed did.

    A job that was cancelled, preempted or ended at its time limit counts as failed. Exits 125 if a job's exit status is
    not known, as after a crash.

    \b
    Example:
      rverify wait "$(rverify run --detach -- ./train)"
    """
    statuses = []
    for job in _open_queue(uri, state_dir).wait(jobs):
        if job.exit_status is None:
            _tell(f"job {job.id} {end_verb(job.state)}, and its exit status is not known")
        elif job.state not in ("done", "failed") or (job.exit_status and len(jobs) > 1):
            # Of one job that has merely failed, our own exit status says enough.
            _tell(f"job {job.id} {end_verb(job.state)}, with exit status {job.exit_status}")
        statuses.append(EXIT_NOT_KNOWN if job.exit_status is None else job.exit_status)
    first_failure = next((status for status in statuses if status != 0), 0)
    raise click.exceptions.Exit(first_failure)


@click.command("logs")
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the job ends.")
@uri_option
@state_dir_option
def logs_command(job: str, follow: bool, uri: str | None, state_dir: str | None) -> None:
    """Print the output and the errors of a detached job.

    \b
    Example:
      rverify logs --follow 12
    """
    for chunk in _open_queue(uri, state_dir).read_log(job, follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


@click.command("cancel")
@click.argument("jobs", nargs=-1, metavar="[JOB]...")
@click.option("--all", "cancel_all", is_flag=True, help="End all your jobs that wait or run.")
@click.option("--name", metavar="PATTERN", help="End your jobs whose name matches, such as 'train-*'.")
@uri_option
@state_dir_option
def cancel_command(
    jobs: tuple[str, ...], cancel_all: bool, name: str | None, uri: str | None, state_dir: str | None
) -> None:
    """End jobs of `run`, and wait until their GPUs are free.

    All of a job's processes get SIGTERM, and SIGKILL 10 seconds later, or after the job's --grace. Exits 1 if no job
    matches --name.

    \b
    Examples:
      rverify cancel 12 13
      rverify cancel --name 'train-*'
    """
    is_by_filter = cancel_all or name is not None
    if not jobs and not is_by_filter:
        raise click.UsageError("give the ids of jobs, --name PATTERN or --all")
    if jobs and is_by_filter:
        raise click.UsageError("--all and --name take no ids of jobs. If that is a pattern, put it in quotes")
    queue = _open_queue(uri, state_dir)
    if jobs:
        for job_id in queue.cancel(jobs):
            _tell(f"job {job_id} has already ended")
    elif not queue.cancel_matching(JobFilter(ACTIVE_STATES, name)) and name is not None:
        _tell(f"no job of yours that waits or runs has a name that matches {quoted(name)}; see: rverify jobs")
        raise click.exceptions.Exit(1)


@click.command("rerun")
@click.argument("jobs", nargs=-1, metavar="[JOB]...")
@click.option("--interrupted", is_flag=True, help="Queue all your jobs that a crash or a reboot has interrupted.")
@uri_option
@state_dir_option
def rerun_command(jobs: tuple[str, ...], interrupted: bool, uri: str | None, state_dir: str | None) -> None:
    """Queue jobs of `run` again, and print their new ids.

    Each runs detached, with its own options, directory and environment. Of a list, only the lines that did not succeed
    run again. Dependencies among the jobs are kept. Exits 1 if a job could not be queued; the others still are.

    \b
    Examples:
      rverify rerun 12
      rverify rerun --interrupted
    """
    if bool(jobs) == interrupted:
        raise click.UsageError("give either the ids of jobs or --interrupted")
    queue = _open_queue(uri, state_dir)
    status = 0
    for result in queue.rerun(jobs) if jobs else queue.rerun_interrupted():
        if isinstance(result, RverifyError):
            _tell(str(result))
            status = 1
        else:
            click.echo(result)
    raise click.exceptions.Exit(status)


def _open_queue(uri: str | None, state_dir: str | None) -> JobQueue:
    if uri:
        from rverify.plugins.fluxcore.queue.commands import FluxJobQueue  # one box has no use for this

        return FluxJobQueue(uri, _tell)
    return LocalJobQueue(state_dir, _tell)


def _tell(message: str) -> None:
    lines = [printable(line) for line in message.splitlines()]
    click.echo("rverify: " + "\n".join(lines), err=True)
