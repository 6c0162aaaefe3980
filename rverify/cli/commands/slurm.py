"""`rverify slurm`."""

from __future__ import annotations

import os
import re

import click

from rverify.base.errors import InputError
from rverify.base.files import read_text, source_name
from rverify.base.text import quoted
from rverify.binding.devices import device_files
from rverify.binding.nics import MaxHca
from rverify.cli.commands.installing import install_options, put_files
from rverify.cli.options.common import PATH, Parsed, json_option, output_option, write_output
from rverify.cli.options.inputs import topologies_or_live, topology_or_live
from rverify.cli.options.policy import MAX_HCA, PolicyFlags, policy_options, warn
from rverify.cli.render.terminal import echo_json, finish_with_report
from rverify.placement.model.policy import parse_hosts
from rverify.plugins.slurm.config.conf import SlurmConf, find_conf, gpu_ids
from rverify.plugins.slurm.config.gres_conf import gres_conf, kind_of
from rverify.plugins.slurm.config.lint import lint
from rverify.plugins.slurm.hooks.install import hook_files, require_hooks_can_import
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.jobs.records import parse_job_records
from rverify.plugins.slurm.jobs.scontrol import DEFAULT_TIMEOUT
from rverify.plugins.slurm.jobs.to_r import VIA, Site, live_r, records_as_r, select
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.resource_set import ResourceSet
from rverify.topology.model import Gpu, Topology

_DEFAULTS = HookSettings()


def _version(text: str) -> tuple[int, int]:
    found = re.search(r"([0-9]{2})\.([0-9]{1,2})", text)
    if not found:
        raise InputError(f"expected a release such as 24.11, not {quoted(text)}")
    return int(found[1]), int(found[2])


def _conf_path(given: str | None) -> str:
    path = given or find_conf(os.environ)
    if path is None:
        raise click.UsageError("no slurm.conf was found; name it, or set SLURM_CONF")
    return os.path.join(path, "slurm.conf") if os.path.isdir(path) else path


@click.group("slurm")
def slurm_command() -> None:
    """Configure and verify Slurm, and put the hooks in place."""


@slurm_command.command("gres-conf")
@click.argument("xml", type=PATH, required=False)
@policy_options
@click.option("--numa-as-socket", is_flag=True, help="For SlurmdParameters=numa_node_as_socket.")
@click.option("--hosts", type=Parsed("hostlist", parse_hosts), help="Start each line with NodeName= for these nodes.")
@output_option
@json_option
def gres_conf_command(
    xml: str | None, flags: PolicyFlags, numa_as_socket: bool, hosts: Hostlist | None, output: str | None, as_json: bool
) -> None:
    """Print gres.conf for a topology and a policy.

    Comments give the lines that slurm.conf and cgroup.conf need. What Slurm cannot do is named on stderr.

    \b
    Example:
      rverify slurm gres-conf --gpus 0,1,2 --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority
    """
    topology = topology_or_live(xml)
    policy = flags.resolve([topology])
    if hosts and any(len({rule.applies_to(host) for host in hosts}) > 1 for rule in policy.nodes):
        raise click.UsageError("the policy treats some of --hosts differently; run this once for each group of them")
    kind = kind_of(topology, policy, hosts[0] if hosts else topology.host or "node0")
    files = None if xml else device_files(topology)
    result = gres_conf(kind, str(hosts) if hosts else None, numa_as_socket=numa_as_socket, files=files)
    warn(result.warnings)
    if as_json:
        echo_json(result._asdict())
    else:
        write_output(result.text(), output)


@slurm_command.command("lint")
@click.argument("slurm_conf", type=PATH, required=False)
@click.option("--topology", type=PATH, metavar="XML|DIR", help="Compare with this hardware too.")
@policy_options
@click.option("--slurm-version", type=Parsed("release", _version), help="Judge for this release. Default: for any.")
@json_option
def lint_command(
    slurm_conf: str | None,
    topology: str | None,
    flags: PolicyFlags,
    slurm_version: tuple[int, int] | None,
    as_json: bool,
) -> None:
    """Find GPU faults in slurm.conf and in the gres.conf and cgroup.conf beside it.

    \b
    Example:
      rverify slurm lint /etc/slurm/slurm.conf --topology xml-dir/ --policy policy.yaml
    """
    conf = SlurmConf(_conf_path(slurm_conf))
    cluster = topologies_or_live(topology) if topology else None
    policy = None
    if flags.given:
        known = (
            [cluster] if isinstance(cluster, Topology) else list(cluster.values()) if cluster else [_as_listed(conf)]
        )
        policy = flags.resolve(known)
    finish_with_report(lint(conf, cluster, policy, slurm_version), as_json)


