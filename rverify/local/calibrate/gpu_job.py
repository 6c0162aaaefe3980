"""Start the job that holds one GPU and runs the trials on it, read its reports, and end it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import shlex
import signal
import traceback
from collections.abc import Iterator, Sequence
from types import TracebackType

from rverify.base.errors import RverifyError
from rverify.formats.batch_options import EXIT_CANCELLED
from rverify.local.calibrate.records import Queued, Refused, Report, Settings, parse_report, send_report
from rverify.local.calibrate.worker import worker_argv
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.submission import CommandLine, NotPlacedError, Submission
from rverify.local.runner import Runner
from rverify.local.supervise.background import close_stdin, close_stdout
from rverify.local.supervise.spawn import FORWARDED_SIGNALS, Exit, block_signals, exit_of
from rverify.local.system.files import move_to_high_descriptor
from rverify.local.system.marks import job_processes
from rverify.local.system.signalling import signal_together
from rverify.rspec.idset import IdSet

_JOB_NAME = "calibrate"
_PR_SET_PDEATHSIG = 1
_PIPE_BYTES = 1 << 16


class GpuJob:
    """The job for one GPU. Entering the `with` block forks its supervisor, and leaving it ends whatever still runs.

    `client` must ask for one whole GPU.
    """

    def __init__(self, client: QueueClient, gpu_id: int, settings: Settings, command: Sequence[str]) -> None:
        self.exit_status: int | None = None  # once it has ended, as `run` would exit
        self._client = client
        self._gpu_id = gpu_id
        self._settings = settings
        self._command = command
        self._pid = 0
        self._reader = -1
        self._unread = b""

    def __enter__(self) -> GpuJob:
        parent = os.getpid()
        self._reader, writer = os.pipe()
        # The supervisor keeps these blocked until its event loop takes them, so none can interrupt its submission.
        earlier_mask = block_signals(FORWARDED_SIGNALS)
        try:
            self._pid = os.fork()
            if not self._pid:
                self._run_supervisor_and_exit(parent, writer)
        finally:
            os.close(writer)
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with delaying_signals():  # a second Ctrl-C must not return to the prompt while copies still run
            os.close(self._reader)
            if self.exit_status is None:
                os.kill(self._pid, signal.SIGTERM)
                os.kill(self._pid, signal.SIGCONT)
                os.waitpid(self._pid, 0)

    def read_reports(self, timeout: float) -> list[Report]:
        """Return the reports that have come, after waiting that long for one. The last call sets `exit_status`."""
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        if not poller.poll(1000 * timeout):
            return []
        chunk = os.read(self._reader, _PIPE_BYTES)
        if not chunk:
            with delaying_signals():
                _, wait_status = os.waitpid(self._pid, 0)
                self.exit_status = exit_of(wait_status, saw_keyboard=False).status
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        return [parse_report(line) for line in lines]

    # The rest runs in the supervisor.

    def _run_supervisor_and_exit(self, parent: int, writer: int) -> None:
        status = 1
        try:
            os.close(self._reader)
            _leave_parents_session(parent)
            status = self._supervise(move_to_high_descriptor(writer))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _supervise(self, pipe: int) -> int:
        """Queue the job and run its worker, as `run` would. Return the exit status."""
        client = QueueClient(self._client.ledger, self._submission_for_the_gpu(), self._client.warn)
        text = shlex.join(["rverify", "calibrate", "--", *self._command])
        command_line = CommandLine(_JOB_NAME, text, worker_argv(pipe, self._settings, self._command))
        try:
            own = client.submit_first(command_line)
        except NotPlacedError as error:
            message = f"{error.reason.code}: {error.reason.message}"
            _send_if_heard(pipe, Refused(message, error.status, is_denied=True))
            return error.status
        except (RverifyError, OSError) as error:
            status: int = getattr(error, "status", 2)
            _send_if_heard(pipe, Refused(str(error), status))
            return status
        _send_if_heard(pipe, Queued(own.id))

        os.set_inheritable(pipe, True)
        exits: list[Exit] = []
        runner = Runner(client, lambda _, ended: exits.append(ended), is_detached=False)
        runner.run()
        os.close(pipe)
        if client.jobs.by_id:  # the worker was killed, and has left its copies
            signal_together(lambda: job_processes({client.mark_of(own)}, known=()), signal.SIGKILL)
            runner.run()  # which releases the job, if they are gone
        runner.wait_for_orphans(in_background=True)
        return exits[0].status

    def _submission_for_the_gpu(self) -> Submission:
        submission = self._client.submission
        request = submission.template.request
        need = request.need._replace(gpu_mask=IdSet([self._gpu_id]).mask)
        job = submission.template._replace(request=request._replace(need=need), may_preempt=False)
        return submission._replace(template=job)


@contextlib.contextmanager
def delaying_signals() -> Iterator[None]:
    """Hold back the signals that would end this process, until the block is over."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def _leave_parents_session(parent: int) -> None:
    """Leave the parent's session, input and output, and ask for SIGTERM when it dies.

    So this process can still clean up after a SIGKILL to the parent's whole process group.
    """
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the caller may have ignored it
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGTERM, 0, 0, 0)))
    if os.getppid() != parent:
        os._exit(EXIT_CANCELLED)
    close_stdin()
    close_stdout()


def _send_if_heard(pipe: int, report: Report) -> None:
    with contextlib.suppress(BrokenPipeError):  # `calibrate` has ended, so SIGTERM is on its way
        send_report(pipe, report)
