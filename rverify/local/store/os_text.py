"""Store a path, an argument or a variable so that a process in another locale gets the same bytes back."""

from __future__ import annotations

import os


def to_stored(text: str) -> str:
    """Return this process's text for some bytes as they read in UTF-8. A byte that is not UTF-8 becomes a surrogate."""
    return os.fsencode(text).decode(errors="surrogateescape")


def from_stored(stored: str) -> str:
    """Undo `to_stored`. Raise ValueError or AttributeError for a value that Linux could not be given."""
    if "\0" in stored:
        raise ValueError("a word has a NUL in it")
    return os.fsdecode(stored.encode(errors="surrogateescape"))
