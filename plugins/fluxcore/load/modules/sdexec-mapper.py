"""A wrapper that runs Flux's own sdexec-mapper module, with GPU ids read as rverify numbers them, and shared GPUs.

Flux loads this file in place of its own, because it has the same name and comes first on the module path.
broker/device_mapper.py corrects the mapper, and broker/mapper_module.py records whether that correction is in force.
"""

import os
import runpy
import syslog
from pathlib import Path
from typing import Any

import flux.importer
from flux.brokermod import resolve_entry_point


def _import_flux_module() -> Any:
    """Import the first sdexec-mapper.py on the module path that belongs to no installation of rverify."""
    candidates = (Path(directory, "sdexec-mapper.py") for directory in os.environ["FLUX_MODULE_PATH"].split(":"))
    path = next(path for path in candidates if path.exists() and not _is_ours(path))
    return flux.importer.import_path(str(path))


def _is_ours(path: Path) -> bool:
    return (path.parent.parent / "bootstrap.py").exists()


def _corrected_module_class(handle: Any) -> Any:
    """Correct Flux's mapper class, and return the class of the module to run."""
    runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "bootstrap.py"))
    from rverify.plugins.fluxcore.broker import device_mapper, mapper_module

    device_mapper.replace_flux_mapper(handle)  # first, since Flux's module binds the name when it is imported
    return mapper_module.recording_module_class(_import_flux_module().SdexecMapModule)


def mod_main(handle: Any, *arguments: str) -> None:
    """Run Flux's module with rverify's corrections or, if those fail, as it is."""
    try:
        module_class = _corrected_module_class(handle)
    except Exception as error:
        consequence = "device cgroups are left to Flux's own mapper, so jobs cannot share GPUs"
        handle.log(syslog.LOG_ERR, f"rverify: {consequence}: {error!r}")
        flux_mod_main = resolve_entry_point(_import_flux_module())
        flux_mod_main(handle, *arguments)
    else:
        module_class(handle, *arguments).run()
