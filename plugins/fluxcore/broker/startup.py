"""A broker's three start-up tasks, which give it a topology with exactly its GPUs and then verify its rank.

load/tasks/rc1.d/rverify_tasks.py registers them with `flux modprobe`, around the loading of Flux's resource module:

    prepare    first of all                 find the broker's resources; in a child, write the restricted XML
    restrict   before the resource module   make Flux read that XML; at the top level, write it and define R
    verify     before any scheduler         correct R, install the shell plugin, start the health monitor, verify

A child's resource module asks the parent for its topology, unless `resource.rediscover` is set. With it set, Flux reads
FLUX_HWLOC_XMLFILE, but numbers the GPUs from 0. So the restricted XML goes in through that variable, and the right R
then replaces the discovered one. Flux's own watch on the parent's time limit stays in place.

A step that fails is logged. The remaining steps go on with what Flux would have had, and the rank is not drained.
"""

from __future__ import annotations

import json
import os
import re
import sys
import syslog
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import flux.kvs
from flux.constants import FLUX_RPC_STREAMING
from flux.job import JobID

from rverify.base.atomic import write_atomic
from rverify.base.errors import RverifyError
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.broker import origins, shell_plugin, takeover
from rverify.plugins.fluxcore.broker.settings import has_overrides, resolve_settings, with_overrides, without_overrides
from rverify.plugins.fluxcore.broker.verification import verify_rank
from rverify.plugins.fluxcore.broker.withheld import store_withheld
from rverify.plugins.fluxcore.broker_info import BrokerInfo, read_broker_info, rundir_path, write_broker_info
from rverify.plugins.fluxcore.config import Config, has_policy, read_config, uses_device_cgroups
from rverify.plugins.fluxcore.mapper_state import remove_mapper_state
from rverify.plugins.fluxcore.rpc import current_r
from rverify.plugins.fluxcore.topology_store import publish_topology
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import ResourceSet
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology
from rverify.topology.restrict import restrict_xml
from rverify.verify.node import uncertain_ids

_LEFT_TO_FLUX = "the topology is left as Flux restricts it"


