"""The health check and the Prolog. slurmd runs them as root, through scripts that clear the environment.

Only a finding drains a node. A failure of our own is logged, and the exit status is then 0.
"""

from __future__ import annotations

import json
import os
import re
import sys
import syslog
from collections.abc import Mapping, Sequence
from pathlib import Path

from rverify.base.errors import InputError, RverifyError
from rverify.base.files import write_atomic
from rverify.base.text import named_ids, printable
from rverify.binding.nics import MaxHca, parse_max_hca
from rverify.plugins.slurm.config.conf import SlurmConf
from rverify.plugins.slurm.config.hardware import missing_hardware
from rverify.plugins.slurm.config.traps import NodeConfig
from rverify.plugins.slurm.hooks.settings import JOB_MUST_NOT_RUN, HookSettings
from rverify.plugins.slurm.hooks.task_table import task_table
from rverify.plugins.slurm.jobs.scontrol import scontrol
from rverify.plugins.slurm.jobs.step import gpu_files
from rverify.rspec.idset import IdSet
from rverify.topology.live import live_topology
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology, read_xml
from rverify.verify.findings import ERROR, Fault


def run_hook(settings: HookSettings, host: str, job: str | None, job_gpus: str) -> int:
    conf = SlurmConf(settings.conf)
    if host not in conf.nodes or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", host):
        raise InputError(f"{host!r} is not a node in {conf.path}")
    topology = _topology(settings.topology, host)
    config = NodeConfig(conf, host, topology, None)
    faults = [*missing_hardware(config, topology), *_missing_files(config)]
    if any(fault.code == "no-io-devices" for fault in faults):
        raise InputError("hwloc lists no I/O devices here, so the GPUs cannot be checked")
    if faults:
        reason = "rverify: " + " ".join(f"{fault.code}: {fault.detail}" for fault in faults)
        log(f"{host}: {reason}")
        if settings.drain:
            _drain(host, reason, {"PATH": settings.path, "SLURM_CONF": conf.path})
    lines = IdSet.coerce(job_gpus if re.fullmatch(r"[0-9,]{0,1000}", job_gpus) else "", 1024)
    held = IdSet(config.ids[line] if line < len(config.ids) and not config.autodetect else line for line in lines)
    lost = held & IdSet.union(fault.ids for fault in faults if fault.code == "gpu-missing")
    if lost and settings.drain:
        log(f"{host}: job {job} was given {named_ids('GPU', lost)}, so it does not start")
        return JOB_MUST_NOT_RUN
    _write_task_table(settings, topology, conf, host)
    return 0


def log(message: str) -> None:
    syslog.openlog("rverify")
    syslog.syslog(syslog.LOG_ERR, printable(message))
    print(printable(message), file=sys.stderr)


def _topology(path: str | None, host: str) -> Topology:
    if path is None:
        return live_topology(whole_node=True)
    file = os.path.join(path, f"{host}.xml") if os.path.isdir(path) else path
    return parse_topology(read_xml(file), file, include_disallowed=True)


def _missing_files(config: NodeConfig) -> list[Fault]:
    gone = [gpu for gpu in config.gpus if not os.path.exists(gpu.file or "")]
    text = f"the device file {', '.join(gpu.file or '' for gpu in gone)} is gone."
    return [Fault("gpu-missing", ERROR, config.ids_of(gone), text)] if gone else []


def _drain(host: str, reason: str, env: Mapping[str, str]) -> None:
    """An operator's own reason for draining the node stays."""
    if not re.search(r"\sState=\S*(DRAIN|FAIL)", scontrol(["show", "node", host], env)):
        scontrol(["update", f"NodeName={host}", "State=DRAIN", f"Reason={printable(reason)[:1000]}"], env)


def _max_hca(settings: HookSettings) -> MaxHca:
    """The flag, else the policy, else `closest`: exporting the closest NICs is what the TaskProlog is for."""
    if settings.max_hca_per_gpu or not settings.policy:
        return parse_max_hca(settings.max_hca_per_gpu or "closest")
    from rverify.formats.policy_file import load_policy

    policy = load_policy(settings.policy)
    return policy.max_hca_per_gpu if "max_hca_per_gpu" in policy.data else "closest"


def _write_task_table(settings: HookSettings, topology: Topology, conf: SlurmConf, host: str) -> None:
    """All that the TaskProlog needs, so that it parses no XML and asks nobody."""
    table = task_table(topology, gpu_files(topology, conf, host), _max_hca(settings))
    folder = Path(settings.state_dir)
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid() or folder.stat().st_mode & 0o022:
        raise InputError("others can write to this directory, so nothing is put there", str(folder))
    write_atomic(folder / f"{host}.json", json.dumps(table), 0o644)


def main(arguments: Sequence[str]) -> int:
    try:
        path, host, job, job_gpus = [*arguments, "", ""][:4]
        return run_hook(HookSettings.load(path), host, job, job_gpus)
    except Exception as error:
        cause = error if isinstance(error, RverifyError) else repr(error)
        log(f"rverify could not check this node, and drains nothing: {cause}")
        return 0
