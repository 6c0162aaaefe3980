"""Shorthand for driving a `SlurmCluster`."""

import json

from support import RVERIFY

from rverify import Card, Machine, ResourceSet, synthesize
from rverify.topology import driver_stamps
from rverify.topology.reader import parse_with_tree
from rverify.topology.xml_tree import write_xml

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


def replace_dump(cluster, host, text):
    """In one step, since a health check may be reading it."""
    (cluster.folder / "new.xml").write_text(text)
    (cluster.folder / "new.xml").replace(cluster.node_xml(host))


def with_driver_facts(machine, **facts_of):
    """The XML of a machine whose driver has said this of some devices, such as nvml1=DriverStamp(state="lost")."""
    parsed = parse_with_tree(synthesize(machine), "synthetic")
    for device in (each for each in parsed.machine.objects() if each.attrs.get("name") in facts_of):
        driver_stamps.write(device, facts_of[device.attrs["name"]])
    return write_xml(parsed.root)


def hybrid_xml():
    """One socket of 8 cores of 2 threads, of which the last 4 are efficiency cores."""
    kind = '<cpukind cpuset="0x0000f0f0"><info name="CoreType" value="IntelAtom"/></cpukind>'
    return synthesize(Machine(1, 8, 2, cards=[Card()])).replace("</topology>", f"{kind}</topology>")
