"""State directories on one machine keep off each other's GPUs, and made-up machines keep out of it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from driver_support import Hardware
from support import RVERIFY, reported, rverify, wait_until, write, xml

MASK = ("--", "printenv", "CUDA_VISIBLE_DEVICES")
HOLD = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat")


@pytest.fixture
def start(tmp_path):
    """Start a job in the state directory of that name. It prints its mask, and ends with its input or the test."""
    with contextlib.ExitStack() as stack:

        def start(directory, *flags, env=None):
            words = [RVERIFY, "run", "--state-dir", tmp_path / directory, *map(str, flags), *HOLD]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            job = stack.enter_context(subprocess.Popen(words, env={**os.environ, **(env or {})}, **pipes))
            stack.callback(job.terminate)
            return job

        yield start


def gpu_of(job):
    return job.stdout.readline().strip()


def mask(*flags, **options):
    return rverify("run", "--no-wait", *flags, *MASK, **options).stdout.strip()


def refusal(*flags):
    return rverify("run", "--no-wait", *flags, "--", "true", status=75).stderr


def test_a_waiter_is_told_who_has_the_gpu_and_starts_once_it_is_free(hardware, start):
    hardware.nvidia(1)
    holder = start("other")
    gpu_of(holder)
    said = refusal()
    assert re.search(rf"another state directory: GPU 0 by job 1@\w+ of \S+ \(process {holder.pid}\)", said)
    waiter = start("state")
    theirs, ours = wait_until(lambda: (hardware.folder / "state/ledger.json").exists() and jobs_if(2))
    assert (theirs["state"], theirs["pid"], theirs["nodes"][0]["gpus"]) == ("running", holder.pid, [0])
    assert "another state directory" in rverify("why", ours["id"]).stdout
    assert "--state-dir" in rverify("cancel", theirs["id"], status=2).stderr
    holder.stdin.close()
    assert gpu_of(waiter) == "0"
    assert [row["jobs"] for row in reported("usage")["rows"]] == [1]


def jobs_if(count):
    jobs = reported("status")["jobs"]
    return jobs if len(jobs) == count else None


def test_jobs_that_start_at_once_get_different_gpus(hardware, start):
    hardware.nvidia(4)
    jobs = [start(f"state{n}", "--no-wait") for n in range(8)]
    assert sorted(map(gpu_of, jobs)) == [""] * 4 + list("0123")


@pytest.mark.stress
@pytest.mark.parametrize("lock_is_taken", [False, pytest.param(True, marks=pytest.mark.stress)])
def test_lists_of_several_directories_pass_no_limit(hardware, tmp_path, lock_is_taken, monkeypatch):
    from rverify.local.machine.identity import machine_key

    hardware.nvidia(2)
    monkeypatch.chdir(tmp_path)
    lines = write(tmp_path / "list", "mkdir busy$CUDA_VISIBLE_DEVICES && rmdir busy$CUDA_VISIBLE_DEVICES\n" * 60)
    with socket.socket(socket.AF_UNIX) as squatter:
        if lock_is_taken:
            squatter.bind(f"\0rverify-lock/{machine_key(None)}")
        runs = [subprocess.Popen([RVERIFY, "run", "--state-dir", f"state{n}", "--each", lines]) for n in range(3)]
        assert [run.wait(120) for run in runs] == [0, 0, 0]


def test_a_recovered_job_has_not_run_for_the_time_that_it_waited(hardware, start):
    hardware.nvidia(1)
    holder = start("state")
    gpu_of(holder)
    waiter = start("state")
    wait_until(lambda: jobs_if(2))
    time.sleep(1)  # a socket gives times in whole seconds
    holder.stdin.close()
    gpu_of(waiter)
    holder.wait()
    waiter.kill()  # its command goes on
    waiter.wait()
    (hardware.folder / "state/ledger.json").unlink()
    (job,) = reported("status")["jobs"]
    assert job["name"] == "(recovered)"
    assert job["start"] >= job["submitted"] + 1


def test_the_lower_of_two_limits_holds(hardware, start):
    hardware.nvidia(1)
    gpu_of(start("other", "--max-sessions", 2))
    refusal()
    refusal("--max-sessions", 9, "--sessions", 2)
    assert gpu_of(start("state", "--max-sessions", 9)) == "0"
    refusal("--max-sessions", 9)


def test_memory_and_whole_gpus_are_taken_too(hardware, start):
    hardware.nvidia(2)
    gpu_of(start("other", "--max-sessions", 4, "--gpu-memory", "10G"))
    gpu_of(start("other", "--exclusive"))
    assert "gpu-memory" in refusal("--max-sessions", 4, "--gpu-memory", "10G")
    assert mask("--max-sessions", 4, "--gpu-memory", "6G") == "0"


def test_a_gpu_is_known_by_its_identity_and_not_its_number(hardware, start, tmp_path):
    hardware.nvidia(3)
    dump = write(tmp_path / "dump.xml", rverify("dump").stdout)
    gpu_of(start("other", "--topology", dump, "--pin", 1))
    hardware.without_the_first_of(3)
    rverify("run", "--", "true")
    assert [(gpu["pci"][:4], gpu["sessions"]) for gpu in reported("status")["gpus"]] == [("0002", 1), ("0003", 0)]


def test_made_up_machines_do_not_interfere(hardware, start, tmp_path):
    hardware.nvidia(1)
    twin = Hardware(tmp_path / "twin")
    twin.folder.mkdir()
    twin.nvidia(1)
    file = ("--topology", xml("two-cpu"))
    assert [gpu_of(job) for job in (start("a", env=twin.env), start("b", *file), start("c", *file))] == ["0"] * 3
    assert mask() == "0"


def test_a_run_within_a_job_waits_neither_for_that_nor_for_its_neighbours(hardware, start, tmp_path):
    hardware.nvidia(1)
    gpu_of(start("state", "--max-sessions", 2))
    inner = (RVERIFY, "run", "--no-wait", "--state-dir", tmp_path / "inner", *MASK)
    cleared = ("env", "-u", "RVERIFY_JOB_ID")
    assert [rverify("run", "--", *wrapper, *inner).stdout for wrapper in ((), cleared)] == ["0\n"] * 2


def test_a_run_within_a_job_passes_a_waiter_that_waits_for_that_job(hardware, start, tmp_path):
    hardware.nvidia(1)
    script = f"echo; read go; {RVERIFY} run --state-dir {tmp_path}/state {' '.join(MASK)}"
    outer = start("outer", "--", "sh", "-c", script)
    gpu_of(outer)
    waiter = start("state")
    wait_until(lambda: (hardware.folder / "state/ledger.json").exists() and jobs_if(2))
    assert (outer.communicate("\n", timeout=60)[0], gpu_of(waiter)) == ("0\n", "0")


def test_runs_within_one_job_keep_off_each_other_and_count_once(hardware, start, tmp_path):
    hardware.nvidia(2)
    innermost = f"{RVERIFY} run --state-dir {tmp_path}/inner -- sh -c 'echo $CUDA_VISIBLE_DEVICES; exec cat'"
    script = f"{RVERIFY} run -- sh -c 'touch {tmp_path}/up; sleep 100' & until [ -e {tmp_path}/up ]; do sleep 0.1; done"
    outer = start("state", "-g", 2, "--", "sh", "-c", f"{script}; {innermost}")
    assert gpu_of(outer) == "1"
    assert [gpu["sessions"] for gpu in reported("status")["gpus"]] == [1, 1]
    rverify("cancel", 1)


def test_allocations_that_a_manager_put_on_one_gpu_do_not_block_each_other(hardware, start):
    hardware.nvidia(1)
    one, other = ({"FLUX_URI": "local:///none", "FLUX_JOB_ID": job} for job in ("f1", "f2"))
    gpu_of(start("one", env=one))
    assert mask(env=other) == "0"
    mask(env=one, status=75)


def socket_names(pid):
    inodes = {os.readlink(link)[8:-1] for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_text(errors="replace").splitlines())
    return [row[7][1:] for row in rows if row[6] in inodes and "@rverify/" in row[-1]]


@pytest.mark.parametrize(("made_by", "status"), [(0, 75), (61003, 0)])
def test_a_job_socket_counts_only_if_its_own_user_made_it(hardware, start, made_by, status):
    if os.geteuid() != 0:
        pytest.skip("needs root, to act as another user")
    hardware.nvidia(1)
    holder = start("other")
    gpu_of(holder)
    names = socket_names(holder.pid)
    holder.communicate()
    program = f"""import os, socket, sys
