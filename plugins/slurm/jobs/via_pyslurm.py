"""A job's record through pyslurm, in a process of its own: its calls cannot be interrupted, and it exits on an error.

pyslurm does not say which GPU a shard is on, and it must match Slurm's release. In both cases scontrol answers.
"""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Mapping

from rverify.base.errors import UnavailableError
from rverify.plugins.slurm.jobs.records import JobRecord, NodeRecord
from rverify.plugins.slurm.jobs.scontrol import ask
from rverify.rspec.idset import IdSet


class CannotAnswerError(UnavailableError):
    pass


def load_record(job_id: str, env: Mapping[str, str], timeout: float) -> JobRecord:
    if importlib.util.find_spec("pyslurm") is None:
        raise CannotAnswerError("pyslurm is not installed; install the release that matches Slurm's")
    done = ask(["env", "--chdir=/", sys.executable, "-m", __name__, job_id], env, timeout, "pyslurm")
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        raise CannotAnswerError(f"pyslurm: {said}. If it is not of Slurm's release, use --via scontrol")
    job = json.loads(done.stdout)
    nodes = tuple(NodeRecord((host,), IdSet.coerce(cores), IdSet.coerce(gpus)) for host, cores, gpus in job["nodes"])
    return JobRecord(job_id, job_id, job["state"], job["start"], job["end"], nodes, counts_cores=True)


def _describe(job_id: str) -> dict[str, object]:
    import pyslurm

    job = pyslurm.Job.load(int(job_id)) if job_id.isdigit() else None
    if job is None or job.array_id or job.heterogeneous_id:
        sys.exit("arrays and heterogeneous jobs need scontrol")
    nodes = []
    for host, layout in job.get_resource_layout_per_node().items():
        held = {name.removeprefix("gres/"): gres for name, gres in layout["gres"].items() if gres["count"]}
        if any(name.startswith(("shard", "mps")) for name in held):
            sys.exit("it does not say which GPU a shard is on")
        gpus = [gres["indexes"] for name, gres in held.items() if name.partition(":")[0] == "gpu"]
        nodes.append((host, layout["cpu_ids"], gpus))
    end = (job.time_limit and job.end_time) or 0  # with no limit, Slurm's end time is a year ahead
    return {"state": job.state, "start": job.start_time or 0, "end": end, "nodes": nodes}


if __name__ == "__main__":
    json.dump(_describe(sys.argv[1]), sys.stdout)
