"""Take single GPUs out of service in Fluxion, by marking their vertices in its resource graph as down.

Fluxion names a vertex by its path, such as /cluster0/node3/gpu1, which a site's own graph may spell in any way. So each
path is looked up. Brokers with one host name have the same paths, and a mark applies to all of them.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.drains.fluxion_watch import MODULE, FluxionWatch
from rverify.plugins.fluxcore.rpc import in_flight_together
from rverify.rspec.idset import IdSet

_TIMEOUT_SECONDS = 30
_ANY_VERTEX = "status=up or status=down"


class RankGpu(NamedTuple):
    """One GPU of R."""

    rank: int
    id: int


class _Vertex(NamedTuple):
    path: str
    node_path: str  # of the vertex that has its rank


class FluxionMarks:
    """The marks that we have made in Fluxion."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._watch: FluxionWatch | None = None
        self._vertices: dict[RankGpu, _Vertex | None] = {}  # None for a GPU that is not in the graph
        self._down: set[str] = set()  # the paths that this process has marked in this load of Fluxion
        # The paths to mark up again. They are stored, since Fluxion's marks outlast this process.
        record = kvs.get(handle, kvs.FLUXION_MARKS)
        self._ours: set[str] = set(record["paths"]) if record else set()

    @property
    def has_marks(self) -> bool:
        """Return whether any mark of ours may be left."""
        return bool(self._ours)

    @property
    def is_loaded(self) -> bool:
        """Return whether the load of Fluxion that `attach` has found is still there. This can change at any time."""
        return self._watch is not None and self._watch.is_loaded

    def attach(self) -> None:
        """Start watching Fluxion if it is loaded. Do nothing while the load that is being watched lasts."""
        if self._watch:
            if not self._watch.has_ended:
                return
            self._watch.close()
            self._watch = None
        self._vertices = {}
        self._down = set()
        if any(module["name"] == MODULE for module in self._handle.rpc("module.list").get()["mods"]):
            self._watch = FluxionWatch(self._handle.attr_get("local-uri"))
        else:
            self._store(set())

    def mark_down(self, gpus: Collection[RankGpu]) -> None:
        """Mark these GPUs down."""
        self._look_up([gpu for gpu in gpus if gpu not in self._vertices])
        new = {vertex for vertex in self._vertices_of(gpus) if vertex.path not in self._down}
        if new:
            new_paths = {vertex.path for vertex in new}
            self._store(self._ours | (new_paths - self._marked_by_others(new)))
            self._down |= new_paths
        self._set_status({vertex.path for vertex in self._vertices_of(gpus)}, "down")

    def mark_up(self, keep: Collection[RankGpu]) -> None:
        """Take back our marks, except those of the GPUs in `keep`, which `mark_down` has been given."""
        kept_paths = {vertex.path for vertex in self._vertices_of(keep)}
        self._down &= kept_paths
        try:
            self._set_status(self._ours - kept_paths, "up")
        except OSError as error:
            if error.errno != errno.ENOSYS:  # which means that Fluxion has gone, with all of its marks
                raise
        self._store(self._ours & kept_paths)

    def _vertices_of(self, gpus: Iterable[RankGpu]) -> list[_Vertex]:
        return [vertex for vertex in map(self._vertices.get, gpus) if vertex]

    def _look_up(self, gpus: Collection[RankGpu]) -> None:
        """Find these GPUs in the graph. All of it is read only if one lacks the usual name, since it may be huge."""
        if not gpus:
            return
        found = _gpu_vertices(self._find(f"names=gpu[{IdSet(gpu.id for gpu in gpus)}]"))
        if any(gpu not in found for gpu in gpus):
            found = _gpu_vertices(self._find(_ANY_VERTEX))
        self._vertices.update({gpu: found.get(gpu) for gpu in gpus})

    def _marked_by_others(self, vertices: Collection[_Vertex]) -> set[str]:
        """Return the paths that are down already. That shows only on a node that is up, since a node hides its GPUs.

        Fluxion parses the names anew for each vertex, so a list of nodes could stall it for minutes. A node that is up
        is found through its first core instead.
        """
        names = {PurePosixPath(vertex.path).name for vertex in vertices}
        # Keep the query short: a site's own graph may give every GPU of the cluster a different name.
        names = {name for name in names if re.fullmatch("gpu[0-9]+", name)}
        up = set(map(_path_of, self._find(f"status=up and names={','.join(['core0', *names])}")))
        asked_for = [vertex for vertex in vertices if PurePosixPath(vertex.path).name in names]
        return {vertex.path for vertex in asked_for if vertex.node_path in up and vertex.path not in up}

    def _find(self, criteria: str) -> list[Any]:
        """Return the metadata of the vertices that match, and of their ancestors."""
        future = self._handle.rpc(f"{MODULE}.find", {"criteria": criteria, "format": "jgf"})
        graph = future.wait_for(_TIMEOUT_SECONDS).get()["R"]
        return [vertex["metadata"] for vertex in graph["graph"]["nodes"]] if graph else []

    def _set_status(self, paths: Iterable[str], status: str) -> None:
        requests = (
            self._handle.rpc(f"{MODULE}.set_status", {"resource_path": path, "status": status}) for path in paths
        )
        for future in in_flight_together(requests):
            try:
                future.wait_for(_TIMEOUT_SECONDS).get()
            except OSError as error:
                if error.errno != errno.EINVAL:  # which means that the vertex has left the graph, with its node
                    raise

    def _store(self, paths: set[str]) -> None:
        if paths != self._ours:
            kvs.put(self._handle, {kvs.FLUXION_MARKS: {"version": 1, "paths": sorted(paths)}})
            self._ours = paths


def _gpu_vertices(vertices: Collection[Any]) -> dict[RankGpu, _Vertex]:
    """Return the GPUs among these vertices. Each has the rank of the node above it, as in the R that Fluxion writes."""
    nodes: dict[str, set[int]] = {}  # the ranks at each path
    for vertex in vertices:
        if vertex["type"] in ("node", "storage_node"):
            nodes.setdefault(_path_of(vertex), set()).add(vertex["rank"])
    found = {}
    for vertex in vertices:
        if vertex["type"] != "gpu":
            continue
        path = _path_of(vertex)
        for ancestor in map(str, PurePosixPath(path).parents):
            for rank in nodes.get(ancestor, ()):
                found[RankGpu(rank, vertex["id"])] = _Vertex(path, ancestor)
    return found


def _path_of(vertex: Any) -> str:
    return str(vertex["paths"]["containment"])