os.setuid({made_by})
sockets = [socket.socket(socket.AF_UNIX) for _ in sys.argv[1:]]
for each, name in zip(sockets, sys.argv[1:]):
    each.bind("\\0" + name)
    each.listen(0)
print(flush=True)
sys.stdin.read()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, *names], **pipes) as copy:
        copy.stdout.readline()
        for _ in range(3):  # more often than its backlog has room for
            mask(status=status)


def test_two_users_with_directories_of_their_own_get_different_gpus(lab):
    own = {"HWLOC_XMLFILE": lab.xml}
    words = [("run", "--state-dir", lab.folder / user / "state") for user in ("user1", "user2")]
    first = lab.spawn(lab.user1, *words[0], *HOLD, env=own, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert (gpu_of(first), lab.do(lab.user2, *words[1], *MASK, env=own).stdout) == ("0", "1\n")
    said = lab.do(lab.user2, *words[1], "--gpus", 0, "--no-wait", "--", "true", env=own, status=75).stderr
    assert f"of {lab.user1} " in said


def with_default_directories_of_its_own(script, folder):
    if os.geteuid() != 0 or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs root and a mount namespace")
    mounts = "mount -t tmpfs none /var/tmp; mount -t tmpfs -o mode=755 none /var/lib"
    words = ["unshare", "-m", "sh", "-ec", f"{mounts}; unset RVERIFY_STATE_DIR\n{script}"]
    done = subprocess.run(words, cwd=folder, env={**os.environ, "R": RVERIFY}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


AFTER_INIT = """
trap 'touch go' EXIT
job=$($R run --detach --name early -- sh -c 'until [ -e go ]; do sleep 0.1; done; echo over; exit 7')
$R init --group 0 > /dev/null
$R run -- printenv CUDA_VISIBLE_DEVICES RVERIFY_JOB_ID
$R status --json > status.json
touch go
$R wait $job || echo $?
$R logs $job
"""


def test_a_job_of_the_former_default_directory_stays_in_reach(hardware, tmp_path):
    hardware.nvidia(2)
    assert with_default_directories_of_its_own(AFTER_INIT, tmp_path) == ["1", "2", "7", "over"]
    (job,) = json.loads((tmp_path / "status.json").read_text())["jobs"]
    assert (job["id"], job["name"], job["nodes"][0]["gpus"]) == ("1", "early", [0])


def test_a_topology_given_in_the_default_directory_does_not_outlive_its_job(hardware, tmp_path):
    hardware.nvidia(1)
    made_up = f"$R run --topology {xml('two-cpu')} -g 4 -- true"
    script = (
        f"{made_up}; $R run -g 4 -- true || echo $?; {made_up}; $R drain --gpus 0 >&2; $R run --no-wait true || echo $?"
    )
    assert with_default_directories_of_its_own(script, tmp_path) == ["1", "75"]
