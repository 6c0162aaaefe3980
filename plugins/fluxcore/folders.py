"""Where the files that Flux loads are, and the search paths that lead it to them."""

import os
from pathlib import Path

LOAD = Path(os.path.abspath(__file__)).parent / "load"
FOLDER_MARK = "/plugins/fluxcore/load/"  # tells a folder of any rverify from the others on a search path
SEARCH_PATHS = {
    "FLUX_MODPROBE_PATH_APPEND": ("tasks", "scheduler"),
    "FLUX_MODULE_PATH_PREPEND": ("modules",),
    "FLUX_CLI_PLUGINPATH": ("cli",),
    "FLUX_SHELL_RC_PATH": ("shell",),
}
