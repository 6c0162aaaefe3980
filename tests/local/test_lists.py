"""A list reads a pipe as its lines arrive, and stores them so that `rerun` can go on with it."""

import os
import re
import shutil
import signal
import subprocess

import pytest
from support import wait_until, write

from rverify.base.errors import InputError
from rverify.formats.command_list import ListLine, ListReader
from rverify.formats.list_progress import FailedLine, ListProgress, progress_text
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord
from rverify.local.store.list_files import ListFiles, line_counts, unfinished_lines

slow = pytest.mark.stress
LINES = [ListLine(1, b"true"), ListLine(3, b" caf\xe9 \r x"), ListLine(4, b"false")]


@pytest.fixture(autouse=True)
def in_the_folder_of_the_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(writing, "wb", buffering=0) as writer:
        yield ListReader(f"/dev/fd/{reading}"), writer
    os.close(reading)


@pytest.fixture
def stored(box):
    """The files of a list whose first line has succeeded and whose second has failed, with its record."""
    box.init()
    job_files = StateDirectory(box.state).job_files
    (box.state / "jobs").mkdir(exist_ok=True)
    files = ListFiles(job_files, "2")
    files.add(LINES, is_at_end=True)
    files.note_end(1, has_succeeded=True)
    files.note_end(3, has_succeeded=False)
    return files, (job_files, JobRecord("2", "list", "--each list", os.geteuid(), 0, None, kind="list"))


def counts_of(box, job):
    (row,) = (row for row in box.ask("jobs", "--all")["jobs"] if row["id"] == job)
    return tuple(row["lines"].values())


def test_a_line_of_a_pipe_counts_once_it_is_whole(pipe):
    reader, writer = pipe
    assert reader.read_first(timeout=0) == []
    writer.write(b"# a comment\r\none\r\ntw")
    assert (reader.read(), reader.read()) == ([ListLine(2, b"one")], [])
    writer.write(b"o\nthree")
    writer.close()
    assert (reader.read(), reader.read()) == ([ListLine(3, b"two")], [ListLine(4, b"three")])
    assert (reader.is_at_end, reader.error) == (True, None)


@pytest.mark.parametrize(("bad", "cause"), [(b"rm \\\n", "backslash"), (b"a\0b\n", "NUL")])
def test_a_bad_line_ends_a_pipe(pipe, bad, cause):
    reader, writer = pipe
    writer.write(b"one\n")
    reader.read()
    writer.write(b"two\n" + bad + b"never\n")
    assert (reader.read(), reader.is_at_end) == ([ListLine(2, b"two")], True)
    assert ":3: " in str(reader.error)
    assert cause in str(reader.error)


def test_progress_says_how_many_remain():
    progress = ListProgress(1500, 2, [FailedLine(1, "1", "failed", 1, "false")], is_input_open=True)
    assert progress_text(progress) == "rverify: 2 succeeded, 1 failed, 1,497 remaining, and more may come"


def test_stored_lines_are_private_and_come_back_after_being_deleted(box, stored):
    files, found = stored
    for suffix in ("lines", "progress"):
        (box.state / f"jobs/2.{suffix}").unlink()
    assert line_counts(*found) is None
    files.flush(at_once=True)
    assert (line_counts(*found), unfinished_lines(*found)) == ((1, 1, 1), (LINES[1:], True))
    assert (box.state / "jobs/2.lines").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("suffix", "cut", "left"), [("lines", 2, LINES[1:2]), ("progress", 4, LINES)])
def test_a_file_that_a_crash_cut_short_gives_no_half_line_and_no_false_success(box, stored, suffix, cut, left):
    path = box.state / f"jobs/2.{suffix}"
    os.truncate(path, path.stat().st_size - cut)
    assert unfinished_lines(*stored[1]) == (left, False)


@pytest.mark.parametrize(
    ("content", "cause"), [('{"version": 2}\n1 true\n', "later release"), ('{"version": 1}\n\0\0\0 true\n', "damaged")]
)
def test_stored_lines_that_cannot_be_trusted_are_refused(box, stored, content, cause):
    write(box.state / "jobs/2.lines", content)
    with pytest.raises(InputError, match=cause):
        unfinished_lines(*stored[1])


