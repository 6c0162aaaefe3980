"""Jobs of `run` that stray, outgrow their booking or sit idle, over a stand-in driver."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from driver_support import G, NvidiaCard
from support import RVERIFY, reported, rverify, rverify_in_process, wait_until, write

slow = pytest.mark.stress  # a job must be over its booking for 10 seconds


class Jobs:
    """Detached jobs that run until the test ends, on made-up cards of 16G with two sessions each."""

    def __init__(self, hardware, folder):
        self.hardware, self.folder, self.count = hardware, folder, 0
        self.use_file = folder / "state/use.json"

    def init(self, gpus=1, **enforce):
        self.hardware.nvidia(gpus, **{f"gpu{gpu}": {"busy": 50} for gpu in range(gpus)})
        rverify(
            "init", write(self.folder / "policy.yaml", {"enforce": enforce, "nodes": [{"gpus": [{"max_sessions": 2}]}]})
        )

    def script(self):
        """Return a script for a job, and the file into which it writes its pid."""
        self.count += 1
        pid_file = self.folder / f"pid{self.count}"
        until_over = f"until [ -e {self.folder}/over -o ! -e /proc/{os.getpid()} ]; do sleep 0.2; done"
        return f"echo $$ > {pid_file}.new; mv {pid_file}.new {pid_file}; {until_over}", pid_file

    def start(self, *flags):
        script, pid_file = self.script()
        job = rverify("run", "--detach", *flags, "--", "sh", "-c", script).stdout.strip()
        return job, pid_in(pid_file)

    def queue(self, *flags):
        return rverify("run", "--detach", *flags, "--", "true").stdout.strip()

    def card(self, *processes, busy=50, **more):
        """Have the one card report these processes, each a pid and its GiB."""
        self.hardware.nvml_says(card(0, *processes, busy=busy, **more))

    def state(self, job):
        listed = json.loads(rverify_in_process("jobs", "--all", "--json").stdout)
        return {each["id"]: each["state"] for each in listed["jobs"]}[job]

    def log(self, job):
        return (self.folder / f"state/jobs/{job}.log").read_text()

    def record(self, job):
        """Return a job's record in use.json, without a command that would add a reading of its own."""
        try:
            return json.loads(self.use_file.read_text())["jobs"].get(job, {})
        except FileNotFoundError:
            return {}

    def wait_for_readings(self, job, count):
        for _ in range(count):
            last = self.record(job).get("read_at")
            wait_until(lambda last=last: self.record(job).get("read_at") != last, 90)

    def wait_until_idle(self, job, seconds):
        wait_until(lambda: (self.record(job).get("idle_seconds") or 0) >= seconds, 60)

    def supervisor(self, job):
        head = (self.folder / f"state/jobs/{job}.json").read_text().splitlines()[0]
        return int(json.loads(head)["supervisor"].split()[0])


def card(at, *processes, **more):
    listed = [(pid, int(gib * G)) for pid, gib in processes]
    return NvidiaCard(at, **{"used": sum(size for _, size in listed), "processes": listed, **more})


def pid_in(path):
    wait_until(path.exists)
    return int(path.read_text())


def is_in_nvml(pid):
    try:
        return "libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text()
    except OSError:
        return False


@pytest.fixture
def jobs(hardware, tmp_path):
    yield Jobs(hardware, tmp_path)
    (tmp_path / "over").touch()


