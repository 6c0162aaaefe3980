"""`run --after`, `--retries`, `--requeue`, `--time-limit` and `--grace`."""

import json
import os
import signal

import pytest
from support import RVERIFY, wait_until, write

from rverify.base.records import from_json, to_json
from rverify.formats.batch_options import BatchOptions
from rverify.local.store import history
from rverify.placement.report.history import Window

slow = pytest.mark.stress


@pytest.fixture(autouse=True)
def in_the_folder_of_the_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ending(box, job):
    """Wait for a job, and return its state and its exit status."""
    status = box.do("wait", job, status=None).returncode
    return box.ask("why", job)["state"], status


def words_in(box, name):
    path = box.folder / name
    return path.read_text().split() if path.exists() else []


def events_of(box, job):
    events = map(json.loads, box.do("events").stdout.splitlines())
    return [event["event"] for event in events if event.get("job") == job]


def reason_of(box, job):
    return box.ask("why", job)["reason"]


def test_the_options_survive_json():
    options = BatchOptions(("3", "4.1"), 2, True, 1.5, 0)
    assert from_json(BatchOptions, json.loads(json.dumps(to_json(options)))) == options


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--after", ""), "expected a job id"),
        (("--after", "first"), "expected a job id"),
        (("--after", 7), "there is no job '7'"),
        (("--time-limit", 0), "above 0"),
        (("--grace", "soon"), "expected a duration"),
        (("--retries", -1), "--retries"),
    ],
)
def test_a_bad_option_is_refused(box, flags, cause):
    box.init()
    assert cause in box.do("run", *flags, "--", "true", status=2).stderr


def test_a_job_reserves_nothing_until_its_dependency_has_succeeded_and_then_keeps_its_place(box):
    box.init("--gpus", "0,1")
    first = box.detach(script=box.until("go"))
    second = box.detach("-g", 2, "--after", first, script="echo second >> order")
    assert box.mask("--no-wait") == "1"
    later = box.detach("-g", 2, script="echo later >> order")
    for command in ("hold", "release"):
        box.do(command, second)
        assert reason_of(box, second)["code"] == "dependency"
    said = box.do("why", second).stdout
    assert (f"until job {first} has succeeded" in said, "operator" in said) == (True, False)
    assert "dependency" in box.do("status").stdout
    box.open("go")
    box.do("wait", second, later)
    assert words_in(box, "order") == ["second", "later"]


@slow
def test_a_failure_cancels_a_chain_and_a_list_at_its_end(box):
    first = box.detach(script=f"{box.until('go')}; exit 3")
    second = box.detach("--after", first, script="touch ran")
    third = box.run("--detach", "--after", second, "--each", "-", stdin="touch ran\n" * 3).stdout.strip()
    box.open("go")
    assert [ending(box, job) for job in (second, third)] == [("cancelled", 143)] * 2
    assert f"because job {first} failed" in box.do("logs", second).stdout
    assert "3 not run" in box.do("logs", third).stdout
    assert not (box.folder / "ran").exists()


@slow
def test_a_job_waits_for_every_dependency_also_one_that_has_ended_or_is_a_list(box):
    ended = box.detach(script="true")
    failed = box.detach(script="false")
    box.do("wait", ended, failed, status=1)
    lines = box.run("--detach", "--each", "-", stdin=f"true\n{box.until('list')}\n").stdout.strip()
    other = box.detach(script=box.until("other"))
    last = box.detach("--after", f"{ended},{lines}", "--after", other, script="true")
    assert f"jobs {lines}, {other} have" in reason_of(box, last)["message"]
    assert "dependency" in box.run("--no-wait", "--after", other, "--", "true", status=75).stderr
    assert f"because job {failed} failed" in box.run("--after", failed, "--after", other, "true", status=143).stderr
    box.open("other")
    wait_until(lambda: f"job {lines} has" in reason_of(box, last)["message"])
    box.open("list")
    box.do("wait", last)


@slow
def test_a_job_is_cancelled_after_one_that_crashed(box):
    caller = box.hold()
    second = box.detach("--after", 1, script="true")
    box.kill(caller)
    assert ending(box, second) == ("cancelled", 143)
    assert "job 1 was interrupted" in box.do("logs", second).stdout


@slow
def test_a_job_cannot_wait_within_the_job_that_it_runs_after(box):
    said = box.run("--", "sh", "-c", f"{RVERIFY} run --after $RVERIFY_JOB_ID true", status=2).stderr
    assert "would wait for ever" in said


def test_a_job_keeps_its_id_through_its_retries_and_only_the_last_counts(box):
    script = f"echo $RVERIFY_JOB_ID.$CUDA_VISIBLE_DEVICES >> tries; {box.until('go')}; [ $(wc -l < tries) = 3 ]"
    job = box.detach("--retries", 5, "--pin", 2, script=script)
    after = box.detach("--after", job, script="cp tries seen")
    box.open("go")
    box.do("wait", job, after)
    assert words_in(box, "seen") == ["1.2"] * 3
    assert events_of(box, job).count("start") == events_of(box, job).count("finish") == 3
    assert box.do("logs", job).stdout.count("failed, with exit status 1. It is queued for retry") == 2
    assert [row["jobs"] for row in box.ask("usage")["rows"]] == [4]


