"""Draw a node: one row for each set of cores, with the GPUs next to them and the NICs next to those."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import cycle
from typing import NamedTuple

from rverify.base.text import named_ids, plural, printable, shortened
from rverify.base.units import format_size
from rverify.cli.render.live_use import measured_text, use_warnings
from rverify.placement.report.records import GpuStatus, JobStatus, Status
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu, Topology

_WIDTH, _MARGIN, _PAD = 980, 20, 10
_CELL, _CELLS_ACROSS, _CORES_X = 26, 12, 34
_GPU_X, _GPU_WIDTH, _GPU_HEIGHT = 450, 320, 58
_MEASURED_HEIGHT = 28
_NIC_X, _NIC_WIDTH, _NIC_HEIGHT = 836, 112, 22
_INK, _FAINT, _LINE, _FREE, _ALERT = "#1f2933", "#616e7c", "#bcc6d0", "#ffffff", "#cf1124"
JOB_COLOURS = (
    "#2b6cb0",
    "#2f855a",
    "#b7791f",
    "#805ad5",
    "#0987a0",
    "#b83280",
    "#5f7a1f",
    "#c05621",
    "#4c51bf",
    "#71533c",
)
_MOST_IN_LEGEND = 24
_Point = tuple[float, float]


class _Holder(NamedTuple):
    job: JobStatus
    cores: IdSet
    gpus: Sequence[int]
    colour: str


def draw_node(topology: Topology, status: Status | None = None) -> str:
    """With a `status`, its first node is drawn with who holds what."""
    return _Drawing(topology, status).svg()


class _Drawing:
    def __init__(self, topology: Topology, status: Status | None) -> None:
        self._topology = topology
        self._node = status.nodes[0] if status else None
        rank = self._node.rank if self._node else None
        self._use = {gpu.id: gpu for gpu in (status.gpus if status else ()) if gpu.rank == rank}
        held = [(job, node) for job in (status.jobs if status else ()) for node in job.nodes if node.rank == rank]
        has_measures = any(gpu.measured for gpu in self._use.values())
        self._gpu_height = _GPU_HEIGHT + _MEASURED_HEIGHT * has_measures
        self._holders = [
            _Holder(job, IdSet.parse(node.cores), node.gpus, colour)
            for (job, node), colour in zip(held, cycle(JOB_COLOURS))
        ]
        self._owner = {core: holder for holder in self._holders for core in holder.cores}
        self._parts: list[str] = []
        self._row_edge: dict[int, _Point] = {}  # where a line from each core's row starts
        self._gpu_at: dict[int, float] = {}
        self._nic_at: dict[str, float] = {}

    def svg(self) -> str:
        topology, node = self._topology, self._node
        counts = [
            plural(len(items), noun)
            for items, noun in ((topology.cores, "core"), (topology.gpus, "GPU"), (topology.nics, "NIC"))
        ]
        counts += [plural(len(self._holders), "job"), f"{node.state} {node.reason or ''}"] if node else []
        host = node.host if node else topology.host or "unnamed host"
        self._text(_MARGIN, 34, shortened(host, 60), size=20, bold=True)
        self._text(_MARGIN, 54, shortened(", ".join(counts), 130), colour=_FAINT)
        y, package = 66.0, -1
        for cores, gpus in self._rows():
            here = topology.cores[cores.first].package if cores else gpus[0].package
            if here is not None and here != package:
                self._text(_MARGIN, y + 18, f"PACKAGE {here}", size=11, colour=_FAINT, bold=True)
                y, package = y + 26, here
            y = self._row(y, cores, gpus) + 8
        y = self._other_nics(y)
        self._links()
        height = self._legend(y + 16) + _MARGIN
        size = f'width="{_WIDTH}" height="{height:g}" viewBox="0 0 {_WIDTH} {height:g}"'
        font = 'font-family="Helvetica, Arial, DejaVu Sans, sans-serif"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}><title>{_xml(host)}</title>'
        return "\n".join([opening, '<rect width="100%" height="100%" fill="#ffffff"/>', *self._parts, "</svg>"])

    def _rows(self) -> list[tuple[IdSet, list[Gpu]]]:
        topology = self._topology
        near: dict[IdSet, list[Gpu]] = {}
        for gpu in topology.gpus:
            near.setdefault(gpu.cores, []).append(gpu)
        rows, left = [], topology.core_ids
        for cores, gpus in sorted(near.items(), key=lambda row: len(row[0])):
            rows.append((cores & left, gpus))
            left -= cores
        spare: dict[object, list[int]] = {}
        for core in left:
            spare.setdefault(topology.cores[core][2:4], []).append(core)
        rows += [(IdSet(cores), []) for cores in spare.values()]
        return sorted(rows, key=lambda row: row[0].first if row[0] else len(topology.cores))

    def _row(self, top: float, cores: IdSet, gpus: Sequence[Gpu]) -> float:
        nics = [name for name in dict.fromkeys(name for gpu in gpus for name in gpu.nics) if name not in self._nic_at]
        heights = (
            -(-len(cores) // _CELLS_ACROSS) * _CELL + 16,
            len(gpus) * (self._gpu_height + 6) - 6,
            len(nics) * (_NIC_HEIGHT + 4) - 4,
        )
        inner = max(heights)
        self._rect(_MARGIN, top, _WIDTH - 2 * _MARGIN, inner + 2 * _PAD, "#f3f6f9", "none", radius=8)
        cores_y, gpus_y, nics_y = (top + _PAD + (inner - height) / 2 for height in heights)
        numa = IdSet(n for core in cores if (n := self._topology.cores[core].numa) is not None)
        label = named_ids("core", cores) + (f", NUMA {numa}" if numa else "") if cores else "no cores of their own"
        self._text(_CORES_X, cores_y + 10, shortened(label, 50), size=11, colour=_FAINT)
        edge = (_CORES_X + min(len(cores), _CELLS_ACROSS) * _CELL + 2, cores_y + 8 + heights[0] / 2)
        for at, core in enumerate(cores):
            x, y = _CORES_X + at % _CELLS_ACROSS * _CELL, cores_y + 16 + at // _CELLS_ACROSS * _CELL
            owner = self._owner.get(core)
            self._rect(x, y, _CELL - 3, _CELL - 3, owner.colour if owner else _FREE, "none" if owner else _LINE)
            self._text(
                x + _CELL / 2 - 1.5, y + 15, str(core), size=9, colour=_FREE if owner else _FAINT, anchor="middle"
            )
            self._row_edge[core] = edge
        for at, gpu in enumerate(gpus):
            self._gpu(gpu, gpus_y + at * (self._gpu_height + 6))
            if cores:
                self._curve(edge, (_GPU_X, self._gpu_at[gpu.id]), _LINE)
        for at, name in enumerate(nics):
            self._nic(name, _NIC_X, nics_y + at * (_NIC_HEIGHT + 4))
        return top + inner + 2 * _PAD

    def _gpu(self, gpu: Gpu, y: float) -> None:
        use, left, right = self._use.get(gpu.id), _GPU_X + 10, _GPU_X + _GPU_WIDTH - 10
        closed = use is not None and use.state != "up"
        self._gpu_at[gpu.id] = y + self._gpu_height / 2
        self._rect(
            _GPU_X,
            y,
            _GPU_WIDTH,
            self._gpu_height,
            "#fff5f5" if closed else _FREE,
            _ALERT if closed else _FAINT,
            radius=6,
        )
        self._text(left, y + 18, f"GPU {gpu.id}", size=13, bold=True)
        self._text(right, y + 18, shortened(gpu.model or gpu.vendor, 32), anchor="end")
        partition = None if gpu.partition is None else f"partition {gpu.partition}"
        facts = ", ".join(filter(None, (gpu.pci, partition, format_size(gpu.memory) if gpu.memory else None)))
        if use and closed:
            facts = ": ".join(filter(None, (use.state, use.reason)))
        self._text(left, y + 34, shortened(facts, 38), size=11, colour=_ALERT if closed else _FAINT)
        if use is None:
            note = (
                "not in use by the policy"
                if self._node
                else f"linked to {named_ids('GPU', gpu.peers)}" * bool(gpu.peers)
            )
            self._text(left, y + 49, shortened(note, 50), size=11, colour=_FAINT)
            return
        self._text(
            right,
            y + 34,
            "whole" if use.whole else f"{use.sessions}/{use.max_sessions}",
            size=11,
            anchor="end",
        )
        self._rect(left, y + 41, right - left, 10, "#e4e9ee", "none", radius=2)
        x, unit = float(left), (right - left) / max(use.max_sessions, use.sessions)
        for holder in (holder for holder in self._holders if gpu.id in holder.gpus):
            width = unit * (holder.job.request.sessions or use.sessions)
            self._rect(x, y + 41, max(width - 1, 0.5), 10, holder.colour, "none", radius=2)
            x += width
        if use.measured:
            self._measured(use, left, right, y + _GPU_HEIGHT)

    def _measured(self, use: GpuStatus, left: float, right: float, y: float) -> None:
        """The memory in use as a thin bar under the booked sessions, with the foreign part in red."""
        warning = next((each.text for each in use_warnings(use)), None)
        self._text(left, y + 19, f"measured {measured_text(use)}", size=11, colour=_FAINT)
        note = warning or f"{format_size(use.memory_used)} booked" * bool(use.memory_used)
        self._text(right, y + 19, shortened(note, 28), size=11, colour=_ALERT if warning else _FAINT, anchor="end")
        if use.memory and use.measured:
            for amount, colour in ((use.memory, "#e4e9ee"), (use.measured.memory, _INK), (use.foreign_memory, _ALERT)):
                self._rect(
                    left, y - 2, (right - left) * min((amount or 0) / use.memory, 1), 5, colour, "none", radius=2
                )

    def _nic(self, name: str, x: float, y: float) -> None:
        self._nic_at[name] = y + _NIC_HEIGHT / 2
        self._rect(x, y, _NIC_WIDTH, _NIC_HEIGHT, _FREE, _FAINT, radius=11)
        self._text(x + _NIC_WIDTH / 2, y + 15, shortened(name, 14), size=11, anchor="middle")

    def _other_nics(self, y: float) -> float:
        others = [nic.name for nic in self._topology.nics if nic.name not in self._nic_at]
        if not others:
            return y
        self._text(_MARGIN, y + 18, "NICS THAT ARE NO GPU'S CLOSEST", size=11, colour=_FAINT, bold=True)
        for at, name in enumerate(others):
            self._nic(name, _MARGIN + at % 8 * (_NIC_WIDTH + 6), y + 26 + at // 8 * (_NIC_HEIGHT + 4))
        return y + 26 + -(-len(others) // 8) * (_NIC_HEIGHT + 4)

    def _links(self) -> None:
        for gpu in self._topology.gpus:
            for name in gpu.nics:
                self._curve((_GPU_X + _GPU_WIDTH, self._gpu_at[gpu.id]), (_NIC_X, self._nic_at[name]), _LINE)
        for holder in self._holders:
            start = self._row_edge.get(holder.cores.first) if holder.cores else None
            for gpu in self._far_gpus(holder) if start else ():
                self._curve(start or (0, 0), (_GPU_X, self._gpu_at[gpu.id] + 8), _ALERT, dashed=True)

    def _far_gpus(self, holder: _Holder) -> list[Gpu]:
        return [
            gpu
            for gpu in self._topology.gpus
            if gpu.id in holder.gpus and holder.cores and not gpu.cores & holder.cores
        ]

    def _legend(self, top: float) -> float:
        shown = self._holders[:_MOST_IN_LEGEND]
        for at, holder in enumerate(shown):
            x, y, far = _MARGIN + at % 2 * 470, top + at // 2 * 20, self._far_gpus(holder)
            held = [named_ids(noun, ids) for noun, ids in (("GPU", IdSet(holder.gpus)), ("core", holder.cores)) if ids]
            label = f"{shortened(holder.job.name, 20)} ({holder.job.id}): {', '.join(held)}"
            self._rect(x, y - 10, 12, 12, holder.colour, "none")
            self._text(x + 18, y, shortened(label, 56) + " - far apart" * bool(far), colour=_ALERT if far else _INK)
        y = top + -(-len(shown) // 2) * 20
        notes = [f"{plural(len(self._holders) - len(shown), 'more job')} not listed."] * (
            len(shown) < len(self._holders)
        )
        notes.append("Grey lines join each GPU to its local cores and closest NICs.")
        notes += ["A red dashed line joins a job's cores to a GPU far from them."] * any(
            map(self._far_gpus, self._holders)
        )
        self._text(_MARGIN, y + 2, " ".join(notes), size=11, colour=_FAINT)
        return y

    def _rect(self, x: float, y: float, width: float, height: float, fill: str, stroke: str, radius: int = 3) -> None:
        box = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="{radius}"'
        self._parts.append(f'<rect {box} fill="{fill}" stroke="{stroke}"/>')

    def _text(
        self,
        x: float,
        y: float,
        text: str,
        size: int = 12,
        colour: str = _INK,
        bold: bool = False,
        anchor: str = "start",
    ) -> None:
        style = f'font-size="{size}" fill="{colour}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
        self._parts.append(f'<text x="{x:g}" y="{y:g}" {style}>{_xml(text)}</text>')

    def _curve(self, start: _Point, end: _Point, colour: str, dashed: bool = False) -> None:
        (x1, y1), (x2, y2) = start, end
        path = f"M{x1:g},{y1:g} C{(x1 + x2) / 2:g},{y1:g} {(x1 + x2) / 2:g},{y2:g} {x2:g},{y2:g}"
        dashes = ' stroke-dasharray="6 4"' * dashed
        self._parts.append(
            f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{1.5 + dashed / 2:g}"{dashes}/>'
        )


def _xml(text: str) -> str:
    return escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