def test_a_job_that_strays_and_outgrows_its_booking_is_named_everywhere_and_runs_on(jobs, hardware):
    jobs.init(gpus=2)
    job, pid = jobs.start("--pin", 1, "--gpu-memory", "4G")
    hardware.nvml_says(card(0, (pid, 12)), card(1, (pid, 6)))
    stray = f"gpu-stray-use: job {job} uses 12G of GPU 0, which it does not hold. It holds GPU 1."
    over = f"gpu-overuse: job {job} uses 6G of GPU 1, and booked 4G.\n"
    wait_until(lambda: stray in jobs.log(job) and over in jobs.log(job))

    status = reported("status")
    assert [(gpu["stray_use"], gpu["foreign_memory"], gpu["foreign_pids"]) for gpu in status["gpus"]] == [
        ([{"job": job, "used": 12 * G}], 0, []),
        ([], 0, []),
    ]
    for words in (["status"], ["why", job], ["doctor", "--hardware-only"]):
        said = rverify(*words).stdout
        assert "gpu-stray-use" in said
        assert "gpu-overuse" in said
        assert f"job {job} uses" in said
        assert "no job accounts for" not in said
    metrics = rverify("status", "--prometheus").stdout
    assert f'rverify_job_stray_bytes{{gpu="0",host="{status["gpus"][0]["host"]}",job_id="{job}"' in metrics
    assert 'rverify_job_overuse_bytes{gpu="1"' in metrics
    # What it has taken of GPU 0 is not given out.
    assert "have not booked it hold 12G" in rverify("run", "--no-wait", "--gpus", 0, "--", "true", status=75).stderr

    hardware.nvml_says(card(0), card(1, (pid, 1)))
    wait_until(lambda: jobs.record(job)["held"][0]["used"] == G)
    assert jobs.log(job).count("gpu-stray-use") == 1
    (jobs.folder / "over").touch()
    rverify("wait", job)
    (row,) = reported("usage", "--by", "job")["rows"]
    assert (row["peak_gpu_memory"], row["booked_gpu_memory"]) == (6 * G, 4 * G)
    header, cells = rverify("usage", "--by", "job").stdout.splitlines()
    assert (header.split()[-2:], cells.split()[-2:]) == (["PEAK", "BOOKED"], ["6G", "4G"])
    assert not jobs.use_file.exists()


def test_an_idle_job_is_told_why_and_gives_way_only_to_a_job_that_needs_its_gpu(jobs):
    jobs.init(idle="1s")
    job, _ = jobs.start("--requeue")
    jobs.card(busy=0)
    wait_until(lambda: f"gpu-idle: job {job} has left GPU 0 idle" in jobs.log(job))
    assert reported("status")["jobs"][0]["idle_seconds"] >= 1
    for words in (["status"], ["why", job], ["doctor", "--hardware-only"]):
        assert f"job {job} has left GPU 0 idle" in rverify(*words).stdout
    assert f'rverify_job_idle_seconds{{job_id="{job}"}}' in rverify("status", "--prometheus").stdout

    rverify("run", "--", "true")  # there is room beside it
    rverify("run", "--no-wait", "--exclusive", "--", "true", status=75)
    assert "preempted for" not in jobs.log(job)
    waiter = jobs.queue("--exclusive", "--priority", 1)
    rverify("wait", waiter)
    assert f"job {job} is preempted for job {waiter}: its GPUs have been idle for" in jobs.log(job)
    assert f"job {job} is queued again" in jobs.log(job)
    events = map(json.loads, rverify("events").stdout.splitlines())
    assert [event["idle_seconds"] >= 1 for event in events if event["event"] == "preempt"] == [True]


