"""Read text as people save it, and write it all or not at all."""

from __future__ import annotations

import codecs
import contextlib
import os
import stat
import sys
from itertools import islice
from typing import BinaryIO, Union

from rverify.base.errors import InputError
from rverify.base.limits import MAX_FILE_BYTES

FilePath = Union[str, "os.PathLike[str]"]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PIECE = 1 << 14
_COMPRESSED = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}


def source_name(path: FilePath) -> str:
    """What to call a file in a message."""
    name = os.fspath(path)
    return "standard input" if name == "-" else name


def read_text(path: FilePath, limit: int = MAX_FILE_BYTES, *, allow_nul: bool = False) -> str:
    """The text of a file, or of standard input for `-`, with no byte order mark and with Unix line ends."""
    source = source_name(path)
    try:
        if os.fspath(path) == "-":
            data = _read_up_to(sys.stdin.buffer, limit + 1)
        else:
            with open(path, "rb") as file:
                data = _read_up_to(file, limit + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", source) from None
    if len(data) > limit:
        raise InputError(f"larger than the limit of {limit >> 20} MiB", source)
    for magic, kind in _COMPRESSED.items():
        if data.startswith(magic):
            raise InputError(f"compressed with {kind}; unpack it first", source)
    text = _decode(data, source).lstrip("\ufeff")
    if "\0" in text and not allow_nul:
        raise InputError("holds binary data, not text", source)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_up_to(file: BinaryIO, size: int) -> bytes:
    """In pieces, since `read(size)` sets aside all of that for even the smallest file."""
    return b"".join(islice(iter(lambda: file.read(_PIECE), b""), -(-size // _PIECE)))


def _decode(data: bytes, source: str) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and len(data) >= 4:
        # Without a mark, UTF-16 shows as ASCII with every other byte zero.
        zeros = "".join("x" if byte else "0" for byte in data[:4])
        encoding = {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise InputError(f"broken {encoding.upper()} at byte {error.start}; is it truncated?", source) from None
        return data.decode("cp1252", errors="replace")


def write_atomic(path: FilePath, text: str, mode: int | None = None) -> None:
    """Replace a file in one step. It keeps its permissions unless `mode` is given, and a symlink is followed."""
    try:
        existing = os.stat(path) if os.path.exists(path) else None
        if existing is None or stat.S_ISREG(existing.st_mode):
            kept_mode = None if existing is None else stat.S_IMODE(existing.st_mode)
            _replace(os.path.realpath(path), text, kept_mode if mode is None else mode)
        else:
            # A device or a pipe, such as /dev/stdout, must not be renamed over.
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(text)
    except OSError as error:
        raise InputError(f"cannot write it: {error.strerror}", os.fspath(path)) from None


def _replace(target: str, text: str, mode: int | None) -> None:
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}.tmp")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            if mode is not None:
                os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
