"""Write the messages of `run`, which shares standard error with its command."""

from __future__ import annotations

import contextlib
import os

from rverify.base.text import printable


def write_stderr(text: str) -> None:
    """Write to standard error without a buffer, so that a full disk or a closed pipe cannot change the exit status."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def write_warning(message: str) -> None:
    """Write one line of warning, as `write_stderr` does."""
    write_stderr(f"rverify: warning: {printable(message)}\n")