@slow
def test_calibrate_waits_for_an_idle_job(jobs):
    jobs.init(idle="1s")
    job, _ = jobs.start()
    jobs.card(busy=0)
    jobs.wait_until_idle(job, 1)
    words = [RVERIFY, "calibrate", "--max-copies", "1", "--", "true"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as calibrate:
        assert "job 2 waits: " in calibrate.stderr.readline()
        jobs.wait_for_readings(job, 2)
        assert (jobs.state(job), jobs.state("2")) == ("running", "pending")
        (jobs.folder / "over").touch()
        calibrate.communicate()
    assert (calibrate.returncode, jobs.state(job)) == (0, "done")


@pytest.mark.parametrize(
    "says",
    [
        [card(0, busy=90)],
        pytest.param([card(0, video=(40, 0))], marks=slow),
        pytest.param([card(0, video=(0, 40))], marks=slow),
        pytest.param(["crash"], marks=slow),
        pytest.param(["hang"], marks=slow),
    ],
    ids=["busy", "encoding", "decoding", "crashed", "hung"],
)
def test_a_job_that_was_idle_is_not_ended_on_old_readings(jobs, hardware, monkeypatch, says):
    monkeypatch.setenv("RVERIFY_DRIVER_TIMEOUT", "4" if says == ["hang"] else "60")
    jobs.init(idle="1s")
    job, _ = jobs.start("--exclusive")
    jobs.card(busy=0)
    jobs.wait_until_idle(job, 1)
    hardware.nvml_says(*says)
    waiter = jobs.queue()
    jobs.wait_for_readings(job, 2)
    assert (jobs.state(job), jobs.state(waiter)) == ("running", "pending")
    assert not jobs.record(job)["idle_seconds"]


def test_a_job_checks_for_itself_before_it_gives_way(jobs, hardware, tmp_path):
    """The waiter is shown an idle card, and so preempts. The job's own process sees that it is at work."""
    jobs.init(idle="1s")
    job, _ = jobs.start("--exclusive")
    write(tmp_path / "idle card", "\n".join(card(0, busy=0).lines()) + "\n")
    supervisor = jobs.supervisor(job)
    jobs.wait_for_readings(job, 1)
    ledger = tmp_path / "state/ledger.json"

    def submit_on_forged_records():
        stored = json.loads(jobs.use_file.read_text())
        stored["jobs"][job].update(is_idle=True, idle_seconds=1000)
        write(jobs.use_file, stored)
        env = {"STAND_IN_NVML": str(tmp_path / "idle card")}
        waiter = rverify("run", "--detach", "--", "true", env=env).stdout.strip()
        rverify("cancel", waiter)
        return '"preempt"' in (tmp_path / "state/events.0.jsonl").read_text()

    wait_until(submit_on_forged_records, 90)
    wait_until(lambda: json.loads(ledger.read_text())["jobs"][0]["preempted_for"] is None)
    assert (jobs.state(job), jobs.supervisor(job)) == ("running", supervisor)
    assert "is preempted" not in jobs.log(job)


def test_a_forged_or_damaged_use_file_ends_no_job(jobs):
    jobs.init(gpu_memory=True)
    job, pid = jobs.start("--gpu-memory", "4G")
    jobs.card((pid, 3))
    wait_until(lambda: jobs.record(job) and jobs.record(job)["held"][0]["used"])
    stored = json.loads(jobs.use_file.read_text())
    forged = {**stored["jobs"][job], "overuse_seconds": 100, "overuse_readings": 100}
    forged["held"] = [{**forged["held"][0], "used": 15 * G}]
    for text in (json.dumps({**stored, "jobs": {job: forged}}), json.dumps({**stored, "jobs": {job: [1]}}), "[[", "7"):
        write(jobs.folder / "new", text).replace(jobs.use_file)
        assert reported("status")["jobs"][0]["findings"] == []
        wait_until(lambda text=text: jobs.use_file.read_text() != text)
    assert jobs.state(job) == "running"


@slow
def test_only_the_job_that_stays_over_its_booking_is_ended_and_it_is_told_why(jobs):
    jobs.init(gpu_memory=True)
    greedy, greedy_pid = jobs.start("--gpu-memory", "4G", "--retries", 1)
    modest, modest_pid = jobs.start("--gpu-memory", "2G")
    after = jobs.queue("--after", greedy)
    jobs.card((greedy_pid, 9), (modest_pid, 2), (1, 2), used=15 * G)
    rverify("wait", greedy, status=143)
    wait_until(lambda: jobs.state(after) == "cancelled")
    assert (jobs.state(greedy), jobs.state(modest), jobs.log(modest)) == ("over-memory", "running", "")
    warning, ending = jobs.log(greedy).splitlines()[:2]
    assert warning.endswith("and booked 4G. It is ended if that lasts for 10s.")
    assert f"job {greedy} is ended: it uses 9G of GPU 0, and booked 4G." in ending
    assert "it uses 9G of GPU 0, and booked 4G" in rverify("why", greedy).stdout


@slow
def test_nothing_is_ended_by_default_until_the_policy_says_so(jobs):
    jobs.init()
    job, pid = jobs.start("--exclusive", "--gpu-memory", "4G")
    waiter = jobs.queue()
    jobs.card((pid, 12), busy=0)
    wait_until(lambda: jobs.record(job).get("overuse_seconds", 0) > 12, 90)
    assert (jobs.state(job), jobs.state(waiter)) == ("running", "pending")
    write(jobs.folder / "policy.yaml", {"enforce": {"gpu_memory": True}})  # `init` follows its file
    rverify("wait", job, status=143)
    jobs.card()
    rverify("wait", waiter)


@slow
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_the_watch_goes_on_without_the_process_that_took_the_readings(jobs, number):
    jobs.init(gpu_memory=True)
    started = {jobs.supervisor(job): (job, pid) for job, pid in (jobs.start("--gpu-memory", "4G") for _ in "12")}
    wait_until(lambda: all(jobs.record(job) for job, _ in started.values()))
    reader = int(wait_until(lambda: json.loads(jobs.use_file.read_text())["reader"]).split()[0])
    (silenced, silenced_pid), (job, pid) = started.pop(reader), started.popitem()[1]
    os.kill(reader, number)
    try:
        jobs.card((pid, 8), (silenced_pid, 3))
        wait_until(lambda: "is ended" in jobs.log(job), 90)
    finally:
        if number == signal.SIGSTOP:
            os.kill(reader, signal.SIGKILL)
    (jobs.folder / "over").touch()
    wait_until(lambda: not reported("status")["jobs"])
    peaks = {row["key"]: row["peak_gpu_memory"] for row in reported("usage", "--by", "job")["rows"]}
    assert peaks == {job: 8 * G, silenced: 3 * G}


@slow
def test_old_jobs_on_a_crowded_box_are_still_told_and_cancelled(jobs):
    jobs.init(gpus=6)
    job, pid = jobs.start("--pin", 0, "--gpu-memory", "4G")
    others = [jobs.start()[0] for _ in range(10)]
    wait_until(lambda: min(time.time() - each["start"] for each in reported("jobs")["jobs"]) > 22, 60)
    jobs.hardware.nvml_says(card(0, (pid, 9)), *map(card, range(1, 6)))
    wait_until(lambda: "gpu-overuse" in jobs.log(job), 60)
    rverify("cancel", others[0])
    assert jobs.state(others[0]) == "cancelled"


@slow
def test_a_stopped_idle_job_is_not_waited_for(jobs):
    jobs.init(idle="1s")
    job, _ = jobs.start("--exclusive")
    jobs.card(busy=0)
    jobs.wait_until_idle(job, 1)
    supervisor = jobs.supervisor(job)
    os.kill(supervisor, signal.SIGSTOP)
    try:
        waiter = jobs.queue()
        assert reported("why", waiter)["reason"]["code"] != "preempting"
    finally:
        os.kill(supervisor, signal.SIGCONT)
    rverify("wait", waiter)
    assert jobs.state(job) == "preempted"


@slow
def test_a_line_of_a_busy_list_is_ended_alone_and_told_in_its_own_log(jobs):
    jobs.init(gpu_memory=True)
    script, pid_file = jobs.script()
    lines = write(jobs.folder / "list", f"{script}\n" + "sleep 0.02\n" * 20000)
    list_id = rverify("run", "--detach", "--gpu-memory", "4G", "--each", lines).stdout.strip()
    try:
        jobs.card((pid_in(pid_file), 8))
        (line,) = wait_until(lambda: reported("jobs", "--state", "over-memory")["jobs"], 90)
        assert "is ended: it uses 8G" in jobs.log(line["id"])
        assert reported("why", list_id)["state"] == "running"
    finally:
        rverify("cancel", list_id)


@slow
def test_a_lease_is_held_to_its_booking(jobs):
    jobs.init(gpu_memory=True)
    program = "import rverify, sys\nwith rverify.lease(gpu_memory='4G'):\n print(flush=True); sys.stdin.read()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as holder:
        holder.stdout.readline()
        jobs.card((holder.pid, 8))
        assert holder.wait(90) == -signal.SIGTERM
        assert "job 1 is ended: it uses 8G" in holder.stderr.read()
    assert jobs.state("1") == "over-memory"


def test_a_lease_that_uses_another_gpu_is_named(jobs, hardware):
    jobs.init(gpus=2)
    program = "import rverify, sys\nwith rverify.lease() as held:\n print(*held.gpus, flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"0\n"
        hardware.nvml_says(card(0), card(1, (holder.pid, 2)))
        gpu = reported("status")["gpus"][1]
    assert (gpu["stray_use"], gpu["foreign_pids"]) == ([{"job": "1", "used": 2 * G}], [])


def test_a_line_that_strays_is_not_taken_for_the_line_that_holds_that_gpu(jobs, hardware):
    jobs.init(gpus=2)
    (first, first_pid), (second, second_pid) = jobs.script(), jobs.script()
    rverify("run", "--detach", "--gpu-memory", "4G", "--each", write(jobs.folder / "list", f"{first}\n{second}\n"))
    stray_pid, _ = pid_in(first_pid), pid_in(second_pid)
    stray, holder = sorted(reported("status")["jobs"], key=lambda job: int(job["id"]))
    (own,), (other,) = stray["nodes"][0]["gpus"], holder["nodes"][0]["gpus"]
    hardware.nvml_says(*sorted([card(own), card(other, (stray_pid, 9))]))
    gpu = reported("status")["gpus"][other]
    assert (gpu["stray_use"], gpu["overuse"]) == ([{"job": stray["id"], "used": 9 * G}], [])


def test_a_job_that_strays_is_not_taken_for_the_lease_of_the_program_that_started_it(jobs):
    jobs.init()
    script, pid_file = jobs.script()
    program = "import rverify, subprocess, sys\nwith rverify.lease(gpu_memory='4G'): subprocess.run(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", program, RVERIFY, "run", "-g0", "--", "sh", "-c", script]):
        jobs.card((pid_in(pid_file), 9))
        (gpu,) = reported("status")["gpus"]
        (jobs.folder / "over").touch()
    assert (gpu["stray_use"], gpu["overuse"]) == ([{"job": "2", "used": 9 * G}], [])


