"""Write a file completely or not at all. This is the one place where files are replaced.

`write_atomic` is for a path that a user named. `replace_file` and `create_file` are for rverify's own files, which may
lie in a folder that other users can write to: they follow no link, and can work relative to an open folder.
"""

from __future__ import annotations

import contextlib
import os
import stat

from rverify.base.errors import InputError
from rverify.base.files import FilePath


def write_atomic(path: FilePath, text: str | bytes, mode: int | None = None) -> None:
    """Replace a file in one step. It keeps its permissions unless `mode` is given, and a symlink is followed."""
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    try:
        existing = os.stat(path) if os.path.exists(path) else None
        if existing and not stat.S_ISREG(existing.st_mode):
            # A device or a pipe, such as /dev/stdout, must not be renamed over.
            with open(path, "wb") as stream:
                stream.write(data)
            return
        if existing and mode is None:
            mode = stat.S_IMODE(existing.st_mode)
        replace_file(os.path.realpath(path), data, mode, durable=True)
    except OSError as error:
        raise InputError(f"cannot write it: {error.strerror}", os.fspath(path)) from None


def replace_file(
    path: str, data: bytes, mode: int | None, *, dir_fd: int | None = None, durable: bool, sole_writer: bool = False
) -> None:
    """Write a temporary file, and rename it over `path`. A symlink there is replaced, not followed.

    `sole_writer` promises that nobody else writes this file meanwhile, as under a lock. The temporary file then has a
    fixed name, so the next writer clears away what a killed one left. The other arguments are those of `create_file`.
    """
    folder, name = os.path.split(path)
    if sole_writer:
        temporary = os.path.join(folder, f".{name}.tmp")
    else:
        temporary = os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        create_file(temporary, data, mode, dir_fd=dir_fd, durable=durable)
    except FileExistsError:  # a killed writer has left it
        discard_file(temporary, dir_fd)
        create_file(temporary, data, mode, dir_fd=dir_fd, durable=durable)
    try:
        os.replace(temporary, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        discard_file(temporary, dir_fd)
        raise


def create_file(
    path: FilePath, data: bytes, mode: int | None, *, dir_fd: int | None = None, durable: bool = False
) -> None:
    """Make a new file, or raise OSError if anything has that name. A file that cannot be written whole is removed.

    The file gets exactly `mode`; with None, the umask decides. `path` is relative to the open folder `dir_fd`, if that
    is given. `durable` waits until the data is on the disk.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL  # O_EXCL also refuses a symlink
    descriptor = os.open(path, flags, 0o666 if mode is None else mode & 0o777, dir_fd=dir_fd)
    try:
        write_all(descriptor, data)
        if mode is not None:
            os.fchmod(descriptor, mode)
        if durable:
            os.fsync(descriptor)
    except BaseException as error:
        if isinstance(error, OSError):
            error.filename = os.fspath(path)  # a failed write names no file, and the user must know which disk is full
        discard_file(path, dir_fd)
        raise
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of the data, or raise OSError."""
    while data:
        written = os.write(descriptor, data)
        data = data[written:]


def discard_file(path: FilePath, dir_fd: int | None = None) -> None:
    """Remove a file, and ignore any error, such as that it is absent or is another user's."""
    with contextlib.suppress(OSError):
        os.unlink(path, dir_fd=dir_fd)
