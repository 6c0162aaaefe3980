"""Replaying sacct. `fixtures/sacct` is from a real slurmdbd, by tests/slurm/record_sacct.py, which lists the jobs."""

import json
import random

import pytest
from support import FIXTURES, limits, reported, rverify, rverify_in_process, write, xml

from rverify import Card, InputError, Machine, Policy, load_jobs, parse_jobs, parse_topology, synthesize
from rverify.formats.sacct import parse_sacct
from rverify.formats.sacct_replay import replay
from rverify.placement.model.node import nodes_of

RELEASES = ["22.05", "25.11"]
RECORDED_NODE = synthesize(Machine(2, 8, 2, cards=[Card(0, model="T4"), Card(0, model="T4"), Card(1, model="A100")]))
ONE_GPU = {"gpus": 1, "memory": "20M"}
RECORDED_JOBS = [
    {"gpus": 2, "cores": 2, "memory": "200M"},
    {"gpus": 1, "gpu_model": "A100", "memory": "100M"},
    {"nodes": 2, "gpus": 2, "gpu_model": "T4", "memory": "100M"},
    {"nodes": 2, "tasks": 3, "gpus": 1, "memory": "10M"},
    {**ONE_GPU, "sessions": 3},
    *[ONE_GPU] * 3,
    {**ONE_GPU, "gpu_model": "T4"},
    {**ONE_GPU, "gpu_model": "A100"},
    {"cores": 3, "memory": "60M"},
    {"nodes": 2, "tasks": 4, "gpus": 1, "memory": "40M"},
    *[ONE_GPU] * 2,
]
HEAD = "JobID|User|Submit|Elapsed|AllocTRES"
ROW = "1|user1|2026-03-01T08:00:00|01:00:00|cpu=2,gres/gpu=1,node=1"


def recorded(release, name):
    return (FIXTURES / "sacct" / release / name).read_text()


def replayed(text, cluster=RECORDED_NODE, policy=None, **options):
    hosts = {"node0": cluster, "node1": cluster} if isinstance(cluster, str) else cluster
    nodes = nodes_of({host: parse_topology(each) for host, each in hosts.items()})
    return replay(parse_sacct(text, "sacct.txt"), nodes, [Policy.from_dict(policy or limits(4))], **options)


def requests(entries):
    return [entry.job.request for entry in entries]


def table(columns, *rows):
    return "".join(f"{at}|60|{row}\n" if at else f"JobID|Elapsed|{row}\n" for at, row in enumerate((columns, *rows)))


@pytest.mark.parametrize("release", RELEASES)
def test_recorded_jobs_ask_for_what_they_held(release):
    jobs, warnings = replayed(recorded(release, "advised.txt"))
    assert requests(jobs) == requests(parse_jobs(RECORDED_JOBS))
    assert [entry.job.name for entry in jobs[4:10]] == ["5", "6_1", "6_2", "6_3", "7+0", "7+1"]
    assert {entry.job.user_name for entry in jobs} == {"root"}
    assert jobs[-2].job.submitted - jobs[-3].job.submitted >= 5  # it has --begin=now+5
    assert [warning.split()[0] for warning in warnings] == ["left", "Slurm's"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["usual.txt", "trailing-bar.txt", "columns.txt", "all.txt"])
def test_other_columns_give_the_same_gpus_and_times(release, name):
    def plain(text):
        jobs = [entry.job for entry in replayed(text).jobs[:-1]]  # the last still ran, so its time differs
        return sorted(
            (job.request.gpus, job.request.min_count, job.request.need.sessions, job.duration) for job in jobs
        )

    assert plain(recorded(release, name)) == plain(recorded(release, "advised.txt"))


@pytest.mark.parametrize("seed", range(5))
def test_columns_come_in_any_order(seed):
    rows = [line.split("|") for line in recorded("25.11", "advised.txt").splitlines()]
    order = random.Random(seed).sample(range(len(rows[0])), len(rows[0]))
    assert replayed("\n".join("|".join(row[at] for at in order) for row in rows)) == replayed(
        recorded("25.11", "advised.txt")
    )


