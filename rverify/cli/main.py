"""The entry point of `rverify`. It starts the command quickly, and turns errors into messages and exit statuses."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys

from rverify.base.errors import RverifyError
from rverify.base.text import printable

# A shell reports death by a signal as 128 plus the signal's number.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


def _start_driver_queries(arguments: list[str]) -> None:
    """Start querying the GPU drivers for a `run` on this machine, so that they work while the command is imported."""
    if arguments[:1] == ["run"] and not any(argument.startswith(("--topology", "--uri")) for argument in arguments):
        from rverify.topology.drivers.query import prefetch_reports

        prefetch_reports()


def _escape_unencodable_output() -> None:
    """Print a character that the locale lacks as an escape, as standard error does. Latin-1 lacks most."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def _undo_locale_coercion() -> None:
    """Take back the LC_CTYPE that Python sets in the C locale (PEP 538). It would change what a job's `sed` does."""
    if os.environ.get("LC_CTYPE") not in ("C.UTF-8", "C.utf8", "UTF-8"):
        return
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        at_start = file.read().split(b"\0")
        del os.environ["LC_CTYPE"]
        for name, _, value in (variable.partition(b"=") for variable in at_start):
            if name == b"LC_CTYPE":
                os.environb[name] = value


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    _undo_locale_coercion()
    _escape_unencodable_output()
    # Imports are most of a short command's time, and make no garbage. So the collector is off while they run, and
    # `gc.freeze` hides their objects from later collections, including the one at exit.
    gc.disable()
    try:
        try:
            _start_driver_queries(sys.argv[1:])
            from rverify.cli.group import import_command, run_command_line

            import_command(sys.argv[1:])
            gc.freeze()
            gc.set_threshold(20_000)  # a large simulation makes many records that last, and hardly any cycles
            gc.enable()
            status = run_command_line()
        finally:
            gc.freeze()
            sys.stdout.flush()  # here, so that a closed pipe or a full disk is handled below
    except KeyboardInterrupt:
        status = _EXIT_SIGINT
    except BrokenPipeError:
        # Python flushes standard output again at exit, and would report the closed pipe a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _EXIT_SIGPIPE
    except (RverifyError, OSError) as error:
        lines = [printable(line) for line in str(error).splitlines()]
        print("rverify:", "\n".join(lines), file=sys.stderr)
        status = getattr(error, "status", 2)
    sys.exit(status)
