"""Jobs in the background, lists of commands, and runs within runs."""

import json
import os
import pty
import signal
import subprocess
import time
from unittest import mock

import pytest
from support import RVERIFY, rverify, wait_until, write, xml

from rverify.formats.policy_flags import PolicyFlags
from rverify.local.ledger.submission import CommandLine
from rverify.local.store.event_log import EventLog
from rverify.run_options import RunOptions, open_client

ONE_GPU = ("--gpus", 0)
MASK = "printenv CUDA_VISIBLE_DEVICES"


def test_a_detached_job_survives_logging_out(box):
    script = f"{box.until('go')}; pwd; echo $HERE >&2; exit 3"
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it is ignored
        os.chdir(box.folder)
        words = map(str, box.words("--detach", "--", "sh", "-c", script))
        os.execve("/bin/sh", ["sh", "-c", '"$@"; sleep 100', "sh", RVERIFY, *words], {**os.environ, "HERE": "kept"})
    assert os.read(terminal, 100) == b"1\r\n"
    box.await_up("go")
    os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGHUP
    (job,) = box.ask("status")["jobs"]
    assert open(f"/proc/{job['pid']}/cmdline").read().split("\0")[:3] == ["sh", "-c", script]  # noqa: SIM115
    assert f"process: {job['pid']}" in box.do("why", 1).stdout
    with subprocess.Popen(
        [RVERIFY, "logs", "-f", "1", "--state-dir", box.state], stdout=subprocess.PIPE, text=True
    ) as logs:
        box.open("go")
        assert logs.communicate(timeout=30)[0] == f"{box.folder}\nkept\n"
    box.do("wait", 1, status=3)
    assert [(job["id"], job["state"], job["exit_status"]) for job in box.ask("status")["finished"]] == [
        ("1", "failed", 3)
    ]
    assert "with exit status 3" in box.do("why", 1).stdout


def test_detach_refuses_as_run_does(box):
    box.init(*ONE_GPU)
    box.detach(script=box.until("go"))
    for flags, status in ((["-g", 2], 1), (["--no-wait"], 75), (["--gpus", 9], 2)):
        assert box.run("--detach", *flags, "--", "true", status=status).stdout == ""
    box.run("--detach", "--", "no-such-command", status=127)
    for command in ("wait", "logs", "cancel", "why"):
        for job in ("77", "../1", "1.4"):
            assert "rverify status" in box.do(command, job, status=2).stderr
    assert len(box.ask("status")["jobs"]) == 1


def test_wait_exits_as_the_first_job_that_failed(box):
    jobs = [box.detach(script=script) for script in ("true", f"{box.until('go')}; exit 4", "kill -9 $$")]
    box.do("wait", 3, status=137)  # so the first in the list is not the first to fail
    box.open("go")
    assert "job 3 failed, with exit status 137" in box.do("wait", *jobs, status=4).stderr
    box.run("--", "true")
    assert "no log" in box.do("logs", 4, status=2).stderr
    assert "already ended" in box.do("cancel", 4).stderr


def test_cancel_ends_all_of_a_job_even_what_ignores_it(box):
    box.init(*ONE_GPU)
    stubborn = box.detach(script=f"(trap '' TERM; {box.until('go')}) & wait")
    waiter = box.hold(name="waiter", command=("touch", box.folder / "ran"))
    box.await_up("go")
    box.do("cancel", stubborn, 2)
    assert (waiter.wait(10), (box.folder / "ran").exists(), box.is_full()) == (143, False, False)
    assert "was cancelled" in box.do("wait", stubborn, status=143).stderr


def test_a_job_whose_run_was_killed_can_still_be_cancelled(box):
    box.init(*ONE_GPU)
    holder = box.hold(command=("sh", "-c", box.until("go")))
    box.await_up("go")
    holder.kill()
    holder.wait()
    box.do("cancel", 1)
    assert not box.is_full()
    assert "not known" in box.do("wait", 1, status=125).stderr


