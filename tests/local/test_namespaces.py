"""Cancelling, preempting and recovering jobs that the caller cannot see: in containers, and under hidepid."""

import json
import shutil
import subprocess
import sys

import pytest
from container_support import PIDS, Side, containers
from support import RVERIFY, wait_until, xml

from rverify.local.liveness.folder_locks import FolderLocks, jobs_with_locks
from rverify.local.system.processes import Process

CLOSES_ITS_FILES = (
    f"exec {sys.executable} -Sc 'import os, sys, time; os.closerange(3, 999); os.mkdir(sys.argv[1]); time.sleep(300)'"
)


@pytest.fixture
def container():
    with containers() as make:
        yield make


def test_a_pid_of_another_namespace_is_never_signalled():
    with subprocess.Popen(["sleep", "300"]) as sleeper:
        here = Process.of(sleeper.pid)
        elsewhere = Process.parse(str(here._replace(namespace=here.namespace + 1)))
        assert (elsewhere.signal(9), elsewhere.is_alive, here.is_alive) == (False, False, True)
        of_an_earlier_release = Process.parse(f"{here.pid} {here.started} {here.boot}")
        assert of_an_earlier_release.signal(9)


@pytest.mark.parametrize("text", ["0 1 boot", "-1 1 boot", "1 1 boot:x", "1 1"])
def test_a_stored_process_that_is_no_process(text):
    assert Process.parse(text) is None


@pytest.mark.stress
@pytest.mark.parametrize("flags", [PIDS, ("--pid",)], ids=["own-proc", "outer-proc"])
@pytest.mark.parametrize("job_is_inside", [True, False], ids=["inside", "outside"])
def test_cancel_and_preemption_cross_a_pid_namespace(box, container, flags, job_is_inside):
    box.init("--gpus", "0")
    sides = [Side(box, container(*flags)), Side(box)]
    jobs_side, other_side = sides if job_is_inside else reversed(sides)
    running = jobs_side.start(script="sleep 300 & wait")
    waiting = jobs_side.detach()
    other_side.do("cancel", running, waiting)
    victim = jobs_side.start("--preemptible-after", 0)
    other_side.do("run", "--priority", 20, "--", "true")
    states = [box.ask("why", job)["state"] for job in (running, waiting, victim)]
    assert states == ["cancelled", "cancelled", "preempted"]


@pytest.mark.stress
def test_the_host_reaches_a_containers_job_whose_run_is_stopped_or_killed(box, container):
    box.init("--gpus", "0")
    inside = Side(box, container(*PIDS))
    for name in ("STOP", "KILL"):
        job = inside.start(script="exec env -i sleep 300")
        inside.signal(inside.supervisor_of(job), name)
        box.do("cancel", job)
    assert Side(box).has_room()


@pytest.mark.stress
def test_a_job_out_of_sight_keeps_its_gpu_for_just_as_long_as_it_lives(box, container):
    box.init("--gpus", "0")
    jobs_side = Side(box, container(*PIDS))
    other_side = Side(box, container(*PIDS))
    closed = box.folder / "closed"
    job = jobs_side.start(script=f"{CLOSES_ITS_FILES} {closed}")
    wait_until(closed.exists)
    # `run` has the pipe open twice, so the third is the fork that holds it for the command.
    wait_until(lambda: jobs_side.container.run("sh", "-c", "ls -l /proc/[0-9]*/fd/ || :").stdout.count("leases/1") == 3)
    jobs_side.signal(jobs_side.supervisor_of(job), "KILL")
    assert not other_side.has_room()
    assert "on the host or in the job's own container" in other_side.do("cancel", job, status=2).stderr
    jobs_side.container.kill()
    wait_until(other_side.has_room)
    assert box.ask("why", job)["state"] != "running"


@pytest.mark.stress
def test_another_directorys_job_gets_no_pid_that_is_not_its_own(box, container, monkeypatch):
    monkeypatch.setenv("HWLOC_XMLFILE", str(xml("two-cpu")))
    theirs = container(*PIDS)
    ours = container(*PIDS, setup="for n in $(seq 40); do sleep 300 & done")
    theirs.run(RVERIFY, "run", "--state-dir", box.folder / "theirs", "--detach", "--", "sleep", 300)
    Side(box, ours).do("init")
    (job,) = json.loads(Side(box, ours).do("status", "--json").stdout)["jobs"]
    assert job.get("pid") is None


