"""Find out whether this machine's Slurm can run Lua. It asks no daemon.

That must be known before slurm.conf names `lua`: slurmctld does not start without the plugin, and neither does sbatch.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from rverify.plugins.slurm.conf.installed import printed_version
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
    if printed_version(sbatch, env, f"{CLI_FILTER.setting}=lua\n", {CLI_FILTER.file_name: idle_script(CLI_FILTER)}):
        return True
    works_without_lua = printed_version(sbatch, env)
    return False if works_without_lua else None
