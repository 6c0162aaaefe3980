"""What the submission plugin decides, in every version of Lua on PATH. test_submission_live.py runs it in Slurm."""

import os
import random
import shutil
import subprocess

import pytest
from support import seeds, write

from rverify import parse_policy
from rverify.base.lua import to_lua
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.submission.install import PluginFiles, PluginOptions
from rverify.plugins.slurm.jobs.nodes import parse_nodes
from rverify.plugins.slurm.jobs.requests import read_submission
from rverify.plugins.slurm.watch.never import NodeLimits

FOUND = (shutil.which(name) for name in ("lua", "lua5.1", "lua5.2", "lua5.3", "lua5.4"))
INTERPRETERS = sorted({os.path.realpath(path) for path in FOUND if path})
pytestmark = pytest.mark.skipif(not INTERPRETERS, reason="needs lua")

# Prints a line for each job: its lists of TRES afterwards, or the message that refuses it. Processes cannot be started.
PROGRAM = """
local said
slurm = { SUCCESS = 0, log_info = function() end, log_error = function(...) error(string.format(...), 0) end }
slurm.reservations = { large = { node_list = "rack1b1" } }
function slurm.log_user(...) said = string.format(...) end
os.execute, io.popen = nil, nil
dofile(script)
for _, job in ipairs(jobs) do
    local verdict
    if job.record then
        verdict = slurm_job_modify(job, job.record, partitions, 0)
    else
        verdict = slurm_job_submit(job, partitions, 0)
    end
    print(verdict == 0 and (job.tres_per_node or job.tres_per_task or "accepted") or said)
end
"""
CONF = """GresTypes=gpu,shard,mps
NodeName=DEFAULT Gres=gpu:small:2,shard:small:32
NodeName=s[08-10] \\
    RealMemory=1  # Gres=gpu:9
Include more.conf
NodeName=m1 Gres=gpu:2,mps:200
NodeName=cpu1 Gres=""
"""
MORE = "NodeName=rack[1-2]b[1,3] Gres=gpu:big:1,shard:big:20 Features=hbm,ib\n"
GRES = """NodeName=s[08-10] Name=gpu Type=small File=/dev/nvidia[0-1]
NodeName=rack[1-2]b[1,3] Name=gpu Type=big File=/dev/nvidia0
NodeName=m1 Name=gpu File=/dev/nvidia[0-1]
"""
POLICY = {
    "nodes": [
        {"hosts": "s[08-10]", "gpus": [{"session_memory": "1G", "memory": "16900M"}]},
        {"hosts": "rack1b[1,3],rack2b[1,3]", "gpus": [{"session_memory": "4G"}]},
    ]
}
PARTITIONS = {
    "small": {"nodes": "s[08-10],cpu1", "flag_default": 1, "state_up": 3},
    "big": {"nodes": "rack[1-2]b[1,3]"},
    "both": {"nodes": "s[08-10],rack[1-2]b[1,3]"},
    "mps": {"nodes": "m1"},
    "growing": {"nodes": "s[08-10],dynamic1"},
    "empty": {},
    "closed": {"nodes": "s08", "state_up": 0, "alternate": "big"},
}


def make_site(folder, conf=CONF, more=MORE, gres=GRES):
    write(folder / "more.conf", more)
    write(folder / "gres.conf", gres)
    plugin = PluginFiles(str(write(folder / "slurm.conf", conf)), {}, {})
    plugin.install(PluginOptions(parse_policy(POLICY)), {"PATH": "/nonexistent"})
    for path, text in plugin.files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return folder


