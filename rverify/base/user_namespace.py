"""Compare users from within a user namespace, such as that of a confined job.

There the kernel shows every user whom the namespace does not map under one *overflow* uid, that of `nobody`. So what a
file or a socket claims of its user can be confirmed only so far: it is the caller's, or it is someone else's.
"""

from __future__ import annotations

import os
from functools import cache

OWNER_VARIABLE = "RVERIFY_STATE_DIR_OWNER"  # UID:PATH, for the group's directory of a confined job


def uid_as_shown(uid: int) -> int:
    """Return the uid that the kernel shows this process for a user's files, sockets and processes."""
    overflow = _overflow_uid()
    return uid if overflow is None or uid == os.geteuid() else overflow


def is_masked(shown_uid: int) -> bool:
    """Return whether a uid that the kernel has shown could be any user's but the caller's."""
    return shown_uid == _overflow_uid() and shown_uid != os.geteuid()


def real_owner(path: str | os.PathLike[str], shown_uid: int) -> int:
    """Return the owner of a state directory. If that is masked, the `run` of the caller's job has passed it on."""
    uid, _, named_path = os.environ.get(OWNER_VARIABLE, "").partition(":")
    is_named = uid.isascii() and uid.isdigit() and os.path.realpath(named_path) == os.path.realpath(path)
    return int(uid) if is_named and is_masked(shown_uid) and uid_as_shown(int(uid)) == shown_uid else shown_uid


@cache
def _overflow_uid() -> int | None:
    """Return the overflow uid if this namespace maps only the caller, and under its own uid. Else return None."""
    uid = str(os.geteuid()).encode()
    try:
        with open("/proc/self/uid_map", "rb") as file:
            if file.read().split() != [uid, uid, b"1"]:
                return None
        with open("/proc/sys/kernel/overflowuid", "rb") as file:
            return int(file.read())
    except OSError:
        return None
