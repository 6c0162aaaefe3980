"""Take over the terminal for the live view, read its keys, and give the terminal back as it was."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from rverify.base.errors import RverifyError
from rverify.cli.render.watch.frame import Frame, draw_frame
from rverify.placement.report.overview import MAX_ROWS, Overview

_STDIN = 0
_SECONDS_BETWEEN_SIZE_CHECKS = 0.1
_KEY = re.compile(rb"\x1b[\[O][0-9;]*.|.", re.DOTALL)  # an escape sequence, or one byte
# A terminal sends one of two sequences for an arrow key, depending on its mode.
_ROWS_BY_KEY = {b"\x1b[A": -1, b"\x1bOA": -1, b"k": -1, b"\x1b[B": 1, b"\x1bOB": 1, b"j": 1}
_PAGES_BY_KEY = {b"\x1b[5~": -1, b"\x1b[6~": 1, b" ": 1}
_ASCII = str.maketrans("█░─…↑↓", "#.-~^v")


class _SuspendedError(Exception):
    """Ctrl-Z was pressed."""


def can_show_live_view() -> bool:
    """Return whether standard output is a terminal on which a picture can be redrawn."""
    return sys.stdout.isatty() and not Console().is_dumb_terminal


def show_live_view(read_overview: Callable[[int], Overview], interval: float) -> None:
    """Redraw until `q` or Ctrl-C. `read_overview` is given the most rows that a table can show."""
    view = _LiveView(read_overview, interval)
    while True:
        with contextlib.suppress(_SuspendedError), _full_screen(view.console):
            view.run()
            return
        os.kill(os.getpid(), signal.SIGTSTP)  # the shell has its terminal back by now


class _LiveView:
    """The latest overview, and how far the user has scrolled in it."""

    def __init__(self, read_overview: Callable[[int], Overview], interval: float) -> None:
        self.console = Console()
        self._read_overview = read_overview
        self._interval = interval
        self._overview = self._read()  # if the first reading fails, there is nothing to watch
        self._next_reading_at = time.monotonic() + interval
        self._error: str | None = None
        self._first_gpu = 0

    def run(self) -> None:
        """Draw after each reading, key and change of size, and return at `q`."""
        while True:
            frame = self._draw()
            for key in self._wait_for_keys():
                if key in (b"q", b"Q"):
                    return
                self._first_gpu += _ROWS_BY_KEY.get(key, 0) + _PAGES_BY_KEY.get(key, 0) * frame.gpus_shown
            if time.monotonic() >= self._next_reading_at:
                self._refresh()

    def _read(self) -> Overview:
        return self._read_overview(max(self.console.height, MAX_ROWS))

    def _refresh(self) -> None:
        """Read the queue again. If that fails, as while a scheduler restarts, the last picture stays with the error."""
        try:
            self._overview = self._read()
            self._error = None
        except (RverifyError, OSError) as error:
            self._error = str(error)
        self._next_reading_at = time.monotonic() + self._interval

    def _draw(self) -> Frame:
        console = self.console
        frame = draw_frame(self._overview, console.width, console.height, self._first_gpu, self._error)
        self._first_gpu = frame.first_gpu
        picture = Text("\n", no_wrap=True).join(frame.lines)
        if console.options.ascii_only:
            # An escape in place of a character that the terminal lacks would be too wide, so it becomes a `?`.
            drawable = picture.plain.translate(_ASCII)
            picture.plain = drawable.encode(console.encoding, "replace").decode(console.encoding)
        console.update_screen(picture)
        return frame

    def _wait_for_keys(self) -> list[bytes]:
        """Return the keys that were pressed, or none once the next reading is due or the window has been resized."""
        size = self.console.size
        keyboards = [_STDIN] if _has_keyboard() else []
        while self.console.size == size:
            time_left = self._next_reading_at - time.monotonic()
            timeout = min(max(time_left, 0), _SECONDS_BETWEEN_SIZE_CHECKS)
            readable, _, _ = select.select(keyboards, [], [], timeout)
            if readable:
                return _KEY.findall(os.read(_STDIN, 1024) or b"q")  # no bytes: the terminal has gone
            if time_left <= 0:
                break
        return []


def _has_keyboard() -> bool:
    """Return whether this process may read keys. One in the background, as under `timeout`, would be stopped for it."""
    try:
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    except OSError:  # standard input is no terminal, or not the one that controls this process
        return os.isatty(_STDIN)


@contextlib.contextmanager
def _full_screen(console: Console) -> Iterator[None]:
    """Use the terminal's alternate screen, and read keys without Enter. A signal leaves the block by an exception."""

    def leave(number: int, _frame: object) -> None:
        if number == signal.SIGTSTP:
            raise _SuspendedError
        sys.exit(128 + number)

    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTSTP, signal.SIGTERM, signal.SIGQUIT):
            undo.callback(signal.signal, number, signal.signal(number, leave))
        if _has_keyboard():
            undo.callback(termios.tcsetattr, _STDIN, termios.TCSAFLUSH, termios.tcgetattr(_STDIN))
            tty.setcbreak(_STDIN, termios.TCSANOW)
        undo.enter_context(console.screen())
        yield
