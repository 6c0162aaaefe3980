"""Check that `slurm lint` finds an error exactly when a real Slurm does not give what the files say. This needs root.

    RVERIFY_SLURM_PREFIX=/opt/slurm python tests/gres_agreement.py FIRST_SEED COUNT

Each seed is one configuration from `gres_cases`, on which slurmctld and slurmd are started.
"""

import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from gres_cases import CORES_PER_SOCKET, MAX_GPUS, MODELS, generate

from rverify import Card, Gpu, Machine, SlurmCluster, UnavailableError, parse_topology, synthesize
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.lint.checks import lint
from rverify.plugins.slurm.slurmd.node_config import NodeConfig

# What the daemons log when they carry on without a part of the files.
DROPPED = re.compile(
    r"error: .*(Invalid GRES (data|configured)|Ignoring (invalid Links|gres.conf record)|unknown autodetect"
    r"|In-line AutoDetect|Discarding gres/|invalid GRES core spec|Bad GRES conf).*"
)


class Verdicts(NamedTuple):
    """The verdicts of Slurm and of lint on one configuration."""

    slurm: str  # the first problem, or empty
    lint: list  # its errors
    has_same_order: bool  # of the GPUs, which is what every index in a mask or a job means

    @property
    def agree(self):
        """Return whether both accept the files or both refuse them, with the GPUs in the same order."""
        return bool(self.slurm) == bool(self.lint) and self.has_same_order


class CaseCluster(SlurmCluster):
    """A cluster of one node with a case's files. It lints them before the daemons start, since those may fail."""

    def __init__(self, xml, case):
        shape = {"Sockets": str(case.sockets), "CoresPerSocket": str(CORES_PER_SOCKET), "Gres": ",".join(case.gres)}
        settings = {"GresTypes": ",".join(case.gres_types), "DebugFlags": "Gres", **case.settings}
        super().__init__(xml, nodes=1, node={**shape, **case.node_values}, settings=settings, gres=case.gres_conf())
        self.case = case
        self.errors = []
        self.order = []  # lint's GPUs: the files of each, or the card that AutoDetect finds

    def _device_files(self, node):
        files = super()._device_files(node)
        # The files of MIG instances are made too, under an id that no GPU has.
        return {**files, -1: [f"{self.folder}/dev/nvidia-cap{n}" for n in range(6)]}

    def _write_config(self):
        super()._write_config()
        conf = SlurmConf(str(self.conf))
        node = self._fake_driver() if self.case.has_driver else None
        self.order = [gpu.files or gpu.detected for gpu in NodeConfig(conf, "node0", node, self.version).gpus]
        # A node with gpu-order-unsafe does come up, so that error is left out.
        errors = lint(conf, node, None, self.version).errors
        self.errors = [f"{finding.code}: {finding.message}" for finding in errors if finding.code != "gpu-order-unsafe"]

    def _fake_driver(self):
        """Write fake_gpus.conf, Slurm's stand-in for NVML, and return the same cards as `rverify dump` has them."""
        case = self.case
        cpus = case.sockets * CORES_PER_SOCKET
        rows = []
        for index, card in enumerate(case.cards):
            links = ",".join("-1" if other == index else "0" for other in range(len(case.cards)))
            name = MODELS[card].lower().replace(" ", "_")
            rows.append(f"{name}|{cpus}|{case.cores_of(index)}|{links}|{self.folder}/dev/nvidia{index}\n")
        (self.folder / "fake_gpus.conf").write_text("".join(rows))
        cards = [Card(case.socket_of(index), model=MODELS[card]) for index, card in enumerate(case.cards)]
        xml = synthesize(Machine(case.sockets, CORES_PER_SOCKET, cards=cards))
        (self.folder / "node.xml").write_text(xml)
        self.env["HWLOC_XMLFILE"] = str(self.folder / "node.xml")
        node = parse_topology(xml)
        gpus = (replace(gpu, device_files=(f"{self.folder}/dev/nvidia{gpu.id}",)) for gpu in node.gpus)
        return replace(node, gpus=tuple(gpus))


