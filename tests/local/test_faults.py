"""No limit is passed and no result lost, whatever happens to the processes and the files."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import RVERIFY, wait_until, write, xml

from rverify.local.store.directory import StateDirectory

ONE_GPU = ("--gpus", 0)
LEFT_RUNNING = {
    "in the background": "({script}) >/dev/null 2>&1 &",
    "as a daemon": sys.executable + ' -c \'import subprocess as s; s.Popen(["/bin/sh", "-c", "{script}"], env={{}},'
    " start_new_session=True, stdout=s.DEVNULL, stderr=s.DEVNULL)' ;",
}


@pytest.mark.parametrize("how", LEFT_RUNNING)
@pytest.mark.parametrize("as_list", [False, True])
def test_what_a_command_leaves_running_keeps_the_session(box, how, as_list):
    box.init(*ONE_GPU)
    script = LEFT_RUNNING[how].format(script=box.until("child")) + " exit 5"
    words = ("--each", write(box.folder / "list", script)) if as_list else ("--", "sh", "-c", script)
    box.run(*words, status=1 if as_list else 5, timeout=30)
    box.await_up("child")
    assert box.is_full()
    (job,) = box.ask("status")["jobs"]
    assert os.path.basename(os.readlink(f"/proc/{job['pid']}/exe")) == os.path.basename(os.path.realpath("/bin/sh"))
    shutil.rmtree(box.state)
    assert box.is_full()
    box.open("child")
    assert box.mask() == "0"


def test_cancel_ends_what_was_left_running(box):
    box.init(*ONE_GPU)
    box.run("--", "sh", "-c", LEFT_RUNNING["as a daemon"].format(script=box.until("child")))
    box.do("cancel", 1)
    assert not box.is_full()


@pytest.mark.stress
@pytest.mark.parametrize("lost", [".", "ledger.json", "leases", "rules.json", "node.json", "jobs"])
def test_what_is_deleted_comes_back(box, lost):
    box.init("--gpus", "0,1")
    box.do("drain", "--gpus", 1)
    holder = box.detach("--name", "holder", script=f"echo early; {box.until('go')}; echo late; exit 7")
    waiter = box.hold(name="waiter", command=("sh", "-c", "echo $CUDA_VISIBLE_DEVICES"), stdout=subprocess.PIPE)
    subprocess.run(["rm", "-rf", os.path.normpath(box.state / lost)], check=True)
    assert box.is_full()
    wait_until(lambda: [job["name"] for job in box.ask("status")["jobs"]] == ["holder", "waiter"])
    assert [gpu["state"] for gpu in box.ask("status")["gpus"]] == ["up", "drained"]
    box.open("go")
    box.do("wait", holder, status=7)
    assert (box.do("logs", holder).stdout, waiter.communicate(timeout=30)[0]) == ("early\nlate\n", b"0\n")
    assert int(box.run("--", "printenv", "RVERIFY_JOB_ID").stdout) > 3


@pytest.mark.stress
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_job_that_cannot_put_anything_back_keeps_all_that_it_holds(box, number):
    policy = write(box.folder / "p", {"nodes": [{"resources": {"scratch-" + "x" * 100: 5}}]})
    flags = ("--policy", policy, *ONE_GPU, "--max-sessions", 4)
    needs = ("--sessions", 3, "--needs", f"scratch-{'x' * 100}=4")
    holder = box.hold(*flags, *needs, command=("sh", "-c", box.until("go")))
    box.await_up("go")
    holder.send_signal(number)
    shutil.rmtree(box.state)
    assert int(box.run(*flags, "--no-wait", "--", "printenv", "RVERIFY_JOB_ID").stdout) > 1
    assert "3/4" in box.run(*flags, "--sessions", 2, "--no-wait", "--", "true", status=75).stderr
    assert (
        "resources" in box.run(*flags, "--needs", f"scratch-{'x' * 100}=2", "--no-wait", "--", "true", status=75).stderr
    )
    holder.send_signal(signal.SIGCONT)
    box.open("go")
    box.run(*ONE_GPU, "--exclusive", "--", "true", timeout=30)


def test_what_a_command_left_running_is_recovered_though_the_job_has_an_outcome(box):
    box.init(*ONE_GPU)
    box.run("--", "sh", "-c", LEFT_RUNNING["in the background"].format(script=box.until("child")))
    box.await_up("child")
    records = StateDirectory(box.state).job_files
    wait_until(lambda: records.read("1").supervisor.is_alive)
    supervisor = records.read("1").supervisor  # the fork of `run` that would put everything back
    os.kill(supervisor.pid, signal.SIGKILL)
    wait_until(lambda: not supervisor.is_alive)
    shutil.rmtree(box.state / "leases")
    (box.state / "ledger.json").unlink()
    assert box.is_full()


@pytest.mark.parametrize("text", ["{", "", "[]", '{"version": 2, "jobs": 7}', '{"version": 3}'])
def test_run_exits_as_its_command_did_whatever_became_of_the_ledger(box, text):
    box.run(*ONE_GPU, "--", "sh", "-c", f'printf %s "$0" > {box.state}/ledger.json; exit 7', text, status=7)
    if "3" in text:
        assert (box.state / "ledger.json").read_text() == text
    else:
        assert box.mask() == "0"


FULL_DISK = """
mkdir disk; mount -t tmpfs -o size=1m,mode=700 none disk
export RVERIFY_STATE_DIR=$PWD/disk/state
job=$($R run --topology $XML --detach -- sh -c 'until [ -e go ]; do sleep 0.1; done; exit 6')
$R run -- sh -c 'cat /dev/zero > disk/fill; exit 7' 2>> disk/errors; echo "run $?"
$R run -- true 2>&1 | grep -c 'No space left.*disk/state'
$R status | grep -c -e '1 running' -e 'cannot be written'
touch go; $R wait $job; echo "wait $?"
until mount -o remount,ro disk 2>/dev/null; do sleep 0.1; done
$R status | grep -c -e '0 running' -e 'Read-only' -e 'failed  *[67] '
mount -o remount,rw disk; rm disk/fill
$R run --no-wait --exclusive -g 4 -- echo free
"""


def test_a_full_and_then_read_only_disk(tmp_path):
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    env = {**os.environ, "R": RVERIFY, "XML": str(xml("two-cpu"))}
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", FULL_DISK], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["run 7", "1", "2", "wait 6", "4", "free"], done.stderr


def test_a_stopped_holder_of_the_lock_is_named_and_holds_up_no_result(box):
    job = box.hold(command=("sh", "-c", box.until("go") + "; exit 7"))
    script = (
        "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX); os.kill(os.getpid(), 19)"
    )
    with subprocess.Popen([sys.executable, "-c", script, box.state]) as stopped:
        try:
            os.waitpid(stopped.pid, os.WUNTRACED)
            assert f"kill -CONT {stopped.pid}" in box.run("--", "true", status=75).stderr
            assert f"kill -CONT {stopped.pid}" in box.do("status").stdout
            box.open("go")
            assert job.wait(30) == 7
        finally:
            stopped.kill()
    box.run("--exclusive", "-g", 4, "--no-wait", "--", "true")


def test_a_waiter_that_is_stopped_is_passed_by_and_keeps_its_place(box):
    box.init(*ONE_GPU)
    order = box.folder / "order"
    holder = box.hold()
    first, second, third = (
        box.hold(name=name, command=("sh", "-c", f"echo {name} >> {order}; {box.until(name)}")) for name in "abc"
    )
    first.send_signal(signal.SIGSTOP)
    box.kill(holder)
    box.await_up("b")
    assert f"process {first.pid} did not take its turn" in box.job("a")["reason"]["message"]
    first.send_signal(signal.SIGCONT)
    wait_until(lambda: box.job("a")["reason"]["code"] == "session-limit")
    for name in "abc":
        box.open(name)
    assert [each.wait(30) for each in (first, second, third)] == [0, 0, 0]
    assert order.read_text().split() == ["b", "a", "c"]


def test_a_waiter_names_a_stopped_job_that_it_waits_for(box):
    box.init(*ONE_GPU)
    holder = box.hold()
    os.killpg(holder.pid, signal.SIGSTOP)
    waiter = box.spawn("--", "true", stderr=subprocess.PIPE, text=True)
    assert (
        f"job 1 is stopped, and keeps its GPUs meanwhile. Continue it with: kill -CONT {holder.pid}"
        in waiter.stderr.readline()
    )


def test_a_waiter_under_nohup_stays_in_the_queue(box):
    box.init(*ONE_GPU)
    holder = box.hold()
    waiter = box.hold(name="w", command=("true",), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    waiter.send_signal(signal.SIGHUP)
    wait_until(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{waiter.pid}/status").read_text())  # it has had it
    box.kill(holder)
    assert waiter.wait(30) == 0


def test_a_run_that_waits_or_supervises_sleeps(box):
    box.init(*ONE_GPU)

    def cpu_ticks(caller):
        return sum(map(int, Path(f"/proc/{caller.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    callers = [box.hold(), box.hold(name="waiter")]
    before = list(map(cpu_ticks, callers))
    time.sleep(2)
    assert max(cpu_ticks(caller) - earlier for caller, earlier in zip(callers, before)) < 0.1 * os.sysconf("SC_CLK_TCK")
