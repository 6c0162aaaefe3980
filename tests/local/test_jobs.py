"""`jobs`, `cancel` by name, `why` on an ended job, and how long records are kept."""

import json
import os
import shutil
import signal
import time

import pytest
from support import FIXTURES, RVERIFY, rverify_in_process

import rverify
from rverify.cli.render.jobs import jobs_table
from rverify.local.listing.rows import list_jobs
from rverify.local.liveness.pipes import JobPipes
from rverify.local.store import pruning
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord, Outcome
from rverify.local.store.saved_run import SavedRun, write_saved_run
from rverify.placement.report.job_rows import JobFilter

DAY = 86400


@pytest.fixture
def files(box):
    box.init()
    return StateDirectory(box.state).job_files


def store(files, job_id, state, *, status=0, age=0, with_environment=False, **fields):
    """Store a job that ran for a minute, and ended `age` seconds ago. With no state, it has no outcome."""
    end = time.time() - age
    outcome = Outcome(state, status, end - 60, end) if state else None
    record = JobRecord(str(job_id), "train", "./train", os.geteuid(), end - 60, None, outcome, directory="/work")
    files.write(record._replace(start=end - 60, **fields))
    os.utime(files.path(job_id, "json"), (end, end))
    if with_environment:
        write_saved_run(files, job_id, SavedRun({}, ["true"], {}, 0o022), durable=False)


def listed(box, *flags, keys=("id",)):
    return [tuple(job[key] for key in keys) for job in box.ask("jobs", *flags)["jobs"]]


def prune(box):
    os.utime(box.state / "pruned", (0, 0))
    with rverify.lease(state_dir=box.state) as lease:
        pass
    StateDirectory(box.state).job_files.remove(lease.id)
    return sorted(os.listdir(box.state / "jobs"))


def test_jobs_are_filtered_by_state_and_name(box, files):
    store(files, 9, "done", name="a[1]")
    store(files, 10, "failed", status=3, gpus=(0, 1))
    store(files, 11, None, name="test")
    with rverify.lease(state_dir=box.state, name="notebook") as lease:
        keys = ("id", "state", "kind", "gpus", "directory")
        assert listed(box, keys=keys) == [(lease.id, "running", "lease", list(lease.gpus), os.getcwd())]
    assert listed(box) == []
    assert listed(box, "--all", keys=("id", "state", "exit_status"))[1:] == [
        ("9", "done", 0),
        ("10", "failed", 3),
        ("11", "interrupted", None),
    ]
    assert listed(box, "--state", "failed,Interrupted") == [("10",), ("11",)]
    assert listed(box, "--state", "failed", "--state", "done", "--name", "t*") == [("10",)]
    assert listed(box, "--all", "--name", "a[1]") == [("9",)]
    assert "did you mean 'cancelled'" in box.do("jobs", "--state", "canceled", status=2).stderr


def test_the_table_shows_a_jobs_text_as_text(box, files):
    store(files, 1, "failed", status=3, gpus=(0, 1), name="a\x1b[2J")
    assert [line.split() for line in box.do("jobs", "--all").stdout.splitlines()] == [
        ["JOB", "NAME", "STATE", "EXIT", "GPUS", "TIME", "DIRECTORY", "COMMAND"],
        ["1", "a\\x1b[2J", "failed", "3", "0-1", "1m", "/work", "./train"],
    ]


def test_a_terminal_gets_a_shared_directory_once(box, files, monkeypatch):
    for job_id in (1, 2):
        store(files, job_id, "done", command="./train " + "--flag value " * 10)
    rows = list_jobs(StateDirectory(box.state), JobFilter())
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("NO_COLOR", "1")
    text = jobs_table(rows, time.time())
    assert (text.count("/work"), text.count("--flag")) == (1, 20)
    assert max(map(len, text.splitlines())) <= 60
    assert jobs_table([rows[0], rows[1]._replace(directory="/work/2")], time.time()).count("/work") == 2


def test_why_gives_the_gpus_and_the_end_of_an_ended_job(box, files):
    store(files, 1, "timed-out", status=124, gpus=(1,))
    end = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(box.ask("why", 1)["end"]))
    assert box.do("why", 1).stdout.splitlines() == [
        "job 1 (train) timed out after 1m on GPU 1, with exit status 124.",
        "command: ./train",
        "directory: /work",
        f"ended: {end}",
    ]
    assert box.ask("why", 1)["gpus"] == [1]


def test_events_carry_the_state_and_the_exit_status(box, files):
    with pytest.raises(KeyError), rverify.lease(state_dir=box.state):
        raise KeyError
    last = json.loads(box.do("events").stdout.splitlines()[-1])
    assert (last["event"], last["state"], last["exit_status"]) == ("finish", "failed", 1)


def test_before_the_first_run_there_are_no_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("rverify.local.job_queue.default_state_dir", lambda env: tmp_path / "unused")
    assert json.loads(rverify_in_process("jobs", "--json").stdout)["jobs"] == []
    assert rverify_in_process("rerun", "--interrupted").stdout == ""
    rverify_in_process("cancel", "--all")
    assert "does not exist" in rverify_in_process("jobs", "--state-dir", tmp_path / "unused", status=2).stderr


