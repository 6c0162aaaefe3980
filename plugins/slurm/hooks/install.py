"""The files that put the hooks in place. A site's own scripts keep running, first, and keep their say."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from rverify.base.errors import InputError, UnavailableError
from rverify.plugins.slurm.config.conf import SlurmConf
from rverify.plugins.slurm.config.lines import parse_pairs
from rverify.plugins.slurm.hooks.settings import JOB_MUST_NOT_RUN, HookSettings
from rverify.plugins.slurm.hooks.wiring import FOLDER, INCLUDE_FILE, SCRIPTS, SETTINGS_FILE, is_included

_KEYS = {key.lower(): key for key in (*SCRIPTS, "HealthCheckInterval")}
_BEGIN, _END = "# rverify: begin. Undo with: rverify slurm install --uninstall", "# rverify: end"
_WAS = "#rverify-runs: "
_INTERVAL = 300
_INCLUDE_HEAD = "# Written by `rverify slurm install --include`. Include it at the end of slurm.conf.\n"
_UNLESS_SLURM_RUNS_THEM = """\
# slurm.conf still names the site's script. From 24.05 Slurm runs each that is named, and before that only the last.
release=$({scontrol} --version | /usr/bin/tr -cd 0-9 | /usr/bin/cut -c1-4)
[ "${{release:-0}}" -ge 2405 ] || """
_HEAD = """#!/bin/sh
# Written by `rverify slurm install`.

