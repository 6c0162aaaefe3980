"""Flux's own sdexec-mapper module, with GPU ids read as rverify numbers them. It comes first on the module path."""

import os
import runpy
import syslog
from pathlib import Path
from typing import Any

import flux.importer
from flux.brokermod import resolve_entry_point


def _flux_module() -> Any:
    files = (Path(folder, "sdexec-mapper.py") for folder in os.environ["FLUX_MODULE_PATH"].split(":"))
    return flux.importer.import_path(str(next(file for file in files if file.exists() and not _is_ours(file))))


def _is_ours(file: Path) -> bool:
    return (file.parent.parent / "bootstrap.py").exists()


def mod_main(handle: Any, *arguments: str) -> None:
    try:
        runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "bootstrap.py"))
        from rverify.plugins.fluxcore.broker import device_mapper

        device_mapper.replace_flux_mapper(handle)
    except Exception as error:
        handle.log(syslog.LOG_ERR, f"rverify: device cgroups are left to Flux's own mapper: {error!r}")
    resolve_entry_point(_flux_module())(handle, *arguments)
