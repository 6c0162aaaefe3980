"""`usage --from`: who held GPUs and how much they used them, from saved output of sacct."""

import json

import pytest
from support import rverify_in_process

from rverify.formats.sacct import parse_sacct
from rverify.formats.sacct_history import NodeFacts, history_of
from rverify.placement.report.history import Window

G = 1 << 30
T0 = 1772352000
HOUR = 3600
HEAD = "JobID|User|Account|Start|Elapsed|NTasks|AllocTRES|TRESUsageInTot"


def job(job_id, gpus, user="user1", account="physics", start=0, gres="gpu"):
    """The row of a job that runs for four hours."""
    return f"{job_id}|{user}|{account}|{T0 + start * HOUR}|{4 * HOUR}||cpu=8,gres/{gres}={gpus},node=1|"


def step(step_id, gpus, busy=None, memory=0, start=0, hours=4, tasks=1):
    use = "" if busy is None else f",gres/gpumem={memory},gres/gpuutil={busy}"
    return f"{step_id}|||{T0 + start * HOUR}|{hours * HOUR}|{tasks}|cpu=8,gres/gpu={gpus},node=1|cpu=00:00:01{use}"


def unended(step_id, gpus, **times):
    """The row of a step that has no usage at all, as while it runs."""
    return step(step_id, gpus, **times).rpartition("|")[0] + "|"


def usage(rows, *flags, head=HEAD, status=0):
    return rverify_in_process("usage", "--from", "-", *flags, stdin="\n".join([head, *rows]), status=status)


def report(rows, *flags, **options):
    return json.loads(usage(rows, *flags, "--json", **options).stdout)


def without(column, rows):
    position = HEAD.split("|").index(column)
    head, *rows = ("|".join(row.split("|")[:position] + row.split("|")[position + 1 :]) for row in (HEAD, *rows))
    return {"rows": rows, "head": head}