def test_place_replays_a_recording_from_standard_input(tmp_path):
    cluster = ("--topology", write(tmp_path / "node.xml", RECORDED_NODE), "--nodes", 2, "--max-sessions", 4)
    done = rverify("place", "-", *cluster, "--json", stdin=recorded("25.11", "advised.txt"))
    result = json.loads(done.stdout)
    assert (result["summary"]["placed"], result["jobs"][1]["nodes"][0]["gpus"]) == (14, [2])
    assert "never started" in result["warnings"][0]
    assert "never started" in done.stderr


def test_memory_makes_a_job_wait(tmp_path):
    cluster = write(tmp_path / "cluster.json", {"nodes": [{"hosts": "a", "cores": 8, "gpus": 4, "memory": "64G"}]})
    jobs = write(tmp_path / "sacct.txt", table("AllocTRES", *["cpu=1,gres/gpu=1,mem=37.50G,node=1"] * 2))
    assert [job["start"] for job in reported("place", jobs, "--topology", cluster)["jobs"]] == [0, 60]


@pytest.mark.parametrize(
    ("tres", "tasks", "expected"),
    [
        ("cpu=32,gres/gpu=4,node=1", 4, {"nodes": 1, "tasks": 4, "cores": 8, "gpus": 1}),
        ("cpu=32,gres/gpu=2,node=1", 4, {"cores": 32, "gpus": 2}),
        ("cpu=64,gres/gpu=3,node=2", 0, {"nodes": 2, "tasks": 3, "cores": 16, "gpus": 1}),
        ("cpu=72,node=2", 3, {"nodes": 2, "cores": 36}),
        ("cpu=1K,node=16", 0, {"nodes": 16, "cores": 64}),
        ("cpu=2,gres/shard=4,node=2", 4, {"nodes": 2, "gpus": 1, "sessions": 2}),
        ("cpu=1,gres/shard:t4=2,node=1", 0, {"gpus": 1, "sessions": 2, "gpu_model": "t4"}),
        ("cpu=1,gres/mps=25,node=1", 0, {"gpus": 1, "gpu_fraction": 0.25}),
        ("cpu=1,gres/gpu:t4=1,gres/gpu:a100=1,node=1", 0, {"gpus": 2, "gpu_model": ["t4", "a100"]}),
        ("cpu=1,gres/gpu:t4=1,gres/gpu=2,node=1", 0, {"gpus": 2}),
        ("cpu=1,energy=9,gres/gpu=1,gres/gpumem=4G,gres/gpuutil=90,license/x=1,node=1", 0, {"gpus": 1}),
    ],
)
def test_totals_become_a_request(tmp_path, tres, tasks, expected):
    text = f"JobID|Elapsed|NTasks|AllocTRES\n1|60||{tres}\n1.batch|60|1|{tres}\n1.0|60|{tasks}|{tres}\n"
    assert requests(load_jobs(write(tmp_path / "sacct.txt", text))) == requests(parse_jobs([expected]))


@pytest.mark.parametrize(
    ("type_", "policy", "models"),
    [
        ("a100", None, ("NVIDIA A100-SXM4-40GB",)),
        ("nvidia_a100-sxm4-40gb", None, ("NVIDIA A100-SXM4-40GB",)),
        ("nvidia_a100_sxm4_40gb", None, ("NVIDIA A100-SXM4-40GB",)),
        ("rtx4090", None, ("GeForce RTX 4090",)),
        ("fast", {"nodes": [{"gpus": [{"ids": 1, "type_name": "Fast"}]}]}, ("GeForce RTX 4090",)),
        ("a10", None, ()),
    ],
)
def test_a_type_is_a_model_of_the_cluster_or_else_any(type_, policy, models):
    node = synthesize(Machine(cards=[Card(model="NVIDIA A100-SXM4-40GB"), Card(model="GeForce RTX 4090")]))
    jobs, warnings = replayed(table("AllocTRES", f"cpu=1,gres/gpu:{type_}=1,gres/gpu=1,node=1"), node, policy)
    assert jobs[0].job.request.need.models == models
    assert any("no GPU is of the type" in warning for warning in warnings) == (not models)


