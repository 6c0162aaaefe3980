"""The progress and the summary of `run --each`."""

from __future__ import annotations

import contextlib
import os
import time

from rverify.base.text import plural, printable, shortened
from rverify.local.run import Tally
from rverify.rspec.idset import IdSet

_MOST_FAILURES_LISTED = 100
_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 0.2, 30


def say(text: str) -> None:
    """Unbuffered, so that a full disk or a closed pipe cannot change the exit status."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


class ListReport:
    def __init__(self) -> None:
        self._shown = time.monotonic()

    def progress(self, tally: Tally) -> None:
        """On a terminal the cursor returns, so that the jobs' output writes over the line."""
        is_terminal = os.isatty(2)
        if time.monotonic() - self._shown > (_SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_LOG):
            self._shown = time.monotonic()
            line = f"rverify: {tally.ended:,} of {tally.total:,} ended, {len(tally.failures):,} failed"
            say(f"{line}\x1b[K\r" if is_terminal else f"{line}\n")

    def summary(self, tally: Tally) -> None:
        counts = {"failed": len(tally.failures), "not run": tally.total - tally.ended}
        rest = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        lines = [f"rverify: {tally.succeeded:,} of {plural(tally.total, 'job')} succeeded{rest}"]
        for each in sorted(tally.failures, key=lambda each: each.work.line)[:_MOST_FAILURES_LISTED]:
            how = f"exit {each.exit.status}" + ("" if each.state == "failed" else f", {each.state}")
            lines.append(
                f"  line {each.work.line} (job {each.job}, {how}): {printable(shortened(each.work.command, 200))}"
            )
        if len(tally.failures) > _MOST_FAILURES_LISTED:
            others = IdSet(sorted(each.work.line for each in tally.failures)[_MOST_FAILURES_LISTED:])
            lines.append(f"  and lines {others}")
        say("\x1b[K" * os.isatty(2) + "".join(f"{line}\n" for line in lines))
