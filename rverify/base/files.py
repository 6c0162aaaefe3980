"""Read input files, with a limit on their size, and decode them as editors and spreadsheets save them."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from itertools import islice
from typing import BinaryIO, Union

from rverify.base.errors import InputError
from rverify.base.limits import MAX_FILE_BYTES
from rverify.base.text import printable, quoted
from rverify.base.user_namespace import uid_as_shown

FilePath = Union[str, "os.PathLike[str]"]

_CHUNK_BYTES = 1 << 14
_SAVE_AS_UTF_8 = "save it as UTF-8"
_COMPRESSION_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
_NON_ASCII_WORD = r"[0-9A-Za-z]{0,20}[^\x00-\x7f][\w\x80-\uffff]{0,20}"


def source_name(path: FilePath) -> str:
    """Return the name of a file for messages: its path, or "standard input" for `-`."""
    name = os.fspath(path)
    return "standard input" if name == "-" else name


def read_bytes(path: FilePath, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return the content of a file, or of standard input for `-`.

    Raises InputError if the file is unreadable, compressed, or larger than `limit` bytes.
    """
    source = source_name(path)
    try:
        if os.fspath(path) == "-":
            data = _read_until_over(sys.stdin.buffer, limit)
        else:
            with open(path, "rb") as file:
                data = _read_until_over(file, limit)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", source) from None
    if len(data) > limit:
        raise InputError(f"larger than the limit of {limit >> 20} MiB", source)
    require_uncompressed(data, source)
    return data


def require_uncompressed(data: bytes, source: str) -> None:
    """Raise InputError if these bytes are the start of a compressed file."""
    for magic, compression in _COMPRESSION_BY_MAGIC.items():
        if data.startswith(magic):
            raise InputError(f"compressed with {compression}; unpack it first", source)


def read_text(path: FilePath, limit: int = MAX_FILE_BYTES, *, allow_nul: bool = False) -> str:
    """Read and decode a file that a person may have edited, or standard input for `-`."""
    return decode_text(read_bytes(path, limit), source_name(path), allow_nul=allow_nul)


def decode_text(data: bytes, source: str, *, allow_nul: bool = False) -> str:
    """Decode a file's bytes into text with Unix line ends and no byte order mark.

    This is the one place where input files are decoded. ASCII is decoded directly, because the library for the rest
    (bs4) takes 0.1 s to import, and Flux's Python lacks it. A NUL is refused unless `allow_nul` is set.
    """
    text = data.decode("ascii") if data.isascii() else _decode(data, source)
    if "\0" in text and not allow_nul:
        cause = "holds binary data, or UTF-16 that is truncated or has no byte order mark"
        raise InputError(f"{cause}; {_SAVE_AS_UTF_8}", source)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, source: str) -> str:
    """Decode UTF-8, Windows-1252, or any encoding that a byte order mark names."""
    from bs4 import UnicodeDammit

    # Any bytes are valid Latin-1, so listing it last keeps the library from guessing, which goes wrong on short files.
    # A file that gets that far is refused.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"])
    text = decoded.unicode_markup or ""
    if decoded.original_encoding == "latin-1":
        raise InputError(f"is binary, or text in none of UTF-8, UTF-16 and Windows-1252; {_SAVE_AS_UTF_8}", source)
    if decoded.original_encoding == "windows-1252" and "\0" not in text:
        _warn_of_windows_1252(text, source)
    return text.lstrip("\ufeff")  # some tools add a second byte order mark


def _warn_of_windows_1252(text: str, source: str) -> None:
    """Show how the first non-ASCII words were read, since nothing in a file tells one code page from another."""
    import logging

    words = [quoted(match[0]) for match in islice(re.finditer(_NON_ASCII_WORD, text), 3)]
    examples = ", ".join(dict.fromkeys(words))
    message = "rverify: warning: %s: is not UTF-8, so it is read as Windows-1252, which gives %s. If that is wrong, %s"
    logging.getLogger("rverify").warning(message, printable(source), examples, _SAVE_AS_UTF_8)


def _read_until_over(file: BinaryIO, limit: int) -> bytes:
    """Read to the end of the file, or until more than `limit` bytes have been read.

    It reads in chunks, because `file.read(limit)` allocates the whole limit for even the smallest file.
    """
    chunks = []
    size = 0
    while size <= limit:
        chunk = file.read(_CHUNK_BYTES)
        if not chunk:
            break
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


def can_be_read_again(file: str) -> bool:
    """Return whether a later process could read a file. It could not read standard input, or a shell's `<(...)`."""
    is_per_process = os.path.abspath(file).startswith(("/dev/fd/", "/dev/stdin", "/proc/"))
    return file != "-" and os.path.isfile(file) and not is_per_process


def open_regular(path: FilePath, flags: int = os.O_RDONLY, owner: int | None = None) -> int:
    """Return a descriptor of a regular file. Raise OSError if it is anything else, or is not `owner`'s.

    This is for folders that other users may write to: no link is followed, and nothing blocks on a pipe.
    """
    descriptor, _size = _open_with_size(path, flags, owner)
    return descriptor


def _open_with_size(path: FilePath, flags: int, owner: int | None) -> tuple[int, int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    info = os.fstat(descriptor)
    if not stat.S_ISREG(info.st_mode) or (owner is not None and info.st_uid != uid_as_shown(owner)):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a plain file of the expected user", str(path))
    return descriptor, info.st_size


def read_regular(path: FilePath, owner: int | None = None) -> bytes | None:
    """Return the content of a regular file, or None if there is no such file. See `open_regular` for the errors."""
    try:
        descriptor, size = _open_with_size(path, os.O_RDONLY, owner)
    except FileNotFoundError:
        return None
    try:
        return os.read(descriptor, min(size, MAX_FILE_BYTES))
    finally:
        os.close(descriptor)


def current_umask() -> int:
    """Return this process's umask."""
    mask = os.umask(0o077)  # it can be read only by setting it
    os.umask(mask)
    return mask
