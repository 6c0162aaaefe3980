"""How jobs are ended, and whose the processes are that they leave behind."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import RVERIFY, wait_until, write

EXITS_WELL = "trap 'exit 0' TERM; "
# It clears its environment, leaves the session, closes its descriptors and is orphaned.
DAEMONIZE = """import subprocess, sys
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
subprocess.run(["/bin/sh", "-c", f"({sys.argv[1]}) &"], env={}, start_new_session=True, **quiet)
"""


@pytest.fixture(autouse=True)
def _in_the_folder(box, monkeypatch):
    monkeypatch.chdir(box.folder)


def daemon(box, script):
    return f"{sys.executable} {write(box.folder / 'daemonize.py', DAEMONIZE)} '{script}'"


def scripts_with_a_next_step(box, count):
    write(box.folder / "job.sh", "sh -c 'touch up.$0; exec sleep 100' $1\ntouch next.$1\n")
    return write(box.folder / "list", "".join(f"sh job.sh {n}; touch next.{n}\n" for n in range(count)))


def count(box, pattern):
    return len(list(box.folder.glob(pattern)))


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


@contextmanager
def on_a_terminal(*words):
    pid, terminal = pty.fork()
    if not pid:
        for number in (signal.SIGINT, signal.SIGTSTP, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], list(map(str, words)))
    try:
        yield pid, terminal
    finally:
        os.close(terminal)


@pytest.mark.parametrize("how", ["cancel", "sigterm", "cancel-after-kill"])
def test_no_script_of_a_list_runs_its_next_step(box, how):
    runner = box.spawn("--max-sessions", 10, "--each", scripts_with_a_next_step(box, 40), stderr=subprocess.DEVNULL)
    wait_until(lambda: count(box, "up.*") == 40)
    if how == "sigterm":
        runner.terminate()
    else:
        if how == "cancel-after-kill":
            runner.kill()
            runner.wait()
        box.do("cancel", 1, *range(3, 42))  # job 2 is the list
    runner.wait(30)
    assert (count(box, "next.*"), box.ask("status")["jobs"]) == (0, [])


def test_ctrl_c_ends_a_bash_script_whose_program_takes_it_calmly(box):
    write(box.folder / "job.sh", "sh -c 'trap \"exit 0\" INT TERM; touch up.$0; sleep 100 & wait' $1\ntouch next.$1\n")
    lines = write(box.folder / "list", "".join(f"bash job.sh {n}\n" for n in range(4)))
    with on_a_terminal(RVERIFY, *box.words("--each", lines)) as (pid, terminal):
        wait_until(lambda: count(box, "up.*") == 4)
        os.write(terminal, b"\x03")
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT
    status = box.ask("status")
    assert (count(box, "next.*"), status["jobs"]) == (0, [])
    endings = sorted((job["state"], job["exit_status"]) for job in status["finished"])
    assert endings == [("cancelled", 130)] + [("cancelled", 143)] * 4  # the list, and its lines


def test_a_second_ctrl_c_kills_what_survives_the_first(box):
    lines = write(box.folder / "list", f"trap 'touch told' TERM; {box.until('go')}")
    with on_a_terminal(RVERIFY, *box.words("--each", lines)) as (pid, terminal):
        box.await_up("go")
        os.write(terminal, b"\x03")
        wait_until((box.folder / "told").exists)
        os.write(terminal, b"\x03")
        os.waitpid(pid, 0)
    assert box.ask("why", 1)["exit_status"] == 137


def test_ctrl_z_stops_the_lines_of_a_list_and_fg_continues_them(box):
    os.mkfifo(box.folder / "gate")
    lines = write(box.folder / "list", "read answer < /dev/tty; echo $$ > pid; read answer < gate")
    words = " ".join(map(str, [RVERIFY, *box.words("--each", lines)]))
    with on_a_terminal("bash", "-mc", f"{words}; read answer; fg") as (pid, terminal):
        line = int(wait_until(lambda: (box.folder / "pid").exists() and (box.folder / "pid").read_text()))
        os.write(terminal, b"\x1a")
        wait_until(lambda: state_of(line) == "T")
        os.write(terminal, b"\n")
        write(box.folder / "gate", "go\n")
        assert os.waitpid(pid, 0)[1] == 0


def test_a_cancelled_job_that_exits_0_is_no_success(box):
    caller = box.hold(command=("sh", "-c", EXITS_WELL + box.until("go")))
    box.await_up("go")
    box.do("cancel", 1)
    assert caller.wait(30) == 143
    box.do("wait", 1, status=143)
    assert [(job["state"], job["exit_status"]) for job in box.ask("status")["finished"]] == [("cancelled", 143)]
    record = box.state / "jobs/1.json"
    write(record, record.read_text().replace('"exit_status": 143', '"exit_status": 0'))  # as an older release stored it
    box.do("wait", 1, status=143)


def test_a_preempted_line_that_exits_0_is_no_success(box):
    lines = write(box.folder / "list", EXITS_WELL + box.until("go"))
    runner = box.spawn("-g", 4, "--preemptible-after", 0, "--each", lines, stderr=subprocess.PIPE, text=True)
    box.await_up("go")
    box.run("--priority", 20, "--", "true")
    assert "line 1 (job 1, exit 143, preempted)" in runner.communicate(timeout=30)[1]
    assert (runner.returncode, box.ask("why", 1)["exit_status"]) == (1, 143)
    assert [row["preempted"] for row in box.ask("usage")["rows"]] == [1]


def test_a_job_that_has_preempted_another_is_not_started_only_to_be_preempted(box):
    box.init("--gpus", 0)
    box.hold("--preemptible-after", 0, command=("sh", "-c", f"trap 'touch told' TERM; {box.until('low')}"))
    box.await_up("low")
    middle = box.hold("--preemptible-after", 0, "--priority", 20, name="middle", command=("true",))
    wait_until((box.folder / "told").exists)
    high = box.hold("--priority", 30, name="high", command=("true",))
    box.open("low")
    assert (middle.wait(30), high.wait(30)) == (0, 0)
    events = [json.loads(line) for line in box.do("events").stdout.splitlines()]
    assert [event["job"] for event in events if event["event"] == "start"] == ["1", "3", "2"]


def test_a_line_that_exits_0_when_its_list_is_ended_is_no_success(box):
    lines = write(box.folder / "list", EXITS_WELL + box.until("go"))
    runner = box.spawn("--each", lines, stderr=subprocess.PIPE, text=True)
    box.await_up("go")
    os.killpg(runner.pid, signal.SIGTERM)
    assert "0 of 1 job succeeded" in runner.communicate(timeout=30)[1]
    box.do("wait", 1, status=143)


def test_a_job_within_a_cancelled_job_is_no_success(box):
    inner = write(box.folder / "inner.sh", EXITS_WELL + box.until("go"))
    job = box.detach(script=f"{RVERIFY} run -- sh {inner}; touch next")
    box.await_up("go")
    box.do("cancel", job)
    box.do("wait", f"{job}.1", status=143)
    assert count(box, "next") == 0


def test_cancelling_a_lease_ends_the_command_that_it_started(box):
    box.init()
    child = f"trap 'touch told; exit' TERM; {box.until('go')}"
    program = f"""import rverify, subprocess