IDLE_SCRIPT = [step("1.batch", 4, 0), step("1.extern", 4, 0)]
# The steps of a job that holds 4 GPUs for 4 hours, its utilization, and for how many GPU hours that is known.
CASES = {
    "one task on all GPUs": ([step("1.batch", 4, 360)], 90, 16),
    "one task on one GPU": ([step("1.batch", 4, 100)], 25, 16),
    "a task on each GPU": ([*IDLE_SCRIPT, step("1.0", 4, 320, tasks=4)], 80, 16),
    "one short step": ([*IDLE_SCRIPT, step("1.0", 4, 400, hours=1)], 25, 16),
    "steps in turn": ([*IDLE_SCRIPT, step("1.0", 4, 400, hours=1), step("1.1", 4, 200, start=1, hours=3)], 62.5, 16),
    "steps side by side": ([*IDLE_SCRIPT, step("1.0", 2, 200), step("1.1", 2, 100)], 75, 16),
    "steps on the same GPUs": ([*IDLE_SCRIPT, step("1.0", 4, 400), step("1.1", 4, 300)], 100, 16),
    "salloc, mostly unused": ([step("1.0", 4, 400, start=3, hours=1)], 25, 16),
    "salloc, never used": ([step("1.extern", 4, 0)], 0, 16),
    "idle": (IDLE_SCRIPT, 0, 16),
    "no accounting of GPUs": ([step("1.batch", 4), step("1.0", 4)], None, 0),
    "only extern has figures": ([step("1.batch", 4), step("1.extern", 4, 0)], None, 0),
    "the working step has none": ([*IDLE_SCRIPT, unended("1.0", 4)], None, 0),
    "one of two steps has none": ([*IDLE_SCRIPT, step("1.0", 2, 160), unended("1.1", 2)], 80, 8),
    "rsmi omits what opened no GPU": ([step("1.batch", 4), step("1.0", 4, 400, hours=1)], 25, 16),
    "still running": (
        [unended("1.batch", 4), step("1.0", 4, 240, hours=1), unended("1.1", 4, start=1, hours=3)],
        60,
        4,
    ),
    "spoilt by --units": ([step("1.batch", 4, "0.00G", memory="nonsense")], None, 0),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("column_left_out", ["NTasks", "Start"])
def test_a_jobs_use_comes_from_its_steps(case, column_left_out):
    steps, utilization, gpu_hours = CASES[case]
    (row,) = report(**without(column_left_out, [job(1, 4), *steps]))["rows"]
    assert (row["mean_utilization"], row["measured_gpu_seconds"]) == (utilization, gpu_hours * HOUR)
    idle = None if utilization is None else pytest.approx(gpu_hours * HOUR * (1 - utilization / 100))
    assert (row["gpu_seconds"], row["idle_gpu_seconds"]) == (16 * HOUR, idle)


def test_steps_that_overlap_cannot_make_up_for_idle_time():
    (row,) = report([job(1, 4), step("1.0", 4, 400, hours=1), step("1.1", 4, 400, hours=1)])["rows"]
    assert row["mean_utilization"] == 25


@pytest.mark.parametrize("memory", ["40G", "40960M", 40 * G, "4E+01G"])
def test_memory_is_for_each_gpu(memory):
    (row,) = report([job(1, 4), step("1.batch", 4, 400, memory)])["rows"]
    assert row["mean_memory"] == 10 * G


@pytest.mark.parametrize("column", ["TRESUsageInAve", "TRESUsageInMax"])
@pytest.mark.parametrize(
    ("tasks", "each", "utilization"), [(4, 80, 80), (2, 80, 40), (8, 30, 60), ("", 80, 80), ("", 180, 90)]
)
def test_the_figure_of_one_task_is_multiplied_by_the_tasks(column, tasks, each, utilization):
    result = report([job(1, 4), step("1.0", 4, each, tasks=tasks)], head=HEAD.replace("TRESUsageInTot", column))
    assert (result["rows"][0]["mean_utilization"], "NTasks" in str(result["notes"])) == (utilization, not tasks)


CLUSTER = [
    job(1, 4),
    step("1.batch", 4, 400, "40G"),
    job(2, 1),
    step("2.batch", 1, 0),
    job(3, 2, "user2", "biology"),
    step("3.batch", 2, 20, "2G"),
    job(4, 8, "user3", "biology"),
    step("4.batch", 8),
    job(5, 0, "user3", ""),
]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--by account", [("biology", 10, 7.2), ("physics", 80, 4), (None, None, None)]),
        ("--by user --sort idle", [("user2", 10, 7.2), ("user1", 80, 4), ("user3", None, None)]),
        ("--by job --sort idle", [("3", 10, 7.2), ("2", 0, 4), ("1", 100, 0), ("4", None, None)]),
        (f"--by gpu --since {T0 + 2 * HOUR}", [(None, 60, 5.6)]),
    ],
)
def test_rows_weigh_jobs_by_gpu_time_and_leave_out_the_unmeasured(flags, expected):
    rows = report(CLUSTER, *flags.split())["rows"]
    idle_hours = [row["idle_gpu_seconds"] and row["idle_gpu_seconds"] / HOUR for row in rows]
    assert [(row["key"], row["mean_utilization"], idle) for row, idle in zip(rows, idle_hours)] == expected


def test_the_table_names_each_jobs_owner_and_says_what_the_figures_are():
    done = usage(CLUSTER, "--by", "job")
    head, *rows = (line.split() for line in done.stdout.splitlines())
    shown = [[dict(zip(head, row))[name] for name in ("JOB", "USER", "BUSY", "IDLE", "MEASURED")] for row in rows]
    assert (shown[0], shown[2]) == (["4", "user3", "-", "-", "0%"], ["3", "user2", "10%", "7.2h", "100%"])
    assert ("peak" in done.stderr, "not measured: 1 job" in done.stderr) == (True, True)


def test_the_order_of_the_rows_does_not_matter():
    assert report(sorted(CLUSTER), "--by", "job") == report(CLUSTER, "--by", "job")


