"""Flux jobs that stray, outgrow their booking or sit idle: real Flux, over a stand-in driver."""

import json
import os
import signal

import pytest
from driver_support import G, NvidiaCard
from flux_support import Flux, child_of, needs_flux
from support import rverify, wait_until, write

pytestmark = needs_flux

SHARE = ("-g1", "--gpu-sessions=1", "--gpu-memory=4G")


@pytest.fixture
def watched(hardware, flux_instance, tmp_path, monkeypatch):
    monkeypatch.delenv("RVERIFY_STATE_DIR")  # so that `status` asks Flux

    def start(gpus=1, **enforce):
        hardware.nvidia(gpus, **{f"gpu{gpu}": {"busy": 50} for gpu in range(gpus)})
        dump = write(tmp_path / "dump.xml", rverify("dump").stdout)
        policy = {"enforce": enforce, "nodes": [{"gpus": [{"max_sessions": 2}]}]}
        return Flux(flux_instance(dump, policy=policy, options=["--conf=rverify.health-period=0.3"]))

    return start


class Job:
    """A real job that sleeps, and writes its errors to a file."""

    def __init__(self, flux, folder, name, *options):
        pid_file = folder / f"{name}.pid"
        self._errors = folder / f"{name}.err"
        script = f"echo $$ > {pid_file}.new; mv {pid_file}.new {pid_file}; exec sleep 300"
        self.id = flux.flux("submit", f"--error={self._errors}", *options, "sh", "-c", script).replace("ƒ", "f")
        wait_until(pid_file.exists, 60)
        self.pid = int(pid_file.read_text())

    @property
    def output(self):
        return self._errors.read_text()


def card(at, *processes, **more):
    listed = [(job.pid, gib * G) for job, gib in processes]
    return NvidiaCard(at, **{"used": sum(size for _, size in listed), "processes": listed, "busy": 50, **more})


def test_a_job_that_strays_and_outgrows_its_booking_is_named_everywhere_and_succeeds(hardware, watched, tmp_path):
    flux = watched(gpus=2)
    job = Job(flux, tmp_path, "a", *SHARE)
    ((_, [own]),) = flux.where(job.id)
    hardware.nvml_says(*sorted([card(own, (job, 6)), card(1 - own, (job, 2))]))
    stray = f"gpu-stray-use: job {job.id} uses 2G of GPU {1 - own}, which it does not hold"
    wait_until(lambda: stray in job.output and f"uses 6G of GPU {own}, and booked 4G" in job.output)

    gpu = flux.ask("status")["gpus"][1 - own]
    assert (gpu["stray_use"], gpu["foreign_memory"]) == ([{"job": job.id, "used": 2 * G}], 0)
    for words in (["status"], ["why", job.id], ["doctor", "--hardware-only"]):
        said = flux.rverify(*words).stdout
        assert "gpu-stray-use" in said
        assert "gpu-overuse" in said
        assert "no job accounts for" not in said
    assert f'job_id="{job.id}"' in flux.rverify("status", "--prometheus").stdout
    assert job.output.count("gpu-stray-use") == 1
    assert "exception" not in flux.flux("job", "eventlog", job.id)

    flux.end(job.id)
    row = wait_until(lambda: [row for row in flux.ask("usage", "--by", "job")["rows"] if row["peak_gpu_memory"]])[0]
    assert (row["peak_gpu_memory"], row["booked_gpu_memory"]) == (6 * G, 4 * G)


def test_only_the_job_that_stays_over_its_booking_is_ended_and_it_is_told_why(hardware, watched, tmp_path):
    flux = watched(gpu_memory=True)
    greedy, modest = (Job(flux, tmp_path, name, *SHARE) for name in "ab")
    hardware.nvml_says(card(0, (greedy, 9), (modest, 4), used=15 * G))
    flux.flux("job", "wait-event", "-t", 60, greedy.id, "clean")
    assert f"job {greedy.id} is ended: it uses 9G of GPU 0, and booked 4G" in greedy.output
    why = flux.ask("why", greedy.id)
    assert (why["state"], why["exit_status"], "uses 9G" in why["note"]) == ("over-memory", 143, True)
    assert (flux.field(modest.id, "state"), modest.output) == ("RUN", "")


def test_an_idle_job_gives_way_only_while_its_gpu_is_seen_to_be_idle(hardware, watched, tmp_path):
    flux = watched(idle="1s")
    job = Job(flux, tmp_path, "a", "-g1", "--urgency=31")
    hardware.nvml_says(card(0, busy=0))
    wait_until(lambda: f"gpu-idle: job {job.id} has left GPU 0 idle" in job.output)
    flux.flux("run", "true")

    hardware.nvml_says("crash")
    wait_until(lambda: flux.ask("why", job.id)["idle_seconds"] is None)
    waiter = flux.submit("-g1")
    flux.reason(waiter)
    hardware.nvml_says(card(0, busy=0, video=(30, 0)))
    wait_until(lambda: flux.ask("why", job.id)["idle_seconds"] == 0)
    assert flux.field(job.id, "state") == "RUN"

    hardware.nvml_says(card(0, busy=0))
    flux.started(waiter)
    assert f"job {job.id} is preempted for job {waiter}" in job.output
    assert "its GPUs have been idle for" in job.output
    assert flux.ask("why", job.id)["state"] == "preempted"


def test_a_shell_that_does_not_answer_neither_saves_its_job_nor_harms_the_scheduler(hardware, watched, tmp_path):
    flux = watched(idle="1s")
    job = Job(flux, tmp_path, "a", "-g1")
    with open(f"/proc/{job.pid}/stat") as stat:
        shell = int(stat.read().split()[3])
    os.kill(shell, signal.SIGSTOP)
    try:
        hardware.nvml_says(card(0, busy=0))
        waiter = flux.submit("-g1")
        flux.flux("job", "wait-event", "-t", 60, job.id, "exception")
    finally:
        os.kill(shell, signal.SIGCONT)  # so that its replies come late
    flux.started(waiter)
    assert flux.ask("status")["queue"]["scheduler"] is None


def test_a_job_without_a_shell_is_preempted_too(hardware, watched):
    flux = watched(idle="1s")
    job = flux.start("-g1")
    hardware.nvml_says(card(0, busy=0))
    flux.started(flux.submit("-g1"))
    events = map(json.loads, flux.rverify("events").stdout.splitlines())
    assert [(event["job"], event["idle_seconds"] >= 1) for event in events if event["event"] == "preempt"] == [
        (job, True)
    ]


def test_a_nested_instance_ends_its_own_job_and_lives_on(hardware, watched, tmp_path):
    flux = watched(gpu_memory=True)
    inner = child_of(flux, "-n1", "-c2", "-g1")
    greedy, modest = (Job(inner, tmp_path, name, *SHARE) for name in "ab")
    hardware.nvml_says(card(0, (greedy, 9), (modest, 4)))
    inner.flux("job", "wait-event", "-t", 60, greedy.id, "clean")
    assert inner.field(greedy.id, "exception.type") == "over-memory"
    assert inner.field(modest.id, "state") == "RUN"