def test_a_lease_within_a_job_without_gpus_has_not_strayed(jobs):
    jobs.init()
    program = "import os, rverify, sys\nwith rverify.lease(gpu_memory='4G'):\n print(os.getpid(), flush=True); input()"
    words = [RVERIFY, "run", "-g0", "--", sys.executable, "-c", program]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        jobs.card((int(holder.stdout.readline()), 9))
        (gpu,) = reported("status")["gpus"]
        holder.communicate(b"\n")
    assert (gpu["stray_use"], gpu["overuse"]) == ([], [{"job": "2", "booked": 4 * G, "used": 9 * G}])


def test_a_driver_that_hangs_delays_no_signal_and_leaves_no_process(jobs, hardware, monkeypatch):
    monkeypatch.setenv("RVERIFY_DRIVER_TIMEOUT", "3000")
    jobs.init()
    script, pid_file = jobs.script()
    with subprocess.Popen([RVERIFY, "run", "--", "sh", "-c", script]) as caller:
        command = pid_in(pid_file)
        hardware.nvml_says("hang")
        children = Path(f"/proc/{caller.pid}/task/{caller.pid}/children")

        query = wait_until(lambda: next(filter(is_in_nvml, set(children.read_text().split()) - {str(command)}), None))
        caller.terminate()
        assert caller.wait(60) == 143
    wait_until(lambda: not is_in_nvml(query))
