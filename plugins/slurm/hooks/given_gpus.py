"""Record which jobs were last given each of a node's GPUs.

The Prolog is told a job's GPUs on its node, and later nobody is. A task with --gpus-per-task knows only its own, and
the controller does not list those of a job that has ended.
"""

from __future__ import annotations

from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.rspec.idset import IdSet

_FILE = "jobs"  # the TaskProlog reads it too, in bound_step.py
_JOBS_PER_GPU = 64  # many jobs can have shards of one


def note_job(files: NodeFiles, job: str, given: IdSet) -> None:
    """Record the GPUs of a job that is starting, by Slurm's index. Call it with the node's files locked."""
    jobs_by_gpu = {}
    for index, jobs in recent_jobs(files).items():
        jobs_by_gpu[index] = [other for other in jobs if other != job]  # a requeued job may have had other GPUs
    for index in given:
        jobs_by_gpu[index] = [*jobs_by_gpu.get(index, ()), job][-_JOBS_PER_GPU:]
    files.save_record(_FILE, {"jobs_by_gpu": jobs_by_gpu})


def recent_jobs(files: NodeFiles) -> dict[int, list[str]]:
    """Return the ids of the last jobs that were given each GPU, by Slurm's index."""
    try:
        stored = files.load_record(_FILE)["jobs_by_gpu"]
        return {int(index): list(map(str, jobs)) for index, jobs in stored.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
