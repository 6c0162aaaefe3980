"""Work out the files that install or uninstall the submission plugin. Nothing here writes them.

A slurm.conf that names `lua` without its script stops slurmctld, or every sbatch. So a script is written before
slurm.conf names it, and removed only after slurm.conf has ceased to.
"""

from __future__ import annotations

import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError, UnavailableError
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.installed import installed_release
from rverify.plugins.slurm.conf.marks import is_marked
from rverify.plugins.slurm.conf.slurm_conf import HOOKS_FILE, SlurmConf
from rverify.plugins.slurm.hooks.submission import conf_entries, scripts
from rverify.plugins.slurm.hooks.submission.conf_entries import LUA, has_entry
from rverify.plugins.slurm.hooks.submission.lua_support import has_lua_plugin
from rverify.plugins.slurm.hooks.submission.scripts import CLI_FILTER, JOB_SUBMIT, ScriptKind, SiteScript, read_text
from rverify.plugins.slurm.hooks.submission.state import PluginState, script_path, state_path
from rverify.plugins.slurm.hooks.submission.table import VRAM, ClusterTable, read_site, site_digest
from rverify.verify.check import Topologies

_KINDS = (JOB_SUBMIT, CLI_FILTER)


class PluginOptions(NamedTuple):
    """What the plugin is made from. Without a policy, it has only what `gres-conf` has recorded of one."""

    policy: Policy | None = None
    topologies: Topologies = None
    has_cli_filter: bool = True


def has_traces(conf: SlurmConf) -> bool:
    """Tell whether anything of an installation of the plugin is there."""
    has_entries = any(is_marked(line) for line in conf.lines)
    has_scripts = any(scripts.has_plugin(script_path(conf, kind)) for kind in _KINDS)
    return has_entries or has_scripts or state_path(conf).exists()


