"""The entry point: it starts quickly, and it is the one place that turns errors into messages."""

from __future__ import annotations

import gc
import os
import sys

from rverify.base.errors import RverifyError
from rverify.base.text import printable

_AFTER_SIGINT, _AFTER_SIGPIPE = 130, 141


def main() -> None:
    # Imports are most of a short command's time, and looking for garbage among them, at start and at exit, finds none.
    gc.disable()
    try:
        try:
            from rverify.cli.group import load_typed_command, run_typed_command

            load_typed_command(sys.argv[1:])
            gc.freeze()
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