def test_each_line_has_its_own_retries_and_time_limit(box):
    text = "echo a >> tries; exit 3\necho b >> tries; trap 'exit 0' TERM; sleep 100\necho c >> tries\n"
    said = box.run("--retries", 1, "--time-limit", 0.5, "--each", "-", stdin=text, status=1).stderr
    assert sorted(words_in(box, "tries")) == ["a", "a", "b", "b", "c"]
    assert "line 1 (job 1, exit 3)" in said
    assert "line 2 (job 3, exit 124, timed-out)" in said


@slow
def test_what_a_failed_run_has_left_is_ended_before_the_next(box):
    script = "exec 9> lock; flock -n 9 || exit 7; [ -e again ] && exit; touch again; sleep 100 & exit 1"
    box.run("--retries", 1, "--", "sh", "-c", script)


@pytest.mark.parametrize("how", ["cancel", pytest.param("sigterm", marks=slow)])
def test_a_job_that_is_ended_is_not_retried(box, how):
    script = f"echo x >> tries; trap 'exit 3' TERM; {box.until('go')}"
    caller = box.hold("--retries", 5, "--requeue", command=("sh", "-c", script))
    box.await_up("go")
    if how == "cancel":
        box.do("cancel", 1)
    else:
        caller.terminate()
    assert (caller.wait(30), words_in(box, "tries")) == (3, ["x"])


@slow
def test_a_job_that_is_cancelled_in_the_grace_period_of_its_time_limit_is_not_retried(box):
    script = f"echo x >> tries; trap 'touch told' TERM; {box.until('go')}"
    job = box.detach("--retries", 5, "--time-limit", 1, "--grace", 2, script=script)
    wait_until((box.folder / "told").exists)
    box.do("cancel", job)
    assert (ending(box, job), words_in(box, "tries")) == (("cancelled", 143), ["x"])


def test_a_preempted_job_is_killed_after_its_grace_and_requeued(box):
    box.init("--gpus", 0)
    script = f"echo low >> order; trap '' TERM; {box.until('go')}"
    job = box.detach("--requeue", "--grace", 0, "--preemptible-after", 0, script=script)
    box.await_up("go")
    box.run("--priority", 20, "--", "sh", "-c", "echo high >> order; touch go")
    assert (ending(box, job), words_in(box, "order")) == (("done", 0), ["low", "high", "low"])
    assert [row["preempted"] for row in box.ask("usage")["rows"]] == [1]
    first_run, second_run = (run for run in history.read(box.state, os.geteuid(), Window()) if run.id == job)
    assert second_run.submitted > first_run.start  # or its first run would count as waiting


@slow
def test_retries_do_not_cover_a_preemption(box):
    box.init("--gpus", 0)
    job = box.detach("--retries", 3, "--preemptible-after", 0, script=box.until("go"))
    box.await_up("go")
    box.run("--priority", 20, "--", "true")
    assert ending(box, job) == ("preempted", 143)


@slow
def test_a_time_limit_lets_a_job_backfill_and_starts_with_its_command(box):
    box.init("--gpus", "0,1")
    box.detach("--time-limit", "1h", script=box.until("go"))
    waiting = box.detach("-g", 2, "--time-limit", 2, script="true")
    box.run("--no-wait", "--time-limit", "2h", "--", "true", status=75)
    box.run("--no-wait", "--time-limit", 2.5, "--", "sleep", 100, status=124)
    box.open("go")
    box.do("wait", waiting)


@slow
def test_a_time_limit_also_ends_what_a_command_has_left(box):
    box.run("-g", 4, "--time-limit", 1, "--", "sh", "-c", "sleep 100 > /dev/null 2>&1 &")
    wait_until(lambda: not box.ask("status")["jobs"])
    assert ending(box, 1) == ("done", 0)


@slow
def test_grace_also_holds_when_a_signal_ends_a_list(box):
    lines = write(box.folder / "list", f"trap '' TERM; {box.until('go')}\n")
    runner = box.spawn("--grace", 0.1, "--each", lines)
    box.await_up("go")
    runner.terminate()
    assert (runner.wait(30), ending(box, 1)) == (143, ("cancelled", 137))


@slow
def test_a_shutdown_interrupts_a_job_and_those_that_wait_for_it(box):
    first = box.detach("--retries", 3, script=f"echo x >> tries; {box.until('go')}")
    second = box.detach("--after", first, script="true")
    box.await_up("go")
    for job in (first, second):
        record = json.loads((box.state / f"jobs/{job}.json").read_text().splitlines()[0])
        os.kill(int(record["supervisor"].split()[0]), signal.SIGTERM)
    assert [ending(box, job)[0] for job in (first, second)] == ["interrupted"] * 2
    assert words_in(box, "tries") == ["x"]
