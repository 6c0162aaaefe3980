"""Which GPUs an environment selects, by the rules of each vendor's runtime.

    selection = read_masks(topology, {"CUDA_VISIBLE_DEVICES": "0-3"})
    selection.gpus              # only GPU 0
    selection.problems[0].code  # "range"

The runtimes differ. CUDA reads the leading digits of an entry, and drops the whole list if it names a device twice.
ROCr and HIP end the list at the first entry that is not a plain index or UUID. Level Zero skips such an entry.
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, NamedTuple, Optional

from rverify.base.text import shortened
from rverify.binding import runtimes as rt
from rverify.rspec.idset import IdSet

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology

# None stands for a device that exists on the node but not in a restricted topology.
_Devices = Mapping[int, Optional["Gpu"]]

_HIDE_ALL = ("", rt.NO_DEVICE, "nodevfiles", "none", "void")
_INDEX = re.compile(r"\+?([0-9]{1,9})")
_RANGE = re.compile(r"[0-9]+-[0-9]+")
_ZE_ENTRY = re.compile(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?(?:\.[0-9]+)?")
_SHOWN = 48


class MaskProblem(NamedTuple):
    """Something in a mask that does not do what it seems to.

    Errors: range, bad-entry, unknown-index, unknown-uuid, duplicate, stacked. Warnings: device-order, hierarchy.
    """

    code: str
    variable: str
    message: str
    severity: str = "error"


class Selection(NamedTuple):
    """The GPUs that a process would see, the variables that decided it (none: nothing is masked), and the problems."""

    gpus: IdSet
    variables: tuple[str, ...]
    problems: tuple[MaskProblem, ...]


def read_masks(topology: Topology, env: Mapping[str, str], accessible: Container[int] | None = None) -> Selection:
    """Apply the masks in `env`. A vendor without a mask shows all of its GPUs.

    accessible: the GPUs that a device cgroup lets the process open; indexes then count within those.
    """
    reader = _Reader(topology, env, complete=not topology.stamped)
    rules = {"nvidia": reader.nvidia, "amd": reader.amd, "intel": reader.intel}
    seen: list[Gpu | None] = []
    for vendor in dict.fromkeys(gpu.vendor for gpu in topology.gpus):
        devices = rt.numbering(topology, vendor, accessible)
        seen += rules[vendor](devices) if vendor in rules else devices.values()
    gpus = IdSet(gpu.id for gpu in seen if gpu is not None)
    return Selection(gpus, tuple(dict.fromkeys(reader.variables)), tuple(dict.fromkeys(reader.problems)))


class _Reader:
    def __init__(self, topology: Topology, env: Mapping[str, str], complete: bool) -> None:
        self._topology = topology
        self._env = env
        self._complete = complete
        self.variables: list[str] = []
        self.problems: list[MaskProblem] = []

    def nvidia(self, devices: _Devices) -> list[Gpu | None]:
        if rt.CUDA_MASK not in self._env:
            return list(devices.values())
        unlike = len({gpu.model for gpu in devices.values() if gpu}) > 1
        if unlike and self._env.get(rt.CUDA_ORDER) != "PCI_BUS_ID" and _INDEX.match(self._env[rt.CUDA_MASK]):
            text = f"counts unlike cards fastest first unless {rt.CUDA_ORDER}=PCI_BUS_ID is set"
            self._report("device-order", rt.CUDA_MASK, text, "warning")
        return self._filter(rt.CUDA_MASK, devices, "CUDA", self._complete)

    def amd(self, devices: _Devices) -> list[Gpu | None]:
        # HIP takes an empty variable for an unset one.
        second = next((name for name in (rt.HIP_MASK, rt.CUDA_MASK) if self._env.get(name)), None)
        if rt.ROCR_MASK not in self._env:
            return self._filter(second, devices, "HIP", self._complete) if second else list(devices.values())
        first = self._filter(rt.ROCR_MASK, devices, "ROCr", self._complete)
        if second is None or not first:
            return first
        known = len(self.problems)
        left = self._filter(second, dict(enumerate(first)), "HIP", complete=True)
        if len(left) < len(first):
            self.problems[known:] = [problem for problem in self.problems[known:] if problem.code != "unknown-index"]
            text = f"counts within {self._show(rt.ROCR_MASK)} and leaves {len(left)} of its {len(first)}"
            # Narrowing in two steps is legitimate; naming the same GPUs twice is the trap.
            if len(left) < len(self._env[second].split(",")) or not left:
                self._report("stacked", second, f"{text}. Set only {rt.ROCR_MASK}")
        return left

    def intel(self, devices: _Devices) -> list[Gpu | None]:
        mask = self._env.get(rt.ZE_MASK, "").strip()
        if mask in ("", "default"):
            return list(devices.values())
        self.variables.append(rt.ZE_MASK)
        composite = self._env.get(rt.ZE_HIERARCHY) == "COMPOSITE"
        tiles = rt.counts_intel_tiles(self._topology)
        roots = _cards(devices) if composite and tiles else {index: [gpu] for index, gpu in devices.items()}
        if not composite and not tiles:
            text = f"counts tiles, not cards, on cards that have several, unless {rt.ZE_HIERARCHY}=COMPOSITE is set"
            self._report("hierarchy", rt.ZE_MASK, text, "warning")
        seen: list[Gpu | None] = []
        for entry in [] if mask in (rt.NO_ZE_DEVICE, rt.NO_DEVICE) else mask.split(","):
            match = _ZE_ENTRY.match(entry.strip())
            if match is None or match.end() < len(entry.strip()):
                self._malformed(rt.ZE_MASK, entry, "Level Zero reads its leading number at most")
            if match is None:
                continue
            root = roots.get(int(match[1]), [])
            if match[2] is not None and tiles:
                root = root[int(match[2]) :][:1] if composite else []
            if not root:
                self._report("unknown-index", rt.ZE_MASK, f"names {_quote(entry)}, which is no device here")
            seen += root
        return seen

    def _filter(self, variable: str, devices: _Devices, runtime: str, complete: bool) -> list[Gpu | None]:
        self.variables.append(variable)
        picked: dict[int, Gpu | None] = {}
        mask = self._env[variable].strip()
        for entry in [] if mask.lower() in _HIDE_ALL else mask.rstrip(",").split(","):
            index = self._resolve(variable, entry, devices, runtime)
            if index is None:
                break
            if index not in devices:
                effect = f"{runtime} ignores the rest" if complete else "it belongs to the rest of the node"
                self._report("unknown-index", variable, f"names index {index}, which is no device here; {effect}")
                if complete:
                    break
            if index in picked and runtime != "HIP":
                effect = "shows no device" if runtime == "CUDA" else "ignores the rest"
                self._report("duplicate", variable, f"names index {index} twice, so {runtime} {effect}")
                return [] if runtime == "CUDA" else list(picked.values())
            picked[index] = devices.get(index)
        return list(picked.values())

    def _resolve(self, variable: str, entry: str, devices: _Devices, runtime: str) -> int | None:
        """The index that one entry names, or None if it ends the list."""
        text = entry if runtime == "HIP" else entry.strip()
        if text.upper().startswith(("GPU-", "MIG-")):
            matches = [index for index, gpu in devices.items() if gpu and _uuid(gpu).startswith(text.upper())]
            if len(matches) == 1:
                return matches[0]
            found = f"{len(matches)} GPUs" if matches else "no GPU of this topology"
            self._report("unknown-uuid", variable, f"has {_quote(text)}, which matches {found}; the list ends there")
            return None
        match = _INDEX.match(text)
        if match and match.end() == len(text):
            return int(match[1])
        if match and runtime == "CUDA":
            self._malformed(variable, entry, f"CUDA reads it as {int(match[1])}")
            return int(match[1])
        self._malformed(variable, entry, f"{runtime} ignores it and the rest")
        return None

    def _malformed(self, variable: str, entry: str, effect: str) -> None:
        if _RANGE.fullmatch(entry.strip()):
            self._report("range", variable, f"has {_quote(entry)}, which is not a range: {effect}. List each index")
        else:
            self._report("bad-entry", variable, f"has {_quote(entry)}, which is not an index or a UUID: {effect}")

    def _report(self, code: str, variable: str, text: str, severity: str = "error") -> None:
        self.problems.append(MaskProblem(code, variable, f"{self._show(variable)} {text}.", severity))

    def _show(self, variable: str) -> str:
        return f"{variable}={shortened(self._env[variable], _SHOWN)}"


def _cards(tiles: _Devices) -> dict[int, list[Gpu | None]]:
    cards: dict[object, list[Gpu | None]] = {}
    for gpu in tiles.values():
        cards.setdefault(gpu and gpu.pci, []).append(gpu)
    return dict(enumerate(cards.values()))


def _uuid(gpu: Gpu) -> str:
    """The UUID as a mask spells it: hwloc records AMD's without the prefix."""
    uuid = (gpu.uuid or "").upper()
    return uuid if not uuid or uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _quote(entry: str) -> str:
    return repr(shortened(entry, _SHOWN))
