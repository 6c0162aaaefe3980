"""Print the progress and the summary of `run --each` on standard error."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence

from rverify.cli.render.stderr import write_stderr
from rverify.formats.list_progress import ListProgress, progress_text, summary_text

_SECONDS_BETWEEN_UPDATES_ON_A_TERMINAL = 0.2
_SECONDS_BETWEEN_UPDATES_IN_A_LOG = 30
_ERASE_TO_END_OF_LINE = "\x1b[K"


class ListReport:
    """The report on one list of commands. `target` has any options by which `rverify rerun` finds the list."""

    def __init__(self, target: Sequence[str] = ()) -> None:
        self._target = target
        self._updated_at = time.monotonic()
        self._last_line = ""

    def show_progress(self, progress: ListProgress) -> None:
        """Print how many jobs have ended and how many remain, unless that was done a moment ago."""
        is_terminal = os.isatty(2)
        interval = _SECONDS_BETWEEN_UPDATES_ON_A_TERMINAL if is_terminal else _SECONDS_BETWEEN_UPDATES_IN_A_LOG
        if time.monotonic() - self._updated_at <= interval:
            return
        line = progress_text(progress)
        if line == self._last_line:
            return
        self._updated_at = time.monotonic()
        self._last_line = line
        # On a terminal the cursor returns, so that the jobs' output writes over the line.
        write_stderr(f"{line}{_ERASE_TO_END_OF_LINE}\r" if is_terminal else f"{line}\n")

    def show_summary(self, progress: ListProgress, list_id: str | None) -> None:
        """Print how many jobs succeeded, which lines failed, and the command that runs those again."""
        rerun_command = shlex.join(["rverify", "rerun", *self._target, list_id]) if list_id else None
        summary = summary_text(progress, rerun_command)
        write_stderr(_ERASE_TO_END_OF_LINE + summary if os.isatty(2) else summary)
