"""What slurm.conf, gres.conf and cgroup.conf say about nodes and their GPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import source_name
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.base.text import natural_key, quoted
from rverify.base.units import parse_size
from rverify.binding.devices import device_files
from rverify.plugins.slurm.config.hostnames import MAX_NAMES, expand
from rverify.plugins.slurm.config.lines import Line, read_lines
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

ID_COMMENT = "rverify GPU"
_USUAL_PLACES = ("/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf")
_NOT_GLOBAL = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")


class NodeLine(NamedTuple):
    """`gres` is (name, type, count) for each entry of Gres=."""

    line: Line
    sockets: int
    cores_per_socket: int
    threads: int
    gres: tuple[tuple[str, str | None, int], ...]


class Device(NamedTuple):
    """One GPU, or one GPU's shards. `file` is None for a count that is not tied to a device."""

    line: Line
    name: str
    type: str | None
    file: str | None
    amount: int
    cores: IdSet | None


class SlurmConf:
    def __init__(self, path: str) -> None:
        self.path = path
        self.included: list[str] = []
        self.lines = read_lines(path, self.included)
        if not self.lines:
            raise InputError("the file has no settings", source_name(path))
        if "name" in self.lines[0].values:
            raise InputError("this looks like gres.conf; give slurm.conf, and gres.conf is read beside it", path)
        self.settings = _settings(self.lines)
        self.cgroup = _settings(self._beside("cgroup.conf"))
        self.nodes = dict(_nodes(self.lines))
        self._everywhere: list[int] = []
        self._gres_of: dict[str, list[int]] = {}
        self.gres_lines = self._beside("gres.conf")
        self._devices = [list(_devices(line)) for line in self.gres_lines]
        named = 0
        for at, line in enumerate(self.gres_lines):
            hosts = _expanded(line, "nodename", MAX_NAMES * 10 - named) if "nodename" in line.values else None
            named += len(hosts or ())
            for lines in (
                [self._everywhere] if hosts is None else (self._gres_of.setdefault(host, []) for host in hosts)
            ):
                lines.append(at)

    def has(self, setting: str, word: str) -> bool:
        """Whether a comma list, such as SlurmdParameters, has a word in it."""
        return word.lower() in (
            part.strip().rpartition("/")[2] for part in self.settings.get(setting, "").lower().split(",")
        )

    @property
    def constrains_devices(self) -> bool:
        return self.cgroup.get("constraindevices", "").lower() in ("yes", "true", "up", "1")

    def gres_key(self, host: str) -> tuple[int, ...]:
        """Equal for hosts to which the same lines of gres.conf apply."""
        return tuple(sorted(self._everywhere + self._gres_of.get(host, [])))

    def devices(self, host: str, name: str) -> list[Device]:
        """In the order of gres.conf, which is what Slurm's GPU indexes count."""
        return [device for at in self.gres_key(host) for device in self._devices[at] if device.name == name]

    def autodetect(self, host: str) -> str | None:
        lines = sorted((self.gres_lines[at] for at in self.gres_key(host)), key=lambda line: "nodename" in line.values)
        kind = next(
            (line.values["autodetect"].lower() for line in reversed(lines) if "autodetect" in line.values), "off"
        )
        return None if kind == "off" else kind

    def _beside(self, name: str) -> list[Line]:
        path = os.path.join(os.path.dirname(self.path), name)
        return read_lines(path) if self.path != "-" and os.path.exists(path) else []


def find_conf(env: Mapping[str, str]) -> str | None:
    return next((path for path in (env.get("SLURM_CONF"), *_USUAL_PLACES) if path and os.path.exists(path)), None)


