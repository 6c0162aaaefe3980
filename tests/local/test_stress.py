"""Many jobs at once, while their processes are killed and stopped, their files are deleted, or all of them crash."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter

import pytest
from crashes import MARK, crash
from support import limits, wait_until, write

# Takes one of its GPU's locks, of which there are as many as the limit. The kernel frees it however the process dies.
WITNESS = """
for slot in $(seq $((CUDA_VISIBLE_DEVICES + 1))); do
    exec 9< "lock.$CUDA_VISIBLE_DEVICES.$slot"
    flock -n 9 && echo $RVERIFY_JOB_ID > "ran.$0" && sleep 0.4 && exit $1
done
touch "over-the-limit.$0"
"""
# One step of a workflow: NAME, the number of the first try that succeeds, and the steps that must have succeeded.
STEP = """
name=$1 good_try=$2; shift 2
exec 8> "running.$name"; flock -n 8 || touch "fault.twice-at-once.$name"
for earlier; do [ -e "succeeded.$earlier" ] || touch "fault.too-early.$name"; done
for slot in $(seq $((CUDA_VISIBLE_DEVICES + 1))) none; do
    exec 9> "lock.$CUDA_VISIBLE_DEVICES.$slot"
    flock -n 9 && break
done
[ $slot != none ] || touch "fault.over-the-limit.$name"
echo $name >> starts
sleep 0.3
[ $(grep -cx $name starts) -ge $good_try ] && touch "succeeded.$name"
"""
POLICY = limits(1, 2, 3, nodes=[{"gpus": [{"ids": 3, "enabled": False}]}])


class Chaos:
    def __init__(self, lab, callers, is_shared):
        self.lab, self.callers, self.is_shared = lab, callers, is_shared
        self.rng, self.killed, self.stopped, self.deleted = random.Random(1), set(), {}, 0

    def strike(self, alive):
        # The oldest are the ones that run.
        victim = self.rng.choice(alive[:8] if self.rng.random() < 0.7 else alive)
        target, luck = victim.pid * self.rng.choice((1, -1)), self.rng.random()
        if luck < 0.25 and len(self.killed) < 40:
            self.killed.add(victim)
            os.kill(target, signal.SIGKILL)
        elif luck < 0.5:
            self.stopped[victim] = time.monotonic() + self.rng.uniform(0.2, 3)
            os.kill(target, signal.SIGSTOP)
        elif luck < 0.98 and self.deleted < 150:
            self.delete_a_file()
        elif self.deleted < 150:
            self.deleted += 15
            shutil.rmtree(self.lab.state, ignore_errors=True)
            if self.is_shared:
                wait_until(self.init_again, 100)

    def delete_a_file(self):
        """Only its admin can put a group's rules back."""
        found = [os.path.join(top, name) for top, _, names in os.walk(self.lab.state) for name in names]
        kinds = ["ledger.json", "events", "leases/", "jobs/"]
        if not self.is_shared:
            kinds += ["rules.json", "node.json"]
        kind = self.rng.choice(kinds)
        with contextlib.suppress(FileNotFoundError, IndexError):
            os.unlink(self.rng.choice([path for path in found if kind in path]))
            self.deleted += 1

    def init_again(self):
        self.resume(everyone=True)
        lab = self.lab
        words = ("init", lab.policy, "--topology", lab.xml, "--group", lab.group)
        return lab.spawn(lab.admin, *words, stdout=subprocess.DEVNULL).wait() == 0

    def resume(self, everyone=False):
        for caller in [caller for caller, due in self.stopped.items() if everyone or due < time.monotonic()]:
            del self.stopped[caller]
            with contextlib.suppress(ProcessLookupError):
                os.killpg(caller.pid, signal.SIGCONT)


