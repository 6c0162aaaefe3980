"""Read the jobs that a Slurm cluster has run, from `sacct`. Slurm decides whose jobs the caller is shown."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Mapping
from math import ceil

from rverify.base.errors import UnavailableError
from rverify.formats.sacct import SacctJob, parse_sacct
from rverify.formats.sacct_gpu_use import has_figures
from rverify.formats.sacct_history import NodeFacts, history_of
from rverify.formats.sacct_replay import first_host
from rverify.formats.sacct_table import COLUMNS
from rverify.placement.report.history import History, Window
from rverify.plugins.slurm.jobs.nodes import SlurmNode, parse_nodes
from rverify.plugins.slurm.jobs.scontrol import run_client, scontrol
from rverify.plugins.slurm.slurmd.autodetect import is_mig_type
from rverify.plugins.slurm.slurmd.cpu_layout import CpuLayout
from rverify.topology.model import Topology

_TIMEOUT_SECONDS = 600
_EARLIEST_TIME = 86400  # sacct reads the time 0 as "not given"


def read_history(env: Mapping[str, str], window: Window, with_requests: bool, dumps: Mapping[str, Topology]) -> History:
    """Return the jobs that ran within `window`.

    `with_requests` adds what it takes to replay each one. `dumps` has the topologies that are known, by host.
    """
    accounting = parse_sacct(_run_sacct(env, window), "sacct")
    needs_nodes = with_requests or any(map(_needs_node_facts, accounting.jobs))
    nodes = parse_nodes(scontrol(["--all", "show", "node"], env)) if needs_nodes else {}
    facts_by_host = {host: _facts(node, dumps) for host, node in nodes.items()}

    def facts_of(job: SacctJob) -> NodeFacts:
        return facts_by_host.get(first_host(job.hosts), NodeFacts())

    why_unknown = "Their nodes no longer have any"
    return history_of(accounting, window, facts_of, why_unknown, with_requests=with_requests, is_live=True)


def _needs_node_facts(job: SacctJob) -> bool:
    """Return whether a job held shares of a GPU, or has figures for GPUs of an unknown type, which may be MIG."""
    is_untyped = job.held.gpus and not job.held.types
    return bool(job.held.shards or job.held.mps or (is_untyped and any(map(has_figures, job.steps))))


def _facts(node: SlurmNode, dumps: Mapping[str, Topology]) -> NodeFacts:
    """Describe a node. The shares of a GPU are the node's mean, since sacct does not say which GPU a job was on."""
    gpus = node.gres_count("gpu") or 1
    has_mig = any(is_mig_type(entry.type) for entry in node.gres)
    cpus_per_core = _cpus_per_core(node, dumps)
    return NodeFacts(node.gres_count("shard") / gpus, node.gres_count("mps") / gpus, cpus_per_core, has_mig)


def _cpus_per_core(node: SlurmNode, dumps: Mapping[str, Topology]) -> int:
    """Return how many of Slurm's CPUs make one of the node's real cores, or 0 if that is not known."""
    if not CpuLayout(node.sockets, node.cores_per_socket, node.threads).has_only_cpus:
        return node.cpus_per_core
    # Slurm takes each CPU for a core here. Only the hardware tells whether they are threads.
    topology = dumps.get(node.host)
    return ceil(node.cpus / len(topology.cores)) if topology and topology.cores else 0


def _run_sacct(env: Mapping[str, str], window: Window) -> str:
    program = shutil.which("sacct", path=env.get("PATH", os.defpath))
    if program is None:
        raise UnavailableError("there is no `sacct` on PATH")
    # Without --duplicates, sacct hides the earlier runs of a requeued job.
    command = [program, "--allusers", "--duplicates", "--parsable2", "--noconvert", f"--format={COLUMNS}"]
    command.append(f"--starttime={_utc(window.since or 0)}")
    if window.until is not None:
        command.append(f"--endtime={_utc(window.until + 1)}")
    # SACCT_FORMAT and its like would change the output.
    clean_env = {name: value for name, value in env.items() if not name.startswith("SACCT_")}
    clean_env.update(SLURM_TIME_FORMAT="%s", TZ="UTC")
    done = run_client(command, clean_env, _TIMEOUT_SECONDS, "`sacct`")
    if done.returncode or not done.stdout or "error:" in done.stderr:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"`sacct` failed: {last_line or 'no output'}")
    return done.stdout


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(max(seconds, _EARLIEST_TIME)))
