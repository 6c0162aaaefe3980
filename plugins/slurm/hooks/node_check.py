"""Compare a node's hardware with what Slurm offers of it, and find the faults for which the node must be drained."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

from rverify.base.errors import InputError
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.driver_faults import driver_failures
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.plugins.slurm.lint.hardware import missing_hardware, unusable_indexes
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.report import DriverReport
from rverify.topology.drivers.states import JOINING_FABRIC, PROHIBITED
from rverify.topology.live import live_topology_from, with_live_state
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology, read_xml
from rverify.verify.findings import ERROR, Fault
from rverify.verify.health import missing_cards, missing_gpus

_LAST_HEALTHY_FILE = "sound"


def node_config(conf: SlurmConf, host: str, dumps: str | None, reports: Sequence[DriverReport]) -> NodeConfig:
    """Match what Slurm's files say of a node with its hardware, whose health is in the drivers' `reports`.

    `dumps` is the --topology of `slurm install`. Without it, the live node is read.
    """
    if dumps is None:
        return NodeConfig(conf, host, live_topology_from(reports, whole_node=True))
    file = os.path.join(dumps, f"{host}.xml") if os.path.isdir(dumps) else dumps
    stored = parse_topology(read_xml(file), file, include_disallowed=True)
    return NodeConfig(conf, host, with_live_state(stored, reports))


class NodeCheck:
    """What one check of a node has found. Make it with the node's files locked.

    Attributes:
        asked_at: when the query of the drivers began, in seconds since 1970.
        findings: the faults that are certain, each as `CODE: sentence`.
        doubts: the failures of drivers that prove neither a fault nor health.
        unusable: Slurm's indexes of the GPUs on which no job may start.
        failed_cards: the ids of the GPUs among those whose card itself has failed.
        silent_vendors: those of the offered GPUs whose driver gave no report, even if only because it is absent.
    """

    def __init__(self, config: NodeConfig, reports: Sequence[DriverReport], files: NodeFiles, asked_at: float) -> None:
        assert config.topology is not None
        self.config = config
        self.asked_at = asked_at
        self._topology = config.topology
        self._files = files

        without_file = IdSet(index for index, gpu in enumerate(config.gpus) if not all(map(os.path.exists, gpu.files)))
        self.findings = self._hardware_findings(without_file)
        self.unusable = without_file | unusable_indexes(config, self._topology)
        self.failed_cards = config.ids_at(self.unusable) - self._merely_unavailable()

        offered = [gpu for gpu in self._topology.gpus if gpu.id in config.offered]
        answered = {report.vendor for report in reports if not report.failure}
        self.silent_vendors = {gpu.vendor for gpu in offered} - answered
        self.doubts: list[str] = []
        for failure in driver_failures(reports, offered, files, asked_at):
            if failure.is_broken:
                self.findings.append(str(failure))
                ids = IdSet(gpu.id for gpu in offered if gpu.vendor == failure.vendor)
                self.unusable |= IdSet(index for index, match in enumerate(config.matches) if match.ids & ids)
            else:
                self.doubts.append(str(failure))
        if config.has_missing_gpu and any(report.failure for report in reports):
            self.doubts.append("Slurm offers a GPU that may show once every driver answers.")

    def save_as_last_healthy(self) -> None:
        """Store the topology, so that a later check can name a card that has gone."""
        self._files.write(_LAST_HEALTHY_FILE, json.dumps(self._topology.to_dict()))

    def _hardware_findings(self, without_file: IdSet) -> list[str]:
        faults = [fault for fault in missing_hardware(self.config, self._topology) if fault.severity == ERROR]
        if without_file:
            faults.append(self._missing_file_fault(without_file))
        codes = {fault.code for fault in faults}
        if "no-io-devices" in codes:
            raise InputError("hwloc lists no I/O devices here, so the GPUs cannot be checked")
        gone = self._cards_that_are_gone() if "gpu-missing" in codes else []
        return gone + [f"{fault.code}: {fault.detail.splitlines()[0]}" for fault in faults]

    def _missing_file_fault(self, indexes: IdSet) -> Fault:
        files = [file for index in indexes for file in self.config.gpus[index].files]
        absent = dict.fromkeys(file for file in files if not os.path.exists(file))
        return Fault("gpu-missing", ERROR, self.config.ids_at(indexes), f"the device file {', '.join(absent)} is gone.")

    def _cards_that_are_gone(self) -> list[str]:
        """Name the cards that have gone since the node was last healthy.

        Later cards take the id and the device file of one that goes, so the faults alone name the wrong card.
        """
        try:
            last_healthy = Topology.from_dict(json.loads(self._files.path(_LAST_HEALTHY_FILE).read_bytes()))
        except (OSError, ValueError):
            return []
        return [f"gpu-missing: {card}." for card in missing_cards(missing_gpus(last_healthy, self._topology))]

    def _merely_unavailable(self) -> IdSet:
        """Return the GPUs that wait for the fabric manager, as after each boot, or that an admin has locked."""
        gpus = self._topology.gpus
        return IdSet(gpu.id for gpu in gpus if (gpu.problem or "").startswith((JOINING_FABRIC, PROHIBITED)))
