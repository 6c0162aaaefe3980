"""Find the installed hooks, and check that slurm.conf still runs them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.lines import Line
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import HOOKS_FILE, SlurmConf
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.rspec.idset import IdSet
from rverify.topology.faults import WARNING, Fault

FOLDER = "rverify"  # beside slurm.conf
SETTINGS_FILE = "hooks.json"
# The file name of each script, by its key in slurm.conf.
SCRIPTS = {"HealthCheckProgram": "health-check", "Prolog": "prolog", "TaskProlog": "task-prolog", "Epilog": "epilog"}
# A failure of these drains the node. From 24.05, Slurm runs the script of every such line, not only of the last.
_PROLOG_AND_EPILOG = ("Prolog", "Epilog")
_REINSTALL = "Run `rverify slurm install` again"


def is_included(conf: SlurmConf) -> bool:
    """Tell whether slurm.conf includes the file that `slurm install --include` writes."""
    return HOOKS_FILE in map(os.path.basename, conf.included)


def settings_path(conf: SlurmConf) -> Path:
    """Return where `slurm install` puts the hooks' settings for this slurm.conf. The file need not exist."""
    return Path(conf.path).absolute().parent / FOLDER / SETTINGS_FILE


def task_prolog_settings_path(conf: SlurmConf) -> Path:
    """Return the settings file beside our TaskProlog. A configless node has its slurm.conf in another folder."""
    for line in _our_lines(conf, "TaskProlog"):
        return Path(line.values["taskprolog"]).with_name(SETTINGS_FILE)
    return settings_path(conf)


def stored_topology(conf: SlurmConf) -> str | None:
    """Return the path that the hooks were given as `--topology`, if any."""
    path = settings_path(conf)
    return HookSettings.load(str(path)).topology if os.access(path, os.R_OK) else None


def readable_topology(conf: SlurmConf) -> str | None:
    """Return the hooks' `--topology` path if this machine can read it. A login node need not have the dumps."""
    path = stored_topology(conf)
    return path if path and os.access(path, os.R_OK) else None


def wiring_faults(conf: SlurmConf, release: Release | None) -> Iterator[Fault]:
    """Yield a fault for each hook that is named but cannot run, or is installed but would not be run."""
    folder = settings_path(conf).parent
    yield from _missing_scripts(conf, folder)
    if not settings_path(conf).exists():
        return

    installed = [key for key, name in SCRIPTS.items() if (folder / name).exists()]
    named = [key for key in installed if _our_lines(conf, key)]
    unnamed = [key for key in installed if key not in named]
    if unnamed:
        awaits_include = folder.with_name(HOOKS_FILE).exists() and not is_included(conf)
        advice = f"End it with: Include {HOOKS_FILE}" if awaits_include else f"{_REINSTALL}."
        text = f"the hooks are in {folder}, but slurm.conf does not name them for {', '.join(unnamed)}. {advice}"
        yield Fault("hooks-unhooked", WARNING, IdSet(), text)
    for key in named:
        only_last_runs = key not in _PROLOG_AND_EPILOG or releases.or_assumed(release) < releases.SEVERAL_PROLOGS
        if only_last_runs:
            yield from _overridden(conf, key, folder / SCRIPTS[key])
    if "HealthCheckProgram" in named:
        yield from _health_check_disabled(conf)


def _missing_scripts(conf: SlurmConf, folder: Path) -> Iterator[Fault]:
    for key, name in SCRIPTS.items():
        for line in conf.lines_of(key.lower()):
            script = Path(line.values[key.lower()])
            if script == folder / name and not os.access(script, os.X_OK):
                effect = "every job drains its node" if key in _PROLOG_AND_EPILOG else "it fails"
                yield line.fault("hook-missing", f"{script} is gone or not executable, so {effect}. {_REINSTALL}.")
            elif script == folder / name and key == "TaskProlog" and not _is_open_to_all(script):
                text = f"only some users can run {script}, and the tasks of all others fail"
                yield line.fault("hook-missing", f"{text}. Run: chmod 755 {folder} {script}", WARNING)


def _is_open_to_all(script: Path) -> bool:
    """Tell whether any user can run a script and enter its folder. A copy made under a strict umask fails this."""
    read_and_run = stat.S_IROTH | stat.S_IXOTH
    return script.stat().st_mode & read_and_run == read_and_run and bool(script.parent.stat().st_mode & stat.S_IXOTH)


def _our_lines(conf: SlurmConf, key: str) -> list[Line]:
    return [line for line in conf.lines_of(key.lower()) if _is_ours(line, key)]


def _is_ours(line: Line, key: str) -> bool:
    """Recognize our script by the end of its path, since a copy of the files may be checked in another folder."""
    return line.values[key.lower()].endswith(f"/{FOLDER}/{SCRIPTS[key]}")


def _overridden(conf: SlurmConf, key: str, script: Path) -> Iterator[Fault]:
    """Yield a fault if the site's last line for `key` replaces our script, or ours replaces it without calling it."""
    lines = conf.lines_of(key.lower())
    site_lines = [line for line in lines if not _is_ours(line, key)]
    if not site_lines:
        return
    line = site_lines[-1]
    site_script = line.values[key.lower()]
    if line is lines[-1]:
        advice = f"Put the Include of {HOOKS_FILE} last, and install again" if is_included(conf) else _REINSTALL
        yield line.fault("hooks-unhooked", f"this {key} comes after rverify's, and replaces it. {advice}.", WARNING)
    elif script.is_file() and not _calls(script, site_script):
        text = f"rverify's {key} replaces this one, and was installed without it, so {site_script} does not run."
        yield line.fault("hooks-unhooked", f"{text} {_REINSTALL}.", WARNING)


def _calls(script: Path, site_script: str) -> bool:
    """Tell whether our script runs the site's, through its shell function `site` (see scripts.py)."""
    unquoted = script.read_text(errors="replace").replace("'", "")
    return f"site {site_script}" in unquoted


def _health_check_disabled(conf: SlurmConf) -> Iterator[Fault]:
    """Yield a fault if Slurm never runs the health check, or never on a drained node."""
    if not conf.settings.get("healthcheckinterval", "").strip("0"):
        text = f"HealthCheckInterval is 0, so no health check runs. {_REINSTALL}."
        yield Fault("hooks-unhooked", WARNING, IdSet(), text)
    states = set(conf.settings.get("healthchecknodestate", "any").lower().split(",")) - {"cycle"}
    if states and not states & {"any", "idle"}:
        text = "the health check does not run on a drained node, so none resumes. Add IDLE."
        yield conf.lines_of("healthchecknodestate")[-1].fault("hooks-unhooked", text, WARNING)
