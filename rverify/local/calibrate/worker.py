"""Run the trials on one GPU, as the command of the job that holds it, and report them to `calibrate`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rverify.base.errors import RverifyError
from rverify.base.records import from_json, to_json
from rverify.local.calibrate.records import Refused, Settings, send_report
from rverify.local.calibrate.search import find_limit
from rverify.local.calibrate.trials import TrialRunner
from rverify.local.supervise.background import is_output_closed
from rverify.local.supervise.spawn import FORWARDED_SIGNALS, block_signals

_FIRST_TO_BE_KILLED = "1000"  # the highest oom_score_adj


def worker_argv(pipe: int, settings: Settings, command: Sequence[str]) -> tuple[str, ...]:
    """Return the command line of a worker that reports to the inherited descriptor `pipe`."""
    # `python -m` would import from the user's directory first, where a random.py or a select.py may lie.
    script = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import main; sys.exit(main())"
    return (sys.executable, "-c", script, str(pipe), json.dumps(to_json(settings)), *command)


def main() -> int:
    """Do what the arguments from `worker_argv` ask, and return the exit status."""
    pipe_text, settings_text, *command = sys.argv[1:]
    pipe = int(pipe_text)
    os.set_inheritable(pipe, False)
    block_signals(FORWARDED_SIGNALS)
    with contextlib.suppress(OSError):  # the copies inherit this, so a lack of memory ends them and not another job
        Path("/proc/self/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)

    report = partial(send_report, pipe)
    runner = TrialRunner(command, _environment_at_start(), report, partial(_exit_if_stopped, pipe, os.getppid()))
    try:
        try:
            report(find_limit(runner, from_json(Settings, json.loads(settings_text)), report))
        except RverifyError as error:
            report(Refused(str(error), status=1))
            return 1
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    return 0


def _exit_if_stopped(pipe: int, parent: int) -> None:
    """Raise SystemExit if a signal has come, the job's supervisor has died, or `calibrate` no longer reads the pipe."""
    for number in signal.sigpending() & FORWARDED_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            sys.exit(128 + number)
    if is_output_closed(pipe) or os.getppid() != parent:
        sys.exit(128 + signal.SIGTERM)


def _environment_at_start() -> dict[str, str]:
    """Return the environment that the job was given. In the C locale, Python has added LC_CTYPE to `os.environ`."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name}