def test_each_run_of_a_requeued_job_has_its_own_steps():
    rows = [job(1, 1), step("1.batch", 1, 100), job(1, 3, start=5), step("1.batch", 3, 0, start=5)]
    (row,) = report(rows, "--by", "job")["rows"]
    assert (row["jobs"], row["gpu_seconds"], row["mean_utilization"]) == (2, 16 * HOUR, 25)


def test_a_mig_instance_is_not_its_card_and_its_zero_is_no_measurement():
    rows = [job(1, 1, gres="gpu:a100"), step("1.0", 1, 50), job(2, 2, gres="gpu:a100_1g.5gb"), step("2.0", 2, 0)]
    result = report(rows, "--by", "gpu")
    assert [(row["key"], row["mean_utilization"]) for row in result["rows"]] == [("a100_1g.5gb", None), ("a100", 50)]
    assert "1 job on MIG instances" in str(result["notes"])


def test_on_a_node_with_mig_only_a_type_or_some_use_shows_a_whole_card():
    rows = [job(1, 1), step("1.0", 1, 0), job(2, 1), step("2.0", 1, 30), job(3, 1, gres="gpu:a100"), step("3.0", 1, 0)]
    accounting = parse_sacct("\n".join([HEAD, *rows]), "-")
    past = history_of(accounting, Window(), lambda _: NodeFacts(has_mig=True), "", with_requests=False, is_live=True)
    assert [each.gpus[0].measured and each.gpus[0].measured.utilization for each in past.jobs] == [None, 30, 0]


def test_a_share_is_judged_by_its_part_of_the_gpu():
    rows = [job(1, 2, gres="shard"), step("1.batch", 0, 20, "1G")]
    (row,) = report(rows, "--shards-per-gpu", 8)["rows"]
    assert (row["gpu_seconds"], row["mean_utilization"], row["mean_memory"]) == (HOUR, 80, G)
    assert "--shards-per-gpu" in str(report(rows)["notes"])


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (without("TRESUsageInTot", CLUSTER), "no column TRESUsageInTot"),
        (without("Account", CLUSTER), "no column Account"),
        ({"rows": [job(1, 1)]}, "Leave out sacct's -X"),
        ({"rows": [job(1, 0)]}, "AccountingStorageTRES"),
        ({"rows": [job(1, 1), f"2|user1|physics|{T0}|60|||"]}, "no resources: job 2"),
    ],
)
def test_what_the_file_lacks_is_said(saved, said):
    assert said in usage(saved["rows"], "--by", "account", head=saved.get("head", HEAD)).stderr


@pytest.mark.parametrize(
    ("flags", "said"), [("--since 7d", "Add the column Start"), ("--svg", "Start"), ("--uri x", "--from takes neither")]
)
def test_what_cannot_be_answered_is_refused(flags, said):
    saved = without("Start", CLUSTER)
    assert said in usage(saved["rows"], *flags.split(), head=saved["head"], status=2).stderr


def test_a_saved_file_becomes_a_job_list_or_a_plot():
    job_list = usage(CLUSTER, "--jobs")
    assert [entry.get("gpus") for entry in json.loads(job_list.stdout)["jobs"]] == [4, 1, 2, 8, None]
    assert "Slurm's CPUs are written as cores for 5 jobs" in job_list.stderr
    assert "biology: 40.0h" in usage(CLUSTER, "--by", "account", "--svg").stdout


def test_a_time_with_its_zone_is_read_beside_a_name_that_holds_the_delimiter():
    row = "1|a|b|2026-03-01T09:00:00+0100|60|cpu=1,gres/gpu=1"
    (read,) = parse_sacct(f"JobID|JobName|Start|Elapsed|AllocTRES\n{row}\n", "saved").jobs
    assert read.start == T0


def test_the_output_of_sacct_json_is_refused_for_what_it_is():
    assert "this is JSON" in usage(['  "jobs": []', "}"], head="{", status=2).stderr
