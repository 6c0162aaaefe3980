"""`rverify status`, `why` and `events`: the commands that look at a running queue and change nothing."""

from __future__ import annotations

import json
import time

import click

from rverify.base.records import from_json
from rverify.cli.options.target import target_options
from rverify.cli.render.status import finished_text, status_text, why_text
from rverify.cli.render.svg import draw_node
from rverify.cli.render.terminal import echo_json
from rverify.control import Control
from rverify.formats.messages import read_why
from rverify.placement.report.overview import MAX_ROWS
from rverify.placement.report.records import FinishedJob, Status
from rverify.rspec.hostlist import Hostlist


@click.command("status")
@click.argument("hosts", required=False)
@click.option("--all", "show_all", is_flag=True, help="List every GPU and job, however many.")
@click.option("--watch", is_flag=True, help="Show a live view that fits the terminal, until q or Ctrl-C.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05),
    default=2.0,
    metavar="SECONDS",
    help="Time between the refreshes of --watch. Default: 2.",
)
@click.option("--svg", is_flag=True, help="Draw the first of HOSTS as SVG, with the cores and GPUs of each job.")
@click.option("--prometheus", is_flag=True, help="Print metrics in Prometheus's text format.")
@target_options
def status_command(
    control: Control,
    hosts: str | None,
    show_all: bool,
    watch: bool,
    interval: float,
    svg: bool,
    prometheus: bool,
    as_json: bool,
) -> None:
    """Show nodes, GPUs, running jobs, and the queue in order.

    HOSTS limits the report to some nodes, such as 'gpu[1-4]'. Exits 1 if the scheduler cannot read its policy.

    \b
    Examples:
      rverify status --watch
      rverify status gpu3 --svg > gpu3.svg
      rverify status --prometheus > /var/lib/node_exporter/rverify.prom
    """
    if svg + prometheus + as_json > 1:
        raise click.UsageError("choose one of --json, --svg and --prometheus")
    if watch and not (svg or prometheus or as_json):
        from rverify.cli.render.watch.screen import can_show_live_view, show_live_view  # slow to import

        if can_show_live_view():
            show_live_view(lambda max_rows: control._overview(hosts, None if show_all else max_rows), interval)
            return
    while True:
        policy_unreadable = False
        if svg:
            text = _draw_first_node(control, hosts)
        elif as_json:
            reply = control.status(hosts)
            policy_unreadable = reply.get("policy_unreadable", False)
            text = json.dumps(reply, indent=None if watch else 2)
        elif prometheus:
            from rverify.cli.render.prometheus import metrics

            text = metrics(control._figures(hosts))
        else:
            overview = control._overview(hosts, None if show_all else MAX_ROWS)
            policy_unreadable = overview.status.policy_unreadable
            text = status_text(overview)
        click.echo(text)
        if not watch:
            raise click.exceptions.Exit(1 if policy_unreadable else 0)
        time.sleep(interval)


def _draw_first_node(control: Control, hosts: str | None) -> str:
    first_group = control._overview(hosts, 1).groups[0]
    host = next(iter(Hostlist.parse(first_group.hosts)))
    status = from_json(Status, control.status(host, max_jobs=0))
    return draw_node(control.topology(host), status)


@click.command("why")
@click.argument("job")
@target_options
def why_command(control: Control, job: str, as_json: bool) -> None:
    """Explain why a job is waiting, or how it ended.

    For a waiting job, shows what it asks for, what is in its way, and when it should start.

    \b
    Example:
      rverify why f3Ka
    """
    reply = control.why(job)
    if as_json:
        echo_json(reply)
    elif "exit_status" in reply:
        click.echo(finished_text(from_json(FinishedJob, reply)))
    else:
        click.echo(why_text(read_why(reply)))


@click.command("events")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new decisions until Ctrl-C.")
@target_options
def events_command(control: Control, follow: bool, as_json: bool) -> None:
    """Print the scheduler's decisions, one JSON object on each line.

    \b
    Example:
      rverify events --follow | jq 'select(.event == "start")'
    """
    for event in control.events(follow=follow):
        click.echo(json.dumps(event))
