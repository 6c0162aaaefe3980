"""Define `rverify init`, which sets the standing policy of a state directory."""

from __future__ import annotations

import os
import shlex
import stat
from pathlib import Path

import click

from rverify.base.text import printable
from rverify.cli.options.common import PATH
from rverify.cli.options.policy import PolicyFlags, policy_options, warn
from rverify.cli.options.state_dir import state_dir_option
from rverify.local.client.node_choice import choose_node
from rverify.local.confinement_check import confinement_faults
from rverify.local.init import group_id, initialize, read_policy_source
from rverify.local.ledger.ledger import Ledger
from rverify.local.store.directory import StateDirectory
from rverify.local.store.layout import Layout, create_for_a_group
from rverify.local.store.locations import MACHINE_STATE_DIR, default_state_dir
from rverify.local.store.permissions import require_open_to_group
from rverify.local.store.stored_node import StoredNode
from rverify.topology.reader import load_topology


@click.command("init")
@click.argument("file", type=PATH, required=False, metavar="[POLICY]")
@policy_options
@click.option(
    "--topology", type=PATH, metavar="XML", help="The machine's hwloc XML. Default: the stored one, else this machine."
)
@click.option("--group", metavar="GROUP", help=f"Give this Unix group one queue, by default in {MACHINE_STATE_DIR}.")
@state_dir_option
def init_command(
    file: str | None, flags: PolicyFlags, topology: str | None, group: str | None, state_dir: str | None
) -> None:
    """Set a standing policy for `run`, for yourself or for a group.

    The policy stays until the next `init`. The options of a `run` can then restrict that job, but cannot raise a limit.
    Later edits of the POLICY file take effect by themselves.

    \b
    Examples:
      rverify init --max-sessions 18,15,22 --gpu-preference 2,0,1 --mode priority
      sudo rverify init /etc/rverify/policy.yaml --group gpu
    """
    if file and flags.policy_file:
        raise click.UsageError("name the policy file once, with or without --policy")
    gid = None if group is None else group_id(group)
    path = _choose_path(state_dir, is_for_a_group=gid is not None)

    # Read all the input first, so that a mistake in it leaves no directory behind.
    layout = Layout.detect(path, os.geteuid())
    if gid is not None:
        layout = layout._replace(group=gid)
    source, policy = read_policy_source(file or flags.policy_file, layout)
    given_topology = load_topology(topology) if topology else None
    overlay = flags.overlay([given_topology]) if given_topology else None

    if gid is not None:
        require_open_to_group(path.resolve().parent, gid, stat.S_IXOTH)
        create_for_a_group(path)
    ledger = Ledger(StateDirectory(path, create=True))
    ledger.directory.require_owner()
    node = StoredNode(given_topology) if given_topology else choose_node(ledger)
    if overlay is None:  # without --topology, the options can be checked only now that the node is known
        overlay = flags.overlay([node.topology])
    summary = initialize(ledger, node, source._replace(flags=overlay), policy.overlaid(overlay), gid)

    warn(summary.warnings)
    if policy.enforce.devices:
        warn([fault.line for fault in confinement_faults(ledger)])
    message = f"{path}: the standing policy has {summary.text}"
    if source.file:
        message += f", and follows {source.file}"
    click.echo(printable(message))
    if gid is not None and path != MACHINE_STATE_DIR:
        click.echo(printable(f"Members of {group} use it with: export RVERIFY_STATE_DIR={shlex.quote(str(path))}"))


def _choose_path(state_dir: str | None, *, is_for_a_group: bool) -> Path:
    """Return the state directory to set up: the one given, else the machine's for a group, else the user's own."""
    if state_dir:
        return Path(state_dir).absolute()
    return MACHINE_STATE_DIR if is_for_a_group else default_state_dir(os.environ)
