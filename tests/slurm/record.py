"""Record `scontrol show job -d` from a real Slurm into fixtures/slurm/RELEASE/. Needs root.

RVERIFY_SLURM_PREFIX=/opt/slurm python tests/slurm/record.py
"""

import tempfile
from pathlib import Path

from rverify import Card, Machine, SlurmCluster, synthesize

MACHINE = Machine(2, 8, 2, cards=[Card(0, model="T4"), Card(0, model="T4"), Card(1, model="A100")])
POLICY = {"mode": "priority", "nodes": [{"gpus": [{"ids": n, "max_sessions": m} for n, m in enumerate((18, 15, 22))]}]}
# Each case is a list of submissions. The last one is recorded, and the others only take up room.
CASES = {
    "typed": ["--gres=gpu:t4:2 -c4"],
    "merged": ["-N2 --gres=gpu:a100:1 --gres-flags=enforce-binding -c2 -t10"],
    "unlike": ["-w node0 --gres=gpu:t4:1 -c2", "-N2 --gres=gpu:t4:1 -c2"],
    "shards": ["--gres=shard:17", "-w node0 --gres=shard:3"],
    "array": ["-w node0 --array=1-2 --gres=gpu:t4:1"],
    "heterogeneous": ["-w node0 --gres=gpu:t4:1 : -w node1 --gres=gpu:a100:1 --gres-flags=enforce-binding"],
    "no-gpu": ["-c6"],
    "pending": ["--hold"],
}


def record(cluster, submissions):
    for options in submissions:
        job = cluster.out("sbatch", "--parsable", "-o/dev/null", *options.split(), "--wrap=sleep 600")
        wanted = {"PENDING" if "--hold" in options else "RUNNING"}
        cluster.wait_until(lambda wanted=wanted: set(cluster.out("squeue", "-ho%T").split()) == wanted)
    text = cluster.run("scontrol", "show", "job", job, "-d", env={"TZ": "UTC"}).stdout
    cluster.run("scancel", "--user=root")
    cluster.wait_until(lambda: not cluster.out("squeue", "-h"))
    return text


def main():
    with tempfile.NamedTemporaryFile("w") as xml:
        print(synthesize(MACHINE), file=xml, flush=True)
        with SlurmCluster(xml.name, policy=POLICY) as cluster:
            folder = Path(__file__).parents[2] / "fixtures/slurm/{}.{:02d}".format(*cluster.version)
            folder.mkdir(parents=True, exist_ok=True)
            for name, submissions in CASES.items():
                (folder / f"{name}.txt").write_text(
                    record(cluster, submissions).replace(str(cluster.folder), "/cluster")
                )


if __name__ == "__main__":
    main()
