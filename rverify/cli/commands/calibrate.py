"""Define `rverify calibrate`, which measures each GPU with the user's own command and writes a policy."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from rverify.base.errors import InputError, RverifyError
from rverify.base.files import can_be_read_again
from rverify.base.units import parse_duration
from rverify.cli.commands.installing import change_files
from rverify.cli.options.common import PATH, Parsed, json_option, output_option, write_output
from rverify.cli.options.policy import ID_LIST, PolicyFlags
from rverify.cli.options.state_dir import state_dir_option
from rverify.cli.render.calibration import ProgressPrinter, calibration_json, tell
from rverify.cli.render.stderr import write_warning
from rverify.cli.render.terminal import echo_json
from rverify.local.calibrate.calibration import Calibration
from rverify.local.calibrate.gpu_job import delaying_signals
from rverify.local.calibrate.policy import policy_text, priorities_of
from rverify.local.calibrate.records import GpuResult, Settings, Tried
from rverify.local.store.directory import StateDirectory
from rverify.local.supervise.spawn import find_command
from rverify.rspec.idset import IdSet
from rverify.run_options import RunOptions, open_client

_DEFAULT_MAX_COPIES = 64
_MAX_COPIES = 1000  # each takes a descriptor, and most users may have 1,024


def _parse_within(text: str) -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise InputError("expected a time above 0, such as 60s. For no limit, leave the option out")
    return seconds


@click.command("calibrate", context_settings={"allow_interspersed_args": False})
@click.option("--gpus", type=ID_LIST, help="Measure only these GPUs, such as 0,2-3. Default: all that `run` would use.")
@click.option("--within", type=Parsed("time", _parse_within), help="A copy that takes longer than this has failed.")
@click.option(
    "--max-copies",
    type=click.IntRange(1, _MAX_COPIES),
    metavar="N",
    default=_DEFAULT_MAX_COPIES,
    help=f"Never start more copies than this at once. Default: {_DEFAULT_MAX_COPIES}.",
)
@click.option("--type", "job_type", metavar="NAME", help="The jobs' type, for GPUs that the policy keeps for one.")
@output_option
@json_option
@state_dir_option
@click.option(
    "--topology", type=PATH, metavar="XML", help="The machine's hwloc XML. Default: the stored one, else this machine."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def calibrate_command(
    command: tuple[str, ...],
    gpus: tuple[int, ...] | None,
    within: float | None,
    max_copies: int,
    job_type: str | None,
    output: str | None,
    as_json: bool,
    state_dir: str | None,
    topology: str | None,
) -> None:
    """Find each GPU's limit and speed by running a command on it.

    Each GPU in turn is taken whole, through the queue of `run`. Its limit is the most copies of the command that all
    succeed at once, three times over. The result is a policy with those limits and the fastest GPU first, for
    `rverify init`. If -o replaces a file, a copy of the old one is kept.

    Each copy finds its number, from 1, in RVERIFY_COPY. Progress goes to standard error. The exit status is 1 if a GPU
    that was to be measured could not be, or cannot run the command.

    \b
    Examples:
      rverify calibrate -o policy.yaml -- ffmpeg -i clip.mov -c:v h264_nvenc -f null -
      rverify calibrate --gpus 0,1 --within 60s -- sh -c './encode clip.mov out-$RVERIFY_COPY.mp4'
    """
    file = None if output == "-" else output
    _open_closed_streams()
    find_command(command[0])
    if file is not None:
        _require_writable(file)
    _require_no_share_from_flux()
    _exit_cleanly_on_signals()
    flags = PolicyFlags(None, gpus, None, None, None, None)
    options = RunOptions(flags, topology, state_dir, exclusive=True, job_type=job_type)
    client = open_client(options, dict(os.environ), write_warning)
    if file is not None:
        _require_not_standing(file, StateDirectory(client.ledger.directory.origin, create=True))

    named = None if gpus is None else IdSet(gpus)
    settings = Settings(max_copies, within)
    results = Calibration(client, named, settings, command, ProgressPrinter(settings)).run()

    text = policy_text(results, settings, command) if priorities_of(results) else None
    try:
        if text is None:
            tell("no limit was found, so no policy is written" if results else "this machine has no GPUs to measure")
        elif file is not None:
            _write_policy(text, file, is_printed_anyway=as_json)
        elif not as_json:
            write_output(text, None)
    finally:
        if as_json:
            echo_json(calibration_json(results, settings, command, text))
    if text is None or _has_errors(results, named):
        raise click.exceptions.Exit(1)


def _has_errors(results: Sequence[GpuResult], named: IdSet | None) -> bool:
    """Return whether a GPU that was to be measured has no limit. One that is out of service counts only if named."""
    for result in results:
        if isinstance(result, Tried):
            if result.limit is None:
                return True
        elif result.is_error or result.gpu.id in (named or ()):
            return True
    return False


def _open_closed_streams() -> None:
    """Open /dev/null for each standard stream that the caller has closed, so that no pipe gets its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _require_writable(file: str) -> None:
    """Raise InputError if the policy could not be written to this file. Nothing is made or changed."""
    if os.path.isdir(file) or not os.path.basename(file):
        raise InputError("-o needs the name of a file, and not of a folder", file or None)
    if os.path.exists(file) and not os.access(file, os.W_OK):
        raise InputError("cannot write it: Permission denied", file)
    if os.path.exists(file) and not can_be_read_again(file):  # a device or a pipe
        return
    folder = os.path.dirname(os.path.realpath(file))
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}", file) from None


def _require_not_standing(file: str, directory: StateDirectory) -> None:
    """Raise InputError if the standing policy follows this file, since writing it would change that at once."""
    rules = directory.json_files.read_setup().rules
    followed = rules.standing.file if rules and rules.standing else None
    if followed and os.path.realpath(followed) == os.path.realpath(file):
        advice = "Give -o another file, and then copy the limits from it or give it to `rverify init`"
        raise InputError(f"it is the standing policy, which calibrate does not change. {advice}", file)


def _require_no_share_from_flux() -> None:
    """Raise InputError within a Flux job that shares its GPUs. The queue of `run` would take them to be whole."""
    if "FLUX_JOB_ID" not in os.environ:
        return
    from rverify.plugins.fluxcore.client.job_chain import flux_job_chain

    task = None
    with contextlib.suppress(RverifyError):  # as in a container, from which Flux cannot be reached
        task = flux_job_chain(os.environ).process
    if task and task.booking:
        raise InputError("this Flux job shares its GPUs, so the copies would disturb others. Give it --gpu-exclusive")


def _exit_cleanly_on_signals() -> None:
    """Turn the signals that end a process into SystemExit, so that the copies have ended when this one has."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _write_policy(text: str, file: str, *, is_printed_anyway: bool) -> None:
    """Write the policy, and keep a copy of any file that it replaces. If that fails, print it and raise InputError."""
    backup = None
    try:
        if can_be_read_again(file):
            with delaying_signals():  # so that no copy is left beside a file that was not replaced
                (change,) = change_files({Path(file): text}, dry_run=False, unchanged={Path(file): ""})
            backup = change.backup
        else:
            write_output(text, file)
    except InputError as error:
        if not is_printed_anyway:
            write_output(text, None)
        raise InputError(f"{error}. The policy is on standard output instead") from None
    copy = f", with a copy of the old one in {backup.name}" if backup else ""
    if can_be_read_again(file):
        tell(f"wrote {file}{copy}. To use it: {shlex.join(['rverify', 'init', file])}")