@pytest.mark.parametrize(("type_name", "model"), [("small", "NVIDIA A100 1g.5gb"), ("a100", "a100")])
def test_a_policy_may_name_instances_but_not_after_their_card(type_name, model):
    node = synthesize(Machine(cards=[Card(model="NVIDIA A100", mig=("1g.5gb", "1g.5gb"))]))
    policy = {"nodes": [{"gpus": [{"type_name": type_name}]}]}
    (request,) = requests(replayed(table("AllocTRES", f"cpu=1,gres/gpu:{type_name}=1"), node, policy).jobs)
    assert [name.replace(" MIG 1g.5gb", "") for name in request.need.models] == [model]


def test_a_mig_type_is_its_profile():
    policy = {"nodes": [{"gpus": [{"type_name": "big"}]}]}
    rows = [f"cpu=1,gres/gpu:{name}=1,node=1" for name in ("1g.5gb", "big_3g.20gb")]
    found = requests(replayed(table("AllocTRES", *rows), xml("mig").read_text(), policy).jobs)
    assert [[model.split()[-1] for model in each.need.models] for each in found] == [["1g.5gb"], ["3g.20gb"]]


@pytest.mark.parametrize("type_name", [None, "a100"])
@pytest.mark.parametrize(("whole_cards", "gpus"), [(1, [[2], [2], [0]]), (0, [None, None, [0]])])
def test_a_cards_type_is_not_met_by_its_mig_instances(tmp_path, type_name, whole_cards, gpus):
    cards = [Card(model="NVIDIA A100", mig=("1g.5gb", "3g.20gb")), *[Card(model="NVIDIA A100")] * whole_cards]
    node = write(tmp_path / "node.xml", synthesize(Machine(1, 8, cards=cards)))
    policy = write(tmp_path / "policy", {"nodes": [{"gpus": [{"type_name": type_name}]}]} if type_name else {})
    text = table("AllocTRES", *(f"cpu=1,gres/gpu:{name}=1" for name in ("a100", "a100", "a100_1g.5gb")))
    done = rverify_in_process("place", "-", "--topology", node, "--policy", policy, "--json", stdin=text, status=None)
    assert [job["nodes"][0]["gpus"] if job["nodes"] else None for job in json.loads(done.stdout)["jobs"]] == gpus


@pytest.mark.parametrize(
    ("rows", "given", "cores"),
    [
        (["cpu=8|smt1", "cpu=4|smt1"], None, [4, 2]),
        (["cpu=8|smt1", "cpu=3|smt1"], None, [8, 3]),
        (["cpu=8|smt[1-2]", "cpu=3|plain", "cpu=6|plain", "cpu=6|retired"], None, [4, 3, 6, 3]),
        (["cpu=8|smt1"], 1, [8]),
        (["cpu=8|plain"], 4, [2]),
    ],
)
def test_cpus_are_threads_unless_the_records_show_otherwise(rows, given, cores):
    cluster = {"smt1": RECORDED_NODE, "plain": synthesize(Machine(1, 8, 1))}
    jobs = replayed(table("AllocTRES|NodeList", *rows), cluster, cpus_per_core=given).jobs
    assert [request.need.cores for request in requests(jobs)] == cores


def test_joined_outputs_count_a_job_once_and_a_requeued_job_for_each_run():
    later = ROW.replace("T08", "T10")
    text = f"{HEAD}\n{ROW.replace('01:00:00', '00:10:00')}\n{HEAD}\n{ROW}\n{later}\n"
    assert [(entry.job.submitted, entry.job.duration) for entry in replayed(text).jobs] == [(0, 3600), (7200, 3600)]


