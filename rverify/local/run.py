"""Run one command on this machine's GPUs: the work of `rverify run -- COMMAND`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence

from rverify.base.errors import UnavailableError
from rverify.local.client.confinement import require_can_be_confined
from rverify.local.client.queue_client import QueueClient
from rverify.local.detach import fork_if_detached, release_caller
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.ledger.submission import MAX_NAME_LENGTH, CommandLine
from rverify.local.runner import Runner
from rverify.local.store.job_record import Outcome
from rverify.local.supervise.spawn import Exit

_EXIT_REFUSED = 2


def command_line_of(argv: Sequence[str], name: str | None) -> CommandLine:
    """Return the command for `rverify run -- ARGV`. Without a name, its job is called after the program."""
    job_name = name or os.path.basename(argv[0])
    return CommandLine(job_name[:MAX_NAME_LENGTH], shlex.join(argv), tuple(argv))


def run_one(client: QueueClient, command: CommandLine, *, detach: bool, on_wait: Callable[[str], None]) -> Exit:
    """Queue a command, run it, and return how it ended. `on_wait` is told why, if it cannot start at once.

    With `detach`, the calling process prints the job's id and exits, and a fork of it goes on.
    """
    require_can_be_confined(client, with_trial=detach)  # a job that starts at once is its own trial
    background = fork_if_detached(client, detach)
    own = client.submit_first(command, with_log=detach)
    if not detach and not own.has_started:
        _withdraw_unless_confinable(client, own)
    exits: list[Exit] = []
    runner = Runner(client, lambda _, ended: exits.append(ended), is_detached=detach)
    if background:
        release_caller(background, own.registration)
    elif client.why_first_waits:
        on_wait(f"job {own.id} waits: {client.why_first_waits.message}")
    runner.run()
    runner.wait_for_orphans(in_background=not detach)
    return exits[0]


def _withdraw_unless_confinable(client: QueueClient, own: OwnJob) -> None:
    """Take a waiting job out of the queue and raise UnavailableError, if it is to be confined and cannot be."""
    try:
        require_can_be_confined(client)
    except UnavailableError:
        own.registration.write_outcome(Outcome("failed", _EXIT_REFUSED, None, client.jobs.follow_clock()))
        own.is_over = True
        client.sync()
        raise
