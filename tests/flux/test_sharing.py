"""Guests on a real Flux: limits, job types, the fair order, preemption, reservations and start estimates."""

import json

import pytest
from flux_support import WITH_GUESTS, as_guest

from rverify import UnavailableError

FIRST, SECOND = 4241, 4242
STANDBY = "-Spreemptible-after=0"


def state(flux, job):
    return flux.field(job, "state")


def exception(flux, job):
    event = json.loads(flux.flux("job", "wait-event", "-t", 30, "--format=json", job, "exception"))
    return event["context"]["type"], event["context"]["note"]


def events(flux, name, **options):
    lines = flux.rverify("events", **options).stdout.splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == name]


def estimate(flux, job):
    flux.wait_until(lambda: flux.field(job, "sched.t_estimate"), "an estimate")
    return float(flux.field(job, "sched.t_estimate"))


def test_a_guest_is_held_to_the_limit_and_to_open_job_types(start):
    policy = {
        "nodes": [{"gpus": [{"max_sessions": 2}]}],
        "users": [{"max_gpus": 1.5}],
        "job_types": {"urgent": {"priority": 1000, "users": [str(SECOND)]}},
    }
    flux = start("two-socket", nodes=1, policy=policy, options=[WITH_GUESTS])
    half = ("-g1", "--gpu-sessions=1")
    whole, *_, over = [flux.submit_as(FIRST, *options) for options in (["-g1"], half, half)]
    assert f"{FIRST} holds 1.5 GPUs and may hold 1.5 GPUs" in flux.reason(over, "user-limit")
    flux.started(flux.submit_as(SECOND, "-g1", "--gpu-job-type=urgent"))
    claims_to_be_another = f"--setattr=system.user={SECOND}", f"--env=USER={SECOND}"
    with pytest.raises(UnavailableError, match=f"job-type: the job type 'urgent' is not open to {FIRST}"):
        flux.submit_as(FIRST, "--gpu-job-type=urgent", *claims_to_be_another)
    with pytest.raises(UnavailableError, match="user-limit: wants 2 GPUs"):
        flux.submit_as(SECOND, "-g2")
    assert "job-type" in exception(flux, flux.submit("--flags=novalidate", "--gpu-job-type=urgent"))[1]

    flux.flux("module", "reload", "sched-rverify")
    assert flux.ask("why", over)["reason"]["code"] == "user-limit"
    flux.end(whole)
    flux.started(over)
    assert sorted(job["user"] for job in flux.ask("status")["jobs"]) == [FIRST, FIRST, SECOND]
    assert [event["user"] for event in events(flux, "start")] == [FIRST]


def test_the_fair_order_splits_a_node_but_comes_after_fluxs_priority(start):
    flux = start("two-socket", nodes=1, policy={"queue": {"order": "fair"}}, options=[WITH_GUESTS])
    flux.rverify("pause")
    first, second = ([flux.submit_as(uid, "-g1") for _ in range(4)] for uid in (FIRST, SECOND))
    flux.reason(second[-1], "paused")
    flux.rverify("resume")
    flux.started(second[1])
    assert [state(flux, job) for job in first + second] == ["RUN", "RUN", "SCHED", "SCHED"] * 2
    flux.flux("job", "urgency", first[3], 20)
    flux.end(second[0])
    flux.started(first[3])
    assert state(flux, second[2]) == "SCHED"