def gpu_ids(gpus: Sequence[Device], live: Topology | None = None) -> list[int]:
    """The GPU id of each of a node's gres.conf entries.

    On the node itself the driver knows. Elsewhere the comment that `gres-conf` wrote does, or else the file's number.
    """
    by_file = {str(path): gpu for gpu, path in device_files(live).items()} if live else {}
    by_name = {gpu.render_node: gpu.id for gpu in reversed(live.gpus)} if live else {}
    in_order = sorted((gpu.file or "" for gpu in gpus), key=natural_key)

    def find(gpu: Device) -> int:
        file = gpu.file or ""
        noted = re.search(rf"{ID_COMMENT} ([0-9]{{1,5}})\b", gpu.line.comment)
        numbered = re.fullmatch(r"nvidia([0-9]{1,5})", Path(file).name)
        guesses = (
            by_file.get(file),
            noted and int(noted[1]),
            by_name.get(Path(file).name),
            numbered and int(numbered[1]),
        )
        return next((guess for guess in guesses if guess is not None), in_order.index(file))

    return [find(gpu) for gpu in gpus]


def _settings(lines: Sequence[Line]) -> dict[str, str]:
    return {key: v for line in lines if next(iter(line.values)) not in _NOT_GLOBAL for key, v in line.values.items()}


def _nodes(lines: Sequence[Line]) -> Iterator[tuple[str, NodeLine]]:
    defaults: dict[str, str] = {}
    named = 0
    for line in (line for line in lines if next(iter(line.values)) == "nodename"):
        if line.values["nodename"].upper() == "DEFAULT":
            defaults.update(line.values)
            continue
        line = line._replace(values={**defaults, **line.values})
        cores, threads = _number(line, "corespersocket", 1), _number(line, "threadspercore", 1)
        from_cpus = max(_number(line, "cpus", _number(line, "procs", 1)) // (cores * threads), 1)
        sockets = _number(line, "sockets", from_cpus)
        if "socketsperboard" in line.values:
            sockets = _number(line, "socketsperboard", 1) * _number(line, "boards", 1)
        node = NodeLine(line, sockets, cores, threads, tuple(_gres_counts(line)))
        hosts = _expanded(line, "nodename", MAX_NAMES - named)
        if not hosts or "=" in line.values["nodename"]:
            raise line.error(f"NodeName must name hosts, not {quoted(line.values['nodename'])}")
        named += len(hosts)
        yield from ((host, node) for host in hosts)


def _gres_counts(line: Line) -> Iterator[tuple[str, str | None, int]]:
    for entry in filter(None, re.sub(r"\([^()]*\)", "", line.values.get("gres", "")).split(",")):
        name, *rest = (word for word in entry.split(":") if word != "no_consume")
        counted = bool(rest and re.fullmatch(r"[0-9]{1,12}[KMGTP]?", rest[-1], re.IGNORECASE))
        types = rest[:-1] if counted else rest
        yield name.lower(), types[0].lower() if types else None, parse_size(rest[-1]) if counted else 1


def _devices(line: Line) -> Iterator[Device]:
    values = line.values
    if "name" not in values:
        return
    files: Sequence[str | None] = _expanded(line, "files" if "files" in values else "file", MAX_GPUS)
    if "multiplefiles" in values:  # one device that needs all of them
        files = _expanded(line, "multiplefiles", MAX_GPUS)[-1:]
    try:
        listed = values.get("cores") or values.get("cpus")
        cores = IdSet.coerce(listed, MAX_DEVICE_ID) if listed else None
        amount = parse_size(values["count"]) if "count" in values else max(len(files), 1)
    except InputError as error:
        raise line.error(error.message) from None
    for file in files or [None]:
        yield Device(
            line,
            values["name"].lower(),
            values.get("type", "").lower() or None,
            file,
            amount // max(len(files), 1),
            cores,
        )


def _expanded(line: Line, key: str, limit: int) -> list[str]:
    try:
        return expand(line.values.get(key, ""), limit)
    except InputError as error:
        raise line.error(error.message) from None


def _number(line: Line, key: str, default: int) -> int:
    text = line.values.get(key)
    if text is not None and not (re.fullmatch("[0-9]{1,5}", text) and int(text)):
        raise line.error(f"{key} must be a positive number, not {quoted(text)}")
    return default if text is None else int(text)
