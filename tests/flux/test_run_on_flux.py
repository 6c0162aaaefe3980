"""`run`, `jobs`, `wait`, `logs`, `cancel` and `rerun` with --uri, in a real Flux."""

import json
import os
import signal
import subprocess

import pytest
from flux_queue_support import Queue, lines_of
from flux_support import as_guest
from support import RVERIFY, limits, rverify_in_process, wait_until, write, xml

DONE = ("done", 0)
CANCELLED = ("cancelled", 143)
HOLD = "until [ -e stop ]; do sleep 0.1; done"
WHOLE_NODE = ("--exclusive", "-g", 4)


@pytest.fixture(scope="module")
def module_queue(module_flux_instance):
    """Two nodes of four GPUs, each with two sessions. Flux kills a job's task after one second."""
    options = ["--conf=exec.kill-timeout=1s"]
    return Queue(module_flux_instance(xml("two-socket"), brokers=2, policy=limits(2), options=options))


@pytest.fixture
def queue(module_queue, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield module_queue
    module_queue.flux("cancel", "--all", "--quiet")
    module_queue.wait_for_flux()


def test_a_job_has_the_callers_arguments_environment_input_and_status(queue, tmp_path):
    odd_bytes = os.fsdecode(b"{{id}} \xff\n")
    env = {**os.environ, "ODD": odd_bytes, "odd.name": "kept", "CUDA_VISIBLE_DEVICES": "7", "HIP_VISIBLE_DEVICES": "7"}
    script = """printf '%s|' "$1" "$ODD" "$PWD" $(umask) $CUDA_VISIBLE_DEVICES "$HIP_VISIBLE_DEVICES"
        printenv odd.name; cat; echo complaint >&2; exit 3"""
    run = queue.start("-g", 2, "bash", "-c", script, "bash", odd_bytes, env=env, umask=0o027)
    stdin = bytes(range(256)) * 1000
    stdout, stderr = run.communicate(stdin)
    assert stdout == os.fsencode(f"{odd_bytes}|{odd_bytes}|{tmp_path}|0027|0,1||kept\n") + stdin
    assert (run.returncode, stderr) == (3, b"complaint\n")


def test_signals_reach_a_running_job_and_take_a_waiting_one_out_of_the_queue(queue):
    running = queue.start("--name", "signalled", "sh", "-c", f"trap 'echo usr1' USR1; printf up; {HOLD}")
    assert running.stdout.read(2) == b"up"
    running.send_signal(signal.SIGUSR1)
    assert running.stdout.readline() == b"usr1\n"

    waiting = queue.start("--name", "never", "--after", queue.rows("signalled")[0].id, "true")
    wait_until(lambda: queue.rows("never"))
    waiting.send_signal(signal.SIGHUP)
    waiting.communicate()
    running.send_signal(signal.SIGINT)
    running.communicate()
    assert (waiting.returncode, running.returncode) == (129, -signal.SIGINT)
    ends = [(row.state, row.exit_status) for name in ("never", "signalled") for row in queue.rows(name)]
    assert ends == [("cancelled", 129), ("failed", 130)]


def test_a_job_whose_output_nobody_reads_any_more_is_cancelled(queue):
    run = queue.start("--name", "unread", "sh", "-c", "while echo more; do sleep 0.1; done")
    assert run.stdout.readline() == b"more\n"
    run.stdout.close()
    assert run.wait() == 141
    assert queue.ends(queue.rows("unread")[0].id) == [("cancelled", 141)]


def test_jobs_lists_what_each_asked_for_and_got(queue, tmp_path):
    shared = queue.detach(
        f"echo $RVERIFY_JOB_ID; echo err >&2; echo out; {HOLD}", "--name", "listed-1", "--priority", 20
    )
    options = ("--tasks", 2, "--cores", 2, "--gpu-memory", "1G", "--memory", "1G", "--gpu-model", "synthetic")
    tasks = queue.detach("echo $CUDA_VISIBLE_DEVICES", "--name", "listed-2", "--exclusive", "--after", shared, *options)
    wait_until(lambda: queue.log(shared) == f"{shared}\nerr\nout\n")
    assert sum(gpu["sessions"] for gpu in json.loads(queue.command("status", "--json").stdout)["gpus"]) == 1
    in_flux = queue.flux("jobs", "-no", "{urgency} {dependencies}", shared, tasks)
    assert in_flux.split() == ["20", "16", f"after-success={shared}"]
    first, second = json.loads(queue.command("jobs", "--json").stdout)["jobs"]
    assert (first["id"], first["state"], len(first["gpus"]), first["directory"]) == (
        shared,
        "running",
        1,
        str(tmp_path),
    )
    assert (second["state"], second["after"]) == ("pending", [shared])
    assert second["command"] == "sh -c 'echo $CUDA_VISIBLE_DEVICES'"

    (tmp_path / "stop").touch()
    queue.command("wait", tasks)
    (row,) = queue.rows("listed-2")
    assert len(row.gpus) == 2
    assert queue.command("logs", tasks).stdout == ",".join(map(str, row.gpus)) + "\n"


def test_a_job_after_one_that_fails_is_cancelled_and_both_can_be_run_again(queue, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "kept")
    first = queue.detach(f"{HOLD}; echo 1$WORD >> ran; test -e mended")
    second = queue.detach("echo 2$WORD >> ran", "--after", first)
    (tmp_path / "stop").touch()
    assert queue.ends(first, second) == [("failed", 1), CANCELLED]
    assert queue.ends(queue.detach("true", "--after", first)) == [CANCELLED]

    monkeypatch.delenv("WORD")
    monkeypatch.chdir("/")
    assert "Queue that again first" in queue.command("rerun", second, status=1).stderr
    (tmp_path / "mended").touch()
    assert queue.ends(*queue.command("rerun", second, first).stdout.split()) == [DONE, DONE]
    assert (tmp_path / "ran").read_text() == "1kept\n1kept\n2kept\n"


def test_a_time_limit_sends_sigterm_and_grace_outlasts_fluxs_own(queue, tmp_path):
    slow_to_end = f"trap 'sleep 2; echo saved; exit 0' TERM; touch up; {HOLD}"
    cancelled = queue.detach(slow_to_end, "--grace", "4s")
    deaf = queue.detach("trap '' TERM; touch deaf; sleep 100; echo survived", "--grace", "0.1s")
    timed_out = queue.detach(f"trap 'echo term; exit 0' TERM; ({HOLD}) & wait", "--time-limit", "2s")
    assert queue.flux("jobs", "-no", "{duration}", timed_out) == "2.0"
    wait_until(lambda: (tmp_path / "up").exists() and (tmp_path / "deaf").exists())
    queue.command("cancel", cancelled, deaf)
    assert queue.ends(cancelled, deaf, timed_out) == [CANCELLED, ("cancelled", 137), ("timed-out", 124)]
    assert "saved" in queue.log(cancelled)
    assert "term" in queue.log(timed_out)
    assert "--grace can be at most 4s" in queue.command("run", "--grace", "5s", "true", status=2).stderr


def test_a_job_is_tried_again_in_the_foreground(queue):
    run = queue.start(
        "--retries", 5, "--name", "retried", "sh", "-c", "echo x | tee -a tries; [ $(wc -l < tries) = 3 ]"
    )
    assert (run.communicate()[0], run.returncode) == (b"x\nx\nx\n", 0)
    assert [row.state for row in queue.rows("retried*")] == ["done"]


def test_flux_alone_carries_on_with_detached_retries_and_what_depends_on_them(queue, tmp_path):
    second_try = "echo try; test -e {0} || {{ touch {0}; exit 5; }}"
    job = queue.detach(second_try.format("job"), "--retries", 1)
    lines = write(tmp_path / "list", f"{second_try.format('line')}\ntrue\n")
    sweep = queue.command("run", "--detach", "--retries", 1, "--after", job, "--each", lines).stdout.strip()
    hopeless = queue.detach("echo try; exit 7", "--retries", 1, "--after", sweep)
    last = queue.detach("true", "--after", hopeless)
    queue.wait_for_flux()
    assert queue.ends(job, sweep, hopeless, last) == [DONE, DONE, ("failed", 7), CANCELLED]
    (line,) = queue.rows("list:1")
    assert [queue.log(each) for each in (job, line.id, hopeless)] == ["try\ntry\n"] * 3


def test_a_preempted_job_is_requeued_and_a_job_that_cannot_wait_exits_75(queue, tmp_path):
    standby = (*WHOLE_NODE, "--priority", 1, "--preemptible-after", 0)
    requeued = queue.detach(f"echo x >> starts; {HOLD}", *standby, "--requeue")
    other = queue.detach(f"echo y >> starts; {HOLD}", *standby)
    wait_until(lambda: len(lines_of(tmp_path / "starts")) == 2)
    assert "cannot start now" in queue.command("run", "--no-wait", "--priority", 1, "touch", "ran", status=75).stderr
    queue.flux("run", "-N2", "--gpus-per-node=4", "true")
    wait_until(lambda: lines_of(tmp_path / "starts") == ["x", "x", "y"])
    queue.command("cancel", requeued)
    assert queue.ends(requeued, other, queue.detach("true", "--no-wait")) == [CANCELLED, ("preempted", 143), DONE]
    assert not (tmp_path / "ran").exists()


def test_a_list_reads_a_pipe_as_lines_arrive_and_goes_on_after_ctrl_c(queue, tmp_path):
    run = queue.start(*WHOLE_NODE, "--name", "piped", "--each", "-", bufsize=0)
    run.stdin.write(b"echo first; echo 1 >> ran\n")
    assert run.stdout.readline() == b"first\n"
    wait_until(lambda: queue.rows("piped:1")[0].state == "done")
    run.stdin.write("".join(f"touch up{n}; {HOLD}; echo {n} >> ran\n" for n in range(2, 15)).encode())
    wait_until(lambda: len(list(tmp_path.glob("up*"))) == 2)
    run.send_signal(signal.SIGINT)
    assert run.wait() == -signal.SIGINT
    (row,) = queue.rows("piped")
    assert (row.state, row.exit_status, row.lines) == ("cancelled", 130, (1, 2, 11))
    assert f"rerun --uri {queue.uri} {row.id}" in run.communicate()[1].decode()

    (tmp_path / "stop").touch()
    assert queue.ends(queue.command("rerun", row.id).stdout.strip()) == [DONE]
    assert lines_of(tmp_path / "ran") == sorted(map(str, range(1, 15)))
    assert "no line of it is left" in queue.command("rerun", row.id).stderr


def test_a_detached_list_returns_before_its_pipe_ends_and_has_a_log_for_each_line(queue):
    run = queue.start("--detach", "--name", "open", "--each", "-", bufsize=0)
    run.stdin.write(b"echo one\n")
    sweep = run.stdout.read().decode().strip()
    run.stdin.write(b"\necho three; exit 4\n")
    run.communicate()
    assert queue.ends(sweep) == [("failed", 1)]
    lines = queue.rows("open:*")
    assert [(row.name, row.list_id, queue.log(row.id)) for row in lines] == [
        ("open:1", sweep, "one\n"),
        ("open:3", sweep, "three\n"),
    ]
    assert f"line 3 (job {lines[1].id}, exit 4): echo three; exit 4" in queue.log(sweep)


def test_a_list_whose_run_is_killed_is_interrupted(queue, tmp_path):
    lines = write(tmp_path / "list", "".join(f"touch up; {HOLD}; echo {n} >> ran\n" for n in range(12)))
    run = queue.start(*WHOLE_NODE, "--name", "killed", "--each", lines)
    wait_until((tmp_path / "up").exists)
    sweep = queue.rows("killed")[0].id
    after = queue.detach("echo after >> ran", "--after", sweep)
    unwanted = queue.detach("echo unwanted >> ran", "--after", after)
    run.kill()
    run.communicate()
    (tmp_path / "stop").touch()
    assert queue.ends(unwanted, after, sweep) == [("interrupted", None)] * 3
    queue.command("cancel", unwanted)
    assert queue.ends(unwanted) == [CANCELLED]
    assert queue.ends(*queue.command("rerun", "--interrupted").stdout.split()) == [DONE, DONE]
    assert lines_of(tmp_path / "ran") == sorted([*map(str, range(12)), "after"])
    assert queue.command("rerun", "--interrupted").stdout == ""


def test_flux_alone_ends_the_placeholders_of_a_run_that_is_killed(queue, tmp_path):
    lines = write(tmp_path / "list", f"touch up1; {HOLD}\n" * 8)
    sweep = queue.start(*WHOLE_NODE, "--each", lines)
    wait_until((tmp_path / "up1").exists)
    sweep.kill()
    retried = queue.start("--name", "orphan", "-g", 0, "--retries", 1, "sh", "-c", f"touch up2; {HOLD}")
    wait_until((tmp_path / "up2").exists)
    after = queue.detach("true", "--after", queue.rows("orphan")[0].id)
    retried.kill()
    sweep.communicate()
    retried.communicate()
    (tmp_path / "stop").touch()
    queue.wait_for_flux()
    assert queue.ends(after) == [DONE]


def test_run_says_that_a_job_of_after_has_failed(queue, tmp_path, capfd):
    failed = queue.detach("false")
    queue.ends(failed)
    for words in (("--retries", 1, "true"), ("--each", write(tmp_path / "list", "true\n"))):
        queue.command("run", "--after", failed, *words, status=143)
        assert f"job {failed}, which did not succeed" in capfd.readouterr().err


def test_a_command_with_an_equals_sign_runs_beside_a_function_that_bash_has_exported(queue, tmp_path, monkeypatch):
    write(tmp_path / "lr=0.1", "#!/bin/bash\ngreet $1\n")
    (tmp_path / "lr=0.1").chmod(0o755)
    monkeypatch.setenv("BASH_FUNC_greet%%", "() { echo hello $1; }")
    job = queue.command("run", "--detach", "./lr=0.1", "true").stdout.strip()
    assert (queue.ends(job), queue.log(job)) == ([DONE], "hello true\n")


def test_a_log_can_be_read_at_the_moment_that_its_job_ends(queue):
    for number in range(5):
        job = queue.detach(f"sleep 0.2; echo {number}")
        assert (queue.ends(job), queue.log(job)) == ([DONE], f"{number}\n")


def test_a_line_that_is_rerun_by_itself_runs_once_and_still_comes_before_what_waited(queue, tmp_path):
    lines = write(tmp_path / "list", f"test -e mended && {HOLD} && echo line >> ran\n")
    sweep = queue.command("run", "--detach", "--name", "single", "--each", lines).stdout.strip()
    after = queue.detach("echo after >> ran", "--after", sweep)
    assert queue.ends(sweep, after) == [("failed", 1), CANCELLED]
    (tmp_path / "mended").touch()
    rerun = [RVERIFY, "rerun", "--uri", queue.uri, queue.rows("single:1")[0].id]
    racing = [subprocess.Popen(rerun) for _ in range(2)]
    assert sorted(process.wait() for process in racing) == [0, 1]
    (again,) = queue.command("rerun", sweep, after).stdout.split()
    (tmp_path / "stop").touch()
    assert queue.ends(again) == [DONE]
    assert (tmp_path / "ran").read_text() == "line\nafter\n"


def test_cancel_ends_lists_and_any_other_flux_job_of_the_caller(queue, tmp_path):
    lines = write(tmp_path / "list", f"touch up; {HOLD}\n" * 8)
    run = queue.start(*WHOLE_NODE, "--name", "doomed-1", "--retries", 3, "--each", lines)
    wait_until((tmp_path / "up").exists)
    queue.command("run", "--detach", "--name", "doomed-2", "--retries", 3, "--each", lines)
    plain = queue.flux("submit", f"--cwd={tmp_path}", "sh", "-c", HOLD)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in as_guest(4242).items():
            patch.setenv(name, value)
        assert "or the instance's owner can cancel it" in queue.command("cancel", plain, status=2).stderr
        assert "doomed-2:8" in queue.command("jobs").stdout
        assert "--priority" in queue.command("run", "--priority", 17, "true", status=2).stderr

    queue.command("cancel", "--name", "doomed-?")
    assert {row.state for row in queue.rows("doomed*")} == {"cancelled"}
    run.communicate()
    assert run.returncode == 143
    queue.command("cancel", "--all")
    assert json.loads(queue.command("jobs", "--json").stdout)["jobs"] == []
    (tmp_path / "stop").touch()
    assert queue.ends(plain, queue.command("rerun", plain).stdout.strip()) == [CANCELLED, DONE]


def test_why_answers_for_every_id_that_run_prints(queue, tmp_path):
    def why(job):
        return json.loads(queue.command("why", "--json", job).stdout)

    retried = queue.detach(f"touch up; {HOLD}", "--retries", 1, "-g", 2)
    after = queue.detach("exit 3", "--after", retried)
    lines = write(tmp_path / "list", "true\n")
    sweep = queue.command("run", "--detach", "--after", after, "--each", lines).stdout.strip()
    wait_until((tmp_path / "up").exists)
    running = why(retried)
    assert (running["id"], running["state"], len(running["nodes"][0]["gpus"])) == (retried, "running", 2)
    message = f"wants 1 session, 1 core; it holds nothing until job {retried} has succeeded."
    assert why(after)["reason"] == {"code": "dependency", "message": message}
    assert f"until job {after} has succeeded\nlines: 0 done, 0 failed, 1 left" in queue.command("why", sweep).stdout
    assert "it stands for a list" in queue.command("release", sweep, status=2).stderr

    (tmp_path / "stop").touch()
    queue.ends(sweep)
    ended = why(retried)
    place = running["nodes"][0]
    assert (ended["state"], ended["gpus"], ended["hosts"]) == ("done", place["gpus"], place["host"])
    assert "with exit status 3" in queue.command("why", after).stdout
    assert why(sweep)["note"] == f"it runs after job {after}, which did not succeed"
    assert why(queue.detach("true", "--after", sweep))["note"] == f"it runs after job {sweep}, which did not succeed"


def test_status_leaves_out_a_follow_up_unless_it_needs_an_operator(queue, tmp_path):
    def waiting():
        status = json.loads(queue.command("status", "--json").stdout)
        return status["queue"]["pending"], [job["name"] for job in status["jobs"] if job["start"] is None]

    job = queue.detach(f"touch up; {HOLD}; false", "--name", "chore", "--retries", 1)
    wait_until((tmp_path / "up").exists)
    queue.flux("submit", "--urgency=31", "--job-name=all", "-N2", "--exclusive", "sleep", "1000")
    wait_until(lambda: waiting() == (1, ["all"]))
    (tmp_path / "stop").touch()
    follow_up = wait_until(
        lambda: queue.flux("jobs", "-no", "{id.f58plain}", "-f", "sched", "--name=chore (follow-up)")
    )
    assert f"its follow-up, job {follow_up}, has yet to submit" in queue.command("why", job).stdout
    wait_until(lambda: waiting() == (0, []))
    queue.command("hold", follow_up)
    assert waiting() == (1, ["chore (follow-up)"])


def test_bad_requests_fail_at_once(queue, tmp_path):
    assert "unsatisfiable" in queue.command("run", "--detach", "-g", 5, "true", status=1).stderr
    assert "has no job" in queue.command("run", "--after", 12, "true", status=2).stderr
    assert "expected the id of a Flux job" in queue.command("wait", "no such id", status=2).stderr
    assert "cannot reach a Flux" in rverify_in_process("jobs", "--uri", f"local://{tmp_path}/no", status=2).stderr


def test_under_stock_flux_what_would_be_ignored_is_refused(flux_instance, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With this limit, Flux refuses any job that has no duration.
    queue = Queue(flux_instance(xml("two-socket"), plugins=False, options=["--conf=policy.limits.duration=1h"]))
    for option in (("--sessions", 2), ("--memory", "1G"), ("--max-hca-per-gpu", 1)):
        assert f"{option[0]} needs" in queue.command("run", *option, "true", status=2).stderr
    lines = write(tmp_path / "list", "echo $CUDA_VISIBLE_DEVICES >> gpus\n")
    options = ("--detach", "--exclusive", "--tasks", 4, "--retries", 1, "--time-limit", "1m")
    assert queue.ends(queue.command("run", *options, "--each", lines).stdout.strip()) == [DONE]
    assert lines_of(tmp_path / "gpus") == ["0,1,2,3"]
