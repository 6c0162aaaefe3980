"""Show that a job is alive by a named pipe, leases/ID, that its `rverify run` and its command hold open.

Opening the pipe to write fails once no process holds it, and a byte written to it wakes its holder. The pipe's owner is
the job's user. A command may close what it inherits, so its processes are also listed in leases/ID.pid.

The job's *supervisor*, which is its `rverify run` or the process that has the lease, also keeps a read lock on the
pipe, which the command does not inherit. That shows whether it is alive even to those who cannot see its pid.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from rverify.base.atomic import create_file, discard_file
from rverify.base.files import read_regular
from rverify.base.user_namespace import is_masked, uid_as_shown
from rverify.local.liveness.job_ids import JOB_ID
from rverify.local.system.files import list_folder, move_to_high_descriptor
from rverify.local.system.processes import Process
from rverify.local.system.range_locks import READ, is_locked, set_lock

GROUP_PIPE_MODE = 0o620  # other members may wake the job, but cannot hold its pipe

_SUPERVISOR_BYTE = 0

# Opening a pipe fails with ENXIO if it has no reader, and with the others if it is gone or is no pipe.
_NOT_HELD_ERRORS = (errno.ENXIO, errno.ENOENT, errno.ELOOP, errno.EISDIR, errno.EROFS)


class JobPipe:
    """The job's own end of its pipe. Making one creates the pipe."""

    def __init__(self, path: str, mode: int) -> None:
        os.mkfifo(path, mode)
        self.descriptor = move_to_high_descriptor(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        # Opened anew and not duplicated, since a duplicate would share its lock with the job's command.
        self._locked: int | None = move_to_high_descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        set_lock(self._locked, READ, _SUPERVISOR_BYTE)
        os.fchmod(self.descriptor, mode)

    @property
    def is_deleted(self) -> bool:
        """Return whether the pipe has been unlinked, so that nobody else can find it."""
        return os.fstat(self.descriptor).st_nlink == 0

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds until the pipe has been written to, and return whether it has. Read nothing."""
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def was_woken(self, timeout: float = 0) -> bool:
        """Return whether someone has written to the pipe since the last call. Wait up to `timeout` seconds for that."""
        # Poll before reading, because even a read that finds nothing sends SIGIO.
        with contextlib.suppress(BlockingIOError):
            return bool(self.wait(timeout) and os.read(self.descriptor, 1 << 16))
        return False

    def wake(self) -> None:
        """End another thread's `wait`."""
        with contextlib.suppress(BlockingIOError):
            os.write(self.descriptor, b"!")

    def wake_by_signal(self) -> None:
        """Make each write to the pipe send this process SIGIO."""
        fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def stop_supervising(self) -> None:
        """Close this process's copy of the lock. Call it in a fork that would not end the job if it were cancelled."""
        if self._locked is not None:
            os.close(self._locked)
            self._locked = None

    def close(self) -> None:
        """Close the pipe. It stays held if another process has inherited it."""
        self.stop_supervising()
        os.close(self.descriptor)


class JobPipes:
    """The pipes of one state directory, as any of its callers sees them.

    `user_on_record` gives a job's user where a user namespace masks the owner of its pipe.
    """

    def __init__(
        self, folder: Path, is_shared: bool, user_on_record: Callable[[str], int | None] | None = None
    ) -> None:
        self._user_on_record = user_on_record
        self._folder = str(folder)
        self._mode = GROUP_PIPE_MODE if is_shared else 0o600

    def create(self, job_id: str) -> JobPipe:
        """Make a job's pipe, and hold it."""
        return JobPipe(self._pipe_path(job_id), self._mode)

    def job_ids(self) -> list[str]:
        """Return the jobs that have a pipe, whether or not it is held."""
        return [name for name in list_folder(self._folder) if JOB_ID.fullmatch(name)]

    def user_of(self, job_id: str) -> int | None:
        """Return the uid that owns a job's pipe, or None if there is no pipe."""
        try:
            shown = os.lstat(self._pipe_path(job_id)).st_uid
        except OSError:
            return None
        recorded = self._user_on_record(job_id) if self._user_on_record and is_masked(shown) else None
        return recorded if recorded is not None and uid_as_shown(recorded) == shown else shown

    def is_held(self, job_id: str) -> bool:
        """Return whether a process holds a job's pipe, or one of the processes that are listed beside it is alive."""
        return self._write(job_id, b"") or any(process.may_be_alive for process in self.read_processes(job_id))

    def is_supervised(self, job_id: str, supervisor: Process | None) -> bool:
        """Return whether a job's supervisor is alive, in any PID namespace. `supervisor` is the one on record."""
        if supervisor and supervisor.is_alive:  # it has no lock while its pipe is deleted, or if it is an older release
            return True
        try:
            descriptor = self._open_for_writing(job_id)
        except OSError:
            return False
        try:
            return is_locked(descriptor, READ, _SUPERVISOR_BYTE)
        finally:
            os.close(descriptor)

    def is_any_held(self) -> bool:
        """Return whether `is_held` is true of any job."""
        return any(map(self.is_held, self.job_ids()))

    def write_processes(self, job_id: str, processes: Iterable[Process]) -> None:
        """List the processes that keep a job alive, even if they have closed its pipe."""
        path = self._pid_file_path(job_id)
        discard_file(path)
        with contextlib.suppress(OSError):  # a full disk must not orphan a command that has already started
            create_file(path, "\n".join(map(str, processes)).encode(), 0o644)

    def read_processes(self, job_id: str) -> list[Process]:
        """Return the processes that a job's own user has listed for it. They may have ended."""
        try:
            data = read_regular(self._pid_file_path(job_id), self.user_of(job_id)) or b""
        except OSError:
            return []
        lines = data.decode(errors="replace").split("\n")
        return [process for process in map(Process.parse, lines) if process]

    def wake(self, job_id: str) -> None:
        """Tell a job's process to look at the ledger."""
        self._write(job_id, b"!")

    def remove(self, job_id: str) -> None:
        """Delete a job's pipe and its list of processes. Another member's stay until that member's next call."""
        discard_file(self._pid_file_path(job_id))
        discard_file(self._pipe_path(job_id))

    def _write(self, job_id: str, data: bytes) -> bool:
        """Write to a job's pipe, and return whether any process holds it."""
        try:
            descriptor = self._open_for_writing(job_id)
        except PermissionError:
            return True  # there is no way to tell, so assume that it is held
        except OSError as error:
            if error.errno in _NOT_HELD_ERRORS:
                return False
            raise
        try:
            if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                return False
            os.write(descriptor, data)
        except BlockingIOError:
            pass  # a full pipe will wake its holder all the same
        except BrokenPipeError:
            return False
        finally:
            os.close(descriptor)
        return True

    def _open_for_writing(self, job_id: str) -> int:
        return os.open(self._pipe_path(job_id), os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def _pipe_path(self, job_id: str) -> str:
        return f"{self._folder}/{job_id}"

    def _pid_file_path(self, job_id: str) -> str:
        return f"{self._folder}/{job_id}.pid"