class Startup:
    """The state that one broker's tasks share. `context` is the object that `flux modprobe` passes to a task."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._rank: int = context.rank
        self._uri: str = context.attr_get("local-uri")
        self._is_child = bool(context.attr_get("parent-uri") and context.attr_get("jobid"))
        self._has_fake_resources = context.conf_get("fake-resources") is not None  # as with `flux start --nodes`
        self._original_xml_file = os.environ.get(origins.XML_VARIABLE)
        self._origin: origins.Origin | None = None  # stays None where R and the topology are left to Flux
        self._parent_policy: dict[str, Any] = {}
        self._wrote_topology = False
        self._r_was_undefined = False  # a top-level instance had no R when its resource module loaded
        self._had_error = False

        config = Config()
        with self._log_errors("the [rverify] table is ignored"):
            config = read_config(context.handle.conf_get())
        self._parent: Any = None  # a handle on the parent's broker
        self._parent_info = BrokerInfo()
        if self._is_child:
            with self._log_errors("the parent's settings are ignored"):
                self._parent = origins.open_parent(context)
                self._parent_info = read_broker_info(context.attr_get("parent-uri"), self._parent.get_rank())
        self._health_period = config.health_period
        self._has_policy = has_policy(context.handle.conf_get())
        from_parent = self._parent_info.defaults if self._is_child else None
        self._settings = resolve_settings(_effective_flux_config(context), config, from_parent)

    def prepare(self) -> None:
        """Find the broker's resources, and write a child's restricted XML. None of Flux's modules is loaded yet."""
        settings = self._settings
        remove_mapper_state(self._uri)  # a broker that was killed may have left it in this rundir
        if self._is_child and self._rank == 0:
            self._parent_policy = _ask_for_policy(self._parent)
        if self._is_child and _is_restricted_xml(self._original_xml_file):
            # The job's environment names the parent's restricted XML. A rediscovery must start from the whole node.
            self._original_xml_file = self._parent_info.xml_file
            self._context.setenv(origins.XML_VARIABLE, self._original_xml_file)
        with self._log_errors(_LEFT_TO_FLUX):
            if settings.is_r_configured or settings.rediscover or (self._is_child and self._has_fake_resources):
                self._add_driver_facts()
            elif self._is_child:
                self._origin = origins.from_parent(self._context, self._parent, self._parent_info, settings.restrict)
                self._write_topology(self._origin)
            else:
                self._origin = origins.from_node(self._context)

    def restrict(self) -> None:
        """Set up Flux's resource module, which loads next, to take our topology. The KVS is available from here on."""
        context = self._context
        handle = context.handle
        with self._log_errors(_LEFT_TO_FLUX):
            if self._origin and not self._is_child:
                self._define_top_level(self._origin)
            if self._wrote_topology:
                context.setenv(origins.XML_VARIABLE, self._path("xml"))

        # Override [resource], but only on a broker that has a topology of ours to give to Flux.
        config = without_overrides(handle.rpc("config.get").get())
        if self._wrote_topology:
            config = with_overrides(config, Hostlist.parse(context.attr_get("hostlist")))
        if self._rank > 0:
            # Flux 0.88 loads a follower's modules with the config that it had before it fetched the leader's.
            handle.rpc("broker.config-reload", config).get()
        elif self._wrote_topology:
            handle.rpc("config.load", config).get()

        if not self._is_child:
            self._r_was_undefined = not self._settings.is_r_configured and kvs.get(handle, "resource.R") is None
        elif self._rank == 0:
            # Store what the child's scheduler inherits: the parent's policy, and the job's shares.
            shares = self._origin.for_scheduler if self._origin else {}
            kvs.put(handle, {kvs.INHERITED: {"version": 1, **self._parent_policy, **shares}})
            if self._origin and self._origin.withheld:
                store_withheld(handle, self._origin.withheld)

    def verify(self) -> None:
        """Finish the broker's start, now that Flux's resource module has read the topology."""
        context = self._context
        origin = self._origin

        # 1. Undo Flux's renumbering of a child's GPUs.
        if self._wrote_topology and self._is_child and origin and origin.r:
            with self._log_errors("R is left as Flux discovers it"):
                self._replace_discovered_r(origin.r)

        # 2. Read back what Flux has ended up with, which after a failure is not what we wrote.
        topology = Topology(None, ())
        with self._log_errors("tasks keep the masks that Flux gives them"):
            topology = parse_topology(context.rpc("resource.topo-get").get_str(), "this broker's topology")
        r = self._current_r()
        is_r_discovered = self._is_r_discovered(r)

        # 3. Write the files that job shells, children and `rverify check` read.
        info = self._broker_info(topology, is_r_discovered)
        with self._log_errors("jobs run without the shell plugin"):
            shell_plugin.remove_gpus_out(self._uri)
            shell_plugin.write_plugin(self._uri, topology, info)
            shell_plugin.add_to_initrc(context.handle)
            shell_plugin.add_to_lua_path(context)
        write_broker_info(self._uri, self._rank, info)
        if self._has_fake_resources and origin:
            context.setenv(origins.NOT_THIS_SYSTEM_VARIABLE, "1")
        if not topology.cores:  # step 2 failed
            return

        # 4. Start monitoring the GPUs.
        with self._log_errors("the health of this rank's GPUs is not watched"):
            self._start_health_monitor(topology)
            if not self._is_child:
                self._warn_of_uncertain_ids(origin.outer_topology if origin else topology)

        # 5. Verify the rank. An R that Flux has made from this very topology cannot disagree with it.
        settings = self._settings
        if r and not is_r_discovered and settings.verify != "off" and not self._has_fake_resources:
            if self._had_error:  # what is missing may be our own fault
                settings = settings._replace(verify="warn")
            with self._log_errors("this rank was not verified"):
                verify_rank(context, settings, r, topology, origin if self._is_child else None)

        # 6. Tell the scheduler what this node is like.
        publish_topology(context.handle, self._rank, info.with_r_ids(topology))

        # 7. Under another scheduler, have this rank's GPUs that are out of service taken out before it comes online.
        if self._rank > 0 and topology.gpus:
            with self._log_errors("a job may get a GPU that is out of service"):
                takeover.protect_follower(context.handle)

    def _warn_of_uncertain_ids(self, node: Topology) -> None:
        for fault in uncertain_ids(list(node.gpus), node):
            self._context.handle.log(syslog.LOG_WARNING, f"rverify: {fault.line}")

    def _start_health_monitor(self, topology: Topology) -> None:
        if not topology.gpus or self._has_fake_resources or self._health_period == 0:
            if not self._is_child:
                takeover.forget_health(self._context.handle)
            return
        from rverify.plugins.fluxcore.broker.health import ParentBroker, start_monitor

        parent = None
        if self._is_child:
            parent = ParentBroker(self._context.attr_get("parent-uri"), self._parent.get_rank())
        start_monitor(self._context.handle, topology, parent, self._health_period)

    def _add_driver_facts(self) -> None:
        """Give Flux the whole node's XML with the drivers' information added, so that GPU ids match the runtime's."""
        flux_reads_the_node = self._settings.rediscover or not self._is_child
        if not flux_reads_the_node or self._has_fake_resources:
            return
        xml = origins.node_xml_with_drivers()
        if xml:
            write_atomic(self._path("xml"), xml, 0o644)
            self._context.setenv(origins.XML_VARIABLE, self._path("xml"))

    def _write_topology(self, origin: origins.Origin) -> None:
        """Write the XML that Flux is to read, restricted to what the broker holds, unless restriction is off."""
        if not self._settings.restrict:
            return
        xml = origin.xml
        if not self._settings.keep_parents_topology:
            # Leave out what the broker holds but the topology lacks. Verification reports that later.
            cores = origin.held.cores & origin.outer_topology.core_ids
            gpus = origin.held.gpus & origin.outer_topology.gpu_ids
            xml = restrict_xml(xml, cores, gpus, source=origin.source)
        write_atomic(self._path("xml"), xml, 0o644)
        self._wrote_topology = True

    def _define_top_level(self, origin: origins.Origin) -> None:
        """Write a top-level broker's XML. Rank 0 also stores the instance's R, which the other ranks then follow."""
        handle = self._context.handle
        if not self._settings.restrict or self._has_site_defined_r():
            return
        leaders_r = kvs.get(handle, "resource.R") if self._rank > 0 else None
        if not leaders_r and not self._can_policy_enable_gpus():
            origins.leave_out_display_gpus(origin)

        r = ResourceSet.from_dict(leaders_r) if leaders_r else origin.r
        if self._rank == 0 and r and self._has_fake_resources:
            # Keep the simulated ranks and hosts that Flux has made up, and give each our cores and GPU ids.
            fake_r = ResourceSet.from_dict(kvs.get(handle, "resource.R"))
            r = replace(fake_r, groups=(r.groups[0]._replace(ranks=fake_r.ranks),))
        if r and self._rank in r.ranks:
            origin.held = origins.held_within_r(origin, r, self._rank)
        self._write_topology(origin)
        if self._rank == 0 and r:
            kvs.put(handle, {"resource.R": r.to_dict()})

    def _can_policy_enable_gpus(self) -> bool:
        """Return whether sched-rverify will run under a configured policy. Other schedulers give out all of R."""
        is_our_scheduler = self._context.get("rverify-is-scheduler", False)  # set in rverify_tasks.py
        return bool(is_our_scheduler and self._has_policy)

    def _has_site_defined_r(self) -> bool:
        """Return whether a start-up task of the site's has put R in the KVS."""
        handle = self._context.handle
        if self._rank > 0:  # rank 0 has decided, and has overridden the config only if R is ours
            return not has_overrides(handle.rpc("config.get").get())
        has_r = flux.kvs.exists(handle, "resource.R")
        is_from_earlier_run = flux.kvs.exists(handle, "resource.eventlog")
        return has_r and not is_from_earlier_run and not self._has_fake_resources

    def _replace_discovered_r(self, r: ResourceSet) -> None:
        """Make the resource module take `r` in place of the R that it discovers."""
        context = self._context
        # A lone broker's discovery could finish after the reload and undo it, so wait for it. With more brokers it
        # cannot finish yet: it waits for ranks that have not started.
        if context.attr_get("size") == "1":
            journal = context.rpc("resource.journal", flags=FLUX_RPC_STREAMING)
            while not any(event["name"] == "resource-define" for event in journal.get()["events"]):
                journal.reset()
        # The job's time limit may have moved since `prepare`.
        job_r = current_r(origins.open_parent(context), JobID(context.attr_get("jobid")))
        r = replace(r, expiration=job_r["execution"].get("expiration", 0))
        write_atomic(self._path("R"), json.dumps(r.to_dict()))
        context.rpc("resource.reload", {"path": self._path("R"), "xml": False, "force": False}).get()

    def _current_r(self) -> ResourceSet | None:
        """Return the instance's R, or None while Flux is still discovering it."""
        handle = self._context.handle
        try:
            # A follower's resource module cannot answer when R is configured, and the leader has stored it by now.
            data = kvs.get(handle, "resource.R") if self._rank > 0 else handle.rpc("resource.get").get()["R"]
        except FileNotFoundError:
            return None
        return ResourceSet.from_dict(data) if data else None

    def _is_r_discovered(self, r: ResourceSet | None) -> bool:
        """Return whether Flux makes R from this broker's topology, and so counts its GPUs from 0."""
        if r is None or self._settings.rediscover or self._r_was_undefined:
            return not self._settings.is_r_configured
        if not (self._is_child and self._origin):
            return False
        # If R has other GPUs than the job, then our R has not replaced the discovered one.
        in_r = self._origin.info.with_topology_ids(r.holding(self._rank))
        return in_r.gpus != self._origin.held.gpus

    def _broker_info(self, topology: Topology, is_r_discovered: bool) -> BrokerInfo:
        """Return the broker's `BrokerInfo`: the origin's, plus what is known only once Flux has read the topology."""
        info = self._origin.info if self._origin else BrokerInfo()
        if is_r_discovered:
            ids_agree = topology.gpu_ids == IdSet(range(len(topology.gpus)))
            info = info._replace(gpu_ids=() if ids_agree else tuple(topology.gpu_ids))
        is_other_machine = origins.NOT_THIS_SYSTEM_VARIABLE in os.environ
        return info._replace(
            defaults=self._settings.for_children,
            simulated=self._has_fake_resources or is_other_machine or self._parent_info.simulated,
            xml_file=self._original_xml_file,
            constrained=uses_device_cgroups(self._context.handle.conf_get()),
        )

    @contextmanager
    def _log_errors(self, consequence: str) -> Iterator[None]:
        """Log any exception of the block, with its consequence for the user, and go on after the block."""
        try:
            yield
        except Exception as error:
            self._had_error = True
            cause = error if isinstance(error, RverifyError) else repr(error)
            print(f"rverify: {consequence}: {cause}", file=sys.stderr)

    def _path(self, suffix: str) -> str:
        return rundir_path(self._uri, self._rank, suffix)


def _effective_flux_config(context: Any) -> dict[str, Any]:
    """Return the site's configuration. Set `resource.noverify` if a module option or recovery mode amounts to it."""
    config = without_overrides(context.handle.conf_get())
    module_options = context.getopts("resource", default=context.modprobe.get_task("resource").args)
    if "noverify" in module_options or context.attr_get("broker.recovery-mode"):
        config["resource"] = {**config.get("resource", {}), "noverify": True}
    return config


def _is_restricted_xml(path: str | None) -> bool:
    """Return whether a path names the XML that these tasks wrote for some broker."""
    return re.fullmatch(r"rverify-[0-9]+\.xml", os.path.basename(path or "")) is not None


def _ask_for_policy(parent: Any) -> dict[str, Any]:
    """Ask the parent's scheduler for its policy, and return the outcome as keys of the value of kvs.INHERITED."""
    try:
        return {"policy": parent.rpc("sched-rverify.policy", nodeid=0).get()}
    except BlockingIOError as error:  # EAGAIN: the parent cannot read its policy yet
        return {"policy_error": error.strerror}
    except OSError:  # another scheduler runs there
        return {}
