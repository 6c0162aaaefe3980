"""Assemble the Lua shell plugin for this node, and make every job shell of the broker run it.

The plugin is one file: the Lua modules in load/shell/parts, and this node's devices and binding rules as a Lua table.
So a job needs nothing in its environment to get it, and no Python starts for a task.

The files lie beside the broker's socket, and are named after it:

    SOCKET.rverify-plugin.lua     the plugin. The health monitor rewrites it when a GPU or NIC changes
    SOCKET.rverify-register.lua   a copy of parts/register.lua
    SOCKET.rverify-initrc.lua     the instance's new shell initrc: it runs the plugin, and then the site's initrc
    SOCKET.rverify-gpus-out.lua   the GPUs that are out of service under another scheduler (drains/shell_lists.py)
    SOCKET.rverify-mapper         whether the device mapper opens shared GPUs (mapper_state.py)
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from rverify.base.atomic import write_atomic
from rverify.base.lua import to_lua
from rverify.binding import fabrics, runtimes
from rverify.binding.devices import ACCESSIBLE_VARIABLE
from rverify.binding.mps_masks import can_be_renumbered
from rverify.binding.nics import NicChooser, candidate_nics
from rverify.plugins.fluxcore import gpu_properties
from rverify.plugins.fluxcore.broker_info import TASK_GPUS_VARIABLE, WITHHELD_GPUS_VARIABLE, BrokerInfo
from rverify.plugins.fluxcore.config import PYTHON_VARIABLE
from rverify.plugins.fluxcore.load_paths import LOAD_DIR, LOAD_DIR_MARKER, SEARCH_PATHS
from rverify.plugins.fluxcore.mapper_state import NOT_OUR_MODULE, mapper_state_path
from rverify.topology.drivers import kernel, mps_daemon
from rverify.topology.model import Gpu, Topology

_INITRC_ATTRIBUTE = "conf.shell_initrc"
# The files of load/shell/parts that become Lua modules: NAME.lua is `require "rverify.NAME"`.
_LUA_MODULES = (
    "util",
    "holding",
    "device_cgroup",
    "missing_gpus",
    "withheld_gpus",
    "task_cores",
    "distribute",
    "mask_order",
    "assignment",
    "limits",
    "mps",
    "environment",
    "other_plugins",
    "flux_mask",
    "binding",
    "children",
    "plugin",
)


def write_plugin(uri: str, topology: Topology, info: BrokerInfo) -> None:
    """Write the plugin of the broker at `uri`. Jobs that start from now on are bound by this topology."""
    register_path = _script_path(uri, "register")
    write_atomic(register_path, _lua_source("parts/register.lua"), 0o644)

    loaders = {name: lua_function(f"parts/{name}.lua") for name in _LUA_MODULES}
    loaders["node"] = f"function() return {to_lua(node_table(topology, info))} end"
    loaders["register_file"] = f"function() return {to_lua(register_path)} end"
    loaders["gpus_out_file"] = f"function() return {to_lua(gpus_out_path(uri))} end"
    loaders["mapper_state_file"] = f"function() return {to_lua(mapper_state_path(uri))} end"
    lines = [f'package.preload["rverify.{name}"] = {loader}' for name, loader in loaders.items()]
    lines.append('require "rverify.plugin"\n')
    write_atomic(_script_path(uri, "plugin"), "\n".join(lines), 0o644)


def add_to_initrc(handle: Any) -> None:
    """Run the plugin ahead of the site's initrc, so that it sees the job's options as the user gave them."""
    our_initrc = _script_path(handle.attr_get("local-uri"), "initrc")
    site_initrc = handle.attr_get(_INITRC_ATTRIBUTE)
    if site_initrc == our_initrc:
        return
    load_plugin = f"({lua_function('rverify.lua')})()"
    run_site_initrc = f"({lua_function('parts/site_initrc.lua')})()({to_lua(site_initrc)})"
    write_atomic(our_initrc, f"{load_plugin};\n{run_site_initrc}\n", 0o644)
    handle.attr_set(_INITRC_ATTRIBUTE, our_initrc)


def add_to_lua_path(context: Any) -> None:
    """Load the plugin under `-o initrc=FILE` too. Job shells inherit this variable; see load/lua/flux/shell.lua."""
    lua_path = context.getenv("LUA_PATH", ";")  # Lua reads ";;" as its default path
    context.setenv("LUA_PATH", f"{LOAD_DIR}/lua/?.lua;{lua_path}")


def gpus_out_path(uri: str) -> str:
    """Return the path of the list of a broker's GPUs that are out of service. It exists only while there are any."""
    return _script_path(uri, "gpus-out")


