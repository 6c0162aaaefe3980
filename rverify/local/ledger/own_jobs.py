"""Hold what a process knows of its own jobs. It is the authority on them, whatever ledger.json says."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from rverify.local.ledger.offers import Narrowed
from rverify.local.ledger.submission import CommandLine, NotPlacedError, Submission
from rverify.local.ledger.temporary_limits import Limits
from rverify.local.machine.holdings import Holding
from rverify.local.machine.identity import MachineLock
from rverify.local.store.job_record import Outcome
from rverify.local.store.registration import JobRegistration
from rverify.local.system.processes import Process
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.job import Job
from rverify.placement.report.meter import Meter


@dataclass
class OwnJob:
    """One job of this process, from its submission until the ledger has released it."""

    command: CommandLine
    job: Job
    registration: JobRegistration
    narrowed: Narrowed  # its request with the caller's flags applied, as at its submission
    limits: list[Limits]  # the temporary limits that last while it does
    node_type: NodeType | None = None  # the node under the policy, as it was when the job started
    is_over: bool = False  # nothing of it runs any more, so the next transaction releases it
    meter: Meter = field(default_factory=Meter)

    @property
    def id(self) -> str:
        """Return the job's id."""
        return self.job.id

    @property
    def has_started(self) -> bool:
        """Return whether this process has accepted GPUs for it."""
        return self.job.start is not None

    @property
    def outcome(self) -> Outcome | None:
        """Return how its command ended, or None before that."""
        return self.registration.record.outcome


class OwnJobs:
    """The jobs that one process has in a ledger, and the commands that it has yet to submit."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self.process = Process.of(os.getpid())
        self.by_id: dict[str, OwnJob] = {}
        self.backlog: deque[CommandLine] = deque()  # each is submitted once the one before it has started
        self.max_at_once = 1
        # Set or used by the transactions:
        self.backlog_refusal: NotPlacedError | None = None  # why the backlog was given up
        self.competitors: Sequence[Holding] = ()  # the jobs of other state directories, as last seen
        self.narrowed: Narrowed | None = None  # a cache, since it is the same for every line of a list
        self.machine_lock = MachineLock()

    @property
    def all(self) -> list[OwnJob]:
        """Return the jobs in the order of their submission."""
        return list(self.by_id.values())

    @property
    def waiting(self) -> list[OwnJob]:
        """Return the jobs that still want to start."""
        return [own for own in self.by_id.values() if not own.has_started and not own.is_over]

    @property
    def has_jobs_to_release(self) -> bool:
        """Return whether any job is over."""
        return any(own.is_over for own in self.by_id.values())

    @property
    def can_submit_more(self) -> bool:
        """Return whether the next command of the backlog is due."""
        return bool(self.backlog) and not self.waiting and len(self.by_id) < self.max_at_once

    def adopt_after_fork(self) -> None:
        """Make this process the one to which the jobs are dispatched, in a fork that goes on in its parent's place."""
        self.process = Process.of(os.getpid())
        for own in self.by_id.values():
            own.registration.take_over()
