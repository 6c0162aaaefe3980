"""The text of the four shell scripts that `slurm install` writes. Each also runs the site's own scripts.

`slurm install` makes a backup of an installed script that differs from these texts, since a site may have edited it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from rverify.plugins.slurm.hooks.settings import JOB_MUST_NOT_RUN, HookSettings

MARK = "# Written by `rverify slurm install`."

_WILDCARD = re.compile(r"([*?]|\[[A-Za-z0-9!^-]+\])")
_FIND_RELEASE = """\
# From 24.05 Slurm runs each script that slurm.conf names, and before that only the last.
release=$({scontrol} --version | /usr/bin/tr -cd 0-9 | /usr/bin/cut -c1-4)
"""
_SLURM_RUNS_EACH = '[ "${release:-0}" -ge 2405 ]'
_HEAD = f"""#!/bin/sh
{MARK}

# Slurm runs the scripts that match a pattern in reverse alphabetical order, and stops at the first that fails.
site() (
    [ $# -gt 0 ] || exit 0
    first=$1
    shift
    site "$@" && "$first"
)
"""


def call_last(patterns: Sequence[str]) -> str:
    """Return the shell code that runs the last of the site's values for a key, which is the one that Slurm takes."""
    return _call_each(patterns[-1:])


def call_as_slurm_did(patterns: Sequence[str], scontrol: str, still_in_conf: bool) -> str:
    """Return the shell code that runs the site's Prologs or Epilogs that Slurm would run if ours did not replace them.

    The choice depends on Slurm's release, which the script looks up, since Slurm may be upgraded later.

    Args:
        patterns: the site's values for the key.
        scontrol: the path of that command.
        still_in_conf: slurm.conf keeps the site's lines, as with --include, so from 24.05 Slurm runs them itself.
    """
    last = call_last(patterns)
    find_release = _FIND_RELEASE.format(scontrol=quote(scontrol))
    if still_in_conf and patterns:
        return f"{find_release}{_SLURM_RUNS_EACH} || {{ {last}; }}"
    if len(patterns) > 1:
        return f"{find_release}if {_SLURM_RUNS_EACH}; then {_call_each(patterns)}; else {last}; fi"
    return last


def _call_each(patterns: Sequence[str]) -> str:
    return " && ".join(f"site {_quote_but_wildcards(pattern)}" for pattern in patterns) or "true"


def _quote_but_wildcards(pattern: str) -> str:
    """Quote a path for the shell, and leave its wildcards active: `/my dir/p-*` becomes `'/my dir/p-'*`."""
    parts = _WILDCARD.split(pattern)  # text and wildcards in turn
    return "".join(part if index % 2 else quote(part) for index, part in enumerate(parts) if part)


def check_script(site_calls: str, settings_file: Path, settings: HookSettings, is_prolog: bool) -> str:
    """Return the health check or the Prolog, which runs `site_calls` and then checks the node.

    The script exits with the site's status, unless it is the Prolog and the job was given a GPU that it cannot use.
    """
    python = f"{quote(sys.executable)} -I -m rverify.plugins.slurm.hooks {quote(str(settings_file))}"
    fail = f"[ $verdict = {JOB_MUST_NOT_RUN} ] && exit 1\n" if is_prolog else ""
    job_arguments = '"$SLURM_JOB_ID" "$SLURM_JOB_GPUS"' if is_prolog else '"" ""'
    return f"""{_HEAD}
{site_calls}
status=$?

# Nothing of the job's environment reaches the check but these values, which slurmd sets.
umask 022
said=$(cd / && /usr/bin/env -i PATH=/usr/bin:/bin timeout -k 2 {settings.timeout:d} \\
    {python} "$SLURMD_NODENAME" {job_arguments} "$status" 2>&1)
verdict=$?
[ $verdict = 124 ] && said="rverify timed out after {settings.timeout:d} s, and drains nothing"
[ -z "$said" ] || printf '%s %s\\n' "$(/bin/date +%FT%T)" "$said" >> {quote(settings.log)}
{fail}exit $status
"""


def task_prolog_script(site_calls: str, settings: HookSettings) -> str:
    """Return the TaskProlog, which runs `task_prolog.py` on the node's table and then `site_calls`."""
    program = quote(str(Path(os.path.abspath(__file__)).parent.with_name("task_prolog.py")))
    return f"""{_HEAD}
# Ours prints first, so that what the site's script exports has the last word. Our failure must not kill the task.
table={quote(settings.state_dir)}/"$SLURMD_NODENAME".json
[ -r "$table" ] && {quote(sys.executable)} -I -S {program} "$table"
{site_calls}
"""


def epilog_script(site_calls: str) -> str:
    """Return the Epilog, which runs `site_calls` and then removes what `rverify run` kept for the job."""
    return f"""{_HEAD}
{site_calls}
status=$?

# What `rverify run` kept for this job. The user owns the folder above it, so it is removed as that user, not as root.
state="/tmp/rverify-$SLURM_JOB_UID/slurm-$SLURM_JOB_ID"
[ -d "$state" ] && PATH=/usr/bin:/bin timeout -k 2 10 \\
    setpriv --reuid "$SLURM_JOB_UID" --regid "$SLURM_JOB_GID" --clear-groups rm -rf --one-file-system "$state"
exit $status
"""