def test_a_list_says_which_lines_failed(box):
    text = "\ufeff# a comment\r\necho 'a  b' $RVERIFY_JOB_ID\r\n\r\n  exit 3\r\ncat\r\n-x\r\nkill -9 $$"
    done = box.run(*ONE_GPU, "--each", write(box.folder / "list", text), stdin="not for the jobs", status=1)
    assert done.stdout == "a  b 1\n"
    assert done.stderr.splitlines()[-5:] == [
        "rverify: 2 of 5 jobs succeeded, 3 failed",
        "  line 4 (job 3, exit 3): exit 3",
        "  line 6 (job 5, exit 127): -x",
        "  line 7 (job 6, exit 137): kill -9 $$",
        f"rverify: to go on with the lines that did not succeed: rverify rerun --state-dir {box.state} 2",
    ]


@pytest.mark.parametrize(
    ("text", "flags", "status", "cause"),
    [
        ("true\necho a \\\n b", [], 2, "standard input:2: each line is a job"),
        ("true\n" + "x" * 140_000, [], 2, "standard input:2: the line is longer"),
        ("true", ["--no-wait"], 2, "no --no-wait"),
        ("true", ["true"], 2, "not both"),
        ("true\ntrue", ["-g", 9], 1, "denied"),
        ("\n", [], 0, "0 of 0"),
    ],
    ids=range(6),
)
def test_a_list_that_cannot_run_runs_nothing(box, text, flags, status, cause):
    assert cause in box.run("--each", "-", *flags, stdin=text, status=status).stderr
    assert not (box.state / "jobs").exists()


def test_the_rest_of_a_list_is_given_up_only_by_a_transaction_that_is_saved(box):
    box.init("--gpus", "0,1")
    no_flags = PolicyFlags(**dict.fromkeys(PolicyFlags._fields))
    client = open_client(RunOptions(no_flags, state_dir=box.state, gpu_count=2), dict(os.environ), print)
    own = client.submit_first(CommandLine("first", "true"))
    rest = [CommandLine("second", "true"), CommandLine("third", "true")]
    client.jobs.backlog.extend(rest)
    box.init(*ONE_GPU)
    own.is_over = True
    with mock.patch.object(EventLog, "append", side_effect=OSError("the disk is full")):
        client.sync()
    assert (list(client.jobs.backlog), client.jobs.backlog_refusal) == (rest, None)
    client.sync()
    assert (list(client.jobs.backlog), client.jobs.backlog_refusal.status) == ([], 1)


def test_a_list_fills_the_gpus_and_lets_other_callers_in(box):
    lines = "".join(f"{box.until(f'go{n}')}\n" for n in range(30))
    runner = box.spawn(
        "--max-sessions", 2, "--each", write(box.folder / "list", lines), stderr=subprocess.PIPE, text=True
    )
    box.await_up("go7")
    assert [job["state"] for job in box.ask("status")["jobs"]] == ["running"] * 8 + ["pending"]
    other = box.hold(name="other", command=("true",))
    box.open("go0")
    box.open("go1")
    assert other.wait(30) == 0
    box.await_up("go9")
    runner.terminate()
    assert "2 of 30 jobs succeeded, 8 failed, 20 not run" in runner.communicate(timeout=30)[1]
    assert (runner.returncode, box.ask("status")["jobs"]) == (143, [])


def test_a_detached_list_is_one_job_to_wait_for_or_cancel(box):
    box.init(*ONE_GPU)
    job = box.run("--detach", "--each", "-", stdin="echo one\nexit 2\necho three").stdout.strip()
    box.do("wait", job, status=1)
    assert box.do("logs", job).stdout.startswith("rverify: 2 of 3 jobs succeeded")
    assert [box.do("logs", line).stdout for line in (1, 3, 4)] == ["one\n", "", "three\n"]
    job = box.run("--detach", "--each", "-", stdin=f"{box.until('go')}\n" * 5).stdout.strip()
    box.await_up("go")
    assert "still being run" in box.do("why", job).stdout
    box.do("cancel", job)
    box.do("wait", job, status=143)
    assert not box.is_full()


def test_ctrl_c_ends_a_list(box):
    words = [RVERIFY, *map(str, box.words("--each", write(box.folder / "list", f"{box.until('go')}\n" * 9)))]
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(RVERIFY, words)
    box.await_up("go")
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT
    os.close(terminal)
    assert box.ask("status")["jobs"] == []


