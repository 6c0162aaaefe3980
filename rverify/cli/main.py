"""The entry point: it starts quickly, and it is the one place that turns errors into messages."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable
from functools import partial

from rverify.base.errors import RverifyError
from rverify.base.text import printable

_AFTER_SIGINT, _AFTER_SIGPIPE = 130, 141


def main() -> None:
    # Imports are most of a short command's time, and looking for garbage among them, at start and at exit, finds none.
    gc.disable()
    try:
        try:
            work = _load(sys.argv[1:])
            gc.freeze()
            gc.enable()
            status = work()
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


def _load(words: list[str]) -> Callable[[], int | None]:
    if words[:1] == ["check"]:
        from rverify.cli.commands.checking import plain_options, run_check

        if (options := plain_options(words[1:])) is not None:
            return partial(run_check, **options)
    from rverify.cli.group import run_typed_command

    return run_typed_command
