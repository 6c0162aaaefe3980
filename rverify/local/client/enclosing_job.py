"""Find the job that a `run` is itself part of. It then queues for what that job holds, in a ledger of the job's own.

A job without GPUs has none to share out. A `run` that wants some joins the queue of that job itself, as its *child*.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import named_ids
from rverify.local.client.lookup import directory_of_job, enclosing_state_dir
from rverify.local.ledger.admin import view_live_jobs
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.parents import holds_host_resources
from rverify.local.ledger.submission import Submission
from rverify.local.ledger.view import LedgerView
from rverify.local.store.cancel_requests import is_cancel_requested
from rverify.local.store.directory import StateDirectory
from rverify.local.store.rules import PolicySource, Rules
from rverify.local.store.stored_node import StoredNode
from rverify.local.system.marks import JOB_VARIABLE
from rverify.placement.model.job import Job
from rverify.placement.model.node import Inherited, Offer
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import HOST_MEMORY
from rverify.rspec.idset import IdSet


class EnclosingJob(NamedTuple):
    """The innermost job around the caller, as the runs within it see it."""

    ledger: Ledger  # of those runs
    node: StoredNode  # the machine, of which only the job's part is on offer
    rules: Rules | None  # for a new ledger
    description: str | None  # added to the error if a run does not fit
    supervisors: tuple[int, ...] = ()  # the pids of the `run`s over this job and over those around it
    job_ids: tuple[str, ...] = ()  # of this job and of those around it
    parent: Job | None = None  # the job without GPUs whose own ledger `ledger` is


class RunningJob(NamedTuple):
    """One of the jobs around the caller."""

    job: Job
    view: LedgerView  # of `ledger`
    ledger: Ledger  # the one that has the job


def find_enclosing_job(env: Mapping[str, str], named_state_dir: Path | None, wants_gpus: bool) -> EnclosingJob | None:
    """Return the innermost running job that the caller's environment names.

    Return None if the caller names another state directory, or if the job is over: a shell can outlive its job.
    """
    origin = enclosing_state_dir(env)
    if origin is None or (named_state_dir and named_state_dir.resolve() != origin.resolve()):
        return None
    innermost = None
    supervisors: list[int] = []
    job_ids: list[str] = []
    for job, view, ledger in jobs_around(env):
        lineage = [job.id, *view.parents_of(job.id)]
        job_ids += lineage
        supervisors += (pid for job_id, pid in view.supervisors.items() if job_id in lineage)
        if innermost and innermost.parent:
            continue  # a job within one that has no GPUs has none either
        if job.grants[0].gpus or (not wants_gpus and holds_host_resources(job.request.need)):
            gpus = named_ids("GPU", IdSet(job.grants[0].gpus))
            description = f"This run is within job {job.id}, which holds only {job.request.describe()} ({gpus})."
            node = StoredNode(view.node.topology, _offer_within(job, view.node.offer))
            innermost = EnclosingJob(ledger.inside(job.id), node, _rules_within(view), description)
        elif innermost:
            innermost = innermost._replace(parent=job)
        else:
            innermost = EnclosingJob(ledger, view.node, rules=None, description=None, parent=job)
    return innermost._replace(supervisors=tuple(supervisors), job_ids=tuple(job_ids)) if innermost else None


def is_sent_to_end_enclosing_job(sender: int, submission: Submission, origin: Path) -> bool:
    """Return whether the pid that has sent SIGTERM is ending one of the jobs that a submission was made within."""
    if sender in submission.enclosing_supervisors:
        return True
    # A fork of a job's `run` takes over once its command has exited. And `cancel` itself signals a job that has none.
    for job_id in submission.enclosing_ids:
        with contextlib.suppress(InputError, OSError):
            directory = directory_of_job(StateDirectory(origin), job_id)
            record = directory.job_files.read(job_id, os.geteuid())
            if record and record.supervisor and record.supervisor.pid == sender:
                return True
            if record and is_cancel_requested(directory.layout, record):
                return True
    return False


def jobs_around(env: Mapping[str, str]) -> Iterator[RunningJob]:
    """Yield the caller's running jobs that this environment names, outermost first: job 3, then 3.1, then 3.1.2."""
    origin = enclosing_state_dir(env)
    if origin is None:
        return
    try:
        StateDirectory(origin)
    except InputError:
        return  # it is gone, and must not be made again
    ledger = Ledger(StateDirectory(origin, create=True), env)
    numbers = env[JOB_VARIABLE].split(".")
    for depth in range(1, len(numbers) + 1):
        if depth > 1:
            ledger = ledger.inside(".".join(numbers[: depth - 1]))
        view = view_live_jobs(ledger)
        job = view.running.get(".".join(numbers[:depth]))
        if job is None or job.user != os.geteuid():
            return
        yield RunningJob(job, view, ledger)


def _offer_within(job: Job, outer: Offer) -> Offer:
    """Return the resources that a job offers to the runs within it. `outer` is what was on offer to the job itself."""
    (grant,) = job.grants
    amounts = dict(grant.need.resources)
    if grant.need.memory:
        amounts[HOST_MEMORY] = grant.need.memory
    outer_shares = {share.id: share for share in (outer.inherited or Inherited()).gpus}
    # A job that took the whole of a GPU, of which the outer job had only a share, has just that share.
    shares = tuple(share if share.sessions else outer_shares.get(share.id, share) for share in grant.shares)
    return Offer(grant.cores or outer.cores, IdSet(grant.gpus), Inherited(shares, tuple(sorted(amounts.items()))))


def _rules_within(outer: LedgerView) -> Rules:
    """Return the outer policy without its queue and its limits on users, which the job has already passed."""
    data = {key: value for key, value in outer.policy.data.items() if key not in ("queue", "users")}
    return Rules(Policy.from_dict(data), standing=PolicySource() if outer.has_standing_policy else None)