@pytest.mark.stress
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_shared", [True, False], ids=["two-users", "one-user"])
def test_no_limit_is_passed_no_session_leaks_and_no_exit_status_is_lost(lab, is_shared):
    if is_shared:
        lab.init(POLICY)
    else:
        lab.do(lab.admin, "init", "--topology", lab.xml, "--gpus", "0,1,2", "--max-sessions", "1,2,3")
    users = (lab.user1, lab.user2) if is_shared else (lab.admin,)
    for gpu in range(3):
        for slot in range(gpu + 1):
            (lab.work / f"lock.{gpu}.{slot + 1}").touch()
    lab.do(lab.admin, "pause")
    callers = [lab.spawn(users[n % len(users)], "run", "--", "sh", "-c", WITNESS, n, n % 60) for n in range(200)]
    ledger = lab.state / ("queue/ledger.json" if is_shared else "ledger.json")

    def are_all_queued():
        assert [caller.returncode for caller in callers if caller.poll() is not None] == []
        return len(json.loads(ledger.read_text())["jobs"]) == len(callers)

    wait_until(are_all_queued, 400)
    lab.do(lab.admin, "resume")
    wait_until(lambda: len(list(lab.work.glob("ran.*"))) > 20, 200)  # by now no caller remembers the pause
    chaos = Chaos(lab, callers, is_shared)
    while alive := [caller for caller in callers if caller.poll() is None]:
        chaos.strike(alive)
        time.sleep(0.15)
        chaos.resume()
    chaos.resume(everyone=True)

    assert list(lab.work.glob("over-the-limit.*")) == []
    spared = [n for n, caller in enumerate(callers) if caller not in chaos.killed]
    assert [callers[n].returncode for n in spared] == [n % 60 for n in spared]
    ids = [text for path in lab.work.glob("ran.*") if (text := path.read_text())]
    assert len(set(ids)) == len(ids) >= len(spared)
    assert min(len(chaos.killed), chaos.deleted) >= 10
    # What is deleted after the last job has gone stays deleted.
    lab.do(lab.admin, "init", "--topology", lab.xml, "--gpus", "0,1,2")
    wait_until(lambda: not lab.jobs())
    lab.do(users[0], "run", "--no-wait", "--exclusive", "-g", 3, "--", "true")


@pytest.mark.stress
@pytest.mark.timeout(900)
def test_crashes_lose_no_job_run_none_twice_unasked_and_keep_dependencies_and_limits(box, monkeypatch):
    rng = random.Random(1)
    monkeypatch.chdir(box.folder)
    monkeypatch.setenv(MARK, str(box.folder))
    write(box.folder / "step.sh", STEP)
    starts = write(box.folder / "starts", "")
    box.init("--gpus", "0,1,2", "--max-sessions", "1,2,3")
    box.do("pause")

    # A graph of 24 jobs, with a list of 60 lines in its middle. Each step fails up to twice before it succeeds.
    good_try = {}
    job_ids = {}
    steps_of = {}
    for number in range(25):
        earlier = rng.sample(sorted(job_ids), min(len(job_ids), rng.randint(0, 2)))
        name = "list" if number == 8 else f"job{number}"
        steps_of[name] = [f"list:{line}" for line in range(1, 61)] if name == "list" else [name]
        good_try.update((step, rng.randint(1, 3)) for step in steps_of[name])
        awaited = " ".join(step for job in earlier for step in steps_of[job])
        commands = "".join(f"sh step.sh {step} {good_try[step]} {awaited}\n" for step in steps_of[name])
        flags = ["--detach", "--name", name, "--retries", 2, *(f"--after={job_ids[job]}" for job in earlier)]
        work = ("--each", "-") if name == "list" else ("--", "sh", "-c", commands)
        job_ids[name] = box.run(*flags, *work, stdin=commands).stdout.strip()
    assert any(job_ids["list"] in job["after"] for job in box.ask("jobs")["jobs"])
    box.do("resume")

    for count in (15, 70, 125):
        wait_until(lambda count=count: len(starts.read_text().split()) >= count, 200)
        crash(box.folder)
        assert box.do("rerun", "--interrupted", env={}).stdout
    wait_until(lambda: not box.ask("jobs")["jobs"], 400)

    assert list(box.folder.glob("fault.*")) == []
    assert {path.name.removeprefix("succeeded.") for path in box.folder.glob("succeeded.*")} == good_try.keys()
    jobs = box.ask("jobs", "--all")["jobs"]
    assert Counter(job["name"] for job in jobs if job["state"] == "done" and job["name"] in job_ids) == Counter(
        job_ids.keys()
    )
    # A step may run once more for each time that a crash hit it while it ran, and for no other cause.
    cut_short = Counter(job["name"] for job in jobs if job["state"] == "interrupted" and job["start"])
    started = Counter(starts.read_text().split())
    assert cut_short.keys() & good_try.keys()
    assert [step for step, tries in good_try.items() if not tries <= started[step] <= tries + cut_short[step]] == []