@pytest.mark.parametrize("words", [["cancel"], ["cancel", "--all", 1], ["rerun"], ["rerun", "--interrupted", 1]])
def test_jobs_are_chosen_in_one_way(box, words):
    assert "ids of jobs" in box.do(*words, status=2).stderr


def test_cancelling_by_name_starts_none_of_the_waiting_jobs(box):
    box.init("--gpus", 0)
    box.detach("--name", "sweep-1", script=box.until("go"))
    box.detach("--name", "sweep-2", script=f"touch {box.folder}/ran")
    other = box.detach("--name", "other", script="true")
    assert listed(box, keys=("state",)) == [("running",), ("pending",), ("pending",)]
    assert "'typo'" in box.do("cancel", "--name", "typo", status=1).stderr
    box.do("cancel", "--name", "sweep-*")
    box.do("wait", other)
    assert listed(box, "--all", keys=("state",)) == [("cancelled",), ("cancelled",), ("done",)]
    assert not (box.folder / "ran").exists()


@pytest.mark.stress
def test_a_job_whose_run_is_killed_as_it_is_cancelled_still_gets_sigterm(box, monkeypatch):
    script = f"trap 'touch {box.folder}/saved; exit' TERM; {box.until('go')}"
    supervisor = box.hold(command=("sh", "-c", script))
    box.await_up("go")
    supervisor.send_signal(signal.SIGSTOP)  # so that it cannot see the request

    def kill_supervisor(*_):
        supervisor.kill()
        supervisor.wait()

    monkeypatch.setattr(JobPipes, "wake", kill_supervisor)
    box.do("cancel", 1)
    assert (box.folder / "saved").exists()
    assert listed(box, "--all", keys=("state",)) == [("cancelled",)]


def test_jobs_within_a_job_follow_it(box):
    box.run("-g", 2, "--", RVERIFY, "run", "--", "false", status=1)
    box.run("--", "true")
    assert listed(box, "--all", keys=("id", "exit_status")) == [("1", 1), ("1.1", 1), ("2", 0)]


def test_old_records_go_unless_they_wait_for_a_rerun(box, files):
    store(files, 1, "failed", status=1, age=31 * DAY, with_environment=True)
    store(files, 2, None, age=90 * DAY, with_environment=True)
    store(files, 3, None, age=31 * DAY)
    store(files, 4, "done", age=2 * DAY, with_environment=True)
    store(files, 5, "failed", status=1, age=2 * DAY, with_environment=True)
    store(files, 6, "done", age=60, with_environment=True)
    with rverify.lease(state_dir=box.state):
        assert files.exists("1"), "a submission prunes only once an hour"
    files.remove("7")
    assert prune(box) == ["2.json", "2.run", "4.json", "5.json", "5.run", "6.json", "6.run"]


@pytest.mark.parametrize("command", ["jobs", "status"])
def test_a_job_that_succeeded_can_be_run_again_for_a_day_and_then_its_environment_goes(box, files, command):
    box.run("--", RVERIFY, "run", "--", "true")
    if command == "jobs":
        assert box.do("rerun", 1).stdout == "2\n"
        box.do("wait", 2)
    assert list(box.state.rglob("*.1.run"))
    yesterday = time.time() - DAY - 60
    for path in (box.state / "pruned", *box.state.rglob("jobs/*")):
        os.utime(path, (yesterday, yesterday))
    box.do(command)
    assert not list(box.state.rglob("*.run"))
    assert "kept for a day" in box.do("rerun", 1, status=1).stderr


def test_the_number_of_records_is_bounded(box, files, monkeypatch):
    store(files, 1, "failed", status=1, with_environment=True)
    for job_id in (2, 3, 4):
        store(files, job_id, "done")
    (box.state / "pruned").touch()
    monkeypatch.setattr(pruning, "MAX_RECORDS", 2)  # the lease that prunes is one of them
    assert prune(box) == ["1.json", "1.run", "4.json"]


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("c231068", [("early", "done", [0]), ("first", "interrupted", [1]), ("second", "interrupted", [])]),
        *(
            (
                release,
                [
                    ("early", "done", [0]),
                    ("detached", "done", [0]),
                    ("first", "interrupted", [1]),
                    ("second", "interrupted", []),
                ],
            )
            for release in ("3a23fa2", "d6c29ae")
        ),
    ],
)
def test_the_jobs_of_earlier_releases_are_listed(box, release, expected):
    shutil.copytree(FIXTURES / "stored" / release / "state", box.state)
    for path in (box.state, *box.state.rglob("*")):
        path.chmod(0o700)
    for _ in range(2):  # the second time after a transaction has migrated the directory, and dropped the dead jobs
        assert listed(box, "--all", keys=("name", "state", "gpus")) == expected
        box.do("status")
    assert box.do("rerun", "--interrupted").stdout == ""
