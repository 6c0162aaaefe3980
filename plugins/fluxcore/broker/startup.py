"""A broker's three start-up tasks.

Flux asks the parent for its topology unless `resource.rediscover` is set, and with it set renumbers the GPUs. So the
restricted XML goes in through FLUX_HWLOC_XMLFILE, and the right R replaces the discovered one before any scheduler
asks. Flux's own watch on the parent's time limit stays in place.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from typing import Any

from flux.constants import FLUX_RPC_STREAMING
from flux.job import JobID

from rverify.base.errors import RverifyError
from rverify.base.files import write_atomic
from rverify.plugins.fluxcore import notes, stored
from rverify.plugins.fluxcore.broker import origins
from rverify.plugins.fluxcore.config import read_config
from rverify.plugins.fluxcore.rpc import current_r
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import RankGroup, ResourceSet
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology
from rverify.topology.restrict import restrict_xml
from rverify.verify.check import check
from rverify.verify.findings import Finding


class Startup:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._rank: int = context.rank
        self._uri: str = context.attr_get("local-uri")
        self._origin: origins.Origin | None = None
        self._is_nested = self._is_restricted = False
        self._inherited: dict[str, Any] = {}
        self._config = read_config(context.handle.conf_get())

    def prepare(self) -> None:
        context, parent = self._context, origins.open_parent(self._context)
        self._is_nested = parent is not None
        if parent:
            parents_note = notes.read_note(context.attr_get("parent-uri"), parent.get_rank())
            self._config = read_config(context.handle.conf_get(), parents_note.get("config"))
            self._inherited = _parents_policy(parent) if self._rank == 0 else {}
        try:
            self._origin = origins.from_parent(context, parent) if parent else origins.from_node(context)
            if self._is_nested:
                self._write_topology()
        except RverifyError as error:
            self._give_up(error)

    def restrict(self) -> None:
        origin, handle = self._origin, self._context.handle
        if origin and not self._is_nested and self._config.restrict:
            self._define_top_level(origin)
        if self._is_restricted:
            self._context.setenv(origins.XML_VARIABLE, self._path("xml"))
        if self._rank > 0:
            # Flux 0.88 loads a follower's modules with the config that it had before it fetched the leader's.
            handle.rpc("broker.config-reload", handle.rpc("config.get").get()).get()
            return
        if self._is_restricted:
            config = handle.rpc("config.get").get()
            ours = {"norestrict": True, "noverify": True, "rediscover": True}
            handle.rpc("config.load", {**config, "resource": {**config.get("resource", {}), **ours}}).get()
        if self._is_nested:
            stored.put(
                handle, {stored.INHERITED: {"version": 1, **self._inherited, **(origin.inherited if origin else {})}}
            )

    def verify(self) -> None:
        context, origin = self._context, self._origin
        if self._is_restricted and self._is_nested and origin and origin.r:
            self._replace_discovered(origin.r)
        view = parse_topology(context.rpc("resource.topo-get").get_str(), "this broker's topology")
        fake = context.conf_get("fake-resources") is not None
        accessible = origin.accessible if origin else None
        simulated = fake or origins.FOREIGN_VARIABLE in os.environ
        table = notes.launch_table(view, accessible, simulated=simulated, constrained=self._config.constrained)
        config = {"verify": self._config.verify, "restrict": self._config.restrict}
        note = {"version": notes.VERSION, "config": config, **(origin.note if origin else {})}
        write_atomic(self._path("lua"), table, 0o644)
        write_atomic(self._path("json"), json.dumps(note), 0o644)
        if fake and origin:
            context.setenv(origins.FOREIGN_VARIABLE, "1")
        stored.publish_topology(context.handle, self._rank, view)
        if self._config.verify != "off" and not fake:
            try:
                self._report([finding for finding in self._findings(view) if finding.severity == "error"])
            except (OSError, RverifyError) as error:  # a failure of our own must not stop the broker
                print(f"rverify: this rank could not be verified: {error}", file=sys.stderr)

    def _write_topology(self) -> None:
        origin = self._origin
        if origin and self._config.restrict:
            cores, gpus = origin.held.cores & origin.outer.core_ids, origin.held.gpus & origin.outer.gpu_ids
            write_atomic(self._path("xml"), restrict_xml(origin.xml, cores, gpus, source=origin.source), 0o644)
            self._is_restricted = True

    def _define_top_level(self, origin: origins.Origin) -> None:
        handle = self._context.handle
        r = origin.r
        if self._rank == 0 and r and self._context.conf_get("fake-resources"):
            fake = ResourceSet.from_dict(stored.get(handle, "resource.R"))
            r = replace(fake, groups=(r.groups[0]._replace(ranks=fake.ranks),))
        if self._rank > 0 and (defined := stored.get(handle, "resource.R")):
            r = ResourceSet.from_dict(defined)
        if r and self._rank in r.ranks:
            origin.held = origins.narrowed(origin, r, self._rank)
        try:
            self._write_topology()
        except RverifyError as error:
            self._give_up(error)
        if self._rank == 0 and r and self._is_restricted:
            stored.put(handle, {"resource.R": r.to_dict()})

    def _replace_discovered(self, r: ResourceSet) -> None:
        context = self._context
        if context.attr_get("size") == "1":  # otherwise discovery waits for ranks that have not started
            journal = context.rpc("resource.journal", flags=FLUX_RPC_STREAMING)
            while not any(event["name"] == "resource-define" for event in journal.get()["events"]):
                journal.reset()
        # The time limit may have moved since `prepare`.
        job = current_r(origins.open_parent(context), JobID(context.attr_get("jobid")))
        r = replace(r, expiration=job["execution"].get("expiration", 0))
        write_atomic(self._path("R"), json.dumps(r.to_dict()))
        context.rpc("resource.reload", {"path": self._path("R"), "xml": False, "force": False}).get()

    def _findings(self, view: Topology) -> tuple[Finding, ...]:
        origin, rank = self._origin, IdSet([self._rank])
        try:
            # A follower's resource module cannot answer when R is configured, and the leader has stored it by now.
            handle = self._context.handle
            defined = stored.get(handle, "resource.R") if self._rank else handle.rpc("resource.get").get()["R"]
        except FileNotFoundError:
            defined = None
        if defined is None:
            return ()  # R is being discovered from this very topology
        r = ResourceSet.from_dict(defined).only(rank)
        if origin and self._is_nested:
            return check(replace(r, groups=(RankGroup(rank, *origin.held),)), origin.outer, seen=view).findings
        return check(r, view).findings if r else ()

    def _report(self, errors: list[Finding]) -> None:
        if not errors:
            return
        reason = "rverify: " + " ".join(f"{finding.code}: {' '.join(finding.message.split())}" for finding in errors)
        print(reason, file=sys.stderr)
        if self._config.verify == "drain":
            request = {"targets": str(self._rank), "reason": reason, "mode": "update"}
            self._context.rpc("resource.drain", request, nodeid=0).get()

    def _give_up(self, error: RverifyError) -> None:
        """An instance without the plugin's topology is better than none, and `verify` reports what it lacks."""
        print(f"rverify: the topology is left as Flux restricts it: {error}", file=sys.stderr)

    def _path(self, suffix: str) -> str:
        return notes.note_path(self._uri, self._rank, suffix)


def _parents_policy(parent: Any) -> dict[str, Any]:
    try:
        return {"policy": parent.rpc("sched-rverify.policy", nodeid=0).get()}
    except OSError:
        return {}  # another scheduler runs there
