"""`rverify slurm gres-conf`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import click

from rverify.cli.commands.installing import put_files
from rverify.cli.options.common import PATH, Parsed, json_option, output_option, write_output
from rverify.cli.options.inputs import topologies_or_live
from rverify.cli.options.policy import PolicyFlags, policy_options, warn
from rverify.placement.model.policy import parse_hosts
from rverify.plugins.slurm.config.cluster_conf import NODES_FILE, cluster_conf
from rverify.plugins.slurm.config.gres_conf import gres_conf
from rverify.plugins.slurm.config.offer import NodeOffer
from rverify.rspec.hostlist import Hostlist
from rverify.topology.model import Topology


@click.command("gres-conf")
@click.argument("xml", metavar="[XML|DIR]", type=PATH, required=False)
@policy_options
@click.option("--numa-as-socket", is_flag=True, help="For SlurmdParameters=numa_node_as_socket.")
@click.option("--hosts", type=Parsed("hostlist", parse_hosts), help="The nodes that XML stands for, or those of DIR.")
@click.option("--output-dir", type=PATH, metavar="DIR", help=f"Write gres.conf and {NODES_FILE} here.")
@output_option
@json_option
def gres_conf_command(
    xml: str | None,
    flags: PolicyFlags,
    numa_as_socket: bool,
    hosts: Hostlist | None,
    output_dir: str | None,
    output: str | None,
    as_json: bool,
) -> None:
    """Write gres.conf for a node, or for a directory of HOST.xml files, and a policy.

    Comments give the lines that slurm.conf and cgroup.conf need. What Slurm cannot do is named on stderr.

    \b
    Examples:
      rverify slurm gres-conf --gpus 0,1,2 --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority
      rverify slurm gres-conf dumps/ --policy policy.yaml --output-dir /etc/slurm
    """
    if output and output_dir:
        raise click.UsageError("give --output or --output-dir, not both")
    given = topologies_or_live(xml)
    nodes = _nodes(given, hosts)
    policy = flags.resolve([given] if isinstance(given, Topology) else nodes.values())
    is_one_kind = all(len({rule.applies_to(host) for host in nodes}) == 1 for rule in policy.nodes)
    if isinstance(given, Topology) and is_one_kind and not output_dir:
        offer = NodeOffer(given, policy, next(iter(nodes)))
        result = gres_conf(offer, str(hosts) if hosts else None, numa_as_socket=numa_as_socket)
    else:
        cluster = cluster_conf(nodes, policy, numa_as_socket=numa_as_socket)
        result = cluster.as_one()
    warn(result.warnings)
    if output_dir:
        needs = "".join(f"\n  {line}" for line in (*cluster.settings, f"Include {NODES_FILE}"))
        files = {Path(output_dir, name): text for name, text in cluster.files().items()}
        put_files(files, False, as_json, f"cgroup.conf needs {result.cgroup_conf[0]}, and slurm.conf needs:{needs}")
    else:
        write_output(json.dumps(result._asdict(), indent=2) + "\n" if as_json else result.text(), output)


def _nodes(given: Topology | Mapping[str, Topology], hosts: Hostlist | None) -> Mapping[str, Topology]:
    if isinstance(given, Topology):
        return dict.fromkeys(hosts or [(given.host or "node0").partition(".")[0]], given)
    if absent := Hostlist(host for host in hosts or () if host not in given):
        raise click.UsageError(f"--hosts names {absent}, of which there is no dump")
    return {host: given[host] for host in hosts or given}
