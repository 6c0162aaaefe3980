"""Publish what a job holds where nobody can delete it: in the name of an abstract Unix socket.

The job's processes inherit the socket, so /proc/net/unix lists the name for just as long as one of them lives, whatever
happens to the state directory. Nothing is ever sent. A name has room for 107 bytes, so a long text is spread over
several sockets:

    rverify/DIRECTORY_KEY/UID/JOB/NONCE/PART/PART_COUNT/TEXT

`machine.socket_text` writes and reads the text.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from _socket import AF_UNIX, SOCK_STREAM, socket  # `socket` is slow to import
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rverify.local.liveness.job_ids import JOB_ID
from rverify.local.liveness.socket_owner import Credentials, credentials_of, is_made_by
from rverify.local.system.files import move_to_high_descriptor
from rverify.local.system.pid_namespace import read_file

_MAX_NAME_BYTES = 107
_MAX_PARTS = 99
_BACKLOG = 4096  # each check of the socket's owner can leave a connection in it
# A line of /proc/net/unix: the flags, type and state of a listening stream socket, then its inode and its name.
_LISTENING = re.compile(
    r" 00010000 0001 01 +([0-9]+) @(rverify/(\w+)/([0-9]{1,10})/([0-9.]+)/(\w+)/([0-9]{1,2})/([0-9]{1,2})/([ -~]*))$",
    re.MULTILINE,
)


class JobSocket:
    """The job's own end of its socket. Making one publishes the text."""

    def __init__(self, directory_key: str, job_id: str, text: str) -> None:
        # The nonce lets a job publish a new text before it withdraws the old one.
        prefix = f"rverify/{directory_key}/{os.geteuid()}/{job_id}/{os.urandom(3).hex()}"
        parts = _split(text, _MAX_NAME_BYTES - len(f"{prefix}/{_MAX_PARTS}/{_MAX_PARTS}/"))
        self.descriptors: list[int] = []
        # Where sockets are forbidden or run out, the job's pipe still holds its place.
        with contextlib.suppress(OSError):
            for index, part in enumerate(parts):
                with contextlib.closing(socket(AF_UNIX, SOCK_STREAM)) as listener:
                    listener.bind(f"\0{prefix}/{index}/{len(parts)}/{part}")
                    listener.listen(_BACKLOG)
                    self.descriptors.append(move_to_high_descriptor(listener.detach()))

    def close(self) -> None:
        """Close the socket. It stays listed if another process has inherited it."""
        while self.descriptors:
            os.close(self.descriptors.pop())


class _Part(NamedTuple):
    name: str
    inode: int
    text: str


class SocketEntry(NamedTuple):
    """A job's socket as the kernel lists it. Any user can bind any name, so `uid` is a claim until it is checked."""

    directory_key: str
    uid: int
    job_id: str
    text: str
    parts: tuple[_Part, ...]
    maker: Credentials | None = None  # set for one of another network namespace, which cannot be asked

    @property
    def is_genuine(self) -> bool:
        """Return whether the kernel confirms that `uid` made every part."""
        return self.maker is not None or all(is_made_by(part.name, part.inode, self.uid) for part in self.parts)

    def is_from(self, owner: int, group: int | None) -> bool:
        """Return whether it is genuine, and its user is the owner, root or a member of the group."""
        if not self.is_genuine:
            return False
        if self.uid in (owner, 0):
            return True
        try:
            return group is not None and group in (self.maker or credentials_of(self.parts[0].name)).groups
        except OSError:
            return False


def key_of_directory(path: Path) -> str:
    """Return the key that names a state directory in its jobs' sockets. Deleting the directory does not change it."""
    real = path.resolve()
    nearest = next(folder for folder in (real, *real.parents) if os.path.exists(folder))
    return f"{zlib.crc32(os.fsencode(real)):08x}{nearest.stat().st_dev:x}"


def list_sockets(directory_key: str | None = None, process: str = "self") -> Iterator[SocketEntry]:
    """Yield the sockets of one state directory's jobs, or of all. One that lacks a part is left out.

    They are those of the network namespace of `process`, which is a name in /proc.
    """
    listing = read_file(f"/proc/{process}/net/unix").decode("ascii", errors="replace")
    found: dict[tuple[str, ...], dict[int, _Part]] = {}
    for inode, name, key, uid, job_id, nonce, index, count, text in _LISTENING.findall(listing):
        if directory_key not in (None, key) or not JOB_ID.fullmatch(job_id) or int(index) >= int(count):
            continue
        parts = found.setdefault((key, uid, job_id, nonce, count), {})
        # Another user must not be able to garble the text by binding a rival to one of its parts.
        if int(index) not in parts or is_made_by(name, int(inode), int(uid)):
            parts[int(index)] = _Part(name, int(inode), text)
    for (key, uid, job_id, _, count), parts in found.items():
        if parts and len(parts) == int(count):
            in_order = tuple(parts[index] for index in range(len(parts)))
            yield SocketEntry(key, int(uid), job_id, "".join(part.text for part in in_order), in_order)


def _split(text: str, size: int) -> list[str]:
    """Cut a text into parts of this size. Return an empty list if it needs more than _MAX_PARTS."""
    if size <= 0 or len(text) > size * _MAX_PARTS:
        return []
    return [text[start : start + size] for start in range(0, len(text), size)]
