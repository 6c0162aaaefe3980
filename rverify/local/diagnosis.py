"""Tell `doctor` and `check` what a state directory knows of the machine, and have it forget removed cards."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import RverifyError
from rverify.local.ledger.admin import forget_removed_cards, view_as_stored, view_with_reports
from rverify.local.ledger.ledger import Ledger
from rverify.local.machine.tracing import MANAGER_PROCESSES
from rverify.local.store.directory import StateDirectory
from rverify.local.store.locations import default_state_dir
from rverify.local.store.stored_node import StoredNode
from rverify.placement.report.use_findings import UseFinding, use_findings
from rverify.topology.drivers import processes
from rverify.topology.drivers.readings import is_this_machine, read_gpus
from rverify.topology.drivers.report import DriverReport
from rverify.topology.drivers.usage import MemoryAttribution, attribute_memory, gpu_processes
from rverify.topology.model import Topology
from rverify.verify.health import CardRecord

_ANY_JOB = "any"  # a placeholder job id: `doctor` asks only whether a process belongs to a job, not to which
_LAUNCHERS = (*MANAGER_PROCESSES, "rverify")


class _RunningJobs(NamedTuple):
    supervisors: Container[int] = ()
    gpu_identities: Container[object] = ()


def stored_topology(state_dir: Path, reports: Sequence[DriverReport]) -> Topology | None:
    """Return this machine as a state directory has stored it, or None if it has not, or cannot be read."""
    node = _stored_node(state_dir)
    if node and (node.discovered or is_this_machine(node.topology, reports)):
        return node.topology
    return None


def card_records(state_dir: Path, reports: Sequence[DriverReport]) -> list[CardRecord]:
    """Return what a state directory knows of the cards that this machine has had, the latest first."""
    node = _stored_node(state_dir)
    if node is None:
        return []
    option = "" if state_dir == default_state_dir(os.environ) else f" --state-dir {shlex.quote(str(state_dir))}"
    forget = f"rverify doctor --forget-removed{option}"
    records = []
    if topology := stored_topology(state_dir, reports):
        renew = forget if node.discovered else f"repeat `rverify init{option}` with a new dump as --topology"
        records.append(CardRecord(str(state_dir), _without_unused(topology, reports), renew))
    if node.removed:
        records.append(CardRecord(str(state_dir), _without_unused(node.removed, reports), forget))
    return records


def forget_removed(state_dir: Path, present: Topology) -> None:
    """Have a state directory forget the cards that the machine no longer has. One that stores none is left alone."""
    if _stored_node(state_dir):
        forget_removed_cards(Ledger(StateDirectory(state_dir)), StoredNode.just_discovered(present))


def _without_unused(topology: Topology, reports: Sequence[DriverReport]) -> Topology:
    """Leave out the cards that are still in the machine and have another use now, such as a virtual machine's."""
    unused = {card.pci for report in reports for card in report.unused}
    return replace(topology, gpus=tuple(gpu for gpu in topology.gpus if gpu.pci not in unused))


def _stored_node(state_dir: Path) -> StoredNode | None:
    with contextlib.suppress(RverifyError, OSError):
        return StateDirectory(state_dir).json_files.read_setup().node
    return None


def attribute_gpu_memory(
    state_dir: Path, node: Topology, reports: Sequence[DriverReport]
) -> dict[int, MemoryAttribution]:
    """Split each GPU's used memory between jobs and other processes. Jobs of any ledger, Slurm or Flux count."""
    running = _running_jobs(state_dir, reports)
    by_gpu = {}
    for gpu_id, device in read_gpus(node, reports).items():
        if not device.use:
            continue
        on_gpu = gpu_processes(device.use, partial(_jobs_of_process, running.supervisors))
        has_a_job = any(process.jobs for process in on_gpu) or node.gpu(gpu_id).identity in running.gpu_identities
        by_gpu[gpu_id] = attribute_memory(device.use.memory, on_gpu, {_ANY_JOB: 0} if has_a_job else {})
    return by_gpu


def findings_of_running_jobs(state_dir: Path, reports: Sequence[DriverReport]) -> list[UseFinding]:
    """Return how the jobs of a state directory use the GPUs otherwise than they booked."""
    if stored_topology(state_dir, reports) is None:
        return []
    try:
        view = view_with_reports(Ledger(StateDirectory(state_dir)), reports)
    except (RverifyError, OSError):
        return []
    uses = view.uses
    return [finding for job in view.jobs for finding in use_findings(job, uses.get(job.id, {}), view.policy.enforce)]


def _running_jobs(state_dir: Path, reports: Sequence[DriverReport]) -> _RunningJobs:
    topology = stored_topology(state_dir, reports)
    if topology is None:
        return _RunningJobs()
    try:
        directory = StateDirectory(state_dir)
        view = view_as_stored(Ledger(directory))
        liveness = directory.liveness()
        alive = [job for job in view.running.values() if liveness.is_alive(job.id)]
        identities = {topology.gpu(gpu_id).identity for job in alive for gpu_id in job.grants[0].gpus}
    except (RverifyError, OSError):
        return _RunningJobs()
    return _RunningJobs(set(view.supervisors.values()), identities)


def _jobs_of_process(supervisors: Container[int], pid: int) -> Iterator[str]:
    """Yield the placeholder job if a process descends from a job's supervisor or from a launcher."""
    if any(ancestor in supervisors or processes.name(ancestor) in _LAUNCHERS for ancestor in processes.ancestry(pid)):
        yield _ANY_JOB
