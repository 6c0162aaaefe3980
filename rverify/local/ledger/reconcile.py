"""Make the stored jobs agree with those that are alive."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Container
from math import ceil
from typing import NamedTuple

from rverify.base.accounts import name_of_uid
from rverify.local.ledger.state import State
from rverify.local.liveness.check import Liveness
from rverify.local.liveness.job_ids import job_number
from rverify.local.machine.holdings import GpuPart, Holding
from rverify.local.machine.socket_text import read_holding, read_submit_time
from rverify.local.store.job_files import JobFiles
from rverify.local.store.job_record import Outcome
from rverify.local.store.stored_jobs import Dispatch, read_grant
from rverify.placement.model.identity import Card
from rverify.placement.model.job import Job
from rverify.placement.model.request import Need, Request
from rverify.placement.schedule.decisions import Ending

_MAX_JOBS_PER_SECOND = 1000


class NextId(NamedTuple):
    """The job counter as it stood at some time. It keeps ids from being used twice if ledger.json is lost."""

    number: int
    time: float

    def safe_at(self, now: float) -> int:
        """Return a job number above any that can have been given out between `time` and `now`."""
        return self.number + _MAX_JOBS_PER_SECOND * max(ceil(now - self.time), 1)


def next_id_from_live_jobs(liveness: Liveness) -> NextId | None:
    """Return the job counter as it stood after the latest job that is still alive, or None if there is none."""
    counters = [NextId(job_number(job_id) + 1, time.time()) for job_id in liveness.unseen_jobs]
    for entry in sorted(liveness.sockets, key=lambda entry: job_number(entry.job_id), reverse=True):
        submitted = read_submit_time(entry)
        if submitted is not None and liveness.is_trusted(entry):
            counters.append(NextId(job_number(entry.job_id) + 1, submitted))
            break
    return max(counters, default=None)


def reconcile(state: State, liveness: Liveness, job_files: JobFiles, own_ids: Container[str] = ()) -> None:
    """Remove the jobs that have died, and recover those that run but that the ledger has lost.

    The jobs in `own_ids` are skipped, since the calling process corrects those itself.
    """
    for job in state.jobs:
        if job.id in own_ids:
            continue
        dispatch = state.dispatches[job.id]
        is_preemptible = (job.preemptible_after is not None or job.preempted_for) and dispatch.accepted
        if not liveness.is_alive(job.id):
            _remove_dead_job(state, job, job_files)
            continue
        if dispatch.accepted:
            job_files.note_alive(job.id)
        if is_preemptible and not liveness.is_supervised(job.id, dispatch.process):
            # No supervisor is left to end it, so no other job may wait for its preemption.
            state.put(job._replace(preemptible_after=None, preempted_for=None), dispatch)
    for entry in liveness.sockets:
        if entry.job_id in own_ids or state.has_begun(entry.job_id):
            continue
        holding = read_holding(entry)
        if holding and liveness.is_trusted(entry) and not _was_released(holding, liveness, job_files):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # a forged socket
                state.put(_recovered_job(holding, state), Dispatch(None, accepted=True))
    for job_id, has_started in liveness.unseen_jobs.items():
        if has_started and job_id not in own_ids:
            state.put(_recovered_job(_whole_node(job_id, state), state), Dispatch(None, accepted=True))


def _whole_node(job_id: str, state: State) -> Holding:
    """Return all of the node, as held by a job of which it is known only that it runs. Its supervisor corrects that."""
    node_type = state.node_type
    return Holding(
        directory_key="",
        uid=os.geteuid(),
        job_id=job_id,
        submitted=state.now,
        start=state.now,
        gpus=tuple(GpuPart(Card(gpu.gpu.id), sessions=0) for gpu in node_type.gpus),
        gpu_memory=0,
        cores=state.topology.core_ids,
        memory=state.topology.memory or 0,
        resources=tuple(sorted(node_type.resources.items())),
        job_type=None,
    )


def ending_of(outcome: Outcome | None) -> Ending:
    """Return what the event of a job's end says of its outcome."""
    return Ending(outcome.state, outcome.exit_status) if outcome else Ending()


def _remove_dead_job(state: State, job: Job, job_files: JobFiles) -> None:
    """Remove a job that its own process has not released. It may have died long ago, as before a reboot."""
    record = job_files.read(job.id, job.user)
    outcome = record.outcome if record else None
    ending = ending_of(outcome) if outcome else Ending(job_files.state_without_outcome(record))
    state.remove(job.id, ending=ending, last_alive=job_files.last_alive(job.id, job.user))


def _was_released(holding: Holding, liveness: Liveness, job_files: JobFiles) -> bool:
    """Return whether a job has ended, and some process merely has a copy of its socket.

    Any child of the job's process has one between fork and exec. Recovering the job would count it twice in `usage`.
    """
    record = job_files.read(holding.job_id, holding.uid)
    has_outcome = record is not None and record.outcome is not None
    return has_outcome and not liveness.has_pipe_or_processes(holding.job_id, holding.uid)


def _recovered_job(holding: Holding, state: State) -> Job:
    """Return a job that holds what a socket says. The job's own process, if it can, replaces it with the real one."""
    gpu_ids = [part.card.id for part in holding.gpus]
    sessions = [part.sessions for part in holding.gpus]
    need = Need(
        cores=len(holding.cores),
        gpus=len(gpu_ids),
        sessions=max(sessions, default=0),
        gpu_memory=holding.gpu_memory,
        memory=holding.memory,
        resources=holding.resources,
        type=holding.job_type,
    )
    request = Request(need)
    held = {
        "host": state.node.node.host,
        "cores": str(holding.cores),
        "gpus": gpu_ids,
        "sessions": sessions,
        "nics": [],
    }
    return Job(
        id=holding.job_id,
        request=request,
        name="(recovered)",
        submitted=holding.submitted,
        start=holding.start,
        user=holding.uid,
        user_name=name_of_uid(holding.uid),
        sequence=job_number(holding.job_id),
        grants=(read_grant(held, request, state.node_type),),
    )
