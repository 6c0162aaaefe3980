"""Ask the kernel which user made a listening Unix socket."""

from __future__ import annotations

import contextlib
import struct
from _socket import AF_NETLINK, AF_UNIX, SO_PEERCRED, SOCK_NONBLOCK, SOCK_RAW, SOCK_STREAM, SOL_SOCKET, socket
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rverify.base.user_namespace import uid_as_shown

_SO_PEERGROUPS = 59
# From linux/netlink.h, linux/sock_diag.h and linux/unix_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_UDIAG_SHOW_UID = 0x40
_UNIX_DIAG_UID = 7
_ANY = 0xFFFFFFFF  # any state, and any cookie
_HEADER = struct.Struct("IHHII")  # length, type, flags, sequence, port
_REQUEST = struct.Struct("BBHIIIII")  # family, protocol, padding, states, inode, what to show, cookie
_ATTRIBUTE = struct.Struct("HHI")  # length, type, value
_REPLY_BYTES = 16  # the size of struct unix_diag_msg, which the attributes follow


class Credentials(NamedTuple):
    """The user and the groups of the process that made a socket listen."""

    uid: int
    groups: frozenset[int]


def credentials_of(name: str) -> Credentials:
    """Connect to an abstract socket, and return its listener's credentials. Raises OSError if that fails.

    The connection stays in the listener's backlog, since nothing accepts it.
    """
    with _connected(name) as caller:
        _pid, uid, gid = struct.unpack("iII", caller.getsockopt(SOL_SOCKET, SO_PEERCRED, 12))
        groups = {gid}
        with contextlib.suppress(OSError):
            groups.update(memoryview(caller.getsockopt(SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I"))
        return Credentials(uid, frozenset(groups))


@lru_cache(maxsize=4096)
def is_made_by(name: str, inode: int, uid: int) -> bool:
    """Return whether this user made the socket that has this name and inode."""
    owner = _owner_by_inode(inode)
    if owner is not None:
        return owner == uid_as_shown(uid)
    try:
        return credentials_of(name).uid == uid_as_shown(uid)
    except BlockingIOError:
        return True  # earlier checks have filled its backlog, and a long job must not lose its GPU to that
    except OSError:
        return False


@contextlib.contextmanager
def _connected(name: str) -> Iterator[socket]:
    with contextlib.closing(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK)) as caller:
        caller.connect(f"\0{name}")
        yield caller


def _owner_by_inode(inode: int) -> int | None:
    """Return a socket's user without touching it, as `ss` does. Return None where the kernel is older than 5.3."""
    request = _REQUEST.pack(AF_UNIX, 0, 0, _ANY, inode, _UDIAG_SHOW_UID, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with contextlib.closing(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, _NETLINK_SOCK_DIAG)) as kernel:
            kernel.send(header + request)
            reply = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    # Each attribute here holds one number, padded to four bytes.
    for _, attribute, value in _ATTRIBUTE.iter_unpack(reply[_HEADER.size + _REPLY_BYTES :]):
        if attribute == _UNIX_DIAG_UID:
            return int(value)
    return None
