"""Find the jobs that held a node's GPUs, and requeue a job that must not start on them."""

from __future__ import annotations

import re

from rverify.base.errors import RverifyError
from rverify.plugins.slurm.hooks.controller import Controller
from rverify.plugins.slurm.hooks.given_gpus import recent_jobs
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.plugins.slurm.jobs.records import JobRecord, read_listing
from rverify.plugins.slurm.jobs.scontrol import checked_job_id
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet

_REQUEUE_FLAGS = re.compile(r"^\s+Requeue=(?P<allowed>[01]) Restarts=\S+ BatchFlag=(?P<batch>[0-9]+) ", re.MULTILINE)


def gpu_holders(
    controller: Controller, config: NodeConfig, files: NodeFiles, starting_job: str, since: float | None
) -> dict[int, list[str]] | None:
    """Return, by GPU id, the jobs that hold it or a share of it, as in `12 (user1)`.

    A fault often ends its job before a hook runs, so jobs that have ended after the time `since` count too, for as
    long as the controller keeps them (MinJobAge). `starting_job` is the one whose Prolog this is, and does not count.
    Return None if the controller does not say.
    """
    try:
        jobs, _unreadable = read_listing(controller.scontrol("--all", "show", "job", "-d"))
    except RverifyError:
        return None
    recent = recent_jobs(files)
    holders: dict[int, list[str]] = {}
    for job in jobs:
        indexes = _held_indexes(job, config.host)
        if not indexes and since is not None and job.ended >= int(since):
            indexes = IdSet(index for index, job_ids in recent.items() if job.id in job_ids)
        if job.id != starting_job:
            for gpu in config.ids_at(indexes):
                holders.setdefault(gpu, []).append(f"{job.label} ({job.submission.user or 'unknown user'})")
    return holders


def requeue(controller: Controller, job_id: str, is_forced: bool) -> str:
    """Put a job back in the queue before its Prolog fails, and return what becomes of it, for the log.

    Slurm requeues and holds the job of a Prolog that fails, unless that job is pending already. So no hold comes about,
    and none ever has to be released. `is_forced`: the site has PrologFlags=ForceRequeueOnFail.
    """
    try:
        text = controller.scontrol("show", "job", checked_job_id(job_id))
        job = next((job for job in read_listing(text)[0] if job.id == job_id), None)
        flags = _REQUEUE_FLAGS.search(text)
        if job is None or flags is None:
            raise RverifyError("its record cannot be read")
        is_allowed = flags["allowed"] == "1"
        if flags["batch"] == "0" or not (is_allowed or is_forced):
            return "It cannot be requeued, so Slurm ends it."
        # The bare id of an array's last task means the whole array. A heterogeneous job is requeued as one.
        name = job.label.partition("+")[0]
        if is_allowed:
            _requeue_unless_ended(controller, name)
        else:
            _force_requeue(controller, name)
    except RverifyError as error:
        return f"It was not requeued: {error}. If Slurm holds it, run: scontrol release {job_id}"
    return "It is requeued, to run elsewhere."


def _requeue_unless_ended(controller: Controller, name: str) -> None:
    # Without `Incomplete`, a job that its user has just cancelled would come back.
    controller.scontrol("requeue", "Incomplete", name)


def _force_requeue(controller: Controller, name: str) -> None:
    """Requeue a job that has --no-requeue, and leave it that option."""
    controller.scontrol("update", f"JobId={name}", "Requeue=1")
    try:
        _requeue_unless_ended(controller, name)
    finally:
        controller.scontrol("update", f"JobId={name}", "Requeue=0")


def _held_indexes(job: JobRecord, host: str) -> IdSet:
    """Return Slurm's indexes of the GPUs that a job holds on a node, whole or in part. An ended job has none."""
    for node in job.nodes:
        if host in node.hosts:
            return node.gpus | IdSet(shard.gpu_index for shard in node.shards)
    return IdSet()