def test_runs_within_a_run_share_out_what_it_holds(box):
    box.hold("--max-sessions", 2, "--pin", 0)
    witness = 'mkdir "$0/busy$CUDA_VISIBLE_DEVICES" && sleep 0.3 && rmdir "$0/busy$CUDA_VISIBLE_DEVICES" && ' + MASK
    script = f"for n in 1 2 3 4 5; do {RVERIFY} run -- sh -c '{witness}' {box.folder} & done; wait"
    said = box.run("-g", 2, "--pin", "0,3", "--", "sh", "-c", script).stdout.split()
    assert (len(said), set(said) <= {"0", "3"}) == (5, True)
    assert [row["jobs"] for row in box.ask("usage")["rows"]] == [2]


def test_a_run_within_a_run_gets_no_more_than_that_holds(box):
    outer = ("--max-sessions", 4, "--sessions", 2, "--pin", 1, "--", RVERIFY, "run")
    for flags in (["--sessions", 3], ["-g", 2], ["--gpus", 0], ["--max-sessions", 9, "--sessions", 3]):
        assert "which holds only 2 sessions (GPU 1)" in box.run(*outer, *flags, "--", "true", status=1).stderr
    box.run(*outer, "--exclusive", "--", RVERIFY, "run", "--sessions", 3, "--", "true", status=1)
    deepest = box.run(
        *outer, "--exclusive", "--", RVERIFY, "run", "--", "printenv", "RVERIFY_JOB_ID", "CUDA_VISIBLE_DEVICES"
    )
    assert deepest.stdout == "6.1.1\n1\n"
    script = f"job=$({RVERIFY} run --detach -- echo inner); {RVERIFY} wait $job; {RVERIFY} logs $job"
    assert box.run("--", "sh", "-c", script).stdout == box.do("logs", "7.1").stdout == "inner\n"


def test_a_shell_that_has_outlived_its_job_queues_as_anyone_does(box):
    box.init(*ONE_GPU)
    stale = json.loads(box.run("--", "python3", "-c", "import json, os; print(json.dumps(dict(os.environ)))").stdout)
    box.hold()
    box.run("--no-wait", "--", "true", env=stale, status=75)


@pytest.mark.parametrize(
    ("node", "flags", "expected"),
    [
        ("two-cpu", ["--pin", "1,3", "-g", 2], {"NVIDIA_VISIBLE_DEVICES": "1,3"}),
        ("two-cpu", ["-g", 0], {"NVIDIA_VISIBLE_DEVICES": "none"}),
        ("l3-scrambled", ["--pin", 5], {"AMD_VISIBLE_DEVICES": "5"}),
    ],
)
def test_the_variable_that_container_runtimes_read(box, node, flags, expected):
    said = rverify("run", "--topology", xml(node), "--state-dir", box.state, *flags, "--", "env").stdout
    assert dict(line.split("=") for line in said.splitlines() if line.startswith(("NVIDIA_VIS", "AMD_VIS"))) == expected


def test_a_container_is_given_a_mig_instance_by_its_uuid(box):
    flags = ("--topology", xml("mig"), "--state-dir", box.state, "--gpu-model", "1g.5gb")
    mask, variable = rverify(
        "run", *flags, "--", "printenv", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"
    ).stdout.split()
    assert (variable, variable[:4]) == (mask, "MIG-")


def test_preemption_ends_only_a_job_that_allowed_it_and_only_in_time(box):
    box.init("--gpus", "0,1")
    box.hold(name="firm")
    began = time.monotonic()
    standby = box.detach("--preemptible-after", 3, script=f"trap 'sleep 1; exit 9' TERM; {box.until('go')}")
    box.hold(name="peer")
    assert box.run("--priority", 20, "--", "sh", "-c", MASK, timeout=60).stdout == "1\n"
    assert time.monotonic() - began > 4
    assert "was preempted" in box.do("wait", standby, status=9).stderr
    assert "is preempted for job 4" in box.do("logs", standby).stdout
    assert box.do("events").stdout.count('"preempt"') == 1
    assert [box.job(name)["state"] for name in ("firm", "peer")] == ["running", "running"]


def test_a_job_whose_run_was_killed_is_not_waited_for_as_a_victim(box):
    box.init("--gpus", "0,1")
    orphaned = box.hold("--preemptible-after", 0, name="orphaned")
    wait_until(lambda: box.job("orphaned")["pid"] != orphaned.pid)
    orphaned.kill()
    attended = box.hold("--preemptible-after", 0, name="attended")
    box.run("--priority", 20, "--exclusive", "--", "true", timeout=60)
    assert attended.wait(10) == 143
