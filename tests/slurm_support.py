"""Shorthand for driving a `SlurmCluster`."""

import json

from support import RVERIFY

from rverify import ResourceSet

# Prints the GPUs whose file the device cgroup lets through. No driver answers, so even those fail, but otherwise.
OPENING = "for file in dev/nvidia*; do cat $file 2>&1 | grep -q permitted || echo ${file#dev/nvidia}; done"


def submit(cluster, *options, script="sleep 600", wait=False):
    job = cluster.out("sbatch", "--parsable", "-o/dev/null", *options, f"--wrap={script}")
    if wait:
        cluster.wait_until(lambda: cluster.out("squeue", "-ho%T", "-j", job) == "RUNNING", f"job {job}")
    return job


def running(cluster):
    return len(cluster.out("squeue", "-h", "-tRUNNING", "-o%i").split())


def cancel_all(cluster):
    cluster.run("scancel", "--user=root")
    cluster.wait_until(lambda: not cluster.out("squeue", "-h"), "the jobs to end")


def held_gpus(cluster, job):
    r = ResourceSet.from_dict(json.loads(cluster.out(RVERIFY, "slurm", "to-r", job)))
    return str(r.with_shared_gpus().groups[0].gpus)