class PluginFiles:
    """The hooks' files together with the plugin's, and what to tell the admin. Call `install` or `uninstall` once.

    `files` and `unedited` start as what `hook_files` and `unedited_texts` return. If those write rverify-hooks.conf,
    the plugin's settings go there too, and not into the site's files.
    """

    def __init__(self, conf_path: str, files: Mapping[Path, str | None], unedited: Mapping[Path, str | None]) -> None:
        self.files = dict(files)
        self.unedited = dict(unedited)
        self.warnings: list[str] = []
        self.advice = "Copy these files to every node, and then restart slurmctld and every slurmd"
        self._site = read_site(conf_path)
        self._hooks_file = Path(self._site.path).with_name(HOOKS_FILE)
        self._uses_include = files.get(self._hooks_file) is not None
        self._undo_entries()

    def install(self, options: PluginOptions, env: Mapping[str, str]) -> None:
        """Add the plugin. Raise an error if Slurm, whose programs are sought in `env`, could not load it."""
        table = ClusterTable(self._site, options.policy, options.topologies)
        self.warnings += table.warnings
        if not self._can_load(JOB_SUBMIT, env):
            cause = "this Slurm has no job_submit_lua.so that it can load, so slurmctld would not start with the plugin"
            raise UnavailableError(f"{cause}. Build Slurm with Lua's development files, or leave out --job-submit")
        has_cli_filter = table.converts_vram and options.has_cli_filter and self._clients_can_load(env)

        site_plugins = self._site_entries(JOB_SUBMIT.setting)
        data = table.to_dict(is_last_plugin=not has_entry(site_plugins[:-1], LUA))
        self._install_script(JOB_SUBMIT, data)
        if has_cli_filter:
            self._install_script(CLI_FILTER, data)
            if not has_entry(conf_entries.entries_in_force(self._site, CLI_FILTER.setting), LUA):
                first = "First copy cli_filter.lua to every login and compute node: sbatch and srun will need it"
                self.advice = f"{first}\n{self.advice}"
        else:
            self._uninstall_script(CLI_FILTER)
        if table.converts_vram:
            self._add_entry("GresTypes", VRAM)
        state = PluginState(site_digest(self._site), sorted(table.sizes), table.converts_vram, has_cli_filter)
        self._write_first(state_path(self._site), state.to_json(), is_unedited=True)

    def uninstall(self) -> None:
        """Take the plugin out, and leave the site's scripts running as they do now."""
        for kind in _KINDS:
            self._uninstall_script(kind)
        self._remove_last(state_path(self._site), is_unedited=True)
        self.advice += "\nOn each node, replace slurm.conf and what it includes before you remove a Lua script"

    def _undo_entries(self) -> None:
        """Take the entries of the last installation out of the site's files."""
        for path in {Path(line.path) for line in self._site.lines if is_marked(line)} - {self._hooks_file}:
            self._edit(path, conf_entries.without_added_entries(self._text_of(path)))
        if self._hooks_file.exists():
            text = read_text(self._hooks_file)
            if conf_entries.without_added_lines(text) == self.unedited.get(self._hooks_file):
                self.unedited[self._hooks_file] = text

    def _site_entries(self, key: str) -> list[str]:
        return conf_entries.site_entries(conf_entries.site_line(self._site, key), key)

    def _add_entry(self, key: str, entry: str) -> None:
        """Put an entry into a list of slurm.conf, unless the site has it there."""
        line = conf_entries.site_line(self._site, key)
        entries = conf_entries.site_entries(line, key)
        if has_entry(entries, entry):
            return
        if line and entries and (line.path == self._site.nodes_path or not self._uses_include):
            path = Path(line.path)
            self._edit(path, conf_entries.with_entry(self._text_of(path), line, key, entry))
        else:
            path = self._hooks_file if self._uses_include else Path(self._site.path)
            self.files[path] = conf_entries.with_new_line(self._text_of(path), key, entries, entry)

    def _can_load(self, kind: ScriptKind, env: Mapping[str, str]) -> bool:
        """Tell whether `lua` may be named for this kind of plugin. Warn if that cannot be found out here."""
        if has_entry(self._site_entries(kind.setting), LUA):
            return True
        is_there = has_lua_plugin(kind, self._site, env)
        if is_there is None:
            self.warnings.append(f"there is no Slurm here to check. Make sure that yours has {kind.name}_lua.so")
        return is_there is not False

    def _clients_can_load(self, env: Mapping[str, str]) -> bool:
        """Tell whether it is safe to make sbatch and srun load cli_filter.lua. Warn if it is not."""
        left_out = "cli_filter.lua is left out, so srun may be unable to ask for vram"
        is_new = not has_entry(self._site_entries(CLI_FILTER.setting), LUA)
        if is_new and self._site.has("slurmctldparameters", "enable_configless"):
            since = releases.CONFIGLESS_CLI_FILTER
            if (installed_release(env) or releases.OLDEST) < since:
                cause = f"before Slurm {since}, a configless login node without slurmd would lack it, and fail"
                self.warnings.append(f"{left_out}: {cause}. If all have it, set CliFilterPlugins=lua and install again")
                return False
        if not self._can_load(CLI_FILTER, env):
            self.warnings.append(f"{left_out}: this Slurm has no cli_filter_lua.so")
            return False
        return True

    def _site_script(self, kind: ScriptKind) -> SiteScript:
        path = script_path(self._site, kind)
        return scripts.split_script(read_text(path), path) if path.exists() else SiteScript()

    def _is_in_use(self, kind: ScriptKind, script: SiteScript) -> bool:
        """Tell whether Slurm runs the site's script now. One that the site has switched off must stay off."""
        if has_entry(self._site_entries(kind.setting), LUA):
            return True
        is_loaded = has_entry(conf_entries.entries_in_force(self._site, kind.setting), LUA)
        return is_loaded and not script.is_commented_out

    def _install_script(self, kind: ScriptKind, table: Mapping[str, object]) -> None:
        path = script_path(self._site, kind)
        script = self._site_script(kind)
        is_in_use = self._is_in_use(kind, script)
        if path.exists() and not is_in_use and not path.stat().st_mode & stat.S_IROTH:
            raise InputError("Slurm will have to read this file. Make it readable by all, or move it", str(path))
        runs_site_script = is_in_use or not script.body.strip()
        if not runs_site_script:
            found = f"{kind.setting} did not have lua, so the site's {path.name} is kept in that file as a comment"
            self.warnings.append(f"{found}. To run it, add lua to a {kind.setting} line of your own, and install again")
        text = scripts.script_text(kind, script, runs_site_script, table)
        self._write_first(path, text, is_unedited=not script.has_edited_plugin)
        self._add_entry(kind.setting, LUA)

    def _uninstall_script(self, kind: ScriptKind) -> None:
        path = script_path(self._site, kind)
        site_names_lua = has_entry(self._site_entries(kind.setting), LUA)
        if site_names_lua and not scripts.has_plugin(path):
            return
        script = self._site_script(kind)
        is_unedited = not script.has_edited_plugin
        if script.text.strip():
            if script.has_plugin:
                self._write_first(path, script.text, is_unedited)
            # The site may have written its script since, and rely on the entry that rverify added.
            if self._is_in_use(kind, script) and not site_names_lua:
                self.warnings.append(f"the site's {path.name} is in use, so lua stays in {kind.setting}")
                self._add_entry(kind.setting, LUA)
        elif site_names_lua:
            self._write_first(path, scripts.idle_script(kind), is_unedited)
        elif script.has_plugin:
            self._remove_last(path, is_unedited)

    def _text_of(self, path: Path) -> str:
        """Return a file's text with the changes that are planned so far."""
        planned = self.files.get(path)
        return read_text(path) if planned is None else planned

    def _edit(self, path: Path, text: str) -> None:
        self.files[path] = text
        self._spare_backup(path)  # `--uninstall` undoes the edit

    def _write_first(self, path: Path, text: str, is_unedited: bool) -> None:
        self.files = {path: text, **self.files}
        if is_unedited:
            self._spare_backup(path)

    def _remove_last(self, path: Path, is_unedited: bool) -> None:
        self.files[path] = None
        if is_unedited:
            self._spare_backup(path)

    def _spare_backup(self, path: Path) -> None:
        if path.exists():
            self.unedited[path] = read_text(path)
