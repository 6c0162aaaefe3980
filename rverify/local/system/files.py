"""List and open the folders of a state directory, and renumber the descriptors that jobs inherit.

The files in them are read with `rverify.base.files`, and written with `rverify.base.atomic`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from rverify.base.files import FilePath

_LOWEST_INHERITED_DESCRIPTOR = 64


def list_folder(folder: FilePath) -> list[str]:
    """Return the names in a folder, or an empty list if it is missing or cannot be read."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


@contextlib.contextmanager
def open_folder(path: FilePath) -> Iterator[int]:
    """Yield a descriptor of a folder. Writes relative to it fail if the folder is removed, even if it is made again."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def delaying_removal(path: FilePath) -> Iterator[None]:
    """Keep a file's space in use until the block ends, even if the file is replaced within it.

    Freeing the space can wait for the disk, as on ext4 with `discard`. That wait then comes after the block.
    """
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        descriptor = None
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def move_to_high_descriptor(descriptor: int) -> int:
    """Renumber a descriptor that a job will inherit, so that a script's `exec 3>file` cannot close it."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _LOWEST_INHERITED_DESCRIPTOR)
    finally:
        os.close(descriptor)
