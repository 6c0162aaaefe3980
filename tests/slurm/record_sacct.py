"""Record `sacct` from a real slurmdbd into fixtures/sacct/RELEASE/. Needs root, slurmdbd and MariaDB.

RVERIFY_SLURM_PREFIX=/opt/slurm PYTHONPATH=tests python tests/slurm/record_sacct.py
"""

import tempfile
import time
from pathlib import Path

from accounted_cluster import AccountedCluster

from rverify import Card, Machine, synthesize
from rverify.formats.sacct_table import COLUMNS

MACHINE = Machine(2, 8, 2, cards=[Card(0, model="T4"), Card(0, model="T4"), Card(1, model="A100")])
POLICY = {"mode": "priority", "nodes": [{"gpus": [{"max_sessions": 4}]}]}
# The name of each job, its options and its script.
JOBS = [
    ("steps", "--gres=gpu:2 -c4 --mem=200M -t10", "srun sleep 1; srun --gres=gpu:1 sleep 1"),
    ("typed", "--gres=gpu:a100:1 -c2 --mem-per-cpu=50M", "sleep 2"),
    ("two-nodes", "-N2 --gres=gpu:t4:2 -c2 --mem=100M", "sleep 2"),
    ("uneven", "-N2 --gpus=3 -n2", "sleep 1"),
    ("shards", "--gres=shard:3", "sleep 2"),
    ("array", "--array=1-3 --gres=gpu:1", "sleep 1"),
    ("both", "--gres=gpu:t4:1 : --gres=gpu:a100:1", "sleep 1"),
    ("no|gpu", "-c6", "exit 3"),
    ("tasks", "-N2 -n4 -c2 --gpus-per-task=1 --mem-per-cpu=20M", "srun sleep 1"),
    ("later", "--gres=gpu:1 --begin=now+5", "true"),
]
FORMATS = {
    "usual.txt": "-P -o JobID,User,Submit,Elapsed,NNodes,AllocTRES",
    "trailing-bar.txt": "-p -o State,AllocTRES,End,Start,Submit,JobID,Timelimit,ReqTRES,JobName",
    "columns.txt": "-P -X -o JobIDRaw,JobName,Submit,ElapsedRaw,AllocNodes,NCPUS,ReqMem,ReqTRES,Partition,NodeList",
    "advised.txt": f"-P -o {COLUMNS}",
    "all.txt": "-P -X -o ALL",
}


def run_jobs(cluster):
    def submit(name, options, script):
        return cluster.out("sbatch", "--parsable", "-o/dev/null", "-J", name, *options.split(), f"--wrap={script}")

    for job in JOBS:
        submit(*job)
        time.sleep(1)
    cluster.wait_until(lambda: not cluster.out("squeue", "-h"), "the jobs to end", 120)
    cluster.run("scancel", submit("cancelled", "--gres=gpu:1 --hold", "true"))
    submit("running", "--gres=gpu:1 -t30", "sleep 600")
    submit("pending", "--array=1-4 -N2 --gres=gpu:3", "true")
    time.sleep(15)  # the controller tells slurmdbd of jobs in batches


def main():
    with tempfile.NamedTemporaryFile("w") as xml:
        print(synthesize(MACHINE), file=xml, flush=True)
        with AccountedCluster(xml.name, policy=POLICY) as cluster:
            run_jobs(cluster)
            folder = Path(__file__).parents[2] / f"fixtures/sacct/{cluster.version}"
            folder.mkdir(parents=True, exist_ok=True)
            for name, options in FORMATS.items():
                text = cluster.run("sacct", "-a", *options.split(), env={"TZ": "UTC"}).stdout
                (folder / name).write_text(text.replace(str(cluster.folder), "/cluster"))
            cluster.run("scancel", "--user=root")


if __name__ == "__main__":
    main()
