"""`rverify usage`: report who used the GPUs, from the history of jobs."""

from __future__ import annotations

import time
from collections.abc import Callable

import click

from rverify.base.records import to_json
from rverify.base.text import printable
from rverify.cli.options.common import PATH, Parsed
from rverify.cli.options.target import deferred_target_options
from rverify.cli.render.terminal import echo_json
from rverify.cli.render.usage import draw_usage, usage_text
from rverify.control import Control
from rverify.formats.dates import parse_moment
from rverify.formats.history import job_list_text
from rverify.formats.sacct_history import load_history
from rverify.placement.report.history import Window
from rverify.placement.report.usage import GROUPINGS, holdings_by, most_idle_first, usage_of

_WHEN = Parsed("when", lambda text: parse_moment(text, time.time()))


@click.command("usage")
@click.option(
    "--since",
    type=_WHEN,
    help="Start of the report: a date and time, or how long ago, such as 7d. Default: the start of the history.",
)
@click.option("--until", type=_WHEN, help="End of the report, written as for --since. Default: now.")
@click.option(
    "--by",
    type=click.Choice(GROUPINGS, case_sensitive=False),
    default="user",
    help="Show one row for each user, Slurm account, job with GPUs, GPU or job type. Default: user.",
)
@click.option(
    "--sort",
    type=click.Choice(("time", "idle"), case_sensitive=False),
    default="time",
    help="Put the most GPU time first, or the most idle GPU time. Default: time.",
)
@click.option(
    "--from", "saved", type=PATH, metavar="FILE", help="Read saved output of `sacct -P`; - is standard input."
)
@click.option(
    "--shards-per-gpu",
    type=click.IntRange(1),
    metavar="N",
    help="With --from: how many shards make a GPU, which sacct does not say.",
)
@click.option("--jobs", "as_jobs", is_flag=True, help="Print the jobs as a job list, for `place` to replay.")
@click.option("--svg", is_flag=True, help="Plot the GPUs held over time, as SVG.")
@deferred_target_options
def usage_command(
    since: float | None,
    until: float | None,
    by: str,
    sort: str,
    saved: str | None,
    shards_per_gpu: int | None,
    as_jobs: bool,
    svg: bool,
    open_control: Callable[[], Control],
    as_json: bool,
) -> None:
    """Show who held GPUs, how much they used them, and how long they waited.

    \b
    Examples:
      rverify usage --since 7d
      rverify usage --slurm --by account --sort idle
      rverify usage --from sacct.txt --by job
      rverify usage --by gpu --svg > gpus.svg
      rverify usage --jobs | rverify place - --topology cluster.yaml --policy new.yaml
    """
    if svg and (as_jobs or as_json):
        raise click.UsageError("choose one of --jobs, --json and --svg")
    if since is not None and until is None and since >= time.time():
        raise click.UsageError("--since must be in the past")
    if since is not None and until is not None and since >= until:
        raise click.UsageError("--since must be earlier than --until")
    target = click.get_current_context().params
    if saved and (target["state_dir"] or target["uri"]):
        raise click.UsageError("--from takes neither --state-dir nor --uri")
    if shards_per_gpu and not saved:
        raise click.UsageError("--shards-per-gpu is for --from; a live cluster knows its shards")

    window = Window(since, until)
    if saved:
        needs_times = svg or window != Window()
        history = load_history(
            saved, window, by, with_requests=as_jobs, needs_times=needs_times, shards_per_gpu=shards_per_gpu
        )
    else:
        history = open_control()._history(window, as_jobs)
    if as_jobs:
        click.echo(job_list_text(history))
    else:
        usage = usage_of(history, by, window)
        if sort == "idle":
            usage = most_idle_first(usage)
        if svg:
            click.echo(draw_usage(usage, holdings_by(history, by, window)))
        elif as_json:
            echo_json(to_json(usage))
        else:
            click.echo(usage_text(usage))
    if as_jobs or not as_json:  # the JSON report holds the notes itself
        for note in history.notes:
            click.echo(printable(f"rverify: note: {note}"), err=True)
