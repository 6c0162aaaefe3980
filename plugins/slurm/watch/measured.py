"""Add what this machine's GPU drivers measure to `status`, where it is one of the cluster's nodes."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterator, Mapping

from rverify.base.errors import RverifyError
from rverify.placement.model.conditions import condition_of
from rverify.placement.model.node import Measured
from rverify.placement.report.records import GpuStatus, Status
from rverify.plugins.slurm.jobs.cluster import ClusterState
from rverify.topology.drivers import processes, readings
from rverify.topology.drivers.query import query_drivers
from rverify.topology.drivers.report import GpuUsage
from rverify.topology.drivers.usage import gpu_processes
from rverify.topology.live import live_topology_from
from rverify.topology.model import Topology

_JOB_IN_CGROUP = re.compile(r"/job_([0-9]+)(?:/|$)")
_JOB_IN_TITLE = re.compile(r"slurmstepd: \[([0-9]+)[.+ \]]")  # slurmstepd: [123.batch]


class LocalReadings:
    """One query of this machine's drivers. On a machine that is not a node with GPUs, no driver is asked.

    `topologies` has this machine's hardware under its name in Slurm, if a driver answered. Status must be made from
    that, since a dump from `lstopo` only guesses which card a device file is.
    """

    def __init__(self, state: ClusterState, env: Mapping[str, str], dumps: Mapping[str, Topology]) -> None:
        self._label_by_id = {job.id: job.label for job in state.running}
        hosts = _local_hosts(state, env)
        self._reports = query_drivers() if hosts else ()
        self._problems = [f"the {report.vendor} driver {report.failure}" for report in self._reports if report.failure]
        self.topologies: dict[str, Topology] = {}
        if len(self._problems) < len(self._reports):
            try:
                self.topologies = {host: self._topology(dumps.get(host)) for host in hosts}
            except RverifyError as error:  # the rest of the status is still of use
                self._problems.append(str(error))

    def added_to(self, status: Status) -> Status:
        """Return a status with the readings of this machine's GPUs, and with a warning if some cannot be had."""
        use_by_gpu = {}
        for host, topology in self.topologies.items():
            for gpu_id, device in readings.read_gpus(topology, self._reports).items():
                use_by_gpu[host, gpu_id] = device.use
        gpus = []
        for gpu in status.gpus:
            use = use_by_gpu.get((gpu.host, gpu.id))
            is_matched = gpu.pci or gpu.uuid  # else its id is only Slurm's index
            gpus.append(self._with_use(gpu, use) if use and is_matched else gpu)
        warnings = [f"GPUs of this node are not measured: {problem}" for problem in self._problems]
        return status._replace(gpus=gpus, warnings=[*status.warnings, *warnings])

    def _topology(self, dump: Topology | None) -> Topology:
        """Return the dump if the drivers made it here, since its ids outlast a lost card, and else the live node."""
        if dump and readings.is_this_machine(dump, self._reports) and any(gpu.device_files for gpu in dump.gpus):
            return dump
        return live_topology_from(self._reports, whole_node=True)

    def _with_use(self, gpu: GpuStatus, use: GpuUsage) -> GpuStatus:
        """Add a GPU's reading, and the memory on it that none of its jobs accounts for."""
        on_gpu = gpu_processes(use, self._jobs_of)
        # A job that Slurm does not list as running here may still hold the GPU: it is suspended, ending or private.
        listed = set(self._label_by_id.values())
        unlisted = [job for process in on_gpu for job in process.jobs if job not in listed]
        holders = dict.fromkeys([*gpu.jobs, *unlisted], 0)  # Slurm books no GPU memory
        condition = condition_of(None, Measured(use.memory, use.utilization), on_gpu, holders)
        return gpu._replace(
            measured=condition.measured, foreign_memory=condition.foreign_memory, foreign_pids=condition.foreign_pids
        )

    def _jobs_of(self, pid: int) -> Iterator[str]:
        """Yield the job that a process runs in, by its cgroup or else by the slurmstepd above it."""
        found = [_JOB_IN_CGROUP.search(line) for line in processes.cgroups(pid)]
        found += [_JOB_IN_TITLE.match(" ".join(processes.arguments(above))) for above in processes.ancestry(pid)]
        for match in filter(None, found):
            yield self._label_by_id.get(match[1], match[1])


def _local_hosts(state: ClusterState, env: Mapping[str, str]) -> list[str]:
    """Return this machine's names in Slurm, if it has GPUs there. It has several only if it runs several slurmd."""
    hostname = socket.gethostname().partition(".")[0]
    nodes = [node for node in state.nodes.values() if hostname in (node.host, node.hostname.partition(".")[0])]
    # An environment may have come from another machine, so SLURMD_NODENAME only chooses among these.
    named = [node for node in nodes if node.host == env.get("SLURMD_NODENAME")]
    return [node.host for node in named or nodes if node.gres_count("gpu")]
