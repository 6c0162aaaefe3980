"""Put job_submit.lua or cli_filter.lua together, and take the site's own script out of it again, byte for byte.

The site's script stays in the same file, as the body of a function. So Slurm still loads it again when it is edited,
and configless Slurm, which copies only cli_filter.lua, still gives it to the clients:

    -- rverify: begin. Undo with: rverify slurm install --uninstall
    local function site_script(...)
    -- rverify: the site's script begins
    ...
    -- rverify: the site's script ends
    end
    package.preload["rverify.table"] = ...
    -- rverify: end 5f0c1d2e3a4b6c7d

These markers are in sites' files, so their spelling cannot change. The last has a digest of rverify's own lines.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import read_bytes
from rverify.base.limits import MAX_XML_BYTES
from rverify.base.lua import to_lua

_LUA_DIR = Path(__file__).with_name("lua")

_BEGIN = "-- rverify: begin. Undo with: rverify slurm install --uninstall"
_SITE_BEGINS = "-- rverify: the site's script begins"
_SITE_ENDS = "-- rverify: the site's script ends"
_END = "-- rverify: end"
_UNUSED = "-- rverify: Slurm did not load the site's script, so it is kept as a comment"
_HELP = "-- Edit your own script between the next two markers. `rverify slurm install` writes all the rest again."

_PARTS = re.compile(
    rf"(?P<before>.*?)(?P<head>{re.escape(_BEGIN)}.*?{_SITE_BEGINS}\r?\n)(?P<site>.*)\n"
    rf"(?P<tail>{_SITE_ENDS}.*\n){_END} (?P<digest>\w+)\r?\n?(?P<after>.*)",
    re.DOTALL,
)
# Lua takes a byte order mark, and a line such as #!/usr/bin/lua, only at the start of a file.
_FILE_START = re.compile("\ufeff?(?:#[^\n]*\n)?")
_COMPILED = "\x1bLua"


class ScriptKind(NamedTuple):
    """One of the two scripts that Slurm loads."""

    name: str  # of the kind of plugin, the script and our module for it
    setting: str  # the list in slurm.conf that must have `lua`
    functions: tuple[str, ...]  # Slurm does not start unless the script defines all of them
    modules: tuple[str, ...]  # the other files of lua/ that it needs

    @property
    def file_name(self) -> str:
        """Return the name under which Slurm looks for the script."""
        return f"{self.name}.lua"


_COMMON_MODULES = ("chain", "hostlist", "tres", "nodes", "fit", "vram")
JOB_SUBMIT = ScriptKind(
    "job_submit", "JobSubmitPlugins", ("slurm_job_submit", "slurm_job_modify"), (*_COMMON_MODULES, "changes")
)
CLI_FILTER = ScriptKind(
    "cli_filter",
    "CliFilterPlugins",
    ("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit"),
    _COMMON_MODULES,
)


class SiteScript(NamedTuple):
    """What a site wrote in a script, in the places where it stands once rverify's lines are added."""

    before: str = ""
    body: str = ""
    after: str = ""
    has_plugin: bool = False  # whether the file has rverify's lines
    is_commented_out: bool = False
    has_edited_plugin: bool = False

    @property
    def text(self) -> str:
        """Return the file as it is without rverify."""
        return self.before + self.body + self.after


def read_text(path: Path) -> str:
    """Read a file so that writing the text back gives the same bytes, whatever its encoding and line ends."""
    return read_bytes(path, MAX_XML_BYTES).decode(errors="surrogateescape")


def has_plugin(path: Path) -> bool:
    """Tell whether there is a readable script at `path` that has rverify's part."""
    return path.is_file() and os.access(path, os.R_OK) and _BEGIN in read_text(path)


def split_script(text: str, path: Path) -> SiteScript:
    """Return the site's part of a script. Raise InputError if some of rverify's markers are gone."""
    has_markers = [marker in text for marker in (_BEGIN, _SITE_BEGINS, _SITE_ENDS, f"{_END} ")]
    if not any(has_markers):
        start = _FILE_START.match(text)
        assert start is not None  # the pattern also matches an empty string
        return SiteScript(before=start[0], body=text[start.end() :])
    parts = _PARTS.fullmatch(text) if all(has_markers) else None
    if parts is None:
        cause = "some of its `-- rverify:` lines are gone, so the site's part cannot be told from rverify's"
        raise InputError(f"{cause}. Replace the file with the site's own script, or delete it", str(path))
    return SiteScript(
        parts["before"],
        parts["site"],
        parts["after"],
        has_plugin=True,
        is_commented_out=_UNUSED in parts["head"],
        has_edited_plugin=parts["digest"] != _digest(parts["head"], parts["tail"]),
    )


def script_text(kind: ScriptKind, site: SiteScript, runs_site_script: bool, table: Mapping[str, object]) -> str:
    """Return a whole script: the site's part, which is a comment unless `runs_site_script`, and then the plugin."""
    if site.body.startswith(_COMPILED):
        raise InputError("rverify cannot add to a compiled script. Put its source here", kind.file_name)
    head = [_BEGIN, _HELP, "local function site_script(...)"]
    tail = [_SITE_ENDS]
    if not runs_site_script:
        level = "=" * (max(map(len, re.findall("=+", site.body)), default=0) + 1)  # no text in it ends the comment
        head += [_UNUSED, f"--[{level}["]
        tail.append(f"]{level}]")
    head.append(_SITE_BEGINS)
    tail += ["end", "", _module("table", _table_source(table))]
    tail += (_module(name, read_text(_LUA_DIR / f"{name}.lua")) for name in (*kind.modules, kind.name))
    tail += [
        "local site_status = site_script(...)",
        f'require("rverify.chain")("rverify.{kind.name}", {to_lua(kind.functions)})',
        "if (tonumber(site_status) or 0) ~= 0 then return site_status end",
    ]
    head_text = "".join(f"{line}\n" for line in head)
    tail_text = "".join(f"{line}\n" for line in tail)
    return f"{site.before}{head_text}{site.body}\n{tail_text}{_END} {_digest(head_text, tail_text)}\n{site.after}"


def idle_script(kind: ScriptKind) -> str:
    """Return a script that accepts every job, for a slurm.conf that still loads one after `--uninstall`."""
    lines = [f"-- Slurm needs this file while {kind.setting} has lua. It does nothing."]
    lines += (f"function {name}() return slurm.SUCCESS end" for name in kind.functions)
    return "".join(f"{line}\n" for line in lines)


def _module(name: str, source: str) -> str:
    return f'package.preload["rverify.{name}"] = function()\n{source}end\n'


def _table_source(table: Mapping[str, object]) -> str:
    """Write the table with a line for each key, and for each item of a list."""
    lines = ["return {"]
    for key, value in table.items():
        if isinstance(value, list):
            lines += [f"    {key} = {{", *(f"        {to_lua(item)}," for item in value), "    },"]
        else:
            lines.append(f"    {key} = {to_lua(value)},")
    return "".join(f"{line}\n" for line in (*lines, "}"))


def _digest(head: str, tail: str) -> str:
    return hashlib.sha256((head + tail).encode(errors="surrogateescape")).hexdigest()[:16]
