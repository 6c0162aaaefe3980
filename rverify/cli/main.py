"""The entry point: it starts quickly, and it is the one place that turns errors into messages."""

from __future__ import annotations

import gc
import os
import sys

from rverify.base.errors import RverifyError
from rverify.base.text import printable

_AFTER_SIGINT, _AFTER_SIGPIPE = 130, 141


def _ask_drivers_ahead(words: list[str]) -> None:
    """Every `run` needs their answers, and they can work while the command is imported."""
    if words[:1] == ["run"] and not any(word.startswith("--topology") for word in words):
        from rverify.topology.drivers.asking import ask_ahead

        ask_ahead()


def main() -> None:
    # Imports are most of a short command's time, and looking for garbage among them, at start and at exit, finds none.
    gc.disable()
    try:
        try:
            _ask_drivers_ahead(sys.argv[1:])
            from rverify.cli.group import load_typed_command, run_typed_command

            load_typed_command(sys.argv[1:])
            gc.freeze()
            gc.set_threshold(20_000)  # a large study makes many records that last, and hardly any cycles
            gc.enable()
            status = run_typed_command()
        finally:
            gc.freeze()
            sys.stdout.flush()
    except KeyboardInterrupt:
        status = _AFTER_SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _AFTER_SIGPIPE
    except (RverifyError, OSError) as error:
        print("rverify:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        status = getattr(error, "status", 2)
    sys.exit(status)
