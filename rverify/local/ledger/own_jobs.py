"""Hold what a process knows of its own jobs. It is the authority on them, whatever ledger.json says."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from rverify.local.ledger.clock_steps import moved
from rverify.local.ledger.offers import Narrowed
from rverify.local.ledger.submission import CommandLine, NotPlacedError, Submission
from rverify.local.ledger.temporary_limits import Limits
from rverify.local.machine.holdings import Holding
from rverify.local.machine.identity import MachineLock
from rverify.local.machine.socket_text import socket_text
from rverify.local.store.dependencies import Dependencies
from rverify.local.store.job_record import Outcome
from rverify.local.store.registration import JobRegistration
from rverify.local.store.stored_jobs import Dispatch
from rverify.local.system import clock
from rverify.local.system.processes import Process
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.job import Job
from rverify.placement.report.history import MeanUse
from rverify.placement.report.meter import Meter


class EndedRun(NamedTuple):
    """One run of a job that is to be run again."""

    job: Job  # with the GPUs that it had
    outcome: Outcome


class ForcedEnd(NamedTuple):
    """The end of a job that the policy's `enforce` demands."""

    state: str  # over-memory or preempted
    message: str  # which tells the job why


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
    forced_end: ForcedEnd | None = None  # of its present run
    restarts: int = 0  # how often it has gone back to the queue
    retries_used: int = 0  # how many of those followed a failure, and not a preemption
    ended_run: EndedRun | None = None  # its last run, until a transaction has logged that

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

    def is_preemptible_at(self, now: float) -> bool:
        """Return whether it has run for its --preemptible-after."""
        job = self.job
        return job.start is not None and job.preemptible_after is not None and now >= job.start + job.preemptible_after

    def take_measured_use(self, ran: Job, now: float) -> dict[int, MeanUse]:
        """Return the mean use of each GPU by a run that has ended, and forget it."""
        means = self.meter.note_end(ran, now)
        self.meter = Meter()
        return {gpu_id: mean for (_rank, gpu_id), mean in means.items()}

    def wait_again(self, outcome: Outcome) -> None:
        """Give up the GPUs of a run that has ended, and wait in the job's old place in the queue."""
        self.ended_run = EndedRun(self.job, outcome)
        self.restarts += 1
        self.forced_end = None
        if outcome.state != "preempted":
            self.retries_used += 1
        # Its place goes by `sequence`. `submitted` is for how long it has waited, and its run was no wait.
        self.job = self.job._replace(
            submitted=outcome.end, start=None, end=None, grants=(), preempted_for=None, victims=()
        )
        self.registration.publish(socket_text(self.job))
        self.registration.list_processes([])
        self.registration.write_start(None)


class OwnJobs:
    """The jobs that one process has in a ledger, and the commands that it has yet to submit."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self.process = Process.of(os.getpid())
        self.by_id: dict[str, OwnJob] = {}
        self.backlog: deque[CommandLine] = deque()  # each is submitted once the one before it has started
        self.max_at_once = 1
        self.max_on_cpus: int | None = None  # a further limit, on the jobs that are not among `driving`
        self.driving: Set[str] = frozenset()  # the jobs that have started a job which has GPUs now
        self.dependencies = Dependencies(submission.dependencies)
        self.list_registration: JobRegistration | None = None  # if the jobs are the lines of a list
        # Set or used by the transactions:
        self.backlog_refusal: NotPlacedError | None = None  # why the backlog was given up
        self.competitors: Sequence[Holding] = ()  # the jobs of other state directories, as last seen
        self.narrowed: Narrowed | None = None  # a cache, since it is the same for every line of a list
        self.machine_lock = MachineLock()
        self._boot_time = clock.boot_time()  # the times of the jobs go with this

    @property
    def all(self) -> list[OwnJob]:
        """Return the jobs in the order of their submission."""
        return list(self.by_id.values())

    @property
    def waiting(self) -> list[OwnJob]:
        """Return the jobs that still want to start."""
        return [own for own in self.by_id.values() if not own.has_started and not own.is_over]

    @property
    def running(self) -> list[OwnJob]:
        """Return the jobs that have their GPUs."""
        return [own for own in self.by_id.values() if own.has_started and not own.is_over]

    @property
    def has_jobs_to_release(self) -> bool:
        """Return whether any job is over."""
        return any(own.is_over for own in self.by_id.values())

    @property
    def has_runs_to_log(self) -> bool:
        """Return whether any job waits again, and the ledger does not know that yet."""
        return any(own.ended_run for own in self.by_id.values())

    @property
    def can_submit_more(self) -> bool:
        """Return whether the next command of the backlog is due."""
        if not self.backlog or self.waiting or len(self.by_id) >= self.max_at_once:
            return False
        return self.max_on_cpus is None or len(self.by_id.keys() - self.driving) < self.max_on_cpus

    def dispatch(self, *, accepted: bool = False, aside: str | None = None) -> Dispatch:
        """Return the dispatch that hands a job to this process."""
        return Dispatch(self.process, accepted, aside, parent=self.submission.parent)

    def follow_clock(self, boot_time: float | None = None) -> float:
        """Move the jobs' times if the clock has been stepped, and return the present time to compare them with.

        `boot_time` is that of a transaction's state, if the jobs are to agree with it.
        """
        step = clock.step_between(self._boot_time, clock.boot_time() if boot_time is None else boot_time)
        if step:
            self._boot_time += step
            for own in self.by_id.values():
                own.job = moved(own.job, step)
        return self._boot_time + clock.uptime()

    def adopt_after_fork(self) -> None:
        """Make this process the one to which the jobs are dispatched, in a fork that goes on in its parent's place."""
        self.process = Process.of(os.getpid())
        for own in self.by_id.values():
            own.registration.take_over()
