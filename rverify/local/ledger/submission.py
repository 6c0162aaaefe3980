"""Define what a caller hands to the ledger, and the error that it gets if its job is not placed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rverify.base.errors import RverifyError
from rverify.formats.batch_options import BatchOptions
from rverify.local.ledger.temporary_limits import Limits
from rverify.local.store.dependencies import Dependency
from rverify.local.store.rules import Rules
from rverify.local.store.saved_run import RerunOf, SavedRun
from rverify.local.store.stored_node import StoredNode
from rverify.placement.model.job import Job
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Reason
from rverify.placement.schedule.commands import PinJob
from rverify.rspec.idset import IdSet

EXIT_DENIED = 1
EXIT_NO_ROOM = 75  # EX_TEMPFAIL
MAX_NAME_LENGTH = 255


class NotPlacedError(RverifyError):
    """A job did not get its GPUs, for this `reason`.

    `status` is 1 if the job can never run, 75 if it cannot run now, and 143 if it was cancelled in the queue.
    `withheld` says what kept the caller from some of the machine's GPUs.
    """

    def __init__(self, reason: Reason, status: int, withheld: str | None = None) -> None:
        super().__init__(reason, status, withheld)
        self.reason = reason
        self.status = status
        self._withheld = withheld

    def __str__(self) -> str:
        verdict = "pending" if self.status == EXIT_NO_ROOM else "denied"
        line = f"{verdict}  {self.reason.code}  {self.reason.message}"
        return f"{line}\n{self._withheld}" if self._withheld else line


class CommandLine(NamedTuple):
    """The command of one job. That of a lease has no `argv`."""

    name: str  # the job's
    text: str  # as `status` shows it
    argv: tuple[str | bytes, ...] = ()
    line_number: int = 0  # in a list of commands


class NewList(NamedTuple):
    """A list of commands that is about to get an id."""

    command: CommandLine  # as its record shows it
    store_lines: Callable[[str], None]  # is given that id, before the record is written


class CallerPolicy(NamedTuple):
    """The policy flags of one `run`.

    Under a standing policy, `whole` narrows the job. Otherwise `flags` do, and `limits` hold for every caller.
    """

    whole: Policy  # the file of --policy, with the other flags laid over it
    flags: Policy  # the other flags alone
    limits: Limits | None


class Submission(NamedTuple):
    """The request of one `run` or `lease`, and the caller's context. All the jobs of a list share one."""

    template: Job  # each job is a copy of this, with an id, a name and a user
    node: StoredNode  # the machine as this caller sees it
    env: Mapping[str, str]
    policy: CallerPolicy | None = None
    pin: IdSet | None = None
    wait: bool = True
    accessible_gpus: IdSet | None = None  # under a device cgroup, those that the caller can open
    withheld: str | None = None  # a sentence that says why the caller cannot use some of the GPUs
    enclosing_rules: Rules | None = None  # the rules of the job that this one runs within
    enclosing_supervisors: tuple[int, ...] = ()  # the pids of the `run`s over the jobs that this one runs within
    min_job_number: int = 1
    batch: BatchOptions = BatchOptions()
    saved_run: SavedRun | None = None  # for `rerun`; a lease has none
    rerun_of: RerunOf | None = None
    dependencies: tuple[Dependency, ...] = ()  # the jobs that `batch.after` names
    enclosing_ids: tuple[str, ...] = ()  # the jobs that this one runs within
    parent: str | None = None  # the one of those that has no GPUs, and whose queue this one joins
    outer_cpus: IdSet | None = None  # those that the parent could use before it was bound to its cores

    def pin_command(self, job_id: str) -> PinJob:
        """Return the command that gives a job the GPUs of --pin."""
        return PinJob(job_id, gpus=str(self.pin), wait=True)
