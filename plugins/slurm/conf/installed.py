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
MINIMAL_CONF = "ClusterName=rverify\nSlurmctldHost=localhost\n"
TIMEOUT_SECONDS = 10


def installed_release(env: Mapping[str, str]) -> Release | None:
    """Return the release of the first Slurm on PATH, or None if no program there prints one."""
    for folder in os.get_exec_path(env):
        for name in _PROGRAMS:
            program = shutil.which(name, path=folder)
            release = _release_of(program, env) if program else None
            if release:
                return release
    return None


def _release_of(program: str, env: Mapping[str, str]) -> Release | None:
    """Run `program -V`, and return the release that it prints, or None."""
    # The clients read slurm.conf before they print their version. A bad one stops them, and without one they ask DNS.
    with tempfile.TemporaryDirectory(prefix="rverify-") as folder:
        conf = Path(folder, "slurm.conf")
        conf.write_text(MINIMAL_CONF)
        try:
            result = subprocess.run(
                [program, "-V"],
                env={**env, "SLURM_CONF": str(conf)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
            return Release.parse(result.stdout)
        except (OSError, subprocess.TimeoutExpired, InputError):
            return None
