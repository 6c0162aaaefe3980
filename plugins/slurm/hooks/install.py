"""Work out the files that install or uninstall the hooks. Nothing here writes them.

The hooks take the place of a site's own Prolog and the like in slurm.conf, and run those scripts in turn, so that their
output and exit status still count. Every installation first undoes the one before, whichever release made it.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rverify.base.errors import InputError, UnavailableError
from rverify.base.files import read_bytes
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf.slurm_conf import HOOKS_FILE, SlurmConf
from rverify.plugins.slurm.hooks import conf_edits, scripts
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.hooks.submission.conf_entries import without_added_entries
from rverify.plugins.slurm.hooks.wiring import FOLDER, SCRIPTS, SETTINGS_FILE, is_included, settings_path

_INCLUDE_HEAD = "# Written by `rverify slurm install --include`. Include it at the end of slurm.conf.\n"
_UNINSTALLED_INCLUDE = "# The hooks of rverify are uninstalled. Drop the Include of this file.\n"


def hook_files(
    conf_path: str, settings: HookSettings | None, programs: str | None = None, *, include: bool = False
) -> dict[Path, str | None]:
    """Return the text of each file to write, in the order to write them. A file that maps to None is to be removed.

    Args:
        conf_path: slurm.conf.
        settings: what to install, or None to uninstall.
        programs: where to look for scontrol, in place of PATH.
        include: name the hooks in a file of their own, and leave slurm.conf alone. Implied once that file is included.
    """
    conf_path = os.path.abspath(conf_path)
    conf = SlurmConf(conf_path, may_lack=[HOOKS_FILE])
    folder = Path(conf_path).parent / FOLDER
    if re.search(r"[\s#\"*?\[]", str(folder)):
        raise InputError("Slurm cannot run scripts from a path with spaces, # or wildcards in it", str(folder))
    texts = {path: without_added_entries(text) for path, text in _site_texts(conf).items()}
    originals = conf_edits.undo_edits(texts)
    if settings is None:
        return {**originals, **_removals(conf, folder)}

    for path in _foreign_scripts(folder):
        if path.stat().st_size:
            raise InputError("rverify did not write this file, and needs its name. Move it elsewhere", str(path))
    include = include or is_included(conf)
    if include and originals != texts:
        raise InputError("the hooks are named in this file already; first run with --uninstall", conf_path)
    site = conf_edits.comment_out_site_hooks(originals)
    for key, name in SCRIPTS.items():
        if str(folder / name) in site.values[key]:
            raise InputError(f"{key}={folder / name} would run itself. Delete that line, and install again", conf_path)

    scontrol = shutil.which("scontrol", path=programs) or "/usr/bin/scontrol"
    stored = settings._replace(conf=conf_path, path=f"{os.path.dirname(scontrol)}:/usr/bin:/bin")
    # The scripts come first, so that slurm.conf never names one that is not there.
    files: dict[Path, str | None] = {folder / SETTINGS_FILE: stored.to_json()}
    for key, text in _script_texts(folder, settings, site.values, scontrol, include).items():
        files[folder / SCRIPTS[key]] = text
    lines = conf_edits.hook_lines(folder, site)
    if include:
        files[folder.with_name(HOOKS_FILE)] = _INCLUDE_HEAD + lines
    else:
        files.update(site.texts)
        files[Path(conf_path)] = conf_edits.with_block(site.texts[Path(conf_path)], lines)
    return files


def policy_copy(policy: Policy) -> dict[str, Any]:
    """Return the keys of a policy that the hooks use, which are those about NICs, as the data of a policy file."""
    rules = [rule for rule in policy.data.get("nodes", ()) if "nics" in rule]
    node_rules = [{key: rule[key] for key in ("hosts", "nics") if key in rule} for rule in rules]
    copy: dict[str, Any] = {"nodes": node_rules}
    if "max_hca_per_gpu" in policy.data:
        copy["max_hca_per_gpu"] = policy.max_hca_per_gpu
    return copy


def require_hooks_can_import() -> None:
    """Raise an error unless `python -I` finds rverify. Otherwise every hook would fail, and only its log would tell."""
    if subprocess.run([sys.executable, "-I", "-c", "import rverify.plugins.slurm"], capture_output=True).returncode:
        cause = "the hooks run as root, without PYTHONPATH or a user's packages, and would not find rverify"
        raise UnavailableError(f"{cause}. Install it in a virtual environment, and run this from there")


def unedited_texts(conf_path: str) -> dict[Path, str | None]:
    """Return, by path, the text that a file may have and still be replaced without a backup.

    The site's files need none, since `--uninstall` undoes every change to them. Nor does a readable `hooks.json`, or a
    script of ours that is just as this release would write it.
    """
    conf = SlurmConf(os.path.abspath(conf_path), may_lack=[HOOKS_FILE])
    texts = _site_texts(conf)
    settings_file = settings_path(conf)
    try:
        settings = HookSettings.load(str(settings_file))
        include = not any(map(conf_edits.has_block, texts.values()))
        own = hook_files(conf_path, settings, settings.path, include=include)
        return {**own, settings_file: _read_exactly(settings_file), **texts}
    except InputError:
        return dict(texts)


def _script_texts(
    folder: Path, settings: HookSettings, site: Mapping[str, list[str]], scontrol: str, include: bool
) -> dict[str, str]:
    """Return the text of each script by its key in slurm.conf. `site` has the site's own values for those keys."""
    settings_file = folder / SETTINGS_FILE
    site_check = scripts.call_last(site["HealthCheckProgram"])
    site_prologs = scripts.call_as_slurm_did(site["Prolog"], scontrol, still_in_conf=include)
    site_epilogs = scripts.call_as_slurm_did(site["Epilog"], scontrol, still_in_conf=include)
    return {
        "HealthCheckProgram": scripts.check_script(site_check, settings_file, settings, is_prolog=False),
        "Prolog": scripts.check_script(site_prologs, settings_file, settings, is_prolog=True),
        "TaskProlog": scripts.task_prolog_script(scripts.call_last(site["TaskProlog"]), settings),
        "Epilog": scripts.epilog_script(site_epilogs),
    }


def _removals(conf: SlurmConf, folder: Path) -> dict[Path, str | None]:
    """Return the new text of each of rverify's own files after `--uninstall`. None removes the file."""
    files: dict[Path, str | None] = {}
    include_file = folder.with_name(HOOKS_FILE)
    if include_file.exists():
        # Slurm does not start if a file that it includes is gone.
        files[include_file] = _UNINSTALLED_INCLUDE if is_included(conf) else None
    foreign = _foreign_scripts(folder)
    for name in (SETTINGS_FILE, *SCRIPTS.values()):
        if folder / name not in foreign:
            files[folder / name] = None
    return files


def _foreign_scripts(folder: Path) -> list[Path]:
    """Return the files that have the name of one of our scripts, but that rverify did not write."""
    paths = (folder / name for name in SCRIPTS.values())
    return [path for path in paths if path.is_file() and scripts.MARK.encode() not in read_bytes(path)]


def _site_texts(conf: SlurmConf) -> dict[Path, str]:
    """Read slurm.conf and the site's files that it includes."""
    paths = map(Path, (conf.path, *conf.included))
    return {path: _read_exactly(path) for path in paths if path.name != HOOKS_FILE}


def _read_exactly(path: Path) -> str:
    """Read a file so that writing the text back gives the same bytes, whatever its encoding and line ends."""
    data = path.read_bytes()
    if b"\0" in data:
        raise InputError("Slurm cannot read UTF-16; save it as UTF-8", str(path))
    return data.decode(errors="surrogateescape")
