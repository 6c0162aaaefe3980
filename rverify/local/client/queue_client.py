"""Submit one process's jobs to a ledger, keep them in step with it, and say how to start them.

A caller does this:

    own = client.submit_first(command)
    while not own.has_started:
        own.registration.pipe.was_woken(timeout=client.poller.interval)
        if client.poll():
            client.sync()
    ...  # run the command in client.environment_of(own), and go on polling
    own.is_over = True
    client.sync()
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from rverify.base.errors import RverifyError
from rverify.binding.containers import container_variables
from rverify.binding.environment import Environment
from rverify.binding.mps_masks import adapt_to_mps_daemon
from rverify.binding.nics import nic_faults
from rverify.local.client.confined_environment import confinement_variables
from rverify.local.client.outer_environment import OUTER_VARIABLE, describe_outer
from rverify.local.client.poller import QueuePoller
from rverify.local.client.watcher import JobWatcher
from rverify.local.ledger import job_changes
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.own_jobs import OwnJob, OwnJobs
from rverify.local.ledger.submission import CommandLine, NewList, Submission
from rverify.local.ledger.view import LedgerView
from rverify.local.store.registration import JobRegistration
from rverify.local.system.lock import LockBusyError
from rverify.local.system.marks import JOB_VARIABLE, ORIGIN_VARIABLE, mark_of
from rverify.placement.allocate.launch import grant_environment, nics_are_exported
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.request import Grant, Reason, Request
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

_SECONDS_BEFORE_REPORTING_A_BUSY_LOCK = 30


class _Binding(NamedTuple):
    """The variables that confine a job to its grant."""

    inputs: tuple[Topology, NodeType, Request, Grant, IdSet | None]  # from which they were worked out
    change: Environment
    for_containers: dict[str, str]


class QueueClient:
    """One process's connection to a ledger. `warn` shows a message to the user."""

    def __init__(self, ledger: Ledger, submission: Submission, warn: Callable[[str], None]) -> None:
        self.ledger = ledger
        self.submission = submission
        self.warn = warn
        self.jobs = OwnJobs(submission)
        self.poller = QueuePoller(ledger, self.jobs)
        self.watcher = JobWatcher(ledger, self.jobs, self.poller, warn)
        self.why_first_waits: Reason | None = None
        self._warned: set[str] = set()
        self._bindings: dict[tuple[int, ...], _Binding] = {}  # by GPU ids

    def submit_first(self, command: CommandLine, *, with_log: bool = False) -> OwnJob:
        """Submit this process's first job, or raise NotPlacedError. Any others go into `jobs.backlog`."""
        submitted = job_changes.submit_first(self.ledger, self.jobs, command, with_log=with_log)
        self.why_first_waits = submitted.reason
        self._note_submission(submitted.warnings)
        return submitted.own

    def submit_list(self, new_list: NewList, *, with_logs: bool) -> JobRegistration:
        """Give a list an id of its own, and submit the first line of `jobs.backlog`. Raise NotPlacedError if denied."""
        self._note_submission(job_changes.submit_list(self.ledger, self.jobs, new_list, with_logs=with_logs))
        assert self.jobs.list_registration is not None
        return self.jobs.list_registration

    def poll(self) -> bool:
        """Touch the jobs' files, watch the GPUs, and return whether `sync` is due. Call it every `poller.interval`."""
        for own in self.jobs.all:
            own.registration.touch_files()
            own.registration.keep_pipe_held()
        is_sync_due = self.poller.poll()
        if not self.poller.has_lost_files:
            self.watcher.poll()
        return is_sync_due

    def sync(self) -> None:
        """Release finished jobs, accept offers and submit the backlog.

        A failed transaction does no harm to this process's jobs. So it causes at most a warning, and the next `poll`
        asks for a retry.
        """
        jobs = self.jobs
        poller = self.poller
        health = self.ledger.health
        # A mere recheck need not wait for the lock, since the lock's holder is doing the same work.
        is_needed = not poller.is_only_rechecking or jobs.can_submit_more or jobs.has_jobs_to_release
        poller.is_only_rechecking = False
        if jobs.has_jobs_to_release or jobs.has_runs_to_log:
            health.cancel_query()  # its processes may still have the job's pipe open
        if jobs.has_jobs_to_release or poller.has_offer():
            health.expire_untraced_use()
        try:
            if jobs.waiting or jobs.backlog or poller.is_anyone_waiting():  # else no GPU will be given out
                health.refresh(self.submission.node.topology)
            view = job_changes.sync(self.ledger, jobs, wait_for_lock=is_needed)
        except (RverifyError, OSError) as error:
            self._report_failure(error, is_needed)
            return
        poller.note_success()
        if jobs.waiting:
            self._warn_of_stopped_jobs(view)

    def mark_of(self, own: OwnJob) -> int:
        """Return the mark that a job's processes carry."""
        return mark_of(self.ledger.directory.origin, own.id)

    def environment_of(self, own: OwnJob, confined_to: IdSet | None = None) -> dict[str, str]:
        """Return the whole environment for the command of a job that has started.

        `confined_to` are the GPUs that the command can open, if it is confined. Its masks then count only those.
        """
        assert own.node_type is not None
        request = own.job.request
        (grant,) = own.job.grants
        accessible = self.submission.accessible_gpus
        topology = self.ledger.health.live_topology(own.node_type.topology)
        if nics_are_exported(own.node_type, request):
            for fault in nic_faults(topology, grant.gpus, own.node_type.settings.nics):
                self.warn(fault.line)
        binding = self._binding_of(topology, own.node_type, request, grant, confined_to)
        change = adapt_to_mps_daemon(binding.change, topology, accessible, self.submission.env, confined_to)
        env = {**change.apply(self.submission.env), **binding.for_containers}
        if confined_to is not None:
            env.update(confinement_variables(self.ledger.directory, confined_to, env))
        if not grant.gpus and OUTER_VARIABLE not in env:
            unbound = IdSet(self._allowed_cpus()) if grant.core_mask else None
            env[OUTER_VARIABLE] = describe_outer(self.submission.env, env, unbound)
        return {**env, JOB_VARIABLE: own.id, ORIGIN_VARIABLE: str(self.ledger.directory.origin)}

    def cpus_of(self, own: OwnJob) -> set[int]:
        """Return the CPUs to bind a started job to. There are none if it is to keep those of this process."""
        (grant,) = own.job.grants
        if own.node_type and grant.core_mask:
            return set(own.node_type.topology.pus_of(grant.cores)) & self._allowed_cpus()
        if self.submission.template.request.need.cores:
            return set()  # it runs on its parent's cores
        return set(self.submission.outer_cpus or ())

    def _binding_of(
        self, topology: Topology, node_type: NodeType, request: Request, grant: Grant, confined_to: IdSet | None
    ) -> _Binding:
        """Return the variables for a grant. The lines of a list get the same few grants, so the last ones are kept."""
        inputs = (topology, node_type, request, grant, confined_to)
        binding = self._bindings.get(grant.gpus)
        if binding is None or binding.inputs != inputs:
            accessible = self.submission.accessible_gpus if confined_to is None else confined_to
            change = grant_environment(topology, node_type, request, grant, accessible)
            binding = _Binding(inputs, change, container_variables(topology, grant.gpus, accessible is not None))
            self._bindings[grant.gpus] = binding
        return binding

    def _allowed_cpus(self) -> set[int]:
        return set(self.submission.outer_cpus or os.sched_getaffinity(0))

    def _note_submission(self, warnings: list[str]) -> None:
        self.poller.note_success()
        for warning in warnings:
            self.warn(warning)

    def _report_failure(self, error: Exception, was_needed: bool) -> None:
        is_only_busy = isinstance(error, LockBusyError) and not error.is_stopped
        if is_only_busy and not was_needed:
            return
        seconds = self.poller.note_failure()
        if not is_only_busy or seconds > _SECONDS_BEFORE_REPORTING_A_BUSY_LOCK:
            self._warn_once(str(error))

    def _warn_of_stopped_jobs(self, view: LedgerView) -> None:
        for job_id, pid in view.stopped_supervisors(self.jobs.by_id).items():
            advice = f"Continue it with: kill -CONT {pid}"
            self._warn_once(f"job {job_id} is stopped, and keeps its GPUs meanwhile. {advice}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.warn(message)
