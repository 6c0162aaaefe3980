"""Send requests to a Flux instance from any Python, many at a time, through the helper process relay.py."""

from __future__ import annotations

import errno
import itertools
import json
import os
import select
import subprocess
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any, NamedTuple

from rverify.base.errors import UnavailableError
from rverify.plugins.fluxcore.install.loading import flux_command
from rverify.plugins.fluxcore.load_paths import LOAD_DIR

_BYTES_PER_READ = 1 << 20
_MAX_REQUESTS_AT_ONCE = 256
_SECONDS_TO_CONNECT = 60
_OWNER_ROLE = 1  # FLUX_ROLE_OWNER


class Reply(NamedTuple):
    """One response of Flux."""

    error: int  # an errno, or 0
    payload: Any  # after an error, its message

    def get(self) -> Any:
        """Return the payload, or raise the error."""
        if self.error == errno.ENOSYS:
            raise UnavailableError(f"the Flux instance is shutting down, or lacks one of its modules: {self.payload}")
        if self.error:
            raise UnavailableError(f"Flux: {self.payload}")
        return self.payload


OnReply = Callable[[Reply], None]


class _Request(NamedTuple):
    on_reply: OnReply
    is_streaming: bool


class Connection:
    """A connection to the instance at `uri`, or to the enclosing one if that is empty.

    Replies are handled only within `poll` and the methods that wait.
    """

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._helper_errors = os.memfd_create("relay-errors")  # not our stderr, which a detached `run` must let go of
        command = [flux_command(), "python", str(LOAD_DIR / "bootstrap.py"), f"{__package__}.relay", uri]
        # It gets a session of its own, so that Ctrl-C reaches only the caller.
        self._helper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._helper_errors, start_new_session=True
        )
        weakref.finalize(self, _end_helper, self._helper, self._helper_errors)
        assert self._helper.stdin is not None
        assert self._helper.stdout is not None
        self._to_helper = self._helper.stdin.fileno()
        self._from_helper = self._helper.stdout.fileno()
        os.set_blocking(self._to_helper, False)  # or each side could wait for the other to read

        self._tags = itertools.count()
        self._requests: dict[int, _Request] = {}  # by tag
        self._unsent = bytearray()
        self._unfinished_line = bytearray()
        self._received: deque[bytearray] = deque()
        self._has_answered = False

        reply = self.request("broker.ping", {}, timeout=_SECONDS_TO_CONNECT)
        if reply.error:
            raise self._unreachable(reply.payload)
        identity = reply.payload
        self.user: int = identity["userid"]  # the caller, as Flux knows them
        self.is_owner = bool(identity["rolemask"] & _OWNER_ROLE)  # they may do all that the instance's owner may
        self.rank: int = identity["rank"]  # of the broker that this connects to

    def send(
        self, topic: str, payload: Any, on_reply: OnReply, *, rank: int | None = None, is_streaming: bool = False
    ) -> None:
        """Send a request. If it `is_streaming`, it gets replies until one is an error, which is ENODATA at the end."""
        tag = next(self._tags)
        self._requests[tag] = _Request(on_reply, is_streaming)
        self._unsent += json.dumps([tag, topic, payload, rank, is_streaming]).encode() + b"\n"

    def request(self, topic: str, payload: Any = None, *, rank: int | None = None, timeout: float = inf) -> Reply:
        """Send a request, and wait for its reply. After `timeout` seconds, return ETIMEDOUT."""
        replies: list[Reply] = []
        self.send(topic, payload, replies.append, rank=rank)
        if self.poll_until(lambda: bool(replies), timeout):
            return replies[0]
        return Reply(errno.ETIMEDOUT, f"no answer in {timeout:g} s")

    def call(self, topic: str, payload: Any = None, *, rank: int | None = None) -> Any:
        """Send a request, and return the payload of its reply. Raise UnavailableError if it fails."""
        return self.request(topic, payload, rank=rank).get()

    def request_all(self, topic: str, payloads: Iterable[Any]) -> Iterator[Reply]:
        """Send a request for each payload, many at a time, and yield their replies in order."""
        remaining = iter(payloads)
        while batch := list(itertools.islice(remaining, _MAX_REQUESTS_AT_ONCE)):
            reply_lists: list[list[Reply]] = [[] for _ in batch]
            for payload, replies in zip(batch, reply_lists):
                self.send(topic, payload, replies.append)
            for replies in reply_lists:
                while not replies:
                    self.poll()
                yield replies[0]

    def poll_until(self, is_done: Callable[[], bool], timeout: float = inf) -> bool:
        """Handle replies until a condition holds, or `timeout` seconds have passed. Return whether it holds."""
        deadline = time.monotonic() + timeout
        while not is_done():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            self.poll(None if remaining == inf else remaining)
        return True

    def poll(self, timeout: float | None = None, readers: Iterable[int] = ()) -> set[int]:
        """Wait for replies and handle them, or wait for the descriptors `readers` and return the readable ones."""
        poller = select.poll()
        for descriptor in (self._from_helper, *readers):
            poller.register(descriptor, select.POLLIN)
        if self._unsent:
            poller.register(self._to_helper, select.POLLOUT)
        if self._received:  # a handler of an earlier reply has called this
            timeout = 0
        ready = {descriptor for descriptor, _ in poller.poll(None if timeout is None else timeout * 1000)}

        if self._from_helper in ready:
            self._read()
        if self._to_helper in ready:
            self._write()
        while self._received:
            self._handle(self._received.popleft())
        return ready - {self._from_helper, self._to_helper}

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._to_helper, self._unsent)]
        except BrokenPipeError:
            raise self._helper_failure() from None

    def _read(self) -> None:
        data = os.read(self._from_helper, _BYTES_PER_READ)
        if not data:
            raise self._helper_failure()
        self._has_answered = True
        self._unfinished_line += data
        if b"\n" in data:
            *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
            self._received += lines

    def _handle(self, line: bytearray) -> None:
        tag, error, payload = json.loads(line)
        request = self._requests[tag]
        if error or not request.is_streaming:
            del self._requests[tag]
        request.on_reply(Reply(error, payload))

    def _helper_failure(self) -> UnavailableError:
        """Return the error for a helper that has exited, with the last thing that it said."""
        self._helper.wait()
        said = os.pread(self._helper_errors, _BYTES_PER_READ, 0).decode(errors="replace").splitlines()
        cause = said[-1] if said else "the connection was closed"
        if self._has_answered:
            advice = "Once it is back, see what became of the jobs: rverify jobs --all --uri URI"
            return UnavailableError(f"lost the Flux instance at {self.uri}: {cause}. {advice}")
        return self._unreachable(cause)

    def _unreachable(self, cause: str) -> UnavailableError:
        advice = "Give a URI such as $FLUX_URI, local:///run/flux/local or ssh://HOST/run/flux/local"
        return UnavailableError(f"cannot reach a Flux instance at {self.uri}: {cause}. {advice}")


def _end_helper(helper: subprocess.Popen[bytes], errors: int) -> None:
    helper.kill()
    helper.communicate()
    os.close(errors)