def compare(case):
    """Start Slurm on a case, and return its verdict and lint's."""
    with tempfile.NamedTemporaryFile("w") as xml:
        print(synthesize(Machine(1, 1, cards=[Card()] * (MAX_GPUS + 1))), file=xml, flush=True)
        cluster = CaseCluster(xml.name, case)
        try:
            with cluster:
                problem = next(slurm_problems(cluster), "")
                return Verdicts(problem, cluster.errors, bool(problem) or has_same_order(cluster))
        except UnavailableError as error:
            if "did not start" not in str(error):
                raise
            return Verdicts(str(error), cluster.errors, True)


def slurm_problems(cluster):
    """Yield each way in which a running cluster falls short of what its files were meant to give."""
    if cluster.node_states() != ["idle"]:
        yield f"{cluster.node_states()}: {cluster.out('sinfo', '-ho%E')}"
    yield from (found[0] for found in DROPPED.finditer(cluster.log()))
    shown = re.sub(r"\(.*?\)|:no_consume", "", cluster.out("sinfo", "-ho%G"))
    for entry in cluster.case.intended:
        name, *type_, count = re.sub("(?i):no_consume", "", entry).split(":")
        is_shared = name in ("shard", "mps")
        asked = ":".join([name, *type_, "1" if is_shared else count])  # a job's shares are on one GPU
        if cluster.run("sbatch", "--test-only", f"--gres={asked}", "--wrap=true", check=False).returncode:
            yield f"no job can have {asked}; the node has {shown}"
        if is_shared and sum(map(int, re.findall(rf"{name}(?::[\w.]+)?:([0-9]+)(?:,|$)", shown))) < int(count):
            yield f"{entry} was declared; the node has {shown}"
    yield from _split_mig_instances(cluster)
    yield from _changed_shares(cluster)


def _registered_files(cluster):
    """Return the files of slurmd's GPUs, in its order."""
    return re.findall(r"Gres Name=gpu .*?File=(\S+)", cluster.log())


def _split_mig_instances(cluster):
    for count, files in re.findall(r"Gres Name=gpu .*?Count=([0-9]+) .*?File=(\S+)", cluster.log()):
        if "nvidia-cap" in files and int(count) == len(files.split(",")):
            yield f"each file of {files} is taken for a GPU"


def _changed_shares(cluster):
    """Compare the shards or MPS shares that gres.conf gives each GPU with those in the controller's log."""
    for name in {entry.partition(":")[0] for entry in cluster.case.intended} & {"shard", "mps"}:
        written = []
        for line in cluster.case.named(name):
            written += _counts_by_file(line)
        # Take the last state that the controller logged for this GRES, up to that of the next GRES.
        log_tail = cluster.log().rpartition(f"gres/{name}: state for")[2]
        state = re.split(r"gres/\w+: state for", log_tail)[0]
        counts = [int(count) for count in re.findall(r"topo_gres_cnt_avail\[[0-9]+\]:([0-9]+)", state)]
        if written and sorted(filter(None, counts)) != sorted(filter(None, written)):
            yield f"the {name} counts {written} became {counts}"


def _counts_by_file(line):
    """Return the count that a line of shares gives to each of its files. Its keys may be in any case, or end in s."""
    values = {key.lower().rstrip("s"): value for key, value in line.items()}
    if "file" not in values:
        return []
    range_end = re.search(r"-([0-9])\]", values["file"])  # every range starts at 0
    file_count = int(range_end[1]) + 1 if range_end else 1
    total = int(values.get("count", str(file_count)).replace("1K", "1024"))
    return [total // file_count] * file_count


def has_same_order(cluster):
    """Return whether slurmd lists the GPUs' files in the order that lint predicts."""
    actual = []
    for files in _registered_files(cluster):
        actual += cluster.out("scontrol", "show", "hostnames", files).split()
    predicted = []
    for gpu in cluster.order:
        predicted += gpu.device_files if isinstance(gpu, Gpu) else gpu or ()
    return actual == predicted


def main(first, count):
    """Compare `count` seeds from `first` on. Print each disagreement, and then the totals."""
    tally = Counter()
    for seed in range(first, first + count):
        case = generate(seed)
        verdicts = compare(case)
        if verdicts.agree:
            tally["both refuse" if verdicts.slurm else "both accept"] += 1
        else:
            tally["disagree"] += 1
            print(f"seed {seed} {case.mistakes}: {verdicts}")
            print(f"  {case.gres_types} {case.gres}\n{case.gres_conf()}", flush=True)
    print(dict(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
