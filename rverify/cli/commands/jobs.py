"""Define `rverify wait`, `logs` and `cancel`, which act on the jobs of `run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from rverify.cli.options.state_dir import state_dir_option
from rverify.local.cancel import cancel_jobs
from rverify.local.client.lookup import enclosing_state_dir
from rverify.local.jobs import JobHandle, OutcomeLostError
from rverify.local.store.directory import StateDirectory
from rverify.local.store.locations import default_state_dir


@click.command("wait")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@state_dir_option
def wait_command(jobs: tuple[str, ...], state_dir: str | None) -> None:
    """Wait for jobs of `run`, and exit as the first that failed did.

    A job that was cancelled or preempted counts as failed. Exits 125 if a job's own `run` was killed, so that its exit
    status is not known.

    \b
    Example:
      rverify wait "$(rverify run --detach -- ./train)"
    """
    statuses = []
    for job in _find_jobs(jobs, state_dir):
        try:
            outcome = job.wait()
        except OutcomeLostError as error:
            click.echo(f"rverify: {error}", err=True)
            statuses.append(error.status)
            continue
        if outcome.state in ("cancelled", "preempted"):
            click.echo(f"rverify: job {job.id} was {outcome.state}, with exit status {outcome.exit_status}", err=True)
        elif outcome.exit_status and len(jobs) > 1:  # with one job, our own exit status already says this
            click.echo(f"rverify: job {job.id} failed, with exit status {outcome.exit_status}", err=True)
        statuses.append(outcome.exit_status)
    first_failure = next((status for status in statuses if status != 0), 0)
    raise click.exceptions.Exit(first_failure)


@click.command("logs")
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the job ends.")
@state_dir_option
def logs_command(job: str, follow: bool, state_dir: str | None) -> None:
    """Print the output and the errors of a detached job.

    \b
    Example:
      rverify logs --follow 12
    """
    (handle,) = _find_jobs([job], state_dir)
    for chunk in handle.read_log(follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


@click.command("cancel")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@state_dir_option
def cancel_command(jobs: tuple[str, ...], state_dir: str | None) -> None:
    """End jobs of `run`, and wait until their GPUs are free.

    All of a job's processes get SIGTERM, and SIGKILL 10 seconds later.

    \b
    Example:
      rverify cancel 12 13
    """
    for job in cancel_jobs(_find_jobs(dict.fromkeys(jobs), state_dir)):
        click.echo(f"rverify: job {job.id} has already ended", err=True)


def _find_jobs(jobs: Iterable[str], state_dir: str | None) -> list[JobHandle]:
    """Look up all the jobs at once, so that a bad id fails before anything is done to the others."""
    directory = StateDirectory(Path(state_dir or enclosing_state_dir(os.environ) or default_state_dir(os.environ)))
    return [JobHandle(directory, job.strip()) for job in jobs]
