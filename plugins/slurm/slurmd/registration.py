"""Work out the GRES with which a node's slurmd registers at the controller, by the steps of Slurm's gres.c.

slurmd takes from gres.conf only what Gres= declares, type by type. So the order of the types in Gres=, and not only the
order of the lines, gives each GPU its index in masks and in `scontrol show job -d`:

    slurm.conf   Gres=gpu:t4:1,gpu:a100:1
    gres.conf    Name=gpu Type=a100 File=/dev/nvidia[0-1]    nvidia0 gets index 1, and nvidia1 is dropped
                 Name=gpu Type=t4 File=/dev/nvidia2          nvidia2 gets index 0
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rverify.base.limits import MAX_GPUS
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.gres_lines import SHARED_GRES, GresRecord
from rverify.plugins.slurm.conf.node_lines import GresEntry, NodeLine
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.slurmd import autodetect, conflicts
from rverify.plugins.slurm.slurmd.devices import Device, devices_of
from rverify.topology.faults import WARNING, Fault
from rverify.topology.model import Topology


class NodeGres(NamedTuple):
    """The records of one GRES on one node, before and after slurmd merges gres.conf with Gres=."""

    listed: list[GresRecord]  # as gres.conf has them
    # Cut down to what Gres= declares. A count that gres.conf lacks becomes a record whose `line` is the NodeName line.
    merged: list[GresRecord]

    @property
    def listed_count(self) -> int:
        """Return the sum of the counts in gres.conf."""
        return sum(record.amount for record in self.listed)


class Registration:
    """The GRES that one host's slurmd reports, and the faults that it meets in its files.

    `records` are the host's lines of gres.conf in the order of the file, and `gres` groups them by GRES name. `gpus`
    are in the order of Slurm's indexes. The topology is used only for AutoDetect.
    """

    def __init__(self, conf: SlurmConf, host: str, topology: Topology | None, release: Release | None) -> None:
        # Parse the host's lines.
        gres_lines = conf.gres_lines_of(host)
        self.faults: list[Fault] = [fault for gres_line in gres_lines for fault in gres_line.faults]
        lines = [gres_line.line for gres_line in gres_lines]
        self.autodetect = autodetect.setting_in_force(lines, release, self.faults)
        self.records = [gres_line.record for gres_line in gres_lines if gres_line.record]

        # Merge them with Gres=.
        self.node = conf.nodes.get(host) or _dynamic_node(conf, self.records)
        self._split_multiple_files(conf, release)
        names = ["gpu"]
        names += (entry.name for entry in self.node.gres)
        names += (record.name for record in self.records)
        self.gres = {name: self._merge(name) for name in dict.fromkeys(names)}

        # Check them against each other.
        self.faults += conflicts.flag_conflicts(self.records, release)
        for name, gres in self.gres.items():
            if gres.listed and name in conf.gres_types:
                self.faults += conflicts.file_and_type_conflicts(gres.listed)
                if name not in SHARED_GRES:
                    self.faults += conflicts.repeated_files(gres.merged, release)

        # List the GPUs, and let AutoDetect find and sort them.
        self.gpus = self._declared_gpus()
        if self.autodetect:
            detection = autodetect.detect(self.autodetect, self.gpus, topology, release)
            self.gpus = detection.devices
            self.faults += detection.faults

    @property
    def gpu_records(self) -> list[GresRecord]:
        """Return the Name=gpu lines, in the order of the file."""
        return [record for record in self.records if record.name == "gpu"]

    @property
    def env_flags(self) -> frozenset[str]:
        """Return the Flags= that choose a job's masks. They are the first GPU line's, which later lines inherit."""
        records = self.gpu_records
        return records[0].env_flags if records else frozenset()

    def describe_counts(self, name: str) -> str:
        """Return both counts of a GRES for a message, as in `slurm.conf:9 has gpu:4, and gres.conf has 3`."""
        declared = f"{name}:{self.node.total(name)}"
        return f"{self.node.line.place} has {declared}, and gres.conf has {self.gres[name].listed_count}"

    def _split_multiple_files(self, conf: SlurmConf, release: Release | None) -> None:
        """Read whole cards under MultipleFiles= as File=, where an older Slurm does so and Gres= counts each card.

        Before 23.11, the plugins for shards and MPS make a GPU of each file. Such a node works, by accident.
        """
        has_shared_gres = any(name in conf.gres_types for name in SHARED_GRES)
        if not has_shared_gres or releases.or_assumed(release) >= releases.SHARDS_ON_MULTIPLE_FILES:
            return
        mistaken = [record for record in self.gpu_records if _has_several_cards(record)]
        file_count = sum(len(record.files) for record in self.gpu_records)
        if file_count != self.node.total("gpu"):
            return
        for record in mistaken:
            self.records[self.records.index(record)] = record._replace(is_one_device=False, amount=len(record.files))
            text = f"only Slurm before {releases.SHARDS_ON_MULTIPLE_FILES} takes each of these files for a GPU."
            self.faults.append(record.line.fault("shards-split-gpu", f"{text} Use File=.", WARNING))

    def _merge(self, name: str) -> NodeGres:
        """Fill each entry of Gres= from the lines of its type. Each line is used once, and any excess is dropped."""
        listed = [record for record in self.records if record.name == name]
        listed.sort(key=lambda record: record.line.first_key == "nodename")  # slurmd reads NodeName= lines last
        unused = list(listed)
        merged = []
        for entry in self.node.entries_by_type(name):
            remaining = entry.amount
            for record in list(unused):
                if remaining and _has_type_of(record, entry):
                    amount = min(record.amount, remaining)
                    unused.remove(record)
                    merged.append(_cut_down(record, amount, keeps_type=bool(entry.type)))
                    remaining -= amount
            if remaining:
                merged.append(GresRecord(self.node.line, name, entry.type, remaining))
        return NodeGres(listed, merged)

    def _declared_gpus(self) -> list[Device]:
        """Return a device for each merged GPU. slurmd drops one without a file, unless AutoDetect may find it."""
        gpus: list[Device] = []
        for record in self.gres["gpu"].merged:
            if record.files or self.autodetect:
                gpus += devices_of(record._replace(amount=min(record.amount, MAX_GPUS)))
        return gpus[:MAX_GPUS]


def _has_several_cards(record: GresRecord) -> bool:
    """Return whether a line has MultipleFiles=, and each of the files is that of a whole card."""
    cards = devices_of(record._replace(is_one_device=False))
    return record.is_one_device and len(cards) > 1 and all(card.card_minor is not None for card in cards)


def _has_type_of(record: GresRecord, entry: GresEntry) -> bool:
    """Return whether a line can fill an entry of Gres=. An entry without a type takes lines of any type."""
    return not entry.type or (record.type or "").lower() == entry.type.lower()


def _cut_down(record: GresRecord, amount: int, keeps_type: bool) -> GresRecord:
    """Return a record reduced to `amount`, without the files beyond that count."""
    keeps_all_files = record.is_one_device or amount == record.amount
    files = record.files if keeps_all_files else record.files[:amount]
    return record._replace(amount=amount, files=files, type=record.type if keeps_type else None)


def _dynamic_node(conf: SlurmConf, records: Sequence[GresRecord]) -> NodeLine:
    """Make up a NodeName line for a host that is not in slurm.conf. It declares all that gres.conf lists."""
    gres = tuple(GresEntry(record.name, record.type, record.amount) for record in records)
    return NodeLine(conf.lines[0], sockets=1, cores_per_socket=1, threads=1, cpus=1, gres=gres)
