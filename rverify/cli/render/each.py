"""Print the progress and the summary of `run --each` on standard error."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence

from rverify.cli.render.stderr import write_stderr
from rverify.formats.list_progress import ListProgress, progress_text, summary_text

_FIRST_SECONDS_BETWEEN_UPDATES_ON_A_TERMINAL = 0.5
_MAX_SECONDS_BETWEEN_UPDATES = 30


class ListReport:
    """The report on one list of commands. `target` has any options by which `rverify rerun` finds the list."""

    def __init__(self, target: Sequence[str] = ()) -> None:
        self._target = target
        self._updated_at = time.monotonic()
        self._interval = _FIRST_SECONDS_BETWEEN_UPDATES_ON_A_TERMINAL if os.isatty(2) else _MAX_SECONDS_BETWEEN_UPDATES
        self._last_line = ""

    def show_progress(self, progress: ListProgress) -> None:
        """Print how many jobs have ended and how many remain, unless that was done a moment ago."""
        if time.monotonic() - self._updated_at <= self._interval:
            return
        line = progress_text(progress)
        if line == self._last_line:
            return
        self._updated_at = time.monotonic()
        self._last_line = line
        self._interval = min(2 * self._interval, _MAX_SECONDS_BETWEEN_UPDATES)
        # The jobs write to the same terminal. What was left of a line that is redrawn in place would mix with theirs.
        write_stderr(f"{line}\n")

    def show_summary(self, progress: ListProgress, list_id: str | None) -> None:
        """Print how many jobs succeeded, which lines failed, and the command that runs those again."""
        rerun_command = shlex.join(["rverify", "rerun", *self._target, list_id]) if list_id else None
        write_stderr(summary_text(progress, rerun_command))
