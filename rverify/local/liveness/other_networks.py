"""Find the sockets of jobs that run in other network namespaces, through /proc/PID/net/unix.

This looks at every process, so it is done only when files of the state directory have been lost.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator

from rverify.base.user_namespace import uid_as_shown
from rverify.local.liveness.socket_owner import Credentials
from rverify.local.liveness.sockets import SocketEntry, list_sockets
from rverify.local.system.files import list_folder
from rverify.local.system.pid_namespace import read_file


def sockets_in_other_networks(directory_key: str) -> Iterator[SocketEntry]:
    """Yield a state directory's sockets in each other network namespace that has a process which can be seen.

    The kernel does not say who made such a socket. It is believed if its user has a process in that namespace.
    """
    for processes in _processes_by_network():
        entries = (entry for process in processes[:2] for entry in list_sockets(directory_key, process))  # one may end
        for entry in set(entries):
            users = filter(None, map(_credentials_of, processes))
            if maker := next((user for user in users if user.uid == uid_as_shown(entry.uid)), None):
                yield entry._replace(maker=maker)


def _processes_by_network() -> list[list[str]]:
    """Return the names in /proc of the processes of each network namespace but this process's own."""
    by_network = defaultdict(list)
    for name in list_folder("/proc"):
        if name.isdigit() or name == "self":
            with contextlib.suppress(OSError):
                # Unlike /proc/PID/ns/net, this file is open to every user. Its inode is the namespace's own.
                by_network[os.stat(f"/proc/{name}/net/unix").st_ino].append(name)
    return [names for names in by_network.values() if "self" not in names]


def _credentials_of(process: str) -> Credentials | None:
    """Return the effective user and the groups of a process, or None if it has ended."""
    lines = (line.partition(b":") for line in read_file(f"/proc/{process}/status").splitlines())
    ids = {key: values.split() for key, _, values in lines}
    if b"Uid" not in ids:
        return None
    _real_uid, uid, *_ = ids[b"Uid"]
    _real_gid, gid, *_ = ids[b"Gid"]
    return Credentials(int(uid), frozenset(map(int, [gid, *ids[b"Groups"]])))
