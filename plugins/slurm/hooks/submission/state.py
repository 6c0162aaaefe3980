"""Store and load `rverify/submission.json`, from which lint knows that the plugin is installed, and its sources."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import read_bytes
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.submission.scripts import CLI_FILTER, ScriptKind
from rverify.plugins.slurm.hooks.wiring import settings_path

_VERSION = 1
_CLI_FILTER_PATH = re.compile(r"cli_filter_lua_path=([^,]+)", re.IGNORECASE)  # from 25.11


class PluginState(NamedTuple):
    """The content of `submission.json`. The names of the fields are its keys."""

    site_digest: str  # of the site's files, from `table.site_digest`
    session_memory: list[int]  # each that is in use
    converts_vram: bool
    has_cli_filter: bool

    def to_json(self) -> str:
        """Return the text of the file."""
        return json.dumps({"version": _VERSION, **self._asdict()}, indent=2) + "\n"

    @classmethod
    def load(cls, path: Path) -> PluginState:
        """Read the file. Raise InputError if it is newer or damaged."""
        data = read_bytes(path)
        cause = "it is damaged"
        try:
            stored = json.loads(data)
            if stored.pop("version") > _VERSION:
                cause = "written by a newer rverify"
            else:
                state = cls(**stored)
                has_right_types = list(map(type, state)) == [str, list, bool, bool]
                if has_right_types and all(type(size) is int and 0 < size < 2**63 for size in state.session_memory):
                    return state
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise InputError(f"{cause}; run `rverify slurm install --job-submit` again", str(path))


def state_path(conf: SlurmConf) -> Path:
    """Return where the state of this slurm.conf's plugin is kept. The file exists while the plugin is installed."""
    return settings_path(conf).with_name("submission.json")


def script_path(conf: SlurmConf, kind: ScriptKind) -> Path:
    """Return where Slurm looks for a script."""
    folder = Path(conf.path).absolute().parent
    moved = _CLI_FILTER_PATH.search(conf.settings.get("clifilterparameters", ""))
    return folder / (moved[1] if moved and kind is CLI_FILTER else kind.file_name)
