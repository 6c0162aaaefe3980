"""`rverify init`: set a standing policy, and open a state directory to a group."""

from __future__ import annotations

import contextlib
import grp
import os
import stat
import zlib
from pathlib import Path

from rverify.base.errors import InputError
from rverify.base.files import read_bytes
from rverify.base.text import plural, quoted
from rverify.local import files, history
from rverify.local.directory import Layout
from rverify.local.ledger import Ledger
from rverify.local.rules import Standing, load_standing
from rverify.local.state import State
from rverify.local.stored_node import RememberedNode
from rverify.local.terms import is_other_machine, summary
from rverify.placement.allocate.unmatched import unmatched_rules
from rverify.placement.model.policy import Policy


def group_id(name: str) -> int:
    try:
        gid = int(name) if name.isascii() and name.isdigit() and len(name) < 10 else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise InputError(f"there is no group {quoted(name)}; make it with groupadd") from None
    if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
        raise InputError(f"you are not in the group {quoted(name)}, so you cannot give it a directory")
    return gid


def read_standing(file: str | None, layout: Layout) -> tuple[Standing, Policy]:
    """What is not a regular file, such as a pipe, cannot be followed, and is read once."""
    if file is None:
        return Standing(), Policy()
    if (
        not os.path.isfile(file)
        or file == "-"
        or os.path.abspath(file).startswith(("/dev/fd/", "/dev/stdin", "/proc/"))
    ):
        from rverify.formats.policy_file import load_policy

        return Standing(), load_policy(file)
    standing = Standing(os.path.abspath(file), {}, zlib.crc32(read_bytes(file)))
    policy = load_standing(standing, layout)
    require_open_to_group(Path(file).resolve(), layout.group, stat.S_IROTH)
    return standing, policy


def require_open_to_group(path: Path, group: int | None, permission: int) -> None:
    """`permission` is for others, such as S_IROTH. The group's own bit serves as well."""
    for step, wanted in (
        ((path, permission), *((folder, stat.S_IXOTH) for folder in path.parents)) if group is not None else ()
    ):
        with contextlib.suppress(FileNotFoundError):
            info = step.stat()
            if not info.st_mode & (wanted << 3 if info.st_gid == group else wanted):
                raise InputError(f"the group cannot read it, because {step} is closed to it", str(path))


def stand(
    ledger: Ledger, node: RememberedNode, standing: Standing, policy: Policy, group: int | None
) -> tuple[str, list[str]]:
    """Returns a summary, and warnings. A directory stays its group's unless another is named."""
    ledger.require_owner()

    def adopt(state: State) -> tuple[str, list[str]]:
        if state.jobs and is_other_machine(node, state) and not state.rules.guessed:
            jobs = plural(len(state.jobs), "running or waiting job")
            raise InputError(f"the topology cannot change under {jobs}", str(ledger.path))
        state.set_node(node)
        state.set_rules(state.rules._replace(policy=policy, standing=standing, guessed=False))
        return summary(state), list(map(str, unmatched_rules(state.engine.roster, state.engine.policy)))

    if group is not None and ledger.layout.group is None:
        _open_to(ledger, group, node)
    elif ledger.layout.group is not None:
        ledger.use(ledger.layout._replace(group=ledger.layout.group if group is None else group))
        ledger.layout.make()
    ledger.health.ask(node.topology)
    return ledger.change(adopt, node=node)


def _open_to(ledger: Ledger, group: int, node: RememberedNode) -> None:
    """What the owner has stored so far moves along."""
    shared = ledger.layout._replace(group=group)

    def require_idle(state: State) -> None:
        if state.jobs:
            jobs = plural(len(state.jobs), "running or waiting job")
            raise InputError(f"it can be opened to a group only once its {jobs} have ended", str(ledger.path))

    if (ledger.path / "node.json").exists():
        ledger.change(require_idle, node=node)
    shared.make()
    (shared.home(shared.owner) / "jobs").rmdir()
    for name in files.names_in(ledger.path):
        if name in ("jobs", history.FILE_NAME):
            (ledger.path / name).replace(shared.home(shared.owner) / name)
        elif name in ("ledger.json", "health.json") or (name.startswith("events.") and name.endswith(".jsonl")):
            (ledger.path / name).replace(shared.queue / name)
    ledger.use(shared)
