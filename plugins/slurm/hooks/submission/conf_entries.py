"""Add an entry to one of slurm.conf's comma lists, and take it out again, byte for byte.

Slurm takes only the last line of a setting, and a second line would hide what the site adds to its own later. So the
entry goes into the site's line where that is allowed, with a comment that marks it (see `conf.marks`).
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from rverify.plugins.slurm.conf.lines import Line
from rverify.plugins.slurm.conf.marks import MARK, added_entries, mark_for
from rverify.plugins.slurm.conf.slurm_conf import HOOKS_FILE, SlurmConf
from rverify.plugins.slurm.lint.overrides import entries_of

LUA = "lua"


def has_entry(entries: Iterable[str], entry: str) -> bool:
    """Tell whether a list has an entry. Slurm takes a plugin's name with or without its kind, as in job_submit/lua."""
    return any(listed.rpartition("/")[2] == entry for listed in entries)


def entries_in_force(conf: SlurmConf, key: str) -> list[str]:
    """Return the entries that Slurm takes for a setting, with those that rverify added."""
    lines = conf.lines_of(key.lower())
    return entries_of(lines[-1], key) if lines else []


def site_entries(line: Line | None, key: str) -> list[str]:
    """Return a line's entries for `key`, without those that rverify added."""
    if line is None:
        return []
    return [entry for entry in entries_of(line, key) if entry not in added_entries(line, key)]


def site_line(conf: SlurmConf, key: str) -> Line | None:
    """Return the line that Slurm would take for a setting without the lines that `slurm install` wrote."""
    for line in reversed(conf.lines_of(key.lower())):
        is_ours = line.path.endswith(HOOKS_FILE) or (added_entries(line, key) and not site_entries(line, key))
        if not is_ours:
            return line
    return None


def with_new_line(text: str, key: str, entries: list[str], entry: str) -> str:
    """Return a file's text with a last line that sets `key` to `entries` and `entry`."""
    line_break = "" if text.endswith("\n") else "\n"
    return f"{text}{line_break}{key}={','.join([*entries, entry])}{mark_for(key, entry)}\n"


def with_entry(text: str, line: Line, key: str, entry: str) -> str:
    """Return the text of the file that has `line`, with `entry` added to the last value of `key` in it."""
    physical_lines = text.split("\n")
    for index in reversed(range(len(physical_lines))):
        physical_line = physical_lines[index]
        if value := _find_value(physical_line, key):
            content = physical_line.rstrip("\r")
            if content.partition("#")[0].rstrip().endswith("\\"):
                break  # a comment after the backslash would be taken for part of the line
            edited = f"{content[: value.end()]},{entry}{content[value.end() :]}{mark_for(key, entry)}"
            physical_lines[index] = edited + physical_line[len(content) :]
            return "\n".join(physical_lines)
    raise line.error(f"put {key} on one line of its own, so that {entry} can be added to it")


def without_added_entries(text: str) -> str:
    """Return a file's text without the entries that rverify added. A line that has no others is dropped."""
    return "".join(map(_restored, re.findall(r"[^\n]*\n|[^\n]+", text)))


def without_added_lines(text: str) -> str:
    """Return the text of rverify-hooks.conf without the lines that `with_new_line` added to it."""
    return "".join(line for line in text.splitlines(keepends=True) if not MARK.search(line))


def _find_value(physical_line: str, key: str) -> re.Match[str] | None:
    """Match a line up to the end of its value for `key`, unless that is in a comment."""
    return re.match(rf'(?:[^#]*\s)?{key}\s*=\s*"?(?P<value>[^\s"#\\]+)', physical_line, re.IGNORECASE)


def _restored(physical_line: str) -> str:
    for mark in list(MARK.finditer(physical_line)):
        physical_line = physical_line.replace(mark[0], "", 1)
        value = _find_value(physical_line, mark["key"])
        if value is None:
            continue  # the site has made the line a comment
        entries = [entry for entry in value["value"].split(",") if entry != mark["entry"]]
        if not entries:
            return ""
        physical_line = physical_line[: value.start("value")] + ",".join(entries) + physical_line[value.end() :]
    return physical_line
