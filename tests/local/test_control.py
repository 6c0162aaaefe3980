import json
import os
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import ROOT, RVERIFY, wait_until, write

from rverify import InputError, connect

HOSTILE = '\x1b[2J</text><script>"\\\n{x}'


def states(box):
    return [gpu["state"] for gpu in box.ask("status")["gpus"]]


def test_drain_lets_work_finish_and_says_how_long(box):
    box.init("--gpus", "0,1")
    holder = box.hold("--duration", "10m")
    assert re.search(r"1 job still to finish, which should take (10m|9m\d+s)", box.do("drain", "--gpus", 0).stdout)
    assert states(box) == ["draining", "up"]
    waiting = subprocess.Popen([RVERIFY, "drain", "--state-dir", box.state, "--wait"], stderr=subprocess.PIPE)
    assert b"draining" in waiting.stderr.readline()
    assert waiting.poll() is None
    box.kill(holder)
    waiting.communicate(timeout=20)
    assert (waiting.returncode, states(box)) == (0, ["drained", "drained"])
    assert "drained" in box.run("--no-wait", "--", "true", status=75).stderr
    box.do("undrain")
    assert box.mask() == "0"


def test_a_lowered_limit_kills_nothing_and_a_raised_one_starts_a_waiter(box):
    holders = [box.hold("--gpus", 0, "--max-sessions", 2, name=name) for name in "ab"]
    box.do("set", "--max-sessions", 1)
    waiter = box.hold("--gpus", 0, name="c", command=("true",))
    assert "GPU 0 has 2/1" in box.job("c")["reason"]["message"]
    box.do("set", "--gpus", 0, "--max-sessions", 3)
    assert (waiter.wait(20), [holder.poll() for holder in holders]) == (0, [None, None])
    box.do("set", "--reset")
    assert box.ask("status")["gpus"][0]["max_sessions"] == 2


def test_settings_change_the_choice(box):
    box.run("--", "true")
    box.do("set", "--gpus", 3, "--priority", 5, "--mode", "priority")
    assert box.mask() == "3"
    for wrong in (
        ("--gpus", 9, "--priority", 1),
        ("elsewhere", "--weight", 1),
        ("--job-type", "x", "--priority", 1),
        (),
    ):
        box.do("set", *wrong, status=2)


def test_hold_pin_and_the_scheduling_modes(box):
    box.run("--", "true")
    box.do("set", "--scheduling", "manual")
    for name in "abc":
        box.hold(name=name)
    a, b, c = (box.job(name)["id"] for name in "abc")
    box.do("pin", a, "--gpus", 2)
    assert box.job("a")["nodes"][0]["gpus"] == [2]
    assert "refused (session-limit)" in box.do("pin", b, "--gpus", 2, status=2).stderr
    assert "already running" in box.do("hold", a, status=2).stderr
    box.do("set", "--scheduling", "semi-automatic")
    box.do("release", b)
    assert (box.job("b")["state"], box.job("c")["reason"]["code"]) == ("running", "semi-automatic")
    box.do("hold", c)
    box.do("set", "--scheduling", "automatic")
    assert box.job("c")["state"] == "held"
    box.do("release", c)
    assert box.job("c")["state"] == "running"


def test_why_and_the_real_order_of_the_queue(box):
    box.init("--gpus", 0)
    box.hold("--duration", "1h")
    box.hold("--duration", "30m", name="low")
    box.hold("--duration", "10m", "--priority", 20, name="high")
    status = box.ask("status")
    assert [job["name"] for job in status["jobs"]] == ["holder", "high", "low"]
    why = box.ask("why", box.job("low")["id"])
    assert why["estimated_start"] == status["jobs"][0]["end"] + 600
    assert (why["position"], [row["code"] for row in why["classes"]]) == (2, ["session-limit"])
    assert "It is number 2 in the queue. It should start in 1h" in box.do("why", why["id"]).stdout


