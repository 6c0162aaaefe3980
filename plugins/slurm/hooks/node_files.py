"""The files in which the hooks of one node remember things from one run to the next.

They are in the hooks' state directory, and are named after the node:

    HOST.json        the TaskProlog's table (task_table.py)
    HOST.jobs        the last jobs that were given each GPU (given_gpus.py)
    HOST.sound       the topology as the health check last found it healthy (node_check.py)
    HOST.hangs       the drivers that did not answer the last query (driver_faults.py)
    HOST.cards       the GPUs that have failed, and when the node was resumed after that (failed_cards.py)
    HOST.drained     the Xids and error counts for which the node is drained (drained_errors.py)
    HOST.lock        held by the hook that is changing these, or the node's state
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rverify.base.atomic import replace_file
from rverify.base.errors import InputError

_VERSION = 1  # of every record
_LOCK_POLL_SECONDS = 0.02


class NodeFiles:
    """The files of `host` in the directory `state_dir`. A file's `kind` is the end of its name, such as `hangs`."""

    def __init__(self, state_dir: str, host: str) -> None:
        self._folder = Path(state_dir)
        self._host = host

    def path(self, kind: str) -> Path:
        """Return the path of a file, which need not exist."""
        return self._folder / f"{self._host}.{kind}"

    def write(self, kind: str, text: str) -> None:
        """Replace a file in one step. Raise InputError or OSError if it cannot be written safely."""
        self._make_folder()
        replace_file(str(self.path(kind)), text.encode(), 0o644, durable=False)

    def load_record(self, kind: str) -> dict[str, Any]:
        """Return what `save_record` stored, or {} if the file is absent, damaged or of another version."""
        try:
            stored = json.loads(self.path(kind).read_bytes())
            return dict(stored) if stored.pop("version") == _VERSION else {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return {}

    def save_record(self, kind: str, record: Mapping[str, object]) -> None:
        """Store a record if that is possible. A full disk must not keep a hook from draining the node."""
        with contextlib.suppress(OSError, InputError):
            self.write(kind, json.dumps({"version": _VERSION, **record}))

    @contextlib.contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Keep the node's other hooks waiting for the block. If the lock cannot be had in `seconds`, go on without."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, InputError):
                self._make_folder()
                # Whoever can open the file can hold the lock, so only root may.
                descriptor = os.open(self.path("lock"), os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, descriptor)
                _wait_for_lock(descriptor, seconds)
            yield

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        # The table decides what goes into every user's environment.
        status = self._folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise InputError("others can write to this directory, so nothing is put there", str(self._folder))


def _wait_for_lock(descriptor: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_LOCK_POLL_SECONDS)