with rverify.lease(state_dir={str(box.state)!r}) as held:
    subprocess.run(["sh", "-c", {child!r}], env=held.env)
    open("next", "w")"""
    with subprocess.Popen([sys.executable, "-c", program]) as holder:
        box.await_up("go")
        box.do("cancel", 1)
        assert (count(box, "told"), count(box, "next")) == (1, 0)
    assert holder.returncode == -signal.SIGTERM


def running_on(box):
    return {job["name"]: job["nodes"][0]["gpus"] for job in box.ask("status")["jobs"] if job["nodes"]}


def test_what_a_line_leaves_behind_keeps_that_lines_gpu_and_no_other(box):
    lines = [f"{daemon(box, box.until('daemon'))}; {box.until('first')}", box.until("second"), box.until("third")]
    box.spawn("--gpus", "0,1", "--each", write(box.folder / "list", "\n".join(lines)))
    box.await_up("first")
    box.open("second")
    box.await_up("third")
    box.open("first")
    box.do("wait", 1)
    assert running_on(box) == {"list:1": [0], "list:3": [1]}
    box.open("third")
    wait_until(lambda: running_on(box) == {"list:1": [0]})
    box.open("daemon")
    wait_until(lambda: not running_on(box))


def test_cancelling_a_line_ends_its_daemon_and_no_other(box):
    lines = [f"{daemon(box, box.until(name))}; {box.until('go')}" for name in "ab"]
    box.spawn("--each", write(box.folder / "list", "\n".join(lines)))
    box.await_up("a")
    box.await_up("b")
    box.do("cancel", box.job("list:2")["id"])
    box.open("go")
    box.do("wait", 1)
    assert running_on(box) == {"list:1": [0]}


def test_a_daemon_that_forks_again_after_run_has_returned_keeps_the_gpu(box):
    script = f"{box.until('parent')}; ({box.until('child')}) &"
    box.run("-g", 4, "--", "sh", "-c", daemon(box, script))
    (before,) = box.ask("status")["jobs"]
    box.open("parent")
    box.await_up("child")
    wait_until(lambda: box.ask("status")["jobs"][0]["pid"] != before["pid"])
    assert box.is_full()


def test_a_daemon_keeps_the_gpu_of_a_job_whose_run_was_killed(box):
    caller = box.hold("-g", 4, command=("sh", "-c", f"{daemon(box, box.until('daemon'))}; {box.until('go')}"))
    box.await_up("go")
    box.kill(caller)
    assert box.is_full()
    box.do("cancel", 1)
    assert json.loads((box.state / "ledger.json").read_text())["jobs"] == []
