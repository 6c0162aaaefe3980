"""Hold GPUs for a block of the calling program: the work of `rverify.lease`. Such a job has no command of its own.

One lock, `no_forks`, is held during every operation on a lease. `fork` takes it too, so that no child inherits a
half-finished transaction.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import NamedTuple

from rverify.base.forks import fork, no_forks
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.ledger.submission import MAX_NAME_LENGTH, CommandLine, NotPlacedError
from rverify.local.store.job_record import EXIT_CANCELLED, Outcome
from rverify.local.system.marks import JOB_VARIABLE, ORIGIN_VARIABLE, job_processes
from rverify.local.system.signalling import GRACE_SECONDS, signal_together
from rverify.placement.model.request import Reason


class Lease(NamedTuple):
    """The GPUs that a `with rverify.lease()` block holds."""

    id: str  # of its job
    gpus: tuple[int, ...]
    env: dict[str, str]  # the whole environment for a process that is to use the GPUs


class _Exported(NamedTuple):
    """The environment of this process before and after it copied a lease's variables into it."""

    before: Mapping[str, str]
    after: Mapping[str, str]


class _ThisProcess:
    """The state that all the leases of one process share."""

    def __init__(self) -> None:
        self.leases: set[_LeasedJob] = set()
        self.exported: _Exported | None = None

    def after_fork(self) -> None:
        """Close the parent's sockets in a child, which must not keep a job alive that its parent has ended.

        The parent can remove the job's pipe, but nobody can remove a socket.
        """
        while self.leases:
            self.leases.pop().own.registration.stop_supervising()

    def environment(self) -> dict[str, str]:
        """Return os.environ with the last lease's variables undone, if the program has copied them into it.

        Otherwise a variable such as CUDA_VISIBLE_DEVICES would restrict the next lease to the last one's GPUs.
        """
        if not self.exported or not _is_exported(self.exported.after):
            return dict(os.environ)
        before, after = self.exported
        env = {}
        for name, value in os.environ.items():
            if value != after.get(name):
                env[name] = value  # the program has set it since
            elif name in before:
                env[name] = before[name]
        return env


_this_process = _ThisProcess()
os.register_at_fork(after_in_child=_this_process.after_fork)


@contextlib.contextmanager
def hold_gpus(open_client: Callable[[Mapping[str, str]], QueueClient], name: str | None) -> Iterator[Lease]:
    """Queue a job, wait for its GPUs, and hold them for the block. `open_client` gets the caller's environment."""
    with no_forks:
        client = open_client(_this_process.environment())
        client.ledger.monitor.program = _main_process()
        leased = _LeasedJob(client, client.submit_first(_this_program(name)))
    own = leased.own
    earlier_cpus = os.sched_getaffinity(0)
    status = 1  # failed, unless the block ends without an exception
    env = None
    try:
        leased.wait_until_started()
        with no_forks:
            env = client.environment_of(own)
            if cpus := client.cpus_of(own):
                os.sched_setaffinity(0, cpus)
        threading.Thread(target=leased.watch, name=f"rverify job {own.id}", daemon=True).start()
        yield Lease(own.id, own.job.grants[0].gpus, dict(env))
        status = 0
    finally:
        if leased in _this_process.leases:  # a fork that leaves the block leaves the job to its parent
            with no_forks:
                if env and _is_exported(env):
                    _this_process.exported = _Exported(client.submission.env, env)
                leased.end(status)
            if client.submission.template.request.need.cores:
                os.sched_setaffinity(0, earlier_cpus)


