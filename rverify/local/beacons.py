"""What a job holds, written where nobody can delete it: in the name of an abstract Unix socket.

The job's processes inherit the socket, so the kernel lists the name for just as long as one of them lives, whatever
happens to the state directory. Nothing is ever sent. A long text is spread over several names:

    rverify/LEDGER/UID/JOB/NONCE/PART/PARTS/TEXT
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
from _socket import AF_UNIX, SO_PEERCRED, SOCK_NONBLOCK, SOCK_STREAM, SOL_SOCKET, socket  # `socket` is slow to import
from collections.abc import Iterator
from typing import NamedTuple

from rverify.local.leases import JOB_ID, moved_up

_LONGEST_NAME, _MOST_PARTS = 107, 99
_SO_PEERGROUPS = 59
_NAME = re.compile(r" @(rverify/(\w+)/([0-9]{1,10})/([0-9.]+)/(\w+)/([0-9]{1,2})/([0-9]{1,2})/([ -~]*))$", re.MULTILINE)


class Beacon:
    """The holder's end."""

    def __init__(self, ledger: str, job: str, text: str) -> None:
        head = f"rverify/{ledger}/{os.geteuid()}/{job}/{os.urandom(3).hex()}"
        room = _LONGEST_NAME - len(f"{head}/99/99/")
        parts = [text[at : at + room] for at in range(0, len(text), room)] if room > 0 else []
        self.descriptors: list[int] = []
        # Where sockets are forbidden or run out, the lease's pipe still holds the job's place.
        with contextlib.suppress(OSError):
            for at, part in enumerate(parts if len(parts) <= _MOST_PARTS else ()):
                with contextlib.closing(socket(AF_UNIX, SOCK_STREAM)) as listener:
                    listener.bind(f"\0{head}/{at}/{len(parts)}/{part}")
                    listener.listen(4096)
                    self.descriptors.append(moved_up(listener.detach()))

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


class Sighting(NamedTuple):
    """Any user can bind any name, so `uid` is only a claim until `is_from` has borne it out."""

    ledger: str
    uid: int
    job: str
    text: str
    name: str

    def is_from(self, owner: int, group: int | None) -> bool:
        """Whether the kernel says that it was lit by `uid`, and that this is the owner, root or a member."""
        try:
            with contextlib.closing(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK)) as caller:
                caller.connect(f"\0{self.name}")
                _, uid, gid = struct.unpack("iII", caller.getsockopt(SOL_SOCKET, SO_PEERCRED, 12))
                if uid != self.uid or uid in (owner, 0):
                    return bool(uid == self.uid)
                groups = memoryview(caller.getsockopt(SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I")
                return group == gid or group in list(groups)
        except OSError:
            return False


def sightings(ledger: str | None = None) -> Iterator[Sighting]:
    """Those of one ledger, or of all."""
    try:
        with open("/proc/net/unix", "rb", buffering=0) as file:
            listing = file.read().decode("ascii", errors="replace")
    except OSError:
        return
    found: dict[tuple[str, ...], dict[int, tuple[str, str]]] = {}
    for name, key, uid, job, nonce, part, parts, text in _NAME.findall(listing):
        if ledger in (None, key) and JOB_ID.fullmatch(job):
            found.setdefault((key, uid, job, nonce, parts), {})[int(part)] = (name, text)
    for (key, uid, job, _, parts), pieces in found.items():
        if sorted(pieces) == list(range(int(parts))):
            yield Sighting(key, int(uid), job, "".join(pieces[at][1] for at in sorted(pieces)), pieces[0][0])
