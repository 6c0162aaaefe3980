"""The commands `rverify slurm lint`, which checks Slurm's files, and `audit`, which also checks the running cluster."""

from __future__ import annotations

import os

import click

from rverify.base.text import plural
from rverify.cli.commands.slurm.options import conf_path, timeout_option, version_option
from rverify.cli.options.common import PATH, json_option
from rverify.cli.options.inputs import topologies_or_live
from rverify.cli.options.policy import PolicyFlags, policy_options
from rverify.cli.render.terminal import finish_with_report
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.audit import audit, lint_with_hooks
from rverify.plugins.slurm.conf.installed import installed_release
from rverify.plugins.slurm.conf.releases import ASSUMED, Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.wiring import stored_topology
from rverify.plugins.slurm.jobs.cluster import ClusterState
from rverify.plugins.slurm.lint.policy_match import placeholder_topology
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology
from rverify.verify.check import Topologies

_LINT_SCOPE = "lint judges only what concerns GRES and the hooks; Slurm may refuse other settings"
_SETTINGS_BY_RELEASE = {"selecttypeparameters", "taskplugin", "slurmctldparameters"}
_topology_option = click.option(
    "--topology", type=PATH, metavar="XML|DIR", help="Also compare with the hardware in these dumps."
)


@click.command("lint")
@click.argument("slurm_conf", type=PATH, required=False)
@_topology_option
@policy_options
@version_option(
    f"Check against this release. Default: {ASSUMED}, and the installed one for SelectTypeParameters, Links= and"
    " locality."
)
@json_option
def lint_command(
    slurm_conf: str | None, topology: str | None, flags: PolicyFlags, slurm_version: Release | None, as_json: bool
) -> None:
    """Find GPU faults in slurm.conf and in the gres.conf and cgroup.conf beside it.

    It judges only what concerns GRES and rverify's hooks. Slurm may still refuse another setting.

    \b
    Example:
      rverify slurm lint /etc/slurm/slurm.conf --topology xml-dir/ --policy policy.yaml
    """
    conf = SlurmConf(conf_path(slurm_conf))
    hardware = topologies_or_live(topology) if topology else None
    policy = _given_policy(flags, conf, hardware)
    # Finding the installed release starts a program, so do it only where a check depends on it.
    needs_installed = not slurm_version and (policy or _depends_on_release(conf))
    installed = installed_release(os.environ) if needs_installed else None
    report = lint_with_hooks(conf, hardware, policy, slurm_version, installed)
    if not as_json:
        click.echo(_LINT_SCOPE)
    finish_with_report(report, as_json, scope=_LINT_SCOPE)


@click.command("audit")
@click.argument("slurm_conf", type=PATH, required=False)
@_topology_option
@policy_options
@timeout_option
@json_option
def audit_command(
    slurm_conf: str | None, topology: str | None, flags: PolicyFlags, timeout: float, as_json: bool
) -> None:
    """Check the configuration, every node and every running job of a live cluster.

    It sends the controller two queries, and changes nothing. Exits 1 on an error.

    \b
    Example:
      rverify slurm audit --topology xml-dir/
    """
    conf = SlurmConf(conf_path(slurm_conf))
    topology = topology or stored_topology(conf)
    hardware = topologies_or_live(topology) if topology else None
    policy = _given_policy(flags, conf, hardware)
    state = ClusterState.query({**os.environ, "SLURM_CONF": os.path.abspath(conf.path)}, timeout)
    if not as_json:
        hint = "" if topology else "; with --topology, also against the hardware"
        click.echo(f"checked {plural(len(state.nodes), 'node')} and {plural(len(state.running), 'running job')}{hint}")
    finish_with_report(audit(state, conf, hardware, policy), as_json)


def _given_policy(flags: PolicyFlags, conf: SlurmConf, hardware: Topologies) -> Policy | None:
    """Return the policy of the command line, if it gives one. Without hardware, GPU ids come from gres.conf."""
    if not flags.given:
        return None
    if hardware is not None:
        return flags.resolve([hardware] if isinstance(hardware, Topology) else hardware.values())
    host_by_node_type = {(id(node), conf.gres_line_indexes(host)): host for host, node in conf.nodes.items()}
    gpu_ids = IdSet.union(NodeConfig(conf, host).offered for host in host_by_node_type.values())
    return flags.resolve([placeholder_topology(gpu_ids)])


def _depends_on_release(conf: SlurmConf) -> bool:
    """Return whether the files have a setting that is checked against the installed release."""
    has_links = any(line.record and line.record.links for line in conf.gres_lines)
    return has_links or bool(conf.settings.keys() & _SETTINGS_BY_RELEASE)
