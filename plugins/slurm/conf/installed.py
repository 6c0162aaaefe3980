"""Find which release of Slurm is installed on this machine. It asks no daemon."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rverify.base.errors import InputError
from rverify.plugins.slurm.conf.releases import Release

_PROGRAMS = ("slurmctld", "slurmd", "scontrol", "sinfo")
_MINIMAL_CONF = "ClusterName=rverify\nSlurmctldHost=localhost\n"
_TIMEOUT_SECONDS = 10


def installed_release(env: Mapping[str, str]) -> Release | None:
    """Return the release of the first Slurm on PATH, or None if no program there prints one."""
    for folder in os.get_exec_path(env):
        for name in _PROGRAMS:
            program = shutil.which(name, path=folder)
            release = _release_of(program, env) if program else None
            if release:
                return release
    return None


def printed_version(
    program: str, env: Mapping[str, str], settings: str = "", files: Mapping[str, str] | None = None
) -> str | None:
    """Return what `program -V` prints, or None if it fails.

    It gets a slurm.conf of its own, with `settings` in it and `files` beside it. The clients read slurm.conf before
    they print their version: a bad one stops them, and without one they ask DNS.
    """
    with tempfile.TemporaryDirectory(prefix="rverify-") as folder:
        for name, text in {"slurm.conf": _MINIMAL_CONF + settings, **(files or {})}.items():
            Path(folder, name).write_text(text)
        try:
            result = subprocess.run(
                [program, "-V"],
                env={**env, "SLURM_CONF": os.path.join(folder, "slurm.conf")},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
    return None if result.returncode else result.stdout


def _release_of(program: str, env: Mapping[str, str]) -> Release | None:
    try:
        return Release.parse(printed_version(program, env) or "")
    except InputError:
        return None
