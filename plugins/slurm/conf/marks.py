"""Write and read the comment that marks an entry which rverify has added to one of slurm.conf's comma lists.

    JobSubmitPlugins=require_timelimit,lua  # rverify added lua to JobSubmitPlugins

`slurm install --uninstall` takes out the entries that are marked. The comment is in sites' files, so its spelling
cannot change.
"""

from __future__ import annotations

import re

from rverify.plugins.slurm.conf.lines import Line

MARK = re.compile(r"(?:  )?# rverify added (?P<entry>\w+) to (?P<key>\w+)")


def mark_for(key: str, entry: str) -> str:
    """Return the text to append to a line whose value for `key` has got this entry."""
    return f"  # rverify added {entry} to {key}"


def is_marked(line: Line) -> bool:
    """Tell whether rverify has added an entry to a line."""
    return MARK.search(f"# {line.comment}") is not None


def added_entries(line: Line, key: str) -> list[str]:
    """Return the entries that rverify has added to a line's value for `key`."""
    return [mark["entry"] for mark in MARK.finditer(f"# {line.comment}") if mark["key"] == key]