# Slurm runs the scripts that match a pattern in reverse alphabetical order, and stops at the first that fails.
site() (
    [ $# -gt 0 ] || exit 0
    first=$1
    shift
    site "$@" && "$first"
)
"""


def hook_files(
    conf_path: str, settings: HookSettings | None, programs: str | None = None, *, include: bool = False
) -> dict[Path, str | None]:
    """Every file to write, or to remove if it maps to None. Without `settings`, what uninstalls the hooks.

    programs: where to look for scontrol, in place of PATH.
    include: name the hooks in a file of their own, and leave slurm.conf alone. It is implied once that is included.
    """
    conf_path = os.path.abspath(conf_path)
    conf, folder = SlurmConf(conf_path, may_lack=[INCLUDE_FILE]), Path(conf_path).parent / FOLDER
    if re.search(r"[\s#\"*?\[]", str(folder)):
        raise InputError("Slurm cannot run scripts from a path with spaces, # or wildcards in it", str(folder))
    own_file = folder.with_name(INCLUDE_FILE)
    texts = {Path(path): _read(path) for path in (conf_path, *conf.included) if Path(path).name != INCLUDE_FILE}
    originals = {path: _restored(text) for path, text in texts.items()}
    ours = [folder / name for name in (SETTINGS_FILE, *SCRIPTS.values())]
    if settings is None:
        # Slurm does not start if a file that it includes is gone.
        emptied = "# The hooks of rverify are uninstalled. Drop the Include of this file.\n" * is_included(conf)
        return {**originals, **({own_file: emptied or None} if own_file.exists() else {}), **dict.fromkeys(ours)}
    include = include or is_included(conf)
    if include and originals != texts:
        raise InputError("the hooks are named in this file already; first run with --uninstall", conf_path)

    site: dict[str, list[str]] = {key: [] for key in _KEYS.values()}
    edited = {path: _with_hooks_set_aside(text, str(path), site) for path, text in originals.items()}
    interval = next((value for value in reversed(site["HealthCheckInterval"]) if value != "0"), _INTERVAL)
    block = "".join(f"{key}={folder / name}\n" for key, name in SCRIPTS.items()) + f"HealthCheckInterval={interval}\n"
    edited[Path(conf_path)] += f"\n{_BEGIN}\n{block}{_END}\n"
    scontrol = shutil.which("scontrol", path=programs) or "/usr/bin/scontrol"
    stored = settings._replace(conf=conf_path, path=f"{os.path.dirname(scontrol)}:/usr/bin:/bin")

    def all_of(key: str) -> str:
        calls = _site_calls(site[key])
        return (
            f"{_UNLESS_SLURM_RUNS_THEM.format(scontrol=quote(scontrol))}{{ {calls}; }}"
            if include and site[key]
            else calls
        )

    scripts = (
        _root_script(_site_calls(site["HealthCheckProgram"][-1:]), ours[0], settings, is_prolog=False),
        _root_script(all_of("Prolog"), ours[0], settings, is_prolog=True),
        _task_script(site["TaskProlog"][-1:], settings),
        _epilog_script(all_of("Epilog")),
    )
    # The scripts come first, so that slurm.conf never names one that is not there.
    named = {own_file: f"{_INCLUDE_HEAD}{block}"} if include else edited
    return {ours[0]: stored.to_json(), **dict(zip(ours[1:], scripts)), **named}


def require_hooks_can_import() -> None:
    """Otherwise every hook would fail, and only its log would say so."""
    if subprocess.run([sys.executable, "-I", "-c", "import rverify.plugins.slurm"], capture_output=True).returncode:
        cause = "the hooks run as root, without PYTHONPATH or a user's packages, and would not find rverify"
        raise UnavailableError(f"{cause}. Install it in a virtual environment, and run this from there")


def _read(path: str) -> str:
    data = Path(path).read_bytes()
    if b"\0" in data:
        raise InputError("Slurm cannot read UTF-16; save it as UTF-8", path)
    return data.decode(errors="surrogateescape")


def _restored(text: str) -> str:
    text = re.sub(rf"\n{re.escape(_BEGIN)}\n.*?{re.escape(_END)}\n", "", text, flags=re.DOTALL)
    return re.sub(rf"^{_WAS}", "", text, flags=re.MULTILINE)


def _with_hooks_set_aside(text: str, path: str, site: dict[str, list[str]]) -> str:
    def set_aside(found: re.Match[str]) -> str:
        number = text.count("\n", 0, found.start()) + 1
        values = parse_pairs(re.sub(r"\\\r?\n", "", found[0]).partition("#")[0].strip(), path, number)
        if len(values) > 1:
            raise InputError(f"put {found[1]} on a line of its own, so that it can be wrapped", path, number)
        ((key, value),) = values.items()
        site[_KEYS[key]] += filter(None, [value])
        return re.sub("^", _WAS, found[0], flags=re.MULTILINE)

    pattern = rf"^(?:[^#\n]*?[ \t])??({'|'.join(_KEYS)})[ \t]*=(?:[^\n]*\\\r?\n)*[^\n]*"
    return re.sub(pattern, set_aside, text, flags=re.MULTILINE | re.IGNORECASE)


def _site_calls(patterns: Sequence[str]) -> str:
    def word(pattern: str) -> str:
        parts = re.split(r"([*?]|\[[A-Za-z0-9!^-]+\])", pattern)
        return "".join(part if at % 2 else quote(part) for at, part in enumerate(parts) if part)

    return " && ".join(f"site {word(pattern)}" for pattern in patterns) or "true"


def _root_script(site_calls: str, settings_file: Path, settings: HookSettings, is_prolog: bool) -> str:
    python = f"{quote(sys.executable)} -I -m rverify.plugins.slurm.hooks {quote(str(settings_file))}"
    fail = f"[ $verdict = {JOB_MUST_NOT_RUN} ] && exit 1\n" if is_prolog else ""
    job_arguments = ' "$SLURM_JOB_ID" "$SLURM_JOB_GPUS"' if is_prolog else ' "" "" "$status"'
    return f"""{_HEAD}
{site_calls}
status=$?

# Nothing of the job's environment reaches the check but these values, which slurmd sets.
umask 022
said=$(cd / && /usr/bin/env -i PATH=/usr/bin:/bin timeout -k 2 {settings.timeout:d} \\
    {python} "$SLURMD_NODENAME"{job_arguments} 2>&1)
verdict=$?
[ $verdict = 124 ] && said="rverify timed out after {settings.timeout:d} s, and drains nothing"
[ -z "$said" ] || printf '%s %s\\n' "$(/bin/date +%FT%T)" "$said" >> {quote(settings.log)}
{fail}exit $status
"""


def _task_script(site: Sequence[str], settings: HookSettings) -> str:
    program = quote(str(Path(os.path.abspath(__file__)).parent.with_name("task_prolog.py")))
    return f"""{_HEAD}
# Ours prints first, so that what the site's script exports has the last word. Our failure must not kill the task.
table={quote(settings.state_dir)}/"$SLURMD_NODENAME".json
[ -r "$table" ] && {quote(sys.executable)} -I -S {program} "$table"
{_site_calls(site)}
"""


def _epilog_script(site_calls: str) -> str:
    return f"""{_HEAD}
{site_calls}
status=$?

# What `rverify run` kept for this job. The user owns the folder above it, so it is removed as that user, not as root.
state="/tmp/rverify-$SLURM_JOB_UID/slurm-$SLURM_JOB_ID"
[ -d "$state" ] && PATH=/usr/bin:/bin timeout -k 2 10 \\
    setpriv --reuid "$SLURM_JOB_UID" --regid "$SLURM_JOB_GID" --clear-groups rm -rf --one-file-system "$state"
exit $status
"""
