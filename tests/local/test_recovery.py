"""After a crash, a shutdown or a loss of power, `rerun` queues each job again as it was, and only once."""

import json
import os
import random
import shutil
import signal
import stat
import subprocess
import time

import pytest
from crashes import MARK, crash
from support import RVERIFY, limits, wait_until, write, xml

import rverify
from rverify.local.store.directory import StateDirectory
from rverify.local.store.saved_run import RerunOf


@pytest.fixture
def machine(box, monkeypatch):
    """A box with one GPU, whose commands run in its folder and are marked for `crash`."""
    box.init("--gpus", 0)
    monkeypatch.chdir(box.folder)
    monkeypatch.setenv(MARK, str(box.folder))
    return box


def states(box):
    return {job["id"]: job["state"] for job in box.ask("jobs", "--all")["jobs"]}


def rerun(box, *words, **options):
    return box.do("rerun", *(words or ["--interrupted"]), **options).stdout.split()


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def test_a_job_comes_back_as_it_was_and_only_once(machine, monkeypatch):
    box = machine
    work = box.folder / "work"
    work.mkdir()
    write(work / "click.py", "raise SystemExit('the directory of the job is not for Python to import from')")
    policy = write(work / "policy.json", {"mode": "pack"})
    report = 'echo "$PWD $(umask) $SECRET $LATER $1" >> ../ran'
    words = box.words("--detach", "--name", "-n", "--gpu-memory", "1G", "--policy", policy.name, "--no-wait", "--")
    words = [RVERIFY, *words, "sh", "-c", f"{box.until('go')}; {report}", "sh", b"\xff two"]
    subprocess.run(words, cwd=work, umask=0o027, env={**os.environ, "SECRET": "s3cret"}, check=True)
    second = box.detach("--after", 1, script="echo second >> ran")
    box.await_up("go")
    crash(box.folder)
    assert states(box) == {"1": "interrupted", second: "interrupted"}
    holders = [path for path in box.state.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in holders] == [("1.run", 0o600)]

    policy.unlink()
    (box.state / "ledger.json").write_text('{"version": 2, "jo')  # as a loss of power can leave it
    monkeypatch.setenv("LATER", "leaked")
    new_first, new_second = rerun(box)
    assert rerun(box) == []
    assert "still running" in box.do("rerun", 1, status=1).stderr
    jobs = box.ask("jobs")["jobs"]
    assert [(job["name"], job["rerun_of"], job["after"]) for job in jobs] == [("-n", "1", []), ("sh", "2", [new_first])]
    assert "1G" in box.job("-n")["wants"]
    assert not holders[0].exists()
    box.open("go")
    box.do("wait", new_second)
    assert (box.folder / "ran").read_bytes() == f"{work} 0027 s3cret  ".encode() + b"\xff two\nsecond\n"


def test_the_downtime_is_not_billed(machine):
    box = machine
    job = box.detach(script=box.until("go"))
    record = box.state / f"jobs/{job}.json"
    start = box.ask("jobs")["jobs"][0]["start"]
    wait_until(lambda: record.stat().st_mtime > start + 0.5)
    crash(box.folder)
    died = time.time()
    time.sleep(0.2)
    box.do("cancel", job)  # which rewrites the record
    (billed,) = json.loads(box.do("usage", "--jobs").stdout)["jobs"]
    assert 0.5 <= billed["duration"] <= died - start
    assert (states(box), rerun(box)) == ({job: "cancelled"}, [])


@pytest.mark.stress
def test_a_shutdown_interrupts_jobs_however_their_commands_exit(machine):
    box = machine
    saves = box.detach("--retries", 3, script=f"trap 'exit 0' TERM; echo try >> tries; {box.until('go')}")
    box.detach(script="true")
    box.detach("--after", saves, script="true")
    box.run("--detach", "--each", write(box.folder / "list", "echo a >> ran\necho b >> ran\n"))
    box.await_up("go")
    crash(box.folder, signal.SIGTERM)
    assert set(states(box).values()) == {"interrupted"}
    box.open("go")
    new_ids = rerun(box)
    box.do("wait", *new_ids)
    assert (len(new_ids), lines_of(box.folder / "ran"), len(lines_of(box.folder / "tries"))) == (4, ["a", "b"], 2)


@pytest.mark.stress
def test_a_job_whose_directory_is_gone_waits_for_it_with_its_dependents(machine, monkeypatch):
    box = machine
    mounted = box.folder / "mounted"
    mounted.mkdir()
    monkeypatch.chdir(mounted)
    first = box.detach(script=box.until("go"))
    monkeypatch.chdir(box.folder)
    box.detach("--after", first, script="true")
    box.detach(script="true")
    crash(box.folder)
    mounted.rmdir()
    done = box.do("rerun", "--interrupted", status=1)
    assert f"{mounted}, is not there" in done.stderr
    assert "job 2 is not queued again: it runs after job 1" in done.stderr
    assert len(done.stdout.split()) == 1
    mounted.mkdir()
    box.open("go")
    box.do("wait", *rerun(box))
    assert list(states(box).values()) == ["interrupted"] * 3 + ["done"] * 3


