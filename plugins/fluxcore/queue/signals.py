"""Catch the signals that `run` passes on to its jobs, so that a loop around `Connection.poll` can act on them."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

SIGNALS_THAT_END_A_LIST = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

_CAUGHT = (*SIGNALS_THAT_END_A_LIST, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


class Signals:
    """The signals that have come. `descriptor` is readable while there are any."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.has_had_sigint = False

    def take(self) -> list[int]:
        """Return the signals that have come since the last call."""
        try:
            numbers = list(os.read(self.descriptor, 1024))
        except BlockingIOError:
            return []
        if signal.SIGINT in numbers:
            self.has_had_sigint = True
        return numbers


@contextlib.contextmanager
def catch_signals() -> Iterator[Signals]:
    """Catch the signals within the block, but not one that is ignored, as SIGHUP is under nohup."""
    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))  # Python writes each signal's number there
        for number in _CAUGHT:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield Signals(reader)
