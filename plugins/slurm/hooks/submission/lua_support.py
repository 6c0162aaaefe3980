"""Find out whether this machine's Slurm can run Lua. It asks no daemon.

That must be known before slurm.conf names `lua`: slurmctld does not start without the plugin, and neither does sbatch.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rverify.plugins.slurm.conf.installed import MINIMAL_CONF, TIMEOUT_SECONDS
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.submission.scripts import CLI_FILTER, ScriptKind, idle_script


def has_lua_plugin(kind: ScriptKind, conf: SlurmConf, env: Mapping[str, str]) -> bool | None:
    """Tell whether Slurm can load the Lua plugin of this kind. Return None if this machine has no Slurm to ask."""
    plugin_dirs = [folder for folder in conf.settings.get("plugindir", "").split(":") if os.path.isdir(folder)]
    if plugin_dirs:
        return any(Path(folder, f"{kind.name}_lua.so").exists() for folder in plugin_dirs)
    # Slurm builds all of its Lua plugins or none, and sbatch loads one even to print its version.
    sbatch = shutil.which("sbatch", path=env.get("PATH"))
    if sbatch is None or "plugindir" in conf.settings:
        return None
    if _starts(sbatch, f"{CLI_FILTER.setting}=lua\n", env):
        return True
    return False if _starts(sbatch, "", env) else None


def _starts(sbatch: str, settings: str, env: Mapping[str, str]) -> bool:
    """Tell whether `sbatch --version` succeeds under a slurm.conf that has only these settings."""
    with tempfile.TemporaryDirectory(prefix="rverify-") as folder:
        conf = Path(folder, "slurm.conf")
        conf.write_text(MINIMAL_CONF + settings)
        conf.with_name(CLI_FILTER.file_name).write_text(idle_script(CLI_FILTER))
        try:
            done = subprocess.run(
                [sbatch, "--version"],
                env={**env, "SLURM_CONF": str(conf)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
    return done.returncode == 0
