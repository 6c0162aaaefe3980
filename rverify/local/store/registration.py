"""Register a job so that other processes can see it: its pipe, socket, record and log."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable

from rverify.base.errors import InputError
from rverify.local.liveness.folder_locks import FolderLocks
from rverify.local.liveness.job_ids import job_number
from rverify.local.liveness.pipe_holder import has_let_go, start_holder, stop_holder
from rverify.local.liveness.sockets import JobSocket
from rverify.local.store.cancel_requests import is_cancel_requested
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord, Outcome
from rverify.local.store.saved_run import SavedRun, write_saved_run
from rverify.local.system.marks import mark_of
from rverify.local.system.processes import Process

_SECONDS_BETWEEN_TOUCHES = 3600
_MAX_SECONDS_BETWEEN_HEARTBEATS = 60
_HEARTBEATS_IN_A_JOBS_AGE = 50


class JobRegistration:
    """The pipe, socket, record and log of one of this process's jobs. Making one creates them."""

    def __init__(
        self,
        directory: StateDirectory,
        record: JobRecord,
        socket_text: str,
        with_log: bool,
        saved_run: SavedRun | None = None,
    ) -> None:
        self.record = record
        self.log: int | None = None
        # A lease sets this, so that a fork that has inherited the pipe cannot keep the job alive.
        self.delete_pipe_on_close = False
        self._directory = directory
        self._socket: JobSocket | None = None
        self._folder_locks: FolderLocks | None = None
        self._pipe_holder: Process | None = None
        self._is_open = True
        self._processes: list[Process] = []
        self._wakes_by_signal = False
        self._saved_run = saved_run
        self._touched_at = time.monotonic()
        self._started_at = time.monotonic()  # until it starts, when it was submitted
        self._next_heartbeat = 0.0
        self.pipe = directory.pipes.create(record.id)
        try:
            self._write_files()
            if with_log:
                self.log = directory.job_files.create_log(record.id)
        except BaseException:
            self.withdraw()
            raise
        self.publish(socket_text)
        self._lock_folders()

    @property
    def descriptors(self) -> list[int]:
        """Return the descriptors of the pipe and the socket. Any process that has them keeps the job alive."""
        of_socket = self._socket.descriptors if self._socket else []
        return [self.pipe.descriptor, *of_socket]

    @property
    def is_cancelled(self) -> bool:
        """Return whether the job's user, the admin or root has cancelled the job."""
        return is_cancel_requested(self._directory.layout, self.record)

    @property
    def has_lost_files(self) -> bool:
        """Return whether the pipe or the record has been deleted."""
        return self.pipe.is_deleted or not self._directory.job_files.exists(self.record.id)

    def publish(self, socket_text: str) -> None:
        """Replace the text of the job's socket. The new socket is bound before the old one is closed."""
        new_socket = JobSocket(self._directory.key, self.record.id, socket_text)
        self._close_socket()
        self._socket = new_socket

    def list_processes(self, processes: Iterable[Process]) -> None:
        """Write down the processes that keep the job alive, even if they close its descriptors."""
        self._processes = list(processes)
        self._directory.pipes.write_processes(self.record.id, self._processes)

    def keep_pipe_held(self) -> None:
        """Fork a process that holds the pipe and the socket, if the job's own processes have closed them."""
        has_holder = self._pipe_holder is not None and self._pipe_holder.is_alive
        if not has_holder and has_let_go(self._processes, self.pipe.descriptor):
            mark = mark_of(self._directory.origin, self.record.id)
            self._pipe_holder = start_holder(self.descriptors, mark, self._processes)

    def wake_by_signal(self) -> None:
        """Make each wake-up of the job send this process SIGIO. A second call costs nothing."""
        if not self._wakes_by_signal:
            self._wakes_by_signal = True
            self.pipe.wake_by_signal()

    def take_over(self) -> None:
        """Make this process the job's supervisor, in a fork that goes on in its parent's place."""
        self.record = self.record._replace(supervisor=Process.of(os.getpid()))
        self._wakes_by_signal = True
        self.pipe.wake_by_signal()
        with contextlib.suppress(OSError, InputError):
            self._directory.job_files.write(self.record)

    def restore_files(self) -> None:
        """Make the pipe and the record again if they were deleted, as far as that can be done now."""
        with contextlib.suppress(OSError, InputError):
            if self.pipe.is_deleted:
                self._restore_pipe()
        with contextlib.suppress(OSError, InputError):
            if not self._directory.job_files.exists(self.record.id):
                self._write_files()

    def sync(self) -> None:
        """Wait until the job would outlast a loss of power. Errors are ignored: it has been queued all the same.

        Its outcome is never synced. If that is lost, so is the last of what the job wrote, and it should run again.
        """
        with contextlib.suppress(OSError):
            self._directory.job_files.sync(self.record.id)

    def touch_files(self) -> None:
        """Touch the record, to show when the job was last alive, and all files once an hour, for tmp cleaners.

        After a crash, `usage` counts the job up to the last touch. That is short by at most 2% or one poll.
        """
        now = time.monotonic()
        if now < self._next_heartbeat:
            return
        age = now - self._started_at
        self._next_heartbeat = now + min(age / _HEARTBEATS_IN_A_JOBS_AGE, _MAX_SECONDS_BETWEEN_HEARTBEATS)
        with contextlib.suppress(OSError):
            os.utime(self._directory.job_files.path(self.record.id, "json"))
        if now > self._touched_at + _SECONDS_BETWEEN_TOUCHES:
            self._touched_at = now
            self._directory.job_files.touch(self.record.id)
            with contextlib.suppress(OSError):
                os.utime(self.pipe.descriptor)

    def write_start(self, start: float | None, gpus: tuple[int, ...] = ()) -> None:
        """Store when the job started, and on which GPUs. None says that it waits again. Errors are ignored."""
        self.record = self.record._replace(start=start, gpus=gpus, note=None)
        self._started_at = time.monotonic()
        self._next_heartbeat = 0.0
        self._lock_folders()
        with contextlib.suppress(OSError, InputError):
            self._directory.job_files.update(self.record)

    def add_note(self, note: str) -> None:
        """Have the job's outcome stored with the cause for which it is being ended."""
        self.record = self.record._replace(note=note)

    def write_outcome(self, outcome: Outcome) -> None:
        """Store how the job ended, and write back its log if that was deleted. Errors in writing are ignored."""
        self.record = self.record._replace(outcome=outcome)
        with contextlib.suppress(OSError, InputError):
            if self.log is not None and os.fstat(self.log).st_nlink == 0:
                self._restore_log(self.log)
        with contextlib.suppress(OSError, InputError):
            self._directory.job_files.update(self.record)

    def stop_supervising(self) -> None:
        """Close all but the pipe. A fork calls this, so as not to pass for the job's supervisor."""
        self._close_socket()
        self.pipe.stop_supervising()
        if self._folder_locks:
            self._folder_locks.close()

    def close(self) -> None:
        """Close the pipe, the socket and the log. The job stays alive if another process has inherited the pipe."""
        if self._is_open:
            self._is_open = False
            self.stop_supervising()
            self.pipe.close()
            if self.log is not None:
                os.close(self.log)
                self.log = None
            if self.delete_pipe_on_close:
                self._directory.pipes.remove(self.record.id)

    def withdraw(self) -> None:
        """Remove every trace of the job, as if it had never been submitted."""
        self.close()
        self._directory.pipes.remove(self.record.id)
        self._directory.job_files.remove(self.record.id)

    def _write_files(self) -> None:
        """Write the saved run and then the record. A rerun counts once its record is there, so it needs that order."""
        files = self._directory.job_files
        if self._saved_run:
            write_saved_run(files, self.record.id, self._saved_run, durable=self.record.rerun_of is not None)
        files.write(self.record)

    def _close_socket(self) -> None:
        self._stop_pipe_holder()  # it has a copy
        if self._socket:
            self._socket.close()

    def _stop_pipe_holder(self) -> None:
        if self._pipe_holder:
            stop_holder(self._pipe_holder)
            self._pipe_holder = None

    def _lock_folders(self) -> None:
        """Replace the job's locks on the state directory. The new ones are taken before the old ones are dropped."""
        if not self._is_open:
            return
        earlier = self._folder_locks
        has_started = self.record.start is not None
        self._folder_locks = FolderLocks(self._directory.path, job_number(self.record.id), has_started)
        if earlier:
            earlier.close()

    def _restore_pipe(self) -> None:
        deleted = self.pipe
        self.pipe = self._directory.pipes.create(self.record.id)
        deleted.close()
        self._stop_pipe_holder()
        self._lock_folders()
        self._directory.pipes.write_processes(self.record.id, self._processes)
        if self._wakes_by_signal:
            self.pipe.wake_by_signal()

    def _restore_log(self, deleted: int) -> None:
        with open(self._directory.job_files.create_log(self.record.id), "wb") as copy:
            while piece := os.pread(deleted, 1 << 20, copy.tell()):
                copy.write(piece)