@pytest.mark.stress
def test_a_job_that_another_job_submitted_is_left_to_that_job(machine):
    box = machine
    for gpus in (0, 1):
        inner = f"{box.until(f'go{gpus}')}; echo {gpus} >> ran"
        box.run("--detach", "-g", gpus, "--", RVERIFY, "run", "--", "sh", "-c", inner)
        box.await_up(f"go{gpus}")
        crash(box.folder)
        box.open(f"go{gpus}")
        (new_id,) = rerun(box)
        box.do("wait", new_id)
    assert (rerun(box), lines_of(box.folder / "ran")) == ([], ["0", "1"])


@pytest.mark.stress
def test_a_line_that_was_run_again_alone_is_not_run_again_with_its_list(machine):
    box = machine
    text = "".join(f"echo {name} >> ran; [ -e mended ]\n" for name in "ab")
    whole = box.run("--detach", "--each", write(box.folder / "list", text)).stdout.strip()
    box.do("wait", whole, status=1)
    jobs = {job["name"]: job for job in box.ask("jobs", "--all")["jobs"]}
    assert jobs["list"]["lines"] == {"succeeded": 0, "failed": 2, "remaining": 0}
    box.open("mended")
    (box.folder / "list").unlink()
    for job_id in (jobs["list:1"]["id"], whole):
        box.do("wait", *rerun(box, job_id))
    assert (rerun(box, whole), lines_of(box.folder / "ran")) == ([], ["a", "b", "a", "b"])


@pytest.mark.stress
@pytest.mark.stress
def test_a_job_can_follow_a_list_whose_failed_line_was_run_again_alone(machine):
    box = machine
    line = f"test -e fixed && {{ {box.until('go')}; echo line >> ran; }}"
    whole_list = box.run("--detach", "--each", write(box.folder / "list", line)).stdout.strip()
    follower = box.detach("-g", 0, "--after", whole_list, script="echo follower >> ran")
    box.do("wait", follower, status=143)
    box.open("fixed")
    (new_line,) = rerun(box, 1)
    (new_follower,) = rerun(box, follower)
    assert [job["after"] for job in box.ask("jobs")["jobs"]] == [[], [new_line]]
    box.open("go")
    box.do("wait", new_follower)
    assert lines_of(box.folder / "ran") == ["line", "follower"]


@pytest.mark.stress
def test_in_a_group_a_job_follows_anothers_rerun_and_the_admin_can_cancel_an_interrupted_job(lab):
    lab.init({})
    env = {MARK: str(lab.folder)}
    script = "touch up; until [ -e go ]; do sleep 0.1; done"
    lab.do(lab.user1, "run", "--detach", "--", "sh", "-c", script, env=env)
    for name in ("kept", "dropped"):
        lab.do(lab.user2, "run", "--detach", "--after", 1, "--", "touch", name, env=env)
    wait_until((lab.work / "up").exists)
    crash(lab.folder, signal.SIGTERM)
    lab.do(lab.user1, "cancel", 3, status=2)
    assert lab.do(lab.admin, "cancel", 3).stderr == ""
    (first,) = lab.do(lab.user1, "rerun", "--interrupted").stdout.split()
    (second,) = lab.do(lab.user2, "rerun", "--interrupted").stdout.split()
    jobs = {job["id"]: job for job in json.loads(lab.do(lab.admin, "jobs", "--all", "--json").stdout)["jobs"]}
    assert (jobs["3"]["state"], jobs[second]["rerun_of"], jobs[second]["after"]) == ("cancelled", "2", [first])
    (lab.work / "go").touch()
    lab.do(lab.user2, "wait", second)


def test_a_job_does_not_keep_the_gpus_of_an_allocation_that_is_over(box):
    in_flux = {"FLUX_URI": "local:///gone", "FLUX_JOB_ID": "f1", "CUDA_VISIBLE_DEVICES": "1"}
    box.run("--", "sh", "-c", 'echo "$FLUX_JOB_ID/$CUDA_VISIBLE_DEVICES"; false', env=in_flux, status=1)
    (new_id,) = rerun(box, 1)
    box.do("wait", new_id, status=1)
    assert box.do("logs", new_id).stdout == "/0\n"


