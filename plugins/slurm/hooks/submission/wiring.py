"""Check that Slurm loads the submission plugin that is installed, and that the plugin is up to date."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rverify.base.errors import InputError
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf.marks import added_entries
from rverify.plugins.slurm.conf.slurm_conf import HOOKS_FILE, SlurmConf
from rverify.plugins.slurm.hooks.submission import conf_entries, scripts, table
from rverify.plugins.slurm.hooks.submission.conf_entries import LUA, has_entry
from rverify.plugins.slurm.hooks.submission.lua_support import has_lua_plugin
from rverify.plugins.slurm.hooks.submission.scripts import CLI_FILTER, JOB_SUBMIT, ScriptKind
from rverify.plugins.slurm.hooks.submission.state import PluginState, script_path, state_path
from rverify.plugins.slurm.hooks.wiring import is_included
from rverify.rspec.idset import IdSet
from rverify.topology.faults import WARNING, Fault

_REINSTALL = "Run `rverify slurm install --job-submit` again."
_EFFECTS = {JOB_SUBMIT: "slurmctld does not start here", CLI_FILTER: "sbatch, salloc and srun fail on this machine"}


def plugin_faults(conf: SlurmConf, policy: Policy | None) -> Iterator[Fault]:
    """Yield a fault for each part of the plugin that cannot be loaded, is not loaded, or is out of date."""
    if not state_path(conf).exists():
        # A login node may have been given slurm.conf and nothing else.
        if any(added_entries(line, CLI_FILTER.setting) for line in conf.lines):
            yield from _script_faults(conf, CLI_FILTER, expects_plugin=False)
        return
    try:
        state = PluginState.load(state_path(conf))
        yield from _script_faults(conf, JOB_SUBMIT, expects_plugin=True)
        if state.has_cli_filter:
            yield from _script_faults(conf, CLI_FILTER, expects_plugin=True)
        if state.converts_vram and table.VRAM not in conf.gres_types:
            yield _not_loaded(conf, "GresTypes lacks vram, so sbatch refuses --gres=vram.")
        yield from _stale_faults(conf, state, policy)
    except InputError as error:
        yield Fault("submit-plugin-stale", WARNING, IdSet(), f"the submission plugin cannot be checked: {error}.")


def _script_faults(conf: SlurmConf, kind: ScriptKind, expects_plugin: bool) -> Iterator[Fault]:
    path = script_path(conf, kind)
    entries = conf_entries.entries_in_force(conf, kind.setting)
    if not has_entry(entries, LUA):
        yield _not_loaded(conf, f"{kind.setting} lacks lua, so Slurm does not load {path.name}.")
        return

    line = conf.lines_of(kind.setting.lower())[-1]
    if not path.exists():
        yield line.fault("hook-missing", f"{path} is gone, so {_EFFECTS[kind]}. Copy it here, or install again.")
    elif expects_plugin and os.access(path, os.R_OK) and not scripts.has_plugin(path):
        yield line.fault("hooks-unhooked", f"{path} was replaced, and lacks rverify's part. {_REINSTALL}", WARNING)
    if has_lua_plugin(kind, conf, os.environ) is False:
        text = f"this machine's Slurm cannot load {kind.name}_lua.so, so {_EFFECTS[kind]}. Install a Slurm with Lua."
        yield line.fault("hook-missing", text)

    site_line = conf_entries.site_line(conf, kind.setting)
    hidden = [entry for entry in conf_entries.site_entries(site_line, kind.setting) if entry not in entries]
    if site_line and hidden:
        text = f"rverify's {kind.setting} at {line.place} replaces this one, and lacks {','.join(hidden)}."
        yield site_line.fault("hooks-unhooked", f"{text} {_REINSTALL}", WARNING)


def _not_loaded(conf: SlurmConf, text: str) -> Fault:
    awaits_include = os.path.exists(os.path.join(os.path.dirname(conf.path), HOOKS_FILE)) and not is_included(conf)
    advice = f"End slurm.conf with: Include {HOOKS_FILE}" if awaits_include else _REINSTALL
    return Fault("hooks-unhooked", WARNING, IdSet(), f"the submission plugin is installed, but {text} {advice}")


def _stale_faults(conf: SlurmConf, state: PluginState, policy: Policy | None) -> Iterator[Fault]:
    if table.site_digest(table.read_site(conf.path)) != state.site_digest:
        effect = "It may let jobs wait for ever, or give vram the wrong number of shards"
        text = f"the nodes or their GRES have changed since the submission plugin was made. {effect}. {_REINSTALL}"
        yield Fault("submit-plugin-stale", WARNING, IdSet(), text)
    elif policy and not table.sizes_agree(set(state.session_memory), policy):
        in_plugin = table.describe_sizes(set(state.session_memory))
        in_policy = table.describe_sizes(table.session_sizes(policy))
        text = f"the submission plugin has the session_memory {in_plugin}, and the policy {in_policy}."
        yield Fault("submit-plugin-stale", WARNING, IdSet(), f"{text} Run gres-conf, and install again.")
