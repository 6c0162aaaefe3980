"""Hold GPUs for a block of the calling program: the work of `rverify.lease`. Such a job has no command of its own.

One lock, `no_forks`, is held during every operation on a lease. `fork` takes it too, so that no child inherits a
half-finished transaction.

A lease that is cancelled or preempted, or goes past a limit, is ended in two steps, a grace period apart:

                    the process has no other lease             it has another, which must go on
    at once         SIGTERM to it and to the job's children    SIGTERM to the job's children; `Lease.ending` is set
    afterwards      SIGKILL to both                            SIGKILL to the children; the GPUs are released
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
from rverify.binding.environment import job_environment
from rverify.formats.batch_options import EXIT_CANCELLED, exit_status_of
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.ledger.submission import MAX_NAME_LENGTH, CommandLine, NotPlacedError
from rverify.local.store.dependencies import describe_ending
from rverify.local.store.job_record import Outcome
from rverify.local.system.marks import JOB_VARIABLE, ORIGIN_VARIABLE, job_processes
from rverify.local.system.signalling import signal_together
from rverify.placement.model.request import Reason
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

_MAX_SECONDS_BETWEEN_POLLS = 1


class Lease:
    """The GPUs that a `with rverify.lease()` block holds."""

    __slots__ = ("_accessible", "_topology", "ending", "env", "gpus", "id")

    def __init__(
        self, id: str, gpus: tuple[int, ...], env: dict[str, str], topology: Topology, accessible: IdSet | None
    ) -> None:
        self.id = id  # of its job
        self.gpus = gpus  # their ids, as `status` shows them
        self.env = env  # the whole environment for a child process that is to use the GPUs
        self.ending: str | None = None  # set once the block should end, to the job's final state, such as `cancelled`
        self._topology = topology
        self._accessible = accessible  # the GPUs that a device cgroup lets this process open

    def __repr__(self) -> str:
        return f"Lease(id={self.id!r}, gpus={self.gpus!r})"

    @property
    def indexes(self) -> tuple[int, ...]:
        """Return the index by which this process itself reaches each of `gpus`, as in `torch.device("cuda", index)`.

        They count within the masks that `os.environ` has now. Raises UnavailableError if those hide one of the GPUs.
        """
        with no_forks:
            from rverify.local.client.own_indexes import own_indexes  # slow to import, and most leases start children

        return own_indexes(self._topology, self.gpus, dict(os.environ), self._accessible)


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
            held = leased.hand_out(env)
        threading.Thread(target=leased.watch, args=[held], name=f"rverify job {own.id}", daemon=True).start()
        yield held
        status = 0
    finally:
        if leased in _this_process.leases:  # a fork that leaves the block leaves the job to its parent
            if env and _is_exported(env):
                _this_process.exported = _Exported(client.submission.env, env)
            leased.leave(status)
            if client.submission.template.request.need.cores:
                os.sched_setaffinity(0, earlier_cpus)


class _LeasedJob:
    """The job behind one lease."""

    def __init__(self, client: QueueClient, own: OwnJob) -> None:
        self.own = own
        self._client = client
        self._marks = {client.mark_of(own)}
        self._grace = client.submission.batch.grace_seconds
        self._time_limit_at = inf
        self._is_block_left = False
        self._ending: str | None = None  # as in `Lease`
        self._has_signalled_process = False
        self._helper_pid: int | None = None  # the fork that ends the job's child processes
        _this_process.leases.add(self)

    def wait_until_started(self) -> None:
        """Return once the job has its GPUs. Raise NotPlacedError if it is cancelled first."""
        while not self.own.has_started:
            self.own.registration.pipe.was_woken(timeout=self._client.poller.interval)
            with no_forks:
                failure = self._client.jobs.dependencies.failure
                if failure or self._requested_ending():
                    self._ending = "cancelled"
                    cause = f", because {failure}" if failure else ""
                    raise NotPlacedError(Reason("cancelled", f"job {self.own.id} is cancelled{cause}."), EXIT_CANCELLED)
                if self._client.poll():
                    self._client.sync()
        if time_limit := self._client.submission.batch.time_limit:
            self._time_limit_at = time.monotonic() + time_limit

    def hand_out(self, env: Mapping[str, str]) -> Lease:
        """Return what the block gets, once the job has started."""
        submission = self._client.submission
        topology = self._client.ledger.health.live_topology(submission.node.topology)
        return Lease(self.own.id, self.own.job.grants[0].gpus, dict(env), topology, submission.accessible_gpus)

    def watch(self, held: Lease) -> None:
        """Sync the job with the ledger, in a thread, and end it when that is asked for."""
        if not self._sync_until(self._requested_ending):
            return
        with no_forks:
            if self._is_block_left:
                return
            self._start_ending(held)
        deadline = time.monotonic() + self._grace
        if self._sync_until(lambda: time.monotonic() >= deadline):
            self._finish_ending()

    def leave(self, status: int) -> None:
        """Record the outcome and release the GPUs, at the end of the block."""
        with no_forks:
            self._is_block_left = True
        self._wait_for_helper()
        with no_forks:
            _this_process.leases.remove(self)
            self._release(status)

    def _sync_until(self, condition: Callable[[], object]) -> bool:
        """Keep the job in step with the ledger until a condition holds. Return False if the block is left first."""
        while True:
            # Not `threading.Event`: before Python 3.11, a clock that is set back prolongs its wait.
            self.own.registration.pipe.wait(min(self._client.poller.interval, _MAX_SECONDS_BETWEEN_POLLS))
            with no_forks:
                if self._is_block_left:
                    return False
                self.own.registration.pipe.was_woken()
                if self._client.poll():
                    self._client.sync()
                if condition():
                    return True

    def _requested_ending(self) -> str | None:
        """Return the state in which the job is to end, if it is. A lease within another ends with that."""
        if self.own.forced_end:
            return self.own.forced_end.state
        if self._client.poller.preempted_for(self.own):
            return "preempted"
        if self.own.registration.is_cancelled:
            return "cancelled"
        if time.monotonic() >= self._time_limit_at:
            return "timed-out"
        if any(outer._ending and self._is_within(outer) for outer in _this_process.leases):
            return "cancelled"
        return None

    def _is_within(self, outer: _LeasedJob) -> bool:
        has_same_origin = self._client.ledger.directory.origin == outer._client.ledger.directory.origin
        return has_same_origin and self.own.id.startswith(f"{outer.own.id}.")

    @property
    def _must_spare_process(self) -> bool:
        """Return whether this process has another lease, waiting or running, that is to go on."""
        return any(not other._ending and not other._is_within(self) for other in _this_process.leases)

    def _start_ending(self, held: Lease) -> None:
        self._ending = self._requested_ending() or "cancelled"
        held.ending = self._ending
        if self.own.forced_end:
            self._client.watcher.announce_end(self.own, self.own.forced_end)
        self._write_outcome()  # a signal may leave no time for that
        if self._must_spare_process:
            hidden = job_environment(held._topology, gpus=()).set
            held.env.update({name: hidden[name] for name in hidden.keys() & held.env.keys()})
            self._client.warn(
                f"job {self.own.id} {describe_ending(self._ending)}. Its process has other leases, and goes on"
            )
        else:
            self._has_signalled_process = True
        self._terminate()

    def _terminate(self) -> None:
        """Send SIGTERM to this process unless it is spared, and then to those that have the job's environment.

        This process goes first, so that it cannot see a child die and go on. A fork therefore does the sending.
        """
        holder = os.getpid()

        def signal_holder() -> None:
            if self._has_signalled_process:
                os.kill(holder, signal.SIGTERM)

        if not job_processes(self._marks, ()):
            signal_holder()
            return
        # The fork keeps the job alive until those processes end. It needs duplicates: `after_fork` closes the socket.
        copies = [os.dup(descriptor) for descriptor in self.own.registration.descriptors]
        self._helper_pid = fork()
        if self._helper_pid == 0:
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                signal_holder()
                _end_processes(self._marks, self._grace)
            finally:
                os._exit(0)
        for descriptor in copies:
            os.close(descriptor)

    def _finish_ending(self) -> None:
        """End a job whose block has outlasted the grace period."""
        with no_forks:
            if self._has_signalled_process and not self._is_block_left and not self._must_spare_process:
                os.kill(os.getpid(), signal.SIGKILL)
        self._wait_for_helper()
        # The block may go on starting children with the job's environment.
        while not self._is_block_left:
            with no_forks:
                signal_together(lambda: job_processes(self._marks, ()), signal.SIGKILL)
                self._release()
            time.sleep(_MAX_SECONDS_BETWEEN_POLLS)

    def _wait_for_helper(self) -> None:
        if self._helper_pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._helper_pid, 0)
            self._helper_pid = None

    def _release(self, status: int = 0) -> None:
        """Record the outcome and release the GPUs, unless that has been done."""
        if self.own.is_over:
            return
        self._write_outcome(status)
        self.own.is_over = True
        self.own.registration.pipe.wake()  # so that `watch` returns
        self.own.registration.delete_pipe_on_close = True
        self._client.ledger.health.expire()
        self._client.sync()

    def _write_outcome(self, status: int = 0) -> None:
        state = self._ending or ("failed" if status else "done")
        if self._ending:
            status = exit_status_of(state, 0)
        now = self._client.jobs.follow_clock()
        self.own.registration.write_outcome(Outcome(state, status, self.own.job.start, now))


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


def _end_processes(marks: set[int], grace: float) -> None:
    """Send SIGTERM to the processes with these marks, and SIGKILL to those that are left after the grace period."""
    found = job_processes(marks, ())
    signal_together(lambda: job_processes(marks, found), signal.SIGTERM)
    deadline = time.monotonic() + grace
    while time.monotonic() < deadline:
        found = job_processes(marks, found)
        if not found:
            break
        time.sleep(0.1)
    signal_together(lambda: job_processes(marks, found), signal.SIGKILL)


def _is_exported(lease_env: Mapping[str, str]) -> bool:
    """Return whether this process has copied a lease's environment into its own."""
    return all(os.environ.get(name) == lease_env[name] for name in (JOB_VARIABLE, ORIGIN_VARIABLE))