@pytest.mark.stress
def test_a_rerun_in_another_locale_passes_the_same_bytes(box, monkeypatch):
    (box.folder / "é").mkdir()
    monkeypatch.chdir(box.folder / "é")
    box.run("--", "sh", "-c", 'echo "é $WORD ${PWD##*/}"; false', env={"WORD": "ü"}, status=1)
    (new_id,) = rerun(box, 1, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert box.do("logs", "--follow", new_id).stdout == "é ü é\n"


@pytest.mark.parametrize(
    "damage", [{"command": "true"}, {"umask": "22"}, {"environment": {"A": "\0"}}, {"options": []}]
)
def test_a_damaged_saved_run_is_refused(box, damage):
    box.init()
    with pytest.raises(KeyError), rverify.lease(state_dir=box.state) as lease:
        raise KeyError
    assert "it is a lease" in box.do("rerun", lease.id, status=1).stderr
    saved = {"version": 1, "options": {}, "command": ["true"], "environment": {}, "umask": 0, "policy": None}
    write(box.state / f"jobs/{lease.id}.run", {**saved, **damage})
    assert "is damaged" in box.do("rerun", lease.id, status=1).stderr


@pytest.mark.stress
def test_a_claim_counts_only_if_its_job_was_queued(machine):
    box = machine
    job = box.detach(script=box.until("go"))
    crash(box.folder)
    files = StateDirectory(box.state).job_files
    RerunOf(job, files).claim("2", files)  # by a rerun that was killed just then
    box.run("--", "true")  # which gets that id
    assert rerun(box) == ["3"]


@pytest.mark.stress
def test_reruns_that_race_or_are_killed_queue_each_job_once(machine):
    box = machine
    previous = []
    for number in range(4):
        job = box.detach(*previous, script=f"{box.until('go')}; echo {number} >> ran")
        previous = ["--after", job]
    words = [RVERIFY, "rerun", "--interrupted", "--state-dir", box.state]
    chance = random.Random(0)
    for _ in range(2):
        crash(box.folder)
        count = len(states(box)) + chance.randint(1, 2)
        racers = [subprocess.Popen(words) for _ in range(2)]
        wait_until(lambda count=count: len(list(box.state.glob("jobs/*.json"))) >= count)
        crash(box.folder)
        assert [racer.wait() for racer in racers] != [0, 0]
    racers = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    new_ids = [job_id for racer in racers for job_id in racer.communicate()[0].split()]
    assert ([racer.returncode for racer in racers], len(new_ids)) == ([0, 0, 0], 4)
    box.open("go")
    box.do("wait", *new_ids)
    assert lines_of(box.folder / "ran") == list("0123")


@pytest.mark.stress
def test_in_a_group_only_a_jobs_user_can_read_it_or_run_it_again(lab):
    lab.init(limits(1))
    job = lab.do(
        lab.user1, "run", "--detach", "--", "sh", "-c", "id -u; false", env={"SECRET": "s3cret"}
    ).stdout.strip()
    lab.do(lab.user2, "wait", job, status=1)
    (row,) = json.loads(lab.do(lab.user2, "jobs", "--all", "--json").stdout)["jobs"]
    assert (row["user"], row["state"]) == (lab.user1, "failed")
    find_secret = f"grep -rqs -D skip s3cret {lab.state}"
    assert [lab.shell(uid, find_secret) == 0 for uid in (lab.user1, lab.user2, lab.admin)] == [True, False, False]
    for uid in (lab.user2, lab.admin, 0):
        assert "can run it again" in lab.do(uid, "rerun", job, status=2).stderr
    new_id = lab.do(lab.user1, "rerun", job).stdout.strip()
    assert lab.do(lab.user1, "logs", "--follow", new_id).stdout == f"{lab.user1}\n"

    lab.hold(lab.user1, "theirs")
    lab.hold(lab.user2, "mine")
    lab.do(lab.user2, "cancel", "--all")
    lab.do(lab.admin, "cancel", "--all")
    assert list(lab.jobs()) == ["theirs"]


@pytest.mark.stress
def test_a_detached_job_outlasts_a_loss_of_power(tmp_path):
    """A copy of a mounted disk image has just what had reached the disk. Each boot has its own pids and id."""
    if os.geteuid() != 0 or not shutil.which("mkfs.ext4") or not os.path.exists("/dev/loop-control"):
        pytest.skip("needs root, mkfs.ext4 and loop devices")
    subprocess.run("mkdir disk; truncate -s 32M before; mkfs.ext4 -q before", shell=True, cwd=tmp_path, check=True)

    def boot(image, script):
        script = f"""
            cat /proc/sys/kernel/random/uuid > boot_id; mount --bind boot_id /proc/sys/kernel/random/boot_id
            mount -o loop,commit=600 {image} disk
            export RVERIFY_STATE_DIR=disk/state
            {script}
        """
        words = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", script]
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    write(tmp_path / "list", "echo line >> ran\n")
    boot(
        "before",
        f"""
        {RVERIFY} init --topology {xml("two-cpu")} --gpus 0
        {RVERIFY} run --detach -- sh -c '[ -e after ] || sleep 300; echo first >> ran'
        {RVERIFY} run --detach --after 1 -- sh -c 'echo second >> ran'
        {RVERIFY} run --detach --each list
        cp --sparse=always before copy
        """,
    )
    (tmp_path / "copy").rename(tmp_path / "after")
    boot("after", f"{RVERIFY} wait $({RVERIFY} rerun --interrupted)")
    assert sorted(lines_of(tmp_path / "ran")) == ["first", "line", "second"]
