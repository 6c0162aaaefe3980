"""Read the list of commands of `run --each`: a file at once, and a pipe as its lines arrive.

Each line reaches the shell byte for byte, in any locale. A caller does this:

    reader = ListReader(path)
    lines = reader.read_first()  # waits for a line
    while not reader.is_at_end:
        lines += reader.read()  # never waits
    if reader.error: ...  # the lines before the bad one are good
"""

from __future__ import annotations

import codecs
import os
import select
import stat
import time
from math import inf
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import FilePath, decode_text, require_uncompressed, source_name
from rverify.base.limits import MAX_FILE_BYTES

_MAX_LINE_BYTES = (128 << 10) - 1  # the kernel's limit on one argument
_BYTES_PER_READ = 1 << 16
_SECONDS_FOR_A_SHORT_LIST = 0.05
_MAX_SHORT_LIST = 10_000  # lines
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class ListLine(NamedTuple):
    """One line of a list that is neither blank nor a comment."""

    number: int  # counted from 1, over all the lines of the input
    command: bytes

    @property
    def text(self) -> str:
        """Return the command as it is shown."""
        return self.command.strip().decode(errors="backslashreplace")

    @property
    def argv(self) -> tuple[str | bytes, ...]:
        """Return the arguments that run the command."""
        return ("/bin/sh", "-c", "--", self.command)


class ListReader:
    """An open list of commands: a file, a pipe, or standard input for `-`.

    It has a descriptor of its own, which no command inherits. So standard input may be closed once it is made.
    """

    def __init__(self, path: FilePath) -> None:
        self.source = source_name(path)
        self.is_at_end = False
        self.error: InputError | None = None  # the bad line or failed read that ended the list early
        self._line_count = 0
        self._unfinished_line = b""
        self._has_read = False
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for its writer.
            self._descriptor = os.dup(0) if os.fspath(path) == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise self._unreadable(error) from None

    def fileno(self) -> int:
        """Return the descriptor, which is readable when `read` has more to give. It is closed at the end."""
        return self._descriptor

    def read_first(self, timeout: float = inf) -> list[ListLine]:
        """Return all the lines of a file, or wait up to `timeout` seconds for the first ones of a pipe.

        Raise InputError if any of them is bad, so that a file with a bad line runs nothing.
        """
        lines: list[ListLine] = []
        deadline = time.monotonic() + timeout
        while not lines and not self.is_at_end and time.monotonic() < deadline:
            lines = self.read(timeout=_SECONDS_FOR_A_SHORT_LIST)
        # A short list from `cat` or a loop is all there in a moment, and is then checked as a file is.
        deadline = time.monotonic() + _SECONDS_FOR_A_SHORT_LIST
        while not self.is_at_end and len(lines) < _MAX_SHORT_LIST and time.monotonic() < deadline:
            lines += self.read(timeout=_SECONDS_FOR_A_SHORT_LIST)
        if self.error:
            raise self.error
        return lines

    def read(self, timeout: float | None = 0) -> list[ListLine]:
        """Return the lines that have arrived since the last call. Wait up to `timeout` seconds for more input."""
        if self.is_at_end or not self._is_readable(timeout):
            return []
        try:
            piece = self._read_piece()
            if not self._has_read:
                self._has_read = True
                require_uncompressed(piece, self.source)
                is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
                if is_file or b"\0" in piece or piece.startswith(_UTF_16_MARKS):  # UTF-16 is decoded as a whole
                    return self._lines_of(self._read_whole(piece)) + self._lines_of(b"")
            return self._lines_of(piece)
        except InputError as error:
            self._end(error)
            return []

    def _is_readable(self, timeout: float | None) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def _read_piece(self) -> bytes:
        """Wait for input and return some, or nothing at its end."""
        while True:
            try:
                return os.read(self._descriptor, _BYTES_PER_READ)
            except BlockingIOError:
                self._is_readable(None)
            except OSError as error:
                raise self._unreadable(error) from None

    def _read_whole(self, start: bytes) -> bytes:
        """Return `start` and all the rest of the input, as UTF-8 if it is UTF-16."""
        data = bytearray(start)
        while piece := self._read_piece():
            data += piece
            if len(data) > MAX_FILE_BYTES:
                raise InputError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB", self.source)
        if b"\0" in data:
            # A NUL cannot be passed to a shell. `decode_text` either decodes UTF-16 or raises a clear error.
            return decode_text(bytes(data), self.source).encode()
        return bytes(data)

    def _lines_of(self, piece: bytes) -> list[ListLine]:
        """Return the lines that this piece of input completes. An empty piece is the end of the input."""
        if self.is_at_end:
            return []
        complete = (self._unfinished_line + piece).split(b"\n")
        if piece and len(complete[-1]) <= _MAX_LINE_BYTES:
            self._unfinished_line = complete.pop()
        lines: list[ListLine] = []
        for raw in complete:
            self._line_count += 1
            # Windows adds a byte order mark, and a carriage return at the end of each line.
            line = raw.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r")
            is_whole_input = self._line_count == 1 and len(complete) == 1
            if problem := _why_unusable(line, is_whole_input):
                self._end(InputError(problem, self.source, self._line_count))
                return lines
            if _is_command(line):
                lines.append(ListLine(self._line_count, line))
        if not piece:
            self._end(None)
        return lines

    def _end(self, error: InputError | None) -> None:
        self.is_at_end = True
        self.error = error
        os.close(self._descriptor)

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"cannot read it: {error.strerror}", self.source)


def _is_command(line: bytes) -> bool:
    stripped = line.strip()
    return bool(stripped) and not stripped.startswith(b"#")


def _why_unusable(line: bytes, is_whole_input: bool) -> str | None:
    """Return why a line cannot be given to the shell, or None if it can."""
    if is_whole_input and b"\r" in line.rstrip():
        return "its lines end in a carriage return alone. Save it with Unix or Windows line ends"
    if len(line) > _MAX_LINE_BYTES:
        return "the line is longer than the 128 KiB that a shell can be given"
    if b"\0" in line:
        return "the line holds a NUL byte, which a shell cannot be given"
    final_backslashes = len(line) - len(line.rstrip(b"\\"))
    if final_backslashes % 2 and _is_command(line):
        return "each line is a job, so a backslash cannot continue it. Put the whole command on one line"
    return None
