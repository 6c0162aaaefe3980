"""The command `rverify slurm gres-conf`, which prints a cluster's GPU configuration or merges it into its files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import click

from rverify.base.errors import InputError
from rverify.base.text import printable
from rverify.cli.commands.installing import change_files, changes_as_json, dry_run_option, echo_changes
from rverify.cli.commands.slurm.options import version_option
from rverify.cli.options.common import PATH, Parsed, json_option, output_option, write_output
from rverify.cli.options.inputs import topologies_or_live
from rverify.cli.options.policy import PolicyFlags, policy_options, warn
from rverify.cli.render.terminal import echo_json
from rverify.placement.model.policy import Policy, parse_hosts
from rverify.plugins.slurm.conf.installed import installed_release
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import find_conf
from rverify.plugins.slurm.generate.cluster_conf import ClusterConf, Options
from rverify.plugins.slurm.generate.gres_conf import GresConf
from rverify.plugins.slurm.generate.site.records import NODES_FILE
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.hooks.submission.state import state_path
from rverify.rspec.hostlist import Hostlist
from rverify.topology.model import Topology


@click.command("gres-conf")
@click.argument("xml", metavar="[XML|DIR]", type=PATH, required=False)
@policy_options
@click.option(
    "--numa-as-socket", is_flag=True, help="Make each NUMA node a socket, with SlurmdParameters=numa_node_as_socket."
)
@click.option(
    "--autodetect/--no-autodetect",
    default=None,
    help="Have AutoDetect on, which Slurm's GPU accounting needs. Slurm then orders the GPUs, not the policy."
    " Default: off, unless an earlier run turned it on.",
)
@click.option(
    "--hosts", type=Parsed("hostlist", parse_hosts), help="The nodes that XML describes, or the nodes to take from DIR."
)
@click.option(
    "--output-dir", type=PATH, metavar="DIR", help=f"The folder of slurm.conf. Update gres.conf and {NODES_FILE} there."
)
@version_option("Write for this release. Default: the one that is installed.")
@dry_run_option
@output_option
@json_option
def gres_conf_command(
    xml: str | None,
    flags: PolicyFlags,
    numa_as_socket: bool,
    autodetect: bool | None,
    hosts: Hostlist | None,
    output_dir: str | None,
    slurm_version: Release | None,
    dry_run: bool,
    output: str | None,
    as_json: bool,
) -> None:
    """Write gres.conf from the hardware and a policy.

    The hardware is this node's, or that of one dump, or that of a directory of HOST.xml dumps. The command also prints
    the lines that slurm.conf and cgroup.conf need, merged with their present values, but never changes those two
    files. With --output-dir it keeps the site's other lines, and backs up each file that it changes. Warnings on stderr
    name the parts of the policy that Slurm cannot follow.

    \b
    Examples:
      rverify slurm gres-conf --gpus 0,1,2 --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority
      rverify slurm gres-conf dumps/ --policy policy.yaml --output-dir /etc/slurm --dry-run
    """
    if output and output_dir:
        raise click.UsageError("give --output or --output-dir, not both")
    dumps = topologies_or_live(xml)
    topologies = [dumps] if isinstance(dumps, Topology) else _topologies_by_host(dumps, hosts).values()
    policy = flags.resolve(topologies)
    options = Options(slurm_version or installed_release(os.environ), numa_as_socket, autodetect=autodetect)
    if output_dir:
        site = SiteConf(os.path.join(output_dir, "slurm.conf"))
        _update_files(site, ClusterConf(_topologies_by_host(dumps, hosts), policy, site, options), dry_run, as_json)
        return
    result = _lines_to_print(dumps, hosts, policy, options)
    warn(result.warnings)
    text = json.dumps(result._asdict(), indent=2) + "\n" if as_json else result.text()
    _write_text(text, output, dry_run)


def _write_text(text: str, output: str | None, dry_run: bool) -> None:
    """Write to stdout, or to the file of --output. A file that exists and is not empty is backed up first."""
    if output and output != "-" and os.path.isfile(output):
        path = Path(output)
        (change,) = change_files({path: text}, dry_run, unchanged={path: ""})
        if change.backup or dry_run:
            echo_changes([change], dry_run)
    else:
        # A comment from the site's files may hold bytes that are not UTF-8.
        write_output(text.encode(errors="replace").decode(), None if dry_run else output)


def _update_files(site: SiteConf, cluster: ClusterConf, dry_run: bool, as_json: bool) -> None:
    """Write the site's files, and print what changed and what the admin must still edit."""
    files, steps, warnings = cluster.merge_into_site_files()
    changes = change_files(files, dry_run, unchanged={})
    if state_path(site).exists() and any(change.action != "keep" for change in changes):
        fix = "After these edits, run `rverify slurm install --job-submit` again"
        warnings.append(f"the submission plugin still has the old GPUs and shards. {fix}")
    warn(warnings)
    if as_json:
        echo_json({**changes_as_json(changes, dry_run), **steps.to_json(), "warnings": warnings})
        return
    echo_changes(changes, dry_run)
    for line in steps.describe():
        click.echo(printable(line))


def _lines_to_print(
    dumps: Topology | Mapping[str, Topology], hosts: Hostlist | None, policy: Policy, options: Options
) -> GresConf:
    """Return the lines for a run without --output-dir, merged with this machine's slurm.conf if it has one."""
    site = _local_site()
    nodes = _topologies_by_host(dumps, hosts, default_name="HOSTS")
    have_same_rules = all(len({rule.applies_to(host) for host in nodes}) == 1 for rule in policy.nodes)
    if not (isinstance(dumps, Topology) and have_same_rules):
        return ClusterConf(nodes, policy, site, options).printed()
    # A single dump may stand for hosts with different memory, so RealMemory is left out. Without --hosts, the
    # lines of gres.conf have no NodeName, so that they suit any such host.
    cluster = ClusterConf(nodes, policy, site, options._replace(sets_real_memory=False))
    result = cluster.printed(with_node_names=bool(hosts))
    if not result.gres_conf:
        cause = "" if dumps.has_io else "; the topology has no I/O devices"
        raise InputError(f"there is no GPU to list{cause}")
    return result


def _local_site() -> SiteConf:
    """Read this machine's Slurm configuration. If that fails, warn and go on as if it had none."""
    try:
        site = SiteConf(find_conf(os.environ) or "-")
    except InputError as error:
        warn([str(error)])
        return SiteConf()
    if site.gres_lines:
        fix = f"To keep them, use --output-dir {site.folder or '.'}"
        warn([f"this machine's gres.conf may have other lines than these. {fix}"])
    return site


def _topologies_by_host(
    dumps: Topology | Mapping[str, Topology], hosts: Hostlist | None, default_name: str = "node0"
) -> Mapping[str, Topology]:
    """Return each host's topology. A single dump is for all of --hosts, or else for its own host."""
    if isinstance(dumps, Topology):
        short_name = (dumps.host or default_name).partition(".")[0]
        node_name = re.sub(r"[^A-Za-z0-9_-]", "_", short_name)
        return dict.fromkeys(hosts or [node_name], dumps)
    if absent := Hostlist(host for host in hosts or () if host not in dumps):
        raise click.UsageError(f"--hosts names {absent}, for which the directory has no dump")
    return {host: dumps[host] for host in hosts or dumps}