class _LeasedJob:
    """The job behind one lease."""

    def __init__(self, client: QueueClient, own: OwnJob) -> None:
        self.own = own
        self._client = client
        self._is_over = threading.Event()
        self._ending: str | None = None  # `cancelled` or `preempted`
        self._helper_pid: int | None = None  # the fork that ends the job's child processes
        _this_process.leases.add(self)

    def wait_until_started(self) -> None:
        """Return once the job has its GPUs. Raise NotPlacedError if it is cancelled first."""
        registration = self.own.registration
        while not self.own.has_started:
            registration.pipe.was_woken(timeout=self._client.poller.interval)
            with no_forks:
                if registration.is_cancelled:
                    self._ending = "cancelled"
                    raise NotPlacedError(Reason("cancelled", f"job {self.own.id} is cancelled."), EXIT_CANCELLED)
                if self._client.poll():
                    self._client.sync()

    def watch(self) -> None:
        """Sync the job with the ledger, in a thread. Terminate this process if the job is cancelled or preempted."""
        kill_at = inf
        while not self._is_over.wait(min(self._client.poller.interval, 1)):
            with no_forks:
                if self._is_over.is_set():
                    return
                if self._client.poll():
                    self._client.sync()
                if time.monotonic() > kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                if self._ending:
                    continue
                self._ending = self._requested_ending()
                if self._ending:
                    kill_at = time.monotonic() + GRACE_SECONDS
                    self._write_outcome(EXIT_CANCELLED)  # the signal may leave no time for that
                    self._terminate()

    def end(self, status: int) -> None:
        """Record the outcome, and release the GPUs."""
        self._is_over.set()
        if self._helper_pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._helper_pid, 0)
        self._write_outcome(EXIT_CANCELLED if self._ending else status)
        self.own.is_over = True
        _this_process.leases.remove(self)
        self.own.registration.delete_pipe_on_close = True
        self._client.ledger.health.expire()
        self._client.sync()

    def _requested_ending(self) -> str | None:
        if self._client.poller.preempted_for(self.own):
            return "preempted"
        return "cancelled" if self.own.registration.is_cancelled else None

    def _terminate(self) -> None:
        """Send SIGTERM to this process, and then to the processes that were started with the job's environment.

        This process goes first, so that it cannot see a child die and go on. A fork therefore does the sending.
        """
        marks = {self._client.mark_of(self.own)}
        holder = os.getpid()
        if not job_processes(marks, ()):
            os.kill(holder, signal.SIGTERM)
            return
        # The fork keeps the job alive until those processes end. It needs duplicates: `after_fork` closes the socket.
        copies = [os.dup(descriptor) for descriptor in self.own.registration.descriptors]
        self._helper_pid = fork()
        if self._helper_pid == 0:
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                os.kill(holder, signal.SIGTERM)
                _end_processes(marks)
            finally:
                os._exit(0)
        for descriptor in copies:
            os.close(descriptor)

    def _write_outcome(self, status: int) -> None:
        state = self._ending or ("failed" if status else "done")
        self.own.registration.write_outcome(Outcome(state, status, self.own.job.start, time.time()))


def _this_program(name: str | None) -> CommandLine:
    """Return the calling program, as `status` is to show it."""
    has_script = sys.argv and sys.argv[0] not in ("", "-c", "-")
    program = os.path.basename(sys.argv[0]) if has_script else "python"
    return CommandLine(name or program[:MAX_NAME_LENGTH], shlex.join(sys.argv) or program)


def _main_process() -> int:
    """Return the pid of this process, or of its parent if it is a worker of `multiprocessing`."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return int(parent.pid) if parent else os.getpid()


def _end_processes(marks: set[int]) -> None:
    """Send SIGTERM to the processes with these marks, and SIGKILL to those that are left after the grace period."""
    found = job_processes(marks, ())
    signal_together(lambda: job_processes(marks, found), signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        found = job_processes(marks, found)
        if not found:
            break
        time.sleep(0.1)
    signal_together(lambda: job_processes(marks, found), signal.SIGKILL)


def _is_exported(lease_env: Mapping[str, str]) -> bool:
    """Return whether this process has copied a lease's environment into its own."""
    return all(os.environ.get(name) == lease_env[name] for name in (JOB_VARIABLE, ORIGIN_VARIABLE))