def outcomes(folder, jobs, lua=None, partitions=PARTITIONS):
    values = {"script": str(folder / "job_submit.lua"), "jobs": jobs, "partitions": partitions}
    program = "".join(f"local {name} = {to_lua(value)}\n" for name, value in values.items()) + PROGRAM
    done = subprocess.run([lua or INTERPRETERS[0], "-"], input=program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def job(gres, partition=None, **fields):
    return {"tres_per_node": ",".join(f"gres/{entry}" for entry in gres.split(",")), "partition": partition, **fields}


def pending(gres, partition, **fields):
    return {**job(gres, partition), "job_id": 1, "job_state": 0, **fields}


CASES = [
    (job("vram:8G"), "gres/shard:8"),
    ({"tres_per_node": "gres:nic:1,gres:vram:8193M"}, "gres:nic:1,gres:shard:9"),
    ({"tres_per_task": "cpu=2,gres/vram=2GiB"}, "cpu=2,gres/shard=2"),
    (job("vram:2gb"), "gres/shard:2"),
    (job("vram:16500M"), "gres/shard:16"),  # more than 16 shards of 1G, and the card has it
    (job("vram:0"), "gres/vram:0"),
    (job("vram:8G", "big"), "gres/shard:2,gres/vram:8G:0"),
    (job("vram:8G", "both"), "gres/shard:8"),
    (job("vram:20G", "both"), "gres/shard:big:5"),
    (job("vram:20G", "small,big"), "gres/shard:big:5"),
    (job("vram:BIG:8G", "both"), "gres/shard:big:2"),
    (job("vram:20G", "closed"), "gres/shard:big:5"),
    (job("vram:20G", reservation="mine"), "gres/shard:big:5"),
    (job("vram:8G", "both", reservation="large"), "gres/shard:big:2"),
    (job("vram:8G", "both", features="hbm&ib|other"), "gres/shard:big:2"),
    (job("vram:8G", "both", features="new"), "gres/shard:8"),
    (job("shard:2,vram:8G@small:0", "both"), "gres/shard:small:8"),
    # Nodes that the table lacks could have any GPUs.
    (job("vram:40G", "growing"), "gres/shard:40"),
    (job("shard:40", "growing"), "gres/shard:40"),
    (job("shard:40", "empty"), "gres/shard:40"),
    (job("shard:40", "unheard-of"), "gres/shard:40"),
    (job("shard:40", "growing", req_nodes="x[1-999999999]"), "gres/shard:40"),
    (job("shard:" + "1" * 100_000 + "!", "growing"), "gres/shard:" + "1" * 100_000 + "!"),
    (job("gpu:9,gpu:2"), "gres/gpu:9,gres/gpu:2"),
    (job("gpu:a100:1", "mps"), "gres/gpu:a100:1"),
    (job("mps:100", "mps"), "gres/mps:100"),
    ({"name": "no GPUs", "min_nodes": 99}, "accepted"),
    ({"tres_per_job": "gres/gpu:6", "req_nodes": "s08"}, "accepted"),
    (
        {"tres_per_task": "gres/vram:8G", "num_tasks": 7},
        "with 8G for each task, it wants 56 shards in all, and partition small can give 48",
    ),
    (job("mps:101", "mps"), "it wants 101 MPS shares on one GPU, and no GPU in partition mps has more than 100"),
    (job("shard:1K"), "it wants 1,024 shards on one GPU, and no GPU in partition small has more than 16"),
    (job("gpu:big:1"), "it wants 1 big GPU, and partition small has none"),
    (job("gpu:1", num_tasks=8, ntasks_per_node=2), "it wants 4 nodes with 1 GPU, and partition small has 3"),
    (job("gpu:1", req_nodes="cpu1", min_nodes=2), "it wants 1 GPU on one node of cpu1, which can give 0"),
    (job("vram:17G"), "it wants 17G of one GPU's memory, and no shared GPU in partition small has more than 16.5G"),
    (job("vram:99999999999P"), "no shared GPU in partition small has more than 16.5G"),
    (job("vram:1G", "mps"), "no GPU in partition mps is shared by memory"),
    (job("vram:t4:1G"), "no t4 GPU in partition small is shared by memory"),
    (job("vram:20G", "both", min_nodes=5), "on each of 5 nodes, and partition both has only 4 with that much"),
    (job("vram"), "vram needs a size with its unit, as in vram:20G or vram:TYPE:20G"),
    (job("vram:%s%n"), "vram:%s%n needs a size with its unit, as in vram:20G or vram:TYPE:20G"),
    (job("gpu:1,vram:1G"), "cannot go with gpu, shard or mps. Ask for only one of them"),
    # Updates.
    ({"partition": "small", "record": pending("shard:2,vram:8G:0", "big")}, "gres/shard:8"),
    ({"partition": "small", "record": pending("shard:20", "big")}, "no GPU in partition small has more than 16"),
    ({"priority": 0, "record": pending("shard:99", "big")}, "accepted"),
    ({"min_nodes": 9, "record": pending("shard:1", "big", job_state=1)}, "accepted"),
]


@pytest.mark.parametrize("lua", INTERPRETERS)
def test_each_kind_of_request(tmp_path, lua):
    results = outcomes(make_site(tmp_path), [request for request, _ in CASES], lua)
    for (request, expected), result in zip(CASES, results):
        assert result.endswith(expected) if result.startswith("rverify: ") else result == expected, request
    assert len(results) == len(CASES)


def test_a_type_is_never_asked_of_shards_that_have_none(tmp_path):
    site = make_site(tmp_path, conf=CONF.replace("shard:small", "shard"), more=MORE.replace("shard:big", "shard"))
    jobs = [job("vram:20G", "both"), job("vram:big:8G", "big"), job("vram:small:8G", "both")]
    larger, alone, impossible = outcomes(site, jobs)
    assert (larger, alone) == ("gres/shard:17", "gres/shard:2,gres/vram:8G@big:0")
    assert impossible.endswith("Name a partition or nodes whose GPUs are alike")


@pytest.mark.parametrize(
    ("name", "old", "new", "still_refuses"),
    [
        ("slurm.conf", "RealMemory=1", "RealMemory=2", True),
        ("slurm.conf", "NodeName=m1", "NodeName=new1 Gres=gpu:8\nKillWait=5\nNodeName=m1", True),
        ("gres.conf", "\n", "  # a comment\n", True),
        ("slurm.conf", "shard:small:32", "shard:small:64", False),
        ("slurm.conf", "RealMemory=1", "gres = gpu:small:1,shard:small:32", False),
        ("slurm.conf", "Include", "SelectTypeParameters=CR_Core,MULTIPLE_SHARING_GRES_PJ\nInclude", False),
        ("slurm.conf", "more.conf", "gone.conf", False),
        ("more.conf", "shard:big:20", "shard:big:40", False),
        ("gres.conf", "NodeName=m1", "NodeName=s08 Name=shard File=/dev/nvidia0 Count=30\nNodeName=m1", False),
    ],
)
def test_no_job_is_refused_by_a_table_that_is_out_of_date(tmp_path, name, old, new, still_refuses):
    site = make_site(tmp_path)
    write(site / name, (site / name).read_text().replace(old, new))
    shards, vram = outcomes(site, [job("shard:20"), job("vram:20G")], INTERPRETERS[-1])
    if still_refuses:
        assert "could never run" in shards
        assert "could never run" in vram
    else:
        assert (shards, vram.partition(",")[0]) == ("gres/shard:20", "gres/shard:20")


def test_a_node_with_a_gres_conf_of_its_own_may_have_any_shards(tmp_path):
    site = make_site(tmp_path, gres=GRES.replace("s[08-10]", "s[08-09]"))
    assert outcomes(site, [job("shard:30")]) == ["gres/shard:30"]


def test_a_sites_own_gres_called_vram_is_left_alone(tmp_path):
    site = make_site(tmp_path, more=MORE.replace("Gres=", "Gres=vram:80G,"))
    converted, refused = outcomes(site, [job("gpu:1,vram:20G", "big"), job("shard:21", "big")])
    assert (converted, "could never run" in refused) == ("gres/gpu:1,gres/vram:20G", True)
    assert not (site / "cli_filter.lua").exists()


def test_a_sites_text_stays_text(tmp_path):
    name = r"""a"..error'ran'.."]]\\x"""
    site = make_site(tmp_path, more=MORE.replace("big", name), gres=GRES.replace("big", name))
    assert outcomes(site, [job("vram:20G", "both")]) == ["gres/shard:" + name.replace("\\\\", "\\") + ":5"]


@seeds(40, quick=3)
def test_why_gives_the_same_verdict_and_reason(tmp_path, seed):
    rng = random.Random(seed)
    conf = "GresTypes=gpu,shard\n" + rng.choice(["", "", "SelectTypeParameters=CR_Core,MULTIPLE_SHARING_GRES_PJ\n"])
    gres = ""
    shown = ""
    for number in range(4):
        shards = {gpu_type: [rng.randint(1, 6) for _ in range(rng.randint(1, 2))] for gpu_type in rng.sample("ab", 2)}
        entries = [f"gpu:{name}:{len(counts)},shard:{name}:{sum(counts)}" for name, counts in shards.items()]
        conf += f"NodeName=n{number} Gres={','.join(entries)}\n"
        shown += f"NodeName=n{number} Gres={','.join(entries)} Partitions=all{',half' if number < 2 else ''}\n"
        cards = [(name, count) for name, counts in shards.items() for count in counts]
        for minor, (name, count) in enumerate(cards):
            card = f"Type={name} File=/dev/nvidia{minor}"
            gres += f"NodeName=n{number} Name=gpu {card}\nNodeName=n{number} Name=shard {card} Count={count}\n"
    site = make_site(tmp_path, conf=conf, gres=gres)
    limits = NodeLimits(parse_nodes(shown), SlurmConf(str(site / "slurm.conf")))

    jobs = []
    expected = []
    for _ in range(40):
        gres = f"gres/{rng.choice(['gpu', 'shard'])}:{rng.choice(['', 'a:', 'b:'])}{rng.choice([*range(1, 8), '1K'])}"
        nodes = rng.randint(1, 2)
        partition = rng.choice(["all", "half", "half,all"])
        excluded = rng.choice([None, "n0"]) if nodes == 1 else None
        jobs.append({"tres_per_node": gres, "min_nodes": nodes, "partition": partition, "exc_nodes": excluded})
        fields = {"TresPerNode": gres, "NumNodes": str(nodes), "Partition": partition}
        never = limits.why_never(read_submission("", {**fields, "ExcNodeList": excluded or "(null)"}, 0).request)
        expected.append(f"rverify: this job could never run: {never.message}" if never else gres)
    assert outcomes(site, jobs, partitions={"all": {"nodes": "n[0-3]"}, "half": {"nodes": "n[0-1]"}}) == expected