def test_an_outside_program_can_be_the_scheduler(box):
    box.run("--", "true")
    with subprocess.Popen([sys.executable, ROOT / "examples/round_robin.py", box.state]) as outside:
        try:
            wait_until(lambda: box.ask("status")["queue"]["scheduling"] == "manual")
            assert [box.mask() for _ in range(3)] == ["0", "1", "2"]
        finally:
            outside.terminate()


def test_events_follow(box):
    box.run("--", "true")
    with subprocess.Popen([RVERIFY, "events", "-f", "--state-dir", box.state], stdout=subprocess.PIPE) as follower:
        try:
            box.do("pause")
            kinds = [json.loads(follower.stdout.readline())["event"] for _ in range(4)]
        finally:
            follower.terminate()
    assert kinds == ["submit", "start", "finish", "pause"]


def test_status_watch_shows_each_change(box):
    box.run("--", "true")
    watch = [RVERIFY, "status", "--watch", "--interval", "0.1", "--state-dir", box.state]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        assert "4 GPUs" in watcher.stdout.readline()
        box.do("pause")
        assert any("PAUSED" in line for line in watcher.stdout)
        watcher.send_signal(signal.SIGINT)
        watcher.stdout.read()
    assert watcher.returncode == 130


def test_a_far_pair_is_marked_in_the_picture(box):
    if not {0, 1} <= os.sched_getaffinity(0):
        pytest.skip("needs CPUs 0 and 1")
    box.hold("--cores", 1, "--pin", 0, name="near")
    assert "dasharray" not in box.do("status", "--svg").stdout
    box.hold("--cores", 1, "--pin", 1, name="far")
    assert "dasharray" in box.do("status", "--svg").stdout
    assert "rverify_jobs_far 1" in box.do("status", "--prometheus").stdout


def test_names_cannot_inject(box):
    box.init("--gpus", 0)
    box.hold("--type", HOSTILE[:-4], name=HOSTILE)
    box.hold(name=HOSTILE + "2")
    box.do("drain", "--gpus", 0, "--reason", HOSTILE)
    for text in (box.do("status").stdout, box.do("why", 2).stdout, box.do("events").stdout):
        assert "\x1b" not in text
        assert "\n{x}" not in text
    picture = ElementTree.fromstring(box.do("status", "--svg").stdout)
    assert {element.tag.rpartition("}")[2] for element in picture.iter()} == {"svg", "title", "rect", "text", "path"}
    sample = r'rverify_\w+(\{(\w+="([^"\\\n]|\\["\\])*",?)+\})? [0-9.e+]+'
    lines = box.do("status", "--prometheus").stdout.splitlines()
    assert all(re.fullmatch(rf"# (HELP|TYPE) .*|{sample}", line) for line in lines)
    assert 'rverify_gpu_sessions{gpu="0",host="two-cpu",rank="0"} 1.0' in lines


def test_a_kill_in_mid_write_loses_nothing(box):
    box.run("--", "true")
    box.do("drain", "--gpus", 1, "--reason", "fan")
    die_before_rename = (
        "import os, sys, rverify; os.replace = lambda *_, **__: os.kill(os.getpid(), 9);"
        "rverify.connect(state_dir=sys.argv[1]).undrain()"
    )
    assert subprocess.run([sys.executable, "-c", die_before_rename, box.state]).returncode == -9
    assert states(box) == ["up", "drained", "up", "up"]
    box.do("pause")
    assert [event["event"] for event in connect(state_dir=box.state).events()][-2:] == ["drain", "pause"]
    assert not list(box.state.glob(".*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give the directory to another user")
def test_only_the_owner_can_change_a_state_directory(box):
    box.run("--", "true")
    for path in (box.state, *box.state.iterdir()):
        os.chown(path, 65534, 65534)
    control = connect(state_dir=box.state)
    assert len(control.status()["gpus"]) == 4
    with pytest.raises(InputError, match="only its owner"):
        control.drain()
    assert "only its owner" in box.run("--", "true", status=2).stderr


def test_a_directory_without_a_ledger(box):
    assert "does not exist" in box.do("status", status=2).stderr
    write(box.state, "")
    assert "no ledger" in box.do("status", status=2).stderr