def test_an_interrupted_list_prints_how_to_go_on(box):
    box.init("--gpus", 0)
    text = f"echo 1 >> ran\necho 2 >> ran; {box.until('go')}\necho 3 >> ran\necho 4 >> ran\n"
    runner = box.spawn("--each", "-", stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    runner.stdin.write(text)
    runner.stdin.flush()
    box.await_up("go")
    assert counts_of(box, "2") == (1, 0, 3)
    assert "lines: 1 done, 0 failed, 3 left" in box.do("why", 2).stdout
    assert re.search(r"LIST .* LEFT\n2 .* running +1 +0 +3\n", box.do("status").stdout)
    runner.terminate()
    runner.wait(30)
    said = runner.stderr.read()
    assert "1 of 4 jobs succeeded, 1 failed, 2 not run, and the input had not ended" in said
    assert said.endswith(f"rverify rerun --state-dir {box.state} 2\n")
    box.open("go")
    box.do("wait", box.do("rerun", 2, env={}).stdout.strip())
    assert (box.folder / "ran").read_text().split() == ["1", "2", "2", "3", "4"]


@slow
def test_a_detached_list_gets_its_id_before_its_first_line(box):
    os.mkfifo(box.folder / "queue")
    job = box.run("--detach", "--each", box.folder / "queue").stdout.strip()
    with open(box.folder / "queue", "w", buffering=1) as queue:
        for done in (1, 2):
            queue.write(f"echo out{done}; echo err{done} >&2\n")
            wait_until(lambda done=done: counts_of(box, job) == (done, 0, 0))
        queue.write("bad \\\nline\n")
    box.do("wait", job, status=2)
    assert [box.do("logs", line).stdout for line in (2, 3)] == ["out1\nerr1\n", "out2\nerr2\n"]
    assert "queue:3: each line is a job" in box.do("logs", job).stdout


@slow
def test_a_pipe_that_never_ends_is_read_only_so_far_ahead(box):
    with subprocess.Popen(["yes", "sleep 100"], stdout=subprocess.PIPE) as endless:
        runner = box.spawn("--each", "-", stdin=endless.stdout, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: (box.state / "jobs/2.json").exists() and counts_of(box, "2")[2] >= 100_000)
        box.do("cancel", 2)
        assert runner.wait(30) == 128 + signal.SIGTERM
    assert sum(counts_of(box, "2")) < 110_000


@slow
def test_a_list_can_go_on_after_its_state_directory_was_deleted(box):
    box.init("--gpus", 0)
    job = box.run("--detach", "--each", "-", stdin=f"true\n{box.until('go')}\nfalse\n").stdout.strip()
    box.await_up("go")
    shutil.rmtree(box.state, ignore_errors=True)
    wait_until((box.state / f"jobs/{job}.progress").exists)
    box.open("go")
    box.do("wait", job, status=1)
    assert counts_of(box, job) == (2, 1, 0)


@slow
def test_another_member_can_follow_a_list_and_run_after_it_but_not_read_its_lines(lab):
    lab.init({})
    lines = write(lab.work / "list", "true\nuntil [ -e go ]; do sleep 0.1; done\n")
    lines.chmod(0o644)
    job = lab.do(lab.user1, "run", "--detach", "--each", lines).stdout.strip()
    try:
        after = lab.spawn(lab.user2, "run", "--after", job, "test", "-e", "go")
        wait_until(lambda: "lines: 1 done, 0 failed, 1 left" in lab.do(lab.user2, "why", job).stdout)
        wait_until(lambda: "test" in lab.jobs())
        stored = lab.state / f"users/{lab.user1}/jobs/{job}"
        assert lab.shell(lab.user2, f"test -r {stored}.progress; test -e {stored}.lines; ! test -r {stored}.lines") == 0
    finally:
        (lab.work / "go").touch()
    assert after.wait(30) == 0