def remove_gpus_out(uri: str) -> None:
    """Remove the list that an earlier broker may have left in this rundir."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(gpus_out_path(uri))


def _script_path(uri: str, name: str) -> str:
    """Return the path of one of the broker's Lua files.

    The name omits the rank. To learn its rank, a shell would have to read its rankinfo before the taskmap is applied,
    and it would then keep that stale copy.
    """
    return f"{uri.removeprefix('local://')}.rverify-{name}.lua"


def node_table(topology: Topology, info: BrokerInfo) -> dict[str, object]:
    """Return the data that the Lua code gets from `require "rverify.node"`. A dict of True values is a Lua set."""
    nics_up = [nic for nic in topology.nics if nic.up]
    cores = topology.cores if topology.gpus else ()  # the plugin needs cores only to find the GPUs near a task
    return {
        "rules": runtimes.node_rules(topology).to_dict(),  # see binding/rules.py
        "gpus": _gpu_tables(topology, info),
        "nics": {nic.name: {"kind": fabrics.kind_of(nic), "entry": fabrics.nic_entry(nic)} for nic in nics_up},
        "down_nics": {nic.name: True for nic in candidate_nics(topology) if not nic.up},
        # A core's `branch` lists its ancestors in hwloc's tree, from the top down.
        "cores": [{"id": core.id, "pus": list(core.pus), "branch": core.branch} for core in cores],
        "simulated": info.simulated,
        "constrained": info.constrained,
        "mapper": {"property_prefix": gpu_properties.PREFIX, "not_our_module": NOT_OUR_MODULE},
        "accessible": info.accessible,
        "accessible_variable": ACCESSIBLE_VARIABLE,
        "task_gpus_variable": TASK_GPUS_VARIABLE,
        "withheld_gpus_variable": WITHHELD_GPUS_VARIABLE,
        "mps": _mps_table() if can_be_renumbered(topology) else None,
        "loading": _loading_table(os.environ),
    }


def _gpu_tables(topology: Topology, info: BrokerInfo) -> list[dict[str, object]]:
    nic_chooser = NicChooser(topology)
    required_uuids = runtimes.required_uuids(topology)
    instance_shares = {share.id: share._asdict() for share in info.shares}
    tables: list[dict[str, object]] = []
    for gpu in topology.gpus:
        has_own_uuid = gpu.is_mig or gpu.partition is None  # AMD's partitions share their card's UUID
        tables.append(
            {
                "id": gpu.id,
                "id_in_r": info.id_in_r(gpu.id),
                "vendor": gpu.vendor,
                "index": gpu.index,  # among the vendor's GPUs, as its runtime counts them
                "uuid": runtimes.uuid_entry(gpu) if has_own_uuid else None,  # as a mask spells it
                "required_uuid": required_uuids.get(gpu.id),  # set where an index would be ambiguous
                "instance_share": instance_shares.get(info.id_in_r(gpu.id)),  # set if this instance only shares it
                "is_mig": gpu.is_mig,
                "same_device_files": _ids_with_same_files(gpu, info.node or topology),
                "finding": gpu.finding,  # set if it is lost or unhealthy
                # Ever larger sets of cores around the GPU, nearest first, short of the whole node.
                "core_sets": [dict.fromkeys(cores, True) for cores in topology.cores_by_distance(gpu.id)[:-1]],
                "closest_nics": nic_chooser.choose([gpu.id], "closest"),
                "ranked_nics": nic_chooser.choose([gpu.id], len(topology.nics) or 1),  # all of them, nearest first
            }
        )
    return tables


def _ids_with_same_files(gpu: Gpu, node: Topology) -> list[int]:
    """Return the GPUs that a device cgroup opens when it opens this one: itself, or all tiles of its Intel card."""
    if gpu.vendor != "intel" or gpu.partition is None:
        return [gpu.id]
    return sorted({gpu.id, *(tile.id for tile in node.gpus if tile.pci == gpu.pci)})


def _mps_table() -> dict[str, str]:
    """Say how to find a daemon of NVIDIA's MPS, for parts/mps.lua."""
    return {
        "vendor": "nvidia",
        "pipe_variable": mps_daemon.PIPE_VARIABLE,
        "default_directory": kernel.real_path(mps_daemon.DEFAULT_PIPE_DIRECTORY),
        "no_directory": mps_daemon.NO_PIPE_DIRECTORY,
        "pid_file": mps_daemon.PID_FILE,
        "socket_file": mps_daemon.SOCKET_FILE,
        "process_name": mps_daemon.PROCESS_NAME,
    }


def _loading_table(env: Mapping[str, str]) -> dict[str, object]:
    """Describe how this instance found the plugins, for parts/children.lua. Installed plugins are on no search path."""
    search_paths = {}
    for name in SEARCH_PATHS:
        our_entries = [entry for entry in env.get(name, "").split(":") if LOAD_DIR_MARKER in entry]
        if our_entries:
            search_paths[name] = ":".join(our_entries)
    return {
        "marker": LOAD_DIR_MARKER,
        "search_paths": search_paths,
        "variables": {PYTHON_VARIABLE: env.get(PYTHON_VARIABLE)},
    }


def lua_function(path: str) -> str:
    """Return a Lua function expression whose body is the file at `path` under load/shell."""
    return f"function()\n{_lua_source(path)}end"


def _lua_source(path: str) -> str:
    return (LOAD_DIR / "shell" / path).read_text(encoding="utf-8")
