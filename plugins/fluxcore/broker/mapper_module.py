"""Extend Flux's sdexec-mapper module, so that it records whether the configured mapper class opens shared GPUs.

load/modules/sdexec-mapper.py runs the result. mapper_state.py describes the record and its readers.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import flux.sdexec.map

from rverify.plugins.fluxcore.broker_info import read_broker_info
from rverify.plugins.fluxcore.config import uses_device_cgroups
from rverify.plugins.fluxcore.mapper_state import MapperState, remove_mapper_state, write_mapper_state


def recording_module_class(base_class: Any) -> Any:
    """Return a subclass of Flux's `SdexecMapModule`. Call `device_mapper.replace_flux_mapper` first."""

    class RecordingModule(base_class):  # type: ignore[misc]
        def run(self) -> None:
            """Serve requests until the module is unloaded."""
            self._rverify_recorder = _StateRecorder(self.handle, self.log)
            self._rverify_recorder.start()
            try:
                super().run()
            finally:
                self._rverify_recorder.remove()

        def config_reload(self, message: Any) -> None:
            """Take a new configuration, which may name another class, or turn device cgroups on or off."""
            self._rverify_recorder.set_config(message.payload)
            super().config_reload(message)

        def lookup(self, message: Any) -> None:
            """Map a job's R. The job's shell reads the state next, and the site's class may only now be importable."""
            self._rverify_recorder.record()
            super().lookup(message)

    return RecordingModule


class _StateRecorder:
    """The writer of one broker's state file. It only logs its errors, since they must not stop Flux's module."""

    def __init__(self, handle: Any, log: Any) -> None:
        self._handle = handle
        self._log = log
        self._uri: str = handle.attr_get("local-uri")
        self._flux_config: Mapping[str, Any] | None = None  # None until it has arrived
        self._written: MapperState | None = None

    def start(self) -> None:
        """Write the first state, and request Flux's configuration.

        To wait for it here would hang the broker: during a reload, Flux's config module waits for this one.
        """
        self.record()
        self._handle.rpc("config.get").then(self._on_config)

    def set_config(self, flux_config: Mapping[str, Any]) -> None:
        """Record the state under this configuration."""
        self._flux_config = flux_config
        self.record()

    def record(self) -> None:
        """Write the state, if it has changed."""
        try:
            state = self._current_state()
            if state == self._written:
                return
            write_mapper_state(self._uri, state)
            self._written = state
        except Exception as error:
            self.remove()
            self._log.error(f"rverify: jobs cannot share GPUs: the mapper's state was not recorded: {error!r}")
            return
        if state.constrained and state.problem:
            self._log.warning(f"rverify: jobs cannot share GPUs: {state.problem}")

    def remove(self) -> None:
        """Remove the file, so that its readers take the mapper to be Flux's own."""
        remove_mapper_state(self._uri)
        self._written = None

    def _on_config(self, future: Any) -> None:
        try:
            self.set_config(future.get())
        except OSError as error:
            self._log.error(f"rverify: the mapper cannot read Flux's configuration: {error}")

    def _current_state(self) -> MapperState:
        if self._flux_config is None:
            return MapperState(read_broker_info(self._uri, self._handle.get_rank()).constrained)
        return MapperState(uses_device_cgroups(self._flux_config), _problem_of_site_class(self._flux_config))


def _problem_of_site_class(flux_config: Mapping[str, Any]) -> str | None:
    """Return why the class that `sdexec.mapper` names does not open shared GPUs, or None if nothing is wrong."""
    table = flux_config.get("sdexec", {})
    name = table.get("mapper")
    if not name:
        return None
    try:
        site_class = _import_class(name, table.get("mapper-searchpath", ""))
    except Exception:  # Flux then starts no job at all, and logs the cause
        return None
    if isinstance(site_class, type) and issubclass(site_class, flux.sdexec.map.HwlocMapper):
        return None
    return f"the mapper class {name} does not derive from flux.sdexec.map.HwlocMapper"


def _import_class(dotted_name: str, search_path: str) -> object:
    """Import a site's class from where Flux's module will: a later directory of `search_path` goes first."""
    directories = [directory for directory in search_path.split(":") if directory and directory not in sys.path]
    sys.path[:0] = reversed(directories)
    module_name, _, class_name = dotted_name.rpartition(".")
    return getattr(importlib.import_module(module_name), class_name)
