"""How Flux is told where the plugins are: by environment, or by stubs in its own directories."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from rverify.base.errors import InputError, UnavailableError
from rverify.plugins.fluxcore.config import PYTHON_VARIABLE
from rverify.plugins.fluxcore.folders import FOLDER_MARK, LOAD, SEARCH_PATHS

OLDEST = (0, 88)
_STUB = """# Written by `rverify flux install`. Run that again if rverify moves.
import os
import runpy

os.environ.setdefault({variable!r}, {python!r})
try:
    globals().update({{name: value for name, value in runpy.run_path({path!r}).items() if not name.startswith("__")}})
except Exception as error:  # a broken or removed rverify must not stop Flux
{on_fault}
"""
_WITHOUT_PLUGINS = """    import sys

    print(f"rverify: Flux runs without the plugins; run `rverify flux install` again: {error}", file=sys.stderr)

    def setup(context):
        if context.modprobe.has_task("sched-rverify"):
            context.modprobe.disable("sched-rverify")
            if os.environ.get("FLUX_SCHED_MODULE") != "none":
                context.load_modules(["sched", "feasibility"])  # again, for what the next scheduler requires"""


def flux_command() -> str:
    path = shutil.which("flux")
    if path is None:
        raise UnavailableError("there is no `flux` on PATH; rverify needs flux-core {}.{} or later".format(*OLDEST))
    return path


def require_supported_flux() -> None:
    require_supported_version(_flux("version"))


def require_supported_version(flux_version_output: str) -> None:
    found = re.search(r"libflux-core:\s+(([0-9]+)\.([0-9]+)\S*)", flux_version_output)
    if found is None or (int(found[2]), int(found[3])) < OLDEST:
        this = f"flux-core {found[1]}" if found else "not flux-core (PyPI's package of that name is another project)"
        raise UnavailableError(
            f"the `flux` on PATH is {this}; the plugins need flux-core {OLDEST[0]}.{OLDEST[1]} or later"
        )


def plugin_environment(env: Mapping[str, str], *, scheduler: bool = True) -> dict[str, str]:
    """The variables that make `flux start` load the plugins. Other plugins on those paths stay."""
    if ":" in str(LOAD):
        raise InputError("Flux's search paths cannot hold a colon; install rverify elsewhere", str(LOAD))
    variables = {PYTHON_VARIABLE: sys.executable}
    for name, folders in SEARCH_PATHS.items():
        ours = [str(LOAD / folder) for folder in folders if scheduler or folder != "scheduler"]
        variables[name] = ":".join([*_others(env.get(name, "")), *ours])
    return variables


def without_plugins(env: Mapping[str, str]) -> dict[str, str]:
    cleaned = {name: ":".join(_others(value)) if name in SEARCH_PATHS else value for name, value in env.items()}
    return {name: value for name, value in cleaned.items() if value or name not in SEARCH_PATHS}


def system_files(*, scheduler: bool = True) -> dict[Path, str | None]:
    """What `flux install` writes, by path. None stands for a file that must not be there."""
    config, modules = (
        Path(_flux("config", "builtin", key).strip().split(":")[0]) for key in ("confdir", "module_path")
    )

    def stub(path: str, on_fault: str) -> str:
        return _STUB.format(variable=PYTHON_VARIABLE, python=sys.executable, path=str(LOAD / path), on_fault=on_fault)

    return {
        config / "modprobe/rc1.d/rverify_tasks.py": stub("tasks/rc1.d/rverify_tasks.py", _WITHOUT_PLUGINS),
        config / "cli/plugins/rverify_gpu.py": stub("cli/rverify_gpu.py", "    pass  # the broker has logged it"),
        config / "shell/lua.d/rverify.lua": (LOAD / "shell/rverify.lua").read_text(),
        modules / "sched-rverify.py": stub("modules/sched-rverify.py", "    raise  # the start-up tasks load another"),
        config / "modprobe/modprobe.d/rverify.toml": (LOAD / "scheduler/modprobe.d/rverify.toml").read_text()
        if scheduler
        else None,
    }


def _others(search_path: str) -> list[str]:
    return [entry for entry in search_path.split(":") if entry and FOLDER_MARK not in entry]


def _flux(*arguments: str) -> str:
    try:
        return subprocess.run([flux_command(), *arguments], capture_output=True, text=True, timeout=30).stdout
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"`flux {' '.join(arguments)}` did not answer in 30 s") from None
