"""Serve `status`, `why` and `usage` for a Slurm cluster. Refuse any change, and name the `scontrol` command for it."""

from __future__ import annotations

import os
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping
from shlex import join
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.records import to_json
from rverify.base.text import quoted
from rverify.formats.messages import Json, write_why
from rverify.placement.report.history import History, Window
from rverify.placement.report.overview import Overview, metrics_of, overview_of
from rverify.placement.report.records import Status
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf, find_conf
from rverify.plugins.slurm.hooks.wiring import readable_topology
from rverify.plugins.slurm.jobs.cluster import ClusterState
from rverify.plugins.slurm.jobs.to_r import by_host
from rverify.plugins.slurm.watch.history import read_history
from rverify.plugins.slurm.watch.measured import LocalReadings
from rverify.plugins.slurm.watch.reporter import SlurmReporter
from rverify.topology.directory import TopologyDirectory
from rverify.topology.reader import load_topology
from rverify.verify.check import Topologies

_SYSTEM_FLUX_SOCKET = "/run/flux/local"


def slurm_manages_cluster(env: Mapping[str, str]) -> bool:
    """Tell whether Slurm, and not a system instance of Flux, runs this cluster. An installed `flux` proves nothing."""
    return "SLURM_JOB_ID" in env or (find_conf(env) is not None and not os.path.exists(_SYSTEM_FLUX_SOCKET))


class _Snapshot(NamedTuple):
    reporter: SlurmReporter
    local_readings: LocalReadings


class SlurmService:
    """The backend of `status`, `why` and the other operator's commands under Slurm. Slurm's clients run in `env`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def ask(self, question: str, arguments: Json) -> Json:
        """Answer a question, such as "status" or "why", from a new snapshot of the cluster."""
        hosts = arguments.get("hosts")
        max_jobs = arguments.get("max_jobs")
        reply: Json
        if question == "status":
            reply = to_json(self._status(hosts, max_jobs))
        elif question == "overview":
            reply = to_json(_overview(self._status(hosts, max_jobs), max_jobs))
        elif question == "figures":
            reply = to_json(metrics_of(self._status(hosts, None)))
        elif question == "why":
            reply = write_why(self._snapshot().reporter.why(arguments["job"]))
        elif question == "topology":
            reply = self._snapshot().reporter.nodes(arguments["host"])[0].topology.to_dict()
        elif question == "draining":
            reply = {"jobs": [label for usage in self._snapshot().reporter.nodes(hosts) for label in usage.held]}
        else:
            raise InputError(f"Slurm cannot answer {quoted(question)}")
        return reply

    def command(self, name: str, arguments: Json) -> Json:
        """Refuse a command such as "drain", with an error that names the `scontrol` command to use."""
        raise InputError(f"rverify only watches Slurm. {_advice(name, arguments)}")

    def move(self, arguments: Json) -> Json:
        """Refuse to move a job, as `command` does."""
        return self.command("move", arguments)

    def events(self, follow: bool) -> Iterator[Json]:
        """Refuse, since Slurm has no stream of events."""
        raise InputError("Slurm tells rverify nothing of its decisions. For past jobs, run: sacct")

    def history(self, window: Window, with_requests: bool) -> History:
        """Return the jobs that ran within `window`, from Slurm's accounting."""
        path = find_conf(self._env) if with_requests else None
        dumps = by_host(_topologies_of_hooks(SlurmConf(path)) if path else None)
        return read_history(self._env, window, with_requests, dumps)

    def _status(self, hosts: str | None, max_jobs: int | None) -> Status:
        reporter, local_readings = self._snapshot()
        return local_readings.added_to(reporter.status(hosts, max_jobs))

    def _snapshot(self) -> _Snapshot:
        path = find_conf(self._env)
        conf = SlurmConf(path) if path else None
        state = ClusterState.query(self._env)
        dumps = by_host(_topologies_of_hooks(conf) if conf else None)
        local_readings = LocalReadings(state, self._env, dumps)
        topologies = ChainMap(local_readings.topologies, dumps)  # type: ignore[arg-type]  # it is only read
        return _Snapshot(SlurmReporter(state, conf, topologies, time.time()), local_readings)


def _overview(status: Status, max_rows: int | None) -> Overview:
    """Condense a status as usual, but list the measured GPUs, which are this node's, however large the cluster is."""
    overview = overview_of(status, max_rows)
    listed = {(gpu.rank, gpu.id) for gpu in overview.status.gpus}
    gpus = [gpu for gpu in status.gpus if gpu.measured or (gpu.rank, gpu.id) in listed]
    return overview._replace(status=overview.status._replace(gpus=gpus))


def _topologies_of_hooks(conf: SlurmConf) -> Topologies:
    path = readable_topology(conf)
    if path is None:
        return None
    return TopologyDirectory(path) if os.path.isdir(path) else load_topology(path)


def _advice(name: str, arguments: Json) -> str:
    """Return the sentence that says how to do one of rverify's commands with `scontrol`."""
    job = arguments.get("job") or "JOB"
    hosts = arguments.get("hosts") or "HOSTS"
    reason = arguments.get("reason") or "REASON"
    pin = ["update", f"JobId={job}", f"ReqNodeList={hosts}"]
    words_by_command = {
        "drain": ["update", f"NodeName={hosts}", "State=DRAIN", f"Reason={reason}"],
        "undrain": ["update", f"NodeName={hosts}", "State=RESUME"],
        "pause": ["update", "PartitionName=PARTITION", "State=DOWN"],
        "resume": ["update", "PartitionName=PARTITION", "State=UP"],
        "hold": ["hold", job],
        "release": ["release", job],
        "pin": pin,
        "move": pin,
    }
    words = words_by_command.get(name, ["reconfigure"])
    lead_by_command = {
        "set": "Change the policy, write the files with `rverify slurm gres-conf`, and then run",
        "move": "After `scontrol requeuehold`, run",
    }
    lead = lead_by_command.get(name, "Run")
    caveat = "It takes whole nodes, not single GPUs. " if arguments.get("gpus") else ""
    return f"{caveat}{lead}: {join(['scontrol', *words])}"
