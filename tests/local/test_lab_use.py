"""What a job or a list of `run` shows and does where it meets a terminal, a shell's habits or a plain locale."""

import os
import pty
import subprocess

import pytest
from support import wait_until, write


def states(box):
    return {job["name"]: job["state"] for job in box.ask("jobs", "--all")["jobs"]}


@pytest.mark.stress
def test_the_progress_of_a_list_does_not_garble_its_output_on_a_terminal(box):
    terminal, device = pty.openpty()
    commands = write(box.folder / "list", f"{box.until('go')}; echo out")
    runner = box.spawn("--each", commands, stdin=subprocess.DEVNULL, stdout=device, stderr=device)
    os.close(device)
    with open(terminal, "rb", buffering=0) as screen:
        assert screen.readline() == b"rverify: 0 succeeded, 0 failed, 1 remaining\r\n"
        box.open("go")
        assert screen.readline() == b"out\r\n"
        assert runner.wait(30) == 0


def test_a_list_is_pending_until_its_first_line_starts(box):
    first = box.detach(script=box.until("first"))
    box.run("--detach", "--after", first, "--each", write(box.folder / "list", box.until("line")))
    assert states(box)["list"] == "pending"
    assert f"(after {first}; 0 done, 0 failed, 1 left) --each" in box.do("jobs").stdout
    assert "job 3 is a list. Name its next line" in box.do("hold", 3, status=2).stderr
    box.open("first")
    box.await_up("line")
    assert states(box)["list"] == "running"


@pytest.mark.stress
def test_a_script_that_cleans_up_with_kill_0_is_not_interrupted_and_ends_no_other_line(box):
    cleans_up = "trap '' TERM; kill 0"
    tried = box.folder / "tried"
    box.do("wait", box.detach("--retries", 1, script=f"{cleans_up}; test -e {tried} || {{ touch {tried}; false; }}"))
    commands = write(box.folder / "list", f"{box.until('go')}\n{cleans_up}\n")
    whole_list = box.run("--detach", "--each", commands).stdout.strip()
    wait_until(lambda: states(box).get("list:2") not in (None, "pending", "running"))
    box.open("go")
    box.do("wait", whole_list)


@pytest.mark.parametrize("given", [None, "C", "C.UTF-8"])
def test_a_job_in_the_c_locale_gets_no_other_from_python(box, monkeypatch, given):
    for name in ("LC_ALL", "LC_CTYPE", "LANG"):
        monkeypatch.delenv(name, raising=False)
    if given:
        monkeypatch.setenv("LC_CTYPE", given)
    assert box.run("--", "sh", "-c", "echo ${LC_CTYPE-None}").stdout == f"{given}\n"


def test_a_list_starts_no_more_lines_once_nobody_reads_its_output(box):
    box.init("--gpus", 0)
    commands = write(box.folder / "list", "exit 141\n" + f"echo read; {box.until('go')}; echo lost\n" * 3)
    runner = box.spawn("--each", commands, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert runner.stdout.readline() == "read\n"
    runner.stdout.close()
    box.open("go")
    assert runner.wait(30) == 141
    assert "0 of 4 jobs succeeded, 2 failed, 2 not run" in runner.stderr.read()