def test_a_step_that_a_spreadsheet_saved_as_a_whole_number_is_no_job():
    step = ROW.replace("user1", "").replace("T08:00", "T08:05")
    assert len(replayed(f"{HEAD}\n{ROW}\n{step}\n").jobs) == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (table("AllocTRES", "cpu=1,node=1"), "AccountingStorageTRES"),
        (table("AllocTRES", "cpu=1,gres/shard=2"), "--max-sessions"),
        (table("ReqTRES", "cpu=1,gres/gpu=1"), "no column AllocTRES"),
        (table("AllocTRES", "cpu=1,gres/gpu:t4=1"), "no column ReqTRES"),
        (table("AllocTRES", "cpu=33,gres/gpu=1"), "give --cpus-per-core"),
        (table("AllocTRES", "cpu=1,gres/gpu=1"), "no column Submit"),
    ],
)
def test_what_is_assumed_is_said(text, said):
    assert any(said in warning for warning in replayed(text, policy={"mode": "load"}).warnings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{ROW}\n", "header is missing"),
        (f"{HEAD}\n", "lists no job"),
        ("JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|a|b|c|1|FAILED|1:0\n", "lacks the column"),
        ("JobID  Elapsed  AllocTRES\n-----  -------  ---------\n1  00:01:00  billing=+\n", "Add -P"),
        ("User|Elapsed|AllocTRES\nann|60|cpu=1\n", "lacks the column JobID"),
        (f"{HEAD}\n1.2E+07{ROW[1:]}", "rounded the job id"),
        (f"{HEAD}\n{ROW.replace('2026-03-01T08:00:00', '1.77E+09')}", "rounded the time"),
        (f"{HEAD}\n{ROW.replace('01:00:00', '4.17E-02')}", "number of days"),
        (f"{HEAD}\n{ROW.replace('gpu=1', 'gpu=1.5E+00')}", "expected a count"),
        (f"{HEAD}\n{ROW[:20]}", "2: the row has 3 fields"),
        (f"{HEAD}\n{ROW.replace('2026-03-01T08:00:00', 'Ystday 08:00')}", "SLURM_TIME_FORMAT"),
        (f"{HEAD}\n{ROW.replace('2026-03-01T', '01/03/2026 ')}", "2: submit: expected a time"),
        (f"{HEAD}\n{ROW.replace('gpu=1', 'gpu=many')}", "2: alloctres: expected a count"),
        (f"{HEAD}\n{ROW.replace('gpu=1', 'gpu=9P')}", "2: the job has more than"),
        (f"{HEAD}\n{ROW.rpartition('|')[0]}|", "lists no job.*no resources: job 1 "),
    ],
)
def test_bad_records(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load_jobs(write(tmp_path / "sacct.txt", text))


@pytest.mark.parametrize(
    "text",
    [
        "\n".join('"' + line.replace("|", '"|"') + '"' for line in (HEAD, ROW)),
        "\n".join('"' + line.replace("|", '","') + '"' for line in (HEAD, ROW)),
        f"\ufeff{HEAD}\r\n{ROW}\r\n".replace("|", ";").replace("JobID", "Job ID"),
        f"```\n$ sacct -P -o JobID,Elapsed\n{HEAD}\n\n{ROW}\n```\n",
        f"{HEAD}\n{ROW.replace('2026-03-01T', '26.03.2026 ')}",
        f"{HEAD}\n{ROW.replace('2026-03-01T08:00:00', '1772352000')}",
    ],
)
def test_records_as_people_save_them(tmp_path, text):
    assert load_jobs(write(tmp_path / "saved", text)) == load_jobs(write(tmp_path / "clean", f"{HEAD}\n{ROW}\n"))


DELIMITERS = ["|#", "||", " | ", ",", ", ", ";", "\t", "\t\x1f", "^|^", "☃", ":", " ", "/", "<SEP>", "xXx", "#", "\\"]


@pytest.mark.parametrize("delimiter", DELIMITERS)
@pytest.mark.parametrize("name", ["advised.txt", "usual.txt", "trailing-bar.txt"])
def test_any_delimiter(name, delimiter):
    text = recorded("25.11", name).replace("no|gpu", "no-gpu")
    assert parse_sacct(text.replace("|", delimiter), "-") == parse_sacct(text, "-")


@pytest.mark.parametrize("delimiter", [",", ":", " "])
def test_values_that_hold_the_delimiter_unquoted(delimiter):
    head = "JobName|AllocTRES|ReqTRES|JobID|NodeList|State|Flags|User|Timelimit|Elapsed"
    tres = "cpu=4,mem=8G,node=3,billing=4,gres/gpu=3,gres/gpu:t4=3|cpu=3,node=3"  # in the order of old releases
    text = f"{head}\nlr 1,b:2|{tres}|7_1|n[1,3],big2|CANCELLED by 0|SchedMain,StartReceived|user1|1-00:00:00|00:10:00\n"
    assert parse_sacct(text.replace("|", delimiter), "-") == parse_sacct(text, "-")


def test_a_comma_is_taken_for_the_job_names_before_it_is_taken_for_a_lists():
    text = "JobID,JobName,User,Partition,NodeList,Elapsed,AllocTRES\n1,a,b,user1,gpu,n1,60,cpu=1\n"
    assert [(job.user, job.partition) for job in parse_sacct(text, "-").jobs] == [("user1", "gpu")]
    text = "JobID,Partition,State,Elapsed,AllocTRES\n1,gpu,cpu,PENDING,0,\n"
    assert parse_sacct(text, "-").never_started == 1


@pytest.mark.parametrize(
    "row",
    [
        "1.2E+01|3.6E+03|1E+00|1.772352000E+09|cpu=2E+00,gres/gpu=1E+00,mem=8.192e+03",
        "1,2E+01|3,60E+03|1,00E+00|1772352000.0|cpu=2.0,gres/gpu=1.00,mem=8E+00G",
        "12|3,600|1.0|1772352000|cpu=+2,gres/gpu=1,mem=8gb",
        "12|3600.0|1|1772352000|cpu=2,gres/gpu=1,mem=8388608K",
    ],
)
def test_other_forms_of_numbers(row):
    head = "JobID|ElapsedRaw|NNodes|Start|AllocTRES\n"
    assert parse_sacct(head + row, "-") == parse_sacct(f"{head}12|3600|1|1772352000|cpu=2,gres/gpu=1,mem=8G", "-")


@pytest.mark.parametrize(
    ("rows", "elapsed", "advises_d"),
    [
        ("7|REQUEUED|60 7|REQUEUED|60 7|COMPLETED|30", [60, 60, 30], False),
        ("7|PREEMPTED|60 7|NODE_FAIL|10 7|RUNNING|30", [60, 10, 30], False),
        ("7||60 7||90", [60, 90], False),
        ("7|COMPLETED|60 7|COMPLETED|60", [60], False),
        ("7|REQUEUED|60 7|REQUEUED|60 7|RUNNING|5 HEAD 7|REQUEUED|60 7|FAILED|30", [60, 60, 30], False),
        ("7||60 HEAD 7||90", [90], False),
        ("7|REQUEUED|60", [60], True),
    ],
)
def test_each_run_counts_once_even_without_times(rows, elapsed, advises_d):
    lines = ["JobID|State|Elapsed|AllocTRES" if row == "HEAD" else f"{row}|cpu=1" for row in f"HEAD {rows}".split()]
    accounting = parse_sacct("\n".join(lines), "-")
    assert ([job.elapsed for job in accounting.jobs], "-D" in str(accounting.warnings)) == (elapsed, advises_d)


@pytest.mark.parametrize("filler", ["NA", "NaN", "NULL"])
def test_empty_cells_that_a_data_frame_has_filled(filler):
    text = "JobID|Elapsed|NTasks|AllocTRES|ReqTRES\n1|60||cpu=2|cpu=2\n1.0|60|2||\n2||||cpu=1\n"
    filled = "\n".join("|".join(cell or filler for cell in line.split("|")) for line in text.splitlines())
    assert parse_sacct(filled, "-") == parse_sacct(text, "-")


def test_restarts_show_that_runs_are_hidden():
    (warning,) = parse_sacct(table("Restarts|AllocTRES", "0|cpu=1", "2|cpu=1"), "-").warnings
    assert "requeued job 2. To count each, add -D" in warning


def test_joined_outputs_may_have_other_columns():
    jobs = parse_sacct(f"{HEAD}\n{ROW}\nAllocTRES;Elapsed;JobID\ncpu=3;60;2\n", "-").jobs
    assert [(job.id, job.held.cpus) for job in jobs] == [("1", 2), ("2", 3)]


def test_a_record_without_resources_is_named_and_stops_nothing():
    jobs, warnings = replayed(table("AllocTRES", "cpu=2,gres/gpu=1", "", "billing=1", "cpu=2"))
    assert [entry.job.name for entry in jobs] == ["1", "4"]
    assert "left out, since sacct shows no resources: jobs 2 (line 3), 3 (line 4)" in warnings


@pytest.mark.parametrize(("limit", "is_warned"), [(1, True), (2, False)])
def test_shards_under_a_limit_of_one_session_get_a_warning(limit, is_warned):
    warnings = replayed(table("AllocTRES", "cpu=1,gres/shard=2"), policy=limits(limit)).warnings
    assert any("no GPU is shared" in warning for warning in warnings) == is_warned