class Members:
    """A lab's users, who run their commands in a container."""

    def __init__(self, lab, container):
        self.lab = lab
        self.container = container

    def do(self, uid, *args, status=0):
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={self.lab.group}"]
        words = [*self.container.enter, *become, self.lab.python.path, "-m", "rverify", *args]
        caller = self.lab.start(0, words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output, _ = caller.communicate(timeout=60)
        assert caller.returncode == status, output
        return output.strip()

    def state_of(self, job):
        return json.loads(self.do(self.lab.admin, "why", job, "--json"))["state"]


@pytest.mark.stress
@pytest.mark.parametrize("lacking", ["blocks", "inodes"])
def test_a_group_under_hidepid_and_on_a_full_disk(lab, container, lacking):
    disk = f"mount -t tmpfs -o size=2m,nr_inodes=150,mode=700,uid={lab.admin} none {lab.state}"
    inside = container(*PIDS, setup=f"mount -t proc -o hidepid=2 proc /proc; mkdir {lab.state}; {disk}")
    members = Members(lab, inside)
    members.do(lab.admin, "init", "--gpus", "0-2", "--topology", lab.xml, "--group", lab.group)

    def detach(*flags):
        return members.do(lab.user1, "run", "--detach", "--priority", 1, *flags, "--", "sleep", 300)

    def fill_disk():
        blocks = f"cat /dev/zero >> {lab.state}/fill"
        inodes = f"for n in $(seq 200); do mktemp -p {lab.state} || exit; done"
        inside.run("sh", "-c", blocks if lacking == "blocks" else inodes, status=1)

    by_owner, by_admin = detach(), detach()
    victim = detach("--preemptible-after", 0)
    fill_disk()
    assert "No space left" in members.do(lab.user2, "run", "--priority", 1, "--", "true", status=2)
    assert members.do(lab.user2, "run", "--", "echo", "started").endswith("started")
    fill_disk()
    assert "only its owner or the admin" in members.do(lab.user2, "cancel", by_owner, status=2)
    members.do(lab.user1, "cancel", by_owner)
    fill_disk()
    members.do(lab.admin, "cancel", by_admin)
    assert [members.state_of(job) for job in (victim, by_owner, by_admin)] == ["preempted", "cancelled", "cancelled"]


@pytest.mark.stress
def test_no_lock_that_a_member_can_take_cancels_anothers_job(lab):
    lab.init({})
    job = lab.hold(lab.user1, "job")
    lock_all = f"""import fcntl, os, time
for name in ("node.json", "users/{lab.user1}/jobs/1.json", "leases/1"):
    for flags, kind in ((os.O_RDONLY, fcntl.LOCK_SH), (os.O_WRONLY, fcntl.LOCK_EX)):
        try:
            fcntl.lockf(os.open("{lab.state}/" + name, flags), kind | fcntl.LOCK_NB, 1, 1)
            print(name, end=" ")
        except PermissionError:
            pass
print(flush=True)
time.sleep(300)"""
    member = lab.start(lab.user2, [lab.python.path, "-c", lock_all], stdout=subprocess.PIPE, text=True)
    assert member.stdout.readline().split() == ["node.json", f"users/{lab.user1}/jobs/1.json", "leases/1"]
    lab.wait_until_polled(1)
    assert (job.poll(), lab.jobs()["job"]["state"]) == (None, "running")


@pytest.mark.stress
def test_cancel_on_a_full_private_disk(box, container):
    inside = Side(
        box,
        container("--mount", "--pid", setup=f"mkdir {box.state}; mount -t tmpfs -o size=1m,mode=700 none {box.state}"),
    )
    inside.do("init", "--topology", xml("two-cpu"), "--gpus", "0")
    running = inside.start()
    waiting = inside.detach(script=f"touch {box.folder}/started")
    inside.container.run("sh", "-c", f"cat /dev/zero > {box.state}/fill", status=1)
    inside.do("cancel", running, waiting)
    states = [json.loads(inside.do("why", job, "--json").stdout)["state"] for job in (running, waiting)]
    assert (states, (box.folder / "started").exists()) == (["cancelled", "cancelled"], False)


# A deleted state directory


def held_gpus(side):
    """Run a job if a GPU is free, and return that GPU."""
    words = ["--topology", xml("two-cpu"), "--gpus", "0,1", "--no-wait", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    return side.do("run", *words).stdout.strip()


@pytest.mark.stress
def test_a_job_in_another_network_is_recovered_from_its_socket(box, container):
    box.init("--gpus", "0,1")
    inside = Side(box, container(*PIDS, "--net"))
    job = inside.start()
    inside.signal(inside.supervisor_of(job), "KILL")
    shutil.rmtree(box.state)
    assert [held_gpus(Side(box)), held_gpus(Side(box))] == ["1", "1"]
    inside.container.kill()
    wait_until(lambda: held_gpus(Side(box)) == "0")


@pytest.mark.stress
def test_a_job_that_cannot_be_seen_at_all_holds_the_node_until_it_is_back(box, container):
    box.init("--gpus", "0,1")
    jobs_side = Side(box, container(*PIDS, "--net"))
    other_side = Side(box, container(*PIDS, "--net"))
    job = jobs_side.start("-g", 1, "--name", "unseen")
    jobs_side.detach("-g", 2)
    waiting = other_side.detach("-g", 2, "--priority", 20, script=f"touch {box.folder}/started")
    supervisor = jobs_side.supervisor_of(job)
    jobs_side.signal(supervisor, "STOP")
    shutil.rmtree(box.state)
    wait_until(lambda: (box.state / f"leases/{waiting}").exists() and (box.state / "ledger.json").exists())
    assert not other_side.has_room()
    jobs_side.signal(supervisor, "CONT")
    wait_until(lambda: box.job("unseen"))
    assert not (box.folder / "started").exists()
    other_side.do("cancel", job)
    wait_until((box.folder / "started").exists)


@pytest.mark.parametrize("deleted", ["directory", "parent's view"])
def test_the_locks_on_the_folders_name_the_jobs(tmp_path, deleted):
    state = tmp_path / "state"
    state.mkdir()
    jobs = {7: True, 8: False, 1: False, 9: True, 10**9: True}
    locks = [FolderLocks(state, number, has_started) for number, has_started in jobs.items()]
    if deleted == "directory":
        state.rmdir()
    else:  # as where a container has only the directory itself mounted
        state = state.rename(tmp_path / "mounted")
    assert (jobs_with_locks(state), jobs_with_locks(tmp_path / "neighbour")) == (jobs, {})
    for lock in locks:
        lock.close()
    assert jobs_with_locks(state) == {}
