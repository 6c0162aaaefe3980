"""Proof that a job is alive, which the kernel withdraws however the job dies.

A lease is a named pipe that `rverify run` and its command hold open. Opening it to write fails once no process holds
it, and a byte written to it wakes a caller that waits. A command may close what it inherits, so its process is noted
beside the pipe as well.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
from pathlib import Path

from rverify.base.errors import UnavailableError

# Above the descriptors that shell scripts redirect by number.
_LOWEST_DESCRIPTOR = 64


class Lease:
    """The holder's end."""

    def __init__(self, job: str, pipe: Path) -> None:
        self.job = job
        self.path = pipe
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe, 0o600)
        first = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._descriptor = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
        os.close(first)

    def wait(self, seconds: float) -> bool:
        """Whether someone rang within that time."""
        if os.fstat(self._descriptor).st_nlink == 0:
            raise UnavailableError(f"{self.path.parent.parent} was removed while job {self.job} waited")
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return bool(poller.poll(seconds * 1000) and os.read(self._descriptor, 1 << 16))

    def pass_to_children(self) -> None:
        os.set_inheritable(self._descriptor, True)

    def note_command(self, pid: int) -> None:
        # The pipe is the lease. A full disk must not orphan a command that has already started.
        with contextlib.suppress(OSError):
            _note_of(self.path).write_text(_fingerprint(pid) or "")

    def close(self) -> None:
        os.close(self._descriptor)


class Leases:
    """The leases of one ledger, as any of its callers sees them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def take(self, job: str) -> Lease:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return Lease(job, self._folder / job)

    def jobs(self) -> list[str]:
        try:
            return [name for name in os.listdir(self._folder) if name.isdigit()]
        except FileNotFoundError:
            return []

    def is_held(self, job: str) -> bool:
        return self._write(job, b"") or self._command_runs(job)

    def wake(self, job: str) -> None:
        self._write(job, b"!")

    def remove(self, job: str) -> None:
        _note_of(self._folder / job).unlink(missing_ok=True)
        (self._folder / job).unlink(missing_ok=True)

    def _write(self, job: str, data: bytes) -> bool:
        try:
            descriptor = os.open(self._folder / job, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return False
            raise
        try:
            os.write(descriptor, data)
        except BlockingIOError:
            pass  # a full pipe will wake its holder all the same
        except BrokenPipeError:
            return False
        finally:
            os.close(descriptor)
        return True

    def _command_runs(self, job: str) -> bool:
        try:
            noted = _note_of(self._folder / job).read_text()
        except FileNotFoundError:
            return False
        pid = noted.partition(" ")[0]
        return pid.isdigit() and _fingerprint(int(pid)) == noted


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _note_of(pipe: Path) -> Path:
    return pipe.with_suffix(".pid")


def _fingerprint(pid: int) -> str | None:
    """What tells a live process from a later one with the same number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, started = fields[0], int(fields[19])
    return None if state in (b"Z", b"X") else f"{pid} {started} {boot_id()}"
