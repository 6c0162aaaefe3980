"""Run each line of a list as a job on this machine's GPUs: the work of `rverify run --each`."""

from __future__ import annotations

import os
import resource
import shlex
import signal
import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from rverify.formats.command_list import ListLine, ListReader
from rverify.formats.list_progress import ListProgress
from rverify.local.client.queue_client import QueueClient
from rverify.local.detach import fork_if_detached, release_caller
from rverify.local.job_runs import Stop
from rverify.local.ledger.submission import MAX_NAME_LENGTH, CommandLine
from rverify.local.runner import Runner
from rverify.local.running_list import RunningList
from rverify.local.store.job_record import Outcome
from rverify.local.supervise.background import close_stdin
from rverify.local.supervise.spawn import Exit

_ROOM_FOR_A_LINE_NUMBER = 10
_SECONDS_BEFORE_DETACHING = 1
_DESCRIPTORS_PER_JOB = 9  # its log, pipes, folders and socket, which needs up to one more for each GPU
_SPARE_DESCRIPTORS = 100
_MAX_DESCRIPTORS = 32768
_EXIT_BAD_INPUT = 2


class CommandList(NamedTuple):
    """The input of `run --each`."""

    name: str
    path: str  # as the user gave it
    lines: list[ListLine]  # those that have been read
    reader: ListReader | None = None  # where any further lines come from

    @property
    def is_empty(self) -> bool:
        """Return whether there is no line, and none can come."""
        return not self.lines and (self.reader is None or self.reader.is_at_end)


def list_name(path: str, name: str | None) -> str:
    """Return the name of a list: the given one, or else its file's. Each job is named NAME:LINE_NUMBER."""
    return (name or os.path.basename(path))[: MAX_NAME_LENGTH - _ROOM_FOR_A_LINE_NUMBER]


def read_list(path: str, name: str | None, *, detach: bool) -> CommandList:
    """Read a file, or the first lines of a pipe."""
    reader = ListReader(path)
    is_terminal = os.isatty(reader.fileno())
    # The writer of a pipe may be waiting for the id of a detached list.
    lines = reader.read_first(_SECONDS_BEFORE_DETACHING if detach and not is_terminal else inf)
    while detach and is_terminal and not reader.is_at_end:  # the shell is about to take its terminal back
        lines += reader.read_first()
    return CommandList(list_name(path, name), path, lines, reader)


def run_list(
    client: QueueClient,
    commands: CommandList,
    *,
    detach: bool,
    on_progress: Callable[[ListProgress], None],
    on_finish: Callable[[ListProgress, str], None],
) -> Exit:
    """Run each line as a job, as many at once as fit. The status is 1 if any did not succeed.

    Only one of them waits in the queue at a time, so a list costs the same however long it is. The list has an id of
    its own, which `on_finish` is given. With `detach` it goes on in the background, and it and each line have a log.
    """
    close_stdin()
    _limit_jobs_at_once(client)
    background = fork_if_detached(client, detach)
    running = RunningList(client, commands.name, commands.lines, commands.reader, on_progress)
    registration = running.submit(CommandLine(commands.name, shlex.join(["--each", commands.path])), with_logs=detach)
    runner = Runner(client, running.note_outcome, running, is_detached=detach)
    if background:
        release_caller(background, registration)
    runner.run()

    if client.jobs.backlog_refusal:
        client.warn(f"the rest of the list cannot run: {client.jobs.backlog_refusal}")
    on_finish(running.progress, registration.record.id)
    state, status = _ending_of(running, runner.stop)
    running.finish(Outcome(state, status, registration.record.start, time.time()))
    runner.wait_for_orphans(in_background=not detach)
    return Exit(status, interrupted=runner.stop is not None and runner.stop.signal == signal.SIGINT)


def _ending_of(running: RunningList, stop: Stop | None) -> tuple[str, int]:
    """Return the state and the exit status of a list that is over."""
    if stop:
        return stop.state, 128 + stop.signal
    if running.has_bad_input:
        return "failed", _EXIT_BAD_INPUT
    if running.progress.succeeded < running.progress.total:
        return "failed", 1
    return "done", 0


def _limit_jobs_at_once(client: QueueClient) -> None:
    """Set how many lines this process may have open. Its limit of open files is raised for that."""
    need = client.submission.template.request.need
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _MAX_DESCRIPTORS:
        soft = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    client.jobs.max_at_once = max((soft - _SPARE_DESCRIPTORS) // (_DESCRIPTORS_PER_JOB + need.gpus), 1)
    if not need.gpus and not need.cores:
        client.jobs.max_on_cpus = len(os.sched_getaffinity(0))  # the scheduler would start them all
