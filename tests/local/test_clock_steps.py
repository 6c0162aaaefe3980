"""A step of the clock changes neither the order of the queue nor the age of a job."""

import json
import os
import time
from functools import partial

import pytest
from driver_support import build_stand_in
from support import rverify, wait_until, write

from rverify.formats.policy_flags import PolicyFlags
from rverify.local.ledger.submission import CommandLine
from rverify.run_options import RunOptions, open_client

DAY = 86400
NO_FLAGS = PolicyFlags._make([None] * len(PolicyFlags._fields))


@pytest.fixture
def step_clock(monkeypatch):
    """A function that steps the date of this process alone."""
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.fixture
def submit(box):
    """A function that queues a job of this process on a box with one GPU, and returns its client."""
    box.init(write(box.folder / "policy.yaml", {"queue": {"max_wait": "1h"}}), "--gpus", "0")
    clients = []

    def submit(**options):
        clients.append(open_client(RunOptions(NO_FLAGS, state_dir=box.state, **options), os.environ, print))
        clients[-1].submit_first(CommandLine("job", "job"))
        return clients[-1]

    yield submit
    for client in clients:
        for own in client.jobs.all:
            own.registration.close()


def finish(client):
    client.jobs.all[0].is_over = True
    client.sync()


def started(*clients):
    for client in clients:
        client.sync()
    return [client.jobs.all[0].has_started for client in clients]


def test_a_step_forward_makes_no_job_overdue(submit, step_clock):
    running = submit()
    low = submit(priority=1)
    step_clock(DAY)
    high = submit()
    low.sync()
    finish(running)
    assert started(low, high) == [False, True]


def test_after_a_step_back_no_new_job_passes_for_the_oldest(submit, step_clock):
    running = submit()
    first = submit()
    step_clock(-DAY)
    second = submit()
    first.sync()
    finish(running)
    assert started(second, first) == [False, True]


@pytest.mark.parametrize(("step", "after", "is_preempted"), [(DAY, 3600, False), (-DAY, 0.01, True)])
def test_a_job_is_preemptible_by_how_long_it_has_really_run(box, submit, step_clock, step, after, is_preempted):
    victim = submit(preemptible_after=after)
    time.sleep(0.02)
    step_clock(step)
    submit(priority=20)
    victim.poll()
    assert bool(victim.poller.preempted_for(victim.jobs.all[0])) == is_preempted
    finish(victim)
    assert box.ask("usage")["rows"][0]["gpu_seconds"] < 600


@pytest.mark.stress
def test_commands_under_a_clock_that_steps_while_they_run(box, tmp_path):
    library = build_stand_in("local/stepped_clock.c", tmp_path / "clock.so") / "clock.so"
    step = write(tmp_path / "step", "0")
    env = {"LD_PRELOAD": str(library), "CLOCK_STEP_FILE": str(step), "RVERIFY_STATE_DIR": str(box.state)}
    do = partial(rverify, env=env, timeout=60)
    box.init("--gpus", "0")
    leaves_a_daemon = f"({box.until('never')}) & {box.until('go')}"
    job = do("run", "--detach", "--preemptible-after", "1h", "--", "sh", "-c", leaves_a_daemon).stdout.strip()
    step.write_text(str(DAY))
    urgent = do("run", "--detach", "--priority", 20, "--", "true").stdout.strip()
    box.open("go")
    wait_until(lambda: '"state"' in (box.state / f"jobs/{job}.json").read_text())
    step.write_text(str(-DAY))
    do("wait", job)
    box.open("never")
    do("wait", urgent)
    ended = box.ask("why", job)
    assert 0 <= ended["end"] - ended["start"] < 600


@pytest.mark.parametrize("boot_time", [float("nan"), 1e300, "noon", None])
def test_a_stored_boot_time_that_is_no_time_is_damage(box, boot_time):
    box.init()
    ledger = json.loads((box.state / "ledger.json").read_text())
    ledger["clock"]["boot_time"] = boot_time
    write(box.state / "ledger.json", json.dumps(ledger))
    assert "the file is damaged" in box.do("status", status=2).stderr