def _as_listed(conf: SlurmConf) -> Topology:
    hosts = {conf.gres_key(host): host for host in conf.nodes}.values()
    ids = {id_ for host in hosts for id_ in gpu_ids(conf.devices(host, "gpu"))}
    return Topology(None, (), tuple(Gpu(id_, id_, "unknown") for id_ in sorted(ids)))


@slurm_command.command("to-r")
@click.argument("job_id", metavar="[JOBID]", required=False)
@click.option("--via", type=click.Choice(VIA), default="auto", help="How to ask. Default: pyslurm where it can answer.")
@click.option("--timeout", type=click.FloatRange(0.1), default=DEFAULT_TIMEOUT, metavar="SECONDS", help="Default: 10.")
@click.option("--from", "saved", type=PATH, metavar="FILE", help="Read saved `scontrol show job -d` output.")
@click.option("--conf", type=PATH, metavar="FILE", help="With --from: the slurm.conf of that cluster.")
@click.option("--threads-per-core", type=click.IntRange(1), help="With --from, in place of --conf.")
@json_option
def to_r_command(
    job_id: str | None,
    via: str,
    timeout: float,
    saved: str | None,
    conf: str | None,
    threads_per_core: int | None,
    as_json: bool,
) -> None:
    """Print a Slurm allocation as R.

    JOBID is 123, an array task 123_4, or a component 123+1. Default: the job that this runs in.

    \b
    Examples:
      rverify slurm to-r 123 | rverify check - --topology node.xml
      rverify slurm to-r --from job.txt --threads-per-core 2
    """
    if saved:
        r = _saved_r(saved, job_id, SlurmConf(_conf_path(conf)) if conf else None, threads_per_core)
    elif job_id or "SLURM_JOB_ID" in os.environ:
        r = live_r(job_id or os.environ["SLURM_JOB_ID"], os.environ, via=via, timeout=timeout, own_record=not job_id)
    else:
        raise click.UsageError("give a JOBID, or --from FILE")
    echo_json(r.to_dict())


def _saved_r(path: str, job_id: str | None, conf: SlurmConf | None, threads: int | None) -> ResourceSet:
    records = parse_job_records(read_text(path), source_name(path))
    components = [record for record in records if record.label.startswith(f"{job_id}+")]
    records = select(components, None) if components else select(records, job_id)
    hosts = [host for record in records for node in record.nodes for host in node.hosts]
    known = {host: node.threads for host, node in conf.nodes.items()} if conf else {}
    if not threads and set(hosts) - set(known):
        raise click.UsageError("CPU_IDs count threads; give --threads-per-core, or a --conf that has the job's nodes")
    return records_as_r(records, Site({host: threads or known[host] for host in hosts}, conf))


@slurm_command.command("install")
@click.argument("slurm_conf", type=PATH, required=False)
@click.option("--topology", type=PATH, metavar="XML|DIR", help="Have the hooks read this, not the live node.")
@click.option("--policy", type=PATH, metavar="FILE", help="Have the hooks take max_hca_per_gpu from this.")
@click.option("--max-hca-per-gpu", type=MAX_HCA, help="The NICs that the TaskProlog exports. Default: closest.")
@click.option("--warn-only", is_flag=True, help="Log findings, and drain nothing.")
@click.option("--timeout", type=click.IntRange(1), default=_DEFAULTS.timeout, metavar="SECONDS", help="Default: 30.")
@click.option(
    "--state-dir", type=PATH, default=_DEFAULTS.state_dir, metavar="DIR", show_default=True, help="On each node."
)
@click.option("--log", type=PATH, default=_DEFAULTS.log, metavar="FILE", show_default=True, help="On each node.")
@install_options
def install_command(
    slurm_conf: str | None,
    topology: str | None,
    policy: str | None,
    max_hca_per_gpu: MaxHca | None,
    warn_only: bool,
    timeout: int,
    state_dir: str,
    log: str,
    dry_run: bool,
    uninstall: bool,
    as_json: bool,
) -> None:
    """Put the health check, the Prolog and the TaskProlog in place.

    Scripts that slurm.conf already names keep running.

    \b
    Example:
      rverify slurm install /etc/slurm/slurm.conf --dry-run
    """
    if topology:
        topologies_or_live(topology)
    if policy:
        PolicyFlags(policy, None, None, None, None, None).resolve([])
    settings = HookSettings(
        state_dir=os.path.abspath(state_dir),
        log=os.path.abspath(log),
        topology=topology and os.path.abspath(topology),
        policy=policy and os.path.abspath(policy),
        max_hca_per_gpu=max_hca_per_gpu,
        drain=not warn_only,
        timeout=timeout,
    )
    if not uninstall:
        require_hooks_can_import()
    files = hook_files(_conf_path(slurm_conf), None if uninstall else settings)
    put_files(files, dry_run, as_json, "Copy these files to every node, and then run: scontrol reconfigure")
