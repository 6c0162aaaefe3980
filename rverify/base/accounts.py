"""The names of this machine's users."""

from __future__ import annotations

import pwd

_KNOWN: dict[int, str] = {}


def name_of(uid: int) -> str:
    """The number itself if it has no name. That is not remembered, since a directory service may be down for now."""
    if uid not in _KNOWN:
        try:
            _KNOWN[uid] = pwd.getpwuid(uid).pw_name
        except (KeyError, OverflowError):
            return str(uid)
    return _KNOWN[uid]