@pytest.mark.parametrize("private", [False, True])
def test_a_job_is_preempted_when_its_time_comes_and_is_told_for_whom(start, private):
    options = [WITH_GUESTS, f"--conf=access.private-mode={str(private).lower()}"]
    flux = start("two-socket", nodes=1, options=options)
    firm = flux.submit_as(FIRST, "-g2", urgency=1)
    standby = flux.submit_as(FIRST, "-g2", "-Spreemptible-after=5", urgency=1)
    flux.started(standby)
    urgent = flux.submit_as(SECOND, "-g1")
    cause = "for a job of higher priority" if private else f"for job {urgent} of {SECOND}"
    assert exception(flux, standby) == ("preempt", f"preempted {cause}")
    flux.started(urgent)
    assert flux.r(urgent)["execution"]["starttime"] >= flux.r(standby)["execution"]["starttime"] + 5
    assert state(flux, firm) == "RUN"
    assert flux.ask("why", urgent)["preempted"] == [standby]
    assert f"cause: preempted {cause}" in flux.rverify("why", standby).stdout
    (event,) = events(flux, "preempt", env=as_guest(FIRST))
    assert (event["job"], event["by"], event["by_user"]) == (
        (standby, None, None) if private else (standby, urgent, SECOND)
    )
    assert {row["key"]: row["preempted"] for row in flux.ask("usage")["rows"]} == {str(FIRST): 1, str(SECOND): 0}


def test_what_is_freed_is_kept_for_the_job_over_a_reload(start):
    flux = start("two-socket", options=[WITH_GUESTS, "--conf=exec.kill-timeout=5m"])
    slow_to_end = flux.flux("submit", "--wait-event=start", "--urgency=1", STANDBY, "-g2", *lingering(flux)).replace(
        "ƒ", "f"
    )
    quick = flux.submit_as(FIRST, "-g2", STANDBY, urgency=1)
    flux.started(quick)
    flux.wait_until((flux.instance.folder / "ready").exists, "the job's trap")
    urgent = flux.submit_as(SECOND, "-n2", "-g2")
    flux.flux("job", "wait-event", "-t", 30, quick, "clean")
    assert slow_to_end in flux.reason(urgent, "preempting")
    later = flux.submit("--urgency=30", "-g1")

    flux.flux("module", "reload", "sched-rverify")
    flux.reason(later, "gpus-busy")
    assert flux.ask("why", slow_to_end)["preempted_for"] == urgent
    assert flux.ask("why", urgent)["reason"]["code"] == "preempting"
    (flux.instance.folder / "go").touch()
    assert [gpus for _, gpus in flux.started(urgent)] == [[0, 1, 2, 3]]
    assert (flux.r(urgent)["execution"]["nslots"], state(flux, later)) == (2, "SCHED")
    assert flux.flux("job", "eventlog", slow_to_end).count("exception") == 1


def lingering(flux):
    """A command that outlives SIGTERM until the file `go` exists."""
    folder = flux.instance.folder
    script = f"trap '' TERM; touch {folder}/ready; until test -e {folder}/go; do sleep 0.1; done"
    return "-o", "cpu-affinity=off", "sh", "-c", script


def test_each_queue_has_a_reservation_and_each_waiting_job_an_estimate(start):
    policy = {
        "job_types": {"a": {}, "b": {}},
        "nodes": [{"hosts": f"node{n}", "job_types": [name]} for n, name in enumerate("ab")],
    }
    flux = start("two-socket", nodes=2, policy=policy, options=[WITH_GUESTS])
    a, b = "--gpu-job-type=a", "--gpu-job-type=b"
    long_run, blocked = (flux.submit_as(FIRST, a, "-g4", "-t50m") for _ in range(2))
    short_run = flux.submit_as(FIRST, b, "-g3", "-t5m")
    wide = flux.submit_as(SECOND, b, "-g4", "-t10m")
    overtaker = flux.submit_as(FIRST, b, "-g1", "-t50m")
    assert f"kept for job {wide}" in flux.reason(overtaker, "reserved")
    ends = [flux.r(job)["execution"]["expiration"] for job in (long_run, short_run)]
    assert [estimate(flux, job) for job in (blocked, wide, overtaker)] == pytest.approx([*ends, ends[1] + 600], abs=1)
    flux.end(short_run)
    flux.started(wide)
    assert (state(flux, overtaker), flux.field(wide, "sched.t_estimate")) == ("SCHED", "")
