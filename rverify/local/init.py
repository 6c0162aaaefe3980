"""Set a standing policy, and open a state directory to a group: the work of `rverify init`."""

from __future__ import annotations

import contextlib
import grp
import os
import stat
from pathlib import Path

from rverify.base.errors import InputError
from rverify.base.files import can_be_read_again
from rverify.base.text import quoted
from rverify.local.ledger.admin import PolicySummary, require_node_can_be_set, set_standing_policy
from rverify.local.ledger.ledger import Ledger
from rverify.local.liveness.pipes import GROUP_PIPE_MODE
from rverify.local.store import history
from rverify.local.store.layout import Layout
from rverify.local.store.permissions import require_open_to_group
from rverify.local.store.policy_file import file_digest, load_standing_policy
from rverify.local.store.rules import PolicySource
from rverify.local.store.stored_node import StoredNode
from rverify.local.system.files import list_folder
from rverify.local.system.lock import LockTimeouts, lock_folder
from rverify.placement.model.policy import Policy


def group_id(name: str) -> int:
    """Return the gid of a group's name or number. Raise InputError unless the caller is in it, or is root."""
    is_number = name.isascii() and name.isdigit() and len(name) < 10
    try:
        gid = int(name) if is_number else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise InputError(f"there is no group {quoted(name)}; make it with groupadd") from None
    if os.geteuid() != 0 and gid not in (os.getegid(), *os.getgroups()):
        raise InputError(f"you are not in the group {quoted(name)}, so you cannot give it a directory")
    return gid


def read_policy_source(file: str | None, layout: Layout) -> tuple[PolicySource, Policy]:
    """Load a policy file, and return its source and its policy.

    The ledger reloads the file whenever it is edited, unless it cannot be read a second time, as with a pipe.
    """
    if file is None:
        return PolicySource(), Policy()
    if not can_be_read_again(file):
        from rverify.formats.policy_file import load_policy

        return PolicySource(), load_policy(file)
    source = PolicySource(os.path.abspath(file), {}, file_digest(file))
    policy = load_standing_policy(source, layout)
    if layout.group is not None:
        require_open_to_group(Path(file).resolve(), layout.group, stat.S_IROTH)
    return source, policy


def initialize(
    ledger: Ledger, node: StoredNode, source: PolicySource, policy: Policy, group: int | None
) -> PolicySummary:
    """Store the machine and the policy, and open the directory to `group`. With None, its sharing is unchanged."""
    ledger.directory.require_owner()
    layout = ledger.directory.layout
    if layout.is_shared:
        if group is not None:
            layout = layout._replace(group=group)
        ledger.use_layout(layout)
        layout.make_folders()
    elif group is not None:
        _open_to_group(ledger, group, node)
    return set_standing_policy(ledger, node, source, policy)


def _open_to_group(ledger: Ledger, group: int, node: StoredNode) -> None:
    """Turn a private directory into a group's. Running jobs find the moved files at their next transaction."""
    private = ledger.directory.layout
    shared = private._replace(group=group)
    if (private.path / "node.json").exists():
        require_node_can_be_set(ledger, node)
    private.make_folders()
    owners_jobs = private.make_own_folder("jobs")
    with lock_folder(private.path, LockTimeouts()):
        shared.queue.mkdir(0o700, exist_ok=True)
        shared.users.mkdir(0o700, exist_ok=True)
        home = shared.home(shared.owner)
        home.mkdir(exist_ok=True)
        home.chmod(0o755)
        # The records and logs stay where running jobs write them.
        with contextlib.suppress(FileExistsError):
            (home / "jobs").symlink_to(os.path.relpath(owners_jobs, home))
        _move_files(shared)
        for job_id in ledger.directory.pipes.job_ids():
            with contextlib.suppress(FileNotFoundError):
                os.chown(shared.pipes / job_id, -1, group)
                (shared.pipes / job_id).chmod(GROUP_PIPE_MODE)
        # This goes last, since callers take the directory for a group's as soon as its folders are open.
        shared.make_folders()
    ledger.use_layout(shared)


def _move_files(shared: Layout) -> None:
    """Move the files at the top of a private directory to where a group's directory has them."""
    for name in list_folder(shared.path):
        is_event_log = name.startswith("events.") and name.endswith(".jsonl")
        if name == history.FILE_NAME:
            (shared.path / name).replace(shared.home(shared.owner) / name)
        elif name in ("ledger.json", "health.json", "use.json") or is_event_log:
            (shared.path / name).replace(shared.queue / name)
