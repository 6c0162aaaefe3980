"""`rverify place`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from rverify.base.text import plural, printable, shortened
from rverify.base.units import format_duration
from rverify.cli.options.common import PATH, json_option
from rverify.cli.options.inputs import cluster_or_live, one_stdin
from rverify.cli.options.policy import PolicyFlags, policy_options, warn
from rverify.cli.render.terminal import labelled, progress_bar, table
from rverify.formats.cluster_file import MAX_NODES
from rverify.formats.job_list import load_jobs
from rverify.placement.simulate.simulator import Outcome, Placement, place
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

_MOST_ROWS = 60


@click.command("place")
@click.argument("jobs_file", metavar="JOBS", type=PATH)
@click.option("--topology", type=PATH, metavar="PATH", help="XML, a directory of HOST.xml files, or a cluster file.")
@click.option("--nodes", type=click.IntRange(1, MAX_NODES), help="Simulate this many like nodes: node0, node1, ...")
@policy_options
@click.option("--all", "show_all", is_flag=True, help="List every job and GPU, however many.")
@json_option
def place_command(
    jobs_file: str, topology: str | None, nodes: int | None, flags: PolicyFlags, show_all: bool, as_json: bool
) -> None:
    """Place a job list under a policy, in simulated time.

    JOBS is a job list or a Flux jobspec, in YAML or JSON. Exits 1 if a job is not placed.

    \b
    Examples:
      rverify place jobs.yaml --topology node.xml --nodes 16 --policy policy.yaml
      rverify place jobs.yaml --gpus 0,1,2 --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority
      flux run --dry-run -n4 -g1 app | rverify place - --topology node.xml
    """
    one_stdin(jobs_file, topology, flags.policy_file)
    jobs, cluster = load_jobs(jobs_file), cluster_or_live(topology)
    if nodes and not isinstance(cluster, Topology):
        raise click.UsageError("--nodes copies one topology; a directory or cluster file already names its nodes")
    policy = flags.resolve([cluster] if isinstance(cluster, Topology) else cluster.values())
    with progress_bar("jobs") as progress:
        result = place(jobs, cluster, policy, nodes=nodes, progress=progress)
    warn(result.warnings, flags.policy_file)
    click.echo(json.dumps(result.to_dict()) if as_json else _text(result, None if show_all else _MOST_ROWS))
    raise click.exceptions.Exit(0 if result.ok else 1)


def _text(result: Placement, most: int | None) -> str:
    placed = [(number, job) for number, job in enumerate(result.jobs, 1) if job.state == "placed"]
    blocks = []
    if placed:
        header = ("JOB", "NAME", "START", "HOSTS", "CORES", "GPUS", "NICS")
        blocks.append(table(header, (_row(*pair) for pair in placed[:most])) + _more(len(placed), most, "job"))
    refused = Counter((job.state, job.name, job.reason) for job in result.jobs if job.reason)
    lines = [
        labelled(state, reason.code, f"{printable(name)}{f' ({count:,} jobs)' if count > 1 else ''}: {reason.message}")
        for (state, name, reason), count in list(refused.items())[:most]
    ]
    if lines:
        blocks.append("\n".join(lines) + _more(len(refused), most, "reason"))
    return "\n\n".join([*blocks, _summary(result.summary, most)])


def _row(number: int, job: Outcome) -> tuple[object, ...]:
    def distinct(values: list[object]) -> str:
        return shortened(" ".join(dict.fromkeys(map(str, values))), 40)

    return (
        number,
        job.name,
        format_duration(job.start or 0),
        shortened(str(Hostlist(grant.host for grant in job.nodes)), 40),
        distinct([grant.cores for grant in job.nodes]),
        distinct([IdSet(grant.gpus) for grant in job.nodes]),
        distinct([",".join(grant.nics) for grant in job.nodes]),
    )


def _summary(summary: Mapping[str, Any], most: int | None) -> str:
    gpus = summary["gpus"]
    rows = [(gpu["host"], gpu["id"], gpu["max_sessions"], gpu["jobs"], f"{gpu['use']:.0%}") for gpu in gpus[:most]]
    lines = [table(("HOST", "GPU", "LIMIT", "JOBS", "USE"), rows) + _more(len(gpus), most, "GPU"), ""] if rows else []
    lines.append(", ".join(f"{summary[state]:,} {state}" for state in ("placed", "pending", "denied")))
    if summary["placed"]:
        times = [format_duration(summary[key]) for key in ("mean_wait", "max_wait", "makespan")]
        lines.append("wait: mean {}, longest {}; the run takes {}".format(*times))
    if gpus:
        lines.append(f"GPU use: {sum(gpu['use'] for gpu in gpus) / len(gpus):.0%}")
    if summary["local_share"] is not None:
        lines.append(f"local: {summary['local_share']:.0%} of GPU jobs have cores next to each of their GPUs")
    if summary["transfers"]:
        lines.append(f"transfers: {plural(summary['transfers'], 'job')} left the node of the last stage")
    return "\n".join(lines)


def _more(total: int, most: int | None, noun: str) -> str:
    return f"\n... and {plural(total - most, f'more {noun}')} (--all lists them)" if most and total > most else ""
