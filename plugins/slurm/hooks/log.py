"""Write to the hooks' log."""

from __future__ import annotations

import sys
import syslog

from rverify.base.text import printable


def log(message: str) -> None:
    """Write a line to syslog, and to standard error, which the calling script appends to the hooks' log."""
    syslog.openlog("rverify")
    syslog.syslog(syslog.LOG_ERR, printable(message))
    print(printable(message), file=sys.stderr)
