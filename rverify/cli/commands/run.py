"""`rverify run`."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

import click

from rverify.base.text import printable
from rverify.base.units import parse_duration, parse_size
from rverify.cli.options.common import IDS, PATH, Parsed
from rverify.cli.options.policy import PolicyFlags, policy_options
from rverify.local.directory import STATE_DIR_VARIABLE, default_state_dir
from rverify.local.ledger import Ledger
from rverify.local.live_node import choose_node
from rverify.local.run import Setting, run
from rverify.placement.model.job import DEFAULT_PRIORITY, Job
from rverify.placement.model.job_options import parse_amounts
from rverify.placement.model.request import ANY, Request
from rverify.plugins.enclosing import usable_part, why_withheld
from rverify.rspec.idset import IdSet
from rverify.topology.reader import load_topology


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--topology", type=PATH, metavar="XML", help="The node. Default: as remembered, else this machine.")
@policy_options
@click.option("--sessions", type=click.IntRange(1), help="Sessions to take on each GPU. Default: 1.")
@click.option("--exclusive", is_flag=True, help="Take whole GPUs.")
@click.option("-g", "--gpu-count", type=click.IntRange(0), default=1, help="Distinct GPUs to take. Default: 1.")
@click.option("--cores", type=click.IntRange(0), default=0, help="Take this many cores, and bind to them.")
@click.option("--gpu-memory", type=Parsed("size", parse_size), help="Memory to book on each GPU, such as 6G.")
@click.option("--resource", metavar="NAME", help="Only GPUs of this name, such as amd.com/gpu or nvidia.")
@click.option("--needs", type=Parsed("name=amount", parse_amounts), help="Counted resources: scratch=450G.")
@click.option("--type", "job_type", metavar="NAME", help="The job type.")
@click.option("--priority", type=int, default=DEFAULT_PRIORITY, help="Higher goes first. Default: 16.")
@click.option("--duration", type=Parsed("time", parse_duration), help="Expected run time, for backfill. Not enforced.")
@click.option("--name", help="What `status` calls the job. Default: the command.")
@click.option("--pin", type=IDS, help="Run on these GPUs, ahead of the queue, within the limits.")
@click.option("--no-wait", is_flag=True, help="Exit 75 if there is no room now.")
@click.option(
    "--state-dir", type=PATH, envvar=STATE_DIR_VARIABLE, metavar="DIR", help="Where callers share the ledger."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run_command(
    topology: str | None,
    flags: PolicyFlags,
    sessions: int | None,
    exclusive: bool,
    gpu_count: int,
    cores: int,
    gpu_memory: int | None,
    resource: str | None,
    needs: dict[str, int] | None,
    job_type: str | None,
    priority: int,
    duration: float | None,
    name: str | None,
    pin: IdSet | None,
    no_wait: bool,
    state_dir: str | None,
    command: tuple[str, ...],
) -> None:
    """Run a command on this node's GPUs, within their limits.

    It waits its turn, passes on signals, and exits as the command does. There is no daemon. Callers that share a state
    directory share its policy: with no policy flags, the last one applies.

    \b
    Examples:
      rverify run --gpus 0,1,2 --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority -- ./encode in.mp4
      rverify run --exclusive -g 2 --cores 16 -- python train.py
    """
    if sessions and exclusive:
        raise click.UsageError("give --sessions or --exclusive, not both")
    given = load_topology(topology) if topology else None
    policy = flags.resolve([given]) if given and flags.given else None  # bad flags fail before anything is made
    ledger = Ledger(Path(state_dir) if state_dir else default_state_dir(os.environ), create=True)
    node, discovered = (given, False) if given else choose_node(ledger)
    policy = policy or (flags.resolve([node]) if flags.given else None)
    ledger.health.ask(node)
    now = ledger.health.current(node)
    usable = usable_part(now, os.environ)
    shared = None if exclusive or not gpu_count else sessions or 1
    request = Request.of(
        cores=cores,
        gpus=gpu_count,
        sessions=shared,
        gpu_memory=gpu_memory,
        resource=resource,
        resources=needs,
        type=job_type,
    )
    gpu_mask = ANY if usable.gpus == node.gpu_ids else usable.gpus.mask
    need = request.need._replace(gpu_mask=gpu_mask, core_mask=usable.cores.mask if cores else ANY)
    job = Job("", request._replace(need=need), (name or os.path.basename(command[0]))[:255], priority, duration)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # leave the queue tidily while still waiting
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    setting = Setting(node, discovered, policy, usable.accessible, why_withheld(now, usable, os.environ))
    ended = run(ledger, setting, job, command, os.environ, wait=not no_wait, pin=pin, tell=_tell)
    if ended.interrupted:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
    raise click.exceptions.Exit(ended.status)


def _tell(message: str) -> None:
    if message.startswith("warning") or sys.stderr.isatty():
        click.echo(f"rverify: {printable(message)}", err=True)
